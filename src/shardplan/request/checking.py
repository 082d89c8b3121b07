"""The options of `plan` and `estimate`, checked and made into a request."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.graph.batch import first_input
from shardplan.graph.graph import Graph, check_tokens
from shardplan.graph.layers import blocks
from shardplan.hardware.cluster import Cluster, check_cluster
from shardplan.hardware.mesh import MeshLike, parse_mesh, read_mesh
from shardplan.importers.mindir.strategy_file import strategies_in, strategy_pins
from shardplan.request.constraints import (
    COUNTS,
    Constraints,
    checked_constraints,
    checked_count,
    with_a_micro_batch,
    with_a_schedule,
)
from shardplan.request.engine import NO_ENGINE, Engine
from shardplan.request.jobs import with_job
from shardplan.request.options import DEFAULT_GAP, EstimateOptions, PlanOptions, StepOptions
from shardplan.request.pins import WrittenPins, device_orders, written_pins
from shardplan.request.precision import (
    Precision,
    find_optimizers,
    find_precision,
    is_tf32,
    matmul_format,
)
from shardplan.request.profiles import checked_framework
from shardplan.request.quantization import FORMATS, of_config, quantized_name
from shardplan.request.recipe import spelled
from shardplan.request.request import (
    Request,
    checked_globs,
    checked_time_limit,
    checked_zero,
    memory_limit,
    parse_gap,
)

# What a recipe leaves open, such as how to split a long sequence's attention, is solved this well.
_ESTIMATE_GAP = 1e-3


def plan_request(
    graph: Graph, cluster: Cluster, target: Engine | None, options: PlanOptions
) -> Request:
    """What `plan` is asked. `target` is the engine that the options name."""
    request = _step_request(graph, cluster, target, options)
    gap = options.get("gap")
    request = replace(
        request,
        constraints=checked_constraints(graph, request.engine, options),
        constraints_without_target=checked_constraints(graph, NO_ENGINE, options)
        if target
        else None,
        pins=_written_pins(graph, options),
        device_orders=device_orders(options.get("pins")),
        searches_backend=request.engine.has_backends and not request.backend,
        gap=parse_gap(DEFAULT_GAP if gap is None else gap),
        time_limit_seconds=checked_time_limit(options.get("time_limit")),
    )

    def most_stages() -> int:
        layers = sum(block.starts_a_stage for block in blocks(graph, set()))
        return layers if request.engine.schedules else 1

    stages_given = options.get("pp") is not None
    return with_mesh(request, options.get("mesh"), cluster, stages_given, most_stages)


def estimate_request(
    graph: Graph, cluster: Cluster, target: Engine | None, options: EstimateOptions
) -> Request:
    """What `estimate` is asked: a request whose recipe flags are all fixed, except maybe `dp`."""
    request = _step_request(graph, cluster, target, options)
    given = {key: value for key, value in options.items() if value is not None}
    for keyword in (*COUNTS, "recompute", "schedule", "offload"):
        if str(given.get(keyword)).strip().lower() == "auto":
            raise ShardplanError(
                f"{spelled(keyword)} is auto, but only plan searches; give a value"
            )
        if keyword in COUNTS and keyword in given:
            checked_count(spelled(keyword), given[keyword], "or leave it out")
    _checked_switch("sequence_parallel", options)
    recompute = "full" if request.offload.activations else "none"
    defaults = {"tp": 1, "cp": 1, "ep": 1, "pp": 1, "recompute": recompute}
    constraints = checked_constraints(graph, request.engine, defaults | given)
    constraints = with_a_schedule(constraints)
    if constraints.expert_tp == "auto":
        constraints = replace(constraints, expert_tp=None)
    if request.serving and constraints.micro_batch == "auto":
        micro_batch = _one_for_each_stage(graph, cluster, constraints)
        constraints = replace(constraints, micro_batch=micro_batch)
    constraints = with_a_micro_batch(constraints)
    zero = _usual_zero(request) if request.zero is None else request.zero
    return replace(request, gap=_ESTIMATE_GAP, zero=zero, constraints=constraints)


def _usual_zero(request: Request) -> int:
    """What is offloaded is also sharded, as everything is under FSDP2."""
    if request.offload.parameters or (request.backend and request.backend.name == "fsdp2"):
        return 3
    return 2 if request.offload.optimizer else 0


def _step_request(
    graph: Graph, cluster: Cluster, target: Engine | None, options: StepOptions
) -> Request:
    """What the step is, with nothing said yet of its mesh or of how hard to search."""
    check_cluster(cluster)
    check_tokens(graph.tokens)
    if not graph.nodes:
        raise ShardplanError(f"{graph.name} has no operators; add at least one")
    optimizer, optimizer_for = find_optimizers(options.get("optimizer") or {})
    is_inference = options.get("inference") or options.get("decode")
    request = Request(
        mesh=None,
        memory_limit_bytes=memory_limit(options.get("memory"), cluster),
        pins={},
        gap=0.0,
        time_limit_seconds=None,
        precision=Precision(),
        optimizer=None if is_inference else optimizer,
        optimizer_for=optimizer_for,
        freeze=checked_globs(options.get("freeze")),
        zero=checked_zero(options.get("zero")),
        allow_uneven=bool(options.get("allow_uneven")),
        target=target,
        tp_overlap=_checked_switch("tp_overlap", options),
        dp_overlap=_checked_switch("dp_overlap", options),
        compile=_checked_switch("compile", options),
        framework=checked_framework(options.get("framework")),
    )
    if isinstance(name := request.framework, str):
        if request.profile.step_tokens and not options.get("decode"):
            raise ShardplanError(f"framework {name} describes decoding; add --decode, or drop it")
        if is_inference and not request.profile.step_tokens:
            raise ShardplanError(f"framework {name} describes training; leave it out for inference")
    _checked_switch("fused_loss", options)
    return with_job(_with_types(request, graph, options), graph, options)


def _checked_switch(keyword: str, options: Mapping[str, object]) -> bool | None:
    if (switch := options.get(keyword)) not in (None, True, False):
        raise ShardplanError(f"{keyword} is {switch!r}; use True or False")
    return None if switch is None else bool(switch)


def _with_types(request: Request, graph: Graph, options: StepOptions) -> Request:
    """Quantised weights, FP8 and TF32 apply to matmuls alone, so they are kept apart from types."""
    precision, weights, compute = (
        options.get("precision"),
        options.get("weights"),
        options.get("compute"),
    )
    if narrow := matmul_format(precision):
        if compute or not request.optimizer:
            raise ShardplanError(
                f"--precision {narrow} is for training, and sets the matmuls' type; leave out"
                " --compute, or for inference and decoding give --weights in its place"
            )
        compute = "fp8"
    quantized, in_fp8 = quantized_name(weights), quantized_name(compute) == "fp8"
    quantization = FORMATS[quantized] if quantized else None
    if weights is None and precision is None:
        quantization = of_config(graph._config)
    if quantization and compute and not in_fp8:
        quantization = replace(quantization, fp8_matmuls=False)
    overrides = Precision(
        weights=None if quantized else weights,
        compute=None if in_fp8 else "float32" if is_tf32(compute) else compute,
        gradients=options.get("gradients"),
        optimizer_state=options.get("optimizer_state"),
    )
    stored = {tensor.dtype for tensor in graph.tensors.values() if tensor.parameter}
    return replace(
        request,
        precision=find_precision(precision, overrides, stored),
        quantization=quantization,
        fp8_matmuls=in_fp8,
        matmul_format=narrow,
        tf32=is_tf32(compute or precision),
    )


def with_mesh(
    request: Request,
    mesh: MeshLike | None,
    cluster: Cluster,
    stages_given: bool,
    most_stages: Callable[[], int] = lambda: 1,
) -> Request:
    """A mesh is one stage's devices. It may be less than the cluster only beside `--pp`.

    An error suggests that flag if the model can have as many stages as the mesh implies.
    """
    if mesh is None:
        return request
    given, stages, devices = read_mesh(mesh), request.constraints.pp, cluster.devices
    implied, rest = divmod(devices, given.devices)
    if not stages_given or rest:
        hint = ""
        if not rest and 1 < implied <= most_stages():
            hint = f", or add --pp {implied} to make it one stage of a pipeline"
        return replace(request, mesh=parse_mesh(mesh, devices, hint))
    if stages not in ("auto", implied):
        raise ShardplanError(
            f"{stages} stages of mesh {given} make {int(stages) * given.devices} devices, but the"
            f" cluster has {devices}; use --pp {implied}, or another mesh"
        )
    return replace(request, mesh=given)


def _written_pins(graph: Graph, options: PlanOptions) -> WrittenPins:
    """Pins are a mapping, or the path of a strategy file."""
    if not isinstance(pins := options.get("pins"), str | os.PathLike):
        return written_pins(pins or {})
    strategies = strategies_in(pins)
    with files.naming(pins):
        return strategy_pins(graph, strategies)


def _one_for_each_stage(graph: Graph, cluster: Cluster, constraints: Constraints) -> int | None:
    """The micro-batch of a serving engine's pipeline, or the nearest that divides the batch."""
    fixed, first = constraints.fixed, first_input(graph)
    dp = fixed.get("dp") or cluster.devices // math.prod(fixed[flag] for flag in ("tp", "cp", "pp"))
    share = max(1, (first.shape[0] if first else 1) // max(1, dp))
    return share // math.gcd(share, fixed["pp"]) if fixed["pp"] > 1 else None
