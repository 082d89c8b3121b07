"""The next memory prices to try, by cutting planes over the plans seen so far (Kelley, 1960).

Each plan's priced cost is linear in the prices, and the bound is the least of those over all plans.
A linear program finds where that is highest, for the plans that are known.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from shardplan.solver.exact.program import Row
from shardplan.solver.problem import Point, Problem

_STEP = 0.25


def worst_row(point: Point) -> Row:
    """The moments at which a plan peaks. Identical layers tie, and so share one price."""
    return tuple(np.flatnonzero(point.profile == point.profile.max()).tolist())


def with_row_for(point: Point, rows: list[Row], problem: Problem) -> list[Row]:
    """The rows to price next: these, and a new one for where this plan overflows, if there is one.

    Where a layer's own buffers decide, pricing one layer only moves the peak to the next. So at a
    second peak of one kind, if several such moments overflow, the new row has them all. If most of
    them do, it has every moment of that kind, which keeps the layers alike and so quick to solve.
    """
    preferred = [worst := worst_row(point)]
    if worst not in rows and len(rows) > 1:
        kinds, overflowing = problem.structure.moment_kinds, overflowing_row(point, problem)
        is_alike = kinds == kinds[worst[0]]
        if len(overflowing) > 2 and any(is_alike[list(row)].any() for row in rows):
            every = tuple(np.flatnonzero(is_alike).tolist())
            first = every if 2 * len(overflowing) > len(every) else overflowing
            preferred = [first, overflowing, worst]
    return rows + [row for row in preferred if row not in rows][:1]


def overflowing_row(point: Point, problem: Problem) -> Row:
    """The moments that overflow, of the peak's kind."""
    kinds = problem.structure.moment_kinds
    overflows = (kinds == kinds[point.profile.argmax()]) & (point.profile > problem.limit)
    return tuple(np.flatnonzero(overflows).tolist())


def row_use(point: Point, row: Row) -> float:
    """The memory that a plan holds, as a row counts it."""
    return float(point.profile[list(row)].mean())


def ranked(points: Sequence[Point], prices: Mapping[Row, float]) -> list[Point]:
    """The distinct plans, cheapest first with their memory at these prices."""

    def priced(point: Point) -> float:
        return point.cost + sum(row_use(point, row) * price for row, price in prices.items())

    return list({point.choices.tobytes(): point for point in sorted(points, key=priced)}.values())


def towards(best: Mapping[Row, float], proposed: Mapping[Row, float]) -> dict[Row, float]:
    """Go only part of the way from the best prices. With many rows, whole steps swing about."""
    rows = sorted({*best, *proposed})
    return {row: (1 - _STEP) * best.get(row, 0) + _STEP * proposed.get(row, 0) for row in rows}


def next_prices(
    points: Sequence[Point], rows: Sequence[Row], limit: float, ceiling: float
) -> tuple[dict[Row, float], float]:
    """The prices that would give the highest bound if these were the only plans, and that bound.

    All the memory together may cost at most `ceiling` times the cheapest plan.
    """
    from ortools.linear_solver import pywraplp  # slow to load, and needed only if memory binds

    cost_unit = max(1.0, min(point.cost for point in points))
    memory_unit = max(1.0, limit or min(point.peak for point in points))
    program = pywraplp.Solver.CreateSolver("GLOP")
    bound = program.NumVar(-program.infinity(), program.infinity(), "")
    prices = [program.NumVar(0, ceiling, "") for _ in rows]
    program.Add(program.Sum(prices) <= ceiling)
    for point in points:
        cut = program.Constraint(-program.infinity(), point.cost / cost_unit)
        cut.SetCoefficient(bound, 1)
        for price, row in zip(prices, rows, strict=True):
            cut.SetCoefficient(price, (limit - row_use(point, row)) / memory_unit)
    program.Maximize(bound)
    if program.Solve() != program.OPTIMAL:
        return {}, 0.0
    best = {
        row: price.solution_value() * cost_unit / memory_unit
        for row, price in zip(rows, prices, strict=True)
    }
    return best, bound.solution_value() * cost_unit
