"""Bounds on whole steps, from those on their blocks, for many candidates at once.

A stage costs at least the sum of its blocks. A recipe has one ZeRO stage and one mode of
recomputation, so each pair is summed, and dropped if it can't fit. Otherwise memory gets a price,
as in `layer_bounds.py`. A block's least cost is concave in that price, so the line between two
prices that were solved is a bound at those between.
"""

import math
from typing import NamedTuple

import numpy as np

from shardplan.cost.coarse.trees import Trees
from shardplan.cost.masks import Mask
from shardplan.graph.recomputation import MODES
from shardplan.search.coarse_blocks import NEVER, SOLVED_PRICES, CoarseBlocks, zero_stages
from shardplan.solver.problem import Indices, Table
from shardplan.step.classify import numbered
from shardplan.step.pipeline.cuts import even_stages, moves_cuts
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import longest_stage

# The prices at which bounds are read, in the same units as those that were solved.
_READ_PRICES = np.array([0, *np.geomspace(0.004, 4, 40)])
# The micro-batches in flight are rounded down, to so many values in each doubling.
_LEVELS = 8
_TOO_LONG_NS = 1e-6 * NEVER


class StepBounds(NamedTuple):
    """By column: a time that no plan beats, and the cost of each stage if the cuts are even."""

    ns: Table
    stages_ns: Table | None = None


class CoarseBounds:
    """Under one memory limit, and a mask that takes away no less than the blocks' own."""

    def __init__(self, blocks: CoarseBlocks, trees: Trees, mask: Mask, limit_bytes: float) -> None:
        self._blocks, self._trees, self._stages = blocks, trees, trees.stages
        self._is_recipe, self._limit_bytes = mask.is_recipe, limit_bytes
        modes = [at for at, mode in enumerate(MODES) if mask.recompute in (None, mode)]
        cases = zero_stages(mask) if mask.is_recipe and blocks.ns.shape[1] > 1 else slice(None)
        self._ns = blocks.ns[:, cases][:, :, modes]
        self._each_pass_ns = blocks.each_pass_ns[:, :, modes]
        if mask.is_recipe and self._each_pass_ns.size:
            self._each_pass_ns = self._each_pass_ns[:, cases]
        self._extra_bytes = blocks.extra_bytes[:, cases]
        self._fixed_bytes = blocks.fixed_bytes[:, :, modes]
        self._activation_bytes = blocks.activation_bytes[:, :, modes]
        self._by_in_flight: dict[float, Table] = {}
        self._by_schedule: dict[Schedule, StepBounds] = {}

    def least_ns(self, schedules: list[Schedule]) -> Table:
        """Under any of these schedules, by column."""
        least = np.full(self._ns.shape[-1], np.inf)
        for schedule in sorted(schedules, key=lambda each: each.passes):
            if (self.at_any_memory(schedule.stages, schedule.passes) < least).any():
                least = np.minimum(least, self.under(schedule).ns)
        return least

    def at_any_memory(self, stages: int, passes: float) -> Table:
        """The stages' mean cost, by column. Fewer passes than were solved for scale it down."""
        solved = self._blocks.passes
        by_kind = self._with_passes(max(passes, solved)).min(axis=(1, 2))
        return _rounded_down(
            self._stages.running_counts[-1] @ by_kind / stages * min(1, passes / solved)
        )

    def under(self, schedule: Schedule) -> StepBounds:
        """Each is infinite where no plan fits."""
        if schedule not in self._by_schedule:
            if not self._is_recipe and moves_cuts(self._stages, schedule):
                self._by_schedule[schedule] = StepBounds(
                    _rounded_down(self._with_any_cuts(schedule))
                )
            else:
                self._by_schedule[schedule] = self._with_even_cuts(schedule)
        return self._by_schedule[schedule]

    def _with_passes(self, passes: float) -> Table:
        more = passes - self._blocks.passes
        return self._ns + more * self._each_pass_ns if more else self._ns

    def _boundary_ns(self, schedule: Schedule) -> Table:
        return schedule.passes * self._blocks.crossing_ns[schedule.virtual_stages > 1]

    def _with_even_cuts(self, schedule: Schedule) -> StepBounds:
        even = even_stages(self._stages, schedule)
        received_ns, sent_ns = self._boundary_ns(schedule)
        if self._is_recipe:
            costs = self._of_recipes(even.counts, even.in_flight, schedule.passes)
        else:
            costs = np.empty((self._ns.shape[-1], schedule.stages))
            levels = self._levels(even.in_flight)
            for level in set(levels.tolist()):
                counts, numbers = numbered(map(tuple, even.counts[levels == level].tolist()))
                own = self._at_best_price(np.array(counts), level, schedule.passes)
                costs[:, levels == level] = own[numbers].T
        costs = costs + (received_ns[even.starts] + sent_ns[even.stops]).sum(axis=1)
        costs = costs.reshape(-1, *costs.shape[-2:])
        return StepBounds(
            _rounded_down(schedule.longest_ns(costs).min(axis=0)), _rounded_down(costs.min(axis=0))
        )

    def _of_recipes(self, counts: Indices, in_flight: Table, passes: float) -> Table:
        """By ZeRO stage, mode, column and pipeline stage."""

        def by_stage(by_kind: Table) -> Table:
            return np.asarray(by_kind.transpose(1, 2, 3, 0) @ counts.T)

        held_bytes = by_stage(self._fixed_bytes + self._extra_bytes)
        held_bytes = held_bytes + by_stage(self._activation_bytes) * in_flight
        return np.where(held_bytes > self._limit_bytes, NEVER, by_stage(self._with_passes(passes)))

    def _levels(self, in_flight: Table) -> Table:
        """Rounded down, and more roughly if they are under half of what was solved for."""
        doublings = np.floor(_LEVELS * np.log2(in_flight / self._blocks.in_flight)) / _LEVELS
        doublings = np.where(doublings > -1, doublings, np.floor(doublings))
        return np.asarray(self._blocks.in_flight * 2**doublings)

    def _at_best_price(self, counts: Indices, in_flight: float, passes: float) -> Table:
        """The costs of stages with these `counts` of blocks, by stage and column."""
        added_ns = counts @ (self._with_passes(passes) - self._ns)[:, 0].min(axis=1)
        if self._limit_bytes == math.inf:
            return np.asarray(counts @ self._ns[:, 0].min(axis=1) + added_ns)
        if in_flight not in self._by_in_flight:
            self._by_in_flight[in_flight] = self._at_each_price(in_flight)
        priced, least_bytes = self._by_in_flight[in_flight], self._least_bytes(in_flight)
        ns = (counts @ priced.reshape(len(priced), -1)).reshape(len(counts), *priced.shape[1:])
        worth_of_limit = self._blocks.unit_price * self._limit_bytes * _READ_PRICES
        ns = (ns - worth_of_limit[:, np.newaxis]).max(axis=1) + added_ns
        return np.where(counts @ least_bytes > self._limit_bytes, NEVER, ns)

    def _least_bytes(self, in_flight: float) -> Table:
        even_bytes = self._fixed_bytes + in_flight * self._activation_bytes
        return np.asarray(even_bytes[:, 0].min(axis=1) + self._extra_bytes[:, 0, 0])

    def _at_each_price(self, in_flight: float) -> Table:
        """A block's least cost plus the worth of its memory, by kind, price and column."""
        # With fewer in flight than was solved for, what is beyond an even share is worth less.
        prices = _READ_PRICES * min(1, in_flight / self._blocks.in_flight)
        weights = [np.interp(prices, SOLVED_PRICES, row) for row in np.eye(len(SOLVED_PRICES))]
        ns = np.transpose(weights) @ self._ns.reshape(*self._ns.shape[:2], -1)
        past_the_last = np.maximum(0, prices - SOLVED_PRICES[-1])[:, None, None]
        even_bytes = self._fixed_bytes + in_flight * self._activation_bytes
        worth = _READ_PRICES[:, None, None] * even_bytes + past_the_last * self._extra_bytes[:, :1]
        return np.asarray((ns.reshape(worth.shape) + self._blocks.unit_price * worth).min(axis=2))

    def _with_any_cuts(self, schedule: Schedule) -> Table:
        """The commonest layers go, one by one, to whichever stage they slow the least.

        That gives the least cost of the slowest stage, and the least mean cost.
        """
        stages, totals = schedule.stages, self._stages.running_counts[-1]
        common = int(totals.argmax())
        is_as_dear = self._trees.is_as_dear_as(common)
        layers, longest = int(totals[is_as_dear].sum()), longest_stage(self._stages.count, stages)
        counts = np.outer(np.arange(longest + 1), np.arange(len(totals)) == common)
        in_flight = np.array(list(map(schedule.in_flight, range(stages))))
        levels, numbers = numbered(self._levels(in_flight).tolist())
        costs = np.stack([self._at_best_price(counts, each, schedule.passes) for each in levels])
        added_ns = np.where(costs[:, 1:] < NEVER, np.diff(costs, axis=1), NEVER)

        def least(by_level: Table) -> Table:
            every = by_level[numbers].reshape(stages * longest, -1)
            return np.partition(every, layers - 1, axis=0)[:layers]

        others_ns = totals * ~is_as_dear @ self._with_passes(schedule.passes).min(axis=(1, 2))
        crossing_ns = (stages - 1) * self._boundary_ns(schedule)[:, 1:-1].min(axis=1).sum()
        mean_ns = (least(added_ns).sum(axis=0) + others_ns + crossing_ns) / stages
        slowest_ns = least(costs[:, 1:])[-1]
        own_work_ns = slowest_ns * schedule.micro_batches / schedule.passes
        return np.asarray(np.maximum(mean_ns, own_work_ns))


def _rounded_down(ns: Table) -> Table:
    return np.where(ns < _TOO_LONG_NS, np.floor(ns), np.inf)
