"""A step's whole batch, cut into the plan's micro-batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardplan.engines.matching import MismatchError
from shardplan.engines.torch.calls.calls import Calls
from shardplan.engines.torch.calls.padding import Padding
from shardplan.graph.batch import first_input
from shardplan.layout.layout import Shape


class MicroBatch(NamedTuple):
    """The module's arguments, and any for the caller's own loss."""

    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    targets: Sequence[Any]


def micro_batches_of(
    calls: Calls,
    padding: Padding | None,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    targets: Sequence[Any],
) -> list[MicroBatch]:
    """Each gets all of a tensor with no batch dimension. One stage skips any of mere padding."""
    execution, graph = calls.execution, calls.execution.graph
    count, first = execution.micro_batches, first_input(graph)
    ids = calls.named(arguments, keywords).get("input_ids")
    if padding and isinstance(ids, Tensor) and ids.dim() == 2:
        if execution.pipeline.count == 1:
            count = max(1, min(count, -(-len(ids) // padding.size[0])))
        arguments, keywords, _ = padding.padded(arguments, keywords, count)
    if count == 1 or first is None:
        return [MicroBatch(arguments, keywords, targets)]
    rows = first.shape[0] * count
    whole = tree_map_only(
        DTensor, DTensor.full_tensor, (list(arguments), dict(keywords), list(targets))
    )
    named = calls.named(*whole[:2])
    planned = {id(x): graph.tensors[n].shape for n, x in named.items() if n in graph.tensors}
    if (
        isinstance(x := named.get(first.name), Tensor)
        and _batch_dimension(x, first.shape, count) is None
    ):
        raise MismatchError(
            f"{first.name} has shape {tuple(x.shape)}, but the plan's step has {count}"
            f" micro-batches of {first.shape}"
        )

    def part(number: int, x: Tensor) -> Tensor:
        dimension = 0 if x.shape[:1] == (rows,) else None
        if id(x) in planned:
            dimension = _batch_dimension(x, planned[id(x)], count)
        return x if dimension is None else x.chunk(count, dimension)[number]

    return [MicroBatch(*tree_map_only(Tensor, partial(part, n), whole)) for n in range(count)]


def _batch_dimension(x: Tensor, planned: Shape, count: int) -> int | None:
    sizes = enumerate(zip(x.shape, planned, strict=False))
    return next((at for at, (size, each) in sizes if size == each * count), None)
