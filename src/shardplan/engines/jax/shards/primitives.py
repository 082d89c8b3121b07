"""The forms of JAX's primitives. One that has none runs whole on every device."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from shardplan.engines.jax.library import jax, jnp, lax
from shardplan.engines.jax.shards import lookups
from shardplan.engines.jax.shards.collectives import names_of, total
from shardplan.engines.jax.shards.forms import Form, Local, dimensions, local_sizes, rule_for
from shardplan.importers.jax.arithmetic import ELEMENTWISE
from shardplan.importers.jax.variables import Equation
from shardplan.operators.families.dimensions import aligned_words, rule_of, stretched
from shardplan.operators.registry import build
from shardplan.operators.rule import Rule, named

_ACROSS_DEVICES = {"max": lax.pmax, "min": lax.pmin, "or": lax.pmax, "and": lax.pmin}


def form_of(equation: Equation) -> Form | None:
    """Return an equation's form, or None if it has no rule or an empty operand."""
    if any(0 in each.shape for each in (*equation.inputs, *equation.results)):
        return None
    find = _elementwise if equation.name in ELEMENTWISE else _FORMS.get(equation.name)
    return find(equation, **equation.params) if find else None


def _all(equation: Equation) -> list[range]:
    return [range(len(equation.inputs))]


def _elementwise(equation: Equation, **_: Any) -> Form | None:
    (result,), name = equation.results, equation.name
    sizes = named("d", result.shape)
    if name == "bitcast_convert_type" and equation.inputs[0].shape != result.shape:
        return None
    words = [stretched(each.shape, sizes) or [] for each in equation.inputs]
    terms: Sequence[Collection[int]] = ()
    if all(jnp.issubdtype(each.dtype, jnp.floating) for each in (result, *equation.inputs)):
        terms = {"div": [[0]], "convert_element_type": [[0]]}.get(name, ())
    if name in ("add", "add_any", "sub", "neg", "copy", "mul"):
        terms = [[0], [1]] if name == "mul" else _all(equation)
    return Form(rule_for(equation, *words, list(sizes)), terms=terms)


def _broadcast(equation: Equation, broadcast_dimensions: Sequence[int], **given: Any) -> Form:
    def run(local: Local, x: Any) -> Sequence[Any]:
        return local.bind(x, shape=local.shapes[0], sharding=None)

    spans = zip(broadcast_dimensions, equation.inputs[0].shape, strict=True)
    words = ["1" if size == 1 else f"d{axis}" for axis, size in spans]
    return Form(rule_for(equation, words, dimensions(len(given["shape"]))), run, [[0]])


def _reshape(equation: Equation, **given: Any) -> Form | None:
    def run(local: Local, x: Any) -> Sequence[Any]:
        return [x.reshape(local.shapes[0])]

    shapes, target = (equation.inputs[0].shape,), {"shape": equation.results[0].shape}
    if given.get("new_sizes") is not None and given["dimensions"] is not None:
        return None
    return Form(build("Reshape", shapes, ("float32",), target).rule, run, [[0]])


def _transpose(equation: Equation, permutation: Sequence[int]) -> Form:
    words = dimensions(len(permutation))
    return Form(rule_for(equation, words, [words[axis] for axis in permutation]), terms=[[0]])


def _tile(equation: Equation, reps: Sequence[int]) -> Form:
    sizes, copies = named("d", equation.inputs[0].shape), named("copies", tuple(reps))
    result = [f"({count} {word})" for count, word in zip(copies, sizes, strict=True)]
    return Form(rule_of([list(sizes)], [result], sizes | copies, whole=copies))


def _aligned(equation: Equation, changed: Collection[int]) -> Rule:
    """All dimensions but the changed ones split alike. Scalars stay as they are."""
    shapes = [each.shape for each in (*equation.inputs, *equation.results)]
    return rule_for(equation, *aligned_words(shapes, changed)[0])


def _along(key: str, equation: Equation, **given: Any) -> Form:
    axes = given.get(key, -1)
    rank, axes = len(equation.inputs[0].shape), axes if isinstance(axes, tuple) else [axes]
    return Form(_aligned(equation, [axis % rank for axis in axes]))


def _cut(equation: Equation) -> Rule:
    """Make the rule of a window. The dimensions that it doesn't take in full stay whole."""
    shapes = [each.shape for each in (*equation.inputs, *equation.results) if each.shape]
    return _aligned(equation, [a for a, n in enumerate(zip(*shapes, strict=True)) if len({*n}) > 1])


def _slice(equation: Equation, **given: Any) -> Form:
    key = "limit_indices" if equation.name == "slice" else "slice_sizes"

    def run(local: Local, x: Any, *starts: Any) -> Sequence[Any]:
        sizes = local_sizes(given[key], equation.inputs[0].shape, x.shape)
        return local.bind(x, *starts, **{key: sizes})

    return Form(_cut(equation), run, [[0]])


def _pad(equation: Equation, padding_config: Sequence[Sequence[int]]) -> Form:
    return Form(_aligned(equation, [axis for axis, pads in enumerate(padding_config) if any(pads)]))


def _parts(equation: Equation, **given: Any) -> Form:
    """In a split or a join, each device has its share of every part, if the parts are equal."""
    joins = equation.name == "concatenate"
    axis = given["dimension" if joins else "axis"]
    parts = equation.inputs if joins else equation.results
    if len({each.shape for each in parts}) > 1:
        return Form(_aligned(equation, [axis]), terms=_all(equation))

    def run(local: Local, *operands: Any) -> Sequence[Any]:
        sizes = {"sizes": tuple(each[axis] for each in local.shapes)} if "sizes" in given else {}
        return local.bind(*operands, **sizes)

    sizes = named("d", parts[0].shape)
    joined = list(sizes)
    joined[axis] = f"(parts d{axis})"
    sides = [[joined], [list(sizes)] * len(parts)][:: -1 if joins else 1]
    rule = rule_of(sides[0], sides[1], sizes | {"parts": len(parts)}, whole=["parts"])
    return Form(rule, run, _all(equation))


def _stack(equation: Equation, axis: int) -> Form:
    joins = equation.name == "stack"
    parts = equation.inputs if joins else equation.results
    words = dimensions(len(parts[0].shape))
    joined, apart = [*words[:axis], "whole", *words[axis:]], [words] * len(parts)
    operands = [*apart, joined] if joins else [joined, *apart]
    return Form(rule_for(equation, *operands), terms=_all(equation))


def _reduction(equation: Equation, axes: Sequence[int], **_: Any) -> Form:
    words, word = dimensions(len(equation.inputs[0].shape)), equation.name.removeprefix("reduce_")
    over = [words[axis] for axis in axes]
    rule = partial(rule_for, equation, words, [each for each in words if each not in over])
    if word in _ACROSS_DEVICES:
        return Form(rule(reduced=over), partial(_extreme, _ACROSS_DEVICES[word]))
    return Form(rule(), terms=[[0]]) if word == "sum" else Form(rule(whole=over))


def _extreme(across_devices: Any, local: Local, x: Any) -> Sequence[Any]:
    """Ties share the gradient, as they do on one device."""
    if not (names := names_of(local.rule.axes_on("reduced", local.strategy), local.mesh)):
        return local.bind(x)
    axes = local.equation.params["axes"]

    def forward(x: Any) -> tuple[Any, tuple[Any, Any]]:
        best = across_devices(local.bind(x)[0], names)
        return best, (x, best)

    def backward(kept: tuple[Any, Any], gradient: Any) -> tuple[Any]:
        hits = kept[0] == jnp.expand_dims(kept[1], axes)
        count = total(hits.sum(axes, jnp.float32), names).astype(gradient.dtype)
        return (jnp.where(hits, jnp.expand_dims(gradient / count, axes), 0),)

    extreme = jax.custom_vjp(lambda x: forward(x)[0])
    extreme.defvjp(forward, backward)
    return [extreme(x)]


def _dot(equation: Equation, dimension_numbers: Any, **_: Any) -> Form:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    left, right = (dimensions(len(x.shape), p) for x, p in zip(equation.inputs, "ab", strict=True))
    for of_b, of_a in zip((*summed_b, *batch_b), (*summed_a, *batch_a), strict=True):
        right[of_b] = left[of_a]
    result = [left[axis] for axis in batch_a]
    result += [word for word in (*left, *right) if (word in left) != (word in right)]
    return Form(rule_for(equation, left, right, result))


def _attention(equation: Equation, **_: Any) -> Form:
    query, key, _value, _positions, *masks = (each.shape for each in equation.inputs)
    sizes = dict(zip(("batch", "keys", "KV_heads", "width"), key, strict=True))
    sizes |= {"queries": query[1], "groups": query[2] // key[2]}
    heads = "(KV_heads groups)"
    scores = {"batch": query[0], heads: query[2], "queries": query[1], "keys": key[1]}
    of_query, of_key = ["batch", "queries", heads, "width"], ["batch", "keys", "KV_heads", "width"]
    words = [of_query, of_key, of_key, ["queries"], *(stretched(x, scores) or [] for x in masks)]
    return Form(rule_of(words, [of_query], sizes, whole=["keys", "width"]))


def _convolution(equation: Equation, dimension_numbers: Any, **given: Any) -> Form | None:
    if given["batch_group_count"] > 1:
        return None
    is_dense = given["feature_group_count"] == 1
    operands = []
    for number, shared in enumerate([("batch", "in"), ("out", "in"), ("batch", "out")]):
        order = dimension_numbers[number]
        words = dimensions(len(order), f"whole{number}_")
        for axis, word in zip(order, shared, strict=False):
            words[axis] = word if is_dense or word == "batch" else words[axis]
        operands.append(words)
    return Form(rule_for(equation, *operands))


def _pool(equation: Equation, **given: Any) -> Form:
    keys = ("window_dimensions", "window_strides", "base_dilation", "padding")
    spans = enumerate(zip(*(given[key] for key in keys), strict=True))
    changed = [axis for axis, (*steps, padding) in spans if max(steps) > 1 or any(padding)]
    return Form(_aligned(equation, changed), terms=[[0]] if equation.name.endswith("sum") else [])


_BY_NAMES: dict[str, Callable[..., Form | None]] = {
    "reshape squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "tile": _tile,
    "slice dynamic_slice": _slice,
    "dynamic_update_slice": lambda equation: Form(_cut(equation)),
    "pad": _pad,
    "split concatenate": _parts,
    "stack unstack": _stack,
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin": _reduction,
    "reduce_window_sum reduce_window_max reduce_window_min": _pool,
    "cumsum cumprod cummax cummin cumlogsumexp top_k": partial(_along, "axis"),
    "sort": partial(_along, "dimension"),
    "rev": partial(_along, "dimensions"),
    "gather": lookups.gather,
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": lookups.scatter,
    "dot_general": _dot,
    "attention": _attention,
    "conv_general_dilated": _convolution,
}
_FORMS = {name: form for names, form in _BY_NAMES.items() for name in names.split()}
