"""Rewrites that pack the heads of attention, however transformers' models cut and rotate them."""

import itertools

from shardplan.importers.tracing.building import cast, concat, reshape, split, transpose
from shardplan.importers.tracing.rewrites.attention import (
    HEADS_FIRST,
    half_of,
    packed,
    rotary_operands,
)
from shardplan.importers.tracing.rewrites.matching import expect, made_from
from shardplan.importers.tracing.rewrites.views import uncast
from shardplan.importers.tracing.values import Value, op, rebuilt, results, rewrites

_BY_HEAD = ("RotaryEmbedding", "PartialRotary", "RMSNorm", "LayerNorm", "Cast")


@rewrites("Concat", only="torch")
def _is_rotary_by_halves(value: Value) -> Value | None:
    """Match `concat(first * cos - second * sin, second * cos + first * sin)`."""
    low, high = made_from(value, "Concat", 2)
    terms = (*made_from(low, "Sub", 2), *made_from(high, "Add", 2))
    (first, cos), (second, sin), *others = (made_from(each, "Mul", 2) for each in terms)
    expect(others == [(second, cos), (first, sin)] and bool(first.inputs))
    x = uncast(first.inputs[0])
    expect((half_of(first, x), half_of(second, x)) == (0, 1) and x.shape == value.shape)
    for table in (cos, sin):
        table.forms.setdefault("doubled", concat([table] * 2, -1))
    return cast(op("RotaryEmbedding", x, cos.forms["doubled"], sin.forms["doubled"]), value.dtype)


@rewrites("Add", only="torch")
def _is_rotary_with_heads_third(value: Value) -> Value | None:
    if value.rank != 4 or not (found := rotary_operands(value)):
        return None
    rotated = op(
        "RotaryEmbedding", *(transpose(each, HEADS_FIRST) for each in found if each.rank == 4)
    )
    expect(len(rotated.inputs) == 3)
    return cast(transpose(rotated, HEADS_FIRST), value.dtype)


@rewrites("Concat", only="torch")
def _rotates_the_start_of_each_head(value: Value) -> Value | None:
    rotated, rest = map(uncast, made_from(value, "Concat", 2))
    start, *tables = made_from(rotated, "RotaryEmbedding", 3)
    (x,) = made_from(start, "Slice")
    expect(made_from(rest, "Slice") == (x,) and x.shape == value.shape and value.info.axis == 3)
    expect(_span(start) == (0, start.shape[3]) and _span(rest) == (start.shape[3], x.shape[3]))
    if (whole := packed(x, heads_first=True)) is None:
        return None
    batch, heads, length, width = x.shape
    result = op("PartialRotary", whole, *tables, heads=heads, rotated=start.shape[3], leading=True)
    return cast(transpose(reshape(result, (batch, length, heads, width)), HEADS_FIRST), value.dtype)


def _span(part: Value) -> tuple[int, int]:
    """Where a slice starts and ends in the last dimension, which is the only one that it cuts."""
    begin, end = part.info.begin[-1], part.info.end[-1]
    expect(part.shape == (*part.inputs[0].shape[:-1], end - begin))
    return begin, end


@rewrites("Attention", only="torch")
def _splits_one_projection(value: Value) -> Value | None:
    """Three slices that make up a projection's result are one Split of it."""
    slices = [each.before(*_BY_HEAD) for each in value.inputs[:3]]
    (whole,) = made_from(slices[0], "Slice")
    expect(all(made_from(each, "Slice") == (whole,) for each in slices) and whole.rank == 3)
    ends = [0, *itertools.accumulate(each.shape[-1] for each in slices)]
    expect(list(map(_span, slices)) == [*itertools.pairwise(ends)] and ends[-1] == whole.shape[-1])
    parts = dict(zip(slices, split(whole, 2, [each.shape[2] for each in slices]), strict=True))

    def again(x: Value) -> Value:
        return parts.get(x) or rebuilt(x, again(x.inputs[0]), *x.inputs[1:])

    return rebuilt(value, *map(again, value.inputs[:3]), *value.inputs[3:])


@rewrites("Reshape", only="torch")
def _splits_each_head(value: Value) -> Value | None:
    """A part of every head, packed again, comes from a Split in groups."""
    (part,) = value.inputs
    (by_head,) = made_from(part, "Split")
    (whole,) = made_from(by_head, "Reshape")
    expect(by_head.rank == 4 and part.info.axis == 3 and whole.rank == value.rank == 3)
    expect(whole.shape[:2] == by_head.shape[:2] == value.shape[:2])
    groups = by_head.shape[2]
    sizes = [groups * shape[3] for shape in part.info.outputs]
    parts = {"sizes": sizes} if len(set(sizes)) > 1 else {"output_num": len(sizes)}
    if (key := ("in groups", *sizes)) not in by_head.forms:
        by_head.forms[key] = results("Split", whole, axis=2, groups=groups, **parts)
    packed_part: Value = by_head.forms[key][part.index]
    return packed_part
