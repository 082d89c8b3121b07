"""An operator's strategies on one mesh, and the layouts of its operands under each."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from shardplan.cost import rings
from shardplan.cost.recipes import AxisUse, are_among
from shardplan.cost.shards import Shards
from shardplan.hardware.mesh import Mesh
from shardplan.layout.arrangements import arrangements
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import CollectiveCosts
from shardplan.operators.info import OperatorInfo
from shardplan.request.engine import Engine
from shardplan.step.kinds import OperatorKind


class OperatorOptions:
    """A strategy is a layout of the operator's factors: it says which one each mesh axis splits.

    `inputs`, `outputs` and `gradients` are by operand and then by strategy. Attention lists some
    strategies a second time, from `first_ring` on, to run as a ring. A recipe's `uses` of the axes
    leave only a few.
    """

    def __init__(
        self,
        operator: OperatorKind,
        collective_costs: CollectiveCosts,
        engine: Engine,
        keep: Callable[[Layout], bool] | None = None,
        uses: Sequence[AxisUse] | None = None,
    ) -> None:
        info, rule, mesh = operator.info, operator.info.rule, collective_costs.mesh
        self._without_recipe = partial(OperatorOptions, operator, collective_costs, engine, keep)
        self.is_a_recipes = uses is not None
        # Whether an operand may be split from inside a dimension, as at heads.
        starts = (blocks for places in rule.places for _, blocks in places.values())
        self.splits_inside = max([1, *starts, *(slot.blocks for slot in operator.slots)]) > 1
        plain = _strategies(operator, mesh, engine, keep)
        if uses is not None:
            plain = tuple(itertools.compress(plain, are_among(uses, operator, plain)))
        as_rings = rings.as_rings(info, plain, mesh.sizes) if engine.schedules else []
        self.first_ring = len(plain)
        self.strategies = every = (*plain, *as_rings)
        self.inputs = [rule.input_layouts(index, every) for index in range(len(rule.inputs))]
        self.outputs = [rule.output_layouts(index, every) for index in range(len(rule.outputs))]
        self.gradients = {i: rule.gradient_layouts(i, every) for i in operator.usage.gradients}
        if as_rings:
            self._split_keys_of_rings(info)
        active = list(collective_costs.active)
        factors = np.array([[each[axis][0] for each in every] for axis in active], dtype=np.intp)
        self.shards = Shards.of(
            info,
            factors.reshape(len(active), len(every)),
            np.array(mesh.sizes)[active][:, np.newaxis],
            np.arange(len(every)) >= self.first_ring,
            collective_costs.least,
        )

    @cached_property
    def without_recipe(self) -> "OperatorOptions":
        """With every strategy."""
        return self._without_recipe() if self.is_a_recipes else self

    def _split_keys_of_rings(self, info: OperatorInfo) -> None:
        for option, strategy in [*enumerate(self.strategies)][self.first_ring :]:
            for index in (1, 2):  # the keys and the values
                for layouts in filter(None, (self.inputs[index], self.gradients.get(index))):
                    layouts[option] = rings.with_keys_split(info, index, strategy, layouts[option])


def _strategies(
    operator: OperatorKind, mesh: Mesh, engine: Engine, keep: Callable[[Layout], bool] | None
) -> tuple[Layout, ...]:
    """Those that `keep` allows, and that cut no quantisation group."""
    info, slots = operator.info, operator.slots
    if operator.device_order is not None:  # a pinned strategy may split what a search spares
        slots = tuple(replace(slot, last_resort=False) for slot in slots)
    takes_partial = operator.takes_partial and not engine.mirrors_forward
    strategies = arrangements(info.rule.sizes, slots, mesh.sizes, partial=takes_partial)
    strategies = tuple(filter(keep, strategies)) if keep else strategies
    for position, storage in operator.quantized:
        pairs = zip(strategies, info.rule.input_layouts(position, strategies), strict=True)
        shape = info.inputs[position]
        strategies = tuple(s for s, held in pairs if storage.keeps_groups(shape, held, mesh.sizes))
    return strategies
