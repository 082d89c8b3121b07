"""JAX functions against JAX's own shapes and arithmetic."""

import json
import math
import runpy
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shardplan as sp
from shardplan.graph.writing import to_document
from tests.models import h100

pytestmark = pytest.mark.engine

GALLERY = Path(__file__).parents[3] / "strategies" / "jax-transformer"
VIEWS = ("Reshape", "Transpose", "Cast")


@pytest.fixture
def j(engine):
    jax = engine("jax")

    def array(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))

    return SimpleNamespace(jax=jax, np=jax.numpy, lax=jax.lax, nn=jax.nn, array=array)


def types(graph, without=()):
    return [node.info.type for node in graph.nodes if node.info.type not in without]


def parameters(graph):
    return {name: each.shape for name, each in graph.tensors.items() if each.parameter}


def rolled(j, x):
    return j.lax.fori_loop(0, 3, lambda i, y: y + j.lax.dynamic_slice_in_dim(x, i, 1), x)


def custom_gradient(j, x):
    function = j.jax.custom_vjp(j.np.tanh)
    function.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
    return j.jax.checkpoint(j.jax.jit(function))(x)


def dropout(j, x):
    key = j.jax.random.split(j.jax.random.key(0))[1]
    return j.np.where(j.jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


def constrained(j, x):
    mesh = j.jax.sharding.Mesh(j.jax.devices()[:1], "data")
    return j.lax.with_sharding_constraint(-x, j.jax.NamedSharding(mesh, j.jax.P("data")))


def pooled(j, x, start, function):
    return j.lax.reduce_window(x, start, function, (1, 2, 1), (1, 2, 1), "SAME")


# Of x (4, 8, 16) and ids (4, 8). Each gives these operators, besides views.
PRIMITIVES = {
    "Embedding": lambda j, x, ids: x.reshape(32, 16)[ids],
    "Embedding ": lambda j, x, ids: j.np.take(x.reshape(32, 16), ids, axis=0),
    "Gather": lambda j, x, ids: j.np.take(x, ids, axis=1),
    "Index": lambda j, x, ids: x[:, ids, ids],
    "Index ": lambda j, x, ids: x[ids, :, ids],
    "GatherElements": lambda j, x, ids: j.np.take_along_axis(x, ids[..., None], axis=-1),
    "BroadcastTo GatherElements": lambda j, x, ids: j.jax.vmap(lambda t, i: t[i])(x, ids),
    "IndexPut": lambda j, x, ids: x.at[ids].add(1.0),
    "BroadcastTo Scatter": lambda j, x, ids: j.jax.vmap(lambda t, i: t.at[i].add(1.0))(x, ids),
    "SliceUpdate": lambda j, x, ids: x.at[:, 2:4].set(0.0),
    "SliceUpdate ": lambda j, x, ids: j.lax.dynamic_update_slice(
        x, j.np.ones((4, 1, 16)), (0, 3, 0)
    ),
    "Slice": lambda j, x, ids: x[1, ::2],
    "Slice ": lambda j, x, ids: j.lax.dynamic_slice(x, (0, -3, 0), (4, 2, 16)),
    "Slice Add Slice Add Slice Add": lambda j, x, ids: rolled(j, x),
    "Neg Neg": lambda j, x, ids: j.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, -c[1]), (0, x)
    )[1],
    "Exp": lambda j, x, ids: j.lax.cond(True, j.np.exp, j.np.sin, x),
    "Pad Reverse": lambda j, x, ids: j.np.pad(x, ((0, 0), (1, 2), (0, 0)))[:, ::-1],
    "Split Concat": lambda j, x, ids: j.np.concatenate(j.np.split(x, [3], 1)[::-1], 1),
    "Unstack Stack Tile": lambda j, x, ids: j.np.tile(j.np.stack(j.np.unstack(x), 1), 2),
    "Sort": lambda j, x, ids: j.np.argsort(x),
    "TopK CumSum": lambda j, x, ids: j.lax.top_k(x, 2)[0].cumsum(1),
    "Pow ReduceMin ArgMax": lambda j, x, ids: (x**3).min(0).argmax(1),
    "MaxPool": lambda j, x, ids: pooled(j, x, -np.inf, j.lax.max),
    "AvgPool": lambda j, x, ids: pooled(j, x, 0.0, j.lax.add) / 2,
    "Tanh": lambda j, x, ids: custom_gradient(j, x),
    "Dropout": lambda j, x, ids: dropout(j, x),
    "Neg": lambda j, x, ids: constrained(j, x),
    "Where": lambda j, x, ids: j.np.where(j.np.tril(j.np.ones((8, 16), bool)), x, -np.inf),
    "Mul": lambda j, x, ids: x * np.arange(16.0),
}


@pytest.mark.parametrize("expected", PRIMITIVES)
def test_a_primitive_gives_its_operator_and_the_shape_that_jax_infers(j, expected):
    function, inputs = (
        partial(PRIMITIVES[expected], j),
        (j.array(4, 8, 16), j.array(4, 8, dtype="int32")),
    )
    graph, theirs = sp.from_jax(function, *inputs), j.jax.eval_shape(function, *inputs)
    assert types(graph, VIEWS) == expected.split()
    (ours,) = (graph.tensors[name] for name in graph.outputs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype.name)


def mean(x):
    return x.mean(-1, keepdims=True)


def flax_norm(j, x, w):
    wide = x.astype("float32")
    first = wide.mean(-1)
    variance = j.np.maximum(0, (wide * wide).mean(-1) - first**2)
    scale = j.lax.rsqrt(variance[..., None] + 1e-6) * w
    return ((x - first[..., None]) * scale + w).astype(x.dtype)


def picked(j, x, ids):
    return j.np.take_along_axis(x, ids[..., None], axis=-1)[..., 0]


def hot(j, x, ids):
    return j.nn.one_hot(ids, 16, dtype=x.dtype) * j.nn.log_softmax(x)


FORMULAS = {
    "Softmax": [
        lambda j, w, x, ids: j.nn.softmax(x),
        lambda j, w, x, ids: j.nn.softmax(x, axis=1),
        lambda j, w, x, ids: j.np.exp(x) / j.np.exp(x).sum(-1, keepdims=True),
    ],
    "LogSoftmax": [
        lambda j, w, x, ids: j.nn.log_softmax(x),
        lambda j, w, x, ids: x - j.nn.logsumexp(x, -1, keepdims=True),
    ],
    "CrossEntropy": [
        lambda j, w, x, ids: -picked(j, j.nn.log_softmax(x), ids).mean(),
        lambda j, w, x, ids: (-picked(j, j.nn.log_softmax(x.astype("float32")), ids)).mean(),
        lambda j, w, x, ids: (j.nn.logsumexp(x, -1) - picked(j, x, ids)).mean(),
        lambda j, w, x, ids: -hot(j, x, ids).sum(-1).mean(),
        lambda j, w, x, ids: -hot(j, x, ids).sum() / ids.size,
    ],
    "LayerNorm": [
        lambda j, w, x, ids: (x - mean(x)) / j.np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + w,
        lambda j, w, x, ids: w * (x - mean(x)) / j.np.sqrt(mean((x - mean(x)) ** 2) + 1e-5) + w,
        lambda j, w, x, ids: flax_norm(j, x, w),
    ],
    "RMSNorm": [
        lambda j, w, x, ids: x * j.lax.rsqrt(mean(x * x) + 1e-6) * w,
        lambda j, w, x, ids: w * x / j.np.sqrt(mean(j.np.square(x)) + 1e-6),
    ],
    "GeLU": [lambda j, w, x, ids: j.nn.gelu(x), lambda j, w, x, ids: j.nn.gelu(x, False)],
    "SiLU": [lambda j, w, x, ids: j.nn.silu(x)],
    "ReLU": [lambda j, w, x, ids: j.nn.relu(x)],
}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("type", "form"), [(type, n) for type, forms in FORMULAS.items() for n in range(len(forms))]
)
def test_a_formula_becomes_one_operator(j, type, form, dtype, batch):
    w, x = j.array(16, dtype=dtype), j.array(batch, 8, 16, dtype=dtype)
    graph = sp.from_jax(partial(FORMULAS[type][form], j), w, x, j.array(batch, 8, dtype="int32"))
    assert types(graph, ["Cast"]) == [type]


def test_a_formula_that_only_looks_alike_is_left_alone(j):
    def alike(y, x):
        return j.np.exp(x) / j.np.exp(y).sum(-1, keepdims=True), x * j.lax.rsqrt(mean(y * y) + 1)

    graph = sp.from_jax(alike, j.array(8, 16), j.array(8, 16))
    assert not {"Softmax", "RMSNorm"} & set(types(graph))


def test_a_loss_may_be_shifted_and_masked_but_learned_weights_on_it_stay(j):
    def loss(weights, x, ids, mask):
        terms = -picked(j, j.nn.log_softmax(x)[:, :-1], ids[:, 1:])
        return (terms * (mask if weights is None else weights)[:, 1:]).sum()

    inputs = j.array(4, 8, 16), j.array(4, 8, dtype="int32"), j.array(4, 8)
    assert "CrossEntropy" in types(sp.from_jax(loss, None, *inputs))
    assert "CrossEntropy" not in types(sp.from_jax(loss, j.array(4, 8), *inputs))


def convolution(j, x, w, groups=1):
    form = ("NHWC", "HWIO", "NHWC")
    return j.lax.conv_general_dilated(x, w, (2, 2), "VALID", None, None, form, groups)


@pytest.mark.parametrize(
    ("type", "function", "a", "b"),
    [
        ("MatMul", lambda j, a, b: a @ b.T, (4, 8, 16), (32, 16)),
        ("MatMul", lambda j, a, b: j.np.einsum("km,kn->mn", a, b), (16, 8), (16, 32)),
        ("BatchMatMul", lambda j, a, b: j.np.einsum("bqd,bkd->bqk", a, b), (4, 8, 16), (4, 32, 16)),
        ("Einsum", lambda j, a, b: j.np.einsum("bshd,hdm->bsm", a, b), (4, 8, 2, 16), (2, 16, 32)),
        (
            "Einsum",
            lambda j, a, b: j.np.einsum("bhqk,bkhd->bqhd", a, b),
            (4, 2, 8, 6),
            (4, 6, 2, 16),
        ),
        ("Conv", convolution, (4, 17, 17, 8), (3, 3, 8, 32)),
        ("Conv", partial(convolution, groups=2), (4, 17, 17, 8), (3, 3, 4, 32)),
        (
            "ConvTranspose",
            lambda j, x, w: j.lax.conv_transpose(x, w, (2, 2), "VALID"),
            (4, 8, 8, 16),
            (3, 3, 16, 32),
        ),
    ],
)
def test_a_product_does_the_arithmetic_that_xla_counts(j, type, function, a, b):
    function = partial(function, j)
    operands = [j.array(*shape, dtype="bfloat16") for shape in (a, b)]
    graph = sp.from_jax(function, *operands)
    assert types(graph, VIEWS) == [type]
    plan = sp.plan(graph, h100(1), inference=True)
    counted = j.jax.jit(function).lower(j.array(*a), j.array(*b)).cost_analysis()["flops"]
    assert plan.utilization * plan.step_seconds * 989e12 == pytest.approx(counted)


def stack(j, layers, scanned=True):
    def layer(x, weights):
        return x + j.nn.gelu(x @ weights["up"]) @ weights["down"], None

    def model(params, x):
        if scanned:
            return j.lax.scan(j.jax.checkpoint(layer), x, params["layers"])[0].mean()
        for weights in params["layers"]:
            x, _ = layer(x, weights)
        return x.mean()

    front = [layers] * scanned
    weights = {"up": j.array(*front, 1024, 4096), "down": j.array(*front, 4096, 1024)}
    params = {"layers": weights if scanned else [weights] * layers}
    return sp.from_jax(model, params, j.array(64, 1024))


def test_a_scan_is_the_unrolled_loop(j):
    scanned, unrolled = stack(j, 3), stack(j, 3, scanned=False)
    assert parameters(scanned) == parameters(unrolled)
    assert scanned.nodes == unrolled.nodes
    first, second = (sp.plan(graph, h100(4)) for graph in (scanned, unrolled))
    assert first.step_seconds == pytest.approx(second.step_seconds)
    assert first.parameter_count == 3 * 2 * 1024 * 4096


def test_a_stack_may_be_cast_read_whole_and_scanned_twice(j):
    def model(w, x):
        penalty = (w**2).sum()
        for reverse in (False, True):
            x, _ = j.lax.scan(lambda x, w: (x @ w, x), x, w.astype(x.dtype), reverse=reverse)
        return x.sum() + penalty

    graph = sp.from_jax(model, j.array(2, 8, 8), j.array(4, 8, dtype="bfloat16"))
    assert parameters(graph) == {"w.0": (8, 8), "w.1": (8, 8)}
    assert sp.plan(graph, h100(2)).trained_parameter_count == 128


def test_a_scan_tells_apart_what_is_fixed_carried_and_scanned(j):
    """It closes over two arrays, carries two, and returns one of those that it scans unchanged."""

    def traced(scan):
        def function(w, h, c, xs, ys):
            def step(carry, row):
                h, c = carry
                return (j.np.tanh(h @ w["a"] + row[0]), c @ w["b"] * row[1]), row[0]

            (h, c), same = scan(step, (h, c), (xs, ys))
            return h.sum() + c.sum() + same.sum()

        weights = {"a": j.array(8, 8), "b": j.array(6, 6)}
        inputs = j.array(4, 8), j.array(4, 6), j.array(3, 4, 8), j.array(3, 4, 6)
        return sp.from_jax(function, weights, *inputs)

    def loop(step, carry, rows):
        for row in zip(*map(j.np.unstack, rows), strict=True):
            carry, _ = step(carry, row)
        return carry, rows[0]

    def operators(graph):
        return Counter(str(node.info) for node in graph.nodes)

    assert operators(traced(j.lax.scan)) == operators(traced(loop))


def test_a_scan_under_a_gradient_has_its_backward_products(j):
    def score(w, x):
        def energy(x):
            return j.lax.scan(lambda h, _: (j.np.tanh(h @ w), None), x, length=3)[0].sum()

        return j.jax.grad(energy)(x)

    assert types(sp.from_jax(score, j.array(8, 8), j.array(4, 8))).count("MatMul") == 2 * 3


def test_a_scan_over_time_stacks_its_results(j):
    def model(w, xs):
        return j.lax.scan(lambda h, x: (j.np.tanh(h @ w + x),) * 2, j.np.zeros((4, 8)), xs)[1]

    graph = sp.from_jax(model, j.array(8, 8), j.array(5, 4, 8))
    assert Counter(types(graph)) == {"Unstack": 1, "MatMul": 5, "Add": 5, "Tanh": 5, "Stack": 1}


def test_names_come_from_the_tree_the_arguments_and_the_scopes(j):
    def model(params, batch, train):
        x = j.nn.relu(batch["x"] @ params["blocks"][0]["dense"]["kernel"]) @ params["out"]
        with j.jax.named_scope("head"):
            return j.np.einsum("bi,io->bo", x, params["last"]) if train else x

    w = j.array(8, 8)
    params = {"blocks": [{"dense": {"kernel": w}}], "out": w, "last": w}
    graph = sp.from_jax(model, params, {"x": j.array(4, 8)}, True)
    assert set(parameters(graph)) == {"blocks.0.dense.kernel", "out", "last"}
    assert graph.nodes[0].inputs[0] == "batch.x"
    names = [node.name for node in graph.nodes]
    assert names == ["blocks.0.dense", "blocks.0.relu", "out.matmul", "head"]


def test_one_array_is_tied_and_a_stopped_gradient_freezes(j):
    def model(params, ids):
        stop = j.lax.stop_gradient
        x = params["embed"][ids] @ stop(params["frozen"]) @ stop(params["both"]) @ params["both"]
        return (x @ params["head"].T).sum()

    table, square = j.np.zeros((32, 8)), j.array(8, 8)
    params = {"embed": table, "head": table, "frozen": square, "both": square}
    graph = sp.from_jax(model, params, j.array(4, dtype="int32"))
    assert not graph.tensors["frozen"].requires_grad
    plan = sp.plan(graph, h100(2))
    assert (plan.parameter_count, plan.trained_parameter_count) == (256 + 128, 256 + 64)


def test_attention_from_jax_plans_with_no_fallback(j):
    def model(w, x):
        q, k = (x @ w).reshape(4, 16, 4, 8), x.reshape(4, 16, 4, 8)[:, :, :2]
        return j.nn.dot_product_attention(q, k, k, is_causal=True).sum()

    graph = sp.from_jax(model, j.array(32, 32), j.array(4, 16, 32))
    (attention,) = (node.info for node in graph.nodes if node.info.type == "Attention")
    assert (
        attention.causal and attention.inputs[1] == (4, 2, 16, 8) and "Softmax" not in types(graph)
    )
    assert not sp.plan(graph, h100(4)).fallbacks


def test_an_unknown_primitive_runs_unsplit(j):
    graph = sp.from_jax(lambda w, x: j.lax.lgamma(x @ w), j.array(8, 8), j.array(4, 8))
    assert graph.nodes[-1].info.label == "lax.lgamma"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda j, w, x: x if x.sum() > 0 else -x, r"depends on data at .*test_jax.py:\d+.*where"),
        (lambda j, w, x: j.lax.cond(x.sum() > 0, abs, abs, x), r"cond at .*test_jax.py:\d+.*where"),
        (lambda j, w, x: j.lax.while_loop(lambda x: x.sum() > 0, abs, x), "while at .*lax.scan"),
        (lambda j, w, x: x[x > 0], r"values at .*test_jax.py:\d+.*masks"),
        (lambda j, w, x: j.lax.scan(lambda x, _: (-x, None), x, length=10**9), "limit of 10,000"),
        (lambda j, w, x: w @ x, r"contracting dimensions.*test_jax.py:\d+"),
    ],
)
def test_what_cannot_be_traced_names_the_place_and_the_remedy(j, function, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.from_jax(partial(function, j), j.array(8, 8), j.array(4, 8))


def test_the_gallerys_model_gives_its_saved_graph(j):
    model = runpy.run_path(str(GALLERY / "model.py"))
    graph = model["graph"]()
    saved = json.loads((GALLERY / "graph.json").read_text())
    assert json.loads(json.dumps(to_document(graph))) == saved
    layers, width, vocabulary = model["LAYERS"], model["WIDTH"], model["VOCABULARY"]
    expected = layers * (12 * width + 2) * width + (2 * vocabulary + 1) * width
    assert sum(map(math.prod, parameters(graph).values())) == expected
    assert "Unknown" not in types(graph)
