"""Small functions that each use one thing of JAX's, under random plans."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shardplan as sp
from tests.engines.jax.jobs import compiled, models
from tests.engines.jax.jobs.training import assert_close, planned


@jax.custom_vjp
def _clipped_gradient(x, w):
    return jnp.tanh(x @ w)


def _clipped_backward(kept, gradient):
    x, w = kept
    return jnp.clip(gradient @ w.T, -0.1, 0.1), 3 * jnp.einsum("bsi,bso->io", x, gradient)


_clipped_gradient.defvjp(lambda x, w: (jnp.tanh(x @ w), (x, w)), _clipped_backward)


@jax.custom_jvp
def _steeper(x):
    return jnp.sin(x)


_steeper.defjvps(lambda tangent, _, x: 5 * tangent * x)


@jax.custom_vjp
def _looping_backward(x):
    return x * 2


def _halved_until_small(_, gradient):
    return (lax.while_loop(lambda g: jnp.abs(g).max() > 0.5, lambda g: g / 2, gradient),)


_looping_backward.defvjp(lambda x: (x * 2, None), _halved_until_small)


def _convolved(x, w, ids, groups=1):
    kernel = w.reshape(2, 2, -1, 16)[:, :, : 4 // groups]
    form = ("NHWC", "HWIO", "NHWC")
    image = x.reshape(4, 8, 4, 4)
    return lax.conv_general_dilated(image, kernel, (2, 1), "SAME", None, None, form, groups)


def _pooled(x, start, function):
    return lax.reduce_window(x, start, function, (1, 2, 1), (1, 2, 1), "SAME")


def _masked_loss(x, w, ids):
    logs = jax.nn.log_softmax(x @ w)[:, :-1]
    terms = -(jax.nn.one_hot(ids[:, 1:], 16) * logs).sum(-1)
    mask = ids[:, 1:] > 3
    return jnp.where(mask, terms, 0).sum() / mask.sum()


def _over_time(x, w, ids):
    def step(h, x):
        return (jnp.tanh(h @ w + x),) * 2

    return lax.scan(step, jnp.zeros((8, 16)), x, reverse=True)[1]


def _constrained(x, w, ids):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    return lax.optimization_barrier(
        lax.with_sharding_constraint(x @ w, jax.NamedSharding(mesh, jax.P()))
    )


def _grouped_attention(x, w, ids):
    q, k = (x @ w).reshape(4, 8, 4, 4), x.reshape(4, 8, 4, 4)[:, :, :2]
    return jax.nn.dot_product_attention(q, k, k, is_causal=True)


def _masked_attention(x, w, ids):
    q, k = (x @ w).reshape(4, 8, 4, 4), x.reshape(4, 8, 4, 4)
    mask = (ids > 2)[:, None, None] | jnp.eye(8, dtype=bool)
    biased = jax.nn.dot_product_attention(q, k, q, w[:8, :8], mask, scale=0.3, is_causal=True)
    return biased, jax.nn.dot_product_attention(q, k, k, local_window_size=(2, 0))


# Of x (4, 8, 16), w (16, 16) and ids (4, 8). The first two are parameters.
FORMS = {
    "lookups": lambda x, w, ids: (w[ids - 8], jnp.take(x, ids % 8, axis=1), x[:, ids % 8, ids]),
    "lookups out of range": lambda x, w, ids: (
        jnp.take(w, 2 * ids - 3, axis=0, fill_value=7),
        jnp.take(w, 2 * ids - 3, axis=0, mode="clip"),
    ),
    "gather by element": lambda x, w, ids: jnp.take_along_axis(x, ids[..., None], -1),
    "writes": lambda x, w, ids: (x.at[ids[0] % 4].add(1.0), x.at[:, 2:4].set(w[:2])),
    "windows": lambda x, w, ids: (
        jnp.pad(x, ((0, 0), (1, 2), (0, 0)))[:, ::-1],
        lax.dynamic_slice(x, (0, 3, 0), (4, 2, 16)),
        x[1, ::2],
    ),
    "parts": lambda x, w, ids: (
        jnp.concatenate(jnp.split(x, [3], 1)[::-1], 1),
        jnp.concatenate(jnp.split(x, 2, 2)[::-1], 2),
        jnp.tile(jnp.stack(jnp.unstack(x), 1), 2),
    ),
    "pools": lambda x, w, ids: (_pooled(x, -np.inf, lax.max), _pooled(x @ w, 0.0, lax.add) / 2),
    "convolution": _convolved,
    "grouped convolution": lambda x, w, ids: _convolved(x, w, ids, 2),
    "einsum": lambda x, w, ids: jnp.einsum(
        "bshd,hdm->msb", x.reshape(4, 8, 4, 4), w.reshape(4, 4, 16)
    ),
    "custom jvp": lambda x, w, ids: _steeper(x @ w),
    "scan over time": _over_time,
    "constraints": _constrained,
    "no rule": lambda x, w, ids: lax.lgamma(jnp.exp(x @ w)),
    "extremes with ties": lambda x, w, ids: (jnp.maximum(x, 0.2).min(1), x.argmax(2), x.prod(0)),
    "ranks": lambda x, w, ids: (jnp.sort(x), lax.top_k(x, 2)[0].cumsum(1), lax.cummax(x, 2)),
    "mapped indexing": lambda x, w, ids: (
        jax.vmap(lambda t, i: t[i])(x, ids % 8),
        jax.vmap(lambda t, i: t.at[i].add(1.0))(x, ids % 8),
    ),
    "custom vjp": lambda x, w, ids: jax.checkpoint(_clipped_gradient)(x, w) * x,
    "custom vjp with a loop": lambda x, w, ids: _looping_backward(x @ w),
    "masked loss": _masked_loss,
    "grouped attention": _grouped_attention,
    "masked attention": _masked_attention,
    "one tensor twice": lambda x, w, ids: x @ x.swapaxes(1, 2) + (w @ w.T)[:8, :8],
    "stopped gradient": lambda x, w, ids: x @ lax.stop_gradient(w).T + lax.stop_gradient(x**2),
    "loops and branches": lambda x, w, ids: lax.fori_loop(
        0, 2, lambda i, y: lax.cond(i > 0, jnp.sin, lambda z: z @ w, y), x
    ),
    "other types": lambda x, w, ids: (
        jnp.abs(jnp.fft.rfft(x @ w)),
        lax.bitcast_convert_type(x, "int32") + ids[..., None],
        x.astype("bfloat16").astype("float32") * x,
    ),
    "frozen weights in a closure": lambda x, w, ids: (
        x @ w @ np.sin(np.arange(2.0**16)).reshape(16, -1)
    ),
    "choice by platform": lambda x, w, ids: lax.platform_dependent(
        x @ w, cuda=jnp.sin, default=jnp.cos
    ),
    "places that data chooses": lambda x, w, ids: (
        jax.ops.segment_sum(x.reshape(32, 16), ids.ravel(), 16),
        lax.dynamic_slice_in_dim(x, ids[0, 0] % 4, 2, 1),
    ),
    "linear algebra": lambda x, w, ids: jnp.linalg.solve(w + 4 * jnp.eye(16), x[0].T),
    "constants and sources": lambda x, w, ids: (x @ w, w, ids, jnp.arange(8.0), x[:0], "text"),
}


def _both_passes(fn, params, ids):
    """Its arrays, and the gradients that follow from some for each of them."""

    def arrays(params):
        leaves = [each for each in jax.tree.leaves(fn(params, ids)) if hasattr(each, "shape")]
        return [each for each in leaves if jnp.issubdtype(each.dtype, jnp.floating)], leaves

    real, pull, leaves = jax.vjp(arrays, params, has_aux=True)
    return leaves, pull([jnp.cos(each) for each in real])


def matches_one_device(name, seed, mesh):
    """Returns the collectives that it issues, and those of its plan."""

    def fn(params, ids):
        return FORMS[name](*params, ids)

    shapes = models.shaped([(4, 8, 16), (16, 16)]), models.shaped((4, 8), "int32")
    with warnings.catch_warnings(action="ignore"):
        plan = planned(sp.from_jax(fn, *shapes), seed, mesh=mesh)
    sharded, arguments = sp.to_jax(plan, fn), models.filled(shapes)
    lies = sharded.shardings(*arguments)
    jitted = jax.jit(partial(_both_passes, sharded), in_shardings=(lies.params, *lies.inputs))
    run, issued = compiled.with_collectives(jitted.lower(*arguments), plan.mesh)
    assert_close(run(*arguments), jax.jit(partial(_both_passes, fn))(*arguments))
    return issued, plan
