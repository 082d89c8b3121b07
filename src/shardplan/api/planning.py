"""`shardplan.plan` and `shardplan.estimate`: check the options, and solve the request."""

import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Unpack, get_type_hints

from shardplan.api.plan import Plan
from shardplan.engines.registry import find_engine
from shardplan.errors import NoPlanFitsError, ShardplanError, suggest
from shardplan.graph.chain import Model, as_graph
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster, check_cluster
from shardplan.planner.estimate import estimated
from shardplan.planner.preparation import tables_for
from shardplan.planner.solving import solved
from shardplan.planner.variants import with_offloading_advice
from shardplan.request.checking import estimate_request, plan_request
from shardplan.request.engine import Engine
from shardplan.request.options import EstimateOptions, PlanOptions, StepOptions
from shardplan.request.request import checked_progress
from shardplan.result.record import PlanRecord
from shardplan.search.progress import Progress


def plan(
    graph: Model,
    cluster: Cluster,
    *,
    progress: Callable[[int, int], None] | None = None,
    best_so_far: Callable[[float, float], None] | None = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """The quickest layout of a graph that fits in each device's memory, with a bound on the best.

    In place of a graph it takes an `OperatorInfo`, or a list or dict of them, which form a chain.
    The other arguments are those of `shardplan plan`. A pin may be a `Strategy`, and `pins` may be
    the path of MindSpore's operator strategy file. `progress` is called with the number of
    candidates done and their total, and `best_so_far` with the best step time and a bound on it,
    in seconds. Once there is a plan, Ctrl-C or `time_limit` returns that one.
    """
    started = time.monotonic()
    _check_keywords("plan", options, PlanOptions)
    if not (best_so_far is None or callable(best_so_far)):
        raise ShardplanError(f"best_so_far is {best_so_far!r}; give a function of (seconds, bound)")
    report, graph = Progress(checked_progress(progress), best_so_far), as_graph(graph)
    request = plan_request(graph, cluster, _target(options), options)
    tables = tables_for(graph, cluster, request)
    try:
        return Plan._of(*solved(tables, started, report))
    except NoPlanFitsError as error:
        raise with_offloading_advice(error, tables) from None


def estimate(graph: Model, cluster: Cluster, **options: Unpack[EstimateOptions]) -> Plan:
    """The step time and memory of one recipe, as a plan. It is priced even if it doesn't fit.

    The arguments are those of `shardplan estimate`. `dp` takes the devices that are left.
    `micro_batch` is by default a replica's whole share of the batch, or 1 in a pipeline.
    A decoding pipeline has one micro-batch for each stage. `settings` are the files of accelerate,
    DeepSpeed or axolotl, which the other arguments override, and so do the graph's sizes.
    """
    _check_keywords("estimate", options, EstimateOptions)
    graph = as_graph(graph)
    if (paths := options.pop("settings", None)) is None:
        return Plan._of(_estimated(graph, cluster, options))
    from shardplan.engines.transformers.settings.estimating import with_settings
    from shardplan.engines.transformers.settings.reading import read_settings

    check_cluster(cluster)
    priced = partial(_estimated, graph, cluster)
    return Plan._of(with_settings(read_settings(paths), options, graph, cluster, priced))


def _estimated(graph: Graph, cluster: Cluster, options: EstimateOptions) -> PlanRecord:
    request = estimate_request(graph, cluster, _target(options), options)
    sequence_parallel = options.get("sequence_parallel") in (None, True)
    return estimated(tables_for(graph, cluster, request), sequence_parallel)


def _target(options: StepOptions) -> Engine | None:
    return None if (name := options.get("target")) is None else find_engine(name)


def _check_keywords(function: str, options: Mapping[str, object], record: type) -> None:
    """Python itself doesn't check the keywords that `**options` takes."""
    for keyword in options:
        if keyword not in (known := record.__annotations__):
            raise TypeError(
                f"{function}() got an unexpected keyword argument {keyword!r};"
                f" {suggest(keyword, known)}"
            )


def _list_keywords(function: Any, record: type) -> None:
    """Put each option in a function's signature, where `help` and a notebook look for it."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name, hint in get_type_hints(record).items():
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        named.append(keyword.replace(annotation=hint))
    function.__signature__ = signature.replace(parameters=named)


_list_keywords(plan, PlanOptions)
_list_keywords(estimate, EstimateOptions)
