"""The numbers in a step's tables on one mesh: time in ticks, and memory in bytes."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.cost.operator_prices import OperatorPrices, exposed, kernel_ticks, least_ticks
from shardplan.cost.optimizer_buffers import buffer_bytes
from shardplan.cost.options import Options
from shardplan.cost.route_options import RouteOptions
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount, Kernel
from shardplan.layout.layout import at_end
from shardplan.layout.resharding import Fabric
from shardplan.request.precision import Storage
from shardplan.solver.problem import Table
from shardplan.step.keys import Boundary, CostKey, Extra, OnRoute, Statistics, UseKey
from shardplan.step.lifetimes import Holding, only_in
from shardplan.step.operator_work import kept_bytes
from shardplan.step.routes import Leg, Port, Stop
from shardplan.units import TICKS_PER_SECOND


class Cost(NamedTuple):
    """A table's ticks for each micro-batch, and those that come once a step."""

    each: Table
    once: Amount = 0.0

    def over(self, passes: float) -> Table:
        """What it adds to a step that lasts as long as `passes` micro-batches."""
        return np.asarray((self.each if passes == 1 else np.ceil(self.each * passes)) + self.once)


class Pricing:
    """A step's tables on one mesh, and the parts that their entries are made of."""

    def __init__(self, options: Options) -> None:
        self.options, self.step, self._fabric = options, options.step, options.fabric
        self._stages = options.fabric.cluster.devices // options.fabric.mesh.devices
        self._costs: dict[CostKey, Cost] = {}
        self._uses: dict[UseKey, Table] = {}
        self.entries = 0  # in the cost tables made so far

    @cached_property
    def operators(self) -> list[OperatorPrices]:
        """By kind."""
        pairs = zip(self.step.operators, self.options.operators, strict=True)
        return [OperatorPrices(*pair, self._fabric, self.step.framework) for pair in pairs]

    def parts(self, key: CostKey) -> Cost:
        """With every option open."""
        if key not in self._costs:
            self._costs[key] = self._cost(key)
            self.entries += self._costs[key].each.size
        return self._costs[key]

    def use(self, key: UseKey) -> Table:
        """With every option open. A switch is the last axis."""
        if key not in self._uses:
            if isinstance(key, Statistics):
                operator, own = (
                    self.step.operators[key.operator],
                    self.options.operators[key.operator],
                )
                table = np.asarray(kept_bytes(operator, own.shard, self.step.framework))
            elif key.part.shares:
                table = self.use(OnRoute(key.route, key.part._replace(kind="weights", shares=())))
            else:
                table = self._held_bytes(self.options.routes[key.route], key.part)
            shares = key.shares if isinstance(key, Statistics) else key.part.shares
            self._uses[key] = np.ceil(table[..., None] * shares) if shares else table
        return self._uses[key]

    def _kernel_ticks(self, kernels: Iterable[Kernel], count: int) -> Table:
        return kernel_ticks(self._fabric.cluster.device, kernels, np.ones(count))

    def _cost(self, key: CostKey) -> Cost:
        if isinstance(key, int):
            return Cost(self.operators[key].ticks(), self._loop_ticks(key))
        if isinstance(key, Extra):
            return Cost(self.operators[key.operator].extra_ticks())
        own = self.options.routes[key.route]
        if isinstance(key.part, Leg):
            return self._leg_cost(own, key.part)
        if key.part in ("sent", "received"):
            receives = key.part == "received" or own.route.gradient
            handover = math.ceil(self.step.framework.handover_seconds * TICKS_PER_SECOND) * receives
            return Cost(transfer_ticks(own, self._fabric, key.part).min(axis=1) + handover)
        if key.part == "tied":
            return self._tied_cost(own)
        if key.part == "shared":  # adding up the readers' gradients
            terms = sum(reader.gradient for reader in own.route.readers)
            size = own.gradients.shard_bytes[own.numbers("shared", gradient=True)]
            return Cost(self._kernel_ticks([Kernel((terms + 1) * size)] * (terms > 1), len(size)))
        return self._update_cost(own)

    def _tied_cost(self, own: RouteOptions) -> Cost:
        """Only two stages wait for it, and a schedule's formula gives two less than full weight.

        So a part is charged to each pass: as much as makes it count whole under 1F1B.
        """
        fabric, count, stages = self._fabric, self.step.micro_batches, self._stages
        size = own.gradients.shard_bytes[own.numbers("source", gradient=True)]
        ticks = fabric.between_stages("all_reduce", size)
        each = np.floor(ticks * (stages - 2) / ((stages - 1) * (count + 1)))
        return Cost(each, ticks - count * each)

    def _loop_ticks(self, kind: int) -> int:
        """The training loop's own time falls to the caller, who takes the outputs."""
        if not self.step.operators[kind].ends_graph:
            return 0
        seconds = self.step.framework.loop_seconds / len(self.step.graph.outputs)
        return math.ceil(seconds * TICKS_PER_SECOND)

    def _update_cost(self, own: RouteOptions) -> Cost:
        """One launch serves all the parameters. Each micro-batch adds its gradient to the sum."""
        storage = own.route.storage
        assert storage
        touched = _elements(own, "source", gradient=True)
        read = self._looked_up_elements(own) if own.route.looked_up else touched
        moved = read * (
            storage.eager_gradient_bytes if self.step.target.eager else storage.gradient_bytes
        )
        moved += (read if storage.lazy else touched) * storage.update_bytes
        summed = self._held_bytes(own, Holding("source", "gradient", "gradients"))
        adding = [Kernel(2 * summed, launches=0)] * (self.step.micro_batches > 1)
        return Cost(
            self._kernel_ticks(adding, len(moved)),
            self._kernel_ticks([Kernel(moved, launches=0)], len(moved)),
        )

    def _looked_up_elements(self, own: RouteOptions) -> Table:
        """A sparse table's gradient on one device, which at worst has every row that was read."""
        (rows,) = at_end((own.route.looked_up,), least=self._fabric.least)
        sizes = self._fabric.mesh.sizes
        shards = np.array([each.weights.shard_shape(own.route.shape, sizes) for each in own.stored])
        return np.asarray(np.minimum(shards[:, 0], rows) * shards[:, 1], dtype=float)

    def _leg_cost(self, own: RouteOptions, leg: Leg) -> Cost:
        if own.route.stays:
            is_same = own.numbers(leg.earlier)[:, None] == own.numbers(leg.later)
            return Cost(np.where(is_same, 0.0, np.inf))
        ticks = {trip: own.trip(trip, *leg[:2]).ticks() for trip in own.trips(leg)}
        once_a_step = self.step.target.once_a_step
        each = sum((t for trip, t in ticks.items() if trip not in once_a_step), start=np.zeros(()))
        once = sum((t for trip, t in ticks.items() if trip in once_a_step), start=np.zeros((1, 1)))
        if (allowed := self.options.target_masks.travels(own, leg, self._fabric.mesh)) is not None:
            each = np.where(allowed, each, np.inf)
        if leg.reruns:
            again = each + ticks["forward"]
            each = np.stack([again if runs else each for runs in only_in(leg.reruns)], axis=-1)
            once = once[..., None]
        if not (own.route.storage and leg.earlier == "source"):
            return Cost(each)
        cover, framework = self._cover(own, leg), self.step.framework
        alone, last = exposed(each, cover, framework), exposed(each + once, cover, framework)
        return Cost(alone, last - np.where(np.isinf(alone), 0.0, alone))

    def _cover(self, own: RouteOptions, leg: Leg) -> Amount:
        """The compute that a parameter's traffic hides behind.

        An operator's compute is shared out among its parameters by size. A parameter with several
        readers counts on their even share of the work, whichever strategies they choose.
        """
        elements = math.prod(own.route.shape)

        def share(port: Port) -> float:
            return elements / self.step.operators[port.operator].parameter_elements

        if isinstance(leg.later, Port):
            reader = self.operators[leg.later.operator]
            if leg.reruns:
                return (reader.compute[:, None] + reader.extra_compute) * share(leg.later)
            return reader.compute * share(leg.later)
        fabric = self._fabric
        even = (self.step.framework, fabric.cluster.device, fabric.mesh.devices, fabric.least)
        return sum(
            least_ticks(self.step.operators[port.operator], *even) * share(port)
            for port in own.route.readers
        )

    def _held_bytes(self, own: RouteOptions, holding: Holding) -> Table:
        stop, content, _, copied_from, _ = holding
        storage = own.route.storage
        if storage and self.step.target.eager and content != "value":
            return _eager_parameter_bytes(own, holding, storage)
        if storage and stop == "source":
            if content == "state":
                asked = self.step.request.optimizer_buffers
                besides = buffer_bytes(asked, storage, own, self._stages)
                return _elements(own, stop, gradient=True) * (storage.state_bytes + besides)
            if content == "value":
                return np.ceil(_elements(own, stop) * storage.weight_bytes)
            if own.route.looked_up:
                return self._looked_up_elements(own) * storage.gradient_bytes
            buffers, wider = own.gradient_buffers(stop), self.step.framework.accumulator_bytes
            return own.gradients.shard_elements[buffers] * (storage.gradient_bytes + wider)
        if content == "gradient":
            size = own.gradients.shard_bytes[own.numbers(stop, gradient=True)]
            if copied_from is None:
                return size
            moved = own.gradient_buffers(copied_from)[:, None] != own.gradient_buffers(stop)
            return np.where(moved, size, 0.0)
        narrow = storage if storage and storage.groups else None  # a kernel reads it as it is
        width = narrow.weight_bytes if narrow else element_bytes(own.route.dtype)
        size = np.ceil(_elements(own, stop) * width)
        if copied_from is None:
            return size * self.step.micro_batches if own.route.cache else size
        is_wider = storage is not None and not narrow and storage.weights != own.route.dtype
        is_cast = is_wider and copied_from == "source"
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


def transfer_ticks(own: RouteOptions, fabric: Fabric, side: Boundary) -> Table:
    """By the producer's strategy, and by the layout in which an activation crosses between stages.

    Each side pays for the shards that it receives, and for reaching its own layout from theirs.
    """
    made, back = (own.numbers("source", gradient=each)[:, None] for each in (False, True))
    between = own.values.numbers(own.resting)[None]
    crossing = fabric.between_stages("permute", own.values.shard_bytes[between])
    if side == "sent":
        returning = crossing + own.gradients.ticks(between, back) if own.route.gradient else 0.0
        return own.values.ticks(made, between) + returning
    returning = own.gradients.ticks(back, between) if own.route.gradient else 0.0
    return crossing + own.values.ticks(between, back) + returning  # what arrives is finished
