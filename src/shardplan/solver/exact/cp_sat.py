"""Hand CP-SAT the table entries that a relaxation could not rule out.

An entry's regret is how far the relaxation's bound rises if the entry must be taken. A plan that
uses an entry whose regret reaches some threshold costs at least the bound plus that threshold. So a
small 0-1 program over the other entries either holds the optimum or raises the bound that far, as
in reduced-cost fixing.
"""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from ortools.sat.python import cp_model

from shardplan.solver.exact.relaxation import Relaxation
from shardplan.solver.minplus import spread
from shardplan.solver.problem import Indices, Point, Table

_MAX_ROW_ROUNDS = 30


@dataclass(frozen=True)
class Outcome:
    """The plan found, if any, and what was proved of the cost over the whole problem."""

    point: Point | None
    bound: float
    finished: bool  # the model was searched to the end, so only a larger one could add anything


class RestrictedModel:
    """The entries of least regret, as a 0-1 program. Any plan outside it costs `floor` or more."""

    def __init__(
        self, relaxation: Relaxation, regrets: list[Table], floor: float, threshold: float
    ):
        self.problem, self.floor = relaxation.problem, floor
        self.order = relaxation.program.order
        self.model = cp_model.CpModel()
        masks = [regret < threshold for regret in regrets]
        nodes = len(self.problem.structure.kinds)
        givens = relaxation.program.given_of_factor
        self.entries = [np.argwhere(masks[given]) for given in givens[:nodes]]
        self.variables = [self._one_of(len(options)) for options in self.entries]
        for scope, given in zip(self.order.scopes[nodes:], givens[nodes:], strict=False):
            self._add_joint(scope, masks[given])

    def _one_of(self, count: int) -> list[cp_model.IntVar]:
        if count == 1:
            return [self.model.new_constant(1)]
        variables = [self.model.new_bool_var("") for _ in range(count)]
        self.model.add_exactly_one(variables)
        return variables

    def _add_joint(self, scope: tuple[int, ...], mask: NDArray[np.bool_]) -> None:
        """A variable for each entry of a table over several nodes, agreeing with theirs."""
        options = [self.entries[node][:, 0] for node in scope]
        pairs = np.argwhere(mask[np.ix_(*options)])
        self.entries.append(np.stack([options[at][pairs[:, at]] for at in range(len(scope))], 1))
        undecided = [axis for axis, kept in enumerate(options) if len(kept) != 1]
        if len(undecided) == 1:  # no new variables: the entries are one node's options
            of_node = self.variables[scope[undecided[0]]]
            self.variables.append([of_node[index] for index in pairs[:, undecided[0]].tolist()])
            if len(pairs) < len(of_node):
                self.model.add_exactly_one(self.variables[-1])
            return
        self.variables.append(self._one_of(len(pairs)))
        for axis in undecided:
            for index, variable in enumerate(self.variables[scope[axis]]):
                rows = np.flatnonzero(pairs[:, axis] == index).tolist()
                self.model.add_exactly_one([~variable, *(self.variables[-1][row] for row in rows)])

    def _total(self, terms: Iterator[tuple[Table, Indices, int]]) -> cp_model.LinearExpr:
        """The sum of tables, each given with the nodes of one place and that place's factor."""
        variables: list[cp_model.IntVar] = []
        coefficients: list[int] = []
        for table, nodes, factor in terms:
            aligned = spread(table, tuple(nodes.argsort().argsort().tolist()), table.ndim)
            variables += self.variables[factor]
            coefficients += map(int, aligned[tuple(self.entries[factor].T)].tolist())
        return cp_model.LinearExpr.weighted_sum(variables, coefficients)

    def cost(self) -> cp_model.LinearExpr:
        """The problem's cost."""
        terms = zip(self.problem.cost_terms(), self.order.cost_factors, strict=True)
        return self._total(
            (table, nodes, factor)
            for (sites, table), factors in terms
            for nodes, factor in zip(sites.nodes, factors, strict=True)
        )

    def memory(self, moment: int) -> cp_model.LinearExpr:
        """The memory in use at one moment."""
        terms = zip(self.problem.use_terms(), self.order.use_factors, strict=True)
        return self._total(
            (table, sites.nodes[place], factors[place])
            for (sites, table), factors in terms
            for place in np.flatnonzero(sites.covers(moment)).tolist()
        )

    def minimise(
        self, limit: int, moments: set[int], gap: float, effort: float, deadline: float
    ) -> Outcome:
        """Solve with memory limited at `moments`, adding to them each one that overflows."""
        self.model.minimize(self.cost())
        for moment in sorted(moments):
            self.model.add(self.memory(moment) <= limit)
        bound = 0.0
        for _ in range(_MAX_ROW_ROUNDS):
            solver = _solver(gap, effort, deadline)
            status = _solve_until_interrupted(solver, self.model)
            if status == cp_model.INFEASIBLE:
                return Outcome(None, self.floor, finished=True)
            if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
                break
            bound = max(bound, min(self.floor, math.floor(solver.best_objective_bound)))
            point = self.problem.evaluate(self._choices(solver))
            if point.peak <= limit:
                return Outcome(point, bound, finished=status == cp_model.OPTIMAL)
            if (effort := effort - solver.deterministic_time) <= 0:
                break
            moments.add(moment := int(point.profile.argmax()))
            self.model.add(self.memory(moment) <= limit)
        return Outcome(None, bound, finished=False)

    def _choices(self, solver: cp_model.CpSolver) -> Indices:
        nodes = range(len(self.problem.structure.kinds))
        taken = [[solver.value(var) for var in self.variables[node]].index(1) for node in nodes]
        return np.array([self.entries[node][taken[node], 0] for node in nodes], dtype=np.intp)


def threshold_for(relaxation: Relaxation, regrets: list[Table], entries: int) -> float:
    """The highest regret below which there are at most `entries` entries beyond one a factor."""
    places = np.bincount(relaxation.program.given_of_factor)
    finite = [regret[np.isfinite(regret)] for regret in regrets]
    values = np.concatenate(finite)
    order = values.argsort()
    counts = np.repeat(places, [len(table) for table in finite])[order].cumsum()
    beyond = int(np.searchsorted(counts, entries + places.sum(), side="right"))
    return float(values[order[beyond]]) if beyond < len(values) else math.inf


def _solver(gap: float, effort: float, deadline: float) -> cp_model.CpSolver:
    """One worker and a limit on work, not time, so that the same input gives the same answer."""
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    parameters.num_workers = 1
    parameters.linearization_level = 2
    parameters.max_deterministic_time = effort
    parameters.max_time_in_seconds = max(0.0, deadline - time.monotonic())
    parameters.relative_gap_limit = gap / (1 + gap)
    parameters.catch_sigint_signal = False
    return solver


def _solve_until_interrupted(
    solver: cp_model.CpSolver, model: cp_model.CpModel
) -> cp_model.CpSolverStatus:
    """Solve in a thread, so that this one still sees Ctrl-C."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(solver.solve, model).result()
        except KeyboardInterrupt:
            solver.stop_search()
            raise
