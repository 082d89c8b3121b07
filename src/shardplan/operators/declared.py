"""A rule whose factors take their sizes from the shapes of the inputs."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from shardplan.errors import ShardplanError, unknown
from shardplan.layout.layout import Shape
from shardplan.operators.rule import Rule, dimensions_in, named

_DIMENSION = r"(?:\w+\b|\((?:\s*\w+\b)+\s*\)|\.\.\.)"
_SIDE = rf"(?:\s*(?:{_DIMENSION}|,))*\s*"


def sized_rule(
    text: str, shapes: Sequence[Shape], whole: Collection[str], stated: Mapping[str, int]
) -> Rule:
    """`...` stands for the same run of dimensions wherever it is written."""
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", text):
        raise ShardplanError(f"rule {text!r} is unclear; write it like 'm k, k n -> m n'")
    parts = text.partition("->")[0].split(",")
    if len(parts) != len(shapes):
        raise ShardplanError(f"rule {text!r} takes {len(parts)} inputs, not {len(shapes)}")
    spans = (s[len(dimensions_in(p)) - 1 :] for p, s in zip(parts, shapes, strict=True) if "." in p)
    spelled = text.replace("...", f" {' '.join(named('dimension', next(spans, ())))} ")
    operands = list(map(dimensions_in, re.split(",|->", spelled)))
    sizes = _sizes(operands[: len(shapes)], shapes, stated)
    for operand in operands:
        names = [name for dimension in operand for name in dimension]
        if len(set(names)) < len(names):
            raise ShardplanError(f"rule {text!r} has a factor twice in one operand; rename one")
        if missing := [name for name in names if name not in sizes]:
            raise ShardplanError(
                f"rule {text!r} can't find the size of {missing[0]} in {_listed(shapes)}; check"
                f" the ranks, or state it: {missing[0]}=..."
            )
    used = {name: sizes[name] for operand in operands for names in operand for name in names}
    whole = whole.split() if isinstance(whole, str) else whole
    for name in sorted({*whole, *stated} - set(used)):
        raise unknown("factor", name, used)
    rule = Rule.parse(spelled, used, whole=whole)
    if (expected := list(map(rule.shape, rule.inputs))) != list(shapes):
        raise ShardplanError(
            f"rule {text!r} needs inputs like {_listed(expected)}, not {_listed(shapes)}"
        )
    return rule


def _sizes(
    operands: list[list[list[str]]], shapes: Sequence[Shape], stated: Mapping[str, int]
) -> dict[str, int]:
    """Each dimension gives the size of its one factor that is still open."""
    sizes = dict(stated)
    if not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        raise ShardplanError(f"the sizes {sizes} must be positive whole numbers")
    dimensions = [
        pair
        for operand, shape in zip(operands, shapes, strict=True)
        for pair in zip(operand, shape, strict=False)
    ]
    for names, size in dimensions * len(dimensions):
        if len(left := [name for name in names if name not in sizes]) == 1:
            sizes[left[0]] = size // math.prod(sizes.get(name, 1) for name in names) or 1
    return sizes


def _listed(shapes: Sequence[Shape]) -> str:
    return " and ".join(map(str, shapes))
