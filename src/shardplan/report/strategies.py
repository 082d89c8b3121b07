"""An operator's strategies as a table."""

from collections.abc import Sequence

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.units import show_seconds
from shardplan.operators.info import OperatorInfo
from shardplan.operators.strategy import Strategy
from shardplan.report.text import compact, counted, labelled, table

_SHAPES = ("Splits", "Device matrix", "Tensor maps", "Slices")
_NUMBERS = ("Repeats", "Sum over", "Compute", "All-reduce", "Total", "Reduce-scatter")


def strategies_table(info: OperatorInfo, cluster: Cluster, strategies: Sequence[Strategy]) -> str:
    """What the operator is, then a row for each strategy."""
    head = [
        labelled("Operator", repr(info)),
        labelled("Rule", repr(info.rule)),
        labelled("Cluster", repr(cluster)),
        labelled(
            "Times",
            f"{counted(len(strategies), 'strategy', 'strategies')}, forward pass only. The total"
            " finishes any sum by all-reduce; a reduce-scatter can take its place.",
        ),
    ]
    return "\n".join([*head, "", table([*_SHAPES, *_NUMBERS], map(_row, strategies), _NUMBERS)])


def _row(strategy: Strategy) -> list[str]:
    reduces = strategy.reduction_size > 1
    return [
        compact(strategy.splits),
        "x".join(map(str, strategy.device_matrix)),
        compact(strategy.tensor_maps),
        ", ".join("x".join(map(str, shape)) or "scalar" for shape in strategy.slice_shapes),
        str(strategy.repeats),
        str(strategy.reduction_size) if reduces else "-",
        show_seconds(strategy.compute_seconds),
        show_seconds(strategy.reduction_seconds) if reduces else "-",
        show_seconds(strategy.seconds),
        show_seconds(strategy.reduce_scatter_seconds) if reduces else "-",
    ]
