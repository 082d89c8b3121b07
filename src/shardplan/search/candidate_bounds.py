"""What a search has proven of each candidate: a step time that none of its plans can beat."""

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardplan.cost.masks import Mask
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.search.attempt import Attempt
from shardplan.search.candidates import Candidate
from shardplan.search.coarse_blocks import BlockPricer, CoarseBlocks
from shardplan.search.coarse_bounds import CoarseBounds
from shardplan.search.layer_bounds import Line, PriceHint
from shardplan.search.scope import NOTHING_KNOWN, Known, Scope
from shardplan.search.workers import in_parallel

_FEW_RIVALS = 2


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
    `hopeful` those that have bounds from their layers and are still to be solved.
    """

    def __init__(self, scope: Scope, earlier: ProvenBounds) -> None:
        self._scope, self.earlier = scope, earlier
        self.tried: dict[Candidate, None] = {}
        self._lines = dict(earlier.lines)
        self._settled: dict[Candidate, float] = {}  # the least bound of each one's closed attempts
        self._coarse: dict[Candidate, CoarseBlocks] = {}
        self._pricers: dict[tuple[int, int], BlockPricer] = {}
        self.hopeful: set[Candidate] = set()
        self._bounded: set[Candidate] = set()
        self._in_waves: set[Candidate] = set()
        self._coarse_bounds: dict[Hashable, CoarseBounds] = {}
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

    def raise_to(self, candidate: Candidate, bound_ns: float) -> None:
        """Keep a bound on all of a candidate's plans, if it is better than the present one."""
        self._bounded.add(candidate)
        self.quick[candidate] = max(self.quick[candidate], bound_ns)

    def lacks_coarse_bound(self, candidate: Candidate) -> bool:
        """Whether one is still to come. With hardly any rivals, it would only cost time."""
        is_worth_it = (
            len(self.quick) > _FEW_RIVALS and len(candidate.mesh.sizes) <= MAX_SEARCHED_AXES
        )
        return is_worth_it and candidate not in self._coarse

    def add_coarse_bounds(self, candidates: Sequence[Candidate]) -> None:
        """For some that have the same stages and micro-batches.

        At the first call for those, one bound serves all their meshes, and that is often enough.
        """
        scope, first = self._scope, candidates[0]
        if (key := (first.stages, first.micro_batches)) not in self._pricers:
            pricer = scope.tables.block_pricer(first, scope.mask, scope.least_passes(first))
            self._pricers[key], bounds = pricer, self._under(pricer.on_any_mesh, scope.mask)
            (bound_ns,) = bounds.least_ns(scope.schedules(first)).tolist()
            for candidate in candidates:
                self.raise_to(candidate, bound_ns)
            return
        for blocks in self._pricers[key].on_meshes(candidates):
            bounds = self._under(blocks, scope.mask)
            own = {c: column for c, column in blocks.columns.items() if c in self.quick}
            self._coarse |= dict.fromkeys(own, blocks)
            by_count = {first.micro_batches: bounds.least_ns(scope.schedules(first)).tolist()}
            for count, passes in self._finer(first).items():
                by_count[count] = bounds.at_any_memory(first.stages, passes).tolist()
            for count, by_column in by_count.items():
                for (mesh, stages, _, purposes), column in own.items():
                    if (each := Candidate(mesh, stages, count, purposes)) in self.quick:
                        self.raise_to(each, by_column[column])

    @property
    def count_bounded(self) -> int:
        """How many have more than their first bound."""
        return len(self._bounded)

    def awaits_wave(self, candidate: Candidate) -> bool:
        """Whether it has only a coarse bound, and tables that take long to make."""
        is_slow = len(candidate.mesh.sizes) == MAX_SEARCHED_AXES and not self._scope.mask.is_recipe
        return is_slow and candidate in self._coarse and candidate not in self._in_waves

    def add_layer_bounds(
        self, candidates: Sequence[Candidate], hint: PriceHint, cutoff_ns: float, likely_ns: float
    ) -> None:
        """On every core. Each starts from the same state, so no result depends on another."""

        def alone(candidate: Candidate) -> tuple[Candidate, dict[Candidate, float], list[Line]]:
            own = copy.copy(self)
            own.quick, own.tried, own._lines, own._settled = dict(self.quick), {}, {}, {}
            own._bounded, own.hopeful = set(), set()
            own.attempted(candidate, replace(hint), cutoff_ns, likely_ns)
            raised = {each: ns for each, ns in own.quick.items() if ns > self.quick[each]}
            return candidate, raised, own._lines.get(candidate, [])

        self._in_waves.update(candidates)
        self.hopeful.update(candidates)
        for candidate, raised, lines in list(in_parallel(alone, candidates)):
            self._lines[candidate] = [*self._lines.get(candidate, ()), *lines]
            for each, bound_ns in raised.items():
                self.raise_to(each, bound_ns)

    def _under(self, blocks: CoarseBlocks, mask: Mask) -> CoarseBounds:
        if (key := (blocks, mask.zero, mask.recompute)) not in self._coarse_bounds:
            limit_bytes, trees = self._scope.effort.limit_bytes, self._scope.tables.trees
            self._coarse_bounds[key] = CoarseBounds(blocks, trees, mask, limit_bytes)
        return self._coarse_bounds[key]

    def _finer(self, candidate: Candidate) -> dict[int, float]:
        """The counts that cut its micro-batches finer, which never saves work.

        With each, how many of the candidate's own micro-batches such a step lasts at least.
        """
        scope, own = self._scope, candidate.micro_batches
        if own == 1 and scope.tables.step.profile.tp_overlap:
            return {}  # experts' traffic overlaps only with a second micro-batch
        finer = (candidate._replace(micro_batches=n) for n in scope.micro_batch_counts if n > own)
        return {
            each.micro_batches: scope.least_passes(each) * own / each.micro_batches
            for each in finer
            if each.micro_batches % own == 0 and scope.schedules(each)
        }

    def attempt(
        self, candidate: Candidate, mask: Mask, hint: PriceHint, cutoff_ns: float
    ) -> Attempt | None:
        """Under the schedules whose coarse bounds leave any hope. The others are settled."""
        scope, hopeful = self._scope, {}
        for schedule in scope.schedules(candidate):
            known = NOTHING_KNOWN
            if blocks := self._coarse.get(candidate):
                (ns, stages_ns), at = (
                    self._under(blocks, mask).under(schedule),
                    blocks.columns[candidate],
                )
                known = Known(float(ns[at]), None if stages_ns is None else stages_ns[at].tolist())
            if scope.effort.rules_out(known.step_ns, cutoff_ns):
                self.settle(candidate, known.step_ns)
            else:
                hopeful[schedule] = known
        return Attempt.of(scope, candidate, mask, hint, hopeful)

    def attempted(
        self, candidate: Candidate, hint: PriceHint, cutoff_ns: float, likely_ns: float
    ) -> Attempt | None:
        """Price a candidate, and keep its quick bounds. None if it has no tables to solve.

        They are raised only far enough for a plan of `likely_ns` to rule it out.
        """
        scope = self._scope
        attempt = self.attempt(candidate, scope.mask.on(candidate.purposes), hint, cutoff_ns)
        if attempt:
            attempt.tighten(likely_ns)
            self.hopeful.add(candidate)
            self._record(attempt)
        elif candidate.mesh in scope.tables.too_large:
            self._settled.pop(candidate, None)
            return None
        own_ns = attempt.bound_ns if attempt else math.inf
        self.raise_to(candidate, min(own_ns, self._settled.get(candidate, math.inf)))
        return attempt

    def _record(self, attempt: Attempt) -> None:
        """Keep what its layers' bounds say under any limit, and of those that cut it finer."""
        candidate, layer_bounds = attempt.candidate, attempt.layer_bounds
        if layer_bounds:
            for count in self._finer(candidate):
                if (finer := candidate._replace(micro_batches=count)) in self.quick:
                    bound_ns = attempt.bound_at_any_memory(finer)
                    self.raise_to(finer, bound_ns if bound_ns == math.inf else math.floor(bound_ns))
            lines = layer_bounds.lines(candidate.stages, self._scope.least_passes(candidate))
            self._lines[candidate] = [*self._lines.get(candidate, ()), *lines]
        self.tried[candidate] = None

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
