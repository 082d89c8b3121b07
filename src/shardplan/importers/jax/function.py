"""`shardplan.from_jax`: a function, traced on shapes alone."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.importers.extras import require
from shardplan.importers.jax.parameters import Parameters
from shardplan.importers.jax.program import CONTROL_FLOW_REMEDY, Interpreter, is_key, spec_of
from shardplan.importers.jax.scopes import name_by_weights
from shardplan.importers.tracing.assembly import assemble
from shardplan.importers.tracing.values import Value, constant, model_input, parameter


def from_jax(fn: Callable[..., Any], params: Any, *inputs: Any) -> Graph:
    """The graph of `fn(params, *inputs)`. The inputs have the global batch's shape.

    Leaves are arrays or `jax.ShapeDtypeStruct`s. Any other, such as a flag, is passed as it is.
    """
    jax = require("jax", "jax", "from_jax")
    if not callable(fn):
        raise ShardplanError(f"from_jax takes a function first, not a {type(fn).__name__}")
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__).strip("<>")
    leaves, structure = jax.tree_util.tree_flatten_with_path((params, *inputs))
    arguments = _argument_names(fn, len(inputs))
    sources: dict[int, Value] = {}
    tied: dict[int, Value] = {}
    for place, ((argument, *path), leaf) in enumerate(leaves):
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            root = [arguments[argument.idx]] if argument.idx or not path else []
            keys = (jax.tree_util.keystr([key], simple=True) for key in path)
            sources[place] = _source(".".join([*root, *keys]), leaf, is_input=argument.idx > 0)
            # One description of a shape is often reused for weights that differ.
            if not argument.idx and not isinstance(leaf, jax.ShapeDtypeStruct):
                sources[place] = tied.setdefault(id(leaf), sources[place])

    def flat(*tracers: Any) -> list[Any]:
        traced = dict(zip(sources, tracers, strict=True))
        given = [traced.get(place, leaf) for place, (_, leaf) in enumerate(leaves)]
        returned = jax.tree_util.tree_leaves(fn(*structure.unflatten(given)))
        return [each for each in returned if hasattr(each, "shape")]

    try:
        closed = jax.make_jaxpr(flat)(*(leaves[place][1] for place in sources))
    except Exception as error:
        raise ShardplanError(f"JAX can't trace {name}: {_why(jax, error)}") from error
    for source, traced in zip(sources.values(), closed.in_avals, strict=True):
        source.dtype = spec_of(traced).dtype  # JAX narrows 64-bit types
    parameters = Parameters()
    outputs = Interpreter(parameters).run(closed, list(sources.values()))
    parameters.freeze_stopped(outputs)
    name_by_weights(outputs)
    return assemble(name, parameters.unstacked(sources.values()), outputs)


def _argument_names(fn: Callable[..., Any], inputs: int) -> Sequence[str]:
    try:
        declared = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        declared = []
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + ["params", *(f"input_{index}" for index in range(inputs))][len(names) :]


def _source(name: str, leaf: Any, *, is_input: bool) -> Value:
    with naming(name):
        spec = spec_of(leaf)
    if is_key(leaf):
        return constant(spec)
    return model_input(name, spec) if is_input else parameter(name, spec)


def _why(jax: Any, error: Exception) -> str:
    libraries = (Path(jax.__file__).parent, Path(__file__).parent)
    places = [
        f" at {frame.filename}:{frame.lineno} ({frame.name})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    place = "".join(places[-1:])
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return f"its control flow depends on data{place}; {CONTROL_FLOW_REMEDY}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"it needs an array's values{place} ({reason}); compute with jax.numpy, fixed sizes"
            " and masks, and pass sizes as Python numbers"
        )
    return f"{reason}{place}; check that jax.eval_shape(fn, params, *inputs) works"
