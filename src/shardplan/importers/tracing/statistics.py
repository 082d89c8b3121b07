"""Rewrites that find softmax, cross-entropy and norms where they are written out in reductions."""

import itertools
import math
import sys

from shardplan.importers.tracing.building import cast, reshape
from shardplan.importers.tracing.norms import reduced_axes
from shardplan.importers.tracing.values import Origin, Value, op, rewrites
from shardplan.importers.tracing.views import same, scalar_of, uncast

_MAX_STEPS = 12


def _bare(value: Value) -> Value:
    """Before casts, and before dimensions of one came or went."""
    while (value := uncast(value)).type == "Reshape":
        if [n for n in value.shape if n != 1] != [n for n in value.inputs[0].shape if n != 1]:
            break
        value = value.inputs[0]
    return value


def _operands(value: Value, type: str) -> list[Value]:
    """The tensors that it was made from, if by that type of operator."""
    return list(map(uncast, made.inputs)) if (made := _bare(value)).type == type else []


def _reduced(value: Value, type: str, axis: int) -> Value | None:
    """What this reduces along one axis."""
    found = _operands(value, type)
    return found[0] if found and reduced_axes(_bare(value)) == {axis} else None


def _axes(x: Value, statistic: Value) -> list[int]:
    """Those of `x` that the statistic could have been taken along."""
    shape = (1,) * (x.rank - statistic.rank) + statistic.shape
    return [a for a in range(x.rank) if shape == (*x.shape[:a], 1, *x.shape[a + 1 :])]


def _is_maximum(value: Value, x: Value, axis: int) -> bool:
    """Perhaps held constant, and guarded against infinity."""
    while (value := _bare(value)).type in ("StopGradient", "Where"):
        value = value.inputs[-1]
    found = _reduced(value, "ReduceMax", axis)
    return found is not None and same(found, x)


def _unshifted(x: Value, axis: int) -> Value:
    parts = list(map(uncast, x.inputs)) if x.type == "Sub" else []
    return parts[0] if len(parts) == 2 and _is_maximum(parts[1], parts[0], axis) else x


def _is_log_sum_exp(value: Value, x: Value, axis: int) -> bool:
    terms = _operands(value, "Add")
    logs = [a for a, b in itertools.permutations(terms, 2) if _is_maximum(b, x, axis)]
    for total in _operands(logs[0] if logs else value, "Log"):
        powers = _reduced((_operands(total, "Abs") or [total])[0], "ReduceSum", axis)
        for shifted in _operands(powers, "Exp") if powers else ():
            return same(_unshifted(shifted, axis) if logs else shifted, x)
    return False


@rewrites("Maximum")
def _has_no_floor(value: Value) -> Value | None:
    return value.inputs[0] if scalar_of(value) == -sys.float_info.max else None


@rewrites("Div")
def _is_softmax(value: Value) -> Value | None:
    powers, total = uncast(value.inputs[0]), value.inputs[-1]
    for axis in _axes(powers, total) if powers.type == "Exp" else ():
        if (summed := _reduced(total, "ReduceSum", axis)) and same(summed, powers):
            x = _unshifted(uncast(powers.inputs[0]), axis)
            return cast(op("Softmax", cast(x, powers.dtype), axis=axis), value.dtype)
    return None


@rewrites("Sub")
def _is_log_softmax(value: Value) -> Value | None:
    x, total = uncast(value.inputs[0]), value.inputs[-1]
    for axis in _axes(x, total):
        if _is_log_sum_exp(total, x, axis):
            return op("LogSoftmax", cast(_unshifted(x, axis), value.dtype), axis=axis)
    return None


def _labelled(value: Value) -> tuple[Value, Value] | None:
    """The tensor and the labels, if this takes each row's labelled class or zeroes the others."""
    if value.type == "GatherElements" and value.shape == (*value.inputs[0].shape[:-1], 1):
        return uncast(value.inputs[0]), value.inputs[1]
    for x, hot in itertools.permutations(_operands(value, "Mul"), 2):
        marks = hot.inputs[0] if hot.type == "Cast" else hot
        for labels in marks.inputs if marks.type in ("OneHot", "Equal") else ():
            rows = math.prod(labels.shape) == math.prod(x.shape[:-1])
            if rows and labels.origin == Origin.INDICES and hot.shape == x.shape:
                return x, labels
    return None


def _logits(logs: Value) -> Value | None:
    """What this is the log-softmax of. Rows may have been cut from it since."""
    if logs.type == "Slice" and logs.shape[-1] == logs.inputs[0].shape[-1]:
        whole = _logits(uncast(logs.inputs[0]))
        return whole and op("Slice", whole, **logs.info.attributes)
    is_last = logs.type == "LogSoftmax" and logs.info.axis in (-1, logs.rank - 1)
    return logs.inputs[0] if is_last else None


def _row_losses(value: Value) -> tuple[Value, Value, int] | None:
    """The logits, the labels, and the sign that makes this each row's cross-entropy."""
    if (found := _labelled(value)) and (logits := _logits(found[0])):
        return logits, found[1], -1
    parts = _operands(value, "Sub")
    found = _labelled(_bare(parts[1])) if len(parts) == 2 else None
    if found and _is_log_sum_exp(parts[0], found[0], found[0].rank - 1):
        return _unshifted(found[0], found[0].rank - 1), found[1], 1
    return None


def _is_a_mask(value: Value) -> bool:
    """Whether it is given, not learned or computed from what is."""
    while (value := _bare(value)).type == "Slice":
        value = value.inputs[0]
    return value.origin != Origin.LIVE or not (value.call or value.parameter or value.requires_grad)


def _before_scaling(value: Value) -> tuple[Value, float] | None:
    """What a sum of this is a multiple of the sum of. A mask costs nothing, so it is left out."""
    live = [each for each in value.inputs if not _is_a_mask(each)]
    if len(live) != 1:
        return None
    (x,), number = live, scalar_of(value)
    if value.type in ("Neg", "ReduceSum", "ReduceMean"):
        share = math.prod(value.shape) / math.prod(x.shape)
        return x, {"Neg": -1, "ReduceSum": 1, "ReduceMean": share}[value.type]
    if value.type in ("Mul", "Div") and number:
        return x, number if value.type == "Mul" else 1 / number
    return (x, 1) if value.type in ("Mul", "Where") and x.shape == value.shape else None


@rewrites("ReduceSum", "ReduceMean")
def _is_cross_entropy(value: Value) -> Value | None:
    terms, scale = value, 1.0
    for _ in range(0 if value.shape else _MAX_STEPS):
        if found := _row_losses(terms):
            logits, labels, sign = found
            while (labels := _bare(labels)).type == "Where" and len(labels.inputs) == 2:
                labels = labels.inputs[1]  # ignored labels were replaced
            loss = op("CrossEntropy", logits, reshape(labels, logits.shape[:-1]))
            return cast(_scaled(loss, sign * scale * int(math.prod(labels.shape))), value.dtype)
        if (step := _before_scaling(terms)) is None:
            return None
        terms, scale = _bare(step[0]), scale * step[1]
    return None


def _scaled(x: Value, number: float) -> Value:
    return x if math.isclose(number, 1, rel_tol=1e-6) else op("Mul", x, float(number))


@rewrites("Mul", "Div", "Neg")
def _is_scaled_once(value: Value) -> Value | None:
    """A mean that had to be written as a sum is divided again by its reader."""
    total = uncast(value.inputs[0])
    first = scalar_of(total) if total.type == "Mul" and len(value.inputs) == 1 else None
    if not first or uncast(total.inputs[0]).type not in ("CrossEntropy", "AvgPool"):
        return None
    step = _before_scaling(value)
    return step and cast(_scaled(total.inputs[0], first * step[1]), value.dtype)


def _centred(value: Value) -> Value | None:
    """The `x` of `x - mean(x)`."""
    parts = _operands(value, "Sub")
    averaged = _reduced(parts[1], "ReduceMean", parts[0].rank - 1) if len(parts) == 2 else None
    return averaged if averaged and same(averaged, parts[0]) else None


def _mean_square(value: Value, axis: int) -> Value | None:
    squares = _reduced(value, "ReduceMean", axis)
    return next(iter(_operands(squares, "Square")), None) if squares else None


def _variance(value: Value, axis: int) -> Value | None:
    """The `x` of `mean((x - mean(x))²)`, or of `mean(x²) - mean(x)²`."""
    if deviations := _mean_square(value, axis):
        return _centred(deviations)
    parts = _operands((_operands(value, "ReLU") or [value])[0], "Sub")
    for mean in _operands(parts[1], "Square") if len(parts) == 2 else ():
        x, averaged = _mean_square(parts[0], axis), _reduced(mean, "ReduceMean", axis)
        return x if x and averaged and same(x, averaged) else None
    return None


def _norm(x: Value, root: Value, weights: list[Value]) -> Value | None:
    axis = x.rank - 1
    for shifted in _operands(root, "Rsqrt") if axis in _axes(x, root) else ():
        shifted = _bare(shifted)
        if shifted.type != "Add" or (epsilon := scalar_of(shifted)) is None:
            return None
        whole, varying = _centred(x), _variance(shifted.inputs[0], axis)
        if whole and varying and same(whole, varying):
            return op("LayerNorm", whole, *weights, epsilon=epsilon)
        if (squared := _mean_square(shifted.inputs[0], axis)) and same(squared, x):
            return op("RMSNorm", x, *weights, epsilon=epsilon)
    return None


@rewrites("Mul")
def _is_a_norm(value: Value) -> Value | None:
    """The weight may have multiplied either of the other two factors first."""
    for first, second in itertools.permutations(map(uncast, value.inputs), 2):
        inner = _operands(second, "Mul")
        for x, root, *weights in itertools.permutations([first, *(inner or [second])]):
            whole = x.shape == value.shape and len(inner) != 1
            if whole and (found := _norm(x, root, weights)):
                return cast(found, value.dtype)
    return None
