"""Hugging Face configs. The common types are read without transformers."""

import re
from typing import Any

import msgspec

from shardplan.counts import read_count
from shardplan.errors import ShardplanError, warn
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface.checkpoint import with_quantization
from shardplan.importers.huggingface.decoder import DEFAULT_SEQUENCE, DecoderConfig
from shardplan.importers.huggingface.gpt2 import GPT2
from shardplan.importers.huggingface.llama import Llama, Mistral, Qwen2, Qwen3
from shardplan.importers.huggingface.mixtures import DeepSeekV3, Mixtral, Qwen3MoE

MODEL_TYPES: dict[str, type[DecoderConfig]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3MoE,
    "deepseek_v3": DeepSeekV3,
}


def from_config(content: dict[str, Any], name: str, batch: int, seq: int | None) -> Graph:
    """The causal language model of a config, in bfloat16, ending in a mean cross-entropy loss."""
    batch, seq = _count("batch", batch), None if seq is None else _count("seq", seq)
    content = with_quantization(content)
    model_type = str(content["model_type"]).lower()
    named = str(content.get("architectures") or "ForCausalLM")
    is_built_here = model_type in MODEL_TYPES and re.search("ForCausalLM|LMHeadModel", named)
    if content.get("mtp_num_layers") and not (is_built_here and model_type != "gpt2"):
        warn(f"{name} is planned without its mtp_num_layers, which a {model_type} model can't have")
    if not is_built_here:
        from shardplan.importers.huggingface.pretrained import from_transformers

        return from_transformers(content, name, batch, seq)
    config = msgspec.convert(content, MODEL_TYPES[model_type], strict=False)
    seq = min(DEFAULT_SEQUENCE, config.positions) if seq is None else seq
    graph = Graph(name, tokens=batch * seq)
    graph._config = content | {"max_position_embeddings": config.positions}
    logits = config.build(graph, graph.input("input_ids", (batch, seq), "int64"))
    labels = graph.input("labels", (batch, seq), "int64")
    loss: Any = graph.op("CrossEntropy", logits, labels, name="loss", training_only=True)
    config.add_further_tokens(graph, loss)
    return graph


def _count(what: str, given: object) -> int:
    if not (count := read_count(given)):
        raise ShardplanError(f"{what} is {given!r}; use a whole number, 1 or more")
    return count
