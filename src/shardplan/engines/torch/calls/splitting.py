"""A step's whole batch, cut into the plan's micro-batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardplan.engines.matching import MismatchError
from shardplan.engines.torch.calls.calls import Calls
from shardplan.engines.torch.calls.padding import Padding
from shardplan.graph.batch import first_input
from shardplan.layout.layout import Shape

_ITEMS = "num_items_in_batch"  # transformers divides a summed loss by it


class MicroBatch(NamedTuple):
    """The module's arguments, and any for the caller's own loss."""

    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    targets: Sequence[Any]
    size: tuple[int, int] | None = None  # its rows and their length, if it has been padded
    weight: Tensor | None = None  # of its loss, if the caller has counted the batch's labels


def micro_batches_of(
    calls: Calls,
    padding: Padding | None,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    targets: Sequence[Any],
) -> list[MicroBatch]:
    """Each gets all of a tensor with no batch dimension. One stage skips any of mere padding."""
    execution, graph = calls.execution, calls.execution.graph
    count, first, size = execution.micro_batches, first_input(graph), None
    ids = calls.named(arguments, keywords).get("input_ids")
    if padding and isinstance(ids, Tensor) and ids.dim() == 2:
        if execution.pipeline.count == 1:
            count = max(1, min(count, -(-len(ids) // padding.size[0])))
        arguments, keywords, size = padding.padded(arguments, keywords, count)
    if count == 1 or first is None:
        return [MicroBatch(arguments, keywords, targets, size)]
    given = list(arguments), dict(keywords), list(targets)
    *inputs, targets = tree_map_only(DTensor, DTensor.full_tensor, given)
    named, rows = calls.named(*inputs), first.shape[0]
    planned = {id(x): graph.tensors[n].shape for n, x in named.items() if n in graph.tensors}
    x = named.get(first.name)
    if isinstance(x, Tensor) and _batch_dimension(x, first.shape, count) is None:
        raise MismatchError(
            f"{first.name} has shape {tuple(x.shape)}, but the plan's step has {count}"
            f" micro-batches of {first.shape}"
        )

    def part(number: int, all_rows: int, x: Tensor) -> Tensor:
        if id(x) in planned:
            dimension = _batch_dimension(x, planned[id(x)], count)
            return x if dimension is None else x.chunk(count, dimension)[number]
        return x[number * rows : (number + 1) * rows] if x.shape[:1] == (all_rows,) else x

    def micro_batch(number: int) -> MicroBatch:
        own_inputs = tree_map_only(Tensor, partial(part, number, rows * count), inputs)
        real_rows = size[0] if size else rows * count
        own_targets = tree_map_only(Tensor, partial(part, number, real_rows), targets)
        own_size = (min(rows, max(0, real_rows - number * rows)), size[1]) if size else None
        return MicroBatch(own_inputs[0], own_inputs[1], own_targets, own_size)

    return [_with_its_items(micro_batch(number), number, count) for number in range(count)]


def _with_its_items(micro_batch: MicroBatch, number: int, count: int) -> MicroBatch:
    """Each divides by an even part of the items, and is weighted by that part.

    The summed loss then comes out as it would whole, and any other term as a mean.
    """
    if (given := micro_batch.keywords.get(_ITEMS)) is None:
        return micro_batch
    items = torch.as_tensor(given)
    own = ((items + number) // count).clamp(min=1)
    wide = own.double() if own.is_cpu else own.float()
    return micro_batch._replace(keywords={**micro_batch.keywords, _ITEMS: own}, weight=wide / items)


def _batch_dimension(x: Tensor, planned: Shape, count: int) -> int | None:
    sizes = enumerate(zip(x.shape, planned, strict=False))
    return next((at for at, (size, each) in sizes if size == each * count), None)
