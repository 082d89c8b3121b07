"""What each strategy of an operator costs: its kernels, and the collectives inside it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.cost import rings
from shardplan.cost.operator_options import OperatorOptions
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.device import Device
from shardplan.hardware.kernels import Amount, Kernel, kernel_seconds
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import CollectiveCosts
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.request.profiles import Profile
from shardplan.solver.problem import Table
from shardplan.step.kinds import OperatorKind
from shardplan.step.lifetimes import LOSS_CHUNKS, only_in
from shardplan.step.operator_work import work_seconds
from shardplan.step.pipeline.schedule import PassShares
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND

# For each chunk of a loss: the head's three matmuls, and the loss each way.
_LAUNCHES_IN_A_CHUNK = 5


class Exchange(NamedTuple):
    """A collective inside an operator. Its axes and its tables are by strategy."""

    kind: CollectiveKind
    backward: bool
    axes: list[tuple[int, ...]]
    buffer_bytes: Table
    runs: Table
    ns: Table  # of one run
    overlaps: bool = False  # the operator's own kernels


def exposed_ns(
    traffic_ns: Amount, compute_ns: Amount, exposed_share: float, alone_share: float = 0.0
) -> Table:
    """What remains of traffic that runs beside compute. `exposed_share` of it slows the compute.

    `alone_share` of the traffic has nothing beside it, and nor has that share of the compute.
    """
    slowing = alone_share + (1 - alone_share) * exposed_share
    longer_ns = traffic_ns - (1 - alone_share) * compute_ns
    return np.asarray(np.ceil(np.maximum(slowing * traffic_ns, longer_ns)))


def kernel_ns(device: Device, kernel: Kernel, runs: Amount = 1.0) -> Table:
    """The time of a kernel whose sizes are by option, where each option `runs` it some times."""
    return np.asarray(np.ceil(kernel_seconds(device, kernel) * runs * NS_PER_SECOND))


def least_ns(
    operator: OperatorKind,
    profile: Profile,
    device: Device,
    devices: int,
    least: bool = False,
    *,
    forward: bool = False,
) -> int:
    """What no strategy on so many devices beats: its launches, and an even share of the rest."""
    whole = operator.info.shard([Layout()], (), least=True) if least else operator.info.whole

    def seconds_on(device: Device) -> float:
        return float(np.sum(work_seconds(operator, whole, device, profile, again=forward)))

    seconds = shared_seconds = seconds_on(device)
    if devices > 1 and not isinstance(operator.info, GroupedMatMul):  # it launches for each expert
        shared_seconds = seconds_on(replace(device, fit=replace(device.fit, launch_seconds=0.0)))
    return math.floor((seconds - shared_seconds + shared_seconds / devices) * NS_PER_SECOND)


def pass_shares(step: Step, device: Device) -> PassShares:
    """By the unsplit step's kernels. A weight's gradient takes as long as its forward matmul."""
    if not step.clock.training:
        return PassShares(1.0, 0.0)
    operators = step.kinds.operators
    counts = np.bincount(step.kinds.of_operator, minlength=len(operators))
    both_ns, forward_ns = (
        counts * [least_ns(each, step.profile, device, 1, forward=only) for each in operators]
        for only in (False, True)
    )
    trained = (port.operator for t in step.kinds.tensors if t.is_trained for port in t.readers)
    matmuls = [kind for kind in set(trained) if isinstance(operators[kind].info, Contraction)]
    total_ns = int(both_ns.sum()) + 1
    return PassShares(int(forward_ns.sum()) / total_ns, int(forward_ns[matmuls].sum()) / total_ns)


class OperatorPrices:
    """Times for one micro-batch, forward and backward, by strategy."""

    def __init__(
        self,
        operator: OperatorKind,
        options: OperatorOptions,
        collective_costs: CollectiveCosts,
        profile: Profile,
    ) -> None:
        self._operator, self._options, self._profile = operator, options, profile
        self._collective_costs, self._device = collective_costs, collective_costs.cluster.device
        self.compute_ns = self._kernels_ns(again=False)
        if operator.in_reference:
            self.compute_ns = self.compute_ns + self.forward_ns

    def total_ns(self) -> Table:
        """Its kernels, and its collectives."""
        return self.compute_ns + self._traffic_ns(self.exchanges, self.compute_ns)

    @cached_property
    def forward_ns(self) -> Table:
        """Its forward kernels alone."""
        return self._kernels_ns(again=True)

    @cached_property
    def extra_compute_ns(self) -> Table:
        """What its switch adds, by strategy and option of the switch.

        Recomputation runs its forward kernels again. A head that runs in chunks adds up its
        weight's gradient for each chunk after the first.
        """
        if not self._operator.makes_logits:
            return np.outer(self.forward_ns, only_in(self._operator.reruns))
        head, shard = self._operator.info, self._options.shard
        assert isinstance(head, Contraction)
        adding = Kernel(2 * shard.input_bytes[head.multiplied[1]], None, _LAUNCHES_IN_A_CHUNK)
        return np.outer(kernel_ns(self._device, adding, self._options.turns), (0, LOSS_CHUNKS - 1))

    def extra_ns(self) -> Table:
        """The same, with the collectives that run again."""
        if not self._operator.reruns:
            return self.extra_compute_ns
        forward = [exchange for exchange in self.exchanges if not exchange.backward]
        traffic_ns = self._traffic_ns(forward, self.extra_compute_ns.max(axis=1))
        return self.extra_compute_ns + np.outer(traffic_ns, only_in(self._operator.reruns))

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """All-reduces over split reduced factors, and a ring's keys, values and their gradients."""
        return [*self._all_reduces(), *self._ring(), *self._swaps()]

    def _kernels_ns(self, *, again: bool) -> Table:
        shard, turns = self._options.shard, self._options.turns
        seconds = work_seconds(self._operator, shard, self._device, self._profile, again=again)
        return np.asarray(np.ceil(seconds * turns * NS_PER_SECOND))

    def _traffic_ns(self, exchanges: list[Exchange], compute_ns: Table) -> Table:
        """An all-reduce blocks, but a ring passes one block on while it works on another."""
        totals = np.zeros((2, len(compute_ns)))
        for exchange in exchanges:
            totals[int(exchange.overlaps)] += exchange.runs * exchange.ns
        blocking_ns, ring_ns = totals
        share = self._profile.exposed_on(self._device)
        return np.asarray(blocking_ns + exposed_ns(ring_ns, compute_ns, share))

    def _all_reduces(self) -> Iterator[Exchange]:
        """They combine statistics, such as a softmax's sum, where their dimension is split."""
        info, usage = self._operator.info, self._operator.usage
        forward, backward = info.exchanges(self._options.shard)
        if not (forward or backward):
            return
        if usage.unfused and info.centres:  # moments travel in float64
            forward = [2 * size for size in forward]
        axes = [info.rule.axes_on("reduced", strategy) for strategy in self._options.strategies]
        runs = np.array(list(map(bool, axes)), dtype=float)
        for size in forward:
            yield self._exchange("all_reduce", False, axes, size, runs)
        for size in backward if usage.gradients else ():
            yield self._exchange("all_reduce", True, axes, size, runs)

    def _ring(self) -> Iterator[Exchange]:
        """Keys and values pass on after each turn but the last; backward, their gradients too."""
        options = self._options
        if options.first_ring < len(options.strategies):
            axes = [rings.query_axes(self._operator.info, each) for each in options.strategies]
            size = options.shard.total_bytes(frozenset([1, 2]))
            for backward in (False, True) if self._operator.usage.gradients else (False,):
                runs = (1 + backward) * (options.turns - 1)
                yield self._exchange("permute", backward, axes, size, runs)._replace(overlaps=True)

    def _swaps(self) -> Iterator[Exchange]:
        """Half of what enters a ring goes to another device first, and half of what leaves it."""
        options, info = self._options, self._operator.info
        if options.first_ring == len(options.strategies) or self._profile.loads_zigzag:
            return
        axes = [rings.query_axes(info, each) for each in options.strategies]
        length = info.inputs[0][rings.query_dimension(info)]
        runs = np.array(
            [n > 1 and rings.swaps_halves(info, length // int(n)) for n in options.turns]
        )
        operands, (result,) = (
            options.shard.total_bytes(frozenset(range(3))),
            options.shard.output_bytes,
        )
        sizes = [(False, operands), (False, result)]
        if self._operator.usage.gradients:
            sizes += [(True, operands + 2 * result), (True, operands)]
        for backward, size in sizes:
            yield self._exchange("permute", backward, axes, size / 2, runs.astype(float))

    def _exchange(
        self,
        kind: CollectiveKind,
        backward: bool,
        axes: list[tuple[int, ...]],
        size: Amount,
        runs: Table,
    ) -> Exchange:
        ns = np.zeros(len(axes))
        for group in set(axes) - {()}:
            is_over_group = np.array([strategy_axes == group for strategy_axes in axes])
            ns += is_over_group * self._collective_costs.ns(kind, group, size)
        return Exchange(kind, backward, axes, np.broadcast_to(size, len(axes)), runs, ns)
