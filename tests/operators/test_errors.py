"""Bad shapes, attributes and splits are refused with the numbers and the remedy."""

import re

import pytest

import shardplan as sp
from tests.operators.examples import operator

PAIR = [(8, 4), (4, 6)]
HEADS = [(1, 8, 16, 64), (1, 2, 16, 64), (1, 2, 16, 64)]


@pytest.mark.parametrize(
    ("type", "inputs", "options", "message"),
    [
        ("MatMul", [(8, 4), (5, 6)], {}, "(8, 4) and (5, 6) contracts size 4 with size 5"),
        ("MatMul", PAIR, {"transpose_a": True}, "contracts size 8 with size 4"),
        ("MatMul", [(4,), (4, 6)], {}, "(4,) and (4, 6) needs two dimensions in each"),
        ("MatMul", PAIR[:1], {}, "takes 2 inputs (a, b), not 1"),
        ("MatMul", PAIR, {"outputs": [(8, 7)]}, "gives [(8, 6)], not the stated [(8, 7)]"),
        ("MatMul", PAIR, {"dtype": ["fp16", "fp32"]}, "mixes float16 and float32; Cast one"),
        ("MatMul", PAIR, {"dtype": ["fp16"]}, "1 dtypes for 2 inputs"),
        ("MatMul", PAIR, {"dtype": "bflaot16"}, "'bflaot16'; did you mean bfloat16"),
        ("MatMul", PAIR, {"transpos_b": True}, "'transpos_b'; did you mean transpose_b"),
        ("MatMul", PAIR, {"transpose_b": "yes"}, "transpose_b is 'yes'"),
        ("MatMul", [(8, 0), (0, 6)], {}, "(8, 0) is not a list of positive sizes"),
        ("MatMul", [(2**30, 1), (1, 2**30)], {}, f"({2**30}, {2**30}) is past the limit"),
        ("MatMull", PAIR, {}, "unknown operator 'MatMull'; did you mean MatMul"),
        ("BatchMatMul", [(5, 2, 3), (6, 3, 4)], {}, "batch dimensions (5,) and (6,)"),
        ("Add", [(8, 4), (8,)], {}, "can't broadcast (8, 4) and (8,)"),
        ("AddN", [], {}, "takes 1 input (x0), not 0"),
        ("BiasAdd", [(8, 4), (1,)], {}, "(8, 4) and (1,) needs a bias of shape (4,)"),
        ("Cast", [(8,)], {}, "needs the attribute 'to'"),
        ("Softmax", [(8, 4)], {"axis": 2}, "(8, 4) has no axis 2"),
        ("LayerNorm", [(8, 4), (8,)], {}, "of shape (4,), not (8,)"),
        ("RMSNorm", [(8, 10)], {"heads": 4}, "width 10 into 4 heads"),
        ("RMSNorm", [()], {}, "() has no axis -1"),
        ("RMSNorm", [()], {"heads": 0}, "() has no axis -1"),
        ("Reshape", [(8, 4)], {"shape": (5, -1)}, "(8, 4), with 32 elements, into (5, -1)"),
        ("Reshape", [(8, 4)], {"shape": (-1, -1)}, "at most one -1"),
        ("Transpose", [(8, 4)], {"perm": (0, 0)}, "(8, 4) has perm [0, 0]"),
        ("Split", [(10, 4)], {"output_num": 4}, "size 10 into 4 equal parts"),
        ("Embedding", [(8, 4, 2), (3,)], {}, "table has shape (8, 4, 2)"),
        ("Embedding", PAIR, {"dtype": ["bf16", "bf16"]}, "make it int64, not bfloat16"),
        ("CrossEntropy", [(8, 4), (4,)], {}, "needs labels of shape (8,), not (4,)"),
        ("RotaryEmbedding", [(1, 2, 8, 5)], {}, "the width is 5"),
        ("RotaryEmbedding", [(1, 2, 8, 4), (9, 4), (9, 4)], {}, "tables of shape (8, 4)"),
        ("RotaryEmbedding", [(1, 8, 10)], {"heads": 4}, "(1, 8, 10) and heads=4"),
        ("Attention", [(1, 3, 16, 64), *HEADS[1:]], {}, "2 KV heads must divide 3 query heads"),
        ("Attention", [(1, 8, 16, 32), *HEADS[1:]], {}, "(1, 8, 16, 32), (1, 2, 16, 64)"),
        ("Attention", HEADS, {"window": 4}, "window 4 must be positive, with causal"),
    ],
)
def test_a_bad_operator_is_refused(type, inputs, options, message):
    with pytest.raises(sp.ShardplanError, match=re.escape(message)):
        sp.operator_info(type, inputs, **options)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([[1, 1], [1, 4]], "size 6 (dimension 1 of input 1) can't be split 4 ways; pin 1 or 2"),
        ([[1, 1], [1, 3]], "can't be split 3 ways on 8 devices; pin 1 or 2"),
        ([[1, 2], [4, 1]], "4 ways, but shares the factor k with dimension 1 of input 0"),
        ([[4, 4], [4, 1]], "need 16 devices, or a multiple, and there are 8"),
        ([[2, 1]], "don't match (8, 4) and (4, 6)"),
        ([[0, 1], [1, 1]], "must be positive whole numbers"),
    ],
)
def test_bad_splits_are_refused(splits, message):
    with pytest.raises(sp.ShardplanError, match=re.escape(message)):
        operator("MatMul", *PAIR).strategy(sp.Cluster.preset("h100", 8), splits)


def test_too_few_kv_heads_are_named_with_their_legal_splits():
    with pytest.raises(sp.ShardplanError, match=r"2 KV heads .*split 4 ways; pin 1 or 2"):
        operator("Attention", *HEADS).strategy(sp.Cluster.preset("h100", 8), [[1, 4, 1, 1]] * 3)


def test_names_may_be_in_any_letter_case():
    typed = sp.operator_info("matmul", [[8, 4], [6, 4]], [[8, 6]], "BF16", Transpose_B=True)
    assert repr(typed) == "MatMul((8, 4), (6, 4) -> (8, 6), bfloat16, transpose_b=True)"
    assert repr(typed.rule) == "m k, n k -> m n"
