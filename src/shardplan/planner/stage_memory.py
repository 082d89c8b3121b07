"""A recipe's memory, read from its priced tables in the parts that an engine budgets."""

import math

from shardplan.graph.graph import Graph
from shardplan.graph.linears import linears
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.cached_attention import Cached
from shardplan.request.recipe_engine import LayerCache, ParameterMemory, Run, StageMemory
from shardplan.result.readout import Readout
from shardplan.result.stage_readout import StageReadout
from shardplan.step.step import Step


def stage_memories(readout: Readout, step: Step, run: Run) -> tuple[StageMemory, ...]:
    """`step` is over the whole batch, which the run's data-parallel ranks share."""
    graph, sequences = step.graph, run.workload.batch // run.recipe.dp
    head = linears(graph)[-1].node
    after_layers = graph.nodes[graph.nodes.index(head) :]
    logits = {step.nodes.of_tensor[name].kind for node in after_layers for name in node.results}
    return tuple(
        StageMemory(
            weight_bytes=int(stage.parameter_profile().max()),
            weight_elements=stage.parameter_elements(),
            caches=_caches(stage, step, run.workload.graph, sequences),
            token_bytes=stage.activation_profile(logits).max() * run.micro_batches / sequences,
            has_head=head.name in stage.tensors,
        )
        for stage in readout.stages
    )


def parameter_memories(readout: Readout) -> tuple[ParameterMemory, ...]:
    """Of a training step's stages, as it starts."""
    profiles = (stage.memory_profile() for stage in readout.stages)
    return tuple(ParameterMemory(int(p["weights"][0]), int(p["gradients"][0])) for p in profiles)


def _caches(
    stage: StageReadout, step: Step, source: Graph, sequences: int
) -> tuple[LayerCache, ...]:
    """The stage's bytes of cache, shared among its layers by their caches' sizes."""
    attentions = ((node.name, node.info) for node in source.nodes)
    windows = {name: info.window for name, info in attentions if isinstance(info, Attention)}
    infos = ((name, step.kinds.operators[kind].info) for _, name, kind, _ in stage.operators())
    layers = {name: info for name, info in infos if isinstance(info, Cached)}
    elements = {
        name: sum(math.prod(info.inputs[position]) for position in info.caches)
        for name, info in layers.items()
    }
    sequence_bytes = stage.memory_profile()["kv_cache"].max() / sequences
    caches = []
    for name, info in layers.items():
        layer_bytes = sequence_bytes * elements[name] / sum(elements.values())
        tokens = next(each.size for each in info.rule.factors if each.name == "context")
        caches.append(LayerCache(layer_bytes / tokens, windows[name]))
    return tuple(caches)
