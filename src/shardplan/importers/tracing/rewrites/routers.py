"""Finding the router that made a mixture's weights and choices."""

from typing import Any

from shardplan.importers.tracing.building import cast, reshape
from shardplan.importers.tracing.rewrites.matching import expect, made_from, reduced_axes
from shardplan.importers.tracing.rewrites.views import scalar_of, unbroadcast, uncast
from shardplan.importers.tracing.translation import UnsupportedError
from shardplan.importers.tracing.values import Origin, Value, name_calls, rebuilt, results
from shardplan.layout.layout import Shape


def routed(weights: Value, choices: Value, tokens: Shape) -> tuple[Value, ...]:
    """Return weights and choices with tokens in this shape. An unknown router stays as written."""
    try:
        return _router(uncast(weights), choices, tokens)
    except UnsupportedError:
        return tuple(reshape(each, (*tokens, each.shape[-1])) for each in (weights, choices))


def _router(weights: Value, choices: Value, tokens: Shape) -> tuple[Value, ...]:
    exact: dict[str, Any] = {}
    if weights.type == "Mul" and (scale := scalar_of(weights)) is not None:
        exact["scale"], weights = scale, weights.inputs[0]
    if weights.type == "Mul" and (scales := uncast(weights.inputs[-1])).type == "Gather":
        expect(scales.inputs[1] is choices and scales.inputs[0].rank == 1)  # one for each expert
        plain, chosen = _router(uncast(weights.inputs[0]), choices, tokens)
        expect(not exact)
        return rebuilt(weights, plain, rebuilt(scales, scales.inputs[0], chosen)), chosen
    if normalize := weights.type == "Div":
        weights, total = made_from(weights, "Div", 2)
        if total.type == "Add" and (epsilon := scalar_of(total)) is not None:
            exact["epsilon"], total = epsilon, total.inputs[0]
        expect(made_from(total, "ReduceSum") == (weights,) and reduced_axes(total) == {1})
    if weights.call is choices.call:
        scores, scoring = uncast(_ranked(choices)), "softmax"
        (logits,) = made_from(scores, "Softmax")
        expect(scores.info.axis in (1, -1))
    elif weights.type == "Softmax":  # of the best alone, which is all of theirs, normalised
        expect(weights.inputs[0].call is choices.call and weights.info.axis in (1, -1))
        logits, scoring, normalize = _ranked(choices), "softmax", True
    else:
        scores, chosen = made_from(weights, "GatherElements", 2)
        expect(chosen is choices and weights.info.axis in (1, -1))
        logits, scoring = _scored(scores)
        if choices.origin == Origin.INDICES:  # a table has each token's experts
            exact["chosen"] = reshape(choices, (*tokens, choices.shape[1]))
        else:
            exact["groups"] = _groups(_ranked(choices), scores)
    logits = _unflattened(uncast(logits), tokens)
    routing = results(
        "Router", logits, k=choices.shape[1], scoring=scoring, normalize=normalize, exact=exact
    )
    name_calls(routing, (choices.call and choices.call.scope) or "")
    return routing


def _scored(scores: Value) -> tuple[Value, str]:
    """Return the logits of scores that each depend on one alone, and the scoring's name."""
    if scores.type == "Sigmoid":
        return scores.inputs[0], "sigmoid"
    (softplus,) = made_from(scores, "Sqrt")
    expect(
        softplus.type == "Softplus"
        and not (softplus.call and softplus.call.exact["aten"].arguments)
    )
    return softplus.inputs[0], "sqrtsoftplus"


def _ranked(best: Value) -> Value:
    """Return the scores that a TopK took the largest of, along their last dimension."""
    (scores,) = made_from(best, "TopK")
    expect(best.info.axis in (-1, best.rank - 1))
    expect(best.call is not None and best.call.exact.get("largest", True))
    return scores


def _groups(ranked: Value, scores: Value) -> tuple[Value, int, int, int]:
    """DeepSeek's tokens choose by biased scores, in the groups of experts whose best are highest.

    Gives the bias, and how many groups there are, are kept, and have their best scores counted.
    """
    if ranked.type == "Add":  # MiniMax's are all in one group
        plain, bias = made_from(ranked, "Add", 2)
        expect(plain is scores and bias.origin == Origin.CONSTANT and bias.rank == 1)
        return bias, 1, 1, 1
    hidden, biased = made_from(ranked, "Where", 2)
    plain, bias = made_from(biased, "Add", 2)
    for type in ("LogicalNot", "Cast", "Reshape", "BroadcastTo"):
        (hidden,) = made_from(hidden, type)
    (by_group,) = made_from(hidden, "Reshape")
    zeros, kept, ones = made_from(by_group, "Scatter", 3)
    expect(hidden.shape == (*by_group.shape, 1) and by_group.info.axis in (1, -1))
    (best,) = made_from(totals := _ranked(kept), "ReduceSum")
    expect(reduced_axes(totals) == {2} and totals.shape == by_group.shape)
    expect(plain is scores and made_from(_ranked(best), "Reshape") == (biased,))
    expect([_filling(zeros), _filling(ones)] == [0, 1])
    expect(bias.origin == Origin.CONSTANT and bias.rank == 1)
    expect((ranked.info.scalars[1] or 0) < -1e30)
    return bias, by_group.shape[1], kept.shape[1], best.shape[2]


def _filling(value: Value) -> float | None:
    known = unbroadcast(value).elements
    return known.item() if known is not None and known.size == 1 else None


def _unflattened(logits: Value, tokens: Shape) -> Value:
    """A matmul whose rows were flattened, and then widened, is made from them as they were."""
    if logits.type == "MatMul" and not logits.info.transpose_a:
        x, weight = logits.inputs
        if (flat := uncast(x)).type == "Reshape":
            apart = rebuilt(logits, cast(reshape(flat, (*tokens, x.shape[-1])), x.dtype), weight)
            logits.same_as = reshape(apart, logits.shape)
            return apart
    return reshape(logits, (*tokens, logits.shape[-1]))
