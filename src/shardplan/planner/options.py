"""The options of every operator and every stop on one mesh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from shardplan.graph.recomputation import MODES
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.layout.arrangements import arrangements, plain_slots
from shardplan.layout.device_order import device_order
from shardplan.layout.layout import PENDING, REPLICATED, Layout
from shardplan.layout.moves import all_open
from shardplan.layout.resharding import Fabric, Indices, Move, Resharding, Table, check_layout_count
from shardplan.operators.info import OperatorInfo
from shardplan.planner import rings
from shardplan.planner.keys import NodeKey
from shardplan.planner.lifetimes import IN_CHUNKS
from shardplan.planner.routes import Leg, Operator, Route, Stop, Trip
from shardplan.planner.step import Step
from shardplan.planner.storage import Stored, storage_options
from shardplan.planner.targets.target import Target


def is_confined(step: Step, fabric: Fabric) -> bool:
    """Whether every operator is pinned to a `Strategy`, on more axes than a search tries.

    Such a mesh has too many layouts to list, so tensors keep near to those that the pins give them.
    """
    orders = (each.device_order for each in step.operators if not each.ends_graph)
    return len(fabric.active) > MAX_SEARCHED_AXES and all(orders)


def _dimensions_of(layout: Layout) -> tuple[int, ...]:
    return tuple(dimension for dimension, _ in layout)


class OperatorOptions:
    """An operator's strategies, or those that it may `keep`, and its operands' layouts in each."""

    def __init__(
        self,
        operator: Operator,
        fabric: Fabric,
        target: Target,
        keep: Callable[[Layout], bool] | None = None,
    ) -> None:
        rule, mesh_sizes = operator.info.rule, fabric.mesh.sizes
        pending = operator.takes_pending and not target.mirrors
        slots = operator.slots
        if operator.device_order is not None:  # a pinned strategy may split what a search spares
            slots = tuple(replace(slot, last_resort=False) for slot in slots)
        found = arrangements(rule.sizes, slots, mesh_sizes, pending=pending)
        found = tuple(filter(keep, found)) if keep else found
        info = operator.info
        for at, storage in operator.narrow:
            shape, pairs = info.inputs[at], zip(found, rule.input_layouts(at, found), strict=True)
            found = tuple(s for s, own in pairs if storage.keeps_groups(shape, own, mesh_sizes))
        ringed = rings.as_rings(info, found, mesh_sizes) if target.schedules else []
        self.first_ring, found = len(found), (*found, *ringed)
        self.strategies = found
        self.inputs = [rule.input_layouts(index, found) for index in range(len(rule.inputs))]
        self.outputs = [rule.output_layouts(index, found) for index in range(len(rule.outputs))]
        self.gradients = {i: rule.gradient_layouts(i, found) for i in operator.usage.gradients}
        self.turns = np.ones(len(found))  # how often a strategy runs its kernels
        if ringed:
            self._make_rings(info, fabric)
        else:
            self.shard = info.shard(found, mesh_sizes, least=fabric.least)
        self.runnable: list[int] = np.flatnonzero(target.runs(operator, self, fabric.mesh)).tolist()

    def _make_rings(self, info: OperatorInfo, fabric: Fabric) -> None:
        for option, strategy in [*enumerate(self.strategies)][self.first_ring :]:
            self.turns[option] = fabric.mesh.devices_along(rings.query_axes(info, strategy))
            for index in (1, 2):
                for layouts in filter(None, (self.inputs[index], self.gradients.get(index))):
                    layouts[option] = rings.with_keys_split(info, index, strategy, layouts[option])
        numbered = enumerate(self.strategies)
        turns = [rings.one_turn(info, each, option >= self.first_ring) for option, each in numbered]
        self.shard = info.shard(turns, fabric.mesh.sizes * 2, least=fabric.least)


@dataclass(frozen=True)
class StopOptions:
    """For each option of a stop: how the value lies there, and how its gradient does."""

    values: list[Layout]
    gradients: list[Layout]


class RouteOptions:
    """The options of each stop of a route, numbered in the tensor's resharding tables."""

    def __init__(
        self, route: Route, operators: list[OperatorOptions], fabric: Fabric, step: Step
    ) -> None:
        fabric = fabric.bucketed(step.framework.bucket_bytes) if route.storage else fabric
        self.route, self._fabric, self._uneven = route, fabric, step.request.allow_uneven
        self._confined = is_confined(step, fabric)
        maker = step.operators[route.producer.operator] if route.producer else None
        self._only, self._mirrors = (
            step.target.steps(route, maker, fabric.mesh),
            step.target.mirrors,
        )
        self._accumulates = step.micro_batches > 1 and "reduce" in step.target.once_a_step
        self.stops: dict[Stop, StopOptions] = {}
        self._numbers: dict[tuple[Stop, bool], Indices] = {}
        self._waits: dict[Stop, Indices] = {}
        for port in route.readers:
            own = operators[port.operator]
            self.stops[port] = StopOptions(
                own.inputs[port.position], own.gradients.get(port.position, [])
            )
        readers = list(self.stops.values())
        ends = [layout for reader in readers for layout in reader.values]
        if route.producer:
            made = operators[route.producer.operator].outputs[route.producer.position]
            self.stops["source"] = StopOptions(made, [layout.finished() for layout in made])
            ends += made
        self._ends = list(dict.fromkeys(ends))
        self.stored: list[Stored] = []
        if route.storage:
            sizes = fabric.mesh.sizes
            self.stored = (
                [Stored(layout, layout, layout) for layout in self._ends]
                if route.looked_up
                else storage_options(route.shape, self._ends, self.values, sizes, route.gradient)
            )
            keeps = partial(route.storage.keeps_groups, route.shape, mesh_sizes=sizes)
            self.stored = [each for each in self.stored if keeps(each.weights)]
            if step.caches:  # a tie goes to the first, and the caches can use what that frees
                self.stored.sort(key=lambda each: each.weights.count(REPLICATED))
            weights, _, states = map(list, zip(*self.stored, strict=True))
            self.stops["source"] = StopOptions(weights, states)
        elif not route.producer:
            whole = Layout.replicated(len(fabric.mesh.sizes))
            arrivals = [whole] if route.held_whole else [*self.resting, *self._any_layout()]
            arrivals = self.resting if route.cache or self._confined else arrivals
            arrivals = list(dict.fromkeys(arrivals))
            self.stops["source"] = StopOptions(arrivals, arrivals)
        if "held" in route.stops:
            self.stops["held"] = StopOptions(self.resting, self.resting)
        if "shared" in route.stops:
            pairs = dict.fromkeys(zip(self.resting, self.resting, strict=True))
            for reader in () if self._mirrors else readers:
                pairs.update(dict.fromkeys(zip(reader.values, reader.gradients, strict=False)))
            self.stops["shared"] = StopOptions(*map(list, zip(*pairs, strict=True)))

    @cached_property
    def resting(self) -> list[Layout]:
        """The layouts that an end of the route uses, with no pending sum, most split first."""
        layouts = list(dict.fromkeys(layout.finished() for layout in self._ends))
        pieces = self.values.pieces[self.values.numbers(layouts)].prod(axis=1)
        return [layouts[index] for index in (-pieces).argsort(kind="stable").tolist()]

    def _any_layout(self) -> tuple[Layout, ...]:
        shape = self.route.shape
        return arrangements(shape, plain_slots(shape, self._uneven), self._fabric.mesh.sizes)

    def _paths(self, width: float) -> Resharding:
        uneven = self._uneven or self.route.storage is not None or self.route.cache
        return self._fabric.resharding(
            self.route.shape, self._ends, width, uneven, self._only, confined=self._confined
        )

    @cached_property
    def values(self) -> Resharding:
        """The paths of the tensor's values. A parameter is cast to the narrower type first."""
        width, storage = element_bytes(self.route.dtype), self.route.storage
        return self._paths(min(width, storage.weight_bytes) if storage else width)

    @cached_property
    def gradients(self) -> Resharding:
        """The paths of its gradient."""
        storage = self.route.storage
        return self._paths(element_bytes((storage and storage.gradients) or self.route.dtype))

    def numbers(self, stop: Stop, *, gradient: bool = False) -> Indices:
        """A stop's layouts in those tables. A tensor's tables all number its layouts alike."""
        if (stop, gradient) not in self._numbers:
            own = self.stops[stop]
            self._numbers[stop, gradient] = self.values.numbers(
                own.gradients if gradient else own.values
            )
        return self._numbers[stop, gradient]

    def gradient_buffers(self, stop: Stop) -> Indices:
        """The layout of the buffer that holds a stop's gradient, pending or not."""
        if stop == "source" and self.stored:
            return self.values.numbers(option.gradient for option in self.stored)
        return self.values.numbers(layout.finished() for layout in self.stops[stop].gradients)

    def trips(self, leg: Leg) -> tuple[Trip, ...]:
        """Those that a leg has in this step."""
        if self.route.stays:
            return ()
        return (*leg.trips, "reduce") if self._accumulates and "update" in leg.trips else leg.trips

    def _accumulating(self, later: Stop) -> Indices:
        """Where a gradient waits between micro-batches: pending on the axes that repeat it."""
        pending = [layout.axes_with(PENDING) for layout in self.stops[later].gradients]
        buffers: dict[Layout, int] = {}
        rows = [buffers.setdefault(option.gradient, len(buffers)) for option in self.stored]
        columns = {
            axes: self.values.numbers(
                each.with_axes([axis for axis in axes if each[axis] == REPLICATED], PENDING)
                for each in buffers
            )
            for axes in set(pending)
        }
        return np.stack([columns[axes] for axes in pending], axis=1).take(rows, axis=0)

    def trip(self, trip: Trip, earlier: Stop, later: Stop) -> "Journey":
        """Where a trip starts and ends under each pair of options: earlier by later."""
        if trip == "update":
            assert self.route.storage
            states, weights = self.numbers(earlier, gradient=True), self.numbers(earlier)
            paths = self._paths(self.route.storage.weight_bytes)
            return Journey(paths, states[:, None], weights[:, None])
        if trip == "gradient" and self._mirrors:
            return self._retraced(earlier, later)
        if trip in ("gradient", "reduce"):
            sources, targets = (self.numbers(stop, gradient=True) for stop in (later, earlier))
            if self._accumulates and self.stored and earlier == "source":
                if later not in self._waits:
                    self._waits[later] = self._accumulating(later)
                if trip == "reduce":
                    return Journey(self.gradients, self._waits[later], targets[:, None])
                return Journey(self.gradients, sources[None], self._waits[later])
            return Journey(self.gradients, sources[None], targets[:, None], earlier == "shared")
        return Journey(self.values, self.numbers(earlier)[:, None], self.numbers(later)[None])

    def _retraced(self, earlier: Stop, later: Stop) -> "Journey":
        """Back along the value's own path. A parameter's copies then add up their gradients."""
        paths, values, then = self.gradients, self.numbers(earlier)[:, None], None
        if earlier == "source" and self.stored:
            states, active = self.numbers(earlier, gradient=True)[:, None], self._fabric.active
            pending = paths.numbers(
                state.with_axes((a for a in active if state[a] == REPLICATED), PENDING)
                for state in self.stops[earlier].gradients
            )
            summed = Journey(paths, pending[:, None], states)
            then = Journey(paths, states, values, mirrored=True, then=summed)
        return Journey(paths, values, self.numbers(later)[None], mirrored=True, then=then)


@dataclass(frozen=True)
class Journey:
    """Sources and targets in one tensor's paths, as arrays that broadcast to a leg's table."""

    paths: Resharding
    sources: Indices
    targets: Indices
    joining: bool = False
    mirrored: bool = False  # it runs from the target to the source, with each step's transpose
    then: "Journey | None" = None

    def ticks(self) -> Table:
        """The time under each pair of options."""
        if self.joining:
            return self.paths.joining_ticks(self.sources.ravel(), self.targets.ravel()).T
        own = self.paths.ticks(self.sources, self.targets)
        return own + self.then.ticks() if self.then else own

    def steps(self, earlier: int, later: int) -> list[Move]:
        """The steps under one pair."""
        source, target = (
            int(each[earlier % len(each), later % each.shape[1]])
            for each in (self.sources, self.targets)
        )
        own = self.paths.path(source, target, joining=self.joining)
        own = [move.mirrored() for move in reversed(own)] if self.mirrored else own
        return own + self.then.steps(earlier, later) if self.then else own


class Options:
    """Everything that a step can choose on one mesh, before any mask."""

    def __init__(self, step: Step, fabric: Fabric) -> None:
        self.step, self.fabric = step, fabric
        self._confined = is_confined(step, fabric)
        for route in () if self._confined else step.routes:  # refuse before listing anything
            slots = len(plain_slots(route.shape))
            check_layout_count(route.shape, slots, all_open(slots, len(fabric.active)), fabric)
        self._operators: dict[int, OperatorOptions] = {}

    def operator(self, kind: int) -> OperatorOptions:
        """One alone, which may show that a pin rules the mesh out."""
        if kind not in self._operators:
            own = self.step.operators[kind]
            keep = self._confined_strategies(kind) if self._confined else None
            self._operators[kind] = OperatorOptions(own, self.fabric, self.step.target, keep)
        return self._operators[kind]

    def _confined_strategies(self, kind: int) -> Callable[[Layout], bool] | None:
        """The pinned one. The caller takes an output as it is made, with any sum finished."""
        operator, sizes = self.step.operators[kind], self.fabric.mesh.sizes
        if not operator.ends_graph:
            return lambda strategy: device_order(strategy, sizes) == operator.device_order
        taken = set()
        for route in self.step.routes:
            if route.producer and kind in (reader.operator for reader in route.readers):
                for made in self.operator(route.producer.operator).outputs[route.producer.position]:
                    finished, pending = made.finished(), made.axes_with(PENDING)
                    scattered = (
                        finished.split_further(pending, dimension, sizes)
                        for dimension in range(len(route.shape))
                    )
                    taken.update([finished, *scattered])
        # An axis may follow a later one on its dimension, which is not among the caller's options.
        forms = {_dimensions_of(each) for each in taken}
        return (lambda layout: _dimensions_of(layout) in forms) if forms else None

    @cached_property
    def operators(self) -> list[OperatorOptions]:
        """By kind."""
        return list(map(self.operator, range(len(self.step.operators))))

    @cached_property
    def routes(self) -> list[RouteOptions]:
        """Not needed on a mesh where some operator has no strategy left."""
        step = self.step
        return [RouteOptions(route, self.operators, self.fabric, step) for route in step.routes]

    def count(self, key: NodeKey) -> int:
        """How many options a kind of node has."""
        if isinstance(key, str):
            return len(MODES if key == "layer" else IN_CHUNKS)
        if isinstance(key, int):
            return len(self.operators[key].strategies)
        return len(self.routes[key.route].stops[key.part].values)
