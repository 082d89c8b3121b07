"""Reading and writing at indices. Where a device lacks one, it reads zeros and writes nothing."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import Kernel, Local
from shardplan.importers.torch.kernels.opaque import place_images

_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def _located(
    local: Local, axis: int, indices: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor | None]:
    """Return indices into the shard, and which of them are this device's; None if all are."""
    if all(local.is_whole(axis + number) for number in range(len(indices))):
        return list(indices), None
    wraps = local.info.type in ("Gather", "Index", "IndexPut")
    pairs = [local.located(each, axis + number, wraps) for number, each in enumerate(indices)]
    return [at for at, _ in pairs], functools.reduce(operator.and_, (here for _, here in pairs))


def _zeroed_elsewhere(result: Tensor, here: Tensor | None, trailing: int) -> Tensor:
    return result if here is None else result.masked_fill_(~here[(..., *[None] * trailing)], 0)


def _embedding(local: Local, table: Tensor, ids: Tensor) -> Tensor:
    if local.call.exact.get("from_the_end"):
        ids = torch.where(ids < 0, ids + local.count([0]), ids)
    (at,), here = _located(local, 0, [ids])
    padding = np.flatnonzero(local.inputs[0][0] == local.call.exact.get("padding"))
    rows = functional.embedding(at, table, int(padding[0]) if len(padding) else None)
    return _zeroed_elsewhere(rows, here, 1)


def _index(local: Local, x: Tensor, *indices: Tensor) -> Tensor:
    axis = local.info.axis % x.dim()
    at, here = _located(local, axis, indices)
    result: Tensor = torch.ops.aten.index(x, [None] * axis + at)
    return _zeroed_elsewhere(result, here, x.dim() - axis - len(indices))


def _gather(local: Local, x: Tensor, indices: Tensor) -> Tensor:
    (at,), here = _located(local, local.info.axis % x.dim(), [indices])
    return _zeroed_elsewhere(x.gather(local.info.axis, at), here, 0)


def _with_spare_row(x: Tensor, axis: int, at: Tensor, here: Tensor | None) -> tuple[Tensor, Tensor]:
    """Other devices' writes go to a row past the end."""
    if here is None:
        return x, at
    spare = torch.zeros_like(x.narrow(axis, 0, 1))
    return torch.cat([x, spare], axis), torch.where(here, at, x.shape[axis])


def _scatter(local: Local, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis, reduction = local.info.axis % x.dim(), local.info.reduction
    (at,), here = _located(local, axis, [indices])
    longer, at = _with_spare_row(x, axis, at, here)
    if reduction == "none":
        result = longer.scatter(axis, at, updates)
    else:
        reduction = _REDUCTIONS.get(reduction, reduction)
        result = longer.scatter_reduce(axis, at, updates, reduction, **local.call.exact)
    return result.narrow(axis, 0, x.shape[axis])


def _index_put(local: Local, x: Tensor, *others: Tensor) -> Tensor:
    axis, (*indices, updates) = local.info.axis % x.dim(), others
    at, here = _located(local, axis, indices)
    longer, at[0] = _with_spare_row(x, axis, at[0], here)
    places = [None] * axis + at
    result: Tensor = torch.ops.aten.index_put(longer, places, updates, local.info.accumulate)
    return result.narrow(axis, 0, x.shape[axis])


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("Embedding", "EmbeddingLookup"), _embedding),
    **dict.fromkeys(("Gather", "Index"), _index),
    "GatherElements": _gather,
    "Scatter": _scatter,
    "IndexPut": _index_put,
    "PlaceImages": lambda local, *operands: place_images(*operands, add=local.info.add),
}
