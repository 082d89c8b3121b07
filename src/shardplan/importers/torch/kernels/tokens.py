"""Rewrites that keep tokens as (batch, length, width), where a model flattens them for a while.

Operators on such tokens keep their roles, and the solver has no views to decide between them.
"""

import math

from shardplan.importers.tracing.building import cast, concat, reshape, sliced
from shardplan.importers.tracing.rewrites.matching import expect, made_from
from shardplan.importers.tracing.rewrites.views import scalar_of, uncast
from shardplan.importers.tracing.values import Origin, Value, rebuilt, rewrites
from shardplan.layout.layout import Shape

_NOT_BY_TOKEN = ("BroadcastTo", "Dropout", "PReLU", "Tril", "Triu")
_MOST_OPERATORS = 24  # in a row. A model that is flat throughout stays so


@rewrites("RMSNorm", only="torch")
def _stores_its_weight_less_one(value: Value) -> Value | None:
    x, weight = made_from(value, "RMSNorm", 2)
    if (weight := uncast(weight)).type != "Add" or scalar_of(weight) != 1:
        return None
    return rebuilt(value, x, uncast(weight.inputs[0]), exact={"weight_offset": 1})


@rewrites("Reshape", only="torch")
def _was_never_flat(value: Value) -> Value | None:
    (x,) = value.inputs
    if value.rank != 3 or x.rank not in (2, 4) or x.origin != Origin.LIVE:
        return None
    tokens = value.shape[:2]
    if x.type == "Slice" and x.shape == (*tokens, 1, value.shape[2]):  # one layer's own embedding
        every, start = x.inputs[0], x.info.begin[2] * value.shape[2]
        expect(every.shape[:2] == tokens and every.shape[3] == value.shape[2])
        return sliced(_by_token(every, tokens, _MOST_OPERATORS), 2, start, start + value.shape[2])
    return None if x.type in ("Reshape", "Split") else _by_token(x, tokens, _MOST_OPERATORS)


@rewrites("Reshape", only="torch")
def _is_copies_side_by_side(value: Value) -> Value | None:
    """Several residual streams all start as the embedding."""
    (copies,) = value.inputs
    (x,) = made_from(copies, "BroadcastTo")
    expect(copies.rank == 4 and x.shape == (*copies.shape[:2], 1, copies.shape[3]))
    expect(value.rank == 3 and value.shape[:2] == x.shape[:2] and x.origin == Origin.LIVE)
    return concat([reshape(x, (*x.shape[:2], x.shape[3]))] * copies.shape[2], 2)


def _by_token(x: Value, tokens: Shape, most: int) -> Value:
    """Make `x` again as (batch, length, the rest), if all the views behind it then fall away."""
    if (key := ("by token", tokens)) not in x.forms:
        x.forms[key] = _made_by_token(x, tokens, most)
    result: Value = x.forms[key]
    return result


def _made_by_token(x: Value, tokens: Shape, most: int) -> Value:
    heads, rest = divmod(int(math.prod(x.shape[:-1])), int(math.prod(tokens)))
    expect(most > 0 and not rest and x.call is not None)
    if x.type in ("Reshape", "Split"):
        source = reshape(x, (*tokens, heads * x.shape[-1]))
        expect(source.type != "Reshape")
        return source

    def operand(each: Value) -> Value:
        """A vector or a column suits a row of all the heads only if there is one."""
        expect(heads == 1 or each.shape in (x.shape, ()))
        return each if each.rank < 2 else _by_token(each, tokens, most - 1)

    if x.type in ("RMSNorm", "LayerNorm") and x.info.heads == 1:
        return rebuilt(x, operand(x.inputs[0]), *x.inputs[1:], heads=heads)
    if x.type == "MatMul" and heads == 1 and x.inputs[1].rank == 2 and not x.info.transpose_a:
        return rebuilt(x, operand(x.inputs[0]), x.inputs[1])
    expect(x.info.elementwise and x.type not in _NOT_BY_TOKEN)
    expect(all(each.rank < 2 or each.shape[:-1] == x.shape[:-1] for each in x.inputs))
    return cast(rebuilt(x, *map(operand, x.inputs)), x.dtype)
