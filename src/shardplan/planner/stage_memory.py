"""A recipe's memory, read from its priced tables in the parts that an engine budgets."""

from shardplan.graph.linears import linears
from shardplan.operators.families.attention import Attention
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
            caches=_caches(stage, step, run),
            token_bytes=stage.activation_profile(logits).max() * run.micro_batches / sequences,
            has_head=head.name in stage.tensors,
        )
        for stage in readout.stages
    )


def parameter_memories(readout: Readout) -> tuple[ParameterMemory, ...]:
    """Of a training step's stages, as it starts."""
    profiles = (stage.memory_profile() for stage in readout.stages)
    return tuple(ParameterMemory(int(p["weights"][0]), int(p["gradients"][0])) for p in profiles)


def _caches(stage: StageReadout, step: Step, run: Run) -> tuple[LayerCache, ...]:
    """Those of a stage's operators. A cache that several of them read counts once."""
    attentions = ((node.name, node.info) for node in run.workload.graph.nodes)
    windows = {name: info.window for name, info in attentions if isinstance(info, Attention)}
    inputs = {node.name: node.inputs for node in step.graph.nodes}
    context = step.request.serving.context if step.request.serving else 1
    sequences = run.workload.batch / run.recipe.dp / run.micro_batches
    caches = {}
    for _, name, kind, choice in stage.operators():
        info, window = step.kinds.operators[kind].info, windows.get(name)
        for at in info.caches:
            size = stage.input_bytes(kind, choice, at) / sequences
            grows = any(info.rule.factors[each].name == "context" for each in info.rule.places[at])
            token_bytes = size / min(context, window or context)
            own = LayerCache(token_bytes, window) if grows else LayerCache(0, None, size)
            caches[inputs[name][at]] = own
    return tuple(caches.values())
