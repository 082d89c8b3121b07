"""What a search has proven of each candidate: a step time that none of its plans can beat."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardplan.search.attempt import Attempt
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import Line, PriceHint
from shardplan.search.scope import Scope


@dataclass(frozen=True)
class ProvenBounds:
    """What one search leaves for a later one whose request only takes options away.

    `bounds` hold under a memory limit that is no higher, and `lines` give bounds under any.
    """

    limit_bytes: float = math.inf
    bounds: dict[Candidate, float] = field(default_factory=dict)
    lines: dict[Candidate, list[Line]] = field(default_factory=dict)
    entries: dict[Candidate, int] = field(default_factory=dict)  # in each tried one's tables
    best: Candidate | None = None


class CandidateBounds:
    """Every candidate has a bound from the start, and it only rises.

    `quick` has the bounds that need no solve. `tried` has the candidates that were priced, with
    the number of entries in their tables.
    """

    def __init__(self, scope: Scope, earlier: ProvenBounds) -> None:
        self._scope, self.earlier = scope, earlier
        self.tried: dict[Candidate, int] = {}
        self._lines = dict(earlier.lines)
        self._settled: dict[Candidate, float] = {}  # the least bound of each one's closed attempts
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

    def __copy__(self) -> "CandidateBounds":
        """What is recorded in the copy leaves this one as it is."""
        other = object.__new__(CandidateBounds)
        for name, value in vars(self).items():
            setattr(other, name, dict(value) if isinstance(value, dict) else value)
        return other

    def _floor(self, candidate: Candidate) -> float:
        """An even share of each micro-batch's unsplit work, and the pipeline's bubble."""
        scope, tables = self._scope, self._scope.tables
        if scope.varies_schedule and tables.least_bytes > scope.effort.limit_bytes:
            return math.inf
        least_ns = tables.least_ns(candidate.micro_batches, candidate.stages)
        return math.floor(least_ns * scope.least_passes(candidate))

    def raise_to(self, candidate: Candidate, bound_ns: float) -> None:
        """Keep a bound on all of a candidate's plans, if it is better than the present one."""
        self.quick[candidate] = max(self.quick[candidate], bound_ns)

    def attempted(self, candidate: Candidate, hint: PriceHint, cutoff_ns: float) -> Attempt | None:
        """Price a candidate, and keep its quick bounds. None if it has no tables to solve."""
        scope = self._scope
        attempt = Attempt.of(scope, candidate, scope.mask.on(candidate.purposes), hint)
        if attempt:
            attempt.tighten(cutoff_ns)
            self._record(attempt)
        elif candidate.mesh not in scope.tables.too_large:  # it has no plan at all
            self.raise_to(candidate, math.inf)
        return attempt

    def _record(self, attempt: Attempt) -> None:
        """Keep what a candidate's quick bounds say of it, and of those that cut its batch finer."""
        candidate, layer_bounds = attempt.candidate, attempt.layer_bounds
        if layer_bounds:
            # Experts' traffic overlaps only with a second micro-batch, which may then save time.
            may_gain = candidate.micro_batches == 1 and self._scope.tables.step.profile.tp_overlap
            for count in () if may_gain else self._scope.micro_batch_counts:
                finer = candidate._replace(micro_batches=count)
                is_finer = count > candidate.micro_batches and count % candidate.micro_batches == 0
                if is_finer and finer in self.quick:
                    bound_ns = attempt.bound_at_any_memory(finer)
                    self.raise_to(finer, bound_ns if bound_ns == math.inf else math.floor(bound_ns))
            lines = layer_bounds.lines(candidate.stages, self._scope.least_passes(candidate))
            self._lines[candidate] = [*self._lines.get(candidate, ()), *lines]
        self.tried[candidate] = attempt.masked.pricing.entries
        self.raise_to(candidate, attempt.bound_ns)

    def settle(self, candidate: Candidate, bound_ns: float) -> None:
        """Keep the bound of some of a candidate's plans, on which no more work will be done."""
        self._settled[candidate] = min(self._settled.get(candidate, math.inf), bound_ns)

    def proven(self, unsettled: Iterable[Attempt]) -> dict[Candidate, float]:
        """A candidate's attempts, settled or not, cover its plans, so their least bound holds."""
        least = dict(self._settled)
        for attempt in unsettled:
            least[attempt.candidate] = min(least.get(attempt.candidate, math.inf), attempt.bound_ns)
        return {each: max(bound, least.get(each, 0)) for each, bound in self.quick.items()}

    def for_later(self, proven: dict[Candidate, float], best: Candidate | None) -> ProvenBounds:
        """`best` is the candidate of the best plan."""
        if best and best not in self.quick:  # a recipe's plan, in the free search
            best = best._replace(purposes=None)
        entries = self.earlier.entries | self.tried
        return ProvenBounds(self._scope.effort.limit_bytes, proven, self._lines, entries, best)
