"""An operator's strategies as a table."""

import math
from collections.abc import Sequence

from shardplan.layout.layout import Shape
from shardplan.operators.info import Strategies
from shardplan.operators.rule import FactorKind, Rule
from shardplan.operators.strategy import Strategy
from shardplan.report.tables import Column, Page, Table, count_column, seconds_column
from shardplan.report.text import compact, counted

_FACTOR_WORDS = {
    "m": "rows",
    "k": "inner dimension",
    "n": "columns",
    "in": "input channels",
    "out": "output channels",
}
_ALL_REDUCED: dict[FactorKind, str] = {"reduced": "statistics", "summed": "the result"}


def _slices(shapes: Sequence[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


_COLUMNS = (
    Column("splits", "Splits"),
    Column("meaning", "What it splits"),
    Column("collective", "Collective"),
    Column("device_matrix", "Device matrix"),
    Column("tensor_maps", "Tensor maps"),
    Column("slice_shapes", "Slices"),
    count_column("repeats", "Repeats"),
    count_column("reduction_size", "Sum over"),
    seconds_column("compute_seconds", "Compute"),
    seconds_column("reduction_seconds", "All-reduce"),
    seconds_column("seconds", "Total"),
    seconds_column("reduce_scatter_seconds", "Reduce-scatter"),
)


def strategies_page(strategies: Strategies) -> Page:
    """What the operator is, then a row for each strategy."""
    times = (
        f"{counted(len(strategies), 'strategy', 'strategies')}, forward pass only. The total"
        " finishes any sum by all-reduce; a reduce-scatter can take its place."
    )
    facts = [
        ("Operator", [repr(strategies._info)]),
        ("Rule", [repr(strategies._info.rule)]),
        ("Cluster", [repr(strategies._cluster)]),
        ("Times", [times]),
    ]
    return Page(facts, {"strategies": strategies_table(strategies)})


def strategies_table(strategies: Sequence[Strategy]) -> Table:
    """One with no sum to finish has no figures for that."""
    return Table(_COLUMNS, list(map(_row, strategies)))


def _row(strategy: Strategy) -> list[object]:
    reduces = strategy.reduction_size > 1
    return [
        compact(strategy.splits),
        _meaning(strategy),
        _collective(strategy),
        "x".join(map(str, strategy.device_matrix)),
        compact(strategy.tensor_maps),
        _slices(strategy.slice_shapes),
        strategy.repeats,
        strategy.reduction_size if reduces else None,
        strategy.compute_seconds,
        strategy.reduction_seconds if reduces else None,
        strategy.seconds,
        strategy.reduce_scatter_seconds if reduces else None,
    ]


def _meaning(strategy: Strategy) -> str:
    """Such as `rows into 2, columns into 4`."""
    rule = strategy._rule
    counts = enumerate(strategy._layout.splits(len(rule.factors), strategy.device_matrix))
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


def _collective(strategy: Strategy) -> str:
    """What the forward pass needs to finish its result."""
    parts = []
    for kind, what in _ALL_REDUCED.items():
        axes = strategy._rule.axes_on(kind, strategy._layout)
        if (devices := math.prod(strategy.device_matrix[axis] for axis in axes)) > 1:
            parts.append(f"all-reduce of {what} over {devices:,}")
    return ", ".join(parts) or "none"
