"""Rewrites that give one name to an activation, however it was written out."""

from collections.abc import Callable

import numpy as np

from shardplan.importers.tracing.building import cast
from shardplan.importers.tracing.evaluation import Array, sample
from shardplan.importers.tracing.values import Origin, Value, op, rewrites
from shardplan.importers.tracing.views import scalar_of

_PROBES = np.array([-3.0, -1.5, -0.4, 0.3, 1.0, 2.5])
# Loose enough for both forms of GeLU, and for constants rounded to bfloat16.
_TOLERANCE = 5e-3
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "GeLU": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "FastGeLU": lambda x: x / (1 + np.exp(-1.702 * x)),
}
_CURVES = ("Tanh", "Erf", "Erfc", "Sigmoid")
_MAX_OPERATORS = 12


@rewrites("Mul")
def _is_a_known_curve(value: Value) -> Value | None:
    """Follow the elementwise operators back to one tensor, and try the formula on some numbers."""
    frontier, curved = {value}, False
    for _ in range(_MAX_OPERATORS if value.origin == Origin.LIVE else 0):
        last = max(frontier, key=lambda each: each.call.order if each.call else -1)
        if not last.call or not last.info.elementwise or last.shape != value.shape:
            return None
        frontier, curved = frontier - {last} | set(last.inputs), curved or last.type in _CURVES
        if curved and len(frontier) == 1:
            (x,) = frontier
            found = sample(value, [np.asarray(0)] * value.rank, given={x: _PROBES})
            for name, function in _ACTIVATIONS.items() if found is not None else ():
                if np.allclose(np.asarray(found), function(_PROBES), atol=_TOLERANCE):
                    return cast(op(name, x), value.dtype)
    return None


@rewrites("Maximum")
def _is_relu(value: Value) -> Value | None:
    return op("ReLU", *value.inputs) if scalar_of(value) == 0 else None


@rewrites("Mul", "Pow")
def _is_a_square(value: Value) -> Value | None:
    twice = len(value.inputs) == 2 and value.inputs[0] is value.inputs[1]
    squares = twice if value.type == "Mul" else scalar_of(value) == 2
    return op("Square", value.inputs[0]) if squares else None


@rewrites("Reciprocal", "Pow", "Div")
def _is_an_inverse_root(value: Value) -> Value | None:
    last = value.inputs[-1]
    if value.type == "Pow":
        return op("Rsqrt", last) if scalar_of(value) == -0.5 else None
    if last.type != "Sqrt" or scalar_of(value) is not None or value.origin != Origin.LIVE:
        return None
    numerator = value.inputs[0] if len(value.inputs) == 2 else (*value.info.scalars, 1.0)[0]
    return op("Mul", numerator, op("Rsqrt", *last.inputs))
