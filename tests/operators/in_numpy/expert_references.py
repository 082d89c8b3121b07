"""Mixtures of experts and latent attention in numpy: on whole tensors, and on a device's shards."""

import math

import numpy as np


def router(logits, k, scoring="softmax", normalize=True):
    scores = np.exp(logits)
    scores = scores / (scores.sum(-1, keepdims=True) if scoring == "softmax" else 1 + scores)
    if scoring == "sqrtsoftplus":
        scores = np.sqrt(np.logaddexp(0, logits))
    choices = np.argsort(-scores)[..., :k]
    best = np.take_along_axis(scores, choices, -1)
    return [best / best.sum(-1, keepdims=True) if normalize else best, choices]


def dealt(x, weights, choices, shards):
    """Sort each round's choices by expert, and deal them out to the shards' slots in that order."""
    *outer, _, k = choices.shape
    size = math.lcm(shards, k)
    origins = np.argsort(choices.reshape(*outer, -1, size), kind="stable")
    rows = x.repeat(k, axis=-2).reshape(*outer, -1, size, x.shape[-1])

    def by_expert(values):
        values = values.reshape(*outer, -1, shards, size // shards, *values.shape[origins.ndim :])
        values = np.moveaxis(values, len(outer) + 1, 0)
        return values.reshape(shards, *outer, -1, *values.shape[origins.ndim + 1 :])

    return [
        by_expert(np.take_along_axis(rows, origins[..., None], -2)),
        by_expert(np.take_along_axis(weights.reshape(origins.shape), origins, -1)),
        by_expert(origins),
    ]


def dispatch(x, weights, choices, experts):
    return dealt(x, weights, choices, math.gcd(experts, math.prod(choices.shape[-2:])))


def combine(rows, weights, origins, k, shards=None):
    shards = shards or len(rows)
    size, slots = math.lcm(shards, k), rows.shape[-2]
    total = np.zeros((*rows.shape[1:-2], shards * slots // k, rows.shape[-1]))
    for at in np.ndindex(origins.shape):
        token = (at[-1] // (size // shards) * size + origins[at]) // k
        total[(*at[1:-1], token)] += weights[at] * rows[at]
    return total


def in_parts(x, count, interleaved):
    return [x[..., part::count] for part in range(count)] if interleaved else np.split(x, count, -1)


def grouped_matmul(rows, weight, bias=None, output_num=1, transpose_b=True, interleaved=False, **_):
    """With each expert's slots holding its own rows, as they do under an even load."""
    result = np.einsum("e...k,enk->e...n", rows, weight if transpose_b else weight.mT)
    if bias is not None:
        result = result + bias.reshape(len(bias), *[1] * (rows.ndim - 2), -1)
    return in_parts(result, output_num, interleaved)


def expand_kv(pairs, shared, heads, value_width):
    pairs = pairs.reshape(*pairs.shape[:2], heads, -1)
    keys = np.concatenate([pairs[..., :-value_width], shared[:, :, None].repeat(heads, 2)], -1)
    return [each.reshape(*shared.shape[:2], -1) for each in (keys, pairs[..., -value_width:])]


REFERENCES = {
    "Combine": combine,
    "Dispatch": dispatch,
    "ExpandKV": expand_kv,
    "GroupedMatMul": grouped_matmul,
    "Router": router,
}


def _dispatch(place, *operands):
    return [each[place.output[0].ravel()] for each in dealt(*operands, place.info.outputs[0][0])]


def _expand_kv(place, pairs, shared):
    heads = place.info.heads * pairs.shape[2] // place.info.inputs[0][2]
    return expand_kv(pairs, shared, heads, place.info.value_width)


def _grouped_matmul(place, rows, weight, *bias):
    own = (each * (0 in place.indices(0, -1)) for each in bias)
    return grouped_matmul(rows, weight, *own, **place.info.attributes)


PROGRAMS = {
    "GroupedMatMul": _grouped_matmul,
    "Combine": lambda place, *operands: combine(*operands, place.info.k, place.info.inputs[0][0]),
    "Dispatch": _dispatch,
    "ExpandKV": _expand_kv,
}
