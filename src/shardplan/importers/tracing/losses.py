"""The losses that frameworks share. A reduction is `none`, `mean` or `sum`."""

import math

from shardplan.importers.tracing.building import cast, reshape, transpose
from shardplan.importers.tracing.values import Value, op


def reduced(terms: Value, reduction: str) -> Value:
    """Over all their dimensions."""
    return (
        terms if reduction == "none" or not terms.rank else op(f"Reduce{reduction.title()}", terms)
    )


def likelihood(logs: Value, labels: Value, reduction: str) -> Value:
    """The negative of each label's entry. Classes are the second dimension."""
    if logs.type == "LogSoftmax" and logs.info.axis % logs.rank == 1 and reduction != "none":
        logits = transpose(logs.inputs[0], [0, *range(2, logs.rank), 1])
        count = 1 if reduction == "mean" else math.prod(labels.shape)
        return cast(op("Mul", op("CrossEntropy", logits, labels), count), logs.dtype)
    column = reshape(labels, (*labels.shape[:1], 1, *labels.shape[1:]))
    picked = reshape(op("GatherElements", logs, column, axis=1), labels.shape)
    return reduced(op("Neg", picked), reduction)


def against_shares(logits: Value, shares: Value, axis: int) -> Value:
    """Each row's cross-entropy against a distribution."""
    terms = op("Mul", op("LogSoftmax", logits, axis=axis), shares)
    return op("Neg", op("ReduceSum", terms, axis=[axis]))


def logistic(logits: Value, target: Value) -> Value:
    """Each element's binary cross-entropy."""
    return op("Sub", op("Softplus", logits), op("Mul", logits, target))


def binary(chances: Value, target: Value) -> Value:
    """The same, from probabilities."""
    hit = op("Mul", target, op("Log", chances))
    miss = op("Mul", op("Sub", 1, target), op("Log", op("Sub", 1, chances)))
    return op("Neg", op("Add", hit, miss))
