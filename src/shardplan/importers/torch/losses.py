"""ATen's losses."""

import math
from collections.abc import Callable
from typing import Any

from shardplan.importers.torch.arithmetic import Specs
from shardplan.importers.tracing import building
from shardplan.importers.tracing.building import reshape
from shardplan.importers.tracing.values import Value, op

_NO_REDUCTION, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NO_REDUCTION or not losses.rank:
        return losses
    return op("ReduceMean" if reduction == _MEAN else "ReduceSum", losses)


def _nll_loss(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN, *__: Any
) -> Value:
    if x.type == "LogSoftmax" and x.info.axis % x.rank == 1 and reduction != _NO_REDUCTION:
        count = 1 if reduction == _MEAN else math.prod(target.shape)
        return op("Mul", building.cross_entropy(x.inputs[0], target), count)
    column = reshape(target, (*target.shape[:1], 1, *target.shape[1:]))
    picked = reshape(op("GatherElements", x, column, axis=1), target.shape)
    return _reduced(op("Neg", picked), reduction)


def _cross_entropy(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN, *__: Any
) -> Value:
    logs = op("LogSoftmax", x, axis=min(1, x.rank - 1))
    if target.shape != x.shape:
        return _nll_loss(out, logs, target, None, reduction)
    terms = op("ReduceSum", op("Mul", logs, target), axis=[logs.info.axis])
    return _reduced(op("Neg", terms), reduction)


def _distance(type: str) -> Callable[..., Value]:
    return lambda out, x, y, reduction=_MEAN, *_: _reduced(op(type, op("Sub", x, y)), reduction)


def _binary_cross_entropy(
    out: Specs, x: Value, target: Value, _: Any = None, __: Any = None, reduction: int = _MEAN
) -> Value:
    return _reduced(op("Sub", op("Softplus", x), op("Mul", x, target)), reduction)


def _of_probabilities(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN
) -> Value:
    hit = op("Mul", target, op("Log", x))
    miss = op("Mul", op("Sub", 1, target), op("Log", op("Sub", 1, x)))
    return _reduced(op("Neg", op("Add", hit, miss)), reduction)


def _divergence(
    out: Specs, x: Value, target: Value, reduction: int = _MEAN, log_target: bool = False
) -> Value:
    weights, logs = (op("Exp", target), target) if log_target else (target, op("Log", target))
    return _reduced(op("Mul", weights, op("Sub", logs, x)), reduction)


def _cosine(out: Specs, a: Value, b: Value, dim: int = 1, *_: Any) -> Value:
    axis = dim % (len(out[0].shape) + 1) - len(out[0].shape) - 1
    pairs = ((a, b), (a, a), (b, b))
    both, first, second = (op("ReduceSum", op("Mul", *pair), axis=[axis]) for pair in pairs)
    return op("Mul", both, op("Rsqrt", op("Mul", first, second)))


HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("nll_loss", "nll_loss_nd"), _nll_loss),
    **dict.fromkeys(("l1_loss", "smooth_l1_loss", "huber_loss"), _distance("Abs")),
    "cross_entropy_loss": _cross_entropy,
    "mse_loss": _distance("Square"),
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "binary_cross_entropy": _of_probabilities,
    "kl_div": _divergence,
    "cosine_similarity": _cosine,
}
