"""Each operator offers the splits that it should, at fixed sizes and at dynamic ones."""

import pytest

from shardplan.sizes import Range, dynamic, smallest
from tests.operators.examples import operator

IMAGE, BOX, ROWS = (2, 4, 8, 8), (2, 4, 6), (4, 6)
SAME = ((1, 1), (1, 1))
LENGTH = dynamic(Range("length", 16, 64, 8))


def offered(info):
    """For each dimension of each operand: free, summed or reduced, or `-` if it stays whole."""

    def letter(factors):
        kinds = (info.rule.factors[factor] for factor in factors)
        return next((each.kind[0] for each in kinds if each.kind != "whole" and each.size > 1), "-")

    operands = (*info.rule.inputs, info.rule.outputs[0])
    return " ".join("".join(map(letter, operand)) for operand in operands)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        (operator("Linear", BOX, (8, 6), (8,)), "ffs fs f fff"),
        (operator("Addmm", (4, 1), ROWS, (6, 8)), "f- fs sf ff"),
        (operator("Einsum", BOX, (2, 6, 8), equation="bij,bjk->bik"), "ffs fsf fff"),
        (operator("Einsum", (4, 4, 6), equation="iij->ij"), "--f -f"),
        (operator("Conv", IMAGE, (6, 4, 3, 3), padding=SAME), "fs-- fs-- ff--"),
        (operator("Conv", IMAGE, (6, 4, 2, 3), stride=(2, 2)), "fsf- fs-- fff-"),
        (operator("Conv", IMAGE, (6, 4, 1, 1), stride=(2, 3)), "fsf- fs-- fff-"),
        (operator("Conv", IMAGE, (4, 1, 3, 3), group=4), "ff-- f--- ff--"),
        (operator("ConvTranspose", IMAGE, (4, 6, 2, 4), stride=(2, 2)), "fsf- sf-- fff-"),
        (operator("MaxPool", IMAGE, kernel_size=(2, 3), stride=(2, 2)), "fff- fff-"),
        (operator("AdaptiveAvgPool", IMAGE, output_size=(4, 3)), "fff- fff-"),
        (operator("Resize", IMAGE, shape=(2, 4, 8, 16)), "fff- fff-"),
        (operator("BatchNorm", IMAGE, (4,)), "rfrr f rfrr"),
        (operator("BatchNorm", IMAGE, (4,), training=False), "ffff f ffff"),
        (operator("GroupNorm", IMAGE, (4,), groups=2), "ffrr f ffrr"),
        (operator("PReLU", IMAGE, (4,)), "ffff f ffff"),
        (operator("ReduceMean", BOX, axis=(0, 2), keep_dims=True), "sfs -f-"),
        (operator("ReduceMax", BOX, axis=1), "frf ff"),
        (operator("ArgMax", BOX), "ffr ff"),
        (operator("CumSum", BOX, axis=1), "f-f f-f"),
        (operator("TopK", BOX, k=2), "ff- ff-"),
        (operator("Roll", BOX, shifts=(1,), axis=(0,)), "-ff -ff"),
        (operator("Tile", ROWS, multiples=(2, 2, 1)), "ff fff"),
        (operator("BroadcastTo", (4, 1), shape=BOX), "f- fff"),
        (operator("OneHot", ROWS, depth=8), "ff fff"),
        (operator("Shape", ROWS), "rr -"),
        (operator("Concat", ROWS, (2, 6)), "-f -f -f"),
        (operator("Concat", ROWS, ROWS), "ff ff ff"),
        (operator("Stack", ROWS, ROWS, axis=1), "ff ff f-f"),
        (operator("Unstack", BOX, axis=1), "f-f ff"),
        (operator("Split", ROWS, sizes=(2, 4), axis=1), "f- f-"),
        (operator("Slice", BOX, begin=(0, 0, 2), end=BOX, step=(1, 2, 1)), "f-- f--"),
        (operator("SliceUpdate", ROWS, (4, 2), begin=(0, 0), end=(4, 2)), "f- f- f-"),
        (operator("Pad", ROWS, paddings=((0, 0), (2, -2))), "f- f-"),
        (operator("InplaceAdd", ROWS, (2, 6), indices=(0, 3)), "-f -f -f"),
        (operator("Gather", BOX, (8,), axis=1), "fsf f fff"),
        (operator("GatherElements", BOX, (2, 8, 4), axis=1), "fs- ff- ff-"),
        (operator("Scatter", ROWS, (2, 6), (2, 6)), "ff -f -f ff"),
        (operator("IndexPut", ROWS, (8,), (8, 6)), "ff - -f ff"),
        (operator("Attention", *[IMAGE] * 3, (4, 8, 8)), "fff- ff-- ff-- ff- fff-"),
        (operator("RotaryEmbedding", IMAGE, (2, 1, 8, 8), (8, 8)), "fff- f-f- f- fff-"),
    ],
    ids=str,
)
def test_an_operator_offers_these_splits(info, expected):
    assert offered(info) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda n: operator("Conv", (2, 4, n), (6, 4, 3), stride=(2,), padding=((1, 1),)),
        lambda n: operator("Conv", (2, 4, n), (6, 4, 4), stride=(4,)),
        lambda n: operator("ConvTranspose", (2, 4, n), (4, 6, 2), stride=(2,)),
        lambda n: operator("MaxPool", (2, n), kernel_size=(3,), stride=(3,), ceil_mode=True),
        lambda n: operator("AdaptiveAvgPool", (n, n), output_size=(2,)),
        lambda n: operator("Resize", (2, n), shape=(2, 2 * n)),
        lambda n: operator("Einsum", (n, 4), (n, 4), equation="qd,kd->qk"),
        lambda n: operator("Slice", (64, n), begin=(0, 1), end=(n, n), step=(1, 2)),
        lambda n: operator("Slice", (n, n), begin=(0, n - 1), size=(n, 1)),
        lambda n: operator("Pad", (2, n), paddings=((0, n), (3, -1))),
        lambda n: operator("Concat", (n, 4), (1, 4)),
        lambda n: operator("Split", (n + 1, 4), sizes=(1, n)),
        lambda n: operator("Tile", (1, 4), multiples=(n, 2)),
        lambda n: operator("BroadcastTo", (1, n), shape=(n, n)),
        lambda n: operator("OneHot", (n,), depth=n),
        lambda n: operator("GatherElements", (n, 8), (n, n), axis=1),
        lambda n: operator("Attention", *[(2, n, 8)] * 3, (n, n), heads=2),
    ],
)
def test_a_dynamic_size_gives_the_shapes_of_both_its_ends(build):
    info = build(LENGTH)
    for end in (smallest, int):
        assert [tuple(map(end, shape)) for shape in info.outputs] == [*build(end(LENGTH)).outputs]
    assert offered(info) == offered(build(56))
