"""A plan as the search holds it: the solver's choices among the options of one mesh."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardplan.cost.masks import Mask, unmasked
from shardplan.cost.options import Options
from shardplan.cost.pricing import Pricing
from shardplan.hardware.mesh import Mesh
from shardplan.search.candidates import Candidate
from shardplan.solver.problem import Indices, Point
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Chunks, Stages


@dataclass(frozen=True)
class Solution:
    """For each pipeline stage, `cuts` has its blocks and `points` its choices."""

    pricing: Pricing
    schedule: Schedule
    cuts: list[Chunks]
    points: list[Point]
    mask: Mask = field(default_factory=Mask)
    # What has been read out of it. A replan often ends with the same solution.
    readings: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def mesh(self) -> Mesh:
        """One stage's devices."""
        return self.pricing.options.mesh

    @property
    def candidate(self) -> Candidate:
        """The one that it was found on."""
        purposes = self.mask.splitting.purposes if self.mask.splitting else None
        return Candidate(self.mesh, self.schedule.stages, self.schedule.micro_batches, purposes)

    def repriced(self, options: Options, stages: Stages) -> "Solution":
        """The same choices at other prices. `options` must list what this one's do."""
        return priced(
            Pricing(options), stages, self.schedule, self.cuts, [p.choices for p in self.points]
        )

    @cached_property
    def step_ns(self) -> float:
        """The step's time."""
        return self.schedule.step_ns([point.cost for point in self.points])

    @property
    def peak_bytes(self) -> int:
        """The memory of the fullest stage."""
        return max(point.peak for point in self.points)


def priced(
    pricing: Pricing, stages: Stages, schedule: Schedule, cuts: list[Chunks], choices: list[Indices]
) -> Solution:
    """Each stage's time and memory under its choices, which are among all the options."""
    every, points = unmasked(pricing), []
    for stage, chunks in enumerate(cuts):
        part, in_flight = stages.stage(chunks, schedule), schedule.in_flight(stage)
        problem = every.problem(part, schedule.passes, in_flight, math.inf)
        points.append(problem.evaluate(choices[stage]))
    return Solution(pricing, schedule, cuts, points)
