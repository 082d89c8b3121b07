"""A schedule with its repeats merged: what is the same in many layers is computed once."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from shardplan.solver.problem import Indices, Sites, Structure, Table, UseSites
from shardplan.solver.schedule import Schedule, schedule

# A memory constraint: the mean over these moments is within the limit.
Row = tuple[int, ...]
# Not a constraint. It counts every use once, to steer towards plans that are lean everywhere.
EVERY_USE: Row = ()

Axes = tuple[int, ...]
# A table, where its axes go in the factor, and its weight in each row (None for a cost table).
Term = tuple[int, Axes, tuple[float, ...] | None]
# A value, and where its axes go in the joint table, whose first axis is the eliminated node.
Operand = tuple[int, Axes]

_KEPT_PROGRAMS = 24


@dataclass(frozen=True)
class Given:
    """A value that is a sum of the problem's tables, over nodes of these kinds."""

    kinds: tuple[int, ...]
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Part:
    """Add the operands and minimise over the first axis, to give the value numbered `result`."""

    operands: tuple[Operand, ...]
    result: int
    joints: Indices  # a row for each place: the eliminated node, then the result's nodes


@dataclass(frozen=True)
class Program:
    """Values are numbered: the givens, then each part's result."""

    givens: list[Given]
    given_of_factor: list[int]
    steps: list[list[Part]]
    schedule: Schedule


def program(structure: Structure, width: int, rows: tuple[Row, ...]) -> Program:
    """The computation that minimises cost plus a price on each of these rows."""
    programs: dict[Hashable, Program] = structure.analyses.setdefault("programs", {})
    found = programs.pop((width, rows), None) or _merge(structure, schedule(structure, width), rows)
    programs[width, rows] = found
    if len(programs) > _KEPT_PROGRAMS:
        del programs[next(iter(programs))]
    return found


def row_weights(sites: UseSites, row: Row) -> Table:
    """How much of each place's memory a row counts."""
    if row == EVERY_USE:
        return np.ones(len(sites.start))
    covered = np.searchsorted(row, sites.end) - np.searchsorted(row, sites.start)
    return covered / len(row)


def _axes(sites: Sites) -> list[Axes]:
    return [tuple(row) for row in sites.nodes.argsort(axis=1).argsort(axis=1).tolist()]


def _givens(
    structure: Structure, order: Schedule, rows: tuple[Row, ...]
) -> tuple[list[Given], list[int]]:
    terms: list[list[Term]] = [[] for _ in range(order.given)]
    for table, sites in enumerate(structure.costs):
        for factor, axes in zip(order.cost_factors[table], _axes(sites), strict=True):
            terms[factor].append((table, axes, None))
    for table, uses in enumerate(structure.uses if rows else ()):
        weights = np.stack([row_weights(uses, row) for row in rows], axis=1)
        if weights.any():
            places = zip(order.use_factors[table], _axes(uses), weights.tolist(), strict=True)
            for factor, axes, weight in places:
                if any(weight):
                    terms[factor].append((table, axes, tuple(weight)))
    kinds = structure.kinds.tolist()
    numbers: dict[tuple[tuple[int, ...], tuple[Term, ...]], int] = {}
    given_of_factor = [
        numbers.setdefault((tuple([kinds[node] for node in scope]), tuple(each)), len(numbers))
        for scope, each in zip(order.scopes, terms, strict=False)
    ]
    return [Given(*key) for key in numbers], given_of_factor


def _merge(structure: Structure, order: Schedule, rows: tuple[Row, ...]) -> Program:
    givens, given_of_factor = _givens(structure, order, rows)
    value_of_factor = list(given_of_factor)
    values, scopes = len(givens), order.scopes
    steps: dict[tuple[tuple[Operand, ...], ...], tuple[int, list[list[tuple[int, ...]]]]] = {}
    for bucket in order.buckets:
        joints = [(bucket.node, *scopes[result]) for _, result in bucket.parts]
        key = tuple(
            tuple([(value_of_factor[f], tuple(map(joint.index, scopes[f]))) for f in factors])
            for joint, (factors, _) in zip(joints, bucket.parts, strict=True)
        )
        if key not in steps:
            steps[key] = (values, [])
            values += len(key)
        first, places = steps[key]
        places.append(joints)
        value_of_factor.extend(range(first, first + len(key)))
    merged = [
        [
            Part(operands, first + index, np.array([joints[index] for joints in places]))
            for index, operands in enumerate(key)
        ]
        for key, (first, places) in steps.items()
    ]
    return Program(givens, given_of_factor, merged, order)
