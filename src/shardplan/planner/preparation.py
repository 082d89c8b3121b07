"""From a graph and a request, to the tables that `plan` and `estimate` both read."""

from shardplan.errors import ShardplanError, either
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.adapters import with_adapters
from shardplan.graph.rewrites.decoding import decoding
from shardplan.graph.rewrites.images import image_tokens
from shardplan.graph.rewrites.inference import without_training_loss
from shardplan.graph.rewrites.mixed_precision import in_compute_type
from shardplan.graph.rewrites.regrouping import with_heads_together
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.device import Device
from shardplan.planner.rebatching import in_pairs
from shardplan.render.text import listed
from shardplan.request.parameters import with_sparse_tables
from shardplan.request.recipe import spelled
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.request.request import SWITCHES, Request, Serving, pins_of
from shardplan.search.tables import Tables
from shardplan.step.step import Step


def tables_for(graph: Graph, cluster: Cluster, request: Request) -> Tables:
    """The last of the checks, then the step."""
    if isinstance(request.target, RecipeEngine) and not (
        request.backend and request.backend.stage is not None
    ):
        request = request.target.variants(request)[0]
    _check_switches(request)
    _check_matmul_format(request, cluster.device)
    given = graph._source or graph
    graph = with_sparse_tables(_as_run(given, request), request)
    source = given if request.adapters or request.objective == "dpo" else None
    if asked := request.serving:
        _check_room_for_images(graph, asked)
        graph._config = given._config
        source, graph = graph, decoding(graph, asked.context, asked.cache)
    elif isinstance(request.target, RecipeEngine):
        regrouped = with_heads_together(graph)
        source, graph = source if regrouped is graph else given, regrouped
    graph._config, graph._source = given._config, source
    devices = request.mesh.devices if request.mesh else cluster.devices
    pins = pins_of(request, graph, devices)
    request.engine.check(graph, cluster.devices)
    request.engine.check_model(graph._config or {}, trains=bool(request.optimizer))
    return Tables(Step.of(graph, request, pins), cluster)


def _check_room_for_images(graph: Graph, asked: Serving) -> None:
    flag, room = "--context", asked.context
    if asked.prompt_tokens:
        flag, room = "--prompt-tokens", asked.prompt_tokens
    if (tokens := image_tokens(graph)) > room:
        raise ShardplanError(
            f"{flag} {room:,} includes any images, and they have {tokens:,} tokens; raise it, or"
            " lower --image-tokens"
        )


def _check_switches(request: Request) -> None:
    """An engine that has no setting for a switch takes it only as it already is."""
    engine = request.engine
    offered = SWITCHES if not (request.target or request.serving) else engine.switches
    if lacking := request.switches_lacking(offered, engine.compiles):
        whose = engine.title if request.target else "a plan that decodes"
        others = f", only {listed(list(map(spelled, offered)))}" if offered else ""
        raise ShardplanError(f"{whose} takes no {lacking[0]}{others}; plan without it")


def _check_matmul_format(request: Request, device: Device) -> None:
    offered = ["bf16-mixed"]
    if device.fp8_gain > 1:
        offered.append("fp8")
    if device.fp4_gain:
        offered += ["mxfp8", "nvfp4"]
    if request.matmul_format not in (None, *offered):
        raise ShardplanError(
            f"{device.name} has no {request.matmul_format} matmuls; use --precision"
            f" {either(offered)}"
        )


def _as_run(graph: Graph, request: Request) -> Graph:
    """Before any caches: with its adapters, in the compute type, and in inference with no loss."""
    if request.optimizer is None:
        graph = without_training_loss(graph)
    if request.objective == "dpo":
        graph = in_pairs(graph)
    if request.adapters:
        graph = with_adapters(graph, request.adapters)
    if (dtype := request.precision.compute) is None:
        return graph
    return in_compute_type(graph, dtype)
