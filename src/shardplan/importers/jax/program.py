"""Run a jaxpr's equations as traced values, with calls inlined and loops unrolled."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import canonical_dtype, is_float
from shardplan.importers.extras import require
from shardplan.importers.jax import arithmetic, indexing, layers
from shardplan.importers.jax.arithmetic import KeptAtRandom, known_number
from shardplan.importers.jax.parameters import Parameters
from shardplan.importers.tracing.translation import translate
from shardplan.importers.tracing.values import (
    MAX_CONSTANT_BUFFER,
    Origin,
    Spec,
    Value,
    constant,
    name_calls,
    op,
)

# Each takes the specs of its results, the operands, and the primitive's parameters by name.
HANDLERS: dict[str, Callable[..., Any]] = arithmetic.HANDLERS | indexing.HANDLERS | layers.HANDLERS

MAX_STEPS = 10_000
CONTROL_FLOW_REMEDY = (
    "trace the branch that runs, choose between results with jnp.where, or loop a fixed number of"
    " times with lax.scan"
)

_CALLS = {
    **dict.fromkeys(("jit", "pjit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), "call"),
}


def is_key(array: Any) -> bool:
    """Whether it holds the keys of random numbers."""
    return str(array.dtype).startswith("key<")


def spec_of(array: Any) -> Spec:
    """A complex number is priced as a real one of its width."""
    if not all(isinstance(size, int | np.integer) for size in array.shape):
        raise ShardplanError(f"shape {array.shape} is symbolic; trace it at its largest size")
    dtype = "uint64" if is_key(array) else str(array.dtype).replace("complex64", "float64")
    return Spec(tuple(map(int, array.shape)), canonical_dtype(dtype))


def _constant(variable: Any, array: Any) -> Value:
    spec = spec_of(variable.aval)
    if math.prod(spec.shape) > MAX_CONSTANT_BUFFER:
        return constant(spec, name="constant")
    if is_key(variable.aval) or "complex" in str(variable.aval.dtype):
        return constant(spec)
    return constant(spec, np.asarray(array, dtype=float if is_float(spec.dtype) else None))


def _settled(value: Value) -> Value:
    """A loop's counter as a number, so that finding it doesn't retrace every step."""
    number = known_number(value)
    return value if number is None else constant(Spec(value.shape, value.dtype), number)


class _Place(NamedTuple):
    """`path` has the user's scopes and the numbers of steps. `repeats` counts enclosing steps."""

    path: tuple[str, ...] = ()
    is_named: bool = False
    repeats: int = 1

    def within(self, equation: Any) -> "_Place":
        stack = equation.source_info.name_stack.stack
        names = [str(each.name) for each in stack if type(each).__name__ == "Scope"]
        names = [name for name in names if "," not in name and "->" not in name]  # einsum's own
        return _Place((*self.path, *names), self.is_named or bool(names), self.repeats)

    def step(self, loop: str, number: int, count: int) -> "_Place":
        path = (*(self.path or [loop]), str(number))
        return _Place(path, self.is_named, self.repeats * count)

    @property
    def scope(self) -> str:
        return ".".join(self.path).replace("/", ".") if self.is_named else ""


_TOP = _Place()


def _refusal(equation: Any, reason: object) -> ShardplanError:
    sources = require("jax.extend.source_info_util", "jax", "from_jax")
    line = sources.summarize(equation.source_info)
    return ShardplanError(f"{equation.primitive.name} at {line or 'an unknown line'}: {reason}")


def _specs(equation: Any) -> list[Spec]:
    try:
        return [spec_of(each.aval) for each in equation.outvars if hasattr(each.aval, "dtype")]
    except ShardplanError as error:
        raise _refusal(equation, error) from None


def _check_steps(equation: Any, count: int) -> None:
    if count > MAX_STEPS:
        raise _refusal(
            equation,
            f"{count:,} steps is past the limit of {MAX_STEPS:,} that are unrolled; plan fewer"
            " steps, or the loop's body alone",
        )


def _depends_on_data(equation: Any, inputs: Sequence[Value]) -> list[Value]:
    """Among constants, such as a sampler's, it costs nothing whichever way it goes."""
    if all(each.origin == Origin.CONSTANT for each in inputs):
        return list(map(constant, _specs(equation)))
    raise _refusal(
        equation, f"control flow that depends on data can't be planned; {CONTROL_FLOW_REMEDY}"
    )


class Interpreter:
    """Evaluates jaxprs on values."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def run(self, body: Any, inputs: Sequence[Value], place: _Place = _TOP) -> list[Value]:
        """The outputs of a jaxpr, closed or not."""
        jaxpr, closed_over = getattr(body, "jaxpr", body), getattr(body, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {v: _constant(v, x) for v, x in zip(jaxpr.constvars, closed_over, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Value]:
            tensors = (each for each in atoms if hasattr(each.aval, "dtype"))  # not tokens
            return [_constant(x, x.val) if hasattr(x, "val") else values[x] for x in tensors]

        for equation in jaxpr.eqns:
            made = self._equation(equation, read(equation.invars), place.within(equation))
            results = (each for each in equation.outvars if hasattr(each.aval, "dtype"))
            values.update(zip(results, made, strict=True))
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[Value], place: _Place) -> Sequence[Value]:
        name, given = equation.primitive.name, equation.params
        if name in _CALLS and given.get("name") == "_bernoulli":
            return [KeptAtRandom(*_specs(equation)[0], Origin.CONSTANT, share=inputs[-1])]
        if name in _CALLS:
            return self.run(given[_CALLS[name]], inputs, place)
        if control := {"scan": self._scan, "cond": self._cond, "while": self._while}.get(name):
            return control(equation, inputs, place)
        if not (specs := _specs(equation)):
            return []
        handler = partial(HANDLERS[name], specs, *inputs, **given) if name in HANDLERS else None
        return translate(f"lax.{name}", place.scope, handler, inputs, specs)

    def _cond(self, equation: Any, inputs: list[Value], place: _Place) -> list[Value]:
        if (index := known_number(inputs[0])) is None:
            return _depends_on_data(equation, inputs)
        return self.run(equation.params["branches"][int(index)], inputs[1:], place)

    def _while(self, equation: Any, inputs: list[Value], place: _Place) -> list[Value]:
        """It can be unrolled if its test reads only a counter."""
        given, count = equation.params, 0
        tested, fixed = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
        carry = inputs[fixed:]
        while going := known_number(*self.run(given["cond_jaxpr"], inputs[:tested] + carry, place)):
            _check_steps(equation, place.repeats * (count + 1))
            inside = place.step("while", count, count + 1)
            made = self.run(given["body_jaxpr"], inputs[tested:fixed] + carry, inside)
            carry, count = list(map(_settled, made)), count + 1
        return _depends_on_data(equation, inputs) if going is None else carry

    def _scan(self, equation: Any, inputs: list[Value], place: _Place) -> list[Value]:
        given = equation.params
        length, fixed, carried = given["length"], given["num_consts"], given["num_carry"]
        _check_steps(equation, place.repeats * length)
        carry, scanned = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        if not length:
            return [*carry, *map(constant, _specs(equation)[carried:])]
        loop = self._parameters.unstack(scanned) or "scan"
        columns, rows = list(map(self._parameters.steps, scanned)), {}
        name_calls([each for column in columns for each in column], place.scope)
        for step in range(length)[:: -1 if given["reverse"] else 1]:
            own = [*inputs[:fixed], *carry, *(column[step] for column in columns)]
            made = self.run(given["jaxpr"], own, place.step(loop, step, length))
            carry, rows[step] = list(map(_settled, made[:carried])), made[carried:]
        in_order = zip(*(rows[step] for step in range(length)), strict=True)
        stacked = [op("Stack", *parts) for parts in in_order]
        name_calls(stacked, place.scope)
        return [*carry, *stacked]
