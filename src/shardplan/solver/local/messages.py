"""Sequential reweighted message passing (Kolmogorov, 2015): a bound, and a belief in each option.

A message is an amount that moves from an edge's rows to one of its nodes, which changes no total.
So whatever the messages are, the sum of every table's least entry is a bound. An option's belief
is its cost plus its messages: the lower it is, the likelier the option is in a good answer.
"""

import numpy as np

from shardplan.solver.compiling import compiled
from shardplan.solver.local.packed import Graph, Packed
from shardplan.solver.problem import Indices, Table

# This share of the sizes of all that is added covers the rounding of the sum.
_ROUNDING = 1e-14
_ROUNDING_OF_PRICES = 1e-9


class Messages:
    """Messages are kept from one set of costs to the next, as a warm start."""

    def __init__(self, packed: Packed) -> None:
        self._packed, self._values = packed, np.zeros(packed.first_message[-1])
        self.beliefs = np.zeros(len(packed.owners))
        self.choices = np.zeros(len(packed.sizes), dtype=np.intp)

    def sweep(self, costs: Table, times: int) -> None:
        """Sweep both ways. `choices` are then the best for each node, given those before it."""
        packed = self._packed
        for step in (-1, 1) * times:
            arcs = packed.graph, packed.mirrors, packed.first_message, self._values
            _sweep(*arcs, costs, self.beliefs, self.choices, step)

    def bound(self, costs: Table, less: float = 0.0) -> float:
        """Return a lower bound on the cost, less an amount that was itself summed in floats."""
        packed = self._packed
        least, sizes = _least(
            packed.graph, packed.mirrors, packed.first_message, self._values, costs
        )
        return least - _ROUNDING * sizes - less - _ROUNDING_OF_PRICES * (less + abs(least))


@compiled
def _sweep(
    graph: Graph,
    mirrors: Indices,
    first_message: Indices,
    messages: Table,
    costs: Table,
    beliefs: Table,
    choices: Indices,
    step: int,
) -> None:
    count, conditional = len(choices), np.empty(len(costs))
    for place in range(count):
        node = place if step > 0 else count - 1 - place
        first = graph.first_option[node]
        size = graph.first_option[node + 1] - first
        for option in range(first, first + size):
            beliefs[option] = conditional[option] = costs[option]
        ahead = 0
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other, back = graph.neighbours[arc], mirrors[arc]
            message = messages[first_message[arc] : first_message[arc + 1]]
            is_behind = (node - other) * step > 0
            if is_behind:
                for option in range(size):
                    message[option] = np.inf
                for theirs in range(first_message[back + 1] - first_message[back]):
                    row = graph.entries[graph.first_entry[back] + theirs * size :]
                    taken = messages[first_message[back] + theirs]
                    for option in range(size):
                        message[option] = min(message[option], row[option] - taken)
                least = np.inf
                for option in range(size):
                    least = min(least, message[option])
                for option in range(size):
                    message[option] -= least
            ahead += not is_behind
            known = message
            if is_behind:
                known = graph.entries[graph.first_entry[back] + choices[other] * size :]
            for option in range(size):
                beliefs[first + option] += message[option]
                conditional[first + option] += known[option]
        least, choices[node] = np.inf, 0
        for option in range(size):
            least = min(least, beliefs[first + option])
            if conditional[first + option] < conditional[first + choices[node]]:
                choices[node] = option
        for option in range(first, first + size):
            beliefs[option] -= least
        share = 1 / max(1, ahead, graph.first_arc[node + 1] - graph.first_arc[node] - ahead)
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            if (graph.neighbours[arc] - node) * step > 0:
                for option in range(size):
                    messages[first_message[arc] + option] -= share * beliefs[first + option]


@compiled
def _least(
    graph: Graph, mirrors: Indices, first_message: Indices, messages: Table, costs: Table
) -> tuple[float, float]:
    """The sum of the least entries, and of the sizes of what was added to get them."""
    total = sizes = 0.0
    for node in range(len(graph.first_arc) - 1):
        first = graph.first_option[node]
        size = graph.first_option[node + 1] - first
        least = np.inf
        for option in range(size):
            value, parts = costs[first + option], costs[first + option]
            for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
                value += messages[first_message[arc] + option]
                parts += abs(value)
            least = min(least, value - _ROUNDING * parts)
        total += least
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            if graph.neighbours[arc] > node:
                theirs = messages[first_message[mirrors[arc]] : first_message[mirrors[arc] + 1]]
                least = np.inf
                for option in range(size):
                    row = graph.entries[graph.first_entry[arc] + option * len(theirs) :]
                    message = messages[first_message[arc] + option]
                    for column in range(len(theirs)):
                        parts = row[column] + abs(message) + abs(theirs[column])
                        least = min(
                            least, row[column] - message - theirs[column] - _ROUNDING * parts
                        )
                total += least
                sizes += abs(total)
        sizes += abs(total)
    return total, sizes
