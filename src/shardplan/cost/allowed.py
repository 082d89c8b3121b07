"""The options of each kind of node that the engine, the pins and a recipe leave."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.engine_masks import holdable_options
from shardplan.cost.options import Options
from shardplan.cost.recipes import Splitting
from shardplan.cost.tensor_options import TensorOptions
from shardplan.layout.device_order import device_order
from shardplan.layout.layout import REPLICATED, Layout, Placement
from shardplan.request.pins import holds
from shardplan.solver.problem import Indices
from shardplan.step.keys import OnTensor
from shardplan.step.kinds import Copy, Port

_EVERY_STAGE = 0b1111


def allowed_options(options: Options, recipe: Splitting | None) -> list[Indices] | None:
    """Their numbers, by kind of node. None if some kind has none left."""
    operators = options.step.kinds.operators
    strategies: list[list[int]] = [[] for _ in operators]
    # A pin is the likeliest to rule the mesh out, so the pinned operators go first.
    for kind in sorted(range(len(operators)), key=lambda kind: operators[kind].pin is None):
        strategies[kind] = _allowed_strategies(options, kind, recipe)
        if not strategies[kind]:
            return None
    recipes_strategies = strategies if recipe and not recipe.matmuls_only else None
    is_open = recipe is not None and recipe.sequence_parallel is None
    allowed = []
    for key in options.step.nodes.keys:
        if isinstance(key, str):
            allowed.append(list(range(options.count(key))))
        elif isinstance(key, int):
            allowed.append(strategies[key])
        else:
            allowed.append(_allowed_layouts(options, key, recipes_strategies, is_open))
    return [np.array(numbers, dtype=np.intp) for numbers in allowed] if all(allowed) else None


def _allowed_strategies(options: Options, kind: int, recipe: Splitting | None) -> list[int]:
    operator, every, mesh = options.step.kinds.operators[kind], options.operator(kind), options.mesh
    kept = options.runnable(kind)
    pins = (*(operator.pin or [None] * len(every.inputs)), *operator.result_pins)
    for pin, layouts in zip(pins, (*every.inputs, *every.outputs), strict=True):
        if pin is not None:
            kept = [number for number in kept if holds(pin, layouts[number], mesh)]
    if order := operator.device_order:
        kept = [n for n in kept if device_order(every.strategies[n], mesh.sizes) == order]
    if recipe:
        recipe = recipe.for_decoding(operator) if options.step.decodes else recipe
        is_the_recipes = recipe.allowed(operator, every.strategies, mesh)
        kept = [number for number in kept if is_the_recipes[number]]
    return kept


def _allowed_layouts(
    options: Options, key: OnTensor[Copy], recipes_strategies: list[list[int]] | None, is_open: bool
) -> list[int]:
    """Under a recipe, a tensor lies only as its producer or a reader has it, if it can.

    It waits for the backward pass in the smallest of those layouts, as under Megatron-LM, unless
    the profile keeps it as it was gathered for its readers. While sequence parallelism `is_open`,
    it may wait in any, since those tables must bound the recipe both with and without it.
    """
    tensor, copy = options.tensors[key.tensor], key.part
    kind, layouts = tensor.kind, tensor.copies[copy].values
    kept = holdable_options(options.step.engine, tensor, copy, options.mesh.sizes)
    if copy == "source" and kind.pin is not None:
        return [number for number in kept if holds(kind.pin, layouts[number], options.mesh)]
    if recipes_strategies is None or (copy == "source" and (kind.held_whole or kind.storage)):
        return kept
    as_read = copy == "held" and options.step.profile.keeps_gathered
    ends: list[tuple[Copy, Port]] = [(port, port) for port in kind.readers]
    if kind.producer and not as_read:
        ends.append(("source", kind.producer))
    used = {
        tensor.copies[end].values[strategy].finished()
        for end, port in ends
        for strategy in recipes_strategies[port.operator]
    }
    kept = [number for number in kept if layouts[number] in used] or kept
    if copy != "held" or is_open:
        return kept
    sizes = tensor.elements("held")[kept]
    wanted = sizes.max() if as_read else sizes.min()
    return [number for number, size in zip(kept, sizes, strict=True) if size == wanted]


def zero_stages(parameter: TensorOptions, reader: Copy, axes: list[int]) -> NDArray[np.int64]:
    """For each way to store and to read a parameter, a bit for each ZeRO stage that they are at.

    On an axis that the reader splits it over, it must be stored so. On any other axis, the stage
    is how many are split of its state, its gradient and its weights. All the axes must agree.
    """
    numbers: dict[Placement, int] = {REPLICATED: 0}

    def numbered(layouts: Iterable[Layout]) -> NDArray[np.int64]:
        rows = [[numbers.setdefault(p, len(numbers)) for p in layout] for layout in layouts]
        return np.array(rows)[:, axes]

    stored = np.stack([numbered(part) for part in zip(*parameter.stored, strict=True)])
    read = numbered(parameter.copies[reader].values)
    stage_bits = 1 << np.count_nonzero(stored, axis=0)[:, np.newaxis]
    is_stored_as_read = stored[0, :, np.newaxis] == read
    by_axis = np.where(read == 0, stage_bits, is_stored_as_read * _EVERY_STAGE)
    return np.asarray(np.bitwise_and.reduce(by_axis, axis=2, initial=_EVERY_STAGE))
