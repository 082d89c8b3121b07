"""A decoding step's operators in numpy. The whole ones take the long way, as training does."""

import numpy as np

from tests.operators.in_numpy.expert_references import expand_kv, in_parts
from tests.operators.in_numpy.mixer_references import are_chosen


def _softmax_sum(scores, values, sinks):
    weights = np.exp(scores)
    return weights / (weights.sum(-1, keepdims=True) + np.exp(sinks)) @ values


def _sinks_for(keys, sinks):
    return -np.inf if sinks is None else sinks.reshape(keys.shape[1], -1, 1)


def _unless_selected(selected, count):
    """What to add to the scores."""
    return 0 if selected is None else np.where(are_chosen(selected, count), 0, -1e4)


def _by_kv_head(x, cache):
    """One token's heads as (batch, KV heads, those in a group, width)."""
    return x.reshape(*cache.shape[:2], -1, cache.shape[3])


def _written(cache, new, at=-1):
    cache = cache.copy()
    cache[..., at, :] = new.reshape(cache[..., 0, :].shape)
    return cache


def cached_attention(query, key, value, keys, values, sinks=None, heads=None, bias=0):
    scores = _by_kv_head(query, keys) @ _written(keys, key).swapaxes(2, 3) / keys.shape[3] ** 0.5
    result = _softmax_sum(scores + bias, _written(values, value), _sinks_for(keys, sinks))
    return result.reshape(*query.shape[:-1], -1)


def latent_attention(query, latent, shared, weight, cache, selected=None, *, heads):
    """Every token's keys and values are made from its latent."""
    cache, rank = _written(cache, np.concatenate([latent, shared], -1)), latent.shape[2]
    value_width = (len(weight) - query.shape[2]) // heads + shared.shape[2]
    pair = expand_kv(cache[..., :rank] @ weight.T, cache[..., rank:], heads, value_width)
    keys, values = (each.reshape(*cache.shape[:2], heads, -1).swapaxes(1, 2) for each in pair)
    bias = 0 if selected is None else _unless_selected(selected, cache.shape[1])[:, None]
    return cached_attention(query, keys[:, :, -1], values[:, :, -1], keys, values, bias=bias)


def experts(x, weights, choices, up, down, *biases, own=None, transpose_b=True, **form):
    total, (up, down) = np.zeros(x.shape), (up.mT, down.mT) if transpose_b else (up, down)
    up_bias, down_bias = biases or [np.zeros(len(down))] * 2
    for at, expert in enumerate(range(len(down)) if own is None else own):
        parts = up.shape[2] // down.shape[1]
        gate, *linear = in_parts(x @ up[at] + up_bias[at], parts, form.get("interleaved"))
        share = (weights * (choices == expert)).sum(-1, keepdims=True)
        total += share * (
            (gate / (1 + np.exp(-gate)) * np.prod(linear, 0)) @ down[at] + down_bias[at]
        )
    return total


REFERENCES = {
    "CachedAttention": cached_attention,
    "Experts": experts,
    "LatentAttention": latent_attention,
}


def _own_part(place, cache, new, index):
    """Only the device that has the last place writes the new token."""
    is_last = place.indices(index, -2) == place.info.inputs[index][-2] - 1
    return _written(cache, new, is_last.argmax()) if is_last.any() else cache


def _exchanged(scores, finish, sinks=-np.inf):
    peak = yield np.maximum, scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak)
    sums = yield np.add, np.concatenate([finish(weights), weights.sum(-1, keepdims=True)], -1)
    return sums[..., :-1] / (sums[..., -1:] + np.exp(sinks - peak))


def _cached_attention(place, query, key, value, keys, values, sinks=None):
    keys, values = _own_part(place, keys, key, 3), _own_part(place, values, value, 4)
    scores = _by_kv_head(query, keys) @ keys.swapaxes(2, 3) / keys.shape[3] ** 0.5
    result = yield from _exchanged(
        scores, lambda weights: weights @ values, _sinks_for(keys, sinks)
    )
    return result.reshape(*query.shape[:-1], -1)


def _latent_attention(place, query, latent, shared, weight, cache, selected=None):
    """The weight goes into the query and the result."""
    cache, rank = _own_part(place, cache, np.concatenate([latent, shared], -1), 4), latent.shape[2]
    width = place.info.inputs[0][2] // place.info.heads
    query, plain = query.reshape(len(query), -1, width), width - shared.shape[2]
    to_keys, to_values = np.split(weight.reshape(query.shape[1], -1, rank), [plain], axis=1)
    absorbed = np.einsum("bhp,hpr->bhr", query[..., :plain], to_keys)
    scores = np.concatenate([absorbed, query[..., plain:]], -1) @ cache.swapaxes(1, 2) / width**0.5
    if selected is not None:
        scores += _unless_selected(selected, place.info.inputs[4][1])[..., place.indices(4, 1)]
    result = yield from _exchanged(
        scores, lambda weights: np.einsum("bhr,hvr->bhv", weights @ cache[..., :rank], to_values)
    )
    return result.reshape(len(query), 1, -1)


def _experts(place, *operands):
    """Of the devices that split an expert's features, one adds its last bias."""
    is_first = 0 in place.indices(4, 2 if place.info.transpose_b else 1)
    last = (each * is_first for each in operands[6:])
    return experts(*operands[:6], *last, own=place.indices(4, 0), **place.info.attributes)


PROGRAMS = {
    "CachedAttention": _cached_attention,
    "Experts": _experts,
    "LatentAttention": _latent_attention,
}
