"""Configs with no built-in builder: transformers builds the model on the meta device."""

import re
import sys
from dataclasses import replace
from typing import Any

from shardplan.errors import ShardplanError, either, unknown
from shardplan.extras import require
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface.faithfulness import (
    check_experts_are_routed,
    warn_of_idle_modules,
)
from shardplan.importers.huggingface.types.keys import (
    DEFAULT_SEQUENCE,
    layer_numbers,
    with_positions,
)
from shardplan.importers.torch.exported import trace
from shardplan.importers.tracing.assembly import assemble
from shardplan.importers.tracing.building import transpose
from shardplan.importers.tracing.values import Spec, model_input, name_calls, op
from shardplan.operators.families.attention import Attention

# These can name code in a repository, or kernels to download. Quantisation is read elsewhere.
_IGNORED = ("auto_map", "custom_pipelines", "_implementation", "quantization_config")
_HEAD = re.compile(r"(For[A-Z]|LMHead)\w*")  # the end of an architecture's name
_LANGUAGE_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_OTHER_MEDIA = ("vision", "audio")  # how the keys of their towers' configs start
_DEPTHS = ("layers", "n_layer")
_BY_HAND = "use from_torch, with example inputs"
_AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz


def from_transformers(content: dict[str, Any], name: str, batch: int, seq: int | None) -> Graph:
    """The config's own architecture, in bfloat16. One with a head ends in a cross-entropy loss."""
    kind = f"{content['model_type']!r} as {content.get('architectures') or 'any architecture'}"
    purpose = f"model_type {kind} has no built-in builder, so it"
    module, torch = module_on_meta(content, purpose), require("torch", "transformers", purpose)
    with torch.device("meta"):
        inputs = {
            key: torch.zeros(shape, dtype=torch.long if key.endswith("ids") else torch.bfloat16)
            for key, shape in _input_shapes(module, batch, seq).items()
        }
    try:
        sources, outputs, *_ = trace(module, (), inputs, None, {})
    except ShardplanError as error:
        given = ", ".join(f"{key} of {tuple(each.shape)}" for key, each in inputs.items())
        limit = _positions(module.config)
        hint = f"it has {limit} positions, so shorten seq" if (seq or 0) > limit else _BY_HAND
        raise ShardplanError(f"{str(error).rpartition('; ')[0]}; it got {given}; {hint}") from error
    if _HEAD.search(type(module).__name__):
        logits = outputs[0] if outputs[0].rank < 4 else transpose(outputs[0], (0, 2, 3, 1))  # maps
        sources.append(model_input("labels", Spec(logits.shape[:-1], "int64")))
        outputs = [op("CrossEntropy", logits, sources[-1], training_only=True)]
        name_calls(outputs, "")
    graph = _with_windows(assemble(name, sources, outputs), module.config.get_text_config())
    check_experts_are_routed(graph)
    takes_more = any(key.startswith(_OTHER_MEDIA) for key in module.config.sub_configs)
    warn_of_idle_modules(graph, text_alone=takes_more and "input_ids" in inputs)
    graph.tokens = inputs["input_ids"].numel() if "input_ids" in inputs else None
    positions = getattr(module.config.get_text_config(), "max_position_embeddings", None) or 0
    graph._config = with_positions(content, positions) if positions > 0 else content
    return graph


def _with_windows(graph: Graph, config: Any) -> Graph:
    """A trace shows no window that is longer than its sequence, but a cache's size needs it.

    Attention in chunks keeps as many keys as a window of the chunk's size does.
    """
    places = [at for at, node in enumerate(graph.nodes) if isinstance(node.info, Attention)]
    windows = {
        "full_attention": None,
        "sliding_attention": getattr(config, "sliding_window", None),
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(places)
    kinds = [kind for kind in kinds if kind in windows]  # other layers have no attention
    if len(kinds) == len(places):
        for at, kind in zip(places, kinds, strict=True):
            info = graph.nodes[at].info
            if windows[kind] and isinstance(info, Attention) and info.causal:
                info = replace(info, window=info.window or windows[kind])
                graph.nodes[at] = replace(graph.nodes[at], info=info)
    return graph


def _cleaned(content: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for key, value in content.items():
        if key.endswith(_DEPTHS) and isinstance(value, int):
            layer_numbers(value)
        if not any(word in key for word in _IGNORED):
            cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


def module_on_meta(content: dict[str, Any], purpose: str) -> Any:
    """Build a config's model in bfloat16, with no weights. `purpose` says what needs torch."""
    transformers = require("transformers", "transformers", purpose)
    torch, content = require("torch", "transformers", purpose), _cleaned(content)
    model_type = content["model_type"] = str(content["model_type"]).lower()
    if model_type not in transformers.CONFIG_MAPPING:
        error = unknown("model_type", model_type, transformers.CONFIG_MAPPING.keys())
        raise ShardplanError(
            f"{error} A repository's own code is never run: build the model, and use from_torch"
        )
    try:
        config = transformers.AutoConfig.for_model(**content)
        if model_type == "mistral" and content.get("layer_types"):
            config = _as_ministral(transformers, config)
        config.use_cache = config.get_text_config().use_cache = False
        if getattr(config, "pad_token_id", 0) is None:  # a classifier needs one to find its token
            config.pad_token_id = 0
        with torch.device("meta"):
            module = _architecture(transformers, config)(config).to(torch.bfloat16).eval()
    except ShardplanError:
        raise
    except Exception as error:
        raise ShardplanError(f"transformers can't build it: {error!r}; check the config") from error
    # In training mode, models that drop layers at random have control flow that can't be traced.
    for part in module.modules():
        part.training = "BatchNorm" in type(part).__name__
    return module


def _as_ministral(transformers: Any, config: Any) -> Any:
    """transformers' Mistral ignores `layer_types`, so it loads such a file as a Ministral."""
    names = [name.replace("Mistral", "Ministral") for name in config.architectures or ()]
    changes = {"model_type": "ministral", "architectures": names}
    return transformers.AutoConfig.for_model(**config.to_dict() | changes)


def _architecture(transformers: Any, config: Any) -> Any:
    """The class that the config names or, if transformers lacks it, its own with the same head."""
    names = config.architectures or ()
    for name in names:
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    usual = _usual_architecture(transformers, config)
    if not (head := next(filter(None, map(_HEAD.search, names)), None)):
        return usual
    relatives = {
        name: model
        for name, model in vars(sys.modules[usual.__module__]).items()
        if getattr(model, "config_class", None) is type(config) and "PreTrained" not in name
    }
    for name, model in relatives.items():
        if name.endswith(head[0]):
            return model
    if head[0] in _LANGUAGE_HEADS and usual.__name__.endswith(_LANGUAGE_HEADS):
        return usual
    raise ShardplanError(
        f"transformers has no {head.string}, nor another {config.model_type} model with that head;"
        f" set architectures to {either(relatives or [usual.__name__])}, or build the model and"
        " use from_torch"
    )


def _usual_architecture(transformers: Any, config: Any) -> Any:
    kinds = ["IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "IMAGE_CLASSIFICATION"]
    kinds = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"] if config.is_encoder_decoder else kinds
    mappings = [getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in kinds]
    mapping = next((each for each in mappings if type(config) in each), transformers.MODEL_MAPPING)
    classes = mapping[type(config)]
    return classes[0] if isinstance(classes, tuple) else classes


def _positions(config: Any) -> int:
    text, keys = config.get_text_config(), ("max_position_embeddings", "max_target_positions")
    limits = (getattr(text, key, None) or 0 for key in keys)
    return min((limit for limit in limits if limit > 0), default=sys.maxsize)


def _input_shapes(module: Any, batch: int, seq: int | None) -> dict[str, tuple[int, ...]]:
    config, main = module.config, module.main_input_name
    longest = min(DEFAULT_SEQUENCE, _positions(config))
    tokens = (batch, seq or longest // 8 * 8 or longest)  # some keep two positions for padding
    shapes = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if main == "input_ids":
        return {main: tokens, **shapes}
    if main == "input_values":
        return {main: (batch, seq or _AUDIO_SAMPLES), **shapes}
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        return {main: (batch, config.num_mel_bins, 2 * config.max_source_positions), **shapes}
    if main == "pixel_values" and hasattr(config, "num_channels"):
        size = getattr(config, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else size
        return {main: (batch, config.num_channels, *sides), **shapes}
    raise ShardplanError(f"the shape of {main} is not known; {_BY_HAND}")
