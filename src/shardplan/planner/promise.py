"""The order in which fine meshes are tried: nearest first to those that did well."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shardplan.planner.candidates import Candidate

# Each doubling of a size, away from a known candidate, is guessed to cost this share of its time.
_PER_DOUBLING = 0.01


def _place(candidate: Candidate) -> list[float]:
    """The devices within its last axis and within all but its first, then its two counts."""
    sizes = candidate.mesh.sizes
    counts = (sizes[-1], math.prod(sizes[1:]), candidate.stages, candidate.micro_batches)
    return list(map(math.log2, counts))


class Promise:
    """A guess at each candidate's step time. It orders the work, and proves nothing."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._numbers = {each: number for number, each in enumerate(candidates)}
        self._places = np.array(list(map(_place, candidates))).reshape(-1, 4)
        self._guesses = np.full(len(candidates), np.finfo(float).max)

    def learn(self, candidate: Candidate, ticks: float) -> None:
        """Take in a time, or a bound on one."""
        distances = np.abs(self._places - _place(candidate)).sum(axis=1)
        self._guesses = np.minimum(self._guesses, ticks * (1 + _PER_DOUBLING * distances))

    def in_order(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """What is learnt on the way reorders the rest."""
        numbers = np.array([self._numbers[each] for each in candidates], dtype=np.intp)
        taken = np.zeros(len(numbers), dtype=bool)
        for _ in candidates:
            best = int(np.where(taken, np.inf, self._guesses[numbers]).argmin())
            taken[best] = True
            yield candidates[best]
