"""One step of a graph as a solver's structure: the same on every mesh, so it is built once."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shardplan.graph.graph import Graph, Node
from shardplan.graph.slots import SlotMap
from shardplan.graph.usage import fused_tensors, neighbouring_products, usages, with_gradients
from shardplan.layout.arrangements import plain_slots
from shardplan.operators.registry import build
from shardplan.operators.work import Usage
from shardplan.planner import lifetimes
from shardplan.planner.lifetimes import Birth, Clock, Holding, Reading
from shardplan.planner.parameters import is_sparse_lookup, optimizers, trained
from shardplan.planner.pins import Pins
from shardplan.planner.precision import Storage
from shardplan.planner.request import Request
from shardplan.planner.routes import Leg, Operator, Port, Route, Stop
from shardplan.planner.targets.find import find_target
from shardplan.solver.problem import Sites, Structure, UseSites

T = TypeVar("T", bound=Hashable)


class OnRoute(NamedTuple, Generic[T]):
    """A stop, a leg or a holding of one kind of route. A bare number is a kind of operator."""

    route: int
    part: T


NodeKey = int | OnRoute[Stop]
CostKey = int | OnRoute[Stop | Leg]
UseKey = int | OnRoute[Holding]


@dataclass(frozen=True)
class Placed:
    """One tensor: its kind of route, and the solver's node for each stop and reader."""

    route: int
    nodes: dict[Stop, int]
    readings: list[Reading]

    def node(self, stop: Stop, reading: Reading | None) -> int:
        """The node that makes a stop's choice."""
        return reading.node if reading and isinstance(stop, Port) else self.nodes[stop]


def _number(numbers: dict[T, int], kind: T) -> int:
    return numbers.setdefault(kind, len(numbers))


class Step:
    """`node_keys`, `cost_keys` and `use_keys` say what each kind of node and each table means."""

    def __init__(self, graph: Graph, request: Request, pins: Pins) -> None:
        self.graph, self.request, self._pins = graph, request, pins
        self.target = find_target(request.target)
        self.gradients = with_gradients(graph, trained(graph, request))
        self._optimizers = optimizers(graph, request)
        self._looked_up: dict[str, int] = defaultdict(int)
        for table, ids in (node.inputs for node in graph.nodes if is_sparse_lookup(node)):
            self._looked_up[table] += math.prod(graph.tensors[ids].shape)
        self._fused = set() if self.target.eager else fused_tensors(graph, pins.on_results(graph))
        self.clock = Clock(len(graph.nodes), bool(self.gradients), self.target.eager)
        self.operator_nodes: list[int] = []
        self.tensors: dict[str, Placed] = {}
        self._kinds: list[int] = []
        self._node_numbers: dict[NodeKey, int] = {}
        self._route_numbers: dict[Route, int] = {}
        self._costs: dict[CostKey, list[tuple[int, ...]]] = defaultdict(list)
        self._uses: dict[UseKey, list[tuple[int, ...]]] = defaultdict(list)
        self._classify_operators()
        self._find_readings()
        self._add_nodes()
        self.routes = list(self._route_numbers)
        self._add_tables()
        self.node_keys = list(self._node_numbers)
        self.cost_keys, self.use_keys = list(self._costs), list(self._uses)
        uses = map(np.array, self._uses.values())
        self.structure = Structure(
            np.array(self._kinds),
            [Sites(np.array(rows)) for rows in self._costs.values()],
            [UseSites(rows[:, 2:], rows[:, 0], rows[:, 1]) for rows in uses],
            self.clock.moments,
        )

    def _classify_operators(self) -> None:
        """Give a kind to each operator, and to the caller's read of each output after them."""
        graph, slot_map = self.graph, SlotMap(self.graph, self.request.allow_uneven)
        numbers: dict[Operator, int] = {}
        maybe_pending: set[str] = set()
        self._nodes = list(graph.nodes)
        self.operator_kinds: list[int] = []
        for index, usage in enumerate(usages(graph, self.gradients, self._fused)):
            node = graph.nodes[index]
            takes_pending = node.info.linear and maybe_pending.issuperset(node.inputs)
            if takes_pending or any(factor.kind == "summed" for factor in node.info.rule.factors):
                maybe_pending.update(node.results)
            operands = [graph.tensors[name] for name in node.inputs]
            operator = Operator(
                node.info,
                replace(usage, eager=True) if self.target.eager else usage,
                slot_map.slots(index),
                slot_map.roles(index),
                takes_pending,
                self._pins.operators.get(node.name),
                tuple(map(self._pins.tensors.get, node.results)),
                sum(math.prod(operand.shape) for operand in operands if operand.parameter),
            )
            self.operator_kinds.append(_number(numbers, operator))
        for name in graph.outputs:
            tensor = graph.tensors[name]
            info = build("Identity", (tensor.shape,), (tensor.dtype,), {})
            usage = Usage(frozenset([0] if name in self.gradients else []))
            slots = plain_slots(tensor.shape, self.request.allow_uneven)
            roles = (None,) * len(slots)
            elements = math.prod(tensor.shape) if tensor.parameter else 0
            caller = Operator(
                info, usage, slots, roles, parameter_elements=elements, ends_graph=True
            )
            self._nodes.append(Node(name, info, (name,), ()))
            self.operator_kinds.append(_number(numbers, caller))
        self.operators = list(numbers)

    def _find_readings(self) -> None:
        """Last operator first. A fused chain runs at its last operator's moment."""
        self._readings: dict[str, list[Reading]] = defaultdict(list)
        self._moments = [0] * len(self._nodes)
        before, after = neighbouring_products(self.graph) if self.target.eager else ([], [])
        for index, node in reversed([*enumerate(self._nodes)]):
            kind, later = self.operator_kinds[index], self._readings[node.name]
            usage = self.operators[kind].usage
            moment = later[0].moment if usage.fused_output else min(index, self.clock.turn)
            ends = (max(self.clock.needed_until(each), each.reach) for each in later)
            reach = max(ends, default=0) if node.info.view else 0
            self._moments[index] = moment
            for position, name in enumerate(node.inputs):
                port = Port(
                    kind, position, position in usage.gradients, position in usage.kept.inputs
                )
                overlaps = index < len(before) and self.graph.tensors[name].parameter
                window = (before[index], after[index]) if overlaps else (moment, moment)
                self._readings[name].append(Reading(port, index, moment, reach, *window))

    def _new_node(self, key: NodeKey) -> int:
        self._kinds.append(_number(self._node_numbers, key))
        return len(self._kinds) - 1

    def _add_nodes(self) -> None:
        """In running order, each parameter beside its first reader."""
        for node, kind in zip(self._nodes, self.operator_kinds, strict=True):
            for name in node.inputs:
                if name not in self.tensors:
                    self._place(name, None)
            self.operator_nodes.append(self._new_node(kind))
            for position, name in enumerate(node.results):
                self._place(name, Port(kind, position))
        for name in self.graph.tensors:
            if name not in self.tensors:
                self._place(name, None)
        for placed in self.tensors.values():
            placed.readings[:] = [
                r._replace(node=self.operator_nodes[r.node]) for r in placed.readings
            ]

    def _place(self, name: str, producer: Port | None) -> None:
        tensor, readings, request = (
            self.graph.tensors[name],
            self._readings[name][::-1],
            self.request,
        )
        optimizer = self._optimizers.get(name) if name in self.gradients else None
        route = Route(
            tensor.shape,
            tensor.dtype,
            producer,
            Storage.of(tensor.dtype, request.precision, optimizer) if tensor.parameter else None,
            tuple([reading.port for reading in readings]),
            name in self._fused,
            None if producer or tensor.constant else self._pins.tensors.get(name),
            tensor.constant,
            self._looked_up.get(name, 0),
        )
        number = _number(self._route_numbers, route)
        nodes: dict[Stop, int] = {}
        for stop in route.stops:
            produced = producer and stop == "source"
            nodes[stop] = (
                self.operator_nodes[-1] if produced else self._new_node(OnRoute(number, stop))
            )
        self.tensors[name] = Placed(number, nodes, readings)

    def _add_tables(self) -> None:
        births: dict[str, tuple[int, Operator, Node]] = {}
        keeps_statistics = [
            usage.gradients and np.any(info.kept_bytes(info.whole, usage))
            for info, usage, *_ in self.operators
        ]
        for node, kind, number, moment in zip(
            self._nodes, self.operator_kinds, self.operator_nodes, self._moments, strict=True
        ):
            self._costs[kind].append((number,))
            if keeps_statistics[kind]:
                self._uses[kind].append((moment, self.clock.backward(moment) + 1, number))
            births.update(dict.fromkeys(node.results, (moment, self.operators[kind], node)))
        covered: dict[str, int] = {}
        for name, placed in self.tensors.items():
            birth = None
            if name in births:
                moment, (info, usage, *_), node = births[name]
                viewed = max(moment + 1, covered[node.inputs[0]]) if info.view else 0
                passes = not usage.fused_inputs and info.passes_gradients_on(usage.gradients)
                if usage.eager:  # beside a bias's gradient, the other operand's is the result's own
                    passes = any(info.passes_gradients_on(frozenset([i])) for i in usage.gradients)
                birth = Birth(moment, usage.kept.output, viewed, passes)
            self._add_legs(placed)
            if name not in self._fused:
                covered[name] = self._add_holdings(placed, birth)

    def legs(self, placed: Placed) -> list[tuple[Leg, int, int]]:
        """Each leg of a tensor, with the nodes at its two ends."""
        route = self.routes[placed.route]
        ends = [(stop, placed.nodes[stop]) for stop in route.stops]
        ends += [(reading.port, reading.node) for reading in placed.readings]
        return [
            (leg, placed.nodes[leg.earlier], node)
            for stop, node in ends
            for leg in route.legs_to(stop)
        ]

    def _add_legs(self, placed: Placed) -> None:
        route = self.routes[placed.route]
        for leg, earlier, later in self.legs(placed):
            self._costs[OnRoute(placed.route, leg)].append((earlier, later))
        if route.gradient and route.storage:
            self._costs[OnRoute(placed.route, "source")].append((placed.nodes["source"],))
        if route.gradient and "shared" in route.stops:
            self._costs[OnRoute(placed.route, "shared")].append((placed.nodes["shared"],))

    def _add_holdings(self, placed: Placed, birth: Birth | None) -> int:
        life = (self.routes[placed.route], birth, placed.readings, self.clock)
        spans, covered = lifetimes.value_spans(*life)
        for holding, reading, start, end in (*spans, *lifetimes.gradient_spans(*life)):
            if start < end:
                stops = (
                    (holding.copied_from, holding.stop) if holding.copied_from else (holding.stop,)
                )
                nodes = [placed.node(stop, reading) for stop in stops]
                self._uses[OnRoute(placed.route, holding)].append((start, end, *nodes))
        return covered
