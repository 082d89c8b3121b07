"""What one search covers, and how hard it tries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shardplan.cost.masks import Mask
from shardplan.request.constraints import Constraints
from shardplan.search.candidates import Candidate
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.solver.exact.relaxation import Prices
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Stage


class Known(NamedTuple):
    """Bounds under one schedule: on the step, and on each stage's cost if the cuts are even."""

    step_ns: float
    stages_ns: list[float] | None = None


NOTHING_KNOWN = Known(0)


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
        if (key := (candidate.stages, candidate.micro_batches)) not in self._schedules:
            self._schedules[key] = self.tables.space.schedules(self.constraints, *key)
        return self._schedules[key]

    @cached_property
    def _schedules(self) -> dict[tuple[int, int], list[Schedule]]:
        return {}

    def least_passes(self, candidate: Candidate) -> float:
        """How many micro-batches long a step is, under the schedule with the smallest bubble."""
        return min(schedule.passes for schedule in self.schedules(candidate))

    def finer(self, candidate: Candidate) -> dict[int, float]:
        """The counts that cut its micro-batches finer, which never saves work.

        With each, how many of the candidate's own micro-batches such a step lasts at least.
        """
        own = candidate.micro_batches
        if own == 1 and self.tables.step.profile.tp_overlap:
            return {}  # experts' traffic overlaps only with a second micro-batch
        finer = (candidate._replace(micro_batches=n) for n in self.micro_batch_counts if n > own)
        return {
            each.micro_batches: self.least_passes(each) * own / each.micro_batches
            for each in finer
            if each.micro_batches % own == 0 and self.schedules(each)
        }
