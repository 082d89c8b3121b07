"""Reductions, slices and indexing, in plain numpy."""

import functools

import numpy as np

_COMBINE = {"none": lambda old, new: new, "add": np.add, "sub": np.subtract, "max": np.maximum}


def _reducing(function, default=None):
    return lambda x, axis=default, keep_dims=False: function(x, axis, keepdims=keep_dims)


def sort(x, axis=-1, descending=False):
    order = np.argsort(-x if descending else x, axis)
    return [np.take_along_axis(x, order, axis), order]


def top_k(x, k, axis=-1):
    return [each.take(range(k), axis) for each in sort(x, axis, descending=True)]


def one_hot(indices, depth, axis=-1, to="float32"):
    return np.moveaxis(np.eye(depth, dtype=to)[indices], -1, axis)


def split(x, output_num=None, axis=0, sizes=(), groups=1):
    if groups > 1:
        own = [size // groups for size in sizes]
        runs = [split(run, output_num, axis, own) for run in np.split(x, groups, axis)]
        return [np.concatenate(shares, axis) for shares in zip(*runs, strict=True)]
    return np.split(x, np.cumsum(sizes)[:-1] if sizes else output_num, axis)


def take_slice(x, begin, end=(), step=(), size=()):
    if size:
        rest = x[tuple(slice(start, None) for start in begin)]
        return rest[tuple(slice(None if length == -1 else length) for length in size)]
    return x[tuple(map(slice, begin, end, step or [1] * x.ndim))]


def update_slice(x, update, **bounds):
    result = x.copy()
    take_slice(result, **bounds)[...] = update
    return result


def pad(x, paddings, mode="constant", value=0):
    options = {"constant_values": value} if mode == "constant" else {}
    padded = np.pad(x, np.maximum(paddings, 0), mode, **options)
    return padded[tuple(slice(max(0, -low), min(0, high) or None) for low, high in paddings)]


def index(x, *indices, axis=0):
    return x[(slice(None),) * (axis % x.ndim) + indices]


def gather_elements(x, indices, axis=0):
    places = list(np.indices(indices.shape))
    places[axis] = indices
    return x[*places]


def write(x, places, updates, reduction):
    """One element after another, at flat places. A negative place is skipped."""
    result = x.flatten()
    for place, update in zip(places.flat, np.broadcast_to(updates, places.shape).flat, strict=True):
        if place >= 0:
            result[place] = _COMBINE[reduction](result[place], update)
    return result.reshape(x.shape)


def flat_places(x):
    return np.arange(x.size).reshape(x.shape)


def scatter(x, indices, updates, axis=0, reduction="none", *, places=None):
    corner = updates[tuple(map(slice, indices.shape))] if updates.ndim else updates
    places = flat_places(x) if places is None else places
    return write(x, gather_elements(places, indices, axis), corner, reduction)


def index_put(x, *others, axis=0, accumulate=False, places=None):
    places = index(flat_places(x) if places is None else places, *others[:-1], axis=axis)
    return write(x, places, others[-1], "add" if accumulate else "none")


def in_place(reduction, x, v, indices):
    return write(x, flat_places(x)[np.atleast_1d(indices)], v, reduction)


REFERENCES = {
    "ArgMax": _reducing(np.argmax, -1),
    "ArgMin": _reducing(np.argmin, -1),
    "BroadcastTo": lambda x, shape: x + np.zeros(np.abs(shape)),
    "Concat": lambda *parts, axis=0: np.concatenate(parts, axis),
    "CumSum": lambda x, axis=0: np.cumsum(x, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": gather_elements,
    "Index": index,
    "IndexPut": index_put,
    "InplaceAdd": functools.partial(in_place, "add"),
    "InplaceSub": functools.partial(in_place, "sub"),
    "InplaceUpdate": functools.partial(in_place, "none"),
    "OneHot": one_hot,
    "Pad": pad,
    "ReduceAll": _reducing(np.all),
    "ReduceAny": _reducing(np.any),
    "ReduceMax": _reducing(np.max),
    "ReduceMean": _reducing(np.mean),
    "ReduceMin": _reducing(np.min),
    "ReduceProd": _reducing(np.prod),
    "ReduceSum": _reducing(np.sum),
    "Reverse": np.flip,
    "Roll": lambda x, shifts, axis: np.roll(x, shifts, axis),
    "Scatter": scatter,
    "Shape": lambda x: np.array(x.shape),
    "Slice": take_slice,
    "SliceUpdate": update_slice,
    "Sort": sort,
    "Split": split,
    "Stack": lambda *parts, axis=0: np.stack(parts, axis),
    "Tile": lambda x, multiples: np.tile(x, multiples),
    "TopK": top_k,
    "Unstack": lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
}
