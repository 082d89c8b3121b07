"""What each operator computes on whole tensors, in plain numpy, from its textbook definition."""

import numpy as np

from tests.operators.in_numpy import (
    array_references,
    elementwise_references,
    expert_references,
    image_references,
    mixer_references,
    serving_references,
)


def matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def cross_entropy(logits, labels):
    return -np.log(np.take_along_axis(softmax(logits), labels[..., None], -1)).mean()


def rms_norm(x, weight=1, bias=0, *, heads=1, epsilon=1e-5):
    rows = x.reshape(*x.shape[:-1], heads, -1)
    scaled = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + epsilon)
    return (scaled * weight + bias).reshape(x.shape)


def layer_norm(x, *vectors, **attributes):
    heads = attributes.get("heads", 1)
    rows = x.reshape(*x.shape[:-1], heads, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    return rms_norm(centred.reshape(x.shape), *vectors, **attributes)


def unpack_heads(x, width):
    """From (batch, length, heads x width) to (batch, heads, length, width)."""
    return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def pack_heads(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def visible(queries, keys, window=None, chunked=False):
    """The causal mask. The last query sees the last key, as when earlier keys are cached."""
    places = np.arange(keys - queries, keys)[:, None]
    distance = places - np.arange(keys)
    return (distance >= 0) & (
        distance <= places % window if chunked else distance < (window or keys)
    )


def attention(query, key, value, bias=0, *, heads=None, scale=None, mask=None, **flags):
    if heads:
        kv_heads = key.shape[2] * heads // query.shape[2]
        counts = zip((query, key, value), (heads, kv_heads, kv_heads), strict=True)
        unpacked = (unpack_heads(x, x.shape[2] // count) for x, count in counts)
        return pack_heads(attention(*unpacked, bias, scale=scale, mask=mask, **flags))
    if mask is None:
        reach = flags.get("window"), flags.get("chunked")
        mask = visible(query.shape[2], key.shape[2], *reach) if flags.get("causal") else True
    sinks = np.exp(bias)[:, None, None] if flags.get("sinks") else 0
    if flags.get("selected"):
        mask = mask & mixer_references.are_chosen(bias, key.shape[2])[:, None]
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[3] ** -0.5)
    if cap := flags.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    weights = mask * np.exp(scores + (0 if flags.get("sinks") or flags.get("selected") else bias))
    return weights / (weights.sum(-1, keepdims=True) + sinks + 1e-300) @ value


def rotary_tables(positions, width):
    angles = np.tile(np.outer(positions, 10_000 ** (-np.arange(0, width, 2) / width)), 2)
    return np.cos(angles), np.sin(angles)


def rotary(x, *tables, heads=None):
    if heads:
        return pack_heads(rotary(unpack_heads(x, x.shape[2] // heads), *tables))
    cos, sin = tables or rotary_tables(np.arange(x.shape[2]), x.shape[3])
    first, second = np.split(x, 2, axis=-1)
    return (x * cos + np.concatenate([-second, first], axis=-1) * sin).reshape(x.shape)


def partial_rotary(x, *tables, heads, rotated, interleaved=False, leading=False):
    if leading:
        start, plain = np.split(unpack_heads(x, x.shape[2] // heads), [rotated], axis=-1)
        return pack_heads(np.concatenate([rotary(start, *tables), plain], axis=-1))
    plain, end = np.split(unpack_heads(x, x.shape[2] // heads), [-rotated], axis=-1)
    if interleaved:
        end = np.concatenate([end[..., ::2], end[..., 1::2]], axis=-1)
    return pack_heads(np.concatenate([plain, rotary(end, *tables)], axis=-1))


# Each takes the inputs, then the operator's attributes by name. Several outputs are a list.
REFERENCES = {
    **array_references.REFERENCES,
    **elementwise_references.REFERENCES,
    **expert_references.REFERENCES,
    **serving_references.REFERENCES,
    **image_references.REFERENCES,
    **mixer_references.REFERENCES,
    "Addmm": lambda bias, a, b: bias + a @ b,
    "Attention": attention,
    "BatchMatMul": matmul,
    "CrossEntropy": cross_entropy,
    "Einsum": lambda *inputs, equation: np.einsum(equation, *inputs),
    "Embedding": lambda table, ids: table[ids],
    "EmbeddingLookup": lambda table, ids: table[ids],
    "LayerNorm": layer_norm,
    "Linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "LogSoftmax": lambda x, axis=-1: np.log(softmax(x, axis)),
    "MatMul": matmul,
    "PartialRotary": partial_rotary,
    "Reshape": lambda x, shape: x.reshape(shape),
    "RMSNorm": rms_norm,
    "RotaryEmbedding": rotary,
    "Softmax": softmax,
    "Transpose": lambda x, perm=None: x.transpose(perm),
}


def as_outputs(result):
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


def unsplit(info, values):
    """Every output of the whole operator."""
    return as_outputs(REFERENCES[info.type](*values, **info.attributes))
