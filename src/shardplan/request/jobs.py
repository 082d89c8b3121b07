"""The arguments that make a request one of fine-tuning or of serving, checked."""

from dataclasses import replace
from typing import Any, cast, get_args

from shardplan.errors import ShardplanError, unknown, warn
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.hardware.dtypes import canonical_dtype, is_float
from shardplan.request.backend import checked_backend
from shardplan.request.constraints import checked_count
from shardplan.request.offload import Offload, checked_offload
from shardplan.request.options import StepOptions
from shardplan.request.profiles import Profile
from shardplan.request.quantization import Quantization, quantized_name
from shardplan.request.recipe import spelled
from shardplan.request.request import Objective, Request, Serving, parse_memory

MAX_TOKENS = 2**27
_DECODING = ("context", "kv_cache", "prompt_tokens", "output_tokens")


def with_job(request: Request, graph: Graph, options: StepOptions) -> Request:
    """With the adapters, or the cache and the lengths of decoding, that the options ask for."""
    if (lora := options.get("lora")) is not None:
        if request.optimizer is None:
            flag = "--decode" if options.get("decode") else "--inference"
            raise ShardplanError(f"--lora trains adapters, and {flag} trains nothing; drop one")
        request = replace(request, adapters=Adapters.parse(lora))
    request = _with_backend(_with_offload(_with_objective(request, options), options), options)
    if options.get("decode"):
        request = replace(request, serving=_serving(graph, request, options))
    elif stray := [keyword for keyword in _DECODING if options.get(keyword) is not None]:
        raise ShardplanError(f"{spelled(stray[0])} describes decoding; add --decode, or drop it")
    elif (ids := graph.tensors.get("input_ids")) and ids.shape:
        _warn_if_too_long(graph, "sequence", ids.shape[-1])
    return _for_its_engine(request)


def _with_objective(request: Request, options: StepOptions) -> Request:
    name = str(options.get("objective") or "sft").strip().lower()
    if name not in get_args(Objective):
        raise unknown("objective", options["objective"], get_args(Objective))
    if name != "sft" and not request.optimizer:
        raise ShardplanError(f"--objective {name} is for training; leave it out for inference")
    return replace(request, objective=cast(Objective, name))


def _with_offload(request: Request, options: StepOptions) -> Request:
    """`auto` leaves a step that trains nothing, or an engine that can't offload, as it is."""
    offload, limit = checked_offload(options.get("offload")), options.get("host_memory")
    if offload and not request.optimizer:
        raise ShardplanError("--offload is for training; leave it out for inference")
    mode = str(options.get("recompute") or "auto").strip().lower()
    if offload and offload.activations and mode in ("none", "selective"):
        raise ShardplanError(
            "--offload activations moves the inputs of layers that are recomputed in full; give"
            f" --recompute full, not {mode}"
        )
    return replace(
        request,
        offload=offload or Offload(),
        searches_offload=offload is None and bool(request.optimizer) and request.engine.offloads,
        host_limit_bytes=None if limit is None else parse_memory(limit, "host memory"),
    )


def _with_backend(request: Request, options: StepOptions) -> Request:
    backend, fused_loss = checked_backend(options.get("backend")), bool(options.get("fused_loss"))
    if (backend or fused_loss) and not request.engine.has_backends:
        flag = "--backend" if backend else "--fused-loss"
        raise ShardplanError(f"{flag} is for --target transformers; add that, or leave it out")
    return replace(request, backend=backend, fused_loss=fused_loss)


def language_config(graph: Graph) -> dict[str, Any]:
    """The part of its config that describes the language model; empty if it came from none."""
    config = graph._config or {}
    if not (text := config.get("text_config")):
        return config
    return {"model_type": f"{config.get('model_type')}_text", **text}


def _serving(graph: Graph, request: Request, options: StepOptions) -> Serving:
    if (cache := options.get("kv_cache")) is None and request.quantization:
        cache = _usual_cache(request.quantization, request.profile)
    context, prompt, output = (
        None if (value := options.get(flag)) is None else _tokens(spelled(flag), value)
        for flag in ("context", "prompt_tokens", "output_tokens")
    )
    if output and not prompt:
        raise ShardplanError("--output-tokens needs --prompt-tokens; give both")
    if not (context := context or (prompt and prompt + (output or 0) // 2)):
        raise ShardplanError(
            "--decode needs the tokens in each sequence's cache; give --context, like 8192, or"
            " --prompt-tokens and --output-tokens"
        )
    if prompt and context < prompt:
        raise ShardplanError(
            f"--context {context:,} can't hold a prompt of {prompt:,} tokens; raise it, or leave"
            " it out"
        )
    longest = max(context, (prompt or 0) + (output or 0))
    _warn_if_too_long(graph, "context", longest)
    return Serving(context, _cache_dtype(cache), prompt, output)


def _warn_if_too_long(graph: Graph, what: str, tokens: int) -> None:
    positions = language_config(graph).get("max_position_embeddings")
    if isinstance(positions, int) and 0 < positions < tokens:
        warn(f"a {what} of {tokens:,} tokens is longer than {graph.name}'s own {positions:,}")


def _usual_cache(quantization: Quantization, profile: Profile) -> str | None:
    """The type that the checkpoint states, or that the engine gives to such weights."""
    if quantization.other_cache:
        raise ShardplanError(
            f"the checkpoint's KV cache is {quantization.other_cache}, which can't be priced; give"
            " --kv-cache fp8 or --kv-cache bfloat16"
        )
    is_floating = "fp" in quantization.dtype
    return "fp8" if quantization.fp8_cache or (profile.quantizes_cache and is_floating) else None


def _tokens(flag: str, value: object) -> int:
    if (count := checked_count(flag, value, "or leave it out")) > MAX_TOKENS:
        raise ShardplanError(f"{flag} {count:,} is past the limit of {MAX_TOKENS:,}; give fewer")
    return count


def _cache_dtype(asked: str | None) -> str | None:
    if asked is None or quantized_name(asked) == "fp8":
        return asked and "fp8"
    try:
        if is_float(dtype := canonical_dtype(asked)):
            return dtype
    except ShardplanError:
        pass
    raise ShardplanError(f"the KV cache can't be {asked}; use fp8, bfloat16, float16 or float32")


def _for_its_engine(request: Request) -> Request:
    """Refuse a flag for what the engine lacks. A config's own quantisation is only left out."""
    engine, quantized = request.engine, request.quantization
    lacked = ["--decode"] if request.serving and not engine.decodes else []
    if request.fp8_matmuls and not engine.quantizes:
        narrow = request.matmul_format
        lacked.append(f"--precision {narrow}" if narrow else "--compute fp8")
    if quantized and quantized.method is None and not engine.quantizes:
        lacked.append(f"--weights {quantized.dtype}")
    if request.offload and not engine.offloads:
        lacked.append("--offload")
    if request.objective == "dpo" and not engine.has_reference_model:
        lacked.append("--objective dpo")
    if lacked:
        raise ShardplanError(
            f"a plan for {engine.title} can't have {lacked[0]}; drop that, or --target"
        )
    if engine.quantizes:
        return request
    if quantized and (request.optimizer is None or request.adapters or request.freeze):
        warn(f"a plan for {engine.title} ignores the config's quantisation")
    return replace(request, quantization=None)
