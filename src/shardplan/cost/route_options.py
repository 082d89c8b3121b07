"""The layouts that one tensor can take on its way to its readers, and the paths between them."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardplan.cost.operator_options import OperatorOptions
from shardplan.cost.storage import Stored, storage_options
from shardplan.hardware.dtypes import element_bytes
from shardplan.layout.arrangements import arrangements, plain_slots
from shardplan.layout.layout import PENDING, REPLICATED, Layout
from shardplan.layout.resharding import Fabric, Indices, Move, Resharding, StepFilter, Table
from shardplan.step.routes import Leg, Route, Stop, Trip
from shardplan.step.step import Step


@dataclass(frozen=True)
class StopOptions:
    """For each option of a stop: how the value lies there, and how its gradient does."""

    values: list[Layout]
    gradients: list[Layout]


class RouteOptions:
    """The options of each stop of a route, numbered in the tensor's resharding tables."""

    def __init__(
        self,
        route: Route,
        operators: list[OperatorOptions],
        fabric: Fabric,
        step: Step,
        only: StepFilter | None,
        confined: bool,
    ) -> None:
        """`only` and `confined` limit its paths, as in `Fabric.resharding`."""
        fabric = fabric.bucketed(step.framework.bucket_bytes) if route.storage else fabric
        self.route, self._fabric, self._uneven = route, fabric, step.request.allow_uneven
        self._only, self._confined, self._mirrors = only, confined, step.target.mirrors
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
