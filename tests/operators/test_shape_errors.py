"""The families on images and arrays refuse bad shapes with the sizes and a remedy."""

import re

import pytest

import shardplan as sp
from shardplan.sizes import Range, dynamic

IMAGE, FILTERS, ROWS = (2, 4, 8, 8), (6, 4, 3, 3), (4, 6)


@pytest.mark.parametrize(
    ("type", "inputs", "options", "message"),
    [
        ("Sub", [ROWS], {"scalars": (1, None, 2)}, "scalars=(1.0, None, 2.0); give 2 entries"),
        ("Sub", [ROWS], {"scalars": (float("inf"), None)}, "finite numbers"),
        ("Add", [], {"scalars": (1, 2)}, "None for each input, at least one"),
        ("Where", [ROWS, ROWS], {"scalars": (1, None, None)}, "the condition must be an input"),
        ("Dropout", [ROWS], {"p": 2}, "p=2.0; give a probability"),
        ("Tril", [(4,)], {}, "(4,) needs two dimensions"),
        ("PReLU", [IMAGE, (8,)], {}, "weight of shape (4,) or (1,), not (8,)"),
        ("Linear", [ROWS, (6, 4)], {}, "(4, 6) and weight (6, 4) needs x of (..., in)"),
        ("Linear", [ROWS, (8, 6), (6,)], {}, "bias of shape (8,), not (6,)"),
        ("Addmm", [(6,), ROWS, ROWS], {}, "can't multiply (4, 6) by (4, 6)"),
        ("Addmm", [(4,), ROWS, (6, 8)], {}, "broadcasts to (4, 8), not (4,)"),
        ("Einsum", [ROWS, ROWS], {"equation": "ij,jk->ik"}, "gives j sizes 6 and 4"),
        ("Einsum", [ROWS], {"equation": "ii"}, "gives i sizes 4 and 6"),
        ("Einsum", [ROWS], {"equation": "ijk->i"}, "names (4, 6) 'ijk'; give a letter for each"),
        ("Einsum", [ROWS], {"equation": "ij->ik"}, "can't give 'ik'"),
        ("Einsum", [ROWS], {"equation": "ij,jk"}, "write a term for each input"),
        ("Einsum", [ROWS] * 3, {"equation": "ij,ij,ij"}, "takes 1 to 2 inputs (a, b), not 3"),
        ("Conv", [IMAGE, (6, 3, 3, 3)], {}, "has 4 channels, but weight (6, 3, 3, 3)"),
        ("Conv", [IMAGE, FILTERS], {"group": 4}, "group=4; it must divide both 4 and 6"),
        ("Conv1D", [IMAGE, FILTERS], {}, "needs 3 dimensions in each"),
        ("Conv", [IMAGE, FILTERS], {"stride": (2,)}, "stride=(2,); give 2 entries"),
        ("Conv", [IMAGE, FILTERS], {"stride": (0, 1)}, "stride (0, 1) and dilation (1, 1); give"),
        ("Conv", [IMAGE, FILTERS], {"dilation": (1, 4)}, "window of 9 in size 8 padded by (0, 0)"),
        ("ConvTranspose", [IMAGE, FILTERS], {}, "with group=1 takes 6"),
        ("ConvTranspose", [(1, 2, 2), (2, 2, 1)], {"padding": [(1, 1)]}, "(1, 1) from size 2"),
        ("MaxPool", [ROWS], {"kernel_size": (2, 2, 2)}, "for 1 to 2 dimensions"),
        ("AvgPool", [ROWS], {}, "needs the attribute 'kernel_size'"),
        ("AdaptiveAvgPool", [ROWS], {"output_size": (0,)}, "output_size=(0,); give positive"),
        ("Resize", [ROWS], {"shape": (8,)}, "(4, 6) has shape=(8,); give 2 entries"),
        ("BatchNorm", [IMAGE, (4,), (8,)], {}, "vectors of shape (4,), not (4,) and (8,)"),
        ("BatchNorm", [(4,)], {}, "(4,) needs (batch, channels, ...)"),
        ("BatchNormAddReLU", [IMAGE, (4,)], {}, "needs a residual like it, not (4,)"),
        ("GroupNorm", [IMAGE], {"groups": 3}, "4 channels into 3 groups"),
        ("ReduceSum", [ROWS], {"axis": (1, -1)}, "axis=(1, -1); list each axis once"),
        ("ArgMax", [ROWS], {"axis": 2}, "(4, 6) has no axis 2"),
        ("TopK", [ROWS], {"k": 7}, "k=7; use 1 to 6"),
        ("Roll", [ROWS], {"shifts": (1, 2), "axis": (0,)}, "give a shift for each axis"),
        ("Tile", [ROWS], {"multiples": (0, 1)}, "multiples=(0, 1); make them positive"),
        ("BroadcastTo", [ROWS], {"shape": (6,)}, "can't make (4, 6) into (6,)"),
        ("OneHot", [ROWS], {"depth": 0}, "depth=0"),
        ("OneHot", [ROWS], {"depth": 3, "axis": 3}, "can't add axis 3; use -3 to 2"),
        ("Shape", [()], {}, "Shape of () would be empty"),
        ("Concat", [ROWS, (4, 5)], {}, "can't join (4, 6) and (4, 5) along axis 0"),
        ("Concat", [], {}, "has no inputs"),
        ("Stack", [ROWS, (5, 6)], {}, "(4, 6) and (5, 6) along axis 0; make the shapes equal"),
        ("Unstack", [(dynamic(Range("n", 1, 4)), 2)], {}, "into n parts; use an axis of fixed"),
        ("Split", [ROWS], {"sizes": (1, 2)}, "size 4 into 2 parts of (1, 2)"),
        ("Split", [ROWS], {}, "or give sizes"),
        ("Slice", [ROWS], {"begin": (0, 2), "end": (4, 7)}, "can't take 2:7:1 of size 6"),
        ("Slice", [ROWS], {"begin": (0, 2)}, "end=(); give 2 entries"),
        ("Slice", [(4,)], {"begin": (0,), "end": (2,), "size": (2,)}, "give only one"),
        ("SliceUpdate", [(4,), (3,)], {"begin": (0,), "end": (2,)}, "shape (2,), not (3,)"),
        ("Pad", [ROWS], {"paddings": ((0, 0), (-3, -3))}, "leaves (4, 0); crop less"),
        ("InplaceAdd", [ROWS, (1, 6)], {"indices": (4,)}, "indices=(4,); use 0 to 3"),
        ("InplaceAdd", [ROWS, (1, 6)], {"indices": (0, 1)}, "shape (2, 6), not (1, 6)"),
        ("Index", [ROWS, (2,), (2,)], {}, "has bfloat16 indices; make them int64"),
        ("Index", [ROWS, (4,)], {"dtype": ["bf16", "bool"]}, "has bool indices"),
        ("Index", [ROWS, (2,), (3,)], {"dtype": "int64"}, "(2,) and (3,) can't broadcast"),
        ("Index", [(4,), (2,), (2,)], {"dtype": "int64"}, "give fewer index tensors"),
        ("GatherElements", [ROWS, (2, 7)], {}, "(4, 6) and (2, 7) needs one rank, and indices no"),
        ("Scatter", [ROWS, (2, 6), (1, 6)], {}, "(2, 6) and (1, 6) needs one rank"),
        ("IndexPut", [ROWS, (2,), (3, 6)], {}, "broadcast to (2, 6), not (3, 6)"),
        (
            "Attention",
            [*[IMAGE] * 3, (3, 8, 8)],
            {},
            "(3, 8, 8); it must broadcast to (2, 4, 8, 8)",
        ),
        ("Attention", [IMAGE, IMAGE, (2, 4, 6, 8)], {}, "a value for each key"),
        ("RotaryEmbedding", [IMAGE, (4, 8, 8), (8, 8)], {}, "broadcasts to (2, 1, 8, 8)"),
    ],
)
def test_a_bad_shape_is_refused(type, inputs, options, message):
    with pytest.raises(sp.ShardplanError, match=re.escape(message)):
        sp.operator_info(type, inputs, **options)
