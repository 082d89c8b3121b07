"""The ways to store a parameter. ZeRO 1 to 3 and FSDP are among them, and are not modes."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from shardplan.layout.arrangements import arrangements, plain_slots
from shardplan.layout.layout import REPLICATED, Layout, Shape


class Stored(NamedTuple):
    """Where a parameter's weights, gradient and optimiser state lie."""

    weights: Layout
    gradient: Layout
    state: Layout


def storage_options(
    shape: Shape,
    read_as: Sequence[Layout],
    valid: Container[Layout],
    mesh_sizes: tuple[int, ...],
    trained: bool,
    as_read: bool = False,
) -> list[Stored]:
    """Weights lie as a reader takes them, or in mesh order, or split further from either.

    State may be split further still, with the gradient following the state or the weights. With
    `as_read`, as under a recipe, an axis that a reader splits them over stores them so.
    """
    dimensions = [slot.dimension for slot in plain_slots(shape)]
    plain = arrangements(shape, plain_slots(shape), mesh_sizes, uneven=True)
    if as_read:
        plain = tuple(each for each in plain if any(_has_splits_of(own, each) for own in read_as))
    further: dict[Layout, list[Layout]] = {}

    def split_further(layout: Layout) -> list[Layout]:
        if layout not in further:
            further[layout] = []
            for axes in _subsets([a for a in layout.axes_with(REPLICATED) if mesh_sizes[a] > 1]):
                ways = (layout.split_further(axes, each, mesh_sizes) for each in dimensions)
                possible = [way for way in ways if way in valid]
                if possible:
                    least = min(possible, key=lambda way: way.shard_elements(shape, mesh_sizes))
                    further[layout].append(least)
        return further[layout]

    bases = dict.fromkeys([*read_as, *(each for each in plain if each in valid)])
    options = []
    for weights in dict.fromkeys([*bases, *(each for b in bases for each in split_further(b))]):
        options.append(Stored(weights, weights, weights))
        for state in split_further(weights) if trained else ():
            options += [Stored(weights, state, state), Stored(weights, weights, state)]
    return sorted(options, key=_preference)


def _has_splits_of(read: Layout, stored: Layout) -> bool:
    return all(own in (REPLICATED, other) for own, other in zip(read, stored, strict=True))


def _preference(option: Stored) -> tuple[int, int]:
    """A tie goes to the first. A collective takes shards of the first dimension with no copy."""
    later_dimensions = sum(dimension > 0 for layout in option for dimension, _ in layout)
    return -option.weights.count(REPLICATED), later_dimensions


def _subsets(axes: list[int]) -> Iterator[tuple[int, ...]]:
    for count in range(1, len(axes) + 1):
        yield from itertools.combinations(axes, count)
