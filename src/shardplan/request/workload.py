"""What a request runs, in the terms that engines with recipes state their rules in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardplan.graph.batch import first_input
from shardplan.graph.graph import Graph
from shardplan.graph.layers import blocks
from shardplan.graph.linears import linears
from shardplan.graph.slots import SlotMap
from shardplan.hardware.cluster import Cluster
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.routing import Router
from shardplan.request.jobs import language_config
from shardplan.request.parameters import storages
from shardplan.request.precision import Storage
from shardplan.request.request import Request
from shardplan.sizes import Dynamic


class ExpertSizes(NamedTuple):
    """How many experts each token chooses, and one expert's widths."""

    choices: int
    hidden: int
    features: int


@dataclass(frozen=True)
class Workload:
    """A language model on a batch. The graph is as it was before adapters or caches."""

    graph: Graph
    request: Request
    cluster: Cluster
    batch: int
    sequence: int
    layers: int
    kv_heads: int
    vocabulary: int
    hidden: int
    is_tied: bool  # the output head reads the embedding's table
    experts: int  # in a layer
    has_window: bool
    has_latent_attention: bool
    compute: str
    optimizers: frozenset[str | None]
    storages: tuple[Storage, ...]

    @classmethod
    def of(
        cls, graph: Graph, request: Request, cluster: Cluster, storages: tuple[Storage, ...]
    ) -> "Workload | None":
        """None for a graph that is no language model, since these engines build their own."""
        first = first_input(graph)
        ids = first.shape if first else ()
        layers = [block for block in blocks(graph, ()) if block.name is not None]
        in_layers = (node.info for each in layers for node in graph.nodes[each.start : each.end])
        attentions = [info for info in in_layers if isinstance(info, Attention)]
        tables = [node.inputs[0] for node in graph.nodes if node.info.type == "Embedding"]
        is_fixed = len(ids) == 2 and not any(isinstance(size, Dynamic) for size in ids)
        if not (is_fixed and tables and 0 < len(layers) == len(attentions)):
            return None
        types = {node.info.type for node in graph.nodes}
        factors = [factor for each in attentions for factor in each.rule.factors]
        grouped = [node.info for node in graph.nodes if isinstance(node.info, GroupedMatMul)]
        return cls(
            graph,
            request,
            cluster,
            batch=ids[0],
            sequence=ids[1],
            layers=len(layers),
            kv_heads=math.gcd(*(each.size for each in factors if each.name == "KV_heads")),
            vocabulary=graph.tensors[tables[0]].shape[0],
            hidden=graph.tensors[tables[0]].shape[1],
            is_tied=sum(tables[0] in node.inputs for node in graph.nodes) > tables.count(tables[0]),
            experts=math.gcd(*(each.inputs[1][0] for each in grouped)),
            has_window=any(each.window for each in attentions),
            has_latent_attention="ExpandKV" in types,
            compute=attentions[0].output_dtypes[0],
            optimizers=frozenset([request.optimizer, *request.optimizer_for.values()]),
            storages=storages,
        )

    @property
    def has_experts(self) -> bool:
        """Whether any layer does."""
        return self.experts > 0

    @property
    def further_tokens(self) -> int:
        """How many heads predict a token after the next."""
        return max(0, sum(node.info.type == "CrossEntropy" for node in self.graph.nodes) - 1)

    @property
    def config(self) -> dict[str, Any]:
        """Its language model's; empty for a graph that came from none."""
        return language_config(self.graph)

    @property
    def model_type(self) -> str:
        """As its config names its language model; empty for a graph that came from none."""
        return str(self.config.get("model_type") or "").lower()

    @property
    def is_causal_language_model(self) -> bool:
        """Whether each token sees only earlier ones, and the head scores the whole vocabulary."""
        attentions = (node.info for node in self.graph.nodes if isinstance(node.info, Attention))
        head = linears(self.graph)[-1].node.info
        return all(each.causal for each in attentions) and head.outputs[0][-1] == self.vocabulary

    @cached_property
    def expert_sizes(self) -> ExpertSizes | None:
        """None without experts."""
        infos = [node.info for node in self.graph.nodes]
        routers = [info for info in infos if isinstance(info, Router)]
        matmuls = [info for info in infos if isinstance(info, GroupedMatMul)]
        if not (routers and matmuls):
            return None
        down = matmuls[-1]
        return ExpertSizes(routers[0].outputs[0][-1], down.outputs[0][-1], down.inputs[0][-1])

    @cached_property
    def expanded_width(self) -> int:
        """Of a token's keys and values in all heads, as latent attention expands them; else 0."""
        infos = (node.info for node in self.graph.nodes)
        return max((info.inputs[0][-1] for info in infos if info.type == "ExpandKV"), default=0)

    @cached_property
    def most_slices(self) -> tuple[int, int]:
        """Of dense MLPs, and of experts: an even split of their features must divide this, or it
        cuts a quantisation group. It is 0 where there are no groups.
        """
        if not self.request.quantization:
            return 0, 0
        dense, routed, stored = 0, 0, storages(self.graph, self.request, ())
        features, heads = map(SlotMap(self.graph).dimensions_with, ("features", "heads"))
        for each in linears(self.graph):
            group = own[each.depth] if (own := stored[each.weight].groups) else 1
            is_sliced = each.depth in features.get(each.weight, ()) and each.weight not in heads
            if is_sliced and group > 1:
                depth = self.graph.tensors[each.weight].shape[each.depth]
                groups = 1 if depth % group else depth // group
                if isinstance(each.node.info, GroupedMatMul):
                    routed = math.gcd(routed, groups)
                else:
                    dense = math.gcd(dense, groups)
        return dense, routed
