"""Fused projections as the engines that build their own model hold them.

A checkpoint has all the queries' rows, then all the keys', and so on. No even split of those gives
a device whole heads, so such an engine reorders the rows as it loads them, with each group of heads
together. Megatron-LM's `linear_qkv` is laid out so, and vLLM's `QKVParallelLinear` loads so.
"""

import math

from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Node
from shardplan.graph.slots import SlotMap
from shardplan.graph.writing import to_document
from shardplan.operators.families.split import Split


def with_heads_together(graph: Graph) -> Graph:
    """Each Split that gives a mixer parts of unequal sizes cuts them from its groups of heads."""
    unequal = [at for at, node in enumerate(graph.nodes) if _cuts_unequal_parts(node)]
    if not unequal or any(node.info.type == "ExpandKV" for node in graph.nodes):
        return graph
    heads, document = SlotMap(graph).dimensions_with("heads"), to_document(graph)
    for at in unequal:
        node = graph.nodes[at]
        if any(len(node.info.inputs[0]) - 1 in heads.get(name, ()) for name in node.results):
            factors = (
                f
                for later in range(at, len(graph.nodes))
                for f in graph.nodes[later].info.rule.factors
            )
            groups = next((factor.size for factor in factors if factor.name == "KV_heads"), 1)
            document["nodes"][at]["groups"] = math.gcd(groups, *(x[-1] for x in node.info.outputs))
    return from_document(document)


def _cuts_unequal_parts(node: Node) -> bool:
    info = node.info
    if not (isinstance(info, Split) and info.groups == 1 and len(set(info.sizes)) > 1):
        return False
    return info.require_axis(info.axis) == len(info.inputs[0]) - 1
