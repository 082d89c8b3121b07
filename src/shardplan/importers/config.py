"""Hugging Face configs, read without transformers."""

from numbers import Integral
from typing import Any

import msgspec

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.importers.decoder import DecoderConfig
from shardplan.importers.gpt2 import GPT2
from shardplan.importers.llama import Llama, Mistral, Qwen2, Qwen3

DEFAULT_SEQUENCE = 2048

MODEL_TYPES: dict[str, type[DecoderConfig]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
}


def from_config(content: dict[str, Any], name: str, batch: int, seq: int | None) -> Graph:
    """The causal language model of a config, in bfloat16, ending in a mean cross-entropy loss."""
    model_type = str(content["model_type"]).lower()
    if model_type not in MODEL_TYPES:
        raise ShardplanError(
            f"model_type {content['model_type']!r} has no builder; use one of"
            f" {', '.join(MODEL_TYPES)}, or describe the model in a graph file"
        )
    config = msgspec.convert(content, MODEL_TYPES[model_type], strict=False)
    seq = min(DEFAULT_SEQUENCE, config.positions) if seq is None else seq
    for what, count in (("batch", batch), ("seq", seq)):
        if not isinstance(count, Integral) or count < 1:
            raise ShardplanError(f"{what} is {count!r}; use a whole number, 1 or more")
    graph = Graph(name, tokens=int(batch * seq))
    logits = config.build(graph, graph.input("input_ids", (batch, seq), "int64"))
    graph.op(
        "CrossEntropy",
        logits,
        graph.input("labels", (batch, seq), "int64"),
        name="loss",
        training_only=True,
    )
    return graph
