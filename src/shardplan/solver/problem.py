"""The one problem form: nodes pick options, and tables over nodes give costs and memory."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Whole numbers, none negative. In a cost table, `inf` forbids an entry.
Table = NDArray[np.float64]
Indices = NDArray[np.intp]


def over_time(starts: Indices, ends: Indices, held: Sequence[float] | Table, moments: int) -> Table:
    """Return the total at each moment, of amounts that are held over half-open intervals."""
    changes = np.bincount(starts, held, moments + 1) - np.bincount(ends, held, moments + 1)
    return np.cumsum(changes[:-1], dtype=float)


@dataclass(frozen=True, eq=False)
class Sites:
    """Everywhere that one table applies: a row for each place, naming the node of each axis."""

    nodes: Indices

    def entries(self, table: Table, choices: Indices) -> Table:
        """What each place reads from the table under these choices."""
        return np.asarray(table[tuple(choices[self.nodes.T])])


@dataclass(frozen=True, eq=False)
class UseSites(Sites):
    """Everywhere that one memory table applies, each over a half-open interval of moments."""

    start: Indices
    end: Indices

    def covers(self, moment: int) -> NDArray[np.bool_]:
        """Which places hold memory at this moment."""
        return (self.start <= moment) & (moment < self.end)


@dataclass(frozen=True, eq=False)
class Structure:
    """A problem without its numbers, so that many problems can share the work of analysing it.

    Nodes of one kind have the same options, though each makes its own choice. Each axis of a
    table belongs to one kind. Nodes that are near in the graph should be near in number. A node
    of the `small_kinds` has few options, and may share tables with many neighbours at little cost.
    """

    kinds: Indices
    costs: Sequence[Sites]
    uses: Sequence[UseSites]
    moments: int
    small_kinds: frozenset[int] = frozenset()
    analyses: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def kinds_of(self, sites: Sites) -> list[int]:
        """The kind that each axis of a table belongs to."""
        return self._kinds_of[sites]

    @cached_property
    def _kinds_of(self) -> dict[Sites, list[int]]:
        return {s: self.kinds[s.nodes[0]].tolist() for s in (*self.costs, *self.uses)}

    def covers_kind(self, sites: Sites, axis: int) -> bool:
        """Whether a table's axis applies to every node of its kind."""
        if (sites, axis) not in self.analyses:
            count = np.count_nonzero(self.kinds == self.kinds_of(sites)[axis])
            self.analyses[sites, axis] = len(set(sites.nodes[:, axis].tolist())) == count
        return bool(self.analyses[sites, axis])

    def profile(self, amounts: Sequence[Table]) -> Table:
        """Memory at each moment, given what each place of each memory table holds."""
        starts, ends, _ = self._spans
        return over_time(starts, ends, np.concatenate([np.zeros(0), *amounts]), self.moments)

    def even_profile(self, amounts: Sequence[float]) -> Table:
        """Memory at each moment, where all the places of a table hold one amount."""
        return self.profile([np.repeat(np.array(amounts, dtype=float), self._spans[2])])

    @cached_property
    def moment_kinds(self) -> Indices:
        """Equal for moments at which the same tables start and end, as in repeated layers."""
        changes: list[list[int]] = [[] for _ in range(self.moments + 1)]
        for number, sites in enumerate(self.uses):
            for start, end in zip(sites.start.tolist(), sites.end.tolist(), strict=True):
                changes[start].append(number)
                changes[end].append(~number)
        kinds: dict[tuple[int, ...], int] = {}
        return np.array([kinds.setdefault(tuple(each), len(kinds)) for each in changes[:-1]])

    @cached_property
    def _spans(self) -> tuple[Indices, Indices, list[int]]:
        """Every place's start and end, and how many places each memory table has."""
        none = np.zeros(0, dtype=np.intp)
        starts = np.concatenate([none, *(sites.start for sites in self.uses)])
        ends = np.concatenate([none, *(sites.end for sites in self.uses)])
        return starts, ends, [len(sites.start) for sites in self.uses]


@dataclass(frozen=True, eq=False)
class Point:
    """One option for every node, with its cost (an integer, or `inf`) and its memory over time."""

    choices: Indices
    cost: float
    profile: Table

    @property
    def peak(self) -> int:
        """Memory at the worst moment."""
        return int(self.profile.max())


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise the sum of cost entries, with memory at most `limit` at every moment."""

    structure: Structure
    sizes: Sequence[int]  # how many options each kind of node has
    costs: Sequence[Table]
    uses: Sequence[Table]
    limit: float
    is_single: bool = False  # its tables are rounded to single precision

    def cost_terms(self) -> Iterator[tuple[Sites, Table]]:
        """Each cost table with its places."""
        return zip(self.structure.costs, self.costs, strict=True)

    def use_terms(self) -> Iterator[tuple[UseSites, Table]]:
        """Each memory table with its places."""
        return zip(self.structure.uses, self.uses, strict=True)

    def evaluate(self, choices: Indices) -> Point:
        """The exact cost and memory of these choices."""
        entries = [sites.entries(table, choices) for sites, table in self.cost_terms()]
        values = np.concatenate([[0.0], *entries])
        cost = math.inf if np.isinf(values).any() else sum(map(int, values.tolist()))
        amounts = [sites.entries(table, choices) for sites, table in self.use_terms()]
        return Point(choices, cost, self.structure.profile(amounts))

    def least_cost(self) -> float:
        """A quick bound: every table at its smallest entry."""
        return sum(float(table.min()) * len(sites.nodes) for sites, table in self.cost_terms())

    def least_profile(self) -> Table:
        """A quick bound on the memory at each moment: every table at its smallest entry."""
        return self.structure.even_profile([table.min() for table in self.uses])

    def restricted(self, kept: Sequence[Indices]) -> "Problem":
        """The same problem with only these options of each kind."""
        fewer = [len(options) < size for options, size in zip(kept, self.sizes, strict=True)]
        if not any(fewer):
            return self

        def cut(sites: Sites, table: Table) -> Table:
            for axis, kind in enumerate(self.structure.kinds_of(sites)):
                if fewer[kind]:
                    table = table.take(kept[kind], axis)
            return table

        return replace(
            self,
            sizes=[len(options) for options in kept],
            costs=[cut(*term) for term in self.cost_terms()],
            uses=[cut(*term) for term in self.use_terms()],
        )

    def widened(self, point: Point, kept: Sequence[Indices]) -> Point:
        """A point of `restricted(kept)`, with its choices numbered as this problem's."""
        first = np.cumsum([0, *map(len, kept)])[self.structure.kinds]
        return replace(point, choices=np.concatenate(kept)[first + point.choices])

    def in_single_precision(self) -> "Problem":
        """Twice as quick to bound, but no longer exact."""
        costs, uses = ([t.astype(np.float32) for t in own] for own in (self.costs, self.uses))
        return replace(self, costs=costs, uses=uses, is_single=True)  # type: ignore[arg-type]

    def without_costs(self) -> "Problem":
        """The same problem, with every entry that is not forbidden made free."""
        return replace(self, costs=[np.where(np.isinf(table), table, 0) for table in self.costs])
