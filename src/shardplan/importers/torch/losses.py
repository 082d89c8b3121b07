"""ATen's losses."""

from collections.abc import Callable
from typing import Any

from shardplan.importers.torch.arithmetic import Specs
from shardplan.importers.tracing import losses
from shardplan.importers.tracing.values import Value, op

_REDUCTIONS, _MEAN = ("none", "mean", "sum"), 1


def _reduced(terms: Value, reduction: int) -> Value:
    return losses.reduced(terms, _REDUCTIONS[reduction])


def _nll_loss(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN, *__: Any
) -> Value:
    return losses.likelihood(x, target, _REDUCTIONS[reduction])


def _cross_entropy(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN, *__: Any
) -> Value:
    axis = min(1, x.rank - 1)
    if target.shape == x.shape:
        return _reduced(losses.against_shares(x, target, axis), reduction)
    return _nll_loss(out, op("LogSoftmax", x, axis=axis), target, None, reduction)


def _distance(type: str) -> Callable[..., Value]:
    return lambda out, x, y, reduction=_MEAN, *_: _reduced(op(type, op("Sub", x, y)), reduction)


def _binary_cross_entropy(
    out: Specs, x: Value, target: Value, _: Any = None, __: Any = None, reduction: int = _MEAN
) -> Value:
    return _reduced(losses.logistic(x, target), reduction)


def _of_probabilities(
    out: Specs, x: Value, target: Value, _: Any = None, reduction: int = _MEAN
) -> Value:
    return _reduced(losses.binary(x, target), reduction)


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
