"""What each strategy of an operator costs: its kernels, and the collectives inside it."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shardplan.cost import rings
from shardplan.cost.shards import Shards
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.device import Device
from shardplan.hardware.kernels import Amount, Kernel, kernel_seconds
from shardplan.layout.layout import Layout
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.request.profiles import Profile
from shardplan.solver.problem import Indices, Table
from shardplan.step.kinds import OperatorKind
from shardplan.step.lifetimes import LOSS_CHUNKS, only_in
from shardplan.step.operator_work import work_seconds
from shardplan.step.pipeline.schedule import PassShares
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND

# For each chunk of a loss: the head's three matmuls, and the loss each way.
_LAUNCHES_IN_A_CHUNK = 5

# Gives the time of a collective under each strategy, from its axes as bit masks and its buffer.
CollectiveTimes = Callable[[CollectiveKind, Indices, Amount], Table]


class Exchange(NamedTuple):
    """A collective inside an operator. Its axes and its tables are by strategy."""

    kind: CollectiveKind
    backward: bool
    axes: Indices  # as bit masks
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
    ns = np.asarray(traffic_ns - (1 - alone_share) * compute_ns)
    np.maximum(slowing * traffic_ns, ns, out=ns)
    return np.asarray(np.ceil(ns, out=ns))


def kernel_ns(device: Device, kernel: Kernel, runs: Amount = 1.0) -> Table:
    """The time of a kernel whose sizes are by option, where each option `runs` it some times."""
    return np.asarray(np.ceil(kernel_seconds(device, kernel) * runs * NS_PER_SECOND))


class Floor(NamedTuple):
    """The seconds of an unsplit operator: in all, and those that devices can share."""

    seconds: float
    shared_seconds: float

    @classmethod
    def of(
        cls, operator: OperatorKind, profile: Profile, device: Device, least: bool, forward: bool
    ) -> "Floor":
        """With `least`, dynamic sizes are at their minimum. With `forward`, it is that pass's."""
        whole = operator.info.shard([Layout()], (), least=True) if least else operator.info.whole

        def seconds_on(device: Device) -> float:
            return float(np.sum(work_seconds(operator, whole, device, profile, again=forward)))

        if isinstance(operator.info, GroupedMatMul):  # it launches for each expert
            return cls(*[seconds_on(device)] * 2)
        never_waiting = replace(device, fit=replace(device.fit, launch_seconds=0.0))
        return cls(seconds_on(device), seconds_on(never_waiting))

    def ns(self, devices: int) -> int:
        """What no strategy on so many devices beats: its launches, and a share of the rest."""
        shared = self.shared_seconds if devices > 1 else self.seconds
        return math.floor((self.seconds - shared + shared / devices) * NS_PER_SECOND)


_floors: WeakKeyDictionary[Step, dict[Hashable, list[Floor]]] = WeakKeyDictionary()


def floors_ns(
    step: Step, device: Device, devices: int, least: bool = False, *, forward: bool = False
) -> list[int]:
    """`Floor.ns` for each kind of operator."""
    known, key = _floors.setdefault(step, {}), (device, least, forward)
    if key not in known:
        known[key] = [Floor.of(each, step.profile, *key) for each in step.kinds.operators]
    return [floor.ns(devices) for floor in known[key]]


def pass_shares(step: Step, device: Device) -> PassShares:
    """By the unsplit step's kernels. A weight's gradient takes as long as its forward matmul."""
    if not step.clock.training:
        return PassShares(1.0, 0.0)
    operators = step.kinds.operators
    counts = np.bincount(step.kinds.of_operator, minlength=len(operators))
    both_ns, forward_ns = (
        counts * floors_ns(step, device, 1, forward=only) for only in (False, True)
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
        shards: Shards,
        collective_ns: CollectiveTimes,
        device: Device,
        profile: Profile,
    ) -> None:
        self._operator, self._shards, self._profile = operator, shards, profile
        self._collective_ns, self._device = collective_ns, device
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
        head, shard = self._operator.info, self._shards.shard
        assert isinstance(head, Contraction)
        adding = Kernel(2 * shard.input_bytes[head.multiplied[1]], None, _LAUNCHES_IN_A_CHUNK)
        return np.outer(kernel_ns(self._device, adding, self._shards.turns), (0, LOSS_CHUNKS - 1))

    def extra_ns(self) -> Table:
        """The same, with the collectives that run again."""
        if not self._operator.reruns:
            return self.extra_compute_ns
        return np.outer(self.rerun_ns(), only_in(self._operator.reruns))

    def rerun_ns(self) -> Table:
        """Its forward kernels and their collectives."""
        forward = [exchange for exchange in self.exchanges if not exchange.backward]
        return self.forward_ns + self._traffic_ns(forward, self.forward_ns)

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """All-reduces over split reduced factors, and a ring's keys, values and their gradients."""
        return [*self._all_reduces(), *self._ring(), *self._swaps()]

    def _kernels_ns(self, *, again: bool) -> Table:
        shard, turns = self._shards.shard, self._shards.turns
        seconds = work_seconds(self._operator, shard, self._device, self._profile, again=again)
        return np.asarray(np.ceil(seconds * turns * NS_PER_SECOND))

    def _traffic_ns(self, exchanges: list[Exchange], compute_ns: Table) -> Table:
        """An all-reduce blocks, but a ring passes one block on while it works on another."""
        if not exchanges:
            return np.zeros(len(compute_ns))
        totals = np.zeros((2, len(compute_ns)))
        for exchange in exchanges:
            totals[int(exchange.overlaps)] += exchange.runs * exchange.ns
        blocking_ns, ring_ns = totals
        share = self._profile.exposed_on(self._device)
        return np.asarray(blocking_ns + exposed_ns(ring_ns, compute_ns, share))

    def _all_reduces(self) -> Iterator[Exchange]:
        """They combine statistics, such as a softmax's sum, where their dimension is split."""
        info, usage = self._operator.info, self._operator.usage
        forward, backward = info.exchanges(self._shards.shard)
        if not (forward or backward):
            return
        if usage.unfused and info.centres:  # moments travel in float64
            forward = [2 * size for size in forward]
        axes = self._shards.reduced_axes
        runs = (axes > 0).astype(float)
        for size in forward:
            yield self._exchange("all_reduce", False, axes, size, runs)
        for size in backward if usage.gradients else ():
            yield self._exchange("all_reduce", True, axes, size, runs)

    def _ring(self) -> Iterator[Exchange]:
        """Keys and values pass on after each turn but the last; backward, their gradients too."""
        shard, turns, _, axes = self._shards
        if axes.any():
            size = shard.total_bytes(frozenset([1, 2]))
            for backward in (False, True) if self._operator.usage.gradients else (False,):
                runs = (1 + backward) * (turns - 1)
                yield self._exchange("permute", backward, axes, size, runs)._replace(overlaps=True)

    def _swaps(self) -> Iterator[Exchange]:
        """Half of what enters a ring goes to another device first, and half of what leaves it."""
        (shard, turns, _, axes), info = self._shards, self._operator.info
        if not axes.any() or self._profile.loads_zigzag:
            return
        length = info.inputs[0][rings.query_dimension(info)]
        swapping = [n for n in set(turns.tolist()) if rings.swaps_halves(info, length // int(n))]
        runs = np.isin(turns, swapping) & (turns > 1)
        operands, (result,) = shard.total_bytes(frozenset(range(3))), shard.output_bytes
        sizes = [(False, operands), (False, result)]
        if self._operator.usage.gradients:
            sizes += [(True, operands + 2 * result), (True, operands)]
        for backward, size in sizes:
            yield self._exchange("permute", backward, axes, size / 2, runs.astype(float))

    def _exchange(
        self, kind: CollectiveKind, backward: bool, axes: Indices, size: Amount, runs: Table
    ) -> Exchange:
        ns = self._collective_ns(kind, axes, size)
        return Exchange(kind, backward, axes, np.broadcast_to(size, len(axes)), runs, ns)
