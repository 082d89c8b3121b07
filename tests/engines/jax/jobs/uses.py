"""What a user does with `to_jax`, and with an exported module."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardplan as sp
from tests.docs.pages import bodies
from tests.engines.jax.jobs import models
from tests.engines.jax.jobs.training import assert_close, planned
from tests.models import h100

HOSTILE = ['"""); raise SystemExit #', "back\\slash {0} é", "it's"]


def _mlp(how=0, **request):
    fn, *shapes = models.mlp()
    plan = planned(sp.from_jax(fn, *shapes), how, **{"mesh": (2, 4)} | request)
    return fn, plan, models.filled(shapes)


def works_without_jit_and_for_any_argument():
    fn, plan, (params, x, y) = _mlp(freeze="down.*")
    sharded = sp.to_jax(plan, fn)
    assert_close(sharded(params, y=y, x=x), fn(params, x, y))
    both = (jax.grad(each, (0, 1, 2), has_aux=True)(params, x, y) for each in (sharded, fn))
    assert_close(*both)


def gives_each_gradient_whatever_was_asked_before():
    fn, plan, arguments = _mlp()
    sharded = jax.jit(sp.to_jax(plan, fn))
    for varied, wrap in ((0, jax.jit), (1, jax.jit), (0, jax.checkpoint)):
        both = (jax.jit(jax.grad(wrap(each), varied, has_aux=True)) for each in (sharded, fn))
        assert_close(*(each(*arguments) for each in both))


def works_under_the_callers_mesh():
    fn, plan, arguments = _mlp()
    sharded = sp.to_jax(plan, fn)
    with jax.set_mesh(sharded.mesh):
        found = jax.jit(jax.grad(sharded, has_aux=True))(*arguments)
    assert_close(found, jax.grad(fn, has_aux=True)(*arguments))


def runs_an_inference_plan_on_some_devices():
    fn, *shapes = models.attention()
    plan = planned(sp.from_jax(fn, *shapes), 0, 4, mesh=(1, 4), inference=True)
    sharded, arguments = sp.to_jax(plan, fn, devices=jax.devices()[4:]), models.filled(shapes)
    assert_close(found := sharded(*arguments), fn(*arguments))
    assert found[1].sharding.device_set == set(jax.devices()[4:])


def passes_flags_and_keys():
    def fn(params, batch, key, train):
        x = batch["x"] @ params
        noisy = jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x / 0.5, 0)
        return {"y": noisy if train else x, "train": train, "nothing": None}

    w, x = models.filled(models.shaped([(8, 16), (8, 8)]))
    sharded = sp.to_jax(
        planned(sp.from_jax(fn, w, {"x": x}, jax.random.key(0), True), 0, mesh=8), fn
    )
    for seed, train in enumerate((True, True, False)):
        ours, theirs = (f(w, {"x": x}, jax.random.key(seed), train) for f in (sharded, fn))
        assert_close(ours.pop("y"), theirs.pop("y"))
        assert ours == theirs


def takes_python_numbers_under_jit():
    def fn(params, x, temperature):
        return (jnp.tanh(x @ params["w"] / temperature) * params["scale"]).sum()

    w, x = models.filled(models.shaped([(8, 16), (8, 8)]))
    params = {"w": w, "scale": 0.3}
    sharded = sp.to_jax(planned(sp.from_jax(fn, params, x, 0.5), 0, mesh=(2, 4)), fn)
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 2)))(params, x, 2.0) for f in (sharded, fn)))


def runs_one_function_on_two_meshes():
    """JAX caches the derivative rule of softplus."""

    def fn(w, x):
        return jax.nn.softplus(x @ w).sum()

    w, x = models.filled(models.shaped([(8, 24), (8, 8)]))
    for mesh in ((2, 4), (4, 2)):
        sharded = sp.to_jax(planned(sp.from_jax(fn, w, x), 0, mesh=mesh), fn)
        assert_close(*(jax.jit(jax.grad(f))(w, x) for f in (sharded, fn)))


def ties_one_array_in_two_leaves():
    def fn(params, ids):
        return jnp.sin(params["embed"][ids] @ params["dense"] @ params["head"].T).sum()

    table, dense = models.filled(models.shaped([(16, 16)] * 2))
    params, ids = {"dense": dense, "embed": table, "head": table}, np.arange(8, dtype="int32")
    plan = planned(sp.from_jax(fn, params, ids), 0, mesh=(2, 4))
    assert plan.parameter_count == 512
    params["head"] = table + 1  # as after a step, since each leaf gets its own gradient
    assert_close(*(jax.jit(jax.value_and_grad(f))(params, ids) for f in (sp.to_jax(plan, fn), fn)))


def casts_and_reads_a_stack_whole():
    def fn(w, x):
        y, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w.astype(x.dtype))
        return y.sum() + (w.astype(x.dtype) ** 2).sum()

    w, x = models.filled([models.shaped((3, 8, 8), "float16"), models.shaped((8, 8))])
    sharded = sp.to_jax(planned(sp.from_jax(fn, w, x), 0, mesh=(2, 4)), fn)
    assert_close(*(jax.jit(jax.value_and_grad(f))(w, x) for f in (sharded, fn)), 2e-3)


def computes_in_the_plans_precision():
    fn, plan, arguments = _mlp(precision="bf16-mixed")
    both = [jax.jit(jax.value_and_grad(f, has_aux=True)) for f in (sp.to_jax(plan, fn), fn)]
    matmuls = re.findall(r"stablehlo.dot_general .* : (.*)", both[0].lower(*arguments).as_text())
    assert len(matmuls) == 5
    assert not [each for each in matmuls if "f32" in each]
    assert_close(*(each(*arguments) for each in both), 0.05)


def gathers_weights_again_instead_of_keeping_them():
    fn, plan, arguments = _mlp("solved", mesh=8, zero=3, pins={"down": [[8, 1], [1, 1]]})
    _, pull = jax.eval_shape(lambda *own: jax.vjp(sp.to_jax(plan, fn), *own), *arguments)
    kept = {each.shape[1:] for each in jax.tree.leaves(pull)}
    assert (32, 8) not in kept
    assert kept & {(4, 8), (32, 1)}


class _Moments(NamedTuple):
    count: object
    mu: object
    rows: object


def gives_the_shardings_of_any_state():
    fn, plan, (params, *inputs) = _mlp("solved", zero=1)
    rows = jax.tree.map(lambda each: each.sum(-1), params)
    state = (_Moments(0, params, rows), {"masked": {"up": params["up"], "down": ()}})
    lies = sp.to_jax(plan, fn).shardings(params, *inputs, state=state)
    assert lies.state[0].mu == lies.params
    assert lies.state[1]["masked"]["up"] == lies.params["up"]
    assert all(each.is_fully_replicated for each in jax.tree.leaves(lies.state[0][::2]))
    assert np.prod(lies.params["up"]["w"].shard_shape((16, 32))) == 16 * 32 // 8
    for rank, device in enumerate(jax.devices()):
        own = lies.inputs[0].devices_indices_map((24, 16))[device]
        np.testing.assert_array_equal(inputs[0][own], inputs[0][plan.share("x", rank)])


def refuses_what_the_plan_was_not_made_for():
    fn, plan, (params, x, y) = _mlp()

    def other(params, x, y):
        return fn(params, jnp.tanh(x), y)

    narrow = params | {"down": {"w": np.ones((32, 1), "float32"), "b": params["down"]["b"]}}
    for message, use in {
        "for 8 devices, but there are 2": lambda: sp.to_jax(plan, fn, devices=jax.devices()[:2]),
        "devices is 8; give JAX's": lambda: sp.to_jax(plan, fn, devices=8),
        "more than once": lambda: sp.to_jax(plan, fn, devices=jax.devices()[:4] * 2),
        "a plan and a function, not a dict": lambda: sp.to_jax(plan, params),
        "a function is not a plan": lambda: sp.to_jax(fn, plan),
        "x is an input in the plan, .* Tanh": lambda: sp.to_jax(plan, other)(params, x, y),
        r"x has shape \(8, 16\), but \(24, 16\)": lambda: sp.to_jax(plan, fn)(params, x[:8], y[:8]),
        r"down.w has shape \(32, 1\)": lambda: jax.jit(sp.to_jax(plan, fn))(narrow, x, y),
        "parameter spare, which": lambda: sp.to_jax(plan, fn)(params | {"spare": x}, x, y),
        "unexpected keyword argument 'z'": lambda: sp.to_jax(plan, fn)(params, x, y, z=1),
    }.items():
        with pytest.raises(sp.ShardplanError, match=message):
            use()


def runs_a_plan_made_without_the_target_or_names_what_it_cannot():
    def fn(w, x):
        return jnp.sin(x @ w)

    w, x = models.filled(models.shaped([(16, 10), (8, 16)]))
    graph = sp.from_jax(fn, w, x)
    even = sp.plan(graph, h100(8), mesh=8, zero=0, pins={"w.matmul": [[8, 1], [1, 1]]})
    assert_close(sp.to_jax(even, fn)(w, x), fn(w, x))
    uneven = sp.plan(graph, h100(8), mesh=8, allow_uneven=True, pins={"w.matmul": [[1, 1], [1, 8]]})
    with pytest.raises(sp.ShardplanError, match=r'split w, w.matmul.*target="jax"'):
        sp.to_jax(uneven, fn)


def hostile_plan():
    def fn(params, x):
        x, _ = jax.lax.scan(lambda x, w: (x @ w, None), x, params["layers"])
        return x @ params[HOSTILE[0]] @ params[HOSTILE[1]] @ params[HOSTILE[2]]

    params = models.shaped({"layers": (3, 16, 16)} | dict.fromkeys(HOSTILE, (16, 16)))
    graph = sp.from_jax(fn, params, models.shaped((8, 16)))
    pins = {"layers.?": [2, 1], "x": [8, 1]}
    return planned(graph, 1, mesh={"data": 2, "model": 4}, pins=pins)


def runs_an_exported_module(text, plan):
    exec(text, module := {})
    mesh = module["mesh"]()
    assert dict(mesh.shape) == {"data": 2, "model": 4}
    params = models.shaped({"layers": (3, 16, 16)} | dict.fromkeys(HOSTILE, (16, 16)))
    lies = module["shardings"](mesh, params)
    lies |= module["shardings"](mesh, {"x": 0}, module["INPUTS"])
    whole = np.arange(3 * 256).reshape(3, 16, 16)
    arrays = {"layers": whole, "x": whole[0, :8]} | dict.fromkeys(HOSTILE, whole[0])
    for name, array in jax.device_put(arrays, lies).items():
        for shard in array.addressable_shards:
            index = plan.share("layers.0" if name == "layers" else name, shard.device.id)
            np.testing.assert_array_equal(shard.data, arrays[name][..., *index])
    states = module["shardings"](mesh, params, module["PARAMETERS"] | module["STATE"])
    assert any(states[name].spec != lies[name].spec for name in params)
    with pytest.raises(ValueError, match="for 8 devices, but there are 2"):
        module["mesh"](jax.devices()[:2])


def runs_the_manuals_training_step():
    exec(bodies("docs/guides/jax.md", "python")[0], names := {})
    assert names["plan"].collectives
    assert names["losses"] == sorted(names["losses"], reverse=True)
    assert names["losses"][-1] < names["losses"][0]


def keeps_no_scores(splits):
    """The sequence is long enough to run in blocks, which don't divide its halves."""

    def fn(w, x):
        q = (x @ w).reshape(2, 2054, 4, 2)
        return jnp.square(
            jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:], is_causal=True)
        ).sum()

    w, x = jnp.eye(8) / 2, jax.random.normal(jax.random.key(0), (2, 2054, 8))
    graph = sp.from_jax(fn, w, x)
    (name,) = (node.name for node in graph.nodes if node.info.type == "Attention")
    plan = sp.plan(graph, h100(8), mesh=(2, 2, 2), pins={name: splits}, target="jax")
    sharded = sp.to_jax(plan, fn)
    assert_close(jax.jit(jax.grad(sharded))(w, x), jax.grad(fn)(w, x))
    kept = jax.eval_shape(lambda w: jax.vjp(lambda w: sharded(w, x), w)[1], w)
    return max(each.size for each in jax.tree.leaves(kept))
