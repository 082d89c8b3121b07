"""One candidate under one mask, while the search works on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from shardplan.cost.masks import Mask, Masked
from shardplan.search.candidate_solver import CandidateSolver
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import LayerBounds, PriceHint
from shardplan.search.scope import Known, Scope
from shardplan.step.pipeline.schedule import Schedule

# A schedule whose bound is within this factor of the lowest may well be the best.
_NEAR = 1.075


@dataclass(frozen=True, eq=False)
class Attempt:
    """Its tables, its quick bounds, and a solver for each schedule that may be the best."""

    scope: Scope
    candidate: Candidate
    masked: Masked
    layer_bounds: LayerBounds | None  # None where solving at once is about as quick
    solvers: list[CandidateSolver]
    others_ns: float  # a bound under the schedules that were ruled out before it was priced

    @classmethod
    def of(
        cls,
        scope: Scope,
        candidate: Candidate,
        mask: Mask,
        hint: PriceHint,
        schedules: Mapping[Schedule, Known],
        others_ns: float,
    ) -> "Attempt | None":
        """This prices the candidate's mesh. None if it has no plan under the mask."""
        stages, masks = scope.tables.stages, list(mask.completions(candidate.mesh))
        allowed = [s for s in schedules if any(scope.allows(candidate, m, s) for m in masks)]
        if not allowed or (masked := scope.tables.masked(candidate, mask)) is None:
            return None
        layer_bounds, has_rivals = None, len(scope.candidates) > 1
        layers_repeat = 2 * len(set(stages.block_kinds)) <= stages.count
        if candidate.stages > 1 or scope.varies_schedule or (layers_repeat and has_rivals):
            passes = max(schedule.passes for schedule in allowed)
            layer_bounds = LayerBounds(masked, stages, passes, scope.effort.limit_bytes, hint)
        solvers = [
            CandidateSolver(masked, stages, each, layer_bounds, scope.effort, schedules[each])
            for each in allowed
        ]
        return cls(scope, candidate, masked, layer_bounds, solvers, others_ns)

    @property
    def bound_ns(self) -> float:
        """What none of its plans can beat."""
        return min(self.others_ns, *(solver.bound_ns for solver in self.solvers))

    def best_first(self) -> list[CandidateSolver]:
        """Its solvers, lowest bound first."""
        return sorted(self.solvers, key=lambda solver: solver.bound_ns)

    def tighten(self, cutoff_ns: float) -> None:
        """Raise the bounds of the schedules that may be its best, without solving any."""
        for solver in self.best_first():
            if solver.bound_ns < self.bound_ns * _NEAR:
                solver.tighten(cutoff_ns)

    def bound_at_any_memory(self, candidate: Candidate) -> float:
        """A bound as if activations took no room, for its own candidate or one cut finer.

        Cutting a batch into more micro-batches never saves work, and never saves weights or state.
        """
        if self.layer_bounds is None:
            return 0
        stages, blocks = candidate.stages, self.scope.tables.stages.running_counts[-1]
        if self.layer_bounds.resident_bytes(blocks) > stages * self.scope.effort.limit_bytes:
            return math.inf
        times_finer = candidate.micro_batches // self.candidate.micro_batches
        passes = self.scope.least_passes(candidate) / times_finer
        return self.layer_bounds.unlimited(blocks, passes) / stages
