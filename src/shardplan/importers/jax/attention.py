"""A call of `jax.nn.dot_product_attention`, found among the equations that it leaves in a jaxpr.

They run from one einsum to another, whose subscripts are in their names, and then rearrange the
result. A call with a window or with lengths is left as those equations.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from shardplan.extras import require
from shardplan.importers.jax.variables import Equation, Variable, values_of
from shardplan.importers.tracing.building import cast, transpose
from shardplan.importers.tracing.rewrites.attention import HEADS_FIRST
from shardplan.importers.tracing.values import Spec, constant, name_calls, op

_SCORES, _AVERAGE = "vmap(BTNH,BSNH->BNTS)", "vmap(BNTS,BSNH->BTNH)"
_QUERIES_AT_ONCE = 512  # without a fused kernel


def calls_in(equations: Sequence[Any]) -> dict[Any, Sequence[Any]]:
    """Return each call's equations, by the atom of its result."""
    calls, start = {}, None
    for at, equation in enumerate(equations):
        name, is_dot = (
            str(equation.source_info.name_stack),
            equation.primitive.name == "dot_general",
        )
        if is_dot and name.endswith(_SCORES):
            start = at
        elif is_dot and name.endswith(_AVERAGE) and start is not None:
            after = (each for each in equations[at + 1 :] if each.primitive.name != "transpose")
            if (last := next(after, None)) and last.primitive.name in ("reshape", "squeeze"):
                calls[last.outvars[0]] = equations[start : at + 1]
    return calls


def as_one_equation(
    equations: Sequence[Any], read: Callable[[Sequence[Any]], list[Variable]], scope: str
) -> Variable | None:
    """Return a call's result as that of one Attention operator, if it can be one."""
    made = {atom for each in equations for atom in each.outvars}
    atoms = (x for each in equations[1:-1] for x in each.invars if not hasattr(x, "val"))
    others = list(map(_ungrouped, read(list(dict.fromkeys(x for x in atoms if x not in made)))))
    key, grouped = sorted(read(equations[0].invars), key=lambda x: len(x.shape))
    value, _ = sorted(read(equations[-1].invars), key=lambda x: len(x.shape))
    query, names = _ungrouped(grouped), [e.params.get("name", e.primitive.name) for e in equations]
    scales = [
        x.val for e in equations if e.primitive.name == "mul" for x in e.invars if hasattr(x, "val")
    ]
    operands = [query, key, value, *others]
    if len(scales) != 1 or "iota" in names or any(len(x.shape) != 4 for x in operands):
        return None
    settings = {"scale": float(scales[0]), "causal": "tril" in names}
    if settings["causal"] and query.shape[1] != key.shape[1]:  # JAX aligns the starts, not the ends
        return None
    heads_first = (transpose(x, HEADS_FIRST) for x in values_of(operands[:3]))
    result = op("Attention", *heads_first, *values_of(others[:1]), **settings)  # a bias is first
    name_calls([result := cast(transpose(result, HEADS_FIRST), values_of([value])[0].dtype)], scope)
    numbers = np.arange(query.shape[1], dtype=np.int32)
    positions = Variable(
        numbers.shape, numbers.dtype, constant(Spec(numbers.shape, "int32")), array=numbers
    )
    equation = Equation("attention", _attend, settings, [*operands[:3], positions, *others])
    return equation.gives(query.shape, value.dtype, result)


def _ungrouped(x: Variable) -> Variable:
    """Go back to before a dimension was added for the query heads that share a key."""
    while len(x.shape) == 5 and x.equation and x.equation.name in ("reshape", "broadcast_in_dim"):
        x = x.inputs[0]
    return x


def _attend(
    query: Any,
    key: Any,
    value: Any,
    positions: Any,
    *others: Any,
    scale: float,
    causal: bool,
    **_: Any,
) -> list[Any]:
    """`positions` are the queries'. No scores are kept for the backward pass."""
    jax = require("jax", "jax", "to_jax")
    given = {"mask" if x.dtype == bool else "bias": x for x in others}

    def attend(query: Any, positions: Any, given: dict[str, Any], **kernel: str) -> Any:
        is_flagged = causal and query.shape[1] == key.shape[1]
        if causal and not is_flagged:
            visible = (positions[:, None] >= np.arange(key.shape[1]))[None, None]
            given = given | {"mask": visible & given.get("mask", True)}
        settings = {"scale": scale, "is_causal": is_flagged, **given, **kernel}
        return jax.nn.dot_product_attention(query, key, value, **settings)

    if jax.default_backend() == "gpu" and query.dtype.itemsize == 2:
        fused = partial(attend, implementation="cudnn")
        with suppress(NotImplementedError, RuntimeError, ValueError):  # cuDNN's own refusals
            jax.eval_shape(jax.grad(lambda x: fused(x, positions, given).sum()), query)
            return [fused(query, positions, given)]
    length = query.shape[1]
    size = -(-length // -(-length // _QUERIES_AT_ONCE))

    @jax.checkpoint  # type: ignore[untyped-decorator]
    def block(start: Any) -> Any:
        rows = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        own = {name: rows(x, axis=2) if x.shape[2] > 1 else x for name, x in given.items()}
        return attend(rows(query, axis=1), rows(positions), own)

    if size == length:
        return [block(0)]
    starts = np.minimum(np.arange(0, length, size), length - size)  # the last block may overlap
    *blocks, last = jax.lax.map(block, starts)
    return [jax.numpy.concatenate([*blocks, last[:, len(starts) * size - length :]], axis=1)]
