"""What a plan was asked for, in sentences: the model, its precision, and what was searched."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardplan.errors import either
from shardplan.graph.dimensions import show_range
from shardplan.graph.rewrites.images import image_tokens
from shardplan.hardware.dtypes import is_float
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.planner.replan import graph_of
from shardplan.render.tables import Page
from shardplan.render.text import counted, listed
from shardplan.report.advice import what_was_read
from shardplan.report.plan_tables import is_matmul
from shardplan.request.pins import show_pins
from shardplan.request.precision import Storage
from shardplan.request.recipe import Recipe
from shardplan.result.record import OPTIMAL_GAP, PlanRecord
from shardplan.sizes import Range


def asked(plan: PlanRecord) -> Page:
    """The part of a summary that restates the request."""
    request, model = plan._context.request, [*_model(plan), *_images(plan)]
    facts = [
        ("Model", model),
        ("Cluster", [repr(plan._context.cluster)]),
        ("Precision", [_precision(plan), *_float32_matmuls(plan), *_quantization(plan)]),
    ]
    if request.framework:
        facts.append(("Framework", [f"priced as {request.profile.title} runs it"]))
    if plan.recipe:
        facts.append(("Recipe", [request.flags_of(Recipe(**plan.recipe))]))
    if plan.settings:
        facts.append(("Settings", [*what_was_read(plan.settings)]))
    if not plan._is_estimate:
        facts.append(("Searched", [_searched(plan)]))
    return Page(facts, {})


def is_chosen_with_prompts(plan: PlanRecord) -> bool:
    """Whether a server's recipe was chosen by its time per token with prompts, not its step."""
    return bool(plan.recipe and plan.serving and plan.serving["shared_token_seconds"])


def _images(plan: PlanRecord) -> Iterator[str]:
    context = plan._context
    if "image_places" in (context.source or context.graph)["tensors"]:
        tokens = image_tokens(graph_of(plan))
        how = "The tower's activations aren't counted." if plan.serving else "The tower runs on it."
        yield f"Each sequence has one image, of {counted(tokens, 'token')}. {how}"
    elif (context.config or {}).get("vision_config"):
        yield "It is planned on text alone: the vision tower takes memory, but never runs."


def _model(plan: PlanRecord) -> Iterator[str]:
    graph, optimizer = plan._context.graph, plan._context.request.optimizer
    text = f"{graph['name']}, {counted(plan.parameter_count, 'parameter')}"
    if optimizer and plan.trained_parameter_count < plan.parameter_count:
        text += f" ({plan.trained_parameter_count:,} trained)"
    if adapters := plan._context.request.adapters:
        text += f", with adapters of rank {adapters.rank}"
    if plan.serving:
        yield text
        sequences, context = counted(graph["tokens"], "sequence"), plan.serving["context"]
        yield f"Decoding: one token for each of {sequences}, after {context:,} of context."
        return
    if ids := graph["tensors"].get("input_ids") if graph["tokens"] else None:
        sizes = (size if isinstance(size, str) else f"{size:,}" for size in ids["shape"])
        text += f", {' x '.join(sizes)} tokens"
    if optimizer is None:
        yield text
        yield "Inference: one forward pass, which counts no KV cache."
    elif plan.trained_parameter_count:
        others = [f"{n} for {glob}" for glob, n in plan._context.request.optimizer_for.items()]
        yield f"{text}, one {optimizer} step" + (f", with {listed(others)}" if others else "")
    else:
        yield f"{text}; no parameter is trained"
    if plan._context.request.objective == "dpo":
        is_shared = not any(own.reference_bytes for own in plan._context.storages)
        reference = "the same weights without adapters" if is_shared else "a frozen copy"
        yield f"DPO: each two sequences are a pair, and the reference model is {reference}."
    if declared := [Range(**each) for each in graph.get("dimensions", ())]:
        yield f"Sizes: {listed(f'{each.name} from {show_range(each)}' for each in declared)}."


def _precision(plan: PlanRecord) -> str:
    """Each element type, with what it is used for."""
    uses: dict[str, dict[str, None]] = defaultdict(dict)
    storages, request = plan._context.storages, plan._context.request
    frozen_types = {storage.weights for storage in storages if not storage.gradients}
    for storage in storages:
        if not storage.groups:
            is_adapters_type = request.adapters and storage.weights not in frozen_types
            uses[storage.weights]["adapters" if is_adapters_type else "weights"] = None
    for name in plan.operators:
        if plan.tensors[name]["shape"] and is_float(dtype := plan.tensors[name]["dtype"]):
            uses[dtype]["compute"] = None
    if plan.serving:
        for ending, use in {"_cache": "KV cache", ".recurrent_state": "recurrent state"}.items():
            for name in [name for name in plan.tensors if name.endswith(ending)][:1]:
                uses[plan.tensors[name]["dtype"]][use] = None
    for storage in storages:
        if storage.gradients and storage.optimizer_state:
            uses[storage.gradients]["gradients"] = None
            if storage.master:
                uses[storage.optimizer_state]["master weights"] = None
            if storage.compact_bytes:
                dtype, use = _compact_state(storage, storages)
                uses[dtype][use] = None
            elif storage.states > storage.master:
                uses[storage.optimizer_state]["optimiser state"] = None
    return "; ".join(f"{dtype} {listed(uses[dtype])}" for dtype in uses) or "the graph's own"


def _compact_state(storage: Storage, storages: Sequence[Storage]) -> tuple[str, str]:
    """Its type and its use. An 8-bit optimiser leaves embeddings and small tensors in float32."""

    def is_narrow(own: Storage) -> bool:
        return not own.is_factored and 0 < own.compact_bytes < 4

    if is_narrow(storage):
        return "8-bit", "optimiser state"
    if storage.is_factored or not any(map(is_narrow, storages)):
        return "float32", "optimiser state"
    return "float32", "moments of any embeddings or small tensors"


def _quantization(plan: PlanRecord) -> Iterator[str]:
    request, device = plan._context.request, plan._context.cluster.device
    stated, held = request.quantization, {s.weights for s in plan._context.storages if s.groups}
    trains_weights = plan.trained_parameter_count and not request.adapters
    if stated and stated.method is None:
        if held:
            yield f"Linear layers' weights are {stated.dtype}, with a scale for {stated.group}."
        if trains_weights and stated.dtype != "fp8":
            yield f"Weights that are trained are not {stated.dtype}."
    elif stated:
        source = f"config's {stated.method} quantisation"
        for dtype in sorted(held):
            groups = dict.fromkeys(each.group for each in stated.formats if each.dtype == dtype)
            count = sum(
                math.prod(tensor["shape"])
                for name, tensor in plan._context.graph["tensors"].items()
                if tensor.get("parameter") and plan.tensors[name]["dtype"] == dtype
            )
            share = f"{count / plan.parameter_count:.1%} of the parameters in {dtype}"
            yield f"The {source} has {share}, with a scale for {either(groups)}."
        if trains_weights:
            yield f"Weights that are trained ignore the {source}."
        elif not held:
            yield f"The {source} covers none of these weights."
    if request.fp8_matmuls or (stated and stated.fp8_matmuls and "fp8" in held):
        is_all = request.fp8_matmuls or (stated and stated.method is None)
        if device.fp8_gain > 1:
            layers = "Linear layers" if is_all else "Layers with fp8 weights"
            yield f"{layers} multiply in {(request.matmul_format or 'fp8').upper()}."
        else:
            yield f"{device.name} has no FP8 rate, so matmuls run at bfloat16's."


def _float32_matmuls(plan: PlanRecord) -> Iterator[str]:
    matmuls = (name for name, operator in plan.operators.items() if is_matmul(operator["type"]))
    dtypes = [plan.tensors[name]["dtype"] for name in matmuls]
    if plan._context.request.tf32:
        yield "float32 matmuls run as TF32, which your program must turn on."
    elif 2 * dtypes.count("float32") > len(dtypes):
        yield "float32 matmuls run without TF32; if your program uses it, add --compute tf32."


def _searched(plan: PlanRecord) -> str:
    request, searched = plan._context.request, plan._context.searched
    meshes = counted(searched.meshes, "mesh", "meshes")
    axes = f" of up to {MAX_SEARCHED_AXES} axes" if len(plan.mesh) <= MAX_SEARCHED_AXES else ""
    where = "the given mesh" if request.mesh else meshes + axes
    splits = "even splits, uneven ones" if request.allow_uneven else "even splits"
    text = f"{splits} and parameter sharding on {where}"
    if plan.recipe:
        text = f"the recipes that {request.engine.title} can express and hold"
    if request.searches_backend:
        text += " under any backend"
    if request.searches_offload:
        text += ", with any offloading"
    if searched.too_large:
        text += f", of which {searched.too_large} had too many layouts to try"
    if request.pins:
        text += f", under the pins {show_pins(request.pins)}"
    if request.zero is not None:
        text += f", at ZeRO stage {request.zero}"
    if request.constraints.flags:
        text += f", under {request.constraints.flags}"
    text += f"; {_features(plan)}"
    if searched.left_out and searched.bound_without_left_out_seconds is None:
        untried = counted(searched.left_out, "candidate")
        text += f". Its bound says nothing of the {untried} left untried"
    if plan.stopped_early:
        text += f". Stopped early, with {searched.solved} of {meshes} tried"
    elif is_chosen_with_prompts(plan):
        text += ". Its replicas give the least time per token with prompts, not the least step"
    elif plan._gap_without_left_out > request.gap + OPTIMAL_GAP:
        text += f". The solver's work ran out before a gap of {request.gap:.2%}"
        if request.time_limit_seconds is None:
            text += "; with a time limit it works for longer"
    return text


def _features(plan: PlanRecord) -> str:
    """Which of stages, micro-batches and recomputation the search could use, and which not."""
    searched, recompute = plan._context.searched, plan._context.request.constraints.recompute
    most = {"pipeline stages": searched.most_stages, "micro-batches": searched.most_micro_batches}
    used = [f"up to {count:,} {feature}" for feature, count in most.items() if count > 1]
    unused = [feature for feature, count in most.items() if count <= 1]
    if searched.most_stages > 1 and plan._context.request.constraints.schedule == "auto":
        used.insert(1, f"{len(plan._context.request.engine.schedule_names)} schedules")
    if recompute == "none":
        unused.append("recomputation")
    else:
        automatic = "all layers'" if plan.recipe else "per-layer"
        used.append(f"{automatic if recompute == 'auto' else recompute} recomputation")
    parts = [listed(used) if used else "", f"no {either(unused)}" if unused else ""]
    return "; ".join(filter(None, parts))
