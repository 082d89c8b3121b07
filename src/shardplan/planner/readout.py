"""What a solver's choices mean: layouts, collectives, and where time and memory go."""

from collections import Counter
from collections.abc import Iterator
from typing import cast, get_args

import numpy as np

from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.units import TICKS_PER_SECOND
from shardplan.layout.layout import PENDING, Layout, at_end
from shardplan.layout.resharding import Move
from shardplan.operators.families.unknown import Unknown
from shardplan.planner.lifetimes import MemoryKind
from shardplan.planner.plan import (
    CollectiveRecord,
    OperatorLayouts,
    OperatorRecord,
    Phase,
    TensorRecord,
)
from shardplan.planner.recipes import role_of
from shardplan.planner.routes import Leg, Trip
from shardplan.planner.search import Found

# A phase, a tensor, a kind of collective, its axes, its bytes and its ticks.
_Run = tuple[Phase, str, str, tuple[int, ...], int, int]

_COLLECTIVES = get_args(CollectiveKind)
_PHASES: dict[Trip, Phase] = {
    "forward": "forward",
    "again": "backward",
    "gradient": "backward",
    "update": "update",
}


class Readout:
    """Reads one plan's choices out of the tables that priced them."""

    def __init__(self, found: Found) -> None:
        self._pricing, self._point, self._mesh = found.pricing, found.point, found.mesh
        self._step, self._options = found.pricing.step, found.pricing.options
        self._choices: list[int] = found.point.choices.tolist()
        self._moves: dict[tuple[int, Leg, int, int], dict[Trip, tuple[Move, ...]]] = {}

    def _operator_choices(self) -> Iterator[tuple[str, int, int]]:
        step = self._step
        for node, kind, number in zip(
            step.graph.nodes, step.operator_kinds, step.operator_nodes, strict=False
        ):
            yield node.name, kind, self._choices[number]

    def operators(self) -> dict[str, OperatorRecord]:
        """Each operator's splits."""
        records = {}
        for name, kind, choice in self._operator_choices():
            operator, own = self._step.operators[kind], self._options.operators[kind]
            info = operator.info
            operands = zip(own.inputs, info.inputs, strict=True)
            records[name] = OperatorRecord(
                type=info.label if isinstance(info, Unknown) else info.type,
                splits=[
                    list(each[choice].splits(len(shape), self._mesh.sizes))
                    for each, shape in operands
                ],
                roles=[role_of(operator, placement) for placement in own.strategies[choice]],
                seconds=float(self._pricing.compute[kind][choice]) / TICKS_PER_SECOND,
            )
        return records

    def operator_layouts(self) -> dict[str, OperatorLayouts]:
        """The layout of each operand."""
        return {
            name: OperatorLayouts(
                inputs=[str(each[choice]) for each in self._options.operators[kind].inputs],
                outputs=[str(each[choice]) for each in self._options.operators[kind].outputs],
            )
            for name, kind, choice in self._operator_choices()
        }

    def stops(self, name: str) -> dict[str, Layout]:
        """A tensor's layout at each stop, and its gradient's where that is a choice."""
        placed = self._step.tensors[name]
        own, choices = self._options.routes[placed.route], self._choices
        found = {
            str(stop): own.stops[stop].values[choices[node]] for stop, node in placed.nodes.items()
        }
        if own.route.gradient and "shared" in found:
            found["shared_gradient"] = own.stops["shared"].gradients[
                choices[placed.nodes["shared"]]
            ]
        if own.route.gradient and own.stored:
            _, found["gradient"], found["state"] = own.stored[choices[placed.nodes["source"]]]
        for reading in placed.readings[-1:]:
            if self._step.operators[reading.port.operator].ends_graph:
                found["output"] = own.stops[reading.port].values[choices[reading.node]]
        return found

    def tensor(self, name: str, source: Layout) -> TensorRecord:
        """A tensor as it is stored, arrives or is produced."""
        route = self._step.routes[self._step.tensors[name].route]
        return TensorRecord(
            shape=list(at_end(route.shape)),
            dtype=route.storage.weights if route.storage else route.dtype,
            axes=source.axes(len(route.shape)),
            pending=list(source.axes_with(PENDING)),
        )

    def steps(self, route: int, leg: Leg, earlier: int, later: int) -> dict[Trip, tuple[Move, ...]]:
        """Those of each trip along a leg, under the options at its two ends."""
        key = (route, leg, earlier, later)
        if key not in self._moves:
            own = self._options.routes[route]
            self._moves[key] = {
                trip: tuple(own.trip(trip, leg.earlier, leg.later).steps(earlier, later))
                for trip in (() if own.route.stays else leg.trips)
            }
        return self._moves[key]

    def collectives(self) -> list[CollectiveRecord]:
        """By phase, and within one in the order of the tensors."""
        runs: Counter[_Run] = Counter()
        exchanges = dict(self._exchanges())
        for name, placed in self._step.tensors.items():
            runs.update(exchanges.get(name, ()))
            for leg, earlier, later in self._step.legs(placed):
                choices = self._choices[earlier], self._choices[later]
                runs.update(
                    (_PHASES[trip], name, move.kind, move.axes, move.buffer_bytes, move.ticks)
                    for trip, moves in self.steps(placed.route, leg, *choices).items()
                    for move in moves
                    if move.kind in _COLLECTIVES
                )
        return [
            CollectiveRecord(
                kind=cast(CollectiveKind, kind),
                phase=phase,
                tensor=name,
                group_size=self._mesh.devices_along(axes),
                bytes=buffer_bytes,
                count=count,
                seconds=ticks / TICKS_PER_SECOND,
                axes=list(axes),
            )
            for wanted in get_args(Phase)
            for (phase, name, kind, axes, buffer_bytes, ticks), count in runs.items()
            if phase == wanted
        ]

    def _exchanges(self) -> Iterator[tuple[str, list[_Run]]]:
        """The all-reduces inside operators, under the name of each one's result."""
        for name, kind, choice in self._operator_choices():
            strategy = self._options.operators[kind].strategies[choice]
            if axes := self._step.operators[kind].info.rule.axes_on("reduced", strategy):
                runs: list[_Run] = []
                for backward, sizes in self._pricing.exchanges(kind):
                    size = int(np.asarray(sizes)[choice])
                    ticks = int(self._options.fabric.ticks("all_reduce", axes, size))
                    runs.append(
                        (
                            "backward" if backward else "forward",
                            name,
                            "all_reduce",
                            axes,
                            size,
                            ticks,
                        )
                    )
                yield name, runs

    def seconds_by_kind(self, collectives: list[CollectiveRecord]) -> dict[str, float]:
        """All but `hidden_communication` add up to the step."""
        ticks = dict.fromkeys(("compute", "communication", "optimizer"), 0)
        choices = self._point.choices
        for key, (sites, table) in zip(
            self._step.cost_keys, self._pricing.problem.cost_terms(), strict=True
        ):
            total = int(sites.entries(table, choices).sum())
            if isinstance(key, int):
                compute = int(sites.entries(self._pricing.compute[key], choices).sum())
                ticks["compute"] += compute
                ticks["communication"] += total - compute
            elif isinstance(key.part, Leg):
                ticks["communication"] += total
            else:
                ticks["optimizer" if key.part == "source" else "compute"] += total
        sent = sum(
            round(each["seconds"] * TICKS_PER_SECOND) * each["count"] for each in collectives
        )
        ticks["hidden_communication"] = max(0, sent - ticks["communication"])
        return {kind: total / TICKS_PER_SECOND for kind, total in ticks.items()}

    def memory_bytes_by_kind(self) -> dict[str, int]:
        """At the worst moment."""
        totals = dict.fromkeys(get_args(MemoryKind), 0)
        moment = int(self._point.profile.argmax())
        for key, (sites, table) in zip(
            self._step.use_keys, self._pricing.problem.use_terms(), strict=True
        ):
            kind = "activations" if isinstance(key, int) else key.part.kind
            totals[kind] += int(
                sites.entries(table, self._point.choices)[sites.covers(moment)].sum()
            )
        return totals
