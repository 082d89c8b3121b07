"""The order in which nodes are eliminated, worked out from a problem's structure alone.

A factor is a table over some nodes, its scope. Eliminating a node adds up the factors that have it,
and minimises over its options. Where that sum would span too many nodes, it is taken in several
parts, which gives a lower bound: these are mini-buckets (Dechter and Rish, 2003).
"""

import heapq
from dataclasses import dataclass
from typing import cast

import numpy as np

from shardplan.solver.problem import Sites, Structure

Scope = tuple[int, ...]

# A joint table may have this many small nodes besides its width.
_MAX_SMALL = 2


@dataclass(frozen=True, slots=True)
class Bucket:
    """One node's elimination. Each part turns some factors into one new factor without the node.

    A single part is exact. Several parts minimise separately, which gives a lower bound.
    """

    node: int
    parts: list[tuple[list[int], int]]


@dataclass(frozen=True)
class EliminationOrder:
    """Factors are numbered: first one for each scope that has tables, then the buckets' results."""

    scopes: list[Scope]
    given: int
    cost_factors: list[list[int]]  # for each table, the factor of each of its places
    use_factors: list[list[int]]
    buckets: list[Bucket]
    exact: bool


def elimination_order(structure: Structure, width: int) -> EliminationOrder:
    """An order in which no new factor spans more than `width` nodes."""
    key = ("order", width)
    if key not in structure.analyses:
        structure.analyses[key] = _find_order(structure, width)
    return cast(EliminationOrder, structure.analyses[key])


def _find_order(structure: Structure, width: int) -> EliminationOrder:
    nodes = np.arange(len(structure.kinds)).astype(object)  # so that scopes share their integers
    factors: dict[Scope, int] = {(node,): node for node in nodes}

    def factors_of(sites: Sites) -> list[int]:
        rows = nodes[np.sort(sites.nodes, axis=1)].tolist()
        return [factors.setdefault(tuple(row), len(factors)) for row in rows]

    cost_factors = list(map(factors_of, structure.costs))
    use_factors = list(map(factors_of, structure.uses))
    scopes = list(factors)
    small = {n for n, kind in enumerate(structure.kinds.tolist()) if kind in structure.small_kinds}
    buckets = _eliminate(len(structure.kinds), scopes, width, small)
    exact = all(len(bucket.parts) == 1 for bucket in buckets)
    return EliminationOrder(scopes, len(factors), cost_factors, use_factors, buckets, exact)


def _eliminate(count: int, scopes: list[Scope], width: int, small: set[int]) -> list[Bucket]:
    """Eliminate by fewest neighbours first, and append the scopes of new factors to `scopes`.

    Ties go to the node whose factors have been through the fewest eliminations. Repeated layers
    then shrink in step and in the same way, which is what lets them share their arithmetic.
    """
    touching: list[set[int]] = [set() for _ in range(count)]
    neighbours: list[set[int]] = [set() for _ in range(count)]
    age = [0] * count

    def attach(factor: int) -> None:
        for node in scopes[factor]:
            touching[node].add(factor)
            neighbours[node].update(scopes[factor])

    def degree(node: int) -> int:
        """Small neighbours only break ties. A node is among its own neighbours."""
        small_count = len(neighbours[node] & small) - (node in small)
        return (_MAX_SMALL + 2) * (len(neighbours[node]) - small_count) + small_count

    for factor in range(len(scopes)):
        attach(factor)
    # A node's latest entry in the queue is the one that counts, until it is eliminated.
    latest: list[object] = [*(queue := [(degree(node), 0, node) for node in range(count)])]
    heapq.heapify(queue)
    buckets = []
    while queue:
        *_, node = entry = heapq.heappop(queue)
        if entry != latest[node]:
            continue
        others, latest[node] = neighbours[node] - {node}, None
        factors, new_age = sorted(touching[node]), age[node] + (len(others - small) > 1)
        for other in others:
            touching[other].difference_update(factors)
            neighbours[other].discard(node)
            age[other] = max(age[other], new_age)
        parts = []
        for members, spanned in _parts(factors, scopes, width + (node not in small), small):
            parts.append((members, len(scopes)))
            scopes.append(tuple(sorted(spanned - {node})))
            attach(len(scopes) - 1)
        buckets.append(Bucket(node, parts))
        for other in others:
            if (entry := (degree(other), age[other], other)) != latest[other]:
                latest[other] = entry
                heapq.heappush(queue, entry)
    return buckets


def _parts(
    factors: list[int], scopes: list[Scope], most_large: int, small: set[int]
) -> list[tuple[list[int], set[int]]]:
    parts: list[tuple[list[int], set[int]]] = []
    for factor in sorted(factors, key=lambda factor: -len(scopes[factor])):
        for members, spanned in parts:
            joint = spanned.union(scopes[factor])
            if len(joint - small) <= most_large and len(joint & small) <= _MAX_SMALL:
                members.append(factor)
                spanned.update(scopes[factor])
                break
        else:
            parts.append(([factor], set(scopes[factor])))
    return parts
