"""How a graph shows itself in a notebook."""

import math
from collections import Counter

from shardplan.errors import first_few
from shardplan.graph.parts import GraphParts, Tensor
from shardplan.hardware.dtypes import element_bytes
from shardplan.render.folding import fold
from shardplan.render.html import stacked
from shardplan.render.tables import Column, Page, Table
from shardplan.render.text import by, counted
from shardplan.units import show_bytes


def graph_html(graph: GraphParts) -> str:
    """Its size and its ends, then its operators with repeated layers folded."""

    def described(tensor: Tensor) -> str:
        return f"{tensor.dtype} {by(tensor.shape)}"

    def few(names: list[str]) -> list[str]:
        return [
            first_few([f"{name} ({described(graph.tensors[name])})" for name in names]) or "none"
        ]

    results = {name for node in graph.nodes for name in node.results}
    sources = [each for each in graph.tensors.values() if each.name not in results]
    sizes = [(math.prod(each.shape), each.dtype) for each in sources if each.parameter]
    weights = show_bytes(sum(size * element_bytes(dtype) for size, dtype in sizes))
    types = Counter(node.info.type for node in graph.nodes).most_common()
    facts = [
        ("Graph", [f"{graph.name}, {counted(sum(n for n, _ in sizes), 'parameter')} ({weights})"]),
        ("Inputs", few([each.name for each in sources if not (each.parameter or each.constant)])),
        ("Outputs", few(graph.outputs)),
        ("Operators", [first_few([f"{count:,} {type}" for type, count in types], 12) or "none"]),
    ]
    groups = fold({n.name: (n.info.type, described(graph.tensors[n.name])) for n in graph.nodes})
    columns = [Column("name", "Operator"), Column("type", "Type"), Column("result", "Result")]
    rows = [[label, *description] for label, _, description in groups]
    return stacked(Page(facts, {"operators": Table(columns, rows)}))
