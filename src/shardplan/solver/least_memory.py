"""The lowest peak that any choices reach, whatever they cost."""

import math
from dataclasses import dataclass

from shardplan.solver.prices import worst_row
from shardplan.solver.problem import Point, Problem
from shardplan.solver.program import EVERY_USE, Row
from shardplan.solver.relaxation import Relaxation

_MAX_ROWS = 4
_TIE_BREAK = 1e-6


@dataclass(frozen=True)
class LeastMemory:
    """The leanest plan found, if any, and a peak that no plan gets under."""

    point: Point | None
    bound: float


def least_memory(problem: Problem, enough: float, useless: float = math.inf) -> LeastMemory:
    """Stops at a peak of `enough` or less, or once the bound reaches `useless`."""
    free = problem.without_costs()
    best: Point | None = None
    bound = 0.0
    rows: dict[Row, float] = {}
    while len(rows) < _MAX_ROWS:
        relaxation = Relaxation(free, {EVERY_USE: _TIE_BREAK, **rows})
        if relaxation.value == math.inf:
            return LeastMemory(None, math.inf)
        point = problem.evaluate(relaxation.choices)
        if point.cost < math.inf and (best is None or point.peak < best.peak):
            best = point
        row = worst_row(point)
        if row in rows or (best and best.peak <= enough):
            break
        rows[row] = 1.0
        bound = max(bound, math.ceil(Relaxation(free, {row: 1.0}).value))
        if bound >= useless or (best and best.peak <= bound):
            break
    return LeastMemory(best, bound)
