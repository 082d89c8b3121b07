"""The options of every kind of node on one mesh."""

from collections.abc import Callable
from functools import cached_property

from shardplan.cost.engine_masks import runnable_strategies
from shardplan.cost.operator_options import OperatorOptions
from shardplan.cost.recipes import Splitting
from shardplan.cost.tensor_options import TensorOptions
from shardplan.graph.recomputation import MODES
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.layout.arrangements import plain_slots
from shardplan.layout.device_order import device_order
from shardplan.layout.layout import PARTIAL, Layout
from shardplan.layout.moves import all_open
from shardplan.layout.resharding import CollectiveCosts, check_layout_count
from shardplan.step.keys import NodeKey
from shardplan.step.lifetimes import IN_CHUNKS
from shardplan.step.step import Step


class Options:
    """Everything that a step can choose on one mesh, before any mask. Each is listed at first use.

    A mesh with more axes than the search tries has too many layouts to list. If every operator is
    pinned to a `Strategy` there, the options are *confined*: they keep near to the pins' layouts.

    With a `recipe`, only what its mask would leave is listed. Each entry's price stays the same.
    """

    def __init__(
        self, step: Step, collective_costs: CollectiveCosts, recipe: Splitting | None = None
    ) -> None:
        self._recipe = recipe
        self.step, self.collective_costs, self.mesh = step, collective_costs, collective_costs.mesh
        axes = len(collective_costs.active)
        orders = (kind.device_order for kind in step.kinds.operators if not kind.ends_graph)
        self._confined = axes > MAX_SEARCHED_AXES and all(orders)
        for tensor in (
            () if self._confined else step.kinds.tensors
        ):  # refuse before listing anything
            slots = len(plain_slots(tensor.shape))
            check_layout_count(tensor.shape, slots, all_open(slots, axes), self.mesh)
        self._operators: dict[int, OperatorOptions] = {}
        self._runnable: dict[int, list[int]] = {}

    def operator(self, kind: int) -> OperatorOptions:
        """One kind's alone, which may show that a pin rules the mesh out."""
        if kind not in self._operators:
            keep = self._confined_strategies(kind) if self._confined else None
            operator, uses = self.step.kinds.operators[kind], None
            if (recipe := self._recipe) and not operator.ends_graph:
                recipe = recipe.for_decoding(operator) if self.step.decodes else recipe
                uses = recipe.uses(operator, self.mesh.sizes)
            self._operators[kind] = OperatorOptions(
                operator, self.collective_costs, self.step.engine, keep, uses
            )
        return self._operators[kind]

    def runnable(self, kind: int) -> list[int]:
        """The numbers of an operator's strategies that the engine can run."""
        if kind not in self._runnable:
            operator, strategies = self.step.kinds.operators[kind], self.operator(kind).strategies
            self._runnable[kind] = runnable_strategies(
                self.step.engine, operator, strategies, self.mesh.sizes
            )
        return self._runnable[kind]

    @cached_property
    def operators(self) -> list[OperatorOptions]:
        """By kind."""
        return list(map(self.operator, range(len(self.step.kinds.operators))))

    @cached_property
    def tensors(self) -> list[TensorOptions]:
        """By kind. They are not needed on a mesh where some operator has no strategy left."""
        return [
            TensorOptions(kind, self.operators, self.collective_costs, self.step, self._confined)
            for kind in self.step.kinds.tensors
        ]

    def count(self, key: NodeKey) -> int:
        """How many options a kind of node has: a switch, an operator, or else a tensor's copy."""
        if isinstance(key, str):
            return len(MODES if key == "layer" else IN_CHUNKS)
        if isinstance(key, int):
            return len(self.operators[key].strategies)
        return len(self.tensors[key.tensor].copies[key.part].values)

    def _confined_strategies(self, kind: int) -> Callable[[Layout], bool] | None:
        """The pinned one. The caller takes an output as it is made, with any sum finished."""
        operator, sizes = self.step.kinds.operators[kind], self.mesh.sizes
        if not operator.ends_graph:
            return lambda strategy: device_order(strategy, sizes) == operator.device_order
        taken = set()
        for tensor in self.step.kinds.tensors:
            if (port := tensor.producer) and kind in (reader.operator for reader in tensor.readers):
                for made in self.operator(port.operator).outputs[port.position]:
                    finished, partial = made.finished(), made.axes_with(PARTIAL)
                    dimensions = range(len(tensor.shape))
                    taken.add(finished)
                    taken.update(finished.split_further(partial, at, sizes) for at in dimensions)
        # An axis may follow a later one on its dimension, which is not among the caller's options.
        forms = set(map(_dimensions_of, taken))
        return (lambda layout: _dimensions_of(layout) in forms) if forms else None


def _dimensions_of(layout: Layout) -> tuple[int, ...]:
    return tuple(dimension for dimension, _ in layout)
