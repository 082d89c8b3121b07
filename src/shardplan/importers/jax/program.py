"""Run a jaxpr's equations as traced values, with calls inlined and loops unrolled."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.hardware.dtypes import canonical_dtype, is_float
from shardplan.importers.jax import arithmetic, attention, indexing, layers
from shardplan.importers.jax.arithmetic import KeptAtRandom, known_number
from shardplan.importers.jax.parameters import Parameters
from shardplan.importers.jax.stacks import stacked, steps
from shardplan.importers.jax.variables import Equation, Variable, bind, values_of
from shardplan.importers.tracing.translation import translate
from shardplan.importers.tracing.values import (
    MAX_CONSTANT_BUFFER,
    Origin,
    Spec,
    Value,
    constant,
    keep_float32,
    name_calls,
    next_order,
)

# Each takes the specs of its results, the operands, and the primitive's parameters by name.
HANDLERS = arithmetic.HANDLERS | indexing.HANDLERS | layers.HANDLERS

MAX_STEPS = 10_000
CONTROL_FLOW_REMEDY = (
    "trace the branch that runs, choose between results with jnp.where, or loop a fixed number of"
    " times with lax.scan"
)

# Inlining these would lose their derivative rules, so each stays one equation.
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "call", *CUSTOM_CALLS), "call_jaxpr"),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), "call"),
}
# They say where or when a value is held, which is a plan's to decide.
_PLACEMENTS = "name sharding_constraint layout_constraint reshard device_put optimization_barrier"


def is_key(array: Any) -> bool:
    """Say whether an array holds the keys of random numbers."""
    return str(array.dtype).startswith("key<")


def spec_of(array: Any) -> Spec:
    """A complex number is priced as a real one of its width."""
    if not all(isinstance(size, int | np.integer) for size in array.shape):
        raise ShardplanError(f"shape {array.shape} is symbolic; trace it at its largest size")
    dtype = "uint64" if is_key(array) else str(array.dtype).replace("complex64", "float64")
    return Spec(tuple(map(int, array.shape)), canonical_dtype(dtype))


def _constant(atom: Any, array: Any) -> Variable:
    spec, is_traced = spec_of(atom.aval), isinstance(array, require("jax.core", "jax", "").Tracer)
    if math.prod(spec.shape) > MAX_CONSTANT_BUFFER:
        value = constant(spec, name="constant")
    elif is_traced or is_key(atom.aval) or "complex" in str(atom.aval.dtype):
        value = constant(spec)
    else:
        value = constant(spec, np.asarray(array, dtype=float if is_float(spec.dtype) else None))
    return Variable(spec.shape, atom.aval.dtype, value, array=array)


def _settled(variable: Variable) -> Variable:
    """Turn a loop's counter into a number, so that finding it doesn't retrace every step."""
    (value,) = values_of([variable])
    if (number := known_number(value)) is not None:
        variable.value = constant(Spec(value.shape, value.dtype), number)
    return variable


def _recorded(equation: Any, inputs: Sequence[Variable], made: Sequence[Value]) -> list[Variable]:
    """Return the results of an equation that is kept as it is."""
    primitive = equation.primitive
    kept = Equation(primitive.name, partial(bind, primitive), equation.params, inputs)
    avals = (each.aval for each in equation.outvars if hasattr(each.aval, "dtype"))
    return [kept.gives(a.shape, a.dtype, value) for a, value in zip(avals, made, strict=True)]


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


def _scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are the same at every step, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


def _asks_for_float32(params: Mapping[str, Any]) -> bool:
    """Whether a matmul has `precision="highest"` of its own, and not as the program's default."""
    if params.get("precision") is None:
        return False
    jax = require("jax", "jax", "from_jax")
    highest = (jax.lax.Precision.HIGHEST,) * 2
    return params["precision"] == highest and jax.config.jax_default_matmul_precision is None


def _depends_on_data(equation: Any, inputs: Sequence[Variable]) -> list[Variable]:
    """Refuse control flow, unless it reads only constants, as a sampler's does, and is free."""
    if all(each.origin == Origin.CONSTANT for each in values_of(inputs)):
        return _recorded(equation, inputs, list(map(constant, _specs(equation))))
    raise _refusal(
        equation, f"control flow that depends on data can't be planned; {CONTROL_FLOW_REMEDY}"
    )


class Interpreter:
    """Evaluates jaxprs on variables, and gives each its value."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def run(self, body: Any, inputs: Sequence[Variable], place: _Place = _TOP) -> list[Variable]:
        """Return the outputs of a jaxpr, closed or not."""
        jaxpr, closed_over = getattr(body, "jaxpr", body), getattr(body, "consts", ())
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {v: _constant(v, x) for v, x in zip(jaxpr.constvars, closed_over, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Variable]:
            tensors = (each for each in atoms if hasattr(each.aval, "dtype"))  # not tokens
            return [_constant(x, x.val) if hasattr(x, "val") else known[x] for x in tensors]

        fused = attention.calls_in(jaxpr.eqns)
        for equation in jaxpr.eqns:
            made = self._equation(equation, read(equation.invars), place.within(equation))
            results = (each for each in equation.outvars if hasattr(each.aval, "dtype"))
            known.update(zip(results, made, strict=True))
            for atom in filter(fused.__contains__, equation.outvars):
                whole = attention.as_one_equation(fused[atom], read, place.within(equation).scope)
                known[atom] = whole if whole and whole.shape == known[atom].shape else known[atom]
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[Variable], place: _Place) -> list[Variable]:
        name, given, values = equation.primitive.name, equation.params, values_of(inputs)
        if name in _PLACEMENTS.split():
            return inputs
        if name in _CALLS and given.get("name") == "_bernoulli":
            mask = KeptAtRandom(*_specs(equation)[0], Origin.CONSTANT, share=values[-1])
            return _recorded(equation, inputs, [mask])
        if name in _CALLS:
            made = self.run(given[_CALLS[name]], inputs, place)
            return _recorded(equation, inputs, values_of(made)) if name in CUSTOM_CALLS else made
        if control := {"scan": self._scan, "cond": self._cond, "while": self._while}.get(name):
            return control(equation, inputs, place)
        if not (specs := _specs(equation)):
            return []
        handler = partial(HANDLERS[name], specs, *values, **given) if name in HANDLERS else None
        start = next_order()
        translated = translate(f"lax.{name}", place.scope, handler, values, specs)
        if _asks_for_float32(given):
            keep_float32(translated, start)
        return _recorded(equation, inputs, translated)

    def _cond(self, equation: Any, inputs: list[Variable], place: _Place) -> list[Variable]:
        """A choice by platform is priced at its first branch, and made when it is compiled."""
        if (index := known_number(*values_of(inputs[:1]))) is None:
            return _depends_on_data(equation, inputs)
        made = self.run(equation.params["branches"][int(index)], inputs[1:], place)
        by_platform = equation.params.get("branches_platforms")
        return _recorded(equation, inputs, values_of(made)) if by_platform else made

    def _while(self, equation: Any, inputs: list[Variable], place: _Place) -> list[Variable]:
        """A loop can be unrolled if its test reads only a counter."""
        given, count = equation.params, 0
        tested, fixed = given["cond_nconsts"], given["cond_nconsts"] + given["body_nconsts"]
        carry, test = inputs[fixed:], given["cond_jaxpr"]
        while going := known_number(*values_of(self.run(test, inputs[:tested] + carry, place))):
            _check_steps(equation, place.repeats * (count + 1))
            inside = place.step("while", count, count + 1)
            made = self.run(given["body_jaxpr"], inputs[tested:fixed] + carry, inside)
            carry, count = list(map(_settled, made)), count + 1
        return _depends_on_data(equation, inputs) if going is None else carry

    def _scan(self, equation: Any, inputs: list[Variable], place: _Place) -> list[Variable]:
        given = equation.params
        length, (fixed, carried) = given["length"], _scan_counts(given)
        _check_steps(equation, place.repeats * length)
        carry, scanned = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        if not length:
            empty = _recorded(equation, inputs, list(map(constant, _specs(equation))))
            return [*carry, *empty[carried:]]
        loop = self._parameters.unstack(values_of(scanned)) or "scan"
        parts, rows = list(map(self._parameters.steps, values_of(scanned))), {}
        name_calls([each for column in parts for each in column], place.scope)
        columns = list(map(steps, scanned, parts))
        for step in range(length)[:: -1 if given["reverse"] else 1]:
            operands = [*inputs[:fixed], *carry, *(column[step] for column in columns)]
            made = self.run(given["jaxpr"], operands, place.step(loop, step, length))
            carry, rows[step] = list(map(_settled, made[:carried])), made[carried:]
        joined = list(map(stacked, zip(*(rows[step] for step in range(length)), strict=True)))
        name_calls(values_of(joined), place.scope)
        return [*carry, *joined]
