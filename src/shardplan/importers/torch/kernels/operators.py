"""The operator that each opaque or stated call becomes, with its heads packed."""

import json
from typing import Any

from shardplan.importers.tracing.building import reshape, transpose
from shardplan.importers.tracing.rewrites.attention import HEADS_FIRST
from shardplan.importers.tracing.rewrites.matching import expect, made_from
from shardplan.importers.tracing.rewrites.views import uncast
from shardplan.importers.tracing.translation import Handlers, UnsupportedError
from shardplan.importers.tracing.values import Origin, Specs, Value, op, rebuilt, results


def _from_stated_call(
    out: Specs, operands: list[Value], tensors: list[Value], text: str
) -> tuple[Value, ...]:
    call = json.loads(text)
    exact = call["exact"] | dict(zip(call["names"], tensors, strict=True))
    return results(call["type"], *operands, exact=exact, **call["attributes"])


def _from_opaque_call(out: Specs, operands: list[Value], text: str) -> Value:
    """The call's own function and settings stay with the operator, which is run by them."""
    call = json.loads(text)
    named = dict(zip(call["names"], operands, strict=True))
    exact = {"function": call["function"], "settings": call["settings"]}
    return reshape(_BUILDERS[call["type"]](exact, **named), out[0].shape)


def _packed(x: Value) -> Value:
    return reshape(x, (*x.shape[:2], -1))


def _log_of_speeds(negated: Value) -> Value:
    """Return the `x` of `-exp(x)`."""
    return uncast(*made_from(uncast(*made_from(uncast(negated), "Neg")), "Exp"))


def _convolution(exact: Any, x: Value, weight: Value, bias: Value | None = None) -> Value:
    weight = reshape(weight, (weight.shape[0], 1, weight.shape[1]))
    return op("CausalConv", x, weight, *filter(None, [bias]), exact=exact)


def _delta_rule(exact: Any, query: Value, key: Value, value: Value, g: Value, beta: Value) -> Value:
    try:
        speeds, steps = made_from(uncast(g), "Mul", 2)
        (shifted,) = made_from(steps := uncast(steps), "Softplus")
        step, bias = map(uncast, made_from(uncast(shifted), "Add", 2))
        expect(bias.rank == 1 and steps.call is not None and not steps.call.exact["aten"].arguments)
        gates = [step, beta, _log_of_speeds(speeds), bias]
    except UnsupportedError:
        gates = [g, beta]
    operands = *map(_packed, (query, key, value)), *gates
    return op("GatedDeltaRule", *operands, key_heads=key.shape[2], exact=exact)


def _scan(exact: Any, **named: Value) -> Value:
    operands = *(_packed(named[name]) for name in "CBx"), named["dt"]
    by_head = _log_of_speeds(named["A"]), named["dt_bias"], named["D"]
    sizes = {"key_heads": named["B"].shape[2], "chunk": exact["settings"]["chunk_size"]}
    return op("Mamba2", *operands, *by_head, **sizes, exact=exact)


def _attention(exact: Any, sinks: Value | None = None, **operands: Value) -> Value:
    """The sinks take the place of the mask, once that has become a flag."""
    scale, softcap = (exact["settings"][key] for key in ("scaling", "softcap"))
    result = op("Attention", *operands.values(), scale=scale, softcap=softcap)
    expect("mask" not in operands or operands["mask"].origin != Origin.LIVE)
    if sinks is None:
        return result
    plain = result.before("Transpose", "Reshape")
    with_sinks = rebuilt(plain, *made_from(plain, "Attention", 3), sinks, sinks=True)
    if plain is result:
        return with_sinks
    return transpose(reshape(with_sinks, result.inputs[0].shape), HEADS_FIRST)


def _images(exact: Any, **operands: Value) -> Value:
    return op("PlaceImages", *operands.values(), **exact["settings"])


_BUILDERS: dict[str, Any] = {
    "CausalConv": _convolution,
    "GatedDeltaRule": _delta_rule,
    "Mamba2": _scan,
    "Attention": _attention,
    "PlaceImages": _images,
}
OWN_HANDLERS: Handlers = {
    "shardplan.opaque": _from_opaque_call,
    "shardplan.stated": _from_stated_call,
}
