"""Which elements of a tensor each device holds."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardplan.layout.layout import REPLICATED, Layout, Shape

Positions = NDArray[np.int64]
# A device's place along each mesh axis.
Coordinate = tuple[int, ...]


def cuts(layout: Layout, dimension: int, mesh_sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The axes that split a dimension, outermost first, each with the blocks left for it to cut."""
    found, pieces = [], 1
    for blocks, axis in sorted((b, a) for a, (d, b) in enumerate(layout) if d == dimension):
        found.append((axis, blocks // pieces))
        pieces *= mesh_sizes[axis]
    return found


def positions(
    shape: Shape, layout: Layout, mesh_sizes: Sequence[int], device: Coordinate, dimension: int
) -> Positions:
    """Those that a device holds along a dimension. Of uneven pieces, the last are short."""
    own = np.arange(int(shape[dimension]))
    for axis, blocks in cuts(layout, dimension, mesh_sizes):
        rows = own.reshape(blocks, len(own) // blocks)
        length = -(-rows.shape[1] // mesh_sizes[axis])
        own = rows[:, device[axis] * length : (device[axis] + 1) * length].ravel()
    return own


def share(
    shape: Shape, layout: Layout, mesh_sizes: Sequence[int], device: Coordinate
) -> list[Positions]:
    """A device's positions along every dimension."""
    return [positions(shape, layout, mesh_sizes, device, each) for each in range(len(shape))]


def as_slice(own: Positions) -> slice | None:
    """None if the positions have gaps."""
    if not len(own):
        return slice(0, 0)
    return slice(int(own[0]), int(own[-1]) + 1) if own[-1] - own[0] < len(own) else None


def is_even(shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> bool:
    """Whether all the shards have one shape."""
    splits = layout.splits(len(shape), mesh_sizes)
    return all(int(size) % count == 0 for size, count in zip(shape, splits, strict=True))


def is_tiled(shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> bool:
    """Whether each shard is one box, and any uneven dimension is split in mesh order."""
    for dimension, count in enumerate(layout.splits(len(shape), mesh_sizes)):
        own = cuts(layout, dimension, mesh_sizes) if count > 1 else []
        if any(blocks > 1 for _, blocks in own) or (
            shape[dimension] % count and own != sorted(own)
        ):
            return False
    return True


def has_empty_shards(shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> bool:
    """Whether some device gets nothing. The last device gets the least."""
    last = tuple(size - 1 for size in mesh_sizes)
    return not all(map(len, share(shape, layout, mesh_sizes, last)))


def tiled(shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> Layout:
    """The layout if it is tiled, or else one that splits each dimension over the same axes."""
    if is_tiled(shape, layout, mesh_sizes):
        return layout
    found = layout.with_axes((a for a, (d, _) in enumerate(layout) if d >= 0), REPLICATED)
    for dimension, axes in enumerate(layout.axes(len(shape))):
        found = found.split_further(sorted(axes), dimension, mesh_sizes)
    return found
