"""The order in which candidates are tried. It proves nothing, and only decides how soon.

Meshes of up to two axes are few, so all are tried, the simplest first. Finer meshes are many. Each
gets a guess at its step time from the nearest candidates that were tried, and the best guess goes
next. On a large request only the first few are tried so, and `bulk_bounds.py` takes the rest.
"""

import math
from collections.abc import Iterator

import numpy as np

from shardplan.hardware.mesh import Mesh
from shardplan.search.candidate_bounds import CandidateBounds
from shardplan.search.candidates import Candidate
from shardplan.search.scope import Scope
from shardplan.search.solution import Solution

# Each doubling of a size, away from a known candidate, is guessed to cost this share of its time.
_PER_DOUBLING = 0.01
# A mesh that only cuts one of another's axes in two is nearly that mesh.
_SECOND_CUT = 0.25
# Where stages or micro-batches are searched: how many fine candidates are tried, with how many
# entries in their tables.
_FINE_CANDIDATES, _FINE_ENTRIES = 24, 20_000_000
# The others are tried one by one too, if they are at most this many times as many.
_AFFORDABLE_REST = 3


def coarse_candidates(scope: Scope) -> list[Candidate]:
    """Those with up to two axes: fewest stages first, then fewest axes."""
    coarse = [candidate for candidate in scope.candidates if len(candidate.mesh.sizes) <= 2]
    return sorted(coarse, key=lambda c: (c.stages, len(c.mesh.sizes), c.mesh.sizes[::-1]))


class FineCandidates:
    """Those with more axes. The caller tries each one before it asks for the next."""

    def __init__(
        self, scope: Scope, bounds: CandidateBounds, proven: dict[Candidate, float]
    ) -> None:
        self._scope, self._bounds = scope, bounds
        self._fine = [candidate for candidate in scope.candidates if len(candidate.mesh.sizes) > 2]
        self._positions = np.array(list(map(_position, self._fine))).reshape(-1, 4)
        self._guesses = np.full(len(self._fine), np.finfo(float).max)
        self._entries: list[int] = []  # in the tables of each that was tried
        self.passed_over: list[Candidate] = []
        for candidate, bound_ns in proven.items() if self._fine else ():
            if self._was_tried(candidate):
                self._learn(candidate, bound_ns)

    def favour(self, best: Solution | None) -> None:
        """Guess well of the best plan's neighbours.

        Another candidate's bound was raised only far enough to rule it out, which flatters it.
        """
        if best:
            self._learn(best.candidate, best.step_ns * (1 - 2 * self._scope.effort.gap))

    def __iter__(self) -> Iterator[Candidate]:
        """Best guess first, within the cap. What is learnt on the way reorders the rest."""
        is_capped = self._scope.varies_schedule and not self._scope.tables.space.mesh
        bounds, taken = self._bounds, np.zeros(len(self._fine), dtype=bool)
        for _ in self._fine:
            taken[number := int(np.where(taken, np.inf, self._guesses).argmin())] = True
            candidate = self._fine[number]
            is_spent = len(self._entries) >= _FINE_CANDIDATES or sum(self._entries) > _FINE_ENTRIES
            if is_capped and (is_spent or self._mirrors_one_tried(candidate)):
                self.passed_over.append(candidate)
                continue
            yield candidate
            if entries := bounds.tried.get(candidate) or bounds.earlier.entries.get(candidate):
                self._entries.append(entries)

    def can_afford(self, count: int) -> bool:
        """Whether this many of those that were passed over are few enough to try one by one."""
        return count <= _AFFORDABLE_REST * len(self._entries)

    def _was_tried(self, candidate: Candidate) -> bool:
        return candidate in self._bounds.tried or candidate in self._bounds.earlier.entries

    def _learn(self, candidate: Candidate, step_ns: float) -> None:
        apart = np.abs(self._positions - _position(candidate))
        cuts, counts = apart[:, :2], apart[:, 2:]
        doublings = cuts.min(axis=1) + _SECOND_CUT * cuts.max(axis=1) + counts.sum(axis=1)
        self._guesses = np.minimum(self._guesses, step_ns * (1 + _PER_DOUBLING * doublings))

    def _mirrors_one_tried(self, candidate: Candidate) -> bool:
        """Two axes within a node are all but interchangeable, but for pins and recipes."""
        tables = self._scope.tables
        *outer, middle, inner = candidate.mesh.sizes
        if (
            candidate.purposes
            or tables.step.request.pins
            or middle * inner > tables.cluster.per_node
        ):
            return False
        return self._was_tried(candidate._replace(mesh=Mesh.unnamed([*outer, inner, middle])))


def _position(candidate: Candidate) -> list[float]:
    """In doublings: the devices of its last axis and of all but its first, then its two counts."""
    sizes = candidate.mesh.sizes
    counts = (sizes[-1], math.prod(sizes[1:] or sizes), candidate.stages, candidate.micro_batches)
    return list(map(math.log2, counts))
