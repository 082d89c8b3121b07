"""Layouts in DTensor's terms. It needs no torch, so that source can be written without it."""

import math
from collections.abc import Sequence

from shardplan.layout.layout import PARTIAL, REPLICATED, Layout

# The name of a class of placement, then its arguments.
PlacementCall = tuple[str, dict[str, int]]


def placement_calls(layout: Layout, mesh_sizes: Sequence[int]) -> list[PlacementCall]:
    """DTensor splits in mesh order, so an axis that cuts inside a later one's pieces is strided."""
    calls: list[PlacementCall] = []
    for axis, (dimension, blocks) in enumerate(layout):
        if (dimension, blocks) in (REPLICATED, PARTIAL):
            calls.append(("Partial" if layout[axis] == PARTIAL else "Replicate", {}))
            continue
        earlier = zip(layout[:axis], mesh_sizes, strict=False)
        left = blocks // math.prod(n for (d, b), n in earlier if d == dimension and b < blocks)
        strides = {"split_factor": left} if left > 1 else {}
        calls.append(("_StridedShard" if strides else "Shard", {"dim": dimension, **strides}))
    return calls
