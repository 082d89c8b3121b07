"""An operator's strategies as a table."""

from collections.abc import Sequence

from shardplan.layout.layout import Shape
from shardplan.operators.info import Strategies
from shardplan.operators.strategy import Strategy
from shardplan.report.tables import Column, Page, Table, count_column, seconds_column
from shardplan.report.text import compact, counted


def _slices(shapes: Sequence[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


_COLUMNS = (
    Column("splits", "Splits"),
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
