"""A split of an operator's factors, in plain words."""

import math
from collections.abc import Sequence

from shardplan.layout.layout import Layout
from shardplan.operators.rule import FactorKind, Rule

# What splitting each kind of factor does.
SPLITTING = {
    "free": "splits the result",
    "summed": "leaves a sum to finish",
    "reduced": "adds all-reduces inside the operator",
    "whole": "is not allowed",
}
_FACTOR_WORDS = {
    "m": "rows",
    "k": "inner dimension",
    "n": "columns",
    "in": "input channels",
    "out": "output channels",
}
_ALL_REDUCED: dict[FactorKind, str] = {"reduced": "statistics", "summed": "the result"}


def what_it_splits(rule: Rule, layout: Layout, mesh_sizes: Sequence[int]) -> str:
    """Such as `rows into 2, columns into 4`."""
    counts = enumerate(layout.splits(len(rule.factors), mesh_sizes))
    parts = [f"{_factor_words(rule, factor)} into {n:,}" for factor, n in counts if n > 1]
    return ", ".join(parts) or "nothing"


def _factor_words(rule: Rule, factor: int) -> str:
    """A factor that only has a number is named for its place in the first operand that has it."""
    name = rule.factors[factor].name
    if name in _FACTOR_WORDS:
        return _FACTOR_WORDS[name]
    if not name[-1].isdigit():
        return name.replace("_", " ")
    if sum(each.name.startswith("batch") for each in rule.factors) == 1 and name == "batch0":
        return "batch"
    operand = next(at for at, places in enumerate(rule.places) if factor in places)
    words = f"dimension {rule.places[operand][factor][0]}"
    if operand >= len(rule.inputs):
        return f"the result's {words}"
    return f"input {operand}'s {words}" if operand else words


def collectives_needed(rule: Rule, layout: Layout, mesh_sizes: Sequence[int]) -> str:
    """What the forward pass needs to finish its result."""
    parts = []
    for kind, what in _ALL_REDUCED.items():
        axes = rule.axes_on(kind, layout)
        if (devices := math.prod(mesh_sizes[axis] for axis in axes)) > 1:
            parts.append(f"all-reduce of {what} over {devices:,}")
    return ", ".join(parts) or "none"
