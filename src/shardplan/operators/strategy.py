"""One way to split an operator, as users see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardplan.hardware.units import show_seconds
from shardplan.layout.layout import REPLICATED, Layout, Shape
from shardplan.operators.rule import Rule
from shardplan.operators.splits import Splits

if TYPE_CHECKING:
    from shardplan.report.pictures import Picture

# For each dimension, the device-matrix axis that splits it, counted from the right as MindSpore
# does: -1 for none, and a tuple, outermost first, for several.
TensorMap = tuple[int | tuple[int, ...], ...]


@dataclass(frozen=True, repr=False)
class Strategy:
    """A split operator and its forward time. Tuples hold an entry for each input, or output."""

    splits: Splits
    device_matrix: tuple[int, ...]
    tensor_maps: tuple[TensorMap, ...]
    slice_shapes: tuple[Shape, ...]
    output_splits: Splits
    output_tensor_maps: tuple[TensorMap, ...]
    output_slice_shapes: tuple[Shape, ...]
    repeats: int  # how many devices do the same work
    reduction_size: int  # how many devices hold terms of one result
    compute_seconds: float
    reduction_seconds: float  # to finish the result by all-reduce
    reduce_scatter_seconds: float  # to finish it by reduce-scatter instead
    _rule: Rule = field(compare=False)
    _layout: Layout = field(compare=False)  # of the rule's factors
    smallest_seconds: float | None = None  # `seconds`, with any dynamic sizes at their minimum

    @property
    def seconds(self) -> float:
        """Forward compute, plus finishing any pending sum."""
        return self.compute_seconds + self.reduction_seconds

    def picture(self) -> "Picture":
        """Its operands, cut into shards and labelled by device."""
        from shardplan.report.pictures.shards import strategy_shards

        return strategy_shards(self)

    def _repr_html_(self) -> str:
        from shardplan.report import display

        return display.strategy(self)

    def __repr__(self) -> str:
        text = f"{self.splits} on device matrix {self.device_matrix}"
        if self.repeats > 1:
            text += f", repeated {self.repeats} times"
        text += f", {show_seconds(self.compute_seconds)} compute"
        if self.reduction_size > 1:
            text += f" + {show_seconds(self.reduction_seconds)} {self.reduction_size}-way reduction"
        if self.smallest_seconds is not None:
            text += f"; {show_seconds(self.smallest_seconds)} in all at the smallest sizes"
        return f"Strategy({text})"


def on_device_matrix(
    rule: Rule, factor_splits: Sequence[int], devices: int
) -> tuple[list[int], Layout]:
    """An axis for each factor that could be split, in order, then one for any repetition."""
    factors = [number for number, factor in enumerate(rule.factors) if factor.kind != "whole"]
    matrix = [factor_splits[factor] for factor in factors]
    placements = [(factor, 1) for factor in factors]
    if math.prod(matrix) < devices or not matrix:
        matrix.append(devices // math.prod(matrix))
        placements.append(REPLICATED)
    return matrix, Layout(placements)


def strategy_on(
    rule: Rule,
    layout: Layout,
    mesh_sizes: tuple[int, ...],
    compute_seconds: float,
    reduction_seconds: float,
    reduce_scatter_seconds: float,
    smallest_seconds: float | None,
) -> Strategy:
    """Spell out a layout of the factors."""
    inputs = [
        (rule.input_layouts(i, [layout])[0], rule.shape(o)) for i, o in enumerate(rule.inputs)
    ]
    outputs = [
        (rule.output_layouts(i, [layout])[0], rule.shape(o)) for i, o in enumerate(rule.outputs)
    ]

    def tensor_map(own: Layout, shape: Shape) -> TensorMap:
        lists = ([len(mesh_sizes) - 1 - axis for axis in axes] for axes in own.axes(len(shape)))
        return tuple(tuple(axes) if len(axes) > 1 else axes[0] if axes else -1 for axes in lists)

    reducing = (*rule.axes_on("summed", layout), *rule.axes_on("reduced", layout))
    return Strategy(
        splits=tuple(own.splits(len(shape), mesh_sizes) for own, shape in inputs),
        device_matrix=mesh_sizes,
        tensor_maps=tuple(tensor_map(*each) for each in inputs),
        slice_shapes=tuple(own.shard_shape(shape, mesh_sizes) for own, shape in inputs),
        output_splits=tuple(own.splits(len(shape), mesh_sizes) for own, shape in outputs),
        output_tensor_maps=tuple(tensor_map(*each) for each in outputs),
        output_slice_shapes=tuple(own.shard_shape(shape, mesh_sizes) for own, shape in outputs),
        repeats=math.prod(mesh_sizes[axis] for axis in layout.axes_with(REPLICATED)),
        reduction_size=math.prod(mesh_sizes[axis] for axis in reducing),
        compute_seconds=compute_seconds,
        reduction_seconds=reduction_seconds,
        reduce_scatter_seconds=reduce_scatter_seconds,
        smallest_seconds=smallest_seconds,
        _rule=rule,
        _layout=layout,
    )
