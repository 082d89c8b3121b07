"""What one device runs for the operators on images and arrays that need more than their shards."""

import math

import numpy as np

from tests.operators.in_numpy import array_references, elementwise_references, image_references
from tests.operators.in_numpy.image_references import by_channel


def _with_local(reference, **attributes):
    """The plain operator, with each of these attributes worked out for the shards."""

    def program(place, *shards):
        local = {name: value(place, *shards) for name, value in attributes.items()}
        return reference(*shards, **place.info.attributes | local)

    return program


def _output_shape(place, *shards):
    return tuple(indices.size for indices in place.output)


def _output_space(place, x):
    return _output_shape(place)[-len(place.info.output_size) :]


def _multiples(place, x):
    shape = _output_shape(place)
    return np.array(shape) // (*[1] * (len(shape) - x.ndim), *x.shape)


def _own_groups(place, x):
    info = place.info
    return max(1, info.groups * x.shape[info.axis] // info.inputs[0][info.axis])


def _part_sizes(place, x):
    axis = place.info.axis
    return [size * x.shape[axis] // place.info.inputs[0][axis] for size in place.info.sizes]


def dropout(place, x):
    mask = elementwise_references.survivors(place.info.inputs[0], place.info.p)
    return x * mask[place.output] / (1 - place.info.p)


def triangle(place, x):
    above = place.output[-1] - place.output[-2] - place.info.diagonal
    return x * (above <= 0 if place.info.type == "Tril" else above >= 0)


def _moments(rows, count):
    mean, square = (yield np.add, np.stack([rows, rows**2]).sum(-1)) / count
    return mean, square - mean**2


def batch_norm(place, x, *others):
    info = place.info
    if info.training:
        rows = np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)
        moments = yield from _moments(rows, math.prod(info.inputs[0]) // info.inputs[0][1])
        count = 3 if info.type == "BatchNormAddReLU" else 2
        defaults = [None, np.ones(len(rows)), np.zeros(len(rows))][-count:]
        others = (*others[:count], *defaults[len(others) :], *moments)
    return image_references.batch_norm(info.type, x, *others, training=False)


def group_norm(place, x, weight=1, bias=0):
    shape, groups = place.info.inputs[0], place.info.groups
    rows = x.reshape(len(x), x.shape[1] * groups // shape[1], -1)
    mean, variance = yield from _moments(rows, math.prod(shape[1:]) // groups)
    rows = (rows - mean[..., None]) / np.sqrt(variance[..., None] + place.info.epsilon)
    return rows.reshape(x.shape) * by_channel(weight, x) + by_channel(bias, x)


def mean(place, x):
    info = place.info
    count = math.prod(info.inputs[0]) // math.prod(info.outputs[0])
    return x.sum(info.axis, keepdims=info.keep_dims) / count


def _exchanging(combine):
    def program(place, x):
        return (yield combine, combine.reduce(x, place.info.axis, keepdims=place.info.keep_dims))

    return program


def arg_extreme(place, x):
    info, x = place.info, x if place.info.type == "ArgMax" else -x
    whole = np.arange(math.prod(info.inputs[0])).reshape(info.inputs[0])
    numbers = whole[place.inputs[0]] if info.axis is None else place.inputs[0][info.axis]
    peak = yield np.maximum, x.max(info.axis, keepdims=True)
    found = np.where(x == peak, numbers, whole.size).min(info.axis, keepdims=info.keep_dims)
    return (yield np.minimum, found)


def one_hot(place, indices):
    return np.expand_dims(indices, place.info.axis) == place.output[place.info.axis]


def _in_place_of_whole(place, x, count, fill):
    """The shard, with `fill` at the places of its indexed dimensions that lie elsewhere."""
    first = place.info.axis % x.ndim
    indexed = range(first, first + count)
    shape = [place.info.inputs[0][a] if a in indexed else n for a, n in enumerate(x.shape)]
    own = [place.indices(0, a) if a in indexed else range(n) for a, n in enumerate(x.shape)]
    spread = np.full(shape, fill, x.dtype)
    spread[np.ix_(*own)] = x
    return spread


def read(place, x, *indices):
    spread = _in_place_of_whole(place, x, len(indices), 0)
    return array_references.REFERENCES[place.info.type](spread, *indices, axis=place.info.axis)


def _own_places(place, x, *others):
    return _in_place_of_whole(place, array_references.flat_places(x), len(others) - 1, -1)


_ARRAYS, _IMAGES = array_references.REFERENCES, image_references.REFERENCES
PROGRAMS = {
    **dict.fromkeys(image_references.BATCH_NORMS, batch_norm),
    **dict.fromkeys(
        image_references.CONVOLUTIONS,
        _with_local(_IMAGES["Conv"], group=lambda _, x, weight: x.shape[1] // weight.shape[1]),
    ),
    **dict.fromkeys(("ArgMax", "ArgMin"), arg_extreme),
    **dict.fromkeys(("Gather", "GatherElements", "Index"), read),
    **dict.fromkeys(("Tril", "Triu"), triangle),
    "AdaptiveAvgPool": _with_local(_IMAGES["AdaptiveAvgPool"], output_size=_output_space),
    "AdaptiveMaxPool": _with_local(_IMAGES["AdaptiveMaxPool"], output_size=_output_space),
    "BroadcastTo": _with_local(np.broadcast_to, shape=_output_shape),
    "ConvTranspose": _with_local(
        _IMAGES["ConvTranspose"],
        group=lambda place, _, weight: place.output[1].size // weight.shape[1],
    ),
    "Dropout": dropout,
    "GroupNorm": group_norm,
    "IndexPut": _with_local(_ARRAYS["IndexPut"], places=_own_places),
    "OneHot": one_hot,
    "ReduceAll": _exchanging(np.logical_and),
    "ReduceAny": _exchanging(np.logical_or),
    "ReduceMax": _exchanging(np.maximum),
    "ReduceMean": mean,
    "ReduceMin": _exchanging(np.minimum),
    "ReduceProd": _exchanging(np.multiply),
    "Resize": _with_local(_IMAGES["Resize"], shape=_output_shape),
    "Scatter": _with_local(_ARRAYS["Scatter"], places=_own_places),
    "Shape": lambda place, x: np.array(place.info.inputs[0]),
    "Split": _with_local(_ARRAYS["Split"], sizes=_part_sizes, groups=_own_groups),
    "Tile": _with_local(_ARRAYS["Tile"], multiples=_multiples),
}
