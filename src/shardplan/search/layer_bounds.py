"""Quick bounds on any pipeline stage, from one block of each kind.

Solve a block alone, with its neighbours' choices left free. No block of that kind can cost less
inside a model, so a stage costs at least the sum of its blocks' minima. That ignores memory. To
count it, give each byte a price, add its worth to every block's cost, and subtract the worth of
the whole limit. Any plan that fits pays no more than is subtracted, so this is a bound at any
price. It is the Lagrangian relaxation of the limit at one moment: when the backward pass starts.

A stage is given as its `counts`: how many blocks it has of each kind.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.cost.masks import Masked
from shardplan.solver.exact.relaxation import Relaxation
from shardplan.solver.problem import Indices, Problem, Table
from shardplan.step.keys import memory_kind
from shardplan.step.pipeline.stages import Stages

_MAX_PRICES = 5
# The first price to try, as `PriceHint` has it, and how it rises if that is too low.
_FIRST_SHARE, _RISE = 0.5, 4
_THE_ONE_MOMENT = (0,)
# Stands for infinity where a count of 0 may multiply it.
_NEVER = 1e30
# Memory has three columns. Only activations are held for each micro-batch in flight.
_RESIDENT, _TEMPORARIES, _ACTIVATIONS = range(3)
_COLUMNS = {"temporaries": _TEMPORARIES, "activations": _ACTIVATIONS}


class Line(NamedTuple):
    """A bound on a step's time that falls as the memory limit rises."""

    ns: float
    ns_per_byte: float

    def at(self, limit_bytes: float) -> float:
        """The bound under one limit."""
        return math.floor(self.ns - self.ns_per_byte * limit_bytes) if limit_bytes < math.inf else 0


@dataclass
class PriceHint:
    """The last good price of all of a device's memory, as a share of the stage's cost."""

    share: float = 0.0


class _Totals(NamedTuple):
    """A stage's cost and memory under some choices."""

    ns: float
    bytes: float


class _Blocks:
    """One block of each kind, under one mask, as one problem of independent parts."""

    def __init__(self, masked: Masked, stages: Stages, passes: float) -> None:
        self._masked, self._passes = masked, passes
        self.stage, self.kind_of_node = stages.one_of_each_kind
        self.kinds = stages.running_counts.shape[1]
        self.columns = [_COLUMNS.get(memory_kind(key), _RESIDENT) for key in self.stage.use_keys]

    @cached_property
    def problem(self) -> Problem:
        return self._masked.problem(self.stage, self._passes, 1, math.inf).in_single_precision()

    def memory(self, choices: Indices | None) -> Table:
        """By kind of block and column. With no choices, every table is at its least."""
        held = np.zeros((self.kinds, 3))
        tables = zip(self.stage.structure.uses, self._masked.uses(self.stage), strict=True)
        for (sites, table), column in zip(tables, self.columns, strict=True):
            amounts = table.min() if choices is None else sites.entries(table, choices)
            np.add.at(held[:, column], self.kind_of_node[sites.nodes[:, 0]], amounts)
        return held

    def costs(self, choices: Indices) -> Table:
        """By kind of block."""
        totals = np.zeros(self.kinds)
        for sites, table in self.problem.cost_terms():
            np.add.at(totals, self.kind_of_node[sites.nodes[:, 0]], sites.entries(table, choices))
        return np.minimum(totals, _NEVER)


class _AtPrice:
    """The blocks solved at one price of memory, with this many micro-batches in flight.

    `minima` has each kind of block's least cost plus the worth of its memory. With no price, time
    counts for nothing, and they are its least bytes.
    """

    def __init__(self, blocks: _Blocks, in_flight: float, price: float | None) -> None:
        self._blocks, self.in_flight, self.price = blocks, in_flight, price
        problem = blocks.problem
        if in_flight != 1:
            pairs = zip(problem.uses, blocks.columns, strict=True)
            uses = [
                table * float(in_flight) if at == _ACTIVATIONS else table for table, at in pairs
            ]
            problem = replace(problem, uses=uses)
        if price is None:
            problem, price = problem.without_costs(), 1.0
        self._relaxation: Relaxation | None = Relaxation(problem, {_THE_ONE_MOMENT: float(price)})
        minima = self._relaxation.values_of_parts(blocks.kind_of_node, blocks.kinds)
        self.minima = np.minimum(minima, _NEVER)

    @cached_property
    def _choices(self) -> Indices:
        """Those that reach the minima. The relaxation is large, and not needed after this."""
        assert self._relaxation
        choices, self._relaxation = self._relaxation.choices, None
        return choices

    @cached_property
    def _memory(self) -> Table:
        return self._blocks.memory(self._choices)

    def totals(self, counts: Indices, in_flight: float) -> _Totals:
        """A stage's, under the choices that reach the minima."""
        costs = self._blocks.costs(self._choices) if self.price is None else self.minima
        if self.price:
            costs = costs - self.price * self._memory @ (1, 1, self.in_flight)
        return _Totals(float(counts @ costs), float(counts @ self._memory @ (1, 1, in_flight)))


class LayerBounds:
    """Bounds are worked out for `passes`, and scaled down for a schedule with fewer."""

    def __init__(
        self,
        masked: Masked,
        stages: Stages,
        passes: float,
        limit_bytes: float,
        hint: PriceHint | None = None,
    ) -> None:
        self._masked, self._stages, self._passes, self._limit = masked, stages, passes, limit_bytes
        self._hint = hint or PriceHint()
        self._blocks = _Blocks(masked, stages, passes)
        self._least_memory = self._blocks.memory(None)
        self._priced: list[_AtPrice] = []
        self._tightened: set[tuple[bytes, float]] = set()

    @cached_property
    def _quickest(self) -> _AtPrice:
        """Where memory is free."""
        masked, blocks = self._masked.at_least_recomputation(), self._blocks
        if masked is not self._masked:
            blocks = _Blocks(masked, self._stages, self._passes)
        return _AtPrice(blocks, 1, 0.0)

    def bounds(
        self, counts: Indices, in_flight: Table, passes: float, every: bool = False
    ) -> Table:
        """For many stages at once: the best bound of any price so far, or infinity if none fits.

        With `every`, all the stages are needed, so one that can't fit rules out the rest.
        """
        resident, temporaries, activations = np.moveaxis(counts @ self._least_memory, -1, 0)
        least_bytes = resident + temporaries + in_flight * activations
        best = np.where(least_bytes > self._limit, np.inf, 0.0)
        if (best.max() if every else best.min()) == math.inf:
            return best
        for priced in (self._quickest, *self._priced):
            total = counts @ priced.minima
            if priced.price is None:
                bound = np.where(total > self._limit, np.inf, 0.0)
            else:
                worth_of_limit = priced.price and priced.price * self._limit
                bound = np.where(total < _NEVER, total - worth_of_limit, np.inf)
            best = np.maximum(best, np.where(in_flight >= priced.in_flight, bound, 0.0))
        return np.asarray(np.floor(best * (passes / self._passes)))

    def unlimited(self, counts: Indices, passes: float) -> float:
        """A bound that holds whatever the memory. Past its own passes, it counts no more work."""
        return float(counts @ self._quickest.minima) * min(1, passes / self._passes)

    def lines(self, stages: int, passes: float) -> list[Line]:
        """For the whole model in some stages, under any limit: the mean of the stages' bounds."""
        counts, scale = self._stages.running_counts[-1], min(1, passes / self._passes)
        return [
            Line(float(counts @ priced.minima) / stages * scale, priced.price * scale)
            for priced in self._priced
            if priced.price and priced.in_flight == 1
        ]

    def resident_bytes(self, counts: Indices) -> float:
        """The least that weights and state take."""
        return float(counts @ self._least_memory[:, _RESIDENT])

    def least_bytes(self, counts: Indices, in_flight: float) -> float:
        """A peak that no choices get under."""
        self._priced.append(_AtPrice(self._blocks, in_flight, None))
        return float(counts @ self._priced[-1].minima)

    def overflow(self, counts: Indices, in_flight: float) -> float:
        """Roughly how far a stage's quickest choices are over the limit; 0 once it is priced."""
        if (counts.tobytes(), in_flight) in self._tightened:
            return 0.0
        return max(0.0, self._quickest.totals(counts, in_flight).bytes - self._limit)

    def tighten(self, counts: Indices, in_flight: float, enough_ns: float, gap: float) -> None:
        """Search the price of one stage's memory, until its bound is enough or near its best.

        It keeps the last choices that overflow and the last that fit. The next price is the one at
        which those two cost the same, and no price gives a higher bound than they cost there.
        """
        self._tightened.add((counts.tobytes(), in_flight))
        overflowing, fitting = self._quickest.totals(counts, in_flight), None
        best_ns = free_ns = overflowing.ns
        price = (self._hint.share or _FIRST_SHARE) * free_ns / self._limit
        for attempt in range(_MAX_PRICES):
            self._priced.append(priced := _AtPrice(self._blocks, in_flight, price))
            bound_ns = float(counts @ priced.minima) - price * self._limit
            if bound_ns > best_ns:
                best_ns, self._hint.share = bound_ns, price * self._limit / free_ns
            if bound_ns >= enough_ns:  # it goes on from here if more is asked for later
                self._tightened.discard((counts.tobytes(), in_flight))
                return
            if (totals := priced.totals(counts, in_flight)).bytes <= self._limit:
                fitting = totals
            else:
                overflowing = totals
            if fitting is None and attempt == 0:
                price *= _RISE
                continue
            if fitting is None:
                if self.least_bytes(counts, in_flight) > self._limit:
                    return
                fitting = self._priced[-1].totals(counts, in_flight)
            if not (fitting.ns < _NEVER and fitting.bytes < overflowing.bytes):
                return
            price = max(0.0, fitting.ns - overflowing.ns) / (overflowing.bytes - fitting.bytes)
            highest_ns = overflowing.ns + price * (overflowing.bytes - self._limit)
            if highest_ns <= bound_ns * (1 + gap / 4):
                return
