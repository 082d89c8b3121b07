"""How an operator, a strategy, a layout, a cluster and a graph show themselves in a notebook."""

import math
from collections import Counter

from shardplan.errors import first_few
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.units import show_bytes
from shardplan.layout.layout import PENDING, REPLICATED, Layout, Placement
from shardplan.operators.info import OperatorInfo
from shardplan.operators.strategy import Strategy
from shardplan.report.folding import fold
from shardplan.report.html import stacked
from shardplan.report.strategies import strategies_table
from shardplan.report.tables import Column, Page, Table, count_column
from shardplan.report.text import by, counted

_SPLITTING = {
    "free": "splits the result",
    "summed": "leaves a sum to finish",
    "reduced": "adds all-reduces inside the operator",
    "whole": "is not allowed",
}


def operator(info: OperatorInfo) -> str:
    """Its rule, and what splitting each factor does."""
    columns = [Column("factor", "Factor"), Column("size", "Size", str)]
    rows = [[each.name, each.size, _SPLITTING[each.kind]] for each in info.rule.factors]
    return stacked(
        Page([("Operator", [repr(info)]), ("Rule", [repr(info.rule)])], {}),
        Table([*columns, Column("splitting", "Splitting it")], rows),
        "strategies(cluster) lists the ways to split it.",
    )


def strategy(own: Strategy) -> str:
    """Its row of the strategies' table, and its shards."""
    return stacked(strategies_table([own]), own.picture())


def layout(own: Layout) -> str:
    """What each mesh axis does."""

    def meaning(placement: Placement) -> str:
        if placement == REPLICATED:
            return "every device has the same values"
        if placement == PENDING:
            return "each device holds a term of a sum"
        dimension, blocks = placement
        return f"splits {f'each of {blocks:,} blocks of ' * (blocks > 1)}dimension {dimension}"

    columns = [count_column("axis", "Mesh axis"), Column("word", "Layout")]
    rows = [[axis, repr(Layout([each])), meaning(each)] for axis, each in enumerate(own)]
    return stacked(Table([*columns, Column("meaning", "Meaning")], rows))


def cluster(own: Cluster) -> str:
    """Its topology, then one device's figures and the totals."""
    device = own.device
    usable = device.usable_bytes
    compute = (
        f"{device.flops_per_second / 1e12:,.4g} TFLOP/s a device in bfloat16,"
        f" {own.devices * device.flops_per_second / 1e15:,.2f} PFLOP/s in all"
    )
    memory = (
        f"{show_bytes(usable)} a device after a reserve of {show_bytes(device.reserve_bytes)},"
        f" at {device.memory_bytes_per_second / 1e9:,.0f} GB/s;"
        f" {show_bytes(own.devices * usable)} in all"
    )
    return stacked(
        Page([("Cluster", [repr(own)]), ("Compute", [compute]), ("Memory", [memory])], {})
    )


def graph(own: Graph) -> str:
    """Its size and its ends, then its operators with repeated layers folded."""

    def described(tensor: Tensor) -> str:
        return f"{tensor.dtype} {by(tensor.shape)}"

    def few(names: list[str]) -> list[str]:
        return [first_few([f"{name} ({described(own.tensors[name])})" for name in names]) or "none"]

    results = {name for node in own.nodes for name in node.results}
    sources = [each for each in own.tensors.values() if each.name not in results]
    sizes = [(math.prod(each.shape), each.dtype) for each in sources if each.parameter]
    weights = show_bytes(sum(size * element_bytes(dtype) for size, dtype in sizes))
    types = Counter(node.info.type for node in own.nodes).most_common()
    facts = [
        ("Graph", [f"{own.name}, {counted(sum(n for n, _ in sizes), 'parameter')} ({weights})"]),
        ("Inputs", few([each.name for each in sources if not (each.parameter or each.constant)])),
        ("Outputs", few(own.outputs)),
        ("Operators", [first_few([f"{count:,} {type}" for type, count in types], 12) or "none"]),
    ]
    groups = fold({n.name: (n.info.type, described(own.tensors[n.name])) for n in own.nodes})
    columns = [Column("name", "Operator"), Column("type", "Type"), Column("result", "Result")]
    rows = [[label, *description] for label, _, description in groups]
    return stacked(Page(facts, {"operators": Table(columns, rows)}))
