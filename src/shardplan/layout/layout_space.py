"""All the layouts of a tensor on a mesh, numbered, and the single steps between them.

They depend on a shape only through which splits divide it. So most of a model's tensors share one
space, and each scales the steps by its own size.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.layout import moves
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Placement, Shape
from shardplan.layout.moves import Integers
from shardplan.sizes import multiple

Indices = NDArray[np.intp]
# The places where splitting can start: a dimension, and its number of blocks there.
Slots = tuple[tuple[int, int], ...]


def layout_space(
    mesh_sizes: tuple[int, ...],
    shape: Shape,
    slots: Slots,
    open_slots: moves.OpenSlots,
    uneven: bool,
) -> "LayoutSpace":
    """`uneven` lets shards be padded."""
    most_pieces = [math.prod(mesh_sizes)] * len(shape)
    for dimension, blocks in slots:
        most_pieces[dimension] *= blocks
    dividing = tuple(map(math.gcd, map(multiple, shape), most_pieces))
    return _shared_space(mesh_sizes, dividing, slots, open_slots, uneven)


@cache
def _placement(dimension: int, blocks: int) -> Placement:
    return dimension, blocks


class LayoutSpace:
    """`pieces` is by layout and dimension, and `devices` by a bit mask over the active axes."""

    def __init__(
        self,
        mesh_sizes: tuple[int, ...],
        shape: Shape,
        slots: Slots,
        open_slots: moves.OpenSlots,
        uneven: bool,
    ) -> None:
        self._slots, self._moves = slots, moves.moves(len(slots), open_slots)
        self._axes = len(mesh_sizes)
        self._active = [axis for axis, size in enumerate(mesh_sizes) if size > 1]
        devices = [1]
        for axis in self._active:
            devices += [count * mesh_sizes[axis] for count in devices]
        self.devices = np.array(devices)
        valid, even, pieces = self._measure(shape, uneven)
        self._states = np.flatnonzero(valid)
        self._even, self.pieces = even[self._states], pieces[self._states]
        self.partial_axes = self._moves.partial[self._states]
        self._placements = self._place()
        # Equal placements are one object, which makes comparing two layouts quick.
        by_axis = (map(_placement, *each) for each in self._placements.transpose(1, 2, 0).tolist())
        self.layouts = list(map(Layout, zip(*by_axis, strict=True)))
        count = len(self.layouts)
        self._numbers = dict(zip(self.layouts[::-1], reversed(range(count)), strict=True))

    def __contains__(self, layout: object) -> bool:
        return layout in self._numbers

    def numbers(self, layouts: Iterable[Layout]) -> Indices:
        """Each layout's position in the tables."""
        return np.fromiter(map(self._numbers.__getitem__, layouts), np.intp)

    def _measure(
        self, shape: Shape, uneven: bool
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Integers]:
        """For each state: whether it is valid, whether it is even, and each dimension's pieces."""
        counts = self.devices[self._moves.on_slot]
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
        active[..., 1] *= self.devices[before]
        bits = np.arange(len(self._active))
        active[self._moves.partial[self._states, np.newaxis] >> bits & 1 == 1] = PARTIAL
        placements = np.tile(REPLICATED, (len(self._states), self._axes, 1))
        placements[:, self._active] = active
        return placements

    @cached_property
    def _collectives_and_slices(self) -> Integers:
        """The single steps between valid states: rows of source, target, kind and axes."""
        number = np.full(len(self._moves.partial), -1)
        number[self._states] = np.arange(len(self._states))
        steps = np.concatenate([number[self._moves.steps[:2]], self._moves.steps[2:]])
        return np.asarray(steps[:, (steps[:2] >= 0).all(axis=0)])

    def _permutes(self) -> Integers:
        """Layouts that cut the same shards, on other devices, are one exchange apart."""
        cuts = self.devices[self._moves.on_slot[self._states]]
        keys = np.column_stack([cuts, self._moves.partial[self._states]]).tolist()
        families: dict[tuple[int, ...], int] = {}
        family = np.array([families.setdefault(tuple(key), len(families)) for key in keys])
        source, target = np.nonzero((family[:, np.newaxis] == family) & self._even)
        placements = self._placements[:, self._active]
        differs = (placements[source] != placements[target]).any(axis=2)
        mask = differs @ (1 << np.arange(differs.shape[1]))
        return np.stack([source, target, np.full(len(mask), moves.PERMUTE), mask])[:, mask > 0]

    @cached_property
    def steps(self) -> Integers:
        """Rows of source, target, kind and axes. Of two with the same ends, the later holds."""
        return np.concatenate([self._permutes(), self._collectives_and_slices], axis=1)

    @cached_property
    def twins(self) -> tuple[Indices, ...]:
        """The pairs of states that are one layout, as where a full slot runs on into the next."""
        same = self.numbers(self.layouts)
        return np.nonzero(same[:, np.newaxis] == same)

    def fillable_to(self, target: int) -> Indices:
        """List the layouts that zero-filling turns into the target: it, and its reductions."""
        return np.array([target, *self._reductions.get(target, ())])

    @cached_property
    def _reductions(self) -> dict[int, list[int]]:
        """For each layout, those that one all-reduce or reduce-scatter leads to."""
        steps = self._collectives_and_slices
        reduces = np.isin(steps[2], (moves.ALL_REDUCE, moves.REDUCE_SCATTER))
        targets: dict[int, list[int]] = {}
        for source, target in steps[:2, reduces].T.tolist():
            targets.setdefault(source, []).append(target)
        return targets


_shared_space = lru_cache(maxsize=64)(LayoutSpace)
