"""ATen's operators that make, view, cut and index tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardplan.importers.tracing import building
from shardplan.importers.tracing.building import broadcast, cast, full, reshape, sliced, transpose
from shardplan.importers.tracing.translation import Handlers, UnsupportedError
from shardplan.importers.tracing.values import Operand, Spec, Specs, Value, constant, op, results

# All that these do is in the shape or type of their result.
_RESHAPES = """view reshape unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as ravel
view_copy contiguous clone alias lift_fresh lift_fresh_copy to to_copy type_as"""
_FILLS = {"zeros": 0, "ones": 1, "empty": None, "empty_strided": None, "linspace": None}
_FILLS |= dict.fromkeys(("rand", "randn", "randint", "randperm", "bernoulli", "uniform", "normal"))


def _filled(fill: float | None) -> Callable[..., Value]:
    return lambda out, *_, **__: constant(out[0]) if fill is None else full(out[0], fill)


def _filled_with(position: int, out: Specs, *arguments: Any) -> Value:
    fill = arguments[position]
    return broadcast(fill, out[0].shape) if isinstance(fill, Value) else full(out[0], fill)


def _arange(out: Specs, *limits: Any) -> Value:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    return building.arange(out[0], start, step)


def _eye(out: Specs, *_: Any) -> Value:
    return op("Tril", op("Triu", full(out[0], 1)))


def _move(out: Specs, x: Value, source: Any, destination: Any) -> Value:
    marked = np.broadcast_to(0, range(1, x.rank + 1))  # each size tells where its dimension went
    return transpose(x, [size - 1 for size in np.moveaxis(marked, source, destination).shape])


def _split(out: Specs, x: Value, _: Any, dim: int = 0) -> Sequence[Value]:
    return building.split(x, dim, [each.shape[dim] for each in out])


def _pad(out: Specs, x: Value, pad: list[int], mode: str = "constant", value: Any = None) -> Value:
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank]
    filled = {} if value is None else {"value": float(np.nan_to_num(value))}
    return op("Pad", x, paddings=pairs[::-1], mode=mode, **filled) if any(pad) else x


def _repeat_interleave(out: Specs, x: Value, repeats: Any, dim: Any = None, **_: Any) -> Value:
    if isinstance(repeats, Value):
        raise UnsupportedError("repeats that differ")
    x = reshape(x, [-1]) if dim is None else x
    axis = (dim or 0) % x.rank + 1
    spaced = building.unsqueezed(x, axis)
    return reshape(broadcast(spaced, (*x.shape[:axis], repeats, *x.shape[axis:])), out[0].shape)


def _index_tensors(indices: list[Value | None]) -> tuple[int, list[Value]]:
    """Return the first indexed dimension, and the index of it and of each that follows."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    tensors = [each for each in indices if each is not None]
    if axes[-1] - axes[0] >= len(axes) or any(each.dtype == "bool" for each in tensors):
        raise UnsupportedError("indices that are apart, or are masks")
    return axes[0], tensors


def _index(out: Specs, x: Value, indices: list[Value | None]) -> Value:
    axis, tensors = _index_tensors(indices)
    return op("Gather" if len(tensors) == 1 else "Index", x, *tensors, axis=axis)


def _index_put(
    out: Specs, x: Value, indices: list[Any], values: Value, accumulate: bool = False
) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == "bool" and values.rank <= x.rank - mask.rank:
        mask = reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        return op("Where", mask, op("Add", x, values) if accumulate else values, x)
    axis, tensors = _index_tensors(indices)
    updates = broadcast(values, op("Index", x, *tensors, axis=axis).shape)
    return op("IndexPut", x, *tensors, updates, axis=axis, accumulate=accumulate)


def _put_along(
    accumulate: bool, out: Specs, x: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> Value:
    source = op("Mul", source, alpha)
    return op("IndexPut", x, index, source, axis=dim % x.rank, accumulate=accumulate)


def _scatter(
    out: Specs,
    x: Value,
    dim: int,
    index: Value,
    src: Operand,
    reduce: str = "none",
    include_self: bool = True,
) -> Value:
    updates = src if isinstance(src, Value) else full(Spec(index.shape, x.dtype), src)
    exact = {"include_self": include_self}
    return op("Scatter", x, index, updates, axis=dim, reduction=reduce, exact=exact)


def _slice_scatter(
    out: Specs,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    where = building.window(x.shape, dim, *building.bounds(x.shape[dim], start, end), step)
    return op("SliceUpdate", x, src, **where)


def _roll(out: Specs, x: Value, shifts: list[int], dims: Sequence[int] = ()) -> Value:
    rolled = op("Roll", x if dims else reshape(x, [-1]), shifts=shifts, axis=dims or [0])
    return reshape(rolled, x.shape)


def _pixel_shuffle(out: Specs, x: Value, factor: int) -> Value:
    blocks = reshape(x, (-1, out[0].shape[-3], factor, factor, *x.shape[-2:]))
    return reshape(transpose(blocks, (0, 1, 4, 2, 5, 3)), out[0].shape)


def _grid(out: Specs, vectors: list[Value], indexing: str = "ij") -> list[Value]:
    axes = [1, 0, *range(2, len(vectors))] if indexing == "xy" else range(len(vectors))
    columns = (
        reshape(v, [-1, *[1] * (len(vectors) - 1 - a)]) for v, a in zip(vectors, axes, strict=True)
    )
    return [broadcast(each, out[0].shape) for each in columns]


HANDLERS: Handlers = {
    **dict.fromkeys(_RESHAPES.split(), lambda out, x, *_, **__: reshape(x, out[0].shape)),
    **dict.fromkeys(
        ("expand", "expand_as", "broadcast_to"), lambda out, x, *_, **__: broadcast(x, out[0].shape)
    ),
    **{
        form.format(word): _filled(fill)
        for word, fill in _FILLS.items()
        for form in ("{}", "new_{}", "{}_like")
    },
    **dict.fromkeys(("full", "full_like", "fill", "copy"), partial(_filled_with, 1)),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split"), _split),
    **dict.fromkeys(
        ("cat", "concat", "concatenate"),
        lambda out, parts, dim=0: building.concat([cast(p, out[0].dtype) for p in parts], dim),
    ),
    **dict.fromkeys(("transpose", "swapaxes"), lambda out, x, a, b: building.swap(x, a, b)),
    **dict.fromkeys(("t", "numpy_T"), lambda out, x: transpose(x, range(x.rank)[::-1])),
    **dict.fromkeys(("repeat", "tile"), lambda out, x, counts: op("Tile", x, multiples=counts)),
    **dict.fromkeys(("movedim", "moveaxis"), _move),
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "zero": _filled(0),
    "new_full": partial(_filled_with, 2),
    "scalar_tensor": lambda out, value: constant(out[0], value),
    "arange": _arange,
    "eye": _eye,
    "meshgrid": _grid,
    "mT": lambda out, x: building.swap(x, -1, -2),
    "permute": lambda out, x, dims: transpose(x, dims),
    "broadcast_tensors": lambda out, parts: [broadcast(each, out[0].shape) for each in parts],
    "slice": lambda out, x, dim=0, start=None, end=None, step=1: sliced(x, dim, start, end, step),
    "narrow": lambda out, x, dim, start, length: sliced(x, dim, start, start + length or None),
    "select": lambda out, x, dim, index: building.selected(x, dim, index),
    "unbind": lambda out, x, dim=0: results("Unstack", x, axis=dim),
    "stack": lambda out, parts, dim=0: op("Stack", *parts, axis=dim),
    "pad": _pad,
    "constant_pad_nd": lambda out, x, pad, value=0: _pad(out, x, pad, "constant", value),
    "flip": lambda out, x, dims: op("Reverse", x, axis=dims),
    "roll": _roll,
    "pixel_shuffle": _pixel_shuffle,
    "repeat_interleave": _repeat_interleave,
    "one_hot": lambda out, x, *_: op("OneHot", x, depth=out[0].shape[-1], to=out[0].dtype),
    "index": _index,
    "index_select": lambda out, x, dim, index: op("Gather", x, index, axis=dim),
    "gather": lambda out, x, dim, index, **_: op("GatherElements", x, index, axis=dim),
    "index_put": _index_put,
    "index_copy": partial(_put_along, False),
    "index_add": partial(_put_along, True),
    "scatter_add": lambda out, x, dim, index, src: _scatter(out, x, dim, index, src, "add"),
    "slice_scatter": _slice_scatter,
}
