"""Small models that many tests plan."""

import json

import shardplan as sp

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
LENGTH, WIDTH = 4096, 1024  # of `mlps`
MLP = {
    "tensors": {
        "x": {"shape": [4096, 1024], "dtype": "bfloat16"},
        "w": {"shape": [4096, 1024], "dtype": "bfloat16", "parameter": True},
    },
    "nodes": [
        {"name": "up", "op": "MatMul", "inputs": ["x", "w"], "transpose_b": True},
        {"name": "act", "op": "ReLU", "inputs": ["up"]},
    ],
}


def h100(devices):
    return sp.Cluster.preset("h100", devices)


def saved(folder, content, name="model.json"):
    (folder / name).write_text(json.dumps(content))
    return folder / name


def config_with(**changes):
    """The small Llama's. GPT-2 reads all but two of its keys."""
    unread = ("intermediate_size", "num_key_value_heads")
    is_gpt2 = changes.get("model_type") == "gpt2"
    return {key: x for key, x in LLAMA.items() if not (is_gpt2 and key in unread)} | changes


def llama(folder, batch=8, seq=128, **changes):
    return sp.load(saved(folder, config_with(**changes)), batch=batch, seq=seq)


def chain(layers, rows=6144, width=1536):
    """MatMuls `layers.0`, ... with weights `w.0`, ..."""
    graph = sp.Graph()
    x = graph.input("x", (rows, width))
    for layer in range(layers):
        weight = graph.parameter(f"w.{layer}", (width, width))
        x = graph.op("MatMul", x, weight, name=f"layers.{layer}")
    return graph


def mlps(hidden_sizes, batch):
    """A layer of two MatMuls and a GeLU for each size."""
    graph = sp.Graph()
    x = graph.input("x", (batch, LENGTH, WIDTH), requires_grad=True)
    for layer, hidden in enumerate(hidden_sizes):
        x = graph.op("MatMul", x, graph.parameter(f"layers.{layer}.up", (WIDTH, hidden)))
        x = graph.op("GeLU", x)
        x = graph.op("MatMul", x, graph.parameter(f"layers.{layer}.down", (hidden, WIDTH)))
    return graph
