"""The compiled steps of local search: choose some nodes, and take what gains."""

import numpy as np

from shardplan.solver.compiling import compiled
from shardplan.solver.local.packed import Graph, Memory
from shardplan.solver.problem import Indices, Table


@compiled
def grow(
    graph: Graph, seed: int, draws: Table, fan: int, most_arcs: int, marks: Indices, nodes: Indices
) -> int:
    """Lists connected nodes, at most one for each draw in [0, 1), and gives their number.

    A node brings up to `fan` of its neighbours, so that one with many doesn't fill the list. One
    with more than `most_arcs` is left out.
    """
    nodes[0], marks[seed], count, done = seed, 1, 1, 0
    while done < count < len(draws):
        pick = done + int(draws[done] * (count - done))
        nodes[done], nodes[pick] = nodes[pick], nodes[done]
        first = graph.first_arc[nodes[done]]
        degree, added = graph.first_arc[nodes[done] + 1] - first, 0
        for step in range(degree):
            other = graph.neighbours[first + (step + int(draws[-1 - done] * degree)) % degree]
            is_small = graph.first_arc[other + 1] - graph.first_arc[other] <= most_arcs
            if is_small and not marks[other] and added < fan and count < len(draws):
                nodes[count], marks[other] = other, 1
                count, added = count + 1, added + 1
        done += 1
    for place in range(count):
        marks[nodes[place]] = 0
    return count


@compiled
def take(
    graph: Graph,
    memory: Memory,
    nodes: Indices,
    proposal: Indices,
    weights: Table,
    choices: Indices,
    excess: Table,
    blocking: Table,
    marks: Indices,
) -> bool:
    """Each connected set of changes is taken if it lowers the cost plus the weighted overflow.

    Says whether any was. For the others, `blocking` rises to the price at each moment that would
    have shown what they overflow.
    """
    for node in nodes:
        marks[node] = proposal[node] != choices[node]
    members, changes = np.empty(len(nodes), dtype=np.intp), np.zeros(len(excess) + 1)
    has_moved = False
    for seed in nodes:
        if not marks[seed]:
            continue
        members[0], marks[seed], count, done = seed, 2, 1, 0
        cost, start, end = 0.0, len(excess), 0
        while done < count:
            node, done = members[done], done + 1
            new, old, first = proposal[node], choices[node], graph.first_option[node]
            cost += graph.costs[first + new] - graph.costs[first + old]
            for arc in range(graph.first_arc[node], graph.first_arc[node + 1]):
                other, table = graph.neighbours[arc], graph.entries[graph.first_entry[arc] :]
                if marks[other] == 1:
                    members[count], marks[other], count = other, 2, count + 1
                if not marks[other] or node < other:
                    width = graph.first_option[other + 1] - graph.first_option[other]
                    theirs = proposal[other] if marks[other] else choices[other]
                    cost += table[new * width + theirs] - table[old * width + choices[other]]
            for use in range(memory.first_use[node], memory.first_use[node + 1]):
                amounts = memory.amounts[memory.first_amount[use] :]
                more = amounts[new] - amounts[old]
                if more != 0:
                    changes[memory.starts[use]] += more
                    changes[memory.ends[use]] -= more
                    start, end = min(start, memory.starts[use]), max(end, memory.ends[use])
        more = penalty = 0.0
        for moment in range(start, end):
            more += changes[moment]
            penalty += weights[moment] * (
                max(0.0, excess[moment] + more) - max(0.0, excess[moment])
            )
        is_taken, more = cost + penalty <= 0, 0.0
        for moment in range(start, end):
            more, changes[moment] = more + changes[moment], 0
            if is_taken:
                excess[moment] += more
            elif more > 0 and excess[moment] + more > 0:
                share = min(1.0, (excess[moment] + more) / more)
                blocking[moment] = max(blocking[moment], weights[moment] * share)
        changes[end] = 0
        has_moved |= is_taken
        for place in range(count):
            marks[members[place]] = 0
            if is_taken:
                choices[members[place]] = proposal[members[place]]
    return has_moved
