"""The best options for some nodes, with all others held: elimination within a budget.

Where a joint table would be too large, its nodes lose their worst ranked options. A node's
present option comes first and is never lost, so the result is never worse than the start.
"""

from typing import NamedTuple

import numpy as np

from shardplan.solver.compiling import compiled
from shardplan.solver.local.packed import Graph, Packed
from shardplan.solver.problem import Indices, Table

_ARENA_ENTRIES = 2**24
_MAX_SCOPE = 24  # a joint table of more nodes is past any budget
_WHOLE_OPTIONS, _WHOLE_BUDGET = 8, 2_000


class Work(NamedTuple):
    """One thread's space. A factor is a table in the arena, filed under its first node to go."""

    places: Indices  # by node: its place in the order, or -1 if it is held
    counts: Indices  # by node: how many options it has left
    options: Indices  # flat, as the graph's are: those options
    costs: Table  # and what each costs, with its held neighbours
    taken: Indices  # by node: the one that was picked, among those
    latest: Indices  # by node: the last factor filed under it, or -1
    factors: Indices  # rows of (the one filed before, first entry, nodes, then node and stride)
    arena: Table


def work_for(packed: Packed) -> Work:
    """Allocate a thread's space. The pages of it that are never touched take no memory."""
    nodes, options, arcs = len(packed.sizes), len(packed.owners), len(packed.mirrors)
    places, counts, taken, latest = (np.full(nodes, -1, dtype=np.intp) for _ in range(4))
    factors = np.empty((nodes + arcs, 3 + 2 * _MAX_SCOPE), dtype=np.intp)
    arena = np.empty(_ARENA_ENTRIES + len(packed.graph.entries))
    listed = np.zeros(options, dtype=np.intp)
    return Work(places, counts, listed, np.zeros(options), taken, latest, factors, arena)


def solve_whole(
    packed: Packed, work: Work, costs: Table, ranked: Indices, choices: Indices
) -> None:
    """Improves `choices` in place, over every node but only its best ranked options."""
    limits = _WHOLE_OPTIONS, _WHOLE_BUDGET
    solve_part(packed.graph, work, packed.order, costs, ranked, *limits, choices, choices)


@compiled
def solve_part(
    graph: Graph,
    work: Work,
    nodes: Indices,
    costs: Table,
    ranked: Indices,
    most: int,
    budget: int,
    choices: Indices,
    result: Indices,
) -> None:
    """Sets `result` for `nodes`, which are in the order to eliminate them.

    Each keeps `most` of its `ranked` options, and one elimination makes at most `budget` sums.
    """
    for place in range(len(nodes)):
        work.places[nodes[place]], work.latest[nodes[place]] = place, -1
    for node in nodes:
        _list_options(graph, work, node, costs, ranked, most, choices)
    filed, used = _file_edges(graph, work, nodes)
    scratch = np.empty((3 + _MAX_SCOPE, len(work.places) + filed), dtype=np.intp)
    for node in nodes:
        room = min(budget // work.counts[node], (len(work.arena) - used) // 64)
        size = _eliminate(graph, work, node, room, filed, used, scratch)
        filed, used = filed + (size > 0), used + size
    for place in range(len(nodes) - 1, -1, -1):
        node = nodes[place]
        result[node] = work.options[graph.first_option[node] + _pick(graph, work, node)]
        work.places[node] = -1


@compiled
def _list_options(
    graph: Graph, work: Work, node: int, costs: Table, ranked: Indices, most: int, choices: Indices
) -> None:
    first, count = graph.first_option[node], 1
    work.options[first] = choices[node]
    for place in range(first, graph.first_option[node + 1]):
        if ranked[place] != choices[node] and count < most:
            work.options[first + count] = ranked[place]
            count += 1
    for place in range(first, first + count):
        work.costs[place] = costs[first + work.options[place]]
    for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
        other = graph.neighbours[arc]
        if work.places[other] < 0:
            width = graph.first_option[other + 1] - graph.first_option[other]
            column = graph.first_entry[arc] + choices[other]
            for place in range(first, first + count):
                work.costs[place] += graph.entries[column + work.options[place] * width]
    work.counts[node] = count


@compiled
def _file_edges(graph: Graph, work: Work, nodes: Indices) -> tuple[int, int]:
    filed = used = 0
    for node in nodes:
        for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
            other = graph.neighbours[arc]
            if work.places[other] > work.places[node]:
                row, first = work.factors[filed], graph.first_option[other]
                row[0], row[1], row[2] = work.latest[node], used, 1
                row[3], row[4] = other, work.counts[node]
                work.latest[node], filed = filed, filed + 1
                width, start = graph.first_option[other + 1] - first, graph.first_option[node]
                for theirs in range(first, first + work.counts[other]):
                    column = graph.first_entry[arc] + work.options[theirs]
                    for place in range(start, start + work.counts[node]):
                        work.arena[used] = graph.entries[column + work.options[place] * width]
                        used += 1
    return filed, used


@compiled
def _scope(work: Work, node: int, room: int, scope: Indices) -> int:
    """Lists the nodes that share a factor with one, first to go first, and cuts them to fit."""
    count, factor = 0, work.latest[node]
    while factor >= 0:
        row = work.factors[factor]
        for at in range(3, 3 + 2 * row[2], 2):
            other, place = row[at], 0
            while place < count and work.places[scope[place]] < work.places[other]:
                place += 1
            if work.counts[other] > 1 and (place == count or scope[place] != other):
                for later in range(count, place, -1):
                    scope[later] = scope[later - 1]
                scope[place], count = other, count + 1
        factor = row[0]
    while count:
        size, widest = 1.0, 0
        for place in range(count):
            size *= work.counts[scope[place]]
            if work.counts[scope[place]] >= work.counts[scope[widest]]:
                widest = place
        if size <= room:
            break
        work.counts[scope[widest]] = work.counts[scope[widest]] * 3 // 4
        if work.counts[scope[widest]] == 1:
            count -= 1
            for place in range(widest, count):
                scope[place] = scope[place + 1]
    return count


@compiled
def _eliminate(
    graph: Graph, work: Work, node: int, room: int, filed: int, used: int, scratch: Indices
) -> int:
    """Files the least over a node's options as a new factor, and gives its size."""
    scope, offsets, digits, strides = scratch[0], scratch[1], scratch[2], scratch[3:]
    count = _scope(work, node, room, scope)
    if not count:
        return 0
    moving = sources = 0  # first the factors that have the fastest node of the result
    for is_moving in (True, False):
        factor, moving = work.latest[node], sources
        while factor >= 0:
            row = work.factors[factor]
            offsets[sources] = row[1]
            for place in range(count):
                strides[place, sources] = 0
                for at in range(3, 3 + 2 * row[2], 2):
                    if row[at] == scope[place]:
                        strides[place, sources] = row[at + 1]
            factor, sources = row[0], sources + ((strides[0, sources] > 0) == is_moving)
    row, size = work.factors[filed], 1
    row[0], row[1], row[2], work.latest[scope[0]] = work.latest[scope[0]], used, count - 1, filed
    for place in range(count):
        digits[place] = 0
        if place:
            row[1 + 2 * place], row[2 + 2 * place] = scope[place], size
        size *= work.counts[scope[place]]
    arena, width = work.arena, work.counts[scope[0]]
    first, options = graph.first_option[node], work.counts[node]
    base = np.empty(options)
    for start in range(used, used + size, width):
        for option in range(options):
            base[option] = work.costs[first + option]
        for source in range(moving, sources):
            offset = offsets[source]
            for option in range(options):
                base[option] += arena[np.uint64(offset + option)]
        for column in range(width):
            least, offset = np.inf, offsets[0] + column * strides[0, 0]
            if moving == 1:
                for option in range(options):
                    least = min(least, base[option] + arena[np.uint64(offset + option)])
            else:
                for option in range(options):
                    total = base[option]
                    for source in range(moving):
                        offset = offsets[source] + column * strides[0, source]
                        total += arena[np.uint64(offset + option)]
                    least = min(least, total)
            arena[start + column] = least
        for place in range(1, count):
            digits[place] += 1
            wraps = digits[place] == work.counts[scope[place]]
            for source in range(sources):
                offsets[source] += strides[place, source] * (1 - digits[place] * wraps)
            if not wraps:
                break
            digits[place] = 0
    return size


@compiled
def _pick(graph: Graph, work: Work, node: int) -> int:
    """A node's best option, once those after it have theirs. A tie keeps the present one."""
    totals, factor = work.costs[graph.first_option[node] :], work.latest[node]
    while factor >= 0:
        row = work.factors[factor]
        start = row[1]
        for at in range(3, 3 + 2 * row[2], 2):
            start += work.taken[row[at]] * row[at + 1]
        for option in range(work.counts[node]):
            totals[option] += work.arena[start + option]
        factor = row[0]
    best = 0
    for option in range(work.counts[node]):
        if totals[option] < totals[best]:
            best = option
    work.taken[node] = best
    return best
