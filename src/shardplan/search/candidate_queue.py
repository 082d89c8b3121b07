"""The order in which candidates get work. It proves nothing, and only decides how soon."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping

from shardplan.search.candidates import Candidate

# A mesh with fewer axes is simpler and quicker to solve, so it goes first in so near a tie.
_FOR_EACH_AXIS = 0.002


class CandidateQueue:
    """Lowest bound first. `bounds` may rise meanwhile, and those not in doubt are dropped."""

    def __init__(
        self, bounds: Mapping[Candidate, float], is_in_doubt: Callable[[Candidate], bool]
    ) -> None:
        self._bounds, self._is_in_doubt = bounds, is_in_doubt
        self._heap = [(self._rank(each), number, each) for number, each in enumerate(bounds)]
        heapq.heapify(self._heap)
        self._groups: dict[tuple[int, int], list[Candidate]] = defaultdict(list)
        for candidate in bounds:
            self._groups[candidate.stages, candidate.micro_batches].append(candidate)

    def _rank(self, candidate: Candidate) -> float:
        return self._bounds[candidate] * (1 + _FOR_EACH_AXIS * len(candidate.mesh.sizes))

    def first(self) -> Candidate | None:
        """The candidate with the lowest bound of those in doubt. It stays in the queue."""
        while self._heap:
            rank, number, candidate = self._heap[0]
            if not self._is_in_doubt(candidate):
                self.drop_first()
            elif rank < self._rank(candidate):
                heapq.heapreplace(self._heap, (self._rank(candidate), number, candidate))
            else:
                return candidate
        return None

    def drop_first(self) -> None:
        """Remove the first candidate, whether or not it is still in doubt."""
        heapq.heappop(self._heap)

    def in_order(self) -> list[Candidate]:
        """All the candidates that are in doubt, lowest bound first."""
        return sorted(filter(self._is_in_doubt, (each for *_, each in self._heap)), key=self._rank)

    def with_schedule_of(self, candidate: Candidate) -> list[Candidate]:
        """The candidates in doubt that have this one's stages and micro-batches."""
        group = self._groups[candidate.stages, candidate.micro_batches]
        return list(filter(self._is_in_doubt, group))
