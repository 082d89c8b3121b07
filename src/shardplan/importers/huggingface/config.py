"""Hugging Face configs. Those of the described types are read without transformers."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import msgspec

from shardplan.counts import read_count
from shardplan.errors import ShardplanError, first_few, warn
from shardplan.extras import require
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface.checkpoint import with_quantization
from shardplan.importers.huggingface.models.builder import build
from shardplan.importers.huggingface.types.keys import DEFAULT_SEQUENCE, Config, with_positions
from shardplan.importers.huggingface.types.table import (
    MODEL_TYPES,
    described_type,
    has_language_head,
    type_by_architecture,
)


def is_config(content: dict[str, Any]) -> bool:
    """Say whether a file's content is a model's config."""
    return not {"model_type", "architectures", "text_config"}.isdisjoint(content)


def from_config(
    content: dict[str, Any], name: str, batch: int, seq: int | None, image_tokens: int | None = None
) -> Graph:
    """The causal language model of a config, in bfloat16, ending in a mean cross-entropy loss."""
    batch, seq = _count("batch", batch), None if seq is None else _count("seq", seq)
    is_text = image_tokens is None or (type(image_tokens) is int and image_tokens == 0)
    images = 0 if is_text else _count("image_tokens", image_tokens)
    content = _identified(with_quantization(content), name)
    if (config := described(content)) is None:
        if images:
            raise ShardplanError(
                f"a {content['model_type']} model is traced on text alone; leave out"
                " --image-tokens, or build the model and use from_torch"
            )
        _warn_of_further_tokens(content, name, 0)
        from shardplan.importers.huggingface.pretrained import from_transformers

        return from_transformers(content, name, batch, seq)
    if (named := content.get("architectures")) and not type_by_architecture(content):
        warn(f"{name} is planned as a plain {content['model_type']}, whatever {named} changes")
    model = config.describe()
    seq = min(DEFAULT_SEQUENCE + images, model.positions) if seq is None else seq
    config.check_sequence(seq)
    _warn_of_further_tokens(content, name, model.further_tokens)
    graph = build(model, name, batch, seq, images)
    graph._config = with_positions(content, model.positions)
    return graph


def described(content: dict[str, Any]) -> Config | None:
    """Read a config by its type's mapping. None if it has to be traced."""
    if (model_type := described_type(content)) is None:
        return None
    arranged = MODEL_TYPES[model_type].arranged(content)
    config = msgspec.convert(arranged, MODEL_TYPES[model_type], strict=False)
    if not (unmapped := config.unmapped(arranged)):
        return config
    if _transformers_has(model_type, unmapped):
        return None
    traced = "" if find_spec("transformers") else ", install transformers in case it reads that"
    raise ShardplanError(
        f"{first_few(unmapped)} may change the architecture, and shardplan's {model_type} has no"
        f" such setting; remove what changes nothing{traced}, or build the model and use from_torch"
    )


def _identified(content: dict[str, Any], name: str) -> dict[str, Any]:
    """Give a config its `model_type`. A wrapper that nothing can build is its language model."""
    stated, text = content.get("model_type"), content.get("text_config")
    if model_type := described_type(content):
        return content | {"model_type": stated or model_type}
    if (
        isinstance(text, dict)
        and described_type(text)
        and has_language_head(content)
        and not _transformers_has(str(stated).lower())
    ):
        towers = [key for key in content if key.endswith(("vision_config", "audio_config"))]
        if towers:
            warn(
                f"{name} is planned as its text_config, without the weights of {first_few(towers)}"
            )
        kept = ("quantization_config", "tie_word_embeddings")
        return _identified({key: content[key] for key in kept if key in content} | text, name)
    if not stated:
        raise ShardplanError("the config has no model_type, and nothing else in it says; add one")
    return content


def _transformers_has(model_type: str, keys: Sequence[str] = ()) -> bool:
    """Say whether it is installed, and has this type and reads these keys, like `text_config.x`."""
    if not find_spec("transformers"):
        return False
    transformers = require("transformers", "transformers", f"model_type {model_type!r}")
    if model_type not in transformers.CONFIG_MAPPING:
        return False
    usual = transformers.CONFIG_MAPPING[model_type]()
    paths = (key.split(".") for key in keys)
    return all(
        hasattr(getattr(usual, path[0], None) if path[1:] else usual, path[-1]) for path in paths
    )


def _warn_of_further_tokens(content: dict[str, Any], name: str, planned: int) -> None:
    if content.get("mtp_num_layers") and not planned:
        warn(
            f"{name} is planned without its mtp_num_layers, which a {content['model_type']} model"
            " can't have"
        )


def _count(what: str, given: object) -> int:
    if not (count := read_count(given)):
        raise ShardplanError(f"{what} is {given!r}; use a whole number, 1 or more")
    return count
