"""The numbers in a step's tables on one mesh: time in ticks, and memory in bytes."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from shardplan.hardware.device import Device
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount, Kernel, kernel_seconds
from shardplan.hardware.units import TICKS_PER_SECOND
from shardplan.layout.layout import Layout, at_end
from shardplan.operators.work import Shard
from shardplan.planner.lifetimes import Holding
from shardplan.planner.options import Options, RouteOptions
from shardplan.planner.precision import Storage
from shardplan.planner.routes import Leg, Operator, Port, Stop
from shardplan.planner.step import CostKey, UseKey
from shardplan.solver.problem import Problem, Table

# Assumed: the share of a parameter's traffic that never hides, because it takes the compute's
# memory bandwidth and cores, and because the first and last transfers have nothing beside them.
EXPOSED_SHARE = 0.1


class Pricing:
    """A step's problem on one mesh, and the parts that its entries are made of."""

    def __init__(self, options: Options) -> None:
        self.options, self.step, self._fabric = options, options.step, options.fabric
        self.compute = [
            self._kernel_ticks(kernels_of(operator, own.shard), len(own.strategies))
            for operator, own in zip(self.step.operators, options.operators, strict=True)
        ]

    @cached_property
    def problem(self) -> Problem:
        """With every option open."""
        step = self.step
        return Problem(
            step.structure,
            list(map(self.options.count, step.node_keys)),
            list(map(self._cost, step.cost_keys)),
            list(map(self._use, step.use_keys)),
            step.request.memory_limit_bytes,
        )

    def _kernel_ticks(self, kernels: Iterable[Kernel], count: int) -> Table:
        seconds = (kernel_seconds(self._fabric.cluster.device, kernel) for kernel in kernels)
        return np.asarray(np.ceil(sum(seconds, start=np.zeros(count)) * TICKS_PER_SECOND))

    def exchanges(self, kind: int) -> list[tuple[bool, Amount]]:
        """An operator's own all-reduces: whether each runs backward, and its bytes."""
        operator = self.step.operators[kind]
        forward, backward = operator.info.exchanges(self.options.operators[kind].shard)
        if operator.usage.eager and operator.info.centres:  # moments travel in float64
            forward = [2 * each for each in forward]
        backward = backward if operator.usage.gradients else []
        return [(False, each) for each in forward] + [(True, each) for each in backward]

    def _operator_cost(self, kind: int) -> Table:
        ticks = self.compute[kind].copy()
        if exchanges := self.exchanges(kind):
            rule, strategies = (
                self.step.operators[kind].info.rule,
                self.options.operators[kind].strategies,
            )
            groups = [rule.axes_on("reduced", strategy) for strategy in strategies]
            for axes in set(groups) - {()}:
                chosen = np.array([own == axes for own in groups])
                for _, buffer_bytes in exchanges:
                    ticks += chosen * self._fabric.ticks("all_reduce", axes, buffer_bytes)
        return ticks

    def _cost(self, key: CostKey) -> Table:
        if isinstance(key, int):
            return self._operator_cost(key)
        own = self.options.routes[key.route]
        if isinstance(key.part, Leg):
            return self._leg_cost(own, key.part)
        if key.part == "shared":  # adding up the readers' gradients
            terms = sum(reader.gradient for reader in own.route.readers)
            size = own.gradients.shard_bytes[own.numbers("shared", gradient=True)]
            return self._kernel_ticks([Kernel((terms + 1) * size)] * (terms > 1), len(size))
        storage = own.route.storage
        assert storage  # the optimiser: one launch serves all the parameters
        touched = _elements(own, "source", gradient=True)
        read = self._looked_up_elements(own) if own.route.looked_up else touched
        moved = read * (
            storage.eager_gradient_bytes if self.step.target.eager else storage.gradient_bytes
        )
        moved += (read if storage.lazy else touched) * storage.update_bytes
        return self._kernel_ticks([Kernel(moved, launches=0)], len(moved))

    def _looked_up_elements(self, own: RouteOptions) -> Table:
        """A sparse table's gradient on one device, which at worst has every row that was read."""
        (rows,) = at_end((own.route.looked_up,), least=self._fabric.least)
        sizes = self._fabric.mesh.sizes
        shards = np.array([each.weights.shard_shape(own.route.shape, sizes) for each in own.stored])
        return np.asarray(np.minimum(shards[:, 0], rows) * shards[:, 1], dtype=float)

    def _leg_cost(self, own: RouteOptions, leg: Leg) -> Table:
        if own.route.stays:
            return np.where(
                own.numbers(leg.earlier)[:, None] == own.numbers(leg.later), 0.0, np.inf
            )
        traffic = sum((own.trip(trip, *leg[:2]).ticks() for trip in leg.trips), start=np.zeros(()))
        if (allowed := self.step.target.travels(own, leg, self._fabric.mesh)) is not None:
            traffic = np.where(allowed, traffic, np.inf)
        if own.route.storage and leg.earlier == "source":
            cover = self._cover(own, leg.later)
            return np.asarray(np.ceil(np.maximum(EXPOSED_SHARE * traffic, traffic - cover)))
        return traffic

    def _cover(self, own: RouteOptions, later: Stop) -> Amount:
        """The compute that a parameter's traffic hides behind.

        An operator's compute is shared out among its parameters by size. A parameter with several
        readers counts on their even share of the work, whichever strategies they choose.
        """
        elements = math.prod(own.route.shape)

        def share(port: Port) -> float:
            return elements / self.step.operators[port.operator].parameter_elements

        if isinstance(later, Port):
            return self.compute[later.operator] * share(later)
        fabric = self._fabric
        even = (fabric.cluster.device, fabric.mesh.devices, fabric.least)
        return sum(
            least_ticks(self.step.operators[port.operator], *even) * share(port)
            for port in own.route.readers
        )

    def _use(self, key: UseKey) -> Table:
        if isinstance(key, int):
            shard = self.options.operators[key].shard
            info, usage, *_ = self.step.operators[key]
            return np.asarray(info.kept_bytes(shard, usage))
        own, (stop, content, _, copied_from) = self.options.routes[key.route], key.part
        storage = own.route.storage
        if storage and self.step.target.eager and content != "value":
            return _eager_parameter_bytes(own, key.part, storage)
        if storage and stop == "source":
            if content == "state":
                return _elements(own, stop, gradient=True) * storage.state_bytes
            if content == "value":
                return _elements(own, stop) * element_bytes(storage.weights)
            if own.route.looked_up:
                return self._looked_up_elements(own) * storage.gradient_bytes
            return own.gradients.shard_bytes[own.gradient_buffers(stop)]
        if content == "gradient":
            size = own.gradients.shard_bytes[own.numbers(stop, gradient=True)]
            if copied_from is None:
                return size
            moved = own.gradient_buffers(copied_from)[:, None] != own.gradient_buffers(stop)
            return np.where(moved, size, 0.0)
        size = _elements(own, stop) * element_bytes(own.route.dtype)
        if copied_from is None:
            return size
        is_cast = (
            storage is not None and copied_from == "source" and storage.weights != own.route.dtype
        )
        return size * (is_cast | (own.trip("forward", copied_from, stop).ticks() > 0))


def _elements(own: RouteOptions, stop: Stop, *, gradient: bool = False) -> Table:
    return own.values.shard_elements[own.numbers(stop, gradient=gradient)]


def _eager_parameter_bytes(own: RouteOptions, holding: Holding, storage: Storage) -> Table:
    """The optimiser sees one tensor, in the state's layout, and its gradient lies as that does."""
    stop, width = holding.stop, element_bytes(storage.master_weights)
    elements = _elements(own, stop, gradient=True)
    if holding.content == "state":
        apart = not storage.master and own.numbers(stop) != own.numbers(stop, gradient=True)
        return np.asarray(elements * (storage.state_bytes + apart * width))
    if holding.content == "cast":
        return elements * width * (storage.master_weights != own.route.dtype)
    if holding.content == "sent":
        return (
            elements * storage.gradient_bytes * (own.trip("gradient", "source", stop).ticks() > 0)
        )
    return elements * (width if stop == "source" else element_bytes(own.route.dtype))


def kernels_of(operator: Operator, shard: Shard) -> list[Kernel]:
    """What an operator launches in a step."""
    return [] if operator.ends_graph else operator.info.kernels(shard, operator.usage)


def least_ticks(operator: Operator, device: Device, devices: int, least: bool = False) -> int:
    """An even share of the unsplit operator's time. No strategy on any mesh takes less."""
    whole = operator.info.shard([Layout()], (), least=True) if least else operator.info.whole
    seconds = (kernel_seconds(device, each) for each in kernels_of(operator, whole))
    return math.floor(sum(float(np.sum(each)) for each in seconds) * TICKS_PER_SECOND / devices)
