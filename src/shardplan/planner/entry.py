"""`shardplan.plan`: check a request, search, and hand back the plan."""

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.graph.document import from_document, to_document
from shardplan.graph.graph import Graph, Tensor, check_tokens
from shardplan.graph.inference import without_training_loss
from shardplan.hardware.cluster import Cluster, check_cluster
from shardplan.hardware.dtypes import is_float
from shardplan.hardware.mesh import MeshLike, parse_mesh
from shardplan.hardware.units import TICKS_PER_SECOND
from shardplan.planner.fallbacks import describe_fallbacks
from shardplan.planner.outcome import make_plan
from shardplan.planner.parameters import with_sparse_tables
from shardplan.planner.pins import Pins, WrittenPins, strategies_in, written_pins
from shardplan.planner.plan import Plan
from shardplan.planner.precision import (
    DEFAULT_OPTIMIZER,
    Precision,
    find_optimizers,
    find_precision,
)
from shardplan.planner.request import (
    Request,
    checked_globs,
    checked_time_limit,
    checked_zero,
    memory_limit,
    parse_gap,
)
from shardplan.planner.search import MeshSearch
from shardplan.planner.step import Step
from shardplan.planner.targets.find import checked_target, find_target
from shardplan.planner.targets.mindspore import strategy_pins
from shardplan.sizes import Dynamic, multiple


def plan(
    graph: Graph,
    cluster: Cluster,
    *,
    mesh: MeshLike | None = None,
    memory: str | float | None = None,
    pins: Mapping[Any, Sequence[Any]] | files.PathLike | None = None,
    gap: str | float = "1%",
    time_limit: float | None = None,
    inference: bool = False,
    optimizer: str | Mapping[str, str] = DEFAULT_OPTIMIZER,
    precision: str | None = None,
    weights: str | None = None,
    compute: str | None = None,
    gradients: str | None = None,
    optimizer_state: str | None = None,
    freeze: str | Tensor | Sequence[str | Tensor] = (),
    zero: int | None = None,
    target: str | None = None,
    allow_uneven: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Plan:
    """The quickest layout of a graph that fits in each device's memory, with a bound on the best.

    The arguments are those of `shardplan plan`. `pins` may be the path of MindSpore's operator
    strategy file. `progress` is called with the number of meshes done and their total. Once there
    is a plan, Ctrl-C or `time_limit` returns the best so far.
    """
    started = time.monotonic()
    if not isinstance(graph, Graph):
        raise ShardplanError(f"{graph!r} is not a Graph; make one with shardplan.load or Graph()")
    check_cluster(cluster)
    if not (progress is None or callable(progress)):
        raise ShardplanError(f"progress is {progress!r}; give a function of (done, total), or None")
    check_tokens(graph.tokens)
    if not graph.nodes:
        raise ShardplanError(f"{graph.name} has no operators; add at least one")
    optimizer, optimizer_for = find_optimizers(optimizer)
    request = Request(
        mesh=None if mesh is None else parse_mesh(mesh, cluster.devices),
        memory_limit_bytes=memory_limit(memory, cluster),
        pins=_written(pins, graph),
        gap=parse_gap(gap),
        time_limit_seconds=checked_time_limit(time_limit),
        optimizer=None if inference else optimizer,
        optimizer_for=optimizer_for,
        precision=find_precision(
            precision,
            Precision(weights, compute, gradients, optimizer_state),
            {tensor.dtype for tensor in graph.tensors.values() if tensor.parameter},
        ),
        freeze=checked_globs(freeze),
        zero=checked_zero(zero),
        allow_uneven=bool(allow_uneven),
        target=checked_target(target),
    )
    graph = with_sparse_tables(_as_run(graph, request), request)
    pinned = Pins.on(graph, request.pins, cluster.devices, request.mesh, request.allow_uneven)
    find_target(request.target).check(graph, cluster.devices)
    step = Step(graph, request, pinned)
    seconds = request.time_limit_seconds
    deadline = math.inf if seconds is None else started + seconds
    search = MeshSearch(step, cluster, deadline)
    try:
        search.run(progress or (lambda done, total: None))
    except KeyboardInterrupt:
        if search.best is None:
            raise
    _warn_of_an_unsplit_batch(graph, cluster, request)
    found = make_plan(search, step, cluster)
    if found.fallbacks:
        warnings.warn(describe_fallbacks(found), stacklevel=2)
    if request.target and search.finished:
        free = Step(graph, replace(request, target=None), pinned)
        return structs.replace(found, unrestricted_step_seconds=_quickest(free, cluster, deadline))
    return found


def _written(pins: Mapping[Any, Any] | files.PathLike | None, graph: Graph) -> WrittenPins:
    if not isinstance(pins, str | os.PathLike):
        return written_pins(pins or {})
    strategies = strategies_in(pins)
    with files.naming(pins):
        return strategy_pins(graph, strategies)


def _quickest(step: Step, cluster: Cluster, deadline: float) -> float | None:
    """The step time of another request's plan; None if the search for it was cut short."""
    search = MeshSearch(step, cluster, deadline, baselines=False)
    with suppress(KeyboardInterrupt):
        search.run(lambda done, total: None)
    return search.ticks / TICKS_PER_SECOND if search.finished and search.best else None


def _warn_of_an_unsplit_batch(graph: Graph, cluster: Cluster, request: Request) -> None:
    first = next((t for t in graph.tensors.values() if t.shape and not t.parameter), None)
    batch = first.shape[0] if first and cluster.devices > 1 else 1
    if isinstance(batch, Dynamic) and multiple(batch) == 1 and not request.allow_uneven:
        warnings.warn(
            f"dimension {batch} may be any number, so it is never split; declare what it is a"
            f" multiple of, such as {cluster.devices}, or allow uneven splits",
            stacklevel=3,
        )


def _as_run(graph: Graph, request: Request) -> Graph:
    """In the requested compute type, and without its loss under inference."""
    if request.optimizer is None:
        graph = without_training_loss(graph)
    if (dtype := request.precision.compute) is None:
        return graph
    return from_document(to_document(graph, lambda own: dtype if is_float(own) else own))
