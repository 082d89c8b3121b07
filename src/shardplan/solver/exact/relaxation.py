"""Eliminate every node with memory priced instead of limited: a plan and a lower bound at once.

A plan that fits pays at most the prices times the limit for its memory. So the least priced cost,
less that amount, is a bound at any prices. A forward pass of min-plus elimination finds that cost.
Passes backwards then give the choices that reach it, and each entry's regret.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from shardplan.solver.exact.ordering import elimination_order
from shardplan.solver.exact.program import Given, Part, Row, program
from shardplan.solver.minplus import minimum_of_sum, spread, sum_in_slabs
from shardplan.solver.problem import Indices, Problem, Table

# Cost per unit of memory, for each row that has a price.
Prices = Mapping[Row, float]

# A graph too wide to eliminate with joint tables of this size is eliminated approximately.
_MAX_JOINT_ENTRIES = 2 * 10**7
_MAX_WIDTH = 6
# Priced sums are not whole numbers. This share of a sum covers its rounding error.
_ROUNDING = 1e-11
_SINGLE_ROUNDING = 1e-5  # the same for tables in single precision, which only bounds can use


def _width(problem: Problem) -> int:
    if elimination_order(problem.structure, 2).exact:
        return 2
    affordable = math.log(_MAX_JOINT_ENTRIES, max(2, *problem.sizes))
    return max(2, min(_MAX_WIDTH, int(affordable) - 1))


class Relaxation:
    """`value` is at most the least cost plus priced memory, and equals it if the order is exact."""

    def __init__(self, problem: Problem, prices: Prices) -> None:
        self.problem = problem
        self._dtype: DTypeLike = np.float32 if problem.is_single else np.float64
        self.prices = {row: price for row, price in sorted(prices.items()) if price > 0}
        self.program = program(problem.structure, _width(problem), tuple(self.prices))
        self._values = [self._given(given) for given in self.program.givens]
        total = 0.0
        for step in self.program.steps:
            for part in step:
                self._values.append(minimum_of_sum(self._operands(part)))
                if part.joints.shape[1] == 1:
                    total += float(self._values[-1]) * len(part.joints)
        self._error = _ROUNDING if self.prices else 0.0
        if problem.is_single:
            self._error = _SINGLE_ROUNDING
        self.rounding = self._error * total if total < math.inf else 0.0
        self.value = total - self.rounding

    @property
    def bound(self) -> float:
        """No choices within the memory limit cost less."""
        return self.value - sum(price * self.problem.limit for price in self.prices.values())

    def values_of_parts(self, part_of_node: Indices, parts: int) -> Table:
        """Return each part's share of `value`, where no table joins two parts of the problem."""
        totals = np.zeros(parts)
        for part in (part for step in self.program.steps for part in step):
            if part.joints.shape[1] == 1:
                np.add.at(totals, part_of_node[part.joints[:, 0]], self._values[part.result])
        return totals * (1 - self._error)

    def _given(self, given: Given) -> Table:
        total: Table = np.zeros([self.problem.sizes[kind] for kind in given.kinds], self._dtype)
        for table, axes, weights in given.terms:
            if weights is None:
                total += spread(self.problem.costs[table], axes, total.ndim)
            else:
                price = sum(map(float.__mul__, weights, self.prices.values()))
                total += price * spread(self.problem.uses[table], axes, total.ndim)
        return total

    def _operands(self, part: Part) -> list[Table]:
        rank = part.joints.shape[1]
        return [spread(self._values[value], axes, rank) for value, axes in part.operands]

    @cached_property
    def choices(self) -> Indices:
        """The options that reach `value`. Ties go to the earliest option."""
        choices = np.zeros(len(self.problem.structure.kinds), dtype=np.intp)
        for step in reversed(self.program.steps):
            total = np.zeros((1, 1))
            for part in step:
                for value, axes in part.operands:
                    table = spread(self._values[value], tuple([a or -1 for a in axes]), len(axes))
                    others = [choices[part.joints[:, axis]] for axis in sorted(axes)[1:]]
                    total = total + (table.T[tuple(others[::-1])] if others else table)
            choices[step[0].joints[:, 0]] = total.argmin(axis=1)
        return choices

    def regrets(self) -> list[Table]:
        """For each given, the least that `value` rises by when an entry of it must be taken.

        A given that stands for many places gets the least over them.
        """
        regrets = [np.full(value.shape, np.inf if value.ndim else 0.0) for value in self._values]
        for step in reversed(self.program.steps):
            for part in step:
                least = self._values[part.result]
                outside = regrets[part.result] - np.where(np.isinf(least), 0.0, least)
                operands = self._operands(part)
                outside = np.broadcast_to(outside, (len(operands[0]), *outside.shape))
                for rows, joint in sum_in_slabs([outside, *operands]):
                    for value, axes in part.operands:
                        absent = tuple(axis for axis in range(joint.ndim) if axis not in axes)
                        target = spread(regrets[value], axes, joint.ndim)[rows]
                        np.minimum(target, joint.min(axis=absent, keepdims=True), out=target)
        return regrets[: len(self.program.givens)]
