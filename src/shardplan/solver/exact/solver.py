"""The exact solver: put a price on memory, branch on large choices, and close what gap remains.

Without the memory limit, variable elimination finds the optimum. So `price` moves the limit into
the costs, as Lagrangian relaxation does. Any prices give a lower bound and a plan, and it searches
for the prices with the highest bound, and then raises them until their plan fits. No price can
settle a choice that holds a large lump of memory, so `branch` prices each half of such a choice on
its own. If a gap remains, `close` hands CP-SAT the entries that the relaxation can't rule out.
"""

import math
import time
from collections.abc import Callable

import numpy as np

from shardplan.solver.exact.branching import halves
from shardplan.solver.exact.least_memory import least_memory
from shardplan.solver.exact.prices import (
    next_prices,
    overflowing_row,
    ranked,
    towards,
    with_row_for,
)
from shardplan.solver.exact.program import Row
from shardplan.solver.exact.reductions import possible_options, undominated_options
from shardplan.solver.exact.relaxation import Prices, Relaxation
from shardplan.solver.exact.splicing import splice
from shardplan.solver.problem import Indices, Point, Problem, Table

_MAX_PRICE_ROUNDS = 50
_MAX_ROWS = 12
# The most that all of memory may cost, in units of the cheapest plan: first, and at the last.
_FIRST_CEILING, _LAST_CEILING = 2.0, 1e6
_PRICES_SETTLED = 1e-6
# Prices rise to make a plan fit: first by this share of their sum, then by more each time.
_FIRST_RISE, _GROWTH_OF_RISE, _MAX_RISES = 0.02, 1.5, 16
_MAX_BRANCH_DEPTH = 4
# A node is branched on if its memory, at its price, is worth this share of the bound.
_WORTH_BRANCHING = 1e-4
# The entries of each model for CP-SAT, and its limit on work, in CP-SAT's deterministic seconds.
_MODEL_SIZES = ((1_000, 2.0), (4_000, 4.0), (16_000, 8.0), (64_000, 16.0))
_QUICK_ENTRIES = 4_000  # a model of this size takes a fraction of a second


class ExactSolver:
    """Holds the state of one problem's solution. `best` and `bound` are valid at every instant.

    `price` is quick and usually enough; `branch` and then `close` go on from it. Each stops once
    `bound` is within `gap` of `best`, or of `cutoff`, the cost of an answer known from elsewhere.
    """

    def __init__(self, problem: Problem, gap: float, deadline: float = math.inf) -> None:
        self.best: Point | None = None
        self.bound: float = 0
        self.prices: Prices = {}
        self._original = self._problem = problem
        self._options = [np.arange(size) for size in problem.sizes]
        self._gap, self._deadline = gap, deadline
        self._seen: list[Point] = []
        self._rows: list[Row] = []
        self._halves: list[tuple[list[Indices], ExactSolver]] = []
        self._reduce(possible_options(problem))

    def settled(self, cutoff: float = math.inf) -> bool:
        """Whether nothing more is worth proving."""
        return min(cutoff, self._cost) <= self.bound * (1 + self._gap)

    @property
    def _cost(self) -> float:
        return self.best.cost if self.best else math.inf

    def _done(self, cutoff: float) -> bool:
        out_of_time = time.monotonic() >= self._deadline and min(cutoff, self._cost) < math.inf
        return out_of_time or self.settled(cutoff)

    def _reduce(self, kept: list[Indices]) -> None:
        if all(len(options) for options in kept):
            self._problem = self._problem.restricted(kept)
            self._options = [old[new] for old, new in zip(self._options, kept, strict=True)]
        else:
            self.bound = math.inf

    def _offer(self, point: Point | None) -> None:
        """Take a plan of the reduced problem as the best, if it is."""
        if point and point.cost < self._cost and point.peak <= self._problem.limit:
            self.best = self._original.widened(point, self._options)

    def _remember(self, point: Point | None) -> None:
        self._offer(point)
        if point and point.cost < math.inf:
            self._seen.append(point)
            if point.peak > self._problem.limit:
                self._rows = with_row_for(point, self._rows, self._problem)[:_MAX_ROWS]

    def _raise_bound(self, bound: float) -> None:
        self.bound = max(self.bound, math.floor(bound) if math.isfinite(bound) else bound)

    def price(self, cutoff: float = math.inf, start: Prices | None = None) -> None:
        """Search the prices on memory, from the best so far, or else from a similar problem's."""
        prices = self.prices or start or {}
        self._rows, proposed = self._rows or list(prices), prices
        ceiling, best_bound, has_spliced = _FIRST_CEILING, -math.inf, False
        for round_ in range(_MAX_PRICE_ROUNDS):
            if self._done(cutoff):
                return
            relaxation = Relaxation(self._problem, prices)
            self._raise_bound(relaxation.bound)
            if relaxation.bound > best_bound:
                best_bound, self.prices = relaxation.bound, relaxation.prices
            if self.bound >= cutoff:
                return
            self._remember(point := self._problem.evaluate(relaxation.choices))
            if round_ == 0 and min(cutoff, self._cost) == math.inf:
                self._find_any_fit()
            if self._done(cutoff) or not self._seen or not self._rows:
                return
            # If the plan still overflows where memory is priced, higher prices would prove more.
            is_underpriced = bool(prices) and relaxation.bound > point.cost
            last_proposed, limit = proposed, self._problem.limit
            proposed, reachable = next_prices(self._seen, self._rows, limit, ceiling)
            is_settled = reachable <= best_bound * (1 + max(_PRICES_SETTLED, self._gap / 20))
            prices, cheapest = proposed, min(point.cost for point in self._seen)
            if sum(prices.values()) * limit >= 0.999 * ceiling * cheapest:
                if is_underpriced or is_settled or proposed == last_proposed:
                    ceiling *= 8
                if ceiling > _LAST_CEILING:
                    break
                continue
            if is_settled:
                break
            if reachable <= best_bound * (1 + self._gap / 4) and not has_spliced:
                has_spliced = True
                self._splice(cutoff)
            if len(self._rows) > 2:
                prices = towards(self.prices, prices)
        self._splice(cutoff)
        self._raise_prices_until_fit(cutoff)

    def _raise_prices_until_fit(self, cutoff: float) -> None:
        """From the best prices, raise them wherever the plan overflows, until it fits."""
        if len(self._rows) <= 2 or not self.prices:  # with so few rows, splicing does as well
            return
        prices, problem = dict(self.prices), self._problem
        rise = _FIRST_RISE * sum(prices.values())
        for _ in range(_MAX_RISES):
            if self._done(cutoff):
                return
            point = problem.evaluate(Relaxation(problem, prices).choices)
            self._remember(point)
            if point.peak <= problem.limit or point.cost >= min(cutoff, self._cost):
                break
            row = overflowing_row(point, problem)
            prices[row] = prices.get(row, 0) + rise
            rise *= _GROWTH_OF_RISE
        self._splice(cutoff)

    def _find_any_fit(self) -> None:
        limit = self._problem.limit
        smallest = least_memory(self._problem, enough=limit, useless=limit + 1)
        self._remember(smallest.point)
        if smallest.bound > limit:
            self.bound = math.inf

    def _splice(self, cutoff: float) -> None:
        """Splice the plans that fit with those that don't, best at the present prices first."""
        points = ranked(self._seen, self.prices)
        fitting = [point for point in points if point.peak <= self._problem.limit]
        overflowing = [point for point in points if point.peak > self._problem.limit]
        for fits in fitting[:2]:
            for overflows in overflowing[:3]:
                start = fits
                for forwards in (True, False):
                    if self._done(cutoff):
                        return
                    pair = (start, overflows) if forwards else (overflows, start)
                    start = splice(self._problem, *pair, below=int(start.cost)) or start
                    self._offer(start)

    def branch(self, cutoff: float = math.inf, depth: int = _MAX_BRANCH_DEPTH) -> None:
        """Price each half of a large choice, such as whether to shard an embedding, on its own."""
        if self._done(cutoff) or not depth or min(cutoff, self._cost) == math.inf:
            return
        parts = halves(self._problem, self.prices, self._seen, _WORTH_BRANCHING * self.bound)
        self._halves = [
            (kept, type(self)(self._problem.restricted(kept), self._gap, self._deadline))
            for kept in parts
        ]
        for _, half in self._halves:
            half._raise_bound(self.bound)
        self._in_halves(cutoff, lambda half, cost: half.price(cost, self.prices))
        self._in_halves(cutoff, lambda half, cost: half.branch(cost, depth - 1))

    def _in_halves(self, cutoff: float, work: Callable[["ExactSolver", float], None]) -> None:
        for kept, half in sorted(self._halves, key=lambda pair: pair[1].bound):
            try:
                work(half, min(cutoff, self._cost))
            finally:  # also after Ctrl-C
                self._offer(half.best and self._problem.widened(half.best, kept))
                self._raise_bound(min(self._cost, *(side.bound for _, side in self._halves)))

    def close(self, cutoff: float = math.inf, effort: float = 1.0) -> None:
        """Close the gap that `price` and `branch` have left. `effort` scales the work."""
        if self._done(cutoff):
            return
        if self._halves:
            self._in_halves(cutoff, lambda half, cost: self._close_half(half, cost, effort))
            return
        self._seen.clear()
        self._reduce(undominated_options(self._problem))
        relaxation = Relaxation(self._problem, self.prices)
        self._close_gap(relaxation, relaxation.regrets(), cutoff, effort)

    def _close_gap(
        self, relaxation: Relaxation, regrets: list[Table], cutoff: float, effort: float
    ) -> None:
        """Give CP-SAT more and more of the entries of least regret."""
        from shardplan.solver.exact.cp_sat import RestrictedModel, threshold_for  # slow to load

        moments = {row[0] for row in self._rows}
        for entries, work in _MODEL_SIZES:
            if self._done(cutoff) or time.monotonic() >= self._deadline:
                return
            most = self._too_costly(cutoff) - relaxation.bound
            threshold = min(threshold_for(relaxation, regrets, entries), most)
            if effort == 1 and entries > _QUICK_ENTRIES and threshold < most / 2 < math.inf:
                continue  # so large a model takes long, and could close less than half of the gap
            floor = relaxation.bound + threshold
            model = RestrictedModel(relaxation, regrets, floor, threshold + relaxation.rounding)
            limit = int(min(self._problem.limit, 2**62))
            outcome = model.minimise(limit, moments, self._gap, work * effort, self._deadline)
            self._offer(outcome.point)
            self._raise_bound(min(outcome.bound, self._cost))
            if not outcome.finished and min(cutoff, self._cost) < math.inf:
                return

    def _too_costly(self, cutoff: float) -> float:
        """Return the cost from which a plan is too dear to matter, given the gap."""
        target = min(cutoff, self._cost)
        return math.ceil(target / (1 + self._gap)) + 1 if target < math.inf else target

    def _close_half(self, half: "ExactSolver", cutoff: float, effort: float) -> None:
        """Close a half, unless the other stays open and would hold the bound down anyway."""
        if all(side.settled(cutoff) or side.bound >= half.bound for _, side in self._halves):
            half.close(cutoff, effort)
