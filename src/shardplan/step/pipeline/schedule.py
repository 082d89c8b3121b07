"""How long micro-batches take to pass through pipeline stages, and how many each stage holds.

A step is as long as its critical path. That path goes forward through the stages before some stage,
takes in all of that stage's micro-batches, and comes back. On the way, the stage waits twice for
the stages after it: for its first gradient, and for its last. It fills the first wait with the
forward passes that it runs ahead, and the second with their backward passes. The step is the
longest such path, over all the stages.

`1f1b` and `interleaved` are Megatron-LM's (Narayanan et al., 2021). `zero-bubble` (Qi et al., 2024)
and `dualpipe-v` (DeepSeek-AI, 2024) are as `torch.distributed.pipelining` has them. They put off
the weights' gradients, for which no other stage waits, and fill the waits with those too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan.hardware.kernels import Amount
from shardplan.request.recipe import SPLIT_BACKWARD, ScheduleName
from shardplan.solver.problem import Table

# `Schedule.cost_for` takes the slope of a step's time over this share of a stage's cost.
_NUDGE = 0.01


class PassShares(NamedTuple):
    """Of a micro-batch's time: its forward pass, and its weights' gradients."""

    forward: float = 1 / 3
    weights: float = 1 / 3


class Schedule(NamedTuple):
    """With one stage, it is plain gradient accumulation."""

    stages: int = 1
    micro_batches: int = 1
    virtual_stages: int = 1  # how many separate chunks of the model each stage holds
    name: ScheduleName = "1f1b"
    shares: PassShares = PassShares()

    @property
    def passes(self) -> float:
        """How many times as long as one stage's micro-batch a step is, if stages are equal."""
        idle_share = max(self.shares.forward, 1 - 2 * self._deferred_share)
        return self.micro_batches + (self.stages - 1) / self.virtual_stages * idle_share

    @property
    def _deferred_share(self) -> float:
        return self.shares.weights if self.name in SPLIT_BACKWARD else 0.0

    def stage_of(self, chunk: int) -> int:
        """Chunks go round the stages. Under `dualpipe-v` they go out and come back."""
        if self.name == "dualpipe-v":
            return min(chunk, 2 * self.stages - 1 - chunk)
        return chunk % self.stages

    @property
    def holds_last_chunk(self) -> bool:
        """Whether the model's last chunk keeps many micro-batches, for its weights' gradients.

        Otherwise its backward pass follows its forward pass at once, and it holds one.
        """
        return self.name == "zero-bubble"

    def in_flight(self, stage: int) -> float:
        """The most micro-batches whose activations a stage holds, as a mean over its chunks.

        A last chunk that holds only one isn't in the mean.
        """
        later, chunks = self.stages - 1 - stage, self.virtual_stages
        if self.name == "dualpipe-v":
            return self.stages + 0.5 if stage else 2 * self.stages
        if self.name == "1f1b":
            return min(later + 1, self.micro_batches)
        if self.name == "zero-bubble" or not later:
            return self.stages
        return min((2 * later + (chunks - 1) * self.stages + 1) / chunks, self.micro_batches)

    def least_in_flight(self, stage: int) -> float:
        """What every one of a stage's blocks holds, as memory is counted."""
        has_last_chunk = stage == self.stage_of(self.stages * self.virtual_stages - 1)
        return 1 if has_last_chunk and not self.holds_last_chunk else self.in_flight(stage)

    def step_ns(self, costs: Sequence[float]) -> float:
        """A stage's cost is what a step would take if every stage were like it.

        The step only rises with each cost, and is never taken as less than their mean. The search's
        bounds rest on both.
        """
        if self.stages == 1 or math.inf in costs:
            return max(costs)
        return math.floor(self.longest_ns(np.array(costs, dtype=float)))

    def longest_ns(self, costs: Table) -> Table:
        """The same for many steps at once, with finite costs. The stages are the last axis."""
        stages, up_to = np.arange(self.stages, dtype=float), costs.cumsum(axis=-1)
        paths = self.from_stage(stages, costs, up_to[..., -1:] - up_to)
        paths = paths + self.to_stage(stages, costs, up_to - costs)
        return np.asarray(np.maximum(paths.max(axis=-1), up_to[..., -1] / self.stages))

    def to_stage(self, stage: Amount, cost: Amount, earlier_cost: Amount) -> Table:
        """The part of a stage's path that lies in the earlier ones, given their total cost."""
        deferred = self._deferred_share
        both_ways = (1 - deferred) * earlier_cost - stage * deferred * cost
        longest = np.maximum(self.shares.forward * earlier_cost, both_ways)
        return np.asarray(longest / self.virtual_stages / self.passes)

    def from_stage(self, stage: Amount, cost: Amount, later_cost: Amount) -> Table:
        """The rest of it: the stage's own work, and its waits for the later stages."""
        stages, micro_batches, chunks, name, (forward, _) = self
        ahead = (stages - 1 - stage) * (2 if name == "interleaved" else 1)
        # With so few micro-batches that it runs them all ahead, it waits only once. So it does with
        # no backward pass, and then nothing fills that wait.
        most_ahead = (micro_batches - stages) * chunks + stages - 1 if forward < 1 else 0
        round_trip = (1 - self._deferred_share) * later_cost
        first_wait = np.maximum(0, round_trip - np.minimum(ahead, most_ahead) * forward * cost)
        last_wait = np.maximum(0, round_trip - ahead * (1 - forward) * cost) * (ahead < most_ahead)
        return np.asarray((micro_batches * cost + (first_wait + last_wait) / chunks) / self.passes)

    def cost_for(self, step_ns: float, stage: int, costs: Sequence[float]) -> float:
        """A cost at which one stage makes the step take so long, beside the others' `costs`.

        Its own work alone does so at some cost. The step is convex in the cost, so following its
        slope down from there never passes the least such cost.
        """
        changed, high_cost = (
            np.array(costs, dtype=float),
            step_ns * self.passes / self.micro_batches,
        )
        changed[stage] = high_cost
        longest_ns = float(self.longest_ns(changed))
        changed[stage] = high_cost * (1 + _NUDGE)
        rise_ns = float(self.longest_ns(changed)) - longest_ns
        return (
            high_cost - (longest_ns - step_ns) / rise_ns * high_cost * _NUDGE
            if rise_ns
            else high_cost
        )
