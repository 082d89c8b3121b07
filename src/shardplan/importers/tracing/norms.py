"""Rewrites that find RMSNorm and LayerNorm in chains of small operators."""

import math

from shardplan.importers.tracing.building import cast
from shardplan.importers.tracing.values import Value, again, op, rewrites
from shardplan.importers.tracing.views import same, scalar_of, uncast


def reduced_axes(value: Value) -> set[int]:
    """Those of a reduction, counted from the front."""
    axis, rank = value.info.axis, value.inputs[0].rank
    axes = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return {each % rank for each in axes}


@rewrites("Div", "Mul")
def _is_a_mean(value: Value) -> Value | None:
    total, number = value.inputs[0], scalar_of(value)
    if total.type != "ReduceSum" or not number:
        return None
    count = math.prod(total.inputs[0].shape[axis] for axis in reduced_axes(total))
    if not math.isclose(number if value.type == "Div" else 1 / number, count, rel_tol=1e-6):
        return None
    return op("ReduceMean", *total.inputs, **total.info.attributes)


def _averaged(value: Value) -> Value | None:
    """What this is the mean of, over the last dimension."""
    mean = uncast(value)
    over_the_last = mean.type == "ReduceMean" and reduced_axes(mean) == {mean.inputs[0].rank - 1}
    return uncast(mean.inputs[0]) if over_the_last and mean.info.keep_dims else None


@rewrites("Mul")
def _divides_by_its_root_mean_square(value: Value) -> Value | None:
    for x, root in _either_way(value):
        shifted = uncast(root.inputs[0]) if root.type == "Rsqrt" else None
        if shifted is None or shifted.type != "Add" or (epsilon := scalar_of(shifted)) is None:
            continue
        squares = _averaged(shifted.inputs[0])
        if squares and squares.type == "Square" and same(uncast(squares.inputs[0]), x):
            type = "RMSNorm"
            if x.type == "Sub" and len(x.inputs) == 2:
                whole, mean = uncast(x.inputs[0]), _averaged(x.inputs[1])
                type, x = ("LayerNorm", whole) if mean and same(mean, whole) else (type, x)
            return cast(op(type, x, epsilon=epsilon), value.dtype)
    return None


@rewrites("Mul", "Add", "BiasAdd")
def _scales_or_shifts_a_norm(value: Value) -> Value | None:
    for norm, vector in _either_way(value):
        is_next = len(norm.inputs) == (1 if value.type == "Mul" else 2)
        if norm.type in ("RMSNorm", "LayerNorm") and is_next and vector.shape == norm.shape[-1:]:
            return cast(again(norm, *norm.inputs, vector), value.dtype)
    return None


def _either_way(value: Value) -> list[tuple[Value, Value]]:
    if len(value.inputs) != 2:
        return []
    first, second = map(uncast, value.inputs)
    return [(first, second), (second, first)]
