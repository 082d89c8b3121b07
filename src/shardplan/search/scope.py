"""What one search covers, and how hard it tries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from shardplan.cost.masks import Mask
from shardplan.request.constraints import Constraints
from shardplan.search.candidates import Candidate
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.solver.exact.relaxation import Prices
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Stage


@dataclass(frozen=True)
class Effort:
    """What all the solves of one search share."""

    limit_bytes: float
    gap: float  # stop once the best plan is within this share of the bound
    deadline: float = math.inf  # on the clock of `time.monotonic`
    # Each stage's last prices of memory, which the next solve of that stage starts from.
    memory_prices: dict[Stage, Prices] = field(default_factory=dict)

    def rules_out(self, bound_ns: float, best_ns: float) -> bool:
        """Whether the best plan is within the gap of a bound."""
        return best_ns <= bound_ns * (1 + self.gap)


@dataclass(frozen=True)
class Scope:
    """`mask` holds on every candidate, and `allows` can rule out a whole recipe.

    If the mask is a recipe's, its open flags are searched too, each with one value for the model.
    """

    tables: Tables
    candidates: Sequence[Candidate]
    constraints: Constraints
    mask: Mask
    effort: Effort
    allows: Callable[[Candidate, Mask, Schedule], bool] = lambda *_: True
    rival_ns: float = math.inf  # the time of a plan from other tables, which is to be beaten

    @cached_property
    def varies_schedule(self) -> bool:
        """Whether the stages or the micro-batches are searched, and not the mesh alone."""
        return len({(each.stages, each.micro_batches) for each in self.candidates}) > 1

    @cached_property
    def micro_batch_counts(self) -> list[int]:
        """Those of any candidate, in rising order."""
        return sorted({candidate.micro_batches for candidate in self.candidates})

    def admits(self, solution: Solution) -> bool:
        """Whether a plan is within the device's limit and main memory's. No limit lifts both."""
        limit = self.effort.limit_bytes
        return limit == math.inf or (
            solution.peak_bytes <= limit and self.tables.fits_host(solution)
        )

    def schedules(self, candidate: Candidate) -> list[Schedule]:
        """They differ in their name, or their number of virtual stages."""
        stages, micro_batches = candidate.stages, candidate.micro_batches
        return self.tables.space.schedules(self.constraints, stages, micro_batches)

    def least_passes(self, candidate: Candidate) -> float:
        """How many micro-batches long a step is, under the schedule with the smallest bubble."""
        return min(schedule.passes for schedule in self.schedules(candidate))
