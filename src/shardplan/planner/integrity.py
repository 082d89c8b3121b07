"""Whether the parts of a plan file agree with each other."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from shardplan.layout.layout import Layout

if TYPE_CHECKING:
    from shardplan.planner.plan import Plan


class _Tensor(msgspec.Struct):
    shape: list[int | str]
    dtype: str


class _Node(msgspec.Struct):
    name: str
    inputs: list[str]


class _Graph(msgspec.Struct):
    name: str
    tensors: dict[str, _Tensor]
    nodes: list[_Node]


def check_parts(plan: "Plan") -> None:
    """Raises `ValueError`, or msgspec's own error."""
    context, stages = plan._context, plan._context.stages
    graph = msgspec.convert(context.graph, _Graph)
    nodes = {node.name for node in graph.nodes}
    if min(plan.stages, plan.micro_batches, plan.virtual_stages, *plan.mesh) < 1:
        raise ValueError("a count is less than 1")
    if math.prod(plan.mesh) * plan.stages != context.cluster.devices or len(stages) != plan.stages:
        raise ValueError("its mesh and stages don't make up its cluster")
    if not nodes == {*plan.operators} == {name for each in stages for name in each["operators"]}:
        raise ValueError("its operators are not those of its graph")
    used = {*nodes, *graph.tensors, *(each["tensor"] for each in plan.collectives)}
    if not used <= {*plan.tensors} == {name for each in stages for name in each["tensors"]}:
        raise ValueError("its tensors are not those of its graph")
    axes = {len(Layout.parse(text)) for text in set(_layouts(plan))}
    axes.update(len(each["roles"]) for each in plan.operators.values())
    if axes | {len(plan.mesh_axes)} != {len(plan.mesh)}:
        raise ValueError("its layouts don't fit its mesh")


def _layouts(plan: "Plan") -> Iterator[str]:
    for stage in plan._context.stages:
        for stops in stage["tensors"].values():
            yield from stops.values()
        for each in stage["operators"].values():
            yield from (*each["inputs"], *each["outputs"])
