"""The equations between a plan's tensors: those that one operator stands for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardplan.engines.jax.anchors import Anchors, View, viewed
from shardplan.engines.jax.shards.partition import is_inexact
from shardplan.importers.jax.variables import Depends, Equation, Variable, in_order, values_of

# An operator may read what such a tensor was made from, as a matmul does a transposed weight.
_SEEN_THROUGH = ("Reshape", "Transpose", "BroadcastTo", "Slice", "Cast")
_NO_GRADIENT = ("stop_gradient", "floor", "ceil", "round", "sign")
_NUMBERS = (int, float, np.generic, np.ndarray)
_MATMULS = ("dot_general", "conv_general_dilated", "attention")


class Region(NamedTuple):
    """A copy of some equations. `operands` gives the variable that each of its own stands for."""

    operands: dict[Variable, Variable]
    results: list[Variable]

    def differentiable(self) -> set[Variable]:
        """Return the operands that a gradient can reach."""

        def before(variable: Variable) -> Sequence[Variable]:
            stops = variable.equation and variable.equation.name in _NO_GRADIENT
            return () if stops else [each for each in variable.inputs if is_inexact(each.dtype)]

        inexact = [each for each in self.results if is_inexact(each.dtype)]
        return set(in_order(inexact, before)).intersection(self.operands)


def region_of(
    anchors: Anchors,
    made: Collection[Variable],
    results: Sequence[Variable],
    read: Mapping[str, Sequence[View]],
    matmul_dtype: Any = None,
) -> Region:
    """Copy the equations between `results` and the planned tensors, `read` after some views.

    Those in `made` are its own. What depends on no parameter and no read tensor is an operand too,
    so masks, tables and random numbers are left to XLA, which makes only each device's shard.
    """

    def is_read(variable: Variable) -> bool:
        return variable not in made and anchors.names.get(variable) in read

    def before(variable: Variable) -> Sequence[Variable]:
        if variable in made:
            return variable.inputs
        if variable in anchors.names:
            is_view = not is_read(variable) and values_of([variable])[0].type in _SEEN_THROUGH
            return variable.inputs if is_view else ()
        return variable.inputs if variable.depends or stored else ()

    stored = any(not anchors.tensors[name].variable.depends for name in read)
    copies: dict[Variable, Variable] = {}
    equations: dict[Equation, Equation] = {}
    operands: dict[Variable, Variable] = {}
    inside: set[Variable] = set()

    def copy_of(variable: Variable) -> Variable:
        if variable not in copies:
            is_number = not variable.shape and isinstance(variable.array, _NUMBERS)
            copies[variable] = variable if is_number else operand(variable, ())
        return copies[variable]

    def operand(variable: Variable, views: Sequence[View]) -> Variable:
        maker = Variable(views[-1].after if views else variable.shape, variable.dtype)
        operands[maker] = variable
        return viewed(maker, [result.inverse() for result in reversed(views)])

    for variable in in_order(results, before):
        maker = variable.equation
        if is_read(variable):
            copies[variable] = operand(variable, read[anchors.names[variable]])
        elif maker and not inside.isdisjoint(before(variable)):
            if maker not in equations:
                function, inputs = _in_type(maker, matmul_dtype), list(map(copy_of, maker.inputs))
                copy = Equation(maker.name, function, maker.params, inputs)
                for result in maker.results:
                    copy.gives(result.shape, result.dtype)
                equations[maker] = copy
            copies[variable] = equations[maker].results[maker.results.index(variable)]
        elif variable.depends != Depends.PARAMETERS:
            continue
        inside.add(variable)
    return Region(operands, list(map(copy_of, results)))


def _in_type(equation: Equation, dtype: Any) -> Callable[..., Sequence[Any]]:
    if dtype is None or equation.name not in _MATMULS:
        return equation.function
    return partial(_matmul, equation.function, dtype, equation.results[0].dtype)


def _matmul(function: Any, dtype: Any, wanted: Any, /, *operands: Any, **params: Any) -> list[Any]:
    narrowed = (x.astype(dtype) if is_inexact(x.dtype) else x for x in operands)
    return [function(*narrowed, **params | {"preferred_element_type": dtype})[0].astype(wanted)]
