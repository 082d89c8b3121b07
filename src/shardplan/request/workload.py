"""What a request runs, in the terms that engines with recipes state their rules in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardplan.graph.batch import first_input
from shardplan.graph.graph import Graph
from shardplan.graph.layers import blocks
from shardplan.graph.linears import linears
from shardplan.graph.rewrites.images import image_tokens, without_images
from shardplan.graph.slots import SlotMap
from shardplan.hardware.cluster import Cluster
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.recurrent import Recurrence
from shardplan.operators.families.routing import Router
from shardplan.operators.families.sparse_attention import CompressedAttention
from shardplan.request.jobs import language_config
from shardplan.request.parameters import storages
from shardplan.request.precision import Storage
from shardplan.request.request import Request
from shardplan.sizes import Dynamic

_MIXERS = (Attention, CompressedAttention, Recurrence)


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
    has_joined_layers: bool  # no pipeline can be cut between some
    kv_heads: int
    vocabulary: int
    hidden: int
    is_tied: bool  # the output head reads the embedding's table
    experts: int  # in a layer
    has_window: bool
    has_sinks: bool
    has_images: bool
    has_latent_attention: bool
    compute: str
    optimizers: frozenset[str | None]
    storages: tuple[Storage, ...]

    @classmethod
    def of(
        cls, graph: Graph, request: Request, cluster: Cluster, storages: tuple[Storage, ...]
    ) -> "Workload | None":
        """None for a graph that is no language model, since these engines build their own."""
        has_images = image_tokens(graph) > 0
        first = first_input(graph := without_images(graph))
        ids = first.shape if first else ()
        layers = [block for block in blocks(graph, ()) if block.name is not None]
        in_layers = (node.info for each in layers for node in graph.nodes[each.start : each.end])
        mixers = [info for info in in_layers if isinstance(info, _MIXERS)]
        tables = [node.inputs[0] for node in graph.nodes if node.info.type == "Embedding"]
        is_fixed = len(ids) == 2 and not any(isinstance(size, Dynamic) for size in ids)
        if not (is_fixed and tables and 0 < len(mixers) <= len(layers)):
            return None
        types = {node.info.type for node in graph.nodes}
        factors = [factor for each in mixers for factor in each.rule.factors]
        grouped = [node.info for node in graph.nodes if isinstance(node.info, GroupedMatMul)]
        return cls(
            graph,
            request,
            cluster,
            batch=ids[0],
            sequence=ids[1],
            layers=len(layers),
            has_joined_layers=any(each.is_joined for each in layers),
            kv_heads=math.gcd(*(each.size for each in factors if each.name == "KV_heads")),
            vocabulary=graph.tensors[tables[0]].shape[0],
            hidden=graph.tensors[tables[0]].shape[1],
            is_tied=sum(tables[0] in node.inputs for node in graph.nodes) > tables.count(tables[0]),
            experts=math.gcd(*(each.inputs[1][0] for each in grouped)),
            has_window=any(each.attributes.get("window") for each in mixers),
            has_sinks=any(each.attributes.get("sinks") for each in mixers),
            has_images=has_images,
            has_latent_attention="ExpandKV" in types,
            compute=request.precision.compute or mixers[0].output_dtypes[0],
            optimizers=frozenset([request.optimizer, *request.optimizer_for.values()]),
            storages=_without_idle(storages, graph, request),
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
    def most_slices(self) -> dict[str | None, int]:
        """An even split of an MLP's features must divide this, or it cuts a quantisation group.

        It is by the type of the experts' weights, and for dense MLPs under None.
        """
        most: dict[str | None, int] = {}
        if not self.request.quantization:
            return most
        stored = storages(self.graph, self.request, ())
        features, heads = map(SlotMap(self.graph).dimensions_with, ("features", "heads"))
        for each in linears(self.graph):
            group = own[each.depth] if (own := stored[each.weight].groups) else 1
            is_sliced = each.depth in features.get(each.weight, ()) and each.weight not in heads
            if is_sliced and group > 1:
                depth = self.graph.tensors[each.weight].shape[each.depth]
                is_routed = isinstance(each.node.info, GroupedMatMul)
                key = stored[each.weight].weights if is_routed else None
                most[key] = math.gcd(most.get(key, 0), 1 if depth % group else depth // group)
        return most


def _without_idle(
    every: tuple[Storage, ...], graph: Graph, request: Request
) -> tuple[Storage, ...]:
    """A tower that never runs gets no gradients, though nothing was frozen."""
    read = (graph.tensors[name] for node in graph.nodes for name in node.inputs)
    is_any_frozen = request.freeze or any(x.parameter and not x.requires_grad for x in read)
    if is_any_frozen or request.adapters or not request.optimizer:
        return every
    return tuple(each for each in every if each.gradients) or every
