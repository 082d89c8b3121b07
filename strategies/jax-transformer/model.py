"""A decoder in plain JAX, with a scan over its layers. Running this writes `graph.json`."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp

import shardplan as sp
from shardplan.graph.writing import to_document

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 8, 4096, 32, 32_000, 16, 2048


def rms_norm(x, weight):
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)
    return normed.astype(x.dtype) * weight


def attention(weights, x):
    batch, length, width = x.shape
    q, k, v = ((x @ weights[w]).reshape(batch, length, HEADS, -1) for w in ("wq", "wk", "wv"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (width // HEADS) ** -0.5
    causal = jnp.tril(jnp.ones((length, length), bool))
    shares = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ weights["wo"]


def layer(x, weights):
    x += attention(weights["attn"], rms_norm(x, weights["attn_norm"]))
    hidden = jax.nn.gelu(rms_norm(x, weights["mlp_norm"]) @ weights["mlp"]["up"])
    return x + hidden @ weights["mlp"]["down"], None


def transformer(params, tokens, labels):
    x, _ = jax.lax.scan(layer, params["embed"][tokens], params["layers"])
    logits = rms_norm(x, params["norm"]) @ params["head"]
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(logs, labels[..., None], axis=-1).mean()


def weight(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def graph():
    layers = {
        "attn_norm": weight(LAYERS, WIDTH),
        "attn": {name: weight(LAYERS, WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")},
        "mlp_norm": weight(LAYERS, WIDTH),
        "mlp": {"up": weight(LAYERS, WIDTH, 4 * WIDTH), "down": weight(LAYERS, 4 * WIDTH, WIDTH)},
    }
    params = {
        "embed": weight(VOCABULARY, WIDTH),
        "layers": layers,
        "norm": weight(WIDTH),
        "head": weight(WIDTH, VOCABULARY),
    }
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32)
    return sp.from_jax(transformer, params, tokens, tokens)


if __name__ == "__main__":
    text = json.dumps(to_document(graph())).replace('{"name": ', '\n{"name": ').lstrip()
    Path(__file__).with_name("graph.json").write_text(text + "\n")
