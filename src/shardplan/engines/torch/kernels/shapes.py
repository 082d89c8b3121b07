"""Views, cuts and joins. A dimension that one of these changes is whole, or split in every part."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.kernels.elementwise import number_like
from shardplan.engines.torch.shards.local import Kernel, Local
from shardplan.engines.torch.shards.weights import torch_dtype


def _window(local: Local) -> tuple[slice, ...]:
    info = local.info
    spans = zip(info.begin, info.ends(), info.step or [1] * len(info.begin), strict=True)
    return tuple(
        slice(*span) if axis in info.part()[1] else slice(None) for axis, span in enumerate(spans)
    )


def _updated(local: Local, x: Tensor, update: Tensor) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    x[_window(local)] = update
    return x


def _padded(local: Local, x: Tensor) -> Tensor:
    """Only a constant can pad more than the last three dimensions."""
    info, pairs = local.info, list(local.info.paddings)
    while len(pairs) > max(1, x.dim() - 2) and not any(pairs[0]):
        del pairs[0]
    value = number_like(x, info.value) if info.mode == "constant" else None
    return functional.pad(x, [each for pair in pairs[::-1] for each in pair], info.mode, value)


def _split(local: Local, x: Tensor) -> Sequence[Tensor]:
    info, axis = local.info, local.info.axis % x.dim()
    if info.groups == 1:
        return torch.split(x, [len(own[axis]) for own in local.outputs], axis)
    runs = [shape[axis] // info.groups for shape in info.outputs]
    parts = x.unflatten(axis, (-1, sum(runs))).split(runs, axis + 1)
    return [each.flatten(axis, axis + 1) for each in parts]


def _tiled(local: Local, x: Tensor) -> Tensor:
    sizes = (1,) * (len(local.shape) - x.dim()) + x.shape
    return x.tile([whole // size for whole, size in zip(local.shape, sizes, strict=True)])


def _one_hot(local: Local, indices: Tensor) -> Tensor:
    classes = local.tensor(local.outputs[0][local.info.axis])
    hot = (indices[..., None] == classes).movedim(-1, local.info.axis)
    return hot.to(torch_dtype(local.info.to))


KERNELS: dict[str, Kernel] = {
    "Reshape": lambda local, x: x.reshape(local.shape),
    "Transpose": lambda local, x: x.permute(local.info.perm),
    "BroadcastTo": lambda local, x: x.expand(local.shape),
    "Tile": _tiled,
    "OneHot": _one_hot,
    "Slice": lambda local, x: x[_window(local)],
    "SliceUpdate": _updated,
    "Pad": _padded,
    "Split": _split,
    "Unstack": lambda local, x: x.unbind(local.info.axis),
    "Concat": lambda local, *parts: torch.cat(parts, local.info.axis),
    "Stack": lambda local, *parts: torch.stack(parts, local.info.axis),
    "Reverse": lambda local, x: x.flip(local.info.axis),
    "Roll": lambda local, x: x.roll(local.info.shifts, local.info.axis),
}
