"""Pinned recipes send and hold the bytes that their papers derive.

Shoeybi et al. 2019, "Megatron-LM", section 3.
Korthikanti et al. 2022, "Reducing Activation Recomputation in Large Transformer Models", section 4.
Rajbhandari et al. 2020, "ZeRO", figure 1 and section 7.
"""

from collections import Counter
from typing import NamedTuple

import pytest

import shardplan as sp

B, S, H, A = 4, 2048, 4096, 32  # the papers' letters: batch, sequence, hidden size and heads
SBH = S * B * H
HALF = 2  # bytes in an element


def traffic(plan, tensors):
    """How often each collective runs on these tensors, by phase, kind and bytes."""
    runs = Counter()
    for each in plan.collectives:
        assert [each["group_size"]] == plan.mesh
        if each["tensor"] in tensors:
            runs[each["phase"], each["kind"], each["bytes"]] += each["count"]
    return runs


def linear(graph, name, x, width):
    product = graph.op("MatMul", x, graph.parameter(f"{name}.w", (x.shape[-1], width)), name=name)
    return graph.op("BiasAdd", product, graph.parameter(f"{name}.b", (width,)))


def mlp(graph, x):
    return graph.op("GeLU", linear(graph, "column", x, 4 * H))


def fused_attention(graph, x):
    operands = [linear(graph, f"column_{letter}", x, H) for letter in "qkv"]
    return graph.op("Attention", *operands, heads=A, causal=True)


def written_out_attention(graph, x):
    parts = graph.op("Split", linear(graph, "column", x, 3 * H), axis=2, output_num=3)
    q, k, v = (
        graph.op("Transpose", graph.op("Reshape", part, shape=(B, S, A, -1)), perm=(0, 2, 1, 3))
        for part in parts
    )
    scores = graph.op("Softmax", graph.op("BatchMatMul", q, k, transpose_b=True))
    heads = graph.op("Transpose", graph.op("BatchMatMul", scores, v), perm=(0, 2, 1, 3))
    return graph.op("Reshape", heads, shape=(B, S, H))


class Block(NamedTuple):
    """What tensor parallelism divides. The papers' dropout is left out, with what it keeps."""

    build: object
    parameters: int
    kept_bytes: int


BLOCKS = {
    # The inputs of GeLU and of the second product.
    "mlp": Block(mlp, 8 * H * H + 4 * H, 8 * SBH + 8 * SBH),
    # Q and K, V, the softmax's result, and the input of the last product.
    "written-out attention": Block(
        written_out_attention, 4 * H * H + 3 * H, 4 * SBH + 2 * SBH + 2 * A * S * S * B + 2 * SBH
    ),
    # A float32 for each query takes the place of the softmax's result.
    "fused attention": Block(
        fused_attention, 4 * H * H + 3 * H, 4 * SBH + 2 * SBH + 4 * A * S * B + 2 * SBH
    ),
}
NORM_BYTES = 2 * SBH + 2 * 4 * S * B  # its input, and a float32 mean and variance for each token
BLOCK_INPUT_BYTES = 2 * SBH
VECTORS = ("norm.w", "norm.b", "row.b")  # the parameters that no device splits


def megatron(block, t, sequence_splits, memory=None):
    """One block between its norm and its residual sum, on `t` devices."""
    graph = sp.Graph()
    x = graph.input("x", (B, S, H), requires_grad=True)
    vectors = [graph.parameter(name, (H,)) for name in VECTORS[:2]]
    inner = block.build(graph, graph.op("LayerNorm", x, *vectors, name="norm"))
    graph.op("Add", x, linear(graph, "row", inner, H), name="residual")
    # Like a model's logits, this puts the worst moment where every activation is waiting.
    graph.op("Exp", graph.input("logits", (B, S, 64 * H)), name="loss")
    between = [1, sequence_splits, 1]
    pins = {
        "x": between,
        "norm": [between, [1], [1]],
        "column*": [[1, 1, 1], [1, t]],
        "row": [[1, 1, t], [t, 1]],
        "residual": [between, between],
        "logits": [1, 1, 1],
        "loss": [[1, 1, 1]],
    }
    cluster = sp.Cluster.preset("h100", t)
    return sp.plan(graph, cluster, mesh=(t,), pins=pins, zero=0, gap=0, memory=memory)


@pytest.mark.parametrize("t", [2, 8])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
class TestMegatron:
    def test_one_all_reduce_each_way(self, block, t):
        plan = megatron(block, t, sequence_splits=1)
        assert traffic(plan, ["row"]) == {("forward", "all_reduce", HALF * SBH): 1}
        assert traffic(plan, ["norm"]) == {("backward", "all_reduce", HALF * SBH): 1}
        assert len(plan.collectives) == 2
        held, parameters = plan.memory_bytes_by_kind, block.parameters // t + len(VECTORS) * H
        assert held["activations"] == NORM_BYTES + BLOCK_INPUT_BYTES + block.kept_bytes // t
        assert held["weights"] == held["gradients"] == HALF * parameters
        assert held["optimizer"] == 12 * parameters

    def test_sequence_parallelism_divides_every_activation(self, block, t):
        """With memory to spare the gathered input waits; with none it is gathered again."""
        roomy = megatron(block, t, sequence_splits=t)
        tight = megatron(block, t, sequence_splits=t, memory=roomy.peak_memory_bytes - 1)
        for plan, again in ((roomy, 0), (tight, 1)):
            entering = Counter(
                {
                    ("forward", "all_gather", HALF * SBH): 1,
                    ("backward", "all_gather", HALF * SBH): again,
                    ("backward", "reduce_scatter", HALF * SBH): 1,
                }
            )
            assert traffic(plan, ["norm"]) == entering
            assert traffic(plan, ["row"]) == {
                ("forward", "reduce_scatter", HALF * SBH): 1,
                ("backward", "all_gather", HALF * SBH): 1,
            }
            assert traffic(plan, VECTORS) == {("backward", "all_reduce", HALF * H): len(VECTORS)}
            assert {each["tensor"] for each in plan.collectives} == {"norm", "row", *VECTORS}
        divided = (NORM_BYTES + block.kept_bytes) // t
        assert roomy.memory_bytes_by_kind["activations"] == divided + BLOCK_INPUT_BYTES
        assert tight.memory_bytes_by_kind["activations"] == divided + BLOCK_INPUT_BYTES // t


# Large enough that bandwidth picks the collectives, as the paper assumes, and not latency.
LAYERS, WIDTH, ROWS = 3, 24576, 1024
PSI = LAYERS * WIDTH * WIDTH
ZERO_COLLECTIVES = [
    [("backward", "all_reduce")],
    [("backward", "reduce_scatter"), ("update", "all_gather")],
    [("backward", "reduce_scatter"), ("update", "all_gather")],
    [("forward", "all_gather"), ("backward", "all_gather"), ("backward", "reduce_scatter")],
]


@pytest.mark.parametrize("n", [6, 64])
@pytest.mark.parametrize("stage", range(4))
def test_data_parallelism_and_zero(stage, n):
    graph = sp.Graph()
    x = graph.input("x", (n * ROWS, WIDTH), requires_grad=True)
    for layer in range(LAYERS):
        weight = graph.parameter(f"w{layer}", (WIDTH, WIDTH))
        x = graph.op("ReLU", graph.op("MatMul", x, weight, name=f"layer{layer}"))
    pins = {"layer*": [[n, 1], [1, 1]]}
    plan = sp.plan(graph, sp.Cluster.preset("h100", n), mesh=(n,), pins=pins, zero=stage, gap=0)

    held = plan.memory_bytes_by_kind
    assert held["optimizer"] == 12 * PSI // (n if stage >= 1 else 1)
    assert held["gradients"] == 2 * PSI // (n if stage >= 2 else 1)
    assert held["weights"] == 2 * PSI // (n if stage >= 3 else 1)
    per_parameter = (held["weights"] + held["gradients"] + held["optimizer"]) / PSI
    assert per_parameter == pytest.approx([16, 4 + 12 / n, 2 + 14 / n, 16 / n][stage], rel=1e-12)

    runs = traffic(plan, graph.tensors)
    assert runs == {(*each, HALF * WIDTH * WIDTH): LAYERS for each in ZERO_COLLECTIVES[stage]}
    sent = sum(
        size * count * (2 if kind == "all_reduce" else 1) for (_, kind, size), count in runs.items()
    )
    assert sent == [2, 2, 2, 3][stage] * PSI * HALF
