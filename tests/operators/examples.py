"""Small instances of every operator, and random values for them."""

import itertools

import pytest

import shardplan as sp
from tests.operators.references import ELEMENTWISE


def operator(type, *inputs, **attributes):
    return sp.operator_info(type, inputs, **attributes)


def product(type, a, b, transpose_a, transpose_b):
    """`a` and `b` are the shapes as they are multiplied; a transposed one is stored swapped."""
    a, b = (
        (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        for shape, transposed in ((a, transpose_a), (b, transpose_b))
    )
    return operator(type, a, b, transpose_a=transpose_a, transpose_b=transpose_b)


PRODUCTS = [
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

_BINARY = ("Add", "Div", "FloorDiv", "Maximum", "Minimum", "Mul", "Pow", "RealDiv", "Sub")
_UNARY = [name for name in ELEMENTWISE if name not in (*_BINARY, "AddN", "BiasAdd")]

EXAMPLES = [
    *PRODUCTS,
    *(operator(name, (2, 3)) for name in _UNARY),
    *(operator(name, (2, 1), (6,)) for name in _BINARY),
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


def for_each(infos):
    """Run a test once for each of these operators."""
    return pytest.mark.parametrize("info", infos, ids=repr)


def random_inputs(info, rng):
    values = [rng.standard_normal(shape) for shape in info.inputs]
    if info.type in ("Embedding", "CrossEntropy"):
        choices = info.inputs[0][0 if info.type == "Embedding" else -1]
        values[1] = rng.integers(choices, size=info.inputs[1])
    return values
