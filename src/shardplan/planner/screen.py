"""Quick bounds on any stage, from one block of each kind."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardplan.planner.masks import Masked
from shardplan.planner.stages import Stages
from shardplan.solver.problem import Indices, Table
from shardplan.solver.relaxation import Relaxation

_MAX_PRICES = 5
_ROW = (0,)


class _Plane(NamedTuple):
    """A stage with this many micro-batches in flight, or more, costs at least its blocks' values
    less the worth of its memory. With no `price`, the values are least bytes instead.
    """

    in_flight: float
    price: float | None
    values: Table  # by kind of block
    costs: Table  # of the choices that reach the values
    memory: Table


class Screen:
    """Bounds are worked out for `passes`, and scaled down for a schedule with fewer."""

    def __init__(self, masked: Masked, stages: Stages, passes: float, limit: float) -> None:
        self._masked, self._passes, self._limit = masked, passes, limit
        self._windows = list(map(stages.window, range(max(stages.block_kinds) + 1)))
        self._planes = [self._relaxed(1, 0.0)]
        self._tightened: set[tuple[bytes, float]] = set()

    def bounds(self, counts: Indices, in_flight: Table, passes: float) -> Table:
        """For stages with these `counts` of each kind of block, along the last axis."""
        found = np.zeros(np.broadcast_shapes(counts.shape[:-1], in_flight.shape))
        for least, price, values, *_ in self._planes:
            total = counts @ np.minimum(values, 1e30)
            if price is None:
                own = np.where(total > self._limit, np.inf, 0.0)
            else:
                own = np.where(total < 1e30, total - (price and price * self._limit), np.inf)
            found = np.maximum(found, np.where(in_flight >= least, own, 0.0))
        return np.asarray(np.floor(found * (passes / self._passes)))

    def unlimited(self, counts: Indices) -> float:
        """A bound that holds whatever the memory."""
        return float(counts @ np.minimum(self._planes[0].values, 1e30))

    def least_bytes(self, counts: Indices, in_flight: float) -> float:
        """With none in flight, this is for weights and state alone."""
        self._planes.append(self._relaxed(in_flight, None))
        return float(counts @ np.minimum(self._planes[-1].values, 1e30))

    def overflow(self, counts: Indices, in_flight: float) -> float:
        """Roughly how far a stage's quickest choices are over the limit; 0 once it is priced."""
        if (counts.tobytes(), in_flight) in self._tightened:
            return 0.0
        fixed, each = counts @ self._planes[0].memory
        return max(0.0, float(fixed + in_flight * each - self._limit))

    def tighten(self, counts: Indices, in_flight: float, enough: float, gap: float) -> None:
        """Search the price of one stage's memory, until its bound is `enough` or near its best."""
        self._tightened.add((counts.tobytes(), in_flight))

        def totals(plane: _Plane) -> tuple[float, float]:
            fixed, each = counts @ plane.memory
            return float(counts @ plane.costs), float(fixed + in_flight * each)

        quick, lean = totals(self._planes[0]), None
        price = quick[0] / self._limit / 2
        for _ in range(_MAX_PRICES):
            self._planes.append(self._relaxed(in_flight, price))
            bound = float(counts @ self._planes[-1].values) - price * self._limit
            if bound >= enough:
                return
            if (found := totals(self._planes[-1]))[1] <= self._limit:
                lean = found
            else:
                quick = found
            if lean is None:
                if self.least_bytes(counts, in_flight) > self._limit:
                    return
                lean = totals(self._planes[-1])
            if not (lean[0] < math.inf and lean[1] < quick[1]):
                return
            price = max(0.0, lean[0] - quick[0]) / (quick[1] - lean[1])
            if quick[0] + price * (quick[1] - self._limit) <= bound * (1 + gap / 4):
                return

    def _relaxed(self, in_flight: float, price: float | None) -> _Plane:
        values, costs, memory = [], [], []
        masked = self._masked if price != 0 else self._masked.at_least_recomputation()
        for window in self._windows:
            problem, is_activation = masked.window(window, self._passes)
            uses = zip(problem.uses, is_activation, strict=True)
            weighed = replace(problem, uses=[own * in_flight if a else own for own, a in uses])
            if price is None:
                relaxation = Relaxation(weighed.without_costs(), {_ROW: 1.0})
            else:
                relaxation = Relaxation(weighed, {_ROW: price})
            choices, held = relaxation.choices, [0.0, 0.0]
            for (sites, table), kind in zip(problem.use_terms(), is_activation, strict=True):
                held[kind] += float(sites.entries(table, choices).sum())
            cost = relaxation.value - (price or 0) * (held[0] + in_flight * held[1])
            costs.append(problem.evaluate(choices).cost if price is None else cost)
            values.append(relaxation.value)
            memory.append(held)
        found = np.minimum(np.array(costs, dtype=float), 1e30)
        return _Plane(in_flight, price, np.array(values), found, np.array(memory))
