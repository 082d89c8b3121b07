"""Which options an engine can run: its description, applied to lists of options."""

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.tensor_options import TensorOptions
from shardplan.layout.layout import REPLICATED, Layout
from shardplan.layout.shares import has_empty_shards, is_even
from shardplan.request.engine import Engine, MeshSizes
from shardplan.step.kinds import Copy, Edge, OperatorKind


def runnable_strategies(
    engine: Engine, operator: OperatorKind, strategies: tuple[Layout, ...], mesh_sizes: MeshSizes
) -> list[int]:
    """The numbers of those that the engine can run."""
    kept = np.flatnonzero(engine.runs(operator.info, strategies, mesh_sizes)).tolist()
    if engine.returns_whole_outputs and operator.ends_graph and not operator.usage.gradients:
        kept = [number for number in kept if set(strategies[number]) <= {REPLICATED}]
    if engine.uneven_shards == "any" or not any(slot.uneven for slot in operator.slots):
        return kept
    sizes = operator.info.rule.sizes
    if engine.uneven_shards == "none":
        return [number for number in kept if is_even(sizes, strategies[number], mesh_sizes)]
    return [n for n in kept if not has_empty_shards(sizes, strategies[n], mesh_sizes)]


def holdable_options(
    engine: Engine, tensor: TensorOptions, copy: Copy, mesh_sizes: MeshSizes
) -> list[int]:
    """The numbers of the options that the engine can hold, for a copy that no operator chooses."""
    shape, is_trained = tensor.kind.shape, tensor.kind.gradient
    if copy == "source" and tensor.stored:
        holds = [engine.holds_parameter(shape, s, is_trained, mesh_sizes) for s in tensor.stored]
        storage = tensor.kind.storage
        if storage and storage.is_factored and not engine.splits_factored_state:
            whole = Layout.replicated(len(mesh_sizes))
            holds = [x and way.state == whole for x, way in zip(holds, tensor.stored, strict=True)]
    else:
        can_hold = engine.holds_input if copy == "source" else engine.holds_between_operators
        holds = [can_hold(shape, layout, mesh_sizes) for layout in tensor.copies[copy].values]
    return [number for number, is_held in enumerate(holds) if is_held]


def runnable_pairs(engine: Engine, tensor: TensorOptions, edge: Edge) -> NDArray[np.bool_] | None:
    """Whether it runs an edge as priced, by the options at its two ends. None means always."""
    if not engine.gathers_again and edge.earlier == "held":  # it is kept as it is read
        return np.asarray(tensor.numbers("held")[:, None] == tensor.numbers(edge.later))
    must_be_free = not engine.gathers_again and "again" in edge.redistributions
    if engine.merges_collectives and edge.earlier == "shared":
        movers = [reader for reader in tensor.kind.readers if not reader.kept]
        must_be_free = must_be_free or edge.later in movers[1:]
    if must_be_free:
        return np.asarray(tensor.redistribution("forward", edge.earlier, edge.later).ns() == 0)
    return None
