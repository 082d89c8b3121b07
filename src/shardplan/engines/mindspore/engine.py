"""What MindSpore's semi-automatic mode runs, and what its backward pass costs.

It finishes a partial sum inside the operator that makes it, changes a layout one axis at a time,
and differentiates every step. Its layouts give each device one box of a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.layout import moves
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Shape
from shardplan.layout.resharding import Resharding, StepFilter
from shardplan.layout.storage import Stored
from shardplan.operators.info import OperatorInfo
from shardplan.request.engine import Engine, MeshSizes
from shardplan.sizes import ranges

# Besides elementwise operators, these run on any shard of their free factors.
_SHARDED = """Attention BatchMatMul BiasAdd BroadcastTo Concat CrossEntropy CumSum Embedding
GatherElements LayerNorm LogSoftmax MatMul RMSNorm ReduceMax ReduceMean ReduceMin ReduceSum
Reshape RotaryEmbedding Slice Softmax Split Stack Transpose Unstack""".split()
# Their arguments state sizes or positions in the other dimensions.
_BATCH_ONLY = "AdaptiveAvgPool AdaptiveMaxPool AvgPool Conv GroupNorm MaxPool".split()
_POSITIONAL = ("Tril", "Triu", "PReLU")


class MindSpore(Engine):
    """What `to_mindspore` can state, and MindSpore runs as it is priced."""

    name, title = "mindspore", "MindSpore"
    call = "sp.to_mindspore(plan, net)"
    schedules = accumulates = recomputes = decodes = quantizes = gathers_again = False
    offloads = has_reference_model = False
    mirrors_forward = merges_collectives = returns_whole_outputs = True

    def check(self, graph: Graph, devices: int) -> None:
        if devices not in (1, 2, 4) and devices % 8:
            below = devices // 8 * 8 or (4 if devices > 4 else 2)
            raise ShardplanError(
                f"MindSpore runs on 1, 2, 4 or a multiple of 8 devices, not {devices}; plan for"
                f" {below}"
            )
        if dynamic := ranges(size for each in graph.tensors.values() for size in each.shape):
            raise ShardplanError(
                f"dimension {dynamic[0].name} is dynamic, and a plan for MindSpore needs fixed"
                f" sizes; give it one, as with --dim {dynamic[0].name}={dynamic[0].max}"
            )

    def runs(
        self, info: OperatorInfo, strategies: Sequence[Layout], mesh_sizes: MeshSizes
    ) -> Sequence[bool]:
        """It splits only some factors, and every operand's shard must be a box."""
        rule, factors = info.rule, _splittable(info)
        operands = [(s, rule.input_layouts(at, strategies)) for at, s in enumerate(info.inputs)]
        operands += [(s, rule.output_layouts(at, strategies)) for at, s in enumerate(info.outputs)]
        placements = {REPLICATED} | {p for p in set().union(*strategies) if p[0] in factors}
        position, joined = _joined_rows(info)
        rows_shape, rows_layouts = operands[position]
        return [
            placements.issuperset(strategy)
            and all(is_box(shape, layouts[number], mesh_sizes) for shape, layouts in operands)
            and (joined < 2 or rows_join(rows_shape, rows_layouts[number], mesh_sizes, joined))
            for number, strategy in enumerate(strategies)
        ]

    def holds_input(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Inputs arrive whole."""
        return layout == Layout.replicated(len(mesh_sizes))

    def holds_parameter(
        self, shape: Shape, stored: Stored, is_trained: bool, mesh_sizes: MeshSizes
    ) -> bool:
        """Its gradient lies as its state does. A norm may update an untrained vector in place."""
        if not is_trained and len(shape) <= 1:
            return self.holds_input(shape, stored.weights, mesh_sizes)
        return stored.gradient == stored.state and all(is_box(shape, x, mesh_sizes) for x in stored)

    def holds_between_operators(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        return PARTIAL not in layout and is_box(shape, layout, mesh_sizes)

    def resharding_steps(
        self, shape: Shape, producer: OperatorInfo | None, mesh_sizes: MeshSizes
    ) -> StepFilter:
        return _Steps(shape, mesh_sizes, bool(producer and is_matmul(producer)))


ENGINE = MindSpore()


def is_matmul(info: OperatorInfo) -> bool:
    """Whether it runs as MindSpore's MatMul, with any leading dimensions joined into its rows."""
    return info.type in ("MatMul", "BatchMatMul") and len(info.inputs[1]) == 2


def is_batch_matmul(info: OperatorInfo) -> bool:
    """Whether it runs as MindSpore's BatchMatMul, which doesn't broadcast."""
    return info.type in ("MatMul", "BatchMatMul") and info.inputs[0][:-2] == info.inputs[1][:-2]


def rows_join(shape: Shape, layout: Layout, mesh_sizes: tuple[int, ...], count: int) -> bool:
    """Whether shards are still boxes once the first `count` dimensions are one."""
    splits = layout.splits(len(shape), mesh_sizes)[:count]
    last = max((dimension for dimension, pieces in enumerate(splits) if pieces > 1), default=0)
    return splits[:last] == shape[:last]


def finishes(shape: Shape, partial: Layout, scattered: Layout, mesh_sizes: tuple[int, ...]) -> bool:
    """Whether MatMul can reduce-scatter to a layout: over all its partial axes, along its rows."""
    *rows, columns = partial.axes(len(shape))
    *new_rows, new_columns = scattered.axes(len(shape))
    wanted = [*(axis for each in rows for axis in each), *partial.axes_with(PARTIAL)]
    in_order = [axis for each in new_rows for axis in each] == wanted and columns == new_columns
    return in_order and rows_join(shape, scattered, mesh_sizes, len(shape) - 1)


@lru_cache(maxsize=2**16)
def is_box(shape: Shape, layout: Layout, mesh_sizes: tuple[int, ...]) -> bool:
    """Whether MindSpore's `Layout` can state it."""
    pieces = [1] * len(shape)
    for (dimension, blocks), size in sorted(zip(layout, mesh_sizes, strict=True)):
        if dimension >= 0:
            pieces[dimension] *= size
            if blocks * size != pieces[dimension] or shape[dimension] % pieces[dimension]:
                return False
    return True


def _splittable(info: OperatorInfo) -> list[int]:
    """The factors that MindSpore can split without changing the result."""
    if info.type in _BATCH_ONLY:
        return list(info.rule.outputs[0][0])
    if info.type in _POSITIONAL or not (info.elementwise or info.type in _SHARDED):
        return []
    sums = info.type in ("ReduceSum", "ReduceMean", "CrossEntropy")
    sums = sums or is_matmul(info) or is_batch_matmul(info)
    kinds = ("free", "summed") if sums else ("free",)
    return [number for number, factor in enumerate(info.rule.factors) if factor.kind in kinds]


def _joined_rows(info: OperatorInfo) -> tuple[int, int]:
    """The operand whose first dimensions MindSpore's layers flatten, and how many they are."""
    if is_matmul(info) or info.type in ("BiasAdd", "Embedding"):
        return -1, len(info.outputs[0]) - 1
    return 0, len(info.inputs[0]) - 1 if info.type == "CrossEntropy" else 0


@dataclass(frozen=True)
class _Steps:
    """Slices, gathers and exchanges over one axis, and one reduction of all that is partial."""

    shape: Shape
    mesh_sizes: tuple[int, ...]
    scatters: bool

    def __call__(self, paths: Resharding, steps: moves.Integers) -> NDArray[np.bool_]:
        source, target, kind, axes = steps
        layouts, shape, sizes = paths.layouts, self.shape, self.mesh_sizes
        partial = np.array([PARTIAL in each for each in layouts])
        ends = ~partial
        ends[ends] = [is_box(shape, layouts[each], sizes) for each in np.flatnonzero(ends)]
        single = np.isin(kind, (moves.ALL_GATHER, moves.ALL_TO_ALL)) & (axes & axes - 1 == 0)
        moving = ~partial[source] & (single | (kind == moves.SLICE))
        allowed = ends[target] & (moving | (kind == moves.ALL_REDUCE))
        for step in np.flatnonzero(ends[target] & (kind == moves.REDUCE_SCATTER) & self.scatters):
            allowed[step] = finishes(shape, layouts[source[step]], layouts[target[step]], sizes)
        return np.asarray(allowed)
