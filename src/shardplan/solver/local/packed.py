"""A pairwise problem in flat arrays, as the compiled loops read it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardplan.solver.compiling import compiled
from shardplan.solver.exact.ordering import elimination_order
from shardplan.solver.pairwise import Pairwise
from shardplan.solver.problem import Indices, Sites, Structure, Table

# Past this many neighbours, the order of elimination stops tracking who meets whom.
_WIDTH = 12


class Graph(NamedTuple):
    """A `first_` array has each node's first item, and one entry more.

    An arc is one end of an edge. No entry is `inf`: a forbidden one costs more than any answer.
    """

    first_option: Indices
    costs: Table
    first_arc: Indices
    neighbours: Indices
    first_entry: Indices  # by arc; its table has a row for each of its own node's options
    entries: Table


class Memory(NamedTuple):
    """Uses are sorted by node, and hold nothing under their smallest option."""

    first_use: Indices
    starts: Indices
    ends: Indices
    first_amount: Indices
    amounts: Table
    room: Table


def firsts(counts: Iterable[int]) -> Indices:
    """Where each of some runs starts, and where the last ends."""
    return np.cumsum([0, *counts], dtype=np.intp)


def _flat(tables: Iterable[Table]) -> Table:
    return np.concatenate([np.zeros(0), *(table.ravel() for table in tables)])


class Packed:
    """Holds a problem's flat arrays, and evaluates choices on them with numpy."""

    def __init__(self, problem: Pairwise) -> None:
        self.sizes = np.array(list(map(len, problem.costs)), dtype=np.intp)
        self.owners = np.repeat(np.arange(len(self.sizes)), self.sizes)  # by option
        self.forbidden = 1 + 2 * problem.most_cost
        arcs = [*problem.edges, *((b, a, table.T) for a, b, table in problem.edges)]
        arcs.sort(key=lambda arc: arc[:2])
        self._tails, heads = (np.array([a[end] for a in arcs], dtype=np.intp) for end in (0, 1))
        self.mirrors = np.lexsort((self._tails, heads))  # each arc's other end
        self.first_message = firsts(self.sizes[self._tails].tolist())
        nodes = np.arange(len(self.sizes) + 1)
        self.graph = Graph(
            firsts(self.sizes.tolist()),
            np.minimum(_flat(problem.costs), self.forbidden),
            self._tails.searchsorted(nodes),
            heads,
            firsts(table.size for *_, table in arcs),
            np.minimum(_flat(table for *_, table in arcs), self.forbidden),
        )
        self._users = np.array([use.node for use in problem.uses], dtype=np.intp)
        starts, ends = map(np.ascontiguousarray, problem.spans.T)
        first_amount = firsts(self.sizes[self._users].tolist())
        amounts = _flat(use.amounts for use in problem.uses)
        self.memory = Memory(
            self._users.searchsorted(nodes), starts, ends, first_amount, amounts, problem.room
        )
        self._problem = problem
        ends = np.stack([self._tails, heads], axis=1)[self._tails < heads]
        structure = Structure(nodes[:-1], [Sites(ends)], [], 1)
        buckets = elimination_order(structure, _WIDTH).buckets
        self.order = np.array([bucket.node for bucket in buckets], dtype=np.intp)  # to eliminate in
        self.places = self.order.argsort()

    def cost(self, choices: Indices) -> float:
        """Return the cost of some choices, which is at least `forbidden` if any entry is."""
        graph, heads = self.graph, self.graph.neighbours
        places = graph.first_entry[:-1] + choices[self._tails] * self.sizes[heads] + choices[heads]
        of_nodes = graph.costs[graph.first_option[:-1] + choices].sum()
        return float(of_nodes + graph.entries[places[self._tails < heads]].sum())

    def excess(self, choices: Indices) -> Table:
        """How far over the limit each moment is; below 0 where it has room."""
        held = self.memory.amounts[self.memory.first_amount[:-1] + choices[self._users]]
        return self._problem.profile(held) - self.memory.room

    def allows(self, cost: float, excess: Table) -> bool:
        """Whether choices with that cost and that excess are an answer."""
        return bool(cost < self.forbidden and excess.max(initial=0) <= 0)

    def priced(self, prices: Table) -> Table:
        """Each option's cost, with its memory at a price for each moment."""
        price(self.graph, self.memory, self.order, prices, costs := np.empty(len(self.owners)))
        return costs

    def ranked(self, scores: Table) -> Indices:
        """Each node's options, lowest score first."""
        return np.lexsort((scores, self.owners)) - self.graph.first_option[self.owners]


@compiled
def price(graph: Graph, memory: Memory, nodes: Indices, prices: Table, costs: Table) -> None:
    """Sets the costs of some nodes' options, with their memory at a price for each moment."""
    totals = np.zeros(len(prices) + 1)
    for moment in range(len(prices)):
        totals[moment + 1] = totals[moment] + prices[moment]
    for node in nodes:
        first = graph.first_option[node]
        size = graph.first_option[node + 1] - first
        for option in range(first, first + size):
            costs[option] = graph.costs[option]
        for use in range(memory.first_use[node], memory.first_use[node + 1]):
            rate = totals[memory.ends[use]] - totals[memory.starts[use]]
            for option in range(size if rate else 0):
                costs[first + option] += rate * memory.amounts[memory.first_amount[use] + option]
