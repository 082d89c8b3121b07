"""What a search has proven of each candidate: a step time that none of its plans can beat."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardplan.cost.masks import Mask
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.search.attempt import Attempt
from shardplan.search.candidates import Candidate
from shardplan.search.coarse_candidates import CoarseCandidates
from shardplan.search.layer_bounds import Line, PriceHint
from shardplan.search.scope import Scope
from shardplan.search.workers import in_parallel


class Cutoffs(NamedTuple):
    """The best plan's time so far, and what the best of all is likely to take."""

    best_ns: float
    likely_ns: float


class _FromLayers(NamedTuple):
    """What pricing a candidate shows: of it and those cut finer, and of it under any limit."""

    candidate: Candidate
    bounds: dict[Candidate, float]
    lines: list[Line]


@dataclass(frozen=True)
class ProvenBounds:
    """What one search leaves for a later one whose request only takes options away.

    `bounds` hold under a memory limit that is no higher, and `lines` give bounds under any.
    """

    limit_bytes: float = math.inf
    bounds: dict[Candidate, float] = field(default_factory=dict)
    lines: dict[Candidate, list[Line]] = field(default_factory=dict)
    tried: dict[Candidate, None] = field(default_factory=dict)


class CandidateBounds:
    """Every candidate has a bound from the start, and it only rises.

    `quick` has the bounds that need no solve. `tried` has the candidates that were priced, and
    `unsolved` those that have bounds from their layers and are still to be solved.
    """

    def __init__(self, scope: Scope, earlier: ProvenBounds) -> None:
        self._scope, self.earlier = scope, earlier
        self.tried: dict[Candidate, None] = {}
        self._lines = dict(earlier.lines)
        self._settled: dict[Candidate, float] = {}  # the least bound of each one's closed attempts
        self.coarse = CoarseCandidates(scope)
        self.unsolved: set[Candidate] = set()
        self.bounded: set[Candidate] = set()  # those that have more than their first bound
        self._bounded_in_parallel: set[Candidate] = set()
        limit = scope.effort.limit_bytes
        known = earlier.bounds if earlier.limit_bytes >= limit else {}
        by_schedule = {(each.stages, each.micro_batches): each for each in scope.candidates}
        floors = {schedule: self._floor(each) for schedule, each in by_schedule.items()}
        self.quick = {
            candidate: max(
                floors[candidate.stages, candidate.micro_batches],
                known.get(candidate, 0),
                *(line.at(limit) for line in earlier.lines.get(candidate, ())),
            )
            for candidate in scope.candidates
        }

    def _floor(self, candidate: Candidate) -> float:
        """An even share of each micro-batch's unsplit work, and the pipeline's bubble."""
        scope, tables = self._scope, self._scope.tables
        if scope.varies_schedule and tables.least_bytes > scope.effort.limit_bytes:
            return math.inf
        least_ns = tables.least_ns(candidate.micro_batches, candidate.stages)
        return math.floor(least_ns * scope.least_passes(candidate))

    def _raise(self, bounds: dict[Candidate, float]) -> None:
        """Keep those that are on this search's candidates, and better than the present ones."""
        for candidate, bound_ns in bounds.items():
            if candidate in self.quick:
                self.quick[candidate] = max(self.quick[candidate], bound_ns)
                self.bounded.add(candidate)

    def add_coarse_bounds(self, candidates: Sequence[Candidate]) -> None:
        """For some that have the same stages and micro-batches."""
        self._raise(self.coarse.next_bounds(candidates))

    def awaits_parallel_bound(self, candidate: Candidate) -> bool:
        """Whether it has only a coarse bound, and tables that take long to make."""
        is_slow = len(candidate.mesh.sizes) == MAX_SEARCHED_AXES and not self._scope.mask.is_recipe
        return is_slow and candidate in self.coarse and candidate not in self._bounded_in_parallel

    def add_parallel_bounds(
        self, candidates: Sequence[Candidate], hint: PriceHint, cutoffs: Cutoffs
    ) -> None:
        """Bounds from their layers, on every core. No result depends on another."""

        def bounds_of(candidate: Candidate) -> _FromLayers:
            _, shown = self._from_layers(candidate, replace(hint), cutoffs)
            self._scope.tables.forget(candidate.mesh)  # most are ruled out, and tables are large
            return shown

        self._bounded_in_parallel.update(candidates)
        for shown in list(in_parallel(bounds_of, candidates)):
            self._keep(shown)

    def attempted(self, candidate: Candidate, hint: PriceHint, cutoffs: Cutoffs) -> Attempt | None:
        """Price a candidate, and keep its quick bounds. None if it has no tables to solve."""
        attempt, shown = self._from_layers(candidate, hint, cutoffs)
        self._keep(shown)
        if attempt:
            self.tried[candidate] = None
        return attempt

    def attempt(
        self, candidate: Candidate, mask: Mask, hint: PriceHint, best_ns: float
    ) -> tuple[Attempt | None, float]:
        """Under the schedules that coarse bounds don't rule out. With a bound on all schedules."""
        scope = self._scope
        known = {s: self.coarse.known(candidate, mask, s) for s in scope.schedules(candidate)}
        ruled_out = [s for s in known if scope.effort.rules_out(known[s].step_ns, best_ns)]
        others_ns = min((known.pop(schedule).step_ns for schedule in ruled_out), default=math.inf)
        attempt = Attempt.of(scope, candidate, mask, hint, known, others_ns)
        return attempt, attempt.bound_ns if attempt else others_ns

    def _from_layers(
        self, candidate: Candidate, hint: PriceHint, cutoffs: Cutoffs
    ) -> tuple[Attempt | None, _FromLayers]:
        """Its bounds are raised only far enough for the likely plan to rule it out."""
        scope, shown = self._scope, _FromLayers(candidate, {}, [])
        mask = scope.mask.on(candidate.purposes)
        attempt, bound_ns = self.attempt(candidate, mask, hint, cutoffs.best_ns)
        if attempt is None:
            is_too_large = candidate.mesh in scope.tables.too_large  # so nothing more is known
            return None, shown if is_too_large else shown._replace(bounds={candidate: bound_ns})
        attempt.tighten(cutoffs.likely_ns)
        shown.bounds[candidate] = attempt.bound_ns
        if layer_bounds := attempt.layer_bounds:
            # Where nothing fits, the layers are still unsolved, and the coarse bounds will do.
            bounds_finer = attempt.bound_ns < math.inf or candidate not in self.coarse
            for count in scope.finer(candidate) if bounds_finer else ():
                finer = candidate._replace(micro_batches=count)
                shown.bounds[finer] = float(np.floor(attempt.bound_at_any_memory(finer)))
            shown.lines.extend(layer_bounds.lines(candidate.stages, scope.least_passes(candidate)))
        return attempt, shown

    def _keep(self, shown: _FromLayers) -> None:
        self._raise(shown.bounds)
        self._lines[shown.candidate] = [*self._lines.get(shown.candidate, ()), *shown.lines]
        if shown.bounds:
            self.unsolved.add(shown.candidate)

    def settle(self, candidate: Candidate, bound_ns: float) -> None:
        """Keep the bound of some of a candidate's plans, on which no more work will be done."""
        self._settled[candidate] = min(self._settled.get(candidate, math.inf), bound_ns)

    def proven(self, unsettled: Iterable[Attempt]) -> dict[Candidate, float]:
        """A candidate's attempts, settled or not, cover its plans, so their least bound holds."""
        least = dict(self._settled)
        for attempt in unsettled:
            least[attempt.candidate] = min(least.get(attempt.candidate, math.inf), attempt.bound_ns)
        return {each: max(bound, least.get(each, 0)) for each, bound in self.quick.items()}

    def for_later(self, proven: dict[Candidate, float]) -> ProvenBounds:
        """With all that earlier searches left too."""
        tried = self.earlier.tried | self.tried
        return ProvenBounds(self._scope.effort.limit_bytes, proven, self._lines, tried)
