"""What each operator computes on whole tensors, in plain numpy, from its textbook definition."""

import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ELEMENTWISE = {
    "Abs": np.abs,
    "Add": np.add,
    "AddN": lambda *terms: sum(terms),
    "BiasAdd": np.add,
    "Div": np.divide,
    "Exp": np.exp,
    "FastGeLU": lambda x: x * sigmoid(1.702 * x),
    "FloorDiv": np.floor_divide,
    "GeLU": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "Identity": np.copy,
    "Log": lambda x: np.log(abs(x)),
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": lambda x, exponent: abs(x) ** exponent,
    "RealDiv": np.divide,
    "ReLU": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: abs(x) ** -0.5,
    "Sigmoid": sigmoid,
    "SiLU": lambda x: x * sigmoid(x),
    "Sqrt": lambda x: abs(x) ** 0.5,
    "Square": np.square,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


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


def layer_norm(x, *vectors, heads=1):
    rows = x.reshape(*x.shape[:-1], heads, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    return rms_norm(centred.reshape(x.shape), *vectors, heads=heads)


def unpack_heads(x, width):
    """From (batch, length, heads x width) to (batch, heads, length, width)."""
    return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def pack_heads(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def visible(queries, keys, window=None):
    """The causal mask. The last query sees the last key, as when earlier keys are cached."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < (window or keys))


def attention(query, key, value, causal=False, heads=None, window=None, mask=None):
    if heads:
        unpacked = (unpack_heads(x, query.shape[2] // heads) for x in (query, key, value))
        return pack_heads(attention(*unpacked, causal, None, window, mask))
    if mask is None:
        mask = visible(query.shape[2], key.shape[2], window) if causal else True
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[3])
    return softmax(np.where(mask, scores, -np.inf)) @ value


def rotary_tables(positions, width):
    angles = np.tile(np.outer(positions, 10_000 ** (-np.arange(0, width, 2) / width)), 2)
    return np.cos(angles), np.sin(angles)


def rotary(x, *tables, heads=None):
    if heads:
        return pack_heads(rotary(unpack_heads(x, x.shape[2] // heads), *tables))
    cos, sin = tables or rotary_tables(np.arange(x.shape[2]), x.shape[3])
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


# Each takes the inputs, then the operator's attributes by name. Several outputs are a list.
REFERENCES = ELEMENTWISE | {
    "Attention": attention,
    "BatchMatMul": matmul,
    "Cast": lambda x, to: x.astype(to),
    "CrossEntropy": cross_entropy,
    "Embedding": lambda table, ids: table[ids],
    "LayerNorm": layer_norm,
    "MatMul": matmul,
    "Reshape": lambda x, shape: x.reshape(shape),
    "RMSNorm": rms_norm,
    "RotaryEmbedding": rotary,
    "Softmax": softmax,
    "Split": lambda x, output_num, axis=0: np.split(x, output_num, axis),
    "Transpose": lambda x, perm=None: x.transpose(perm),
}


def as_outputs(result):
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


def unsplit(info, values):
    """Every output of the whole operator."""
    return as_outputs(REFERENCES[info.type](*values, **info.attributes))
