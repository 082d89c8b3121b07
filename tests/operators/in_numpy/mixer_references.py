"""Recurrences, sparse attention and residual streams in numpy, one token at a time.

One that `decodes` starts from its states. The newest token takes a cache's last place.
"""

import numpy as np


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def causal_conv(x, weight, *others, decodes=False):
    taps = weight.shape[2]
    earlier = others[-1].mT if decodes else np.zeros((len(x), taps, x.shape[2]))
    padded, bias = np.concatenate([earlier[:, 1:], x], 1), sum(others[: len(others) - decodes])
    mixed = sum(padded[:, tap : tap + x.shape[1]] * weight[:, 0, tap] for tap in range(taps)) + bias
    return mixed * _sigmoid(mixed)


def _recurrence(query, key, value, decay, rate, matrix, erases):
    """All are by head. `matrix` is (batch, heads, width, value width)."""
    query, key = (x.repeat(value.shape[2] // x.shape[2], 2) for x in (query, key))
    matrix = matrix + np.zeros((len(key), key.shape[2], key.shape[3], value.shape[3]))
    read = []
    for token in range(value.shape[1]):
        matrix = matrix * np.exp(decay[:, token, :, None, None])
        held = np.einsum("bhk,bhkv->bhv", key[:, token], matrix) if erases else 0
        written = rate[:, token, :, None] * (value[:, token] - held)
        matrix = matrix + key[:, token, :, :, None] * written[:, :, None]
        read.append(np.einsum("bhk,bhkv->bhv", query[:, token], matrix))
    return np.stack(read, 1)


def gated_delta_rule(query, key, value, decay, rate, *others, key_heads, chunk=64, decodes=False):
    if len(others) > 1:
        decay = -np.exp(others[0]) * np.logaddexp(0, decay + others[1])
    query, key = (_heads(x, key_heads) for x in (query, key))
    query, key = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
    query, start = query / query.shape[3] ** 0.5, others[-1] if decodes else 0
    read = _recurrence(query, key, _heads(value, rate.shape[2]), decay, rate, start, erases=True)
    return read.reshape(value.shape)


def mamba2(c, b, x, step, log, bias, skip, start=0, *, key_heads, chunk=64, decodes=False):
    step, value = np.logaddexp(0, step + bias), _heads(x, len(log))
    query, key = _heads(c, key_heads), _heads(b, key_heads)
    read = _recurrence(query, key, value, -np.exp(log) * step, step, start, erases=False)
    return (read + skip[:, None] * value).reshape(x.shape)


def summaries(entries, gates, bias, weight):
    """One for each whole run of `ratio` tokens. Wide entries give their first half to the next."""
    (ratio, _), width = bias.shape, len(weight)
    runs = entries.shape[1] // ratio
    entries, gates = (
        x[:, : runs * ratio].reshape(len(x), runs, ratio, -1) for x in (entries, gates)
    )
    gates = gates + bias

    def with_the_run_before(x, fill):
        before = np.concatenate([np.full_like(x[:, :1], fill), x[:, :-1]], 1)
        return np.concatenate([before[..., :width], x[..., width:]], 2)

    if entries.shape[3] > width:
        entries, gates = with_the_run_before(entries, 0), with_the_run_before(gates, -np.inf)
    mean = (entries * _softmax(gates, 2)).sum(2)
    return mean / np.sqrt((mean**2).mean(-1, keepdims=True) + 1e-6) * weight


def _newest(cache, new):
    return np.concatenate([cache[:, :-1], new], 1)


def _are_earlier(places, count, ratio):
    """By query, which keys or summaries are complete."""
    return (np.arange(count) + 1) * ratio <= places[:, None] + 1


def indexer(query, keys, weights, *others, k, ratio=1, decodes=False, places=None):
    if decodes:
        keys = others[-2] if ratio > 1 else _newest(others[-1], keys)
    elif ratio > 1:
        keys = summaries(keys, *others)
    by_head = np.einsum("bqhw,bkw->bqhk", _heads(query, weights.shape[2]), keys)
    scores = (np.maximum(by_head, 0) * weights[..., None]).sum(2)
    places = np.arange(query.shape[1]) if places is None else places
    seen = decodes | _are_earlier(places, keys.shape[1], ratio)
    return np.argsort(np.where(seen, -scores, np.inf), kind="stable")[..., :k]


def are_chosen(chosen, count):
    return (chosen[..., None] == np.arange(count)).any(-2)


def compressed_attention(query, keys, sinks, *others, window, ratio=1, decodes=False, places=None):
    places = np.arange(query.shape[1]) if places is None else places
    states = others[-3 if ratio > 1 else -1 :] if decodes else ()
    keys = _newest(states[0], keys) if decodes else keys
    distance = places[:, None] - np.arange(keys.shape[1])
    seen = (decodes | (distance >= 0) & (distance < window)) & np.ones((len(keys), 1, 1), bool)
    if ratio > 1:
        short = states[1] if decodes else summaries(*others[:4])
        also = (decodes | _are_earlier(places, short.shape[1], ratio)) & np.ones_like(seen[..., :1])
        if len(others) - len(states) > 4:
            also = also & are_chosen(others[4], short.shape[1])
        keys, seen = np.concatenate([keys, short], 1), np.concatenate([seen, also], 2)
    scores = np.einsum("bqhw,bkw->bqhk", _heads(query, len(sinks)), keys) / keys.shape[2] ** 0.5
    weights = np.exp(scores) * seen[:, :, None]
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None]
    return np.einsum("bqhk,bkw->bqhw", weights, keys).reshape(query.shape)


def read_streams(x, logits, bias, scales, streams):
    logits = logits * np.repeat(scales, (streams, streams, streams**2)[: len(scales)]) + bias
    reading, writing, mixing = np.split(logits, [streams, 2 * streams], -1)
    read = (_sigmoid(reading)[..., None] * _heads(x, streams)).sum(2)
    if len(scales) == 1:
        return read
    mixing = np.exp(_heads(mixing, streams))
    for axis in (-1, -2) * 20:
        mixing /= mixing.sum(axis, keepdims=True)
    return [read, np.concatenate([2 * _sigmoid(writing), mixing.reshape(*x.shape[:2], -1)], -1)]


def write_streams(x, result, weights, streams):
    mixed = _heads(weights[..., streams:], streams).mT @ _heads(x, streams)
    return (mixed + weights[..., :streams, None] * result[:, :, None]).reshape(x.shape)


def place_images(x, images, places, add=False):
    placed = images[np.arange(len(x))[:, None], places]
    return np.where(places[..., None] < 0, x, placed + x * add)


def block_matmul(x, weight, blocks):
    by_block = x.reshape(*x.shape[:-1], blocks, -1), weight.reshape(blocks, -1, weight.shape[1])
    return np.einsum("...bk,bnk->...bn", *by_block).reshape(*x.shape[:-1], -1)


REFERENCES = {
    "BlockMatMul": block_matmul,
    "CausalConv": causal_conv,
    "CompressedAttention": compressed_attention,
    "GatedDeltaRule": gated_delta_rule,
    "Indexer": indexer,
    "Mamba2": mamba2,
    "PlaceImages": place_images,
    "ReadStreams": read_streams,
    "WriteStreams": write_streams,
}


def _on_own_heads(place, query, *others):
    own = {"key_heads": query.shape[2] // place.info.size_of("width")}
    return REFERENCES[place.info.type](query, *others, **place.info.attributes | own)


def _on_own_queries(place, *operands):
    own = {"places": place.indices(0, 1)}
    return REFERENCES[place.info.type](*operands, **place.info.attributes | own)


PROGRAMS = {
    "BlockMatMul": lambda place, x, weight: block_matmul(x, weight, x.shape[-1] // weight.shape[1]),
    "CompressedAttention": _on_own_queries,
    "GatedDeltaRule": _on_own_heads,
    "Indexer": _on_own_queries,
    "Mamba2": _on_own_heads,
}
