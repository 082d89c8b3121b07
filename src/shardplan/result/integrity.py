"""Whether the parts of a plan file agree with each other."""

import math
from collections.abc import Iterator

import msgspec

from shardplan.layout.layout import Layout
from shardplan.request.constraints import takes_chunks
from shardplan.result.legal_splits import check_splits
from shardplan.result.record import PlanRecord
from shardplan.search.baselines import BEST_RECIPE
from shardplan.search.candidates import takes_micro_batches


class _Tensor(msgspec.Struct):
    shape: list[int | str]
    dtype: str


class _Node(msgspec.Struct):
    name: str
    op: str
    inputs: list[str]


class _Graph(msgspec.Struct):
    name: str
    tokens: int | str | None
    tensors: dict[str, _Tensor]
    nodes: list[_Node]


def check_parts(plan: PlanRecord) -> None:
    """Raise `ValueError`, or msgspec's own error, where two parts of a plan disagree."""
    context, stages = plan._context, plan._context.stages
    graph = msgspec.convert(context.graph, _Graph)
    nodes = {node.name for node in graph.nodes}
    if min(plan.stages, plan.micro_batches, plan.virtual_stages, *plan.mesh) < 1:
        raise ValueError("a count is less than 1")
    if math.prod(plan.mesh) * plan.stages != context.cluster.devices or len(stages) != plan.stages:
        raise ValueError("its mesh and stages don't make up its cluster")
    if plan.schedule and not (
        takes_chunks(plan.schedule, plan.virtual_stages)
        and takes_micro_batches(plan.schedule, plan.stages, plan.micro_batches)
    ):
        raise ValueError("its schedule doesn't suit its stages")
    if not nodes == {*plan.operators} == {name for each in stages for name in each["operators"]}:
        raise ValueError("its operators are not those of its graph")
    used = {*nodes, *graph.tensors, *(each["tensor"] for each in plan.collectives)}
    if not used <= {*plan.tensors} == {name for each in stages for name in each["tensors"]}:
        raise ValueError("its tensors are not those of its graph")
    axes = {len(Layout.parse(text)) for text in set(_layouts(plan))}
    axes.update(len(each["roles"]) for each in plan.operators.values())
    if axes | {len(plan.mesh_axes)} != {len(plan.mesh)}:
        raise ValueError("its layouts don't fit its mesh")
    if plan.target != (context.request.target and context.request.target.name):
        raise ValueError("its target is not that of its request")
    if plan.recipe and plan.baselines:  # a search for recipes found it
        best = plan.baselines[BEST_RECIPE].get("recipe") if BEST_RECIPE in plan.baselines else None
        if not context.fit or plan.recipe != best:
            raise ValueError("its recipe is not the one that was priced")
    _check_figures(plan)
    check_splits(plan)


def _check_figures(plan: PlanRecord) -> None:
    request, cluster, seconds = plan._context.request, plan._context.cluster, plan.seconds_by_kind
    spent = sum(seconds[kind] for kind in seconds if kind != "hidden_communication")
    if not math.isclose(spent, plan.step_seconds, rel_tol=1e-3):
        raise ValueError("its times don't add up to its step")
    memory, peak = plan.memory_bytes_by_kind, plan.peak_memory_bytes
    if not math.isclose(sum(memory.values()), peak, rel_tol=1e-3) or "optimizer" not in memory:
        raise ValueError("its memory doesn't add up to its peak")
    if plan.step_seconds_range is not None and len(plan.step_seconds_range) != 2:
        raise ValueError("its range of step times doesn't have two ends")
    device, links = cluster.device, (cluster.link, cluster.network)
    rates = [device.flops_per_second, device.memory_bytes_per_second, device.fp8_gain]
    rates += [device.float32_share, device.fit.compute_efficiency, device.fit.memory_efficiency]
    rates += [rate for link in links for rate in (link.bytes_per_second, link.fit.efficiency)]
    sizes = [plan.memory_limit_bytes, request.memory_limit_bytes]
    if min(*rates, *sizes, *request.constraints.fixed.values()) <= 0 or request.gap < 0:
        raise ValueError("a rate, a size or a count in its request is not above 0")


def _layouts(plan: PlanRecord) -> Iterator[str]:
    for stage in plan._context.stages:
        for copies in stage["tensors"].values():
            yield from copies.values()
        for operator in stage["operators"].values():
            yield from (*operator["inputs"], *operator["outputs"])
