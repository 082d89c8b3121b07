"""`shardplan.plan`: search for a request, and hand back the plan."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import MeshLike
from shardplan.hardware.units import TICKS_PER_SECOND
from shardplan.planner.fallbacks import describe_fallbacks
from shardplan.planner.knobs import Count, checked_knobs
from shardplan.planner.masks import Mask
from shardplan.planner.outcome import make_plan
from shardplan.planner.pipeline import Effort
from shardplan.planner.plan import Plan
from shardplan.planner.precision import DEFAULT_OPTIMIZER, Precision
from shardplan.planner.preparation import (
    plain_request,
    tables_for,
    with_framework,
    with_mesh,
    written,
)
from shardplan.planner.request import checked_time_limit, checked_zero, parse_gap
from shardplan.planner.search import CandidateSearch
from shardplan.planner.tables import Tables
from shardplan.planner.targets.find import find_target
from shardplan.planner.tuning import Tuner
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
    dp: Count = None,
    tp: Count = None,
    cp: Count = None,
    ep: Count = None,
    pp: Count = None,
    virtual_stages: Count = None,
    micro_batch: Count = None,
    zero: int | None = None,
    recompute: str | None = None,
    target: str | None = None,
    framework: str | None = None,
    allow_uneven: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Plan:
    """The quickest layout of a graph that fits in each device's memory, with a bound on the best.

    The arguments are those of `shardplan plan`. `pins` may be the path of MindSpore's operator
    strategy file. `progress` is called with the number of candidates done and their total. Once
    there is a plan, Ctrl-C or `time_limit` returns the best so far.
    """
    started = time.monotonic()
    if not (progress is None or callable(progress)):
        raise ShardplanError(f"progress is {progress!r}; give a function of (done, total), or None")
    types = Precision(weights, compute, gradients, optimizer_state)
    request = plain_request(
        graph, cluster, memory, inference, optimizer, precision, types, freeze, allow_uneven, target
    )
    request = with_framework(request, framework)
    counts = {"dp": dp, "tp": tp, "cp": cp, "ep": ep, "pp": pp}
    counts |= {"virtual_stages": virtual_stages, "micro_batch": micro_batch}
    knobs, free_knobs = (
        checked_knobs(graph, find_target(engine), not inference, recompute, **counts)
        for engine in (request.target, None)
    )
    request = replace(
        request,
        pins=written(pins, graph),
        gap=parse_gap(gap),
        time_limit_seconds=checked_time_limit(time_limit),
        zero=checked_zero(zero),
        knobs=knobs,
    )
    request = with_mesh(request, mesh, cluster, stages_given=pp is not None)
    seconds = request.time_limit_seconds
    deadline = math.inf if seconds is None else started + seconds
    tables = tables_for(graph, cluster, request)
    search, tuner = free_search(tables, deadline), Tuner(tables, deadline)
    try:
        tuner.tune_baselines(search.offer)
        search.run(progress or (lambda done, total: None))
    except KeyboardInterrupt:
        if search.best is None:
            raise
    _warn_of_an_unsplit_batch(tables)
    found = make_plan(search, tables, tuner.found)
    if found.fallbacks:
        warnings.warn(describe_fallbacks(found), stacklevel=2)
    if request.target and search.finished:
        free = tables_for(graph, cluster, replace(request, target=None, knobs=free_knobs))
        return structs.replace(found, unrestricted_step_seconds=_quickest(free, deadline))
    return found


def free_search(tables: Tables, deadline: float = math.inf) -> CandidateSearch:
    """Over all that a request leaves open."""
    request = tables.step.request
    mode = request.knobs.recompute
    mask = Mask(zero=request.zero, recompute=None if mode == "auto" else mode)
    effort = Effort(request.memory_limit_bytes, request.gap, deadline)
    return CandidateSearch(tables, tables.space.free(), request.knobs, mask, effort)


def _quickest(tables: Tables, deadline: float) -> float | None:
    """The step time of another request's plan; None if the search for it was cut short."""
    search = free_search(tables, deadline)
    with suppress(KeyboardInterrupt):
        search.run()
    return search.ticks / TICKS_PER_SECOND if search.finished and search.best else None


def _warn_of_an_unsplit_batch(tables: Tables) -> None:
    graph, devices = tables.step.graph, tables.cluster.devices
    first = next((t for t in graph.tensors.values() if t.shape and not t.parameter), None)
    batch = first.shape[0] if first and devices > 1 else 1
    if isinstance(batch, Dynamic) and multiple(batch) == 1 and not tables.step.request.allow_uneven:
        warnings.warn(
            f"dimension {batch} may be any number, so it is never split; declare what it is a"
            f" multiple of, such as {devices}, or allow uneven splits",
            stacklevel=3,
        )
