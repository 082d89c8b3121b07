"""Refuse the plans that MindSpore can't run, and say how it takes a layout."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.masks import beyond
from shardplan.cost.operator_options import OperatorOptions
from shardplan.cost.route_options import RouteOptions
from shardplan.cost.targets.masks import TargetMasks
from shardplan.cost.targets.mindspore import MindSporeMasks, finishes, is_box, is_matrix_product
from shardplan.errors import ShardplanError, first_few
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import PENDING, REPLICATED, Layout, Shape
from shardplan.result.itinerary import Itinerary
from shardplan.step.routes import Leg, Operator, Stop

# These primitives take a `Layout`. Others take only counts, or must be told their results' too.
TAKE_LAYOUTS = frozenset(
    """Abs Add AddExt BatchMatMul BiasAdd Cast Cos Div Erf Exp FastGeLU GeLU
    LayerNorm Log LogSoftmax MatMul MatMulExt Maximum Minimum Mul Muls Neg Pow RealDiv ReLU
    RmsNorm Rsqrt Sigmoid SiLU Sin Softmax Split SplitTensor Sqrt Square Sub SubExt Tanh
    Transpose""".split()
)


class _AtAnyPrice(MindSporeMasks):
    """MindSpore can take another route for a result, but can't hold a parameter another way."""

    def runs(self, operator: Operator, own: OperatorOptions, mesh: Mesh) -> Sequence[bool]:
        return (TargetMasks if operator.ends_graph else MindSporeMasks).runs(
            self, operator, own, mesh
        )

    def rests(self, own: RouteOptions, stop: Stop, mesh: Mesh) -> Sequence[bool]:
        if stop != "source" or not own.stored:
            return [True] * len(own.stops[stop].values)
        if not own.route.gradient:
            return super().rests(own, stop, mesh)
        return [all(is_box(own.route.shape, x, mesh.sizes) for x in each) for each in own.stored]

    def travels(self, own: RouteOptions, leg: Leg, mesh: Mesh) -> NDArray[np.bool_] | None:
        return super().travels(own, leg, mesh) if own.stored and "again" in leg.trips else None


def check_runnable(itinerary: Itinerary) -> None:
    """A plan that was made for MindSpore always passes."""
    target, found = _AtAnyPrice(), itinerary.found
    target.check(itinerary.graph, itinerary.mesh.devices)
    if names := beyond(target, found.pricing.options, found.point.choices.tolist()):
        raise ShardplanError(
            f"MindSpore can't run {first_few(names, 6)} as this plan lays"
            f" {'them' if names[1:] else 'it'} out; plan again with --target mindspore"
            " (in Python, target='mindspore')"
        )


def finished_layouts(itinerary: Itinerary) -> dict[str, Layout]:
    """How each result leaves its primitive, which all-reduces or reduce-scatters a pending sum."""
    reads = [read for each in itinerary.operators.values() for read in each.reads]
    onward = {read.tensor: read.trips.forward for read in (*reads, *itinerary.outputs.values())}
    found = {}
    for operator in itinerary.operators.values():
        info, sizes = operator.node.info, itinerary.mesh.sizes
        for name, shape, layout in zip(
            operator.node.results, info.outputs, operator.outputs, strict=True
        ):
            tensor, found[name] = itinerary.tensors[name], layout.finished()
            moves = (*tensor.to_held, *tensor.to_shared.forward, *onward.get(name, ()))
            if moves and moves[0].kind == "reduce_scatter" and is_matrix_product(info):
                ends = moves[0].target
                found[name] = ends if finishes(shape, layout, ends, sizes) else found[name]
    return found


def relaid(layout: Layout, old: Shape, new: Shape, mesh_sizes: Sequence[int]) -> Layout:
    """The same cuts of the elements in row-major order, in another shape.

    The new shape may lack trailing dimensions. An axis that split one of those is left pending.
    """
    placements = []
    for (dimension, blocks), size in zip(layout, mesh_sizes, strict=True):
        before, found = math.prod(old[:dimension]) * blocks, PENDING
        for own in range(len(new)):
            start, end = math.prod(new[:own]), math.prod(new[: own + 1])
            if before and before % start == 0 and end % (before * size) == 0:
                found = (own, before // start)
        placements.append(found if dimension >= 0 else REPLICATED)
    return Layout(placements)
