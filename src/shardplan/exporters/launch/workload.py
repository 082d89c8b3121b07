"""What a saved plan runs, in the terms that frameworks state their rules in."""

import math
from dataclasses import dataclass

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.graph.batch import first_input
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.layers import blocks
from shardplan.operators.families.attention import Attention
from shardplan.planner.plan import Plan
from shardplan.planner.precision import Storage
from shardplan.sizes import Dynamic


@dataclass(frozen=True)
class Workload:
    """A language model on a batch."""

    graph: Graph
    batch: int
    sequence: int
    layers: int
    kv_heads: int
    vocabulary: int
    is_tied: bool  # the output head reads the embedding's table
    has_experts: bool
    has_latent_attention: bool
    compute: str
    optimizers: frozenset[str | None]
    storages: tuple[Storage, ...]

    @classmethod
    def of(cls, plan: Plan) -> "Workload":
        """Refuses any other graph, since these frameworks build their own models."""
        with files.naming("the plan's graph"):
            graph = from_document(plan._context.graph)
        request, first = plan._context.request, first_input(graph)
        ids = first.shape if first else ()
        attentions = [node.info for node in graph.nodes if isinstance(node.info, Attention)]
        tables = [node.inputs[0] for node in graph.nodes if node.info.type == "Embedding"]
        layers = sum(block.name is not None for block in blocks(graph, ()))
        is_fixed = len(ids) == 2 and not any(isinstance(size, Dynamic) for size in ids)
        if not (is_fixed and tables and 0 < layers == len(attentions)):
            raise ShardplanError(
                "launch settings are for a language model: ids of a fixed batch and sequence, an"
                f" embedding, and one attention in each layer. {graph.name!r} is not one; plan a"
                " config, or export to torch or jax"
            )
        types = {node.info.type for node in graph.nodes}
        factors = [factor for each in attentions for factor in each.rule.factors]
        return cls(
            graph,
            batch=ids[0],
            sequence=ids[1],
            layers=layers,
            kv_heads=math.gcd(*(each.size for each in factors if each.name == "KV_heads")),
            vocabulary=graph.tensors[tables[0]].shape[0],
            is_tied=sum(tables[0] in node.inputs for node in graph.nodes) > 1,
            has_experts="GroupedMatMul" in types,
            has_latent_attention="ExpandKV" in types,
            compute=attentions[0].output_dtypes[0],
            optimizers=frozenset([request.optimizer, *request.optimizer_for.values()]),
            storages=tuple(plan._context.storages),
        )
