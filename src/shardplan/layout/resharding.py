"""The cheapest way between any two layouts of a tensor.

A tensor's layouts are the nodes of a graph. Its edges are the single steps of `moves.py`, each
weighted by the time of its collective at this shape, on this mesh. The cost tables have the
lengths of its shortest paths. A plan reports and runs the steps of those same paths, so what is
priced is what is run.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import (
    CollectiveCost,
    CollectiveKind,
    Routing,
    collective_cost,
    collective_costs,
)
from shardplan.hardware.kernels import Amount
from shardplan.hardware.mesh import Group, Mesh, groups_by_mask
from shardplan.layout import moves
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Placement, Shape, at_end
from shardplan.layout.layout_space import Slots, layout_space
from shardplan.layout.moves import STEP_KINDS, Integers, StepKind
from shardplan.solver.shortest_paths import ShortestPaths
from shardplan.units import NS_PER_SECOND

Table = NDArray[np.float64]
Indices = NDArray[np.intp]
# Says which single steps an engine has, given rows of source, target, kind and axes.
StepFilter = Callable[["Resharding", Integers], NDArray[np.bool_]]

MAX_LAYOUTS = 4_000
# Added to each step while searching, so that of two equal paths the shorter wins. It is a power of
# two, and no path has enough steps to add up to a nanosecond, so rounding down removes it exactly.
_STEP_PENALTY = 1 / 64


class TooManyLayoutsError(ShardplanError):
    """A mesh has too many axes for a tensor of this rank."""


@dataclass(frozen=True)
class Move:
    """One step of a path. `buffer_bytes` is one device's whole buffer."""

    kind: StepKind
    axes: tuple[int, ...]
    source: Layout
    target: Layout
    buffer_bytes: int
    ns: int

    def mirrored(self) -> "Move":
        """Return this step's derivative, where a replicated value's gradient stays partial."""
        ends = mirrored(self.target), mirrored(self.source)
        return Move(moves.MIRRORED[self.kind], self.axes, *ends, self.buffer_bytes, self.ns)


def mirrored(layout: Layout) -> Layout:
    """Return the layout with its replicated and partial axes swapped."""
    swapped = {REPLICATED: PARTIAL, PARTIAL: REPLICATED}
    return Layout(swapped.get(placement, placement) for placement in layout)


class CollectiveCosts:
    """A mesh laid on a cluster. It prices collectives, and keeps each tensor's paths.

    A mesh that is smaller than the cluster is one of several pipeline stages, laid end to end.
    With `least`, dynamic sizes are priced at their minimum. The layouts and their order stay.
    """

    def __init__(
        self, cluster: Cluster, mesh: Mesh, doubling_seconds: float = 0.0, *, least: bool = False
    ) -> None:
        self.cluster, self.mesh, self.least = cluster, mesh, least
        self.doubling_seconds = doubling_seconds  # as `collective_cost` takes it
        self.active = tuple(axis for axis, size in enumerate(mesh.sizes) if size > 1)
        self._costs: dict[CollectiveKind, CollectiveCost] = {}
        self._reshardings: dict[tuple[object, ...], Resharding] = {}
        self._starts = cache(partial(_inner_starts, mesh.sizes))
        self.paths: dict[Hashable, ShortestPaths] = {}
        self._bucket_bytes = 0.0
        self._routing: Routing | None = None
        self._ways_to_send: dict[tuple[float, Routing | None], CollectiveCosts] = {}

    @property
    def entries(self) -> int:
        """In the tables of paths that it keeps."""
        own = sum(paths.entries for paths in self.paths.values())
        return own + sum(other.entries for other in self._ways_to_send.values())

    def sending(self, bucket_bytes: float, routing: Routing | None) -> "CollectiveCosts":
        """The same links, for buffers that share buckets of this size, or that are routed rows."""
        if not (bucket_bytes or routing):
            return self
        if (way := (bucket_bytes, routing)) not in self._ways_to_send:
            other = CollectiveCosts(
                self.cluster, self.mesh, self.doubling_seconds, least=self.least
            )
            other._bucket_bytes, other._routing = way
            self._ways_to_send[way] = other
        return self._ways_to_send[way]

    def ns(self, kind: CollectiveKind, axes: tuple[int, ...], buffer_bytes: Amount) -> Table:
        """The time of a collective over some axes, in whole nanoseconds."""
        mask = sum(1 << bit for bit, axis in enumerate(self.active) if axis in axes)
        return self.ns_by_mask(kind, np.array(mask), buffer_bytes)

    def ns_by_mask(self, kind: CollectiveKind, masks: Indices, buffer_bytes: Amount) -> Table:
        """The same for many, whose axes are bit masks over the active ones."""
        if kind not in self._costs:
            sizes = tuple(self.mesh.sizes[axis] for axis in self.active)
            groups = groups_by_mask(sizes, self.cluster.devices, self.cluster.per_node)
            self._costs[kind] = collective_costs(
                self.cluster, kind, groups, self.doubling_seconds, self._routing
            )
        seconds = self._costs[kind].on(masks).seconds(buffer_bytes, self._bucket_bytes)
        return np.asarray(np.ceil(seconds * NS_PER_SECOND))

    def between_stages(self, kind: CollectiveKind, buffer_bytes: Amount) -> Table:
        """The time of a collective between two devices, one in each of two pipeline stages."""
        apart = self.cluster.devices > self.cluster.per_node
        cost = collective_cost(self.cluster, kind, Group(2, 2, 1) if apart else Group(2, 1, 2))
        return np.asarray(np.ceil(cost.seconds(buffer_bytes) * NS_PER_SECOND))

    def axes_of(self, mask: int) -> tuple[int, ...]:
        """The mesh axes in a bit mask over the active ones."""
        return tuple(axis for bit, axis in enumerate(self.active) if mask >> bit & 1)

    def resharding(
        self,
        shape: Shape,
        layouts: Collection[Layout],
        element_bytes: float,
        uneven: bool = False,
        only: StepFilter | None = None,
        confined: bool = False,
        slots: Slots | None = None,
    ) -> "Resharding":
        """The paths of a tensor whose layouts include these. `uneven` lets shards be padded.

        If `confined`, an axis splits only the dimensions that it splits in one of these layouts,
        or else the largest. That leaves few enough layouts for a mesh of many axes. The `slots`
        are by default those that these layouts need.
        """
        slots = self.slots(shape, layouts) if slots is None else slots
        open_slots = moves.all_open(len(slots), len(self.active))
        if confined:
            open_slots = tuple(_slots_used(axis, slots, shape, layouts) for axis in self.active)
        key = (shape, slots, open_slots, element_bytes, uneven, only)
        if key not in self._reshardings:
            self._reshardings[key] = Resharding(self, *key)
        return self._reshardings[key]

    def slots(self, shape: Shape, layouts: Iterable[Layout]) -> Slots:
        """The start of each dimension, and wherever else one of these layouts starts splitting."""
        slots = {(dimension, 1) for dimension, size in enumerate(shape) if size > 1}
        return tuple(sorted(slots.union(*map(self._starts, layouts))))


def _slots_used(
    axis: int, slots: Slots, shape: Shape, layouts: Iterable[Layout]
) -> tuple[int, ...]:
    """List the slots of the dimensions that an axis splits in these layouts, or of the largest."""
    dimensions = {layout[axis][0] for layout in layouts if layout[axis][0] >= 0}
    if shape and not dimensions:
        dimensions = {shape.index(max(shape))}
    return tuple(number for number, (dimension, _) in enumerate(slots) if dimension in dimensions)


def _inner_starts(mesh_sizes: tuple[int, ...], layout: Layout) -> set[Placement]:
    """Return the places inside a dimension where a layout starts splitting, as at fused heads."""
    reached = {(d, b * size) for (d, b), size in zip(layout, mesh_sizes, strict=True)}
    return {placement for placement in layout if placement[1] > 1 and placement not in reached}


def check_layout_count(shape: Shape, slots: int, open_slots: moves.OpenSlots, mesh: Mesh) -> None:
    """Refuse a tensor whose paths would take too long to find."""
    count = moves.count_states(slots, open_slots)
    if count > MAX_LAYOUTS:
        raise TooManyLayoutsError(
            f"a tensor of shape {shape} has {count:,} layouts on mesh {mesh},"
            f" past the limit of {MAX_LAYOUTS:,}; give a mesh with fewer axes, or pin strategies"
            " whose device matrices have fewer"
        )


class Resharding:
    """One tensor's layouts, numbered, with the shortest path between every two."""

    def __init__(
        self,
        costs: CollectiveCosts,
        shape: Shape,
        slots: Slots,
        open_slots: moves.OpenSlots,
        element_bytes: float,
        uneven: bool,
        only: StepFilter | None = None,
    ) -> None:
        check_layout_count(shape, len(slots), open_slots, costs.mesh)
        self._costs, self._only = costs, only
        self._space = space = layout_space(costs.mesh.sizes, shape, slots, open_slots, uneven)
        self.layouts, self.numbers, self.pieces = space.layouts, space.numbers, space.pieces
        sizes = np.array(at_end(shape, least=costs.least), dtype=np.int64)
        self.shard_elements: Table = (-(-sizes // self.pieces)).prod(axis=1, dtype=float)
        self.shard_bytes: Table = np.ceil(self.shard_elements * element_bytes)

    def __contains__(self, layout: object) -> bool:
        return layout in self._space

    def ns(self, sources: Indices, targets: Indices) -> Table:
        """The cheapest path's time, for index arrays that broadcast; `inf` where there is none."""
        return np.asarray(np.floor(self._paths.between(sources, targets)))

    def joining_ns(self, sources: Indices, targets: Indices) -> Table:
        """A matrix, like `ns`, for a value that becomes one term of a sum at the target.

        Where the target is partial and the source isn't, each device fills in zeros for free.
        """
        fillable = list(map(self._space.fillable_to, targets))
        times = self._paths.between(np.asarray(sources), np.concatenate(fillable)[:, np.newaxis])
        firsts = np.cumsum([0, *map(len, fillable[:-1])])
        return np.asarray(np.floor(np.minimum.reduceat(times, firsts).T))

    def path(self, source: int, target: int, *, joining: bool = False) -> list[Move]:
        """List the steps whose times `ns`, or `joining_ns`, adds up."""
        end, steps = target, []
        if joining:
            fillable = self._space.fillable_to(target)
            end = int(fillable[self._paths.between(np.array(source), fillable).argmin()])
        while source != end:
            weights, kinds, masks, buffers = self._direct
            via = weights[source] + self._paths.to(end)
            via[source] = np.inf
            hop = (source, int(via.argmin()))
            if self.layouts[hop[0]] != self.layouts[hop[1]]:
                steps.append(self._step(kinds[hop], masks[hop], hop, buffers[hop], weights[hop]))
            source = hop[1]
        if filled := self._space.partial_axes[target] & ~self._space.partial_axes[end]:
            steps.append(self._step(moves.ZERO_FILL, filled, (end, target), 0, 0))
        return steps

    def _step(self, kind: int, mask: int, hop: tuple[int, int], buffer: float, time: float) -> Move:
        source, target = self.layouts[hop[0]], self.layouts[hop[1]]
        axes = self._costs.axes_of(mask)
        return Move(STEP_KINDS[kind], axes, source, target, int(buffer), int(time))

    @cached_property
    def _direct(self) -> tuple[Table, NDArray[np.int8], NDArray[np.int8], Table]:
        """The single step between each two layouts: its weight, kind, axes and buffer."""
        (source, target, kind, mask), buffer, ns = self._single_steps()
        weights, hops = self._weights(source, target, ns), (source, target)
        buffers, (kinds, masks) = np.zeros_like(weights), np.zeros((2, *weights.shape), np.int8)
        kinds[hops], masks[hops], buffers[hops] = kind, mask, buffer
        return weights, kinds, masks, buffers

    def _single_steps(self) -> tuple[Integers, Table, Table]:
        """Those that the engine has, with their buffers and their times."""
        steps = self._space.steps
        source, target, kind, mask = steps = (
            steps[:, self._only(self, steps)] if self._only else steps
        )
        ends = self.shard_bytes[source], self.shard_bytes[target]
        scatters = (kind == moves.ALL_GATHER) | (kind == moves.REDUCE_SCATTER)
        buffer = np.where(
            scatters, np.minimum(*ends) * self._space.devices[mask], np.maximum(*ends)
        )
        ns = np.zeros(len(kind))
        for number in range(moves.ALL_GATHER, moves.PERMUTE + 1):
            chosen, name = np.flatnonzero(kind == number), cast(CollectiveKind, STEP_KINDS[number])
            ns[chosen] = self._costs.ns_by_mask(name, mask[chosen], buffer[chosen])
        return steps, buffer, ns

    def _weights(self, sources: Integers, targets: Integers, ns: Table) -> Table:
        weights = np.full((len(self.layouts),) * 2, np.inf)
        weights[sources, targets] = ns + _STEP_PENALTY
        weights[self._space.twins] = _STEP_PENALTY
        np.fill_diagonal(weights, 0)
        return weights

    @cached_property
    def _paths(self) -> ShortestPaths:
        """Tensors whose shards are as large, such as a transposed weight's, share them."""
        key = self._space, self.shard_bytes.tobytes(), self._only
        if key not in self._costs.paths:
            (sources, targets, *_), _, ns = self._single_steps()
            self._costs.paths[key] = ShortestPaths(self._weights(sources, targets, ns))
        return self._costs.paths[key]
