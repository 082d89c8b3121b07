"""The shortest paths of a small, dense graph, worked out only as far as they are asked for.

A recipe needs those from a few nodes, which Bellman-Ford finds in a few rounds. A free search needs
most, and then Floyd-Warshall is quicker.
"""

import numpy as np

from shardplan.solver.minplus import shorten
from shardplan.solver.problem import Indices, Table

# Bellman-Ford is used for up to this share of the nodes.
_FEW_SOURCES = 1 / 16


class ShortestPaths:
    """`lengths` has each edge's, with 0 on the diagonal. It is changed in place.

    All sums of them must be exact, so that the order of the questions changes no answer.
    """

    def __init__(self, lengths: Table) -> None:
        self._lengths, self.entries = lengths, lengths.size
        self._is_known = np.zeros(len(lengths), dtype=bool)  # by source
        self._to: dict[int, Table] = {}

    def between(self, sources: Indices, targets: Indices) -> Table:
        """For index arrays that broadcast; `inf` where there is no path."""
        if not self._is_known[sources].all():
            wanted = self._is_known.copy()
            wanted[sources] = True
            if wanted.sum() > _FEW_SOURCES * len(wanted):
                shorten(self._lengths[np.newaxis])
                wanted[:] = True
            else:
                for source in np.flatnonzero(wanted & ~self._is_known).tolist():
                    self._lengths[source] = _from(source, self._lengths)
            self._is_known = wanted
        return np.asarray(self._lengths.take(sources * len(self._lengths) + targets))

    def to(self, target: int) -> Table:
        """From every node."""
        if target not in self._to:
            self._to[target] = _from(target, self._lengths.T)
        return self._to[target]


def _from(source: int, lengths: Table) -> Table:
    least = lengths[source].copy()
    changed = np.flatnonzero(least < np.inf)
    while len(changed):
        further = (least[changed, np.newaxis] + lengths[changed]).min(axis=0)
        changed = np.flatnonzero(further < least)
        least[changed] = further[changed]
    return np.asarray(least)
