"""Which device holds which shard, said without a mesh.

Splitting the rows over both axes of a 2x2 mesh puts the same shards on the same devices as
splitting them over one axis of 4. A device order is what such layouts have in common: their axes,
slowest first, with neighbours that continue one split joined and axes of one device dropped.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from shardplan.layout.layout import Layout, Placement

# For each joined axis, its placement and its size.
DeviceOrder = tuple[tuple[Placement, int], ...]


def device_order(layout: Layout, mesh_sizes: Sequence[int]) -> DeviceOrder:
    """Equal for two layouts only if every device holds the same shard under both."""
    joined: list[tuple[Placement, int]] = []
    for placement, size in zip(layout, mesh_sizes, strict=True):
        if size == 1:
            continue
        if joined and placement == _continuation(*joined[-1]):
            joined[-1] = (joined[-1][0], joined[-1][1] * size)
        else:
            joined.append((placement, size))
    return tuple(joined)


def _continuation(placement: Placement, size: int) -> Placement:
    """The placement that cuts each of this one's pieces again. Repetition has 0 blocks."""
    dimension, blocks = placement
    return dimension, blocks * size


def sizes_of(order: DeviceOrder) -> tuple[int, ...]:
    """The mesh with the fewest axes that has this order."""
    return tuple(size for _, size in order) or (1,)


def common_mesh(meshes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    """The mesh with the fewest axes whose neighbours join into each of these, if there is one.

    For 2x4 and 4x2 that is 2x2x2. There is none for 2x3 and 3x2, or for unequal device counts.
    """
    totals, group_sizes = set(), {1}
    for sizes in meshes:
        totals.add(math.prod(sizes))
        group_sizes.update(math.prod(sizes[axis:]) for axis in range(len(sizes)))
    nested = list(itertools.pairwise(sorted(group_sizes, reverse=True)))
    if len(totals) != 1 or any(outer % inner for outer, inner in nested):
        return None
    return tuple(outer // inner for outer, inner in nested) or (1,)
