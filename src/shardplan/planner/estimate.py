"""`shardplan.estimate`: price one recipe through the tables that the search reads."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.planner.fallbacks import describe_fallbacks
from shardplan.planner.knobs import Count, Knobs, checked_knobs, spelled
from shardplan.planner.outcome import make_estimate
from shardplan.planner.plan import Plan
from shardplan.planner.precision import DEFAULT_OPTIMIZER, Precision
from shardplan.planner.preparation import plain_request, tables_for, with_framework
from shardplan.planner.request import checked_zero
from shardplan.planner.targets.find import find_target
from shardplan.planner.tuning import Baseline, Tuner

# What a recipe leaves open, such as how to split a long sequence's attention, is solved this well.
_GAP = 1e-3


def estimate(
    graph: Graph,
    cluster: Cluster,
    *,
    dp: int | None = None,
    tp: int = 1,
    cp: int = 1,
    ep: int = 1,
    pp: int = 1,
    virtual_stages: int = 1,
    micro_batch: int | None = None,
    zero: int = 0,
    recompute: str = "none",
    sequence_parallel: bool = True,
    memory: str | float | None = None,
    inference: bool = False,
    optimizer: str | Mapping[str, str] = DEFAULT_OPTIMIZER,
    precision: str | None = None,
    weights: str | None = None,
    compute: str | None = None,
    gradients: str | None = None,
    optimizer_state: str | None = None,
    freeze: str | Tensor | Sequence[str | Tensor] = (),
    target: str | None = None,
    framework: str | None = None,
    allow_uneven: bool = False,
) -> Plan:
    """The step time and memory of one recipe, as a plan. It is priced even if it doesn't fit.

    The arguments are those of `shardplan estimate`. `dp` takes the devices that are left.
    `micro_batch` is by default a replica's whole share of the batch, or 1 in a pipeline.
    """
    types = Precision(weights, compute, gradients, optimizer_state)
    request = plain_request(
        graph, cluster, memory, inference, optimizer, precision, types, freeze, allow_uneven, target
    )
    request = with_framework(request, framework)
    counts: dict[str, Count] = {"dp": dp, "tp": tp, "cp": cp, "ep": ep, "pp": pp}
    counts |= {"virtual_stages": virtual_stages, "micro_batch": micro_batch}
    for flag, value in (*counts.items(), ("recompute", recompute)):
        if str(value).strip().lower() == "auto":
            raise ShardplanError(f"{spelled(flag)} is auto, but only plan searches; give a value")
    counts |= {f: 1 for f, n in counts.items() if n is None and f not in ("dp", "micro_batch")}
    engine = find_target(request.target)
    knobs = checked_knobs(graph, engine, not inference, recompute or "none", **counts)
    request = replace(request, gap=_GAP, zero=checked_zero(zero) or 0, knobs=_completed(knobs))
    tables = tables_for(graph, cluster, request)
    tables.space.checked_recipes(request.knobs)
    search = Tuner(tables).tuned(Baseline(request.zero, None, bool(sequence_parallel)))
    found = make_estimate(search, tables)
    if found.fallbacks:
        warnings.warn(describe_fallbacks(found), stacklevel=2)
    return found


def _completed(knobs: Knobs) -> Knobs:
    if knobs.micro_batch != "auto":
        return knobs
    return replace(knobs, micro_batch=None if knobs.pp == 1 else 1)
