"""Plan a request again with something changed, reusing the work that still holds."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from shardplan.errors import ShardplanError, unknown
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster, check_cluster
from shardplan.hardware.mesh import MeshLike, parse_mesh
from shardplan.planner.preparation import tables_for
from shardplan.planner.rebatching import batch_of, with_batch
from shardplan.planner.solving import Solved, solved
from shardplan.request.checking import with_mesh
from shardplan.request.constraints import checked_count
from shardplan.request.pins import WrittenPins, device_orders, name_of, written_pins
from shardplan.request.request import (
    Request,
    checked_progress,
    checked_time_limit,
    parse_gap,
    parse_memory,
    warn_of_a_what_if,
)
from shardplan.result.record import OPTIMAL_GAP, PlanRecord
from shardplan.result.restore import mesh_of
from shardplan.search.progress import Progress
from shardplan.search.tables import Tables
from shardplan.search.warm_start import WarmStart, without_limits


@dataclass(frozen=True)
class Changes:
    """None leaves a thing as it is."""

    pins: Mapping[Any, Any] | None = None
    memory: str | float | None = None
    batch: int | str | None = None
    cluster: Cluster | None = None
    mesh: MeshLike | None = None
    gap: str | float | None = None
    time_limit: str | float | None = None


def replan(
    plan: PlanRecord,
    warm_start: WarmStart | None,
    changes: Changes,
    progress: Callable[[int, int], None] | None,
) -> Solved:
    """`Plan.replan`."""
    started, report = time.monotonic(), Progress(checked_progress(progress))
    request = changed_request(plan, changes)
    cluster = changes.cluster or plan._context.cluster
    warn_of_a_new_what_if(plan, request.memory_limit_bytes, cluster)
    tables, earlier = changed_tables(plan, warm_start, changes, request)
    warm = solved(tables, started, report, earlier)
    is_settled = warm.plan._gap_without_left_out <= request.gap + OPTIMAL_GAP
    if not earlier or warm.plan.recipe or warm.plan.stopped_early or is_settled:
        return warm
    # At the edge of what fits, the order of the search matters, and the warm start changed it.
    try:
        cold = solved(tables_for(tables.step.graph, cluster, request), started, report)
    except KeyboardInterrupt:
        return warm
    return min(warm, cold, key=lambda each: each.plan.step_seconds)


def changed_limit(plan: PlanRecord, memory: str | float | None, cluster: Cluster) -> int:
    """In bytes. A memory limit that was its device's default follows the device."""
    if memory is not None:
        return parse_memory(memory)
    is_default = plan.memory_limit_bytes == plan._context.cluster.device.usable_bytes
    return cluster.device.usable_bytes if is_default else plan.memory_limit_bytes


def warn_of_a_new_what_if(plan: PlanRecord, limit_bytes: int, cluster: Cluster) -> None:
    """Warn of a limit that the device has no room for, unless the plan itself did."""
    if (limit_bytes, cluster.device) != (plan.memory_limit_bytes, plan._context.cluster.device):
        warn_of_a_what_if(limit_bytes, cluster.device)


def changed_request(plan: PlanRecord, changes: Changes) -> Request:
    """The plan's request with the changes, checked."""
    request, old = plan._context.request, plan._context.cluster
    check_cluster(cluster := old if changes.cluster is None else changes.cluster)
    request = replace(request, memory_limit_bytes=changed_limit(plan, changes.memory, cluster))
    if changes.gap is not None:
        request = replace(request, gap=parse_gap(changes.gap))
    if changes.time_limit is not None:
        request = replace(request, time_limit_seconds=checked_time_limit(changes.time_limit))
    if changes.pins is not None:
        pins = _joined(request.pins, changes.pins)
        unchanged = pins.keys() - set(map(name_of, changes.pins))
        kept = {name: order for name, order in request.device_orders.items() if name in unchanged}
        request = replace(request, pins=pins, device_orders=kept | device_orders(changes.pins))
        if plan._is_estimate and cluster.devices == old.devices:  # its axes have the flags' names
            request = replace(request, mesh=mesh_of(plan))
    if changes.mesh is not None:
        mesh = None if str(changes.mesh).strip().lower() == "auto" else changes.mesh
        if mesh is not None and request.constraints.pp == 1:  # a what-if can't add stages
            return replace(request, mesh=parse_mesh(mesh, cluster.devices))
        return with_mesh(replace(request, mesh=None), mesh, cluster, stages_given=True)
    if request.mesh and cluster.devices != old.devices:
        raise ShardplanError(
            f"the plan was given mesh {request.mesh}, which is not for {cluster.devices} devices;"
            " give another mesh, or mesh='auto' to search it"
        )
    return request


def _joined(pins: WrittenPins, changes: Mapping[Any, Sequence[Any] | None]) -> WrittenPins:
    if not isinstance(changes, Mapping):
        return written_pins(changes)  # which says what a pin is
    for name in (name_of(name) for name, pin in changes.items() if pin is None):
        if name not in pins:
            raise unknown("pin", name, pins)
    added = written_pins({name: pin for name, pin in changes.items() if pin is not None})

    def is_replaced(name: str, pin: list[Any]) -> bool:
        globs = (glob for glob, own in added.items() if _ranks(own) == _ranks(pin))
        return name in map(name_of, changes) or any(fnmatchcase(name, glob) for glob in globs)

    return {name: pin for name, pin in pins.items() if not is_replaced(name, pin)} | added


def _ranks(pin: list[Any]) -> list[int | None]:
    return [len(each) if isinstance(each, list) else None for each in pin]


def changed_tables(
    plan: PlanRecord, earlier: WarmStart | None, changes: Changes, request: Request
) -> tuple[Tables, WarmStart | None]:
    """With the plan's warm start, if that is for the same graph on the same cluster."""
    cluster = changes.cluster or plan._context.cluster
    known = earlier.tables if earlier else None
    graph = (known.step.graph._source or known.step.graph) if known else graph_of(plan)
    if changes.batch is not None:
        batch = checked_count("batch", changes.batch, "or leave it out")
        if batch != batch_of(graph):
            graph, earlier = with_batch(graph, batch), None
    earlier = earlier if cluster == plan._context.cluster else None
    if earlier and known and without_limits(request) == without_limits(earlier.request):
        return known.under(request), earlier
    tables = tables_for(graph, cluster, request)
    if known:
        tables.borrow_paths(known)
    return tables, earlier


def graph_of(plan: PlanRecord) -> Graph:
    """As it was given."""
    graph = from_document(plan._context.source or plan._context.graph)
    graph._config = plan._context.config
    return graph
