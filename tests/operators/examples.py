"""Small instances of every operator, and random values for them."""

import itertools
import math

import pytest

import shardplan as sp
from shardplan.hardware.dtypes import is_float
from tests.operators.in_numpy.elementwise_references import BINARY, ON_BITS, UNARY


def operator(type, *inputs, **attributes):
    return sp.operator_info(type, inputs, **attributes)


def product(type, a, b, transpose_a, transpose_b):
    """`a` and `b` are the shapes as they are multiplied; a transposed one is stored swapped."""
    a, b = (
        (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        for shape, transposed in ((a, transpose_a), (b, transpose_b))
    )
    return operator(type, a, b, transpose_a=transpose_a, transpose_b=transpose_b)


MATMULS = [
    *(
        product(type, a, b, *transposes)
        for type, a, b in [("MatMul", (4, 6), (6, 12)), ("BatchMatMul", (2, 3, 4), (2, 4, 2))]
        for transposes in itertools.product((False, True), repeat=2)
    ),
    product("MatMul", (2, 3, 4), (4, 6), False, True),
    product("MatMul", (1, 6), (6, 1), False, False),
    product("BatchMatMul", (2, 4), (6, 4, 3), True, False),
    product("BatchMatMul", (1, 2, 3), (4, 3, 2), False, False),
    product("BatchMatMul", (2, 1, 3, 2), (3, 2, 2), True, True),
    product("BatchMatMul", (2, 1, 3, 1, 2), (2, 2, 1, 2, 5), False, True),
]

# `valid_splits` knows every split of these. `test_offered_splits` spells out the others.
ENUMERATED = [
    *MATMULS,
    *(operator(name, (2, 3)) for name in UNARY),
    *(operator(name, (2, 1), (6,)) for name in BINARY),
    *(operator(name, (2, 1), (3,), dtype="bool") for name in ON_BITS),
    operator("Sub", (2, 3), scalars=(1, None)),
    operator("Add", (2, 3), scalars=(None, 2)),
    operator("Mul", (2, 3), scalars=(None, 3)),
    operator("Div", (2, 3), scalars=(None, 3), dtype="int32"),
    operator("Div", (2, 3), scalars=(3, None)),
    operator("Where", (2, 1), (3,), (2, 3), dtype=["bool", "float32", "float32"]),
    operator("Where", (3,), (2, 3), scalars=(None, -1e9, None), dtype=["bool", "float16"]),
    operator("Select", (2, 3), scalars=(None, 0.5, 1), dtype="bool"),
    operator("Clip", (2, 3), min=0, max=0.5),
    operator("Dropout", (4, 3), p=0.25),
    operator("Tril", (2, 4, 6), diagonal=1),
    operator("Triu", (6, 4), diagonal=-2),
    operator("ReLUV2", (2, 3)),
    operator("LogSoftmax", (4, 6), axis=0),
    operator("Add", (2, 1, 3), (4, 3)),
    operator("Mul", (4, 6), ()),
    operator("Mul", (), ()),
    operator("AddN", (4, 3), (4, 3), (4, 3)),
    operator("BiasAdd", (4, 6), (6,)),
    operator("Cast", (4, 3), to="float16"),
    operator("Softmax", (4, 12)),
    operator("Softmax", (2, 6, 3), axis=1),
    operator("LayerNorm", (4, 12), (12,), (12,)),
    operator("LayerNorm", (2, 24), (4,), heads=6),
    operator("RMSNorm", (2, 3, 4), (4,)),
    operator("RMSNorm", (12,)),
    operator("RMSNorm", (3, 16), (4,), heads=4),
    operator("CrossEntropy", (2, 3, 12), (2, 3)),
    operator("CrossEntropy", (6,), ()),
    operator("Embedding", (12, 4), (2, 3)),
    operator("Transpose", (2, 3, 4), perm=(1, -1, 0)),
    operator("Transpose", (4, 6)),
    operator("Reshape", (8, 3), shape=(2, 4, 3)),
    operator("Reshape", (2, 6, 2), shape=(-1, 2)),
    operator("Reshape", (2, 24), shape=(2, 3, 4, 2)),
    operator("Split", (2, 36), output_num=3, axis=-1),
    operator("Split", (8, 3), output_num=2),
    operator("RotaryEmbedding", (2, 3, 4, 4)),
    operator("RotaryEmbedding", (1, 2, 6, 4), (6, 4), (6, 4)),
    operator("RotaryEmbedding", (2, 6, 16), heads=4),
    operator("RotaryEmbedding", (1, 4, 12), (4, 4), (4, 4), heads=3),
    operator("Attention", (2, 3, 4, 2), (2, 3, 6, 2), (2, 3, 6, 2)),
    operator("Attention", (1, 8, 6, 2), (1, 2, 6, 2), (1, 2, 6, 2), causal=True),
    operator("Attention", (1, 6, 4, 2), (1, 1, 6, 2), (1, 1, 6, 2), causal=True, window=3),
    operator("Attention", (2, 4, 24), (2, 4, 8), (2, 4, 8), causal=True, heads=12),
]

_ONE_HALO = {"stride": (2, 1), "padding": ((0, 0), (1, 2))}
_CHANNELS = [(6,)] * 4
_INDEXED = ["float32", "int64", "int32"]
_CHOOSING = [(4, 1, 3), (4, 1, 2), (4, 1, 2)]
_HEADS, _GATES, _NEXT = (
    [(2, 5, 6), (2, 5, 6), (2, 5, 8)],
    (2, 5, 4),
    [(3, 1, 4), (3, 1, 4), (3, 1, 12)],
)
_SPARSE = [(2, 12, 8), (2, 12, 2), (4,), (2, 12, 4), (2, 12, 4), (3, 4), (2,)]
_NEXT_SPARSE = [(2, 1, 8), (2, 1, 2), (4,), (2, 1, 2), (2, 1, 2), (3, 2), (2,)]


def _last_is_ids(type, *inputs, **attributes):
    return operator(type, *inputs, dtype=["bfloat16"] * len(inputs[1:]) + ["int32"], **attributes)


MIXERS = [
    operator("Attention", (2, 6, 8), (2, 6, 4), (2, 6, 4), (4,), heads=4, causal=True, sinks=True),
    operator("Attention", *[(1, 2, 12, 2)] * 3, causal=True, window=5, chunked=True, softcap=0.5),
    _last_is_ids("Attention", *[(2, 6, 4)] * 3, (2, 6, 3), heads=2, causal=True, selected=True),
    operator("CachedAttention", (2, 4, 1, 2), *[(2, 2, 1, 2)] * 2, *[(2, 2, 6, 2)] * 2, (4,)),
    _last_is_ids(
        "LatentAttention", (2, 1, 20), (2, 1, 3), (2, 1, 2), (28, 3), (2, 12, 5), (2, 1, 4), heads=4
    ),
    operator("CausalConv", (2, 5, 6), (6, 1, 3), (6,)),
    operator("CausalConv", (3, 1, 4), (4, 1, 2), (3, 4, 2), decodes=True),
    operator("GatedDeltaRule", *_HEADS, _GATES, _GATES, (4,), (4,), key_heads=2),
    operator("GatedDeltaRule", *_NEXT, *[(3, 1, 6)] * 2, (3, 6, 2, 2), key_heads=2, decodes=True),
    operator("Mamba2", *_HEADS, _GATES, (4,), (4,), (4,), key_heads=2, chunk=2),
    operator("Mamba2", *_NEXT, (3, 1, 6), *[(6,)] * 3, (3, 6, 4, 2), key_heads=1, decodes=True),
    operator("Indexer", (2, 6, 8), (2, 6, 2), (2, 6, 4), k=3),
    operator("Indexer", (2, 12, 8), (2, 12, 4), (2, 12, 4), *_SPARSE[4:], k=2, ratio=3),
    operator("Indexer", (2, 1, 8), (2, 1, 2), (2, 1, 4), (2, 6, 2), k=3, decodes=True),
    operator("CompressedAttention", *_SPARSE[:3], window=4),
    _last_is_ids("CompressedAttention", *_SPARSE, (2, 12, 2), window=4, ratio=3),
    operator(
        "CompressedAttention",
        *(*_NEXT_SPARSE, (2, 4, 2), (2, 5, 2), (2, 3, 4)),
        window=4,
        ratio=3,
        decodes=True,
    ),
    operator("ReadStreams", (2, 3, 8), (2, 3, 8), (8,), (3,), streams=2),
    operator("ReadStreams", (2, 3, 9), (2, 3, 3), (3,), (1,), streams=3),
    operator("WriteStreams", (2, 3, 8), (2, 3, 4), (2, 3, 6), streams=2),
    operator("PlaceImages", (2, 6, 4), (2, 3, 4), (2, 6), add=True),
    operator("BlockMatMul", (3, 12), (8, 6), blocks=2),
    operator("Split", (2, 24), axis=1, sizes=(8, 16), groups=4),
    operator("PartialRotary", (1, 4, 12), heads=2, rotated=4, leading=True),
    operator("Router", (4, 6), k=3, scoring="sqrtsoftplus"),
    operator(
        "GroupedMatMul",
        (2, 3, 2),
        (2, 2, 8),
        (2, 8),
        output_num=2,
        transpose_b=False,
        interleaved=True,
    ),
    operator("Experts", *_CHOOSING, (6, 4, 3), (6, 3, 4)),
    operator(
        "Experts",
        *_CHOOSING,
        (2, 3, 8),
        (2, 4, 3),
        (2, 8),
        (2, 3),
        transpose_b=False,
        interleaved=True,
    ),
]

EXAMPLES = [
    *ENUMERATED,
    *MIXERS,
    operator("EmbeddingLookup", (12, 2), (2,)),
    operator("Attention", (2, 4, 2, 2), (2, 2, 3, 2), (2, 2, 3, 5), (4, 2, 3), scale=0.3),
    operator("Attention", (2, 4, 8), (2, 3, 4), (2, 3, 6), (2, 1, 1, 3), heads=4, dropout=0.1),
    operator("RotaryEmbedding", (2, 2, 3, 4), (2, 1, 3, 4), (1, 1, 1, 3, 4)),
    operator("RotaryEmbedding", (2, 2, 8), (1, 2, 4), (4,), heads=2),
    operator("PReLU", (2, 6, 2), (6,)),
    operator("PReLU", (2, 3), (1,)),
    operator("PReLU", (4,), ()),
    operator("Linear", (2, 3, 4), (6, 4), (6,)),
    operator("Linear", (6,), (2, 6)),
    operator("Addmm", (4,), (2, 6), (6, 4)),
    operator("Addmm", (3, 1), (3, 4), (4, 2)),
    operator("Einsum", (2, 3, 4), (4, 2), equation="bij, jk -> kbi"),
    operator("Einsum", (2, 1, 2, 4), (3, 4, 2), equation="...ij,...jA"),
    operator("Einsum", (4, 1), (6, 2), equation="ij,jk->k"),
    operator("Einsum", (2, 4, 4), (4, 3), equation="bii,ij->bij"),
    operator("Einsum", (4, 4, 6), equation="iij"),
    operator("Einsum", (2, 3), equation="ij->"),
    operator("Conv", (2, 4, 4, 2), (6, 4, 2, 3), **_ONE_HALO),
    operator("Conv1D", (1, 8, 6), (12, 4, 2), group=2, dilation=(2,)),
    operator("Conv2D", (1, 6, 4, 6), (6, 1, 1, 2), group=6, stride=(2, 3)),
    operator("Conv3D", (1, 2, 5, 2, 4), (2, 2, 2, 1, 3), stride=(2, 1, 1)),
    operator("ConvTranspose", (2, 4, 2, 4), (4, 3, 2, 3), **_ONE_HALO),
    operator("ConvTranspose", (1, 4, 2), (4, 2, 2), group=2, stride=(2,), output_padding=(1,)),
    operator(
        "ConvTranspose", (1, 1, 4), (1, 2, 2), stride=(4,), dilation=(2,), output_padding=(1,)
    ),
    operator("MaxPool", (2, 3, 4, 4), kernel_size=(2, 3), **_ONE_HALO),
    operator("MaxPool", (2, 7), kernel_size=(2,), stride=(2,), ceil_mode=True),
    operator("AvgPool", (2, 12, 4), kernel_size=(2, 2), stride=(3, 1), ceil_mode=True),
    operator("AdaptiveAvgPool", (3, 8, 6), output_size=(2, 4)),
    operator("AdaptiveMaxPool", (2, 4, 6), output_size=(1, 3)),
    operator("Resize", (2, 3, 4), shape=(2, 3, 6)),
    operator("BatchNorm", (4, 6, 2), *_CHANNELS),
    operator("BatchNorm", (4, 6), *_CHANNELS, training=False),
    operator("BatchNormReLU", (3, 2, 2, 2)),
    operator("BatchNormAddReLU", (4, 6), (4, 6), (6,)),
    operator("GroupNorm", (2, 12, 3), (12,), (12,), groups=2),
    operator("GroupNorm", (2, 4), groups=1),
    operator("ReduceSum", (2, 3, 4), axis=(0, -1)),
    operator("ReduceSum", (2, 3), axis=()),
    operator("ReduceMean", (4, 6), axis=1, keep_dims=True),
    operator("ReduceMax", (4, 6), axis=0),
    operator("ReduceMin", (2, 3), keep_dims=True),
    operator("ReduceProd", (2, 3), axis=(1,)),
    operator("ReduceAll", (6, 2), axis=-1, dtype="bool"),
    operator("ReduceAny", (2, 6), axis=0, dtype="bool"),
    operator("ArgMax", (2, 6)),
    operator("ArgMin", (4, 3), axis=None, keep_dims=True),
    operator("CumSum", (4, 6), axis=1, dtype="bool"),
    operator("TopK", (4, 6), k=2),
    operator("Sort", (4, 6), axis=0, descending=True),
    operator("Reverse", (2, 4, 6), axis=(0, -1)),
    operator("Roll", (4, 6), shifts=(-1,), axis=(1,)),
    operator("Tile", (2, 3), multiples=(2, 3, 1)),
    operator("Tile", (2, 4), multiples=(2,)),
    operator("BroadcastTo", (3, 1), shape=(2, -1, 4)),
    operator("OneHot", (2, 3), depth=6, axis=1),
    operator("Shape", (4, 6)),
    operator("Concat", (2, 6), (4, 6), (2, 6)),
    operator("Concat", (3, 4), (3, 4), axis=-1),
    operator("Stack", (2, 3), (2, 3), axis=-2),
    operator("Unstack", (4, 2, 3), axis=1),
    operator("Split", (3, 6), axis=1, sizes=(2, 4)),
    operator("Split", (3, 8), axis=1, sizes=(4, 4)),
    operator("Slice", (6, 8, 4), begin=(0, 1, 0), end=(6, 8, 4), step=(1, 2, 2)),
    operator("Slice", (4, 6), begin=(2, 0), size=(2, -1)),
    operator("SliceUpdate", (6, 4), (6, 2), begin=(0, 2), end=(6, 4)),
    operator("Pad", (6, 4, 2), paddings=((0, 0), (1, -1), (0, 2)), value=7),
    operator("Pad", (2, 4), paddings=((0, 0), (1, 1)), mode="reflect"),
    operator("InplaceAdd", (4, 6), (2, 6), indices=(3, 0)),
    operator("InplaceSub", (4, 2), (1, 2), indices=2),
    operator("InplaceUpdate", (2, 3), (2, 3), indices=(1, 0)),
    operator("Gather", (2, 6, 2), (2, 3), axis=1),
    operator("Gather", (3, 4), (), axis=-1),
    operator("Index", (2, 4, 3), (2, 1), (2,), axis=1, dtype=_INDEXED),
    operator("GatherElements", (2, 6, 4), (2, 4, 2), axis=1),
    operator("Scatter", (2, 6, 4), (2, 4, 2), (2, 6, 4), axis=1, reduction="add"),
    operator("Scatter", (4, 3), (2, 3), ()),
    operator("IndexPut", (2, 4, 3), (2, 1), (2,), (2, 1, 2), axis=1, dtype=[*_INDEXED, "float32"]),
    operator("IndexPut", (4, 6), (6,), (6, 6), accumulate=True),
    operator("Router", (2, 3, 4), k=2),
    operator("Router", (4, 6), k=3, scoring="sigmoid", normalize=False),
    operator("Dispatch", (2, 8, 3), (2, 8, 2), (2, 8, 2), experts=4),
    operator("Dispatch", (9, 2), (9, 4), (9, 4), experts=24),
    operator("Combine", (4, 2, 4, 3), (4, 2, 4), (4, 2, 4), k=2),
    operator("Combine", (6, 6, 2), (6, 6), (6, 6), k=4),
    operator("GroupedMatMul", (2, 2, 3, 2), (2, 8, 2), output_num=2),
    operator("GroupedMatMul", (3, 4, 2), (3, 2, 2), imbalance=2),
    operator("PartialRotary", (2, 3, 12), (3, 4), (3, 4), heads=2, rotated=4, interleaved=True),
    operator("PartialRotary", (1, 4, 15), heads=3, rotated=2),
    operator("ExpandKV", (2, 3, 20), (2, 3, 2), heads=4, value_width=3),
    operator("CachedAttention", (2, 4, 1, 2), *[(2, 2, 1, 2)] * 2, *[(2, 2, 6, 2)] * 2),
    operator(
        "CachedAttention", (3, 1, 8), (3, 1, 4), (3, 1, 6), (3, 2, 4, 2), (3, 2, 4, 3), heads=4
    ),
    operator("LatentAttention", (2, 1, 20), (2, 1, 3), (2, 1, 2), (28, 3), (2, 12, 5), heads=4),
    operator("Experts", (4, 1, 3), (4, 1, 2), (4, 1, 2), (6, 8, 3), (6, 3, 4)),
]


def for_each(infos):
    """Run a test once for each of these operators."""
    return pytest.mark.parametrize("info", infos, ids=repr)


def _choices(info, position):
    """How many values an integer input may take."""
    if info.elementwise or info.type == "OneHot":
        return getattr(info, "depth", 9)
    if info.type == "Dispatch":
        return info.experts
    if info.type == "Experts":
        return info.inputs[4][0]
    if info.type.endswith("Attention") or info.type == "PlaceImages":
        return info.inputs[1][1] if info.type in ("Attention", "PlaceImages") else 4
    if info.type == "Combine":
        return math.lcm(info.inputs[0][0], info.k)
    first = getattr(info, "axis", -1 if info.type == "CrossEntropy" else 0)
    return info.inputs[0][first + position - 1]


def random_inputs(info, rng):
    values = []
    for position, (shape, dtype) in enumerate(zip(info.inputs, info.dtypes, strict=True)):
        if is_float(dtype):
            values.append(rng.standard_normal(shape))
        else:
            count = 2 if dtype == "bool" else _choices(info, position)
            values.append(rng.integers(count, size=shape).astype(dtype))
    return values
