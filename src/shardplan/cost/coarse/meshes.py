"""Many meshes side by side, and the cheapest way between two coarse layouts on each.

A coarse layout is a number with a digit for each mesh axis. Every step between two real layouts
(`layout/moves.py`) is also a step between their coarse ones, and costs no more there. So no real
path is quicker than the shortest coarse one.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveCost, CollectiveKind, Routing, collective_costs
from shardplan.hardware.kernels import Amount
from shardplan.hardware.mesh import groups_by_mask
from shardplan.solver.minplus import shorten
from shardplan.solver.problem import Indices, Table
from shardplan.step.classify import numbered
from shardplan.units import NS_PER_SECOND

# The digits. A parameter has no tokens, so its layouts need only the first three.
IDLE, SUMMED, SPLIT, SPLIT_TOKENS = range(4)
PARAMETER_DIGITS, ACTIVATION_DIGITS = 3, 4

# Single precision halves the time, and a bound allows for its rounding.
Times = NDArray[np.float32]

_KINDS: tuple[CollectiveKind, ...] = get_args(CollectiveKind)
_FREE, _NO_STEP = len(_KINDS), len(_KINDS) + 1


@cache
def digits_of(axes: int, base: int) -> Indices:
    """By mesh axis and coarse layout."""
    return np.arange(base**axes) // base ** np.arange(axes)[:, np.newaxis] % base


def number_of(digits: Indices, base: int) -> Indices:
    """The coarse layouts that have these digits, whose first axis is the mesh's."""
    number = digits[-1]
    for digit in digits[-2::-1]:
        number = number * base + digit
    return np.asarray(number)


def mask_of(holds: NDArray[np.bool_]) -> Indices:
    """The mesh axes on which something holds, as a bit mask. They are its first axis."""
    return number_of(holds.astype(np.intp), 2)


class Sent(NamedTuple):
    """A tensor as it travels. `base` is how many digits its layouts have to choose from."""

    whole_bytes: float
    base: int
    bucket_bytes: float = 0.0
    routing: Routing | None = None


class _Steps(NamedTuple):
    """Where the price of the step between two layouts is, in the flattened `Meshes._prices`."""

    prices: Indices  # by source and target
    exchanges: tuple[Indices, ...]  # the sources and targets that a permute may join
    prices_of_exchanges: Indices


@cache
def _steps(axes: int, base: int) -> _Steps:
    digits = digits_of(axes, base)
    source, target = np.broadcast_arrays(digits[:, :, np.newaxis], digits[:, np.newaxis])
    was_split, is_split = source >= SPLIT, target >= SPLIT

    def only(change: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray((change | (source == target)).all(axis=0))

    gathers = only(was_split & (target == IDLE))
    steps = {
        # A slice, or filling with zeros, as where gradients are added up.
        _FREE: only((target == SUMMED) | ((source == IDLE) & is_split)),
        _KINDS.index("all_gather"): gathers,
        _KINDS.index("reduce_scatter"): only((source == SUMMED) & is_split),
        _KINDS.index("all_reduce"): only((source == SUMMED) & (target == IDLE)),
        _KINDS.index("all_to_all"): only(was_split & is_split),
    }
    kinds, masks = np.select(list(steps.values()), list(steps), _NO_STEP), 1 << axes
    places = mask_of(source != target) * masks
    buffers = np.where(gathers, mask_of(is_split), mask_of(was_split))
    exchanges = np.nonzero(only((source != SUMMED) & (target != SUMMED)))
    permutes = _KINDS.index("permute") * masks**2 + places + mask_of(was_split)
    return _Steps(kinds * masks**2 + places + buffers, exchanges, permutes[exchanges])


class Meshes:
    """Each is one pipeline stage's devices. Leading axes of size 1 give all as many axes.

    `sizes` is by axis and mesh, and `ways` by a bit mask of axes and mesh.
    """

    def __init__(
        self, cluster: Cluster, meshes: Sequence[tuple[int, ...]], doubling_seconds: float
    ) -> None:
        self.cluster, self._doubling_seconds = cluster, doubling_seconds
        self.axes, self.count = max(map(len, meshes)), len(meshes)
        distinct, numbers = numbered((1,) * (self.axes - len(sizes)) + sizes for sizes in meshes)
        self._numbers = np.array(numbers)  # several recipes may have one mesh
        self.sizes: Indices = np.array(distinct).T[:, numbers]
        where = cluster.devices, cluster.per_node
        self._groups = [group for sizes in distinct for group in groups_by_mask(sizes, *where)]
        self._ways = np.reshape([group.size for group in self._groups], (len(distinct), -1))
        self.ways: Indices = self._ways[numbers].T.copy()
        self.devices = int(self.ways[-1, 0])
        self._costs: dict[tuple[CollectiveKind, Routing | None], CollectiveCost] = {}
        self._distances: dict[Sent, Times] = {}

    def ways_of(self, base: int) -> Indices:
        """Into how many shards each coarse layout cuts a tensor."""
        return self.ways[mask_of(digits_of(self.axes, base) >= SPLIT)]

    def collective_ns(
        self, meshes: Indices, kind: CollectiveKind, masks: Indices, buffer_bytes: Amount
    ) -> Table:
        """For arrays with a mesh's number, some of its axes and a buffer in each place."""
        cost = self._cost(kind, None).on(self._numbers[meshes] * len(self.ways) + masks)
        return np.asarray(cost.seconds(buffer_bytes) * NS_PER_SECOND)

    def _cost(self, kind: CollectiveKind, routing: Routing | None) -> CollectiveCost:
        if (kind, routing) not in self._costs:
            self._costs[kind, routing] = collective_costs(
                self.cluster, kind, self._groups, self._doubling_seconds, routing
            )
        return self._costs[kind, routing]

    def path_ns(self, sent: Sent, sources: Indices, targets: Indices) -> Times:
        """Between layouts that broadcast together, with a last axis for the meshes."""
        if sent not in self._distances:
            shorten(times := self._single_steps(sent))
            self._distances[sent] = times.reshape(len(times), -1).T.copy()
        ns: Times = self._distances[sent].take(sources * sent.base**self.axes + targets, axis=0)
        return ns if len(self._ways) == self.count else ns.take(self._numbers, axis=-1)

    def _single_steps(self, sent: Sent) -> Times:
        """By distinct mesh, source and target."""
        steps, digits = _steps(self.axes, sent.base), digits_of(self.axes, sent.base)
        prices = self._prices(sent).reshape(len(self._ways), -1)
        times: Times = prices.take(steps.prices, axis=1)
        # Layouts that cut the same shards, on other devices, are one exchange apart.
        sources, targets = steps.exchanges
        permutes = prices.take(steps.prices_of_exchanges, axis=1)
        for ways in (self._ways[:, mask_of(digits == each)] for each in (SPLIT, SPLIT_TOKENS)):
            permutes[ways[:, sources] != ways[:, targets]] = np.inf
        times[:, sources, targets] = np.minimum(times[:, sources, targets], permutes)
        return times

    def _prices(self, sent: Sent) -> Times:
        """By distinct mesh, kind of step, its axes, and the axes that cut its buffer."""
        meshes, masks = self._ways.shape
        groups = np.arange(self._ways.size).reshape(meshes, masks, 1)
        shard_bytes = sent.whole_bytes / self._ways[:, np.newaxis]
        prices = np.zeros((meshes, _NO_STEP + 1, masks, masks), dtype=np.float32)
        prices[:, _NO_STEP] = np.inf
        for number, kind in enumerate(_KINDS):
            cost = self._cost(kind, sent.routing).on(groups)
            ns = cost.seconds(shard_bytes, sent.bucket_bytes) * NS_PER_SECOND
            # These two may also run over axes whose digits they leave as they are.
            for axis in range(self.axes) if kind in ("all_to_all", "permute") else ():
                ns = np.minimum(ns, np.take(ns, np.arange(masks) | 1 << axis, axis=1))
            prices[:, number] = ns
        return prices
