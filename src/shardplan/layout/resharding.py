"""The cheapest way between any two layouts of a tensor.

A tensor's layouts are the nodes of a graph. Its edges are the single steps of `moves.py`, each
weighted by the time of its collective at this shape, on this mesh. Floyd-Warshall then gives the
shortest path between all pairs at once, which is what the cost tables need. A plan reports and runs
the steps of those same paths, so what is priced is what is run.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveCost, CollectiveKind, Routing, collective_cost
from shardplan.hardware.kernels import Amount
from shardplan.hardware.mesh import Group, Mesh
from shardplan.layout import moves
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Placement, Shape, at_end
from shardplan.layout.moves import STEP_KINDS, Integers, StepKind
from shardplan.sizes import multiple
from shardplan.units import NS_PER_SECOND

Table = NDArray[np.float64]
Indices = NDArray[np.intp]
# The places where splitting can start: a dimension, and its number of blocks there.
Slots = tuple[tuple[int, int], ...]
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
        self._costs: dict[tuple[CollectiveKind, tuple[int, ...]], CollectiveCost] = {}
        self._reshardings: dict[tuple[object, ...], Resharding] = {}
        self._starts = cache(partial(_inner_starts, mesh.sizes))
        self.distances: dict[bytes, Table] = {}  # by a hash of the single steps' times
        self._bucket_bytes = 0.0
        self._routing: Routing | None = None
        self._ways_to_send: dict[tuple[float, Routing | None], CollectiveCosts] = {}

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
        if (kind, axes) not in self._costs:
            stages = Mesh.unnamed([self.cluster.devices // self.mesh.devices, *self.mesh.sizes])
            group = stages.group([axis + 1 for axis in axes], self.cluster.per_node)
            self._costs[kind, axes] = collective_cost(
                self.cluster, kind, group, self.doubling_seconds, self._routing
            )
        seconds = self._costs[kind, axes].seconds(buffer_bytes, self._bucket_bytes)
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
        *,
        confined: bool = False,
    ) -> "Resharding":
        """The paths of a tensor whose layouts include these. `uneven` lets shards be padded.

        If `confined`, an axis splits only the dimensions that it splits in one of these layouts,
        or else the largest. That leaves few enough layouts for a mesh of many axes.
        """
        slots = self.slots(shape, layouts)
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


def check_layout_count(
    shape: Shape, slots: int, open_slots: moves.OpenSlots, collective_costs: CollectiveCosts
) -> None:
    """Refuse a tensor whose paths would take too long to find."""
    count = moves.count_states(slots, open_slots)
    if count > MAX_LAYOUTS:
        raise TooManyLayoutsError(
            f"a tensor of shape {shape} has {count:,} layouts on mesh {collective_costs.mesh},"
            f" past the limit of {MAX_LAYOUTS:,}; give a mesh with fewer axes, or pin strategies"
            " whose device matrices have fewer"
        )


class Resharding:
    """All the layouts of one tensor, numbered, with the shortest path between every two."""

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
        check_layout_count(shape, len(slots), open_slots, costs)
        self._costs, self._slots, self._only = costs, slots, only
        self._moves = moves.moves(len(slots), open_slots)
        masks = range(1 << len(costs.active))
        # For each set of axes, as a bit mask: how many devices its groups have.
        self._devices = np.array([costs.mesh.devices_along(costs.axes_of(m)) for m in masks])
        valid, even, pieces = self._measure(shape, uneven)
        self._states = np.flatnonzero(valid)
        self._even = even[self._states]
        self.pieces = pieces[self._states]  # by layout and dimension
        sizes = np.array(at_end(shape, least=costs.least), dtype=np.int64)
        self.shard_elements: Table = (-(-sizes // self.pieces)).prod(axis=1, dtype=float)
        self.shard_bytes: Table = np.ceil(self.shard_elements * element_bytes)
        self._placements = self._place()
        self.layouts = [Layout(map(tuple, rows)) for rows in self._placements.tolist()]
        self._numbers = {layout: index for index, layout in reversed([*enumerate(self.layouts)])}

    def __contains__(self, layout: object) -> bool:
        return layout in self._numbers

    def numbers(self, layouts: Iterable[Layout]) -> Indices:
        """Each layout's position in the tables."""
        return np.array([self._numbers[layout] for layout in layouts], dtype=np.intp)

    def ns(self, sources: Indices, targets: Indices) -> Table:
        """The cheapest path's time, for index arrays that broadcast; `inf` where there is none."""
        return np.asarray(np.floor(self._distances[sources, targets]))

    def joining_ns(self, sources: Indices, targets: Indices) -> Table:
        """A matrix, like `ns`, for a value that becomes one term of a sum at the target.

        Where the target is partial and the source isn't, each device fills in zeros for free.
        """
        distances = self._distances[sources]
        columns = [distances[:, self._fillable_to(target)].min(axis=1) for target in targets]
        return np.asarray(np.floor(np.stack(columns, axis=1)))

    def path(self, source: int, target: int, *, joining: bool = False) -> list[Move]:
        """List the steps whose times `ns`, or `joining_ns`, adds up."""
        end = target
        if joining:
            fillable = self._fillable_to(target)
            end = int(fillable[self._distances[source, fillable].argmin()])
        weights, kinds, masks, buffers = self._direct
        steps = []
        while source != end:
            via = weights[source] + self._distances[:, end]
            via[source] = np.inf
            hop = (source, int(via.argmin()))
            if self.layouts[hop[0]] != self.layouts[hop[1]]:
                steps.append(self._step(kinds[hop], masks[hop], hop, buffers[hop], weights[hop]))
            source = hop[1]
        partial_axes = self._moves.partial[self._states]
        if filled := partial_axes[target] & ~partial_axes[end]:
            steps.append(self._step(moves.ZERO_FILL, filled, (end, target), 0, 0))
        return steps

    def _step(self, kind: int, mask: int, hop: tuple[int, int], buffer: float, time: float) -> Move:
        source, target = self.layouts[hop[0]], self.layouts[hop[1]]
        axes = self._costs.axes_of(mask)
        return Move(STEP_KINDS[kind], axes, source, target, int(buffer), int(time))

    def _measure(
        self, shape: Shape, uneven: bool
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Integers]:
        """For each state: whether it is valid, whether it is even, and each dimension's pieces."""
        counts = self._devices[self._moves.on_slot]
        valid, even = np.ones((2, len(counts)), dtype=bool)
        splits = np.ones((len(shape), len(counts)), dtype=np.int64)
        for dimension, (size, pieces) in enumerate(zip(map(multiple, shape), splits, strict=True)):
            reach = np.ones(len(counts), dtype=np.int64)  # the blocks that it is cut into so far
            for slot, (slot_dimension, blocks) in enumerate(self._slots):
                if slot_dimension == dimension:
                    used = counts[:, slot] > 1
                    valid &= ~used | (blocks % reach == 0)
                    reach = np.where(used, blocks * counts[:, slot], reach)
                    pieces *= counts[:, slot]
            even &= size % reach == 0
            valid &= (size % reach == 0) | (uneven & (reach == pieces))
        return valid, even, splits.T

    def _place(self) -> Integers:
        """The placement of each mesh axis in each state."""
        slot, before = self._moves.slot[self._states], self._moves.before[self._states]
        active = np.array([*self._slots, REPLICATED])[slot]
        active[..., 1] *= self._devices[before]
        bits = np.arange(len(self._costs.active))
        active[self._moves.partial[self._states, np.newaxis] >> bits & 1 == 1] = PARTIAL
        placements = np.tile(REPLICATED, (len(self._states), len(self._costs.mesh.sizes), 1))
        placements[:, self._costs.active] = active
        return placements

    @property
    def _steps(self) -> Integers:
        """The single steps between valid states: rows of source, target, kind and axes."""
        number = np.full(len(self._moves.partial), -1)
        number[self._states] = np.arange(len(self._states))
        steps = np.concatenate([number[self._moves.steps[:2]], self._moves.steps[2:]])
        return np.asarray(steps[:, (steps[:2] >= 0).all(axis=0)])

    def _permutes(self) -> Integers:
        """Layouts that cut the same shards, on other devices, are one exchange apart."""
        cuts = self._devices[self._moves.on_slot[self._states]]
        keys = np.column_stack([cuts, self._moves.partial[self._states]]).tolist()
        families: dict[tuple[int, ...], int] = {}
        family = np.array([families.setdefault(tuple(key), len(families)) for key in keys])
        source, target = np.nonzero((family[:, np.newaxis] == family) & self._even)
        placements = self._placements[:, self._costs.active]
        differs = (placements[source] != placements[target]).any(axis=2)
        mask = differs @ (1 << np.arange(differs.shape[1]))
        return np.stack([source, target, np.full(len(mask), moves.PERMUTE), mask])[:, mask > 0]

    @cached_property
    def _direct(self) -> tuple[Table, NDArray[np.int8], NDArray[np.int8], Table]:
        """The single steps, kept only where paths are listed, which is on few meshes."""
        return self._single_steps()

    def _single_steps(self) -> tuple[Table, NDArray[np.int8], NDArray[np.int8], Table]:
        """The single step between each two layouts: its weight, kind, axes and buffer."""
        steps = np.concatenate([self._permutes(), self._steps], axis=1)
        source, target, kind, mask = steps[:, self._only(self, steps)] if self._only else steps
        small = np.minimum(self.shard_bytes[source], self.shard_bytes[target])
        large = np.maximum(self.shard_bytes[source], self.shard_bytes[target])
        scatters = (kind == moves.ALL_GATHER) | (kind == moves.REDUCE_SCATTER)
        buffer = np.where(scatters, small * self._devices[mask], large)
        ns = np.zeros(len(kind))
        codes = kind * len(self._devices) + mask
        for code in np.flatnonzero(np.bincount(codes[kind != moves.SLICE])).tolist():
            kind_number, axes = divmod(code, len(self._devices))
            chosen = codes == code
            name = cast(CollectiveKind, STEP_KINDS[kind_number])
            ns[chosen] = self._costs.ns(name, self._costs.axes_of(axes), buffer[chosen])
        size = len(self.layouts)
        weights, buffers = np.full((size, size), np.inf), np.zeros((size, size))
        kinds, masks = np.zeros((2, size, size), dtype=np.int8)
        hops = (source, target)
        weights[hops], kinds[hops], masks[hops], buffers[hops] = ns, kind, mask, buffer
        # A full slot runs on into the next, so two states can be one layout.
        same = self.numbers(self.layouts)
        weights[same[:, np.newaxis] == same] = 0
        weights += _STEP_PENALTY
        np.fill_diagonal(weights, 0)
        return weights, kinds, masks, buffers

    @cached_property
    def _distances(self) -> Table:
        """All shortest times. Tensors whose steps cost the same, like a transpose's ends, share
        them.
        """
        weights = self._single_steps()[0]
        key = hashlib.sha1(weights.data, usedforsecurity=False).digest()
        if key not in self._costs.distances:
            self._costs.distances[key] = self._shortest(weights)
        return self._costs.distances[key]

    def _shortest(self, distances: Table) -> Table:
        """Floyd-Warshall. No step makes a sum partial, which bounds what each pivot can touch."""
        partial_axes = self._moves.partial[self._states]
        starts = np.searchsorted(partial_axes, partial_axes, side="left").tolist()
        ends = np.searchsorted(partial_axes, partial_axes, side="right").tolist()
        for pivot in np.flatnonzero(np.isfinite(distances).sum(axis=0) > 1).tolist():
            start, end = starts[pivot], ends[pivot]
            block = distances[start:, :end]
            np.minimum(block, distances[start:, pivot, None] + distances[pivot, :end], out=block)
        return distances

    def _fillable_to(self, target: int) -> Indices:
        """List the layouts that zero-filling turns into the target: it, and its reductions."""
        return np.array([target, *self._reductions.get(target, ())])

    @cached_property
    def _reductions(self) -> dict[int, list[int]]:
        """For each layout, those that one all-reduce or reduce-scatter leads to."""
        steps = self._steps
        reduces = np.isin(steps[2], (moves.ALL_REDUCE, moves.REDUCE_SCATTER))
        targets: dict[int, list[int]] = {}
        for source, target in steps[:2, reduces].T.tolist():
            targets.setdefault(source, []).append(target)
        return targets
