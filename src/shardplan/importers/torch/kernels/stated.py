"""A call that names one of shardplan's operators outright. It can be traced, and not run."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import canonical_dtype
from shardplan.operators.registry import build


def stated(
    type: str, operands: Sequence[Tensor], exact: Mapping[str, Any] = {}, **attributes: Any
) -> list[Tensor]:
    """Put an operator of this type in the trace, and return its results.

    `exact` has the tensors and numbers that the operator's kernel needs and its price doesn't.
    """
    tensors = {name: each for name, each in exact.items() if isinstance(each, Tensor)}
    numbers = {name: each for name, each in exact.items() if name not in tensors}
    call = {"type": type, "attributes": attributes, "names": list(tensors), "exact": numbers}
    made: list[Tensor] = _stated(list(operands), list(tensors.values()), json.dumps(call))
    return made


@torch.library.custom_op("shardplan::stated", mutates_args=())
def _stated(operands: list[Tensor], exact: list[Tensor], call: str) -> list[Tensor]:
    raise ShardplanError(f"{json.loads(call)['type']} runs only under a plan; use to_torch")


@_stated.register_fake
def _(operands: list[Tensor], exact: list[Tensor], call: str) -> list[Tensor]:
    type, attributes = map(json.loads(call).get, ("type", "attributes"))
    shapes = tuple(tuple(each.shape) for each in operands)
    info = build(type, shapes, tuple(canonical_dtype(each.dtype) for each in operands), attributes)
    results = zip(info.outputs, info.output_dtypes, strict=True)
    return [operands[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results]
