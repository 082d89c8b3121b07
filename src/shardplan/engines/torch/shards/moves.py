"""The steps of a resharding path, run on this device's shard."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan.engines.torch.shards.flights import Collective, Transfer, awaited
from shardplan.engines.torch.shards.ranks import Ranks, Share, lengths, on_device, taken
from shardplan.layout.layout import REPLICATED, Layout, Shape
from shardplan.layout.moves import StepKind
from shardplan.layout.resharding import Move
from shardplan.layout.shares import cuts, positions, share

_KEPT = 4096


def unpriced(kind: StepKind, source: Layout, target: Layout) -> tuple[Move, ...]:
    """Return one step that a plan doesn't list, over the axes on which two layouts differ."""
    axes = tuple(axis for axis, old in enumerate(source) if old != target[axis])
    if kind == "all_to_all":  # an axis that stays put may still hold what another device needs
        axes = tuple(axis for axis, (dimension, _) in enumerate(source) if axes and dimension >= 0)
    return (Move(kind, axes, source, target, 0, 0),) if axes else ()


def all_reduce(ranks: Ranks, axes: tuple[int, ...], x: Tensor, reduction: str = "sum") -> Tensor:
    """All-reduce over some mesh axes, and wait for the result."""

    def steps() -> Transfer:
        return (yield Collective("all_reduce", axes, x.contiguous(), reduction=reduction))

    return awaited(ranks, steps())


def moved(ranks: Ranks, shape: Shape, moves: Iterable[Move], x: Tensor) -> Tensor:
    """Run a `transfer`, and wait for the result."""
    return awaited(ranks, transfer(ranks, shape, moves, x))


def collectives_in(moves: Iterable[Move]) -> tuple[tuple[StepKind, tuple[int, ...]], ...]:
    """List the kind and the axes of each step that sends something."""
    return tuple((m.kind, m.axes) for m in moves if m.kind not in ("slice", "zero_fill"))


def transfer(ranks: Ranks, shape: Shape, moves: Iterable[Move], x: Tensor) -> Transfer:
    """Run resharding steps on this device's shard. `shape` is the whole tensor's."""
    for move in moves:
        if not collectives_in([move]):
            x = _without_traffic(ranks, shape, x, move)
            continue
        left = _Pieces.of(ranks, shape, move.source, move.axes)
        entered = _Pieces.of(ranks, shape, move.target, move.axes)
        if move.kind == "all_reduce":
            x = yield Collective("all_reduce", move.axes, x.contiguous())
        elif move.kind == "all_gather" and left.lie_end_to_end:
            x = yield Collective("all_gather", move.axes, x.contiguous())
        elif move.kind == "all_gather":
            x = left.joined((yield Collective("all_gather", move.axes, left.padded(x)[None])))
        elif move.kind == "reduce_scatter" and entered.lie_end_to_end:
            x = yield Collective("reduce_scatter", move.axes, x.contiguous())
        elif move.kind == "reduce_scatter":
            x = yield Collective("reduce_scatter", move.axes, entered.stacked(x))
            x = entered.trimmed(x[0])
        elif move.kind == "all_to_all" and left.cut.keys().isdisjoint(entered.cut):
            ones = [1] * len(ranks.peers(move.axes))
            x = entered.stacked(left.padded(x))
            x = yield Collective("all_to_all", move.axes, x, (ones, ones))
            x = entered.trimmed(left.joined(x))
        else:
            x = yield from _exchanged(ranks, shape, x, move)
    return x


def as_one_term(ranks: Ranks, move: Move, x: Tensor) -> Tensor:
    """Of devices with the same values, all but the first bring zeros to a sum.

    They still read `x`. Otherwise some ranks' compilers would drop the collectives that made it.
    """
    repeating = [axis for axis in move.axes if move.source[axis] == REPLICATED]
    if not repeating:
        return x
    is_later = np.array(any(ranks.coordinate[axis] for axis in repeating))
    return x.masked_fill(on_device(is_later, x.device), 0)


def within(part: Share, holder: Share) -> Share:
    """Return where some positions are among those that a device holds."""
    return [np.searchsorted(held, at) for at, held in zip(part, holder, strict=True)]


def _put(whole: Tensor, at: Share, part: Tensor) -> None:
    whole[tuple(on_device(each, whole.device) for each in np.ix_(*at))] = part


def _without_traffic(ranks: Ranks, shape: Shape, x: Tensor, move: Move) -> Tensor:
    source, target = (ranks.share(shape, each) for each in (move.source, move.target))
    if move.kind == "slice":  # a copy, so that a part doesn't keep the whole alive
        return taken(x, within(target, source)).clone(memory_format=torch.contiguous_format)
    x = as_one_term(ranks, move, x)
    if x.shape == lengths(target):
        return x
    filled = x.new_zeros(lengths(target))
    _put(filled, within(source, target), x)
    return filled


class _Cut(NamedTuple):
    """How a group's axes cut one dimension. Every piece is padded to the longest."""

    axes: list[int]
    longest: int
    length: int  # of this device's piece
    to_pieces: np.ndarray | None  # None if the pieces lie end to end
    from_pieces: np.ndarray | None


class _Pieces(NamedTuple):
    """The shards of a group's devices, and the tensor that they make together."""

    cut: dict[int, _Cut]
    sizes: dict[int, int]  # of the group's axes, in order

    @staticmethod
    @lru_cache(maxsize=_KEPT)
    def of(ranks: Ranks, shape: Shape, layout: Layout, axes: tuple[int, ...]) -> "_Pieces":
        by_dimension, mine = {}, ranks.share(shape, layout)
        for dimension in sorted({layout[axis][0] for axis in axes if layout[axis][0] >= 0}):
            order = [axis for axis, _ in cuts(layout, dimension, ranks.sizes) if axis in axes]
            peers = ranks.peers(tuple(order))
            pieces = [positions(shape, layout, ranks.sizes, peer, dimension) for peer in peers]
            longest, together = max(map(len, pieces)), np.concatenate(pieces)
            places = np.concatenate([n * longest + np.arange(len(p)) for n, p in enumerate(pieces)])
            from_pieces = places[together.argsort()]
            to_pieces = np.zeros(longest * len(pieces), int)
            to_pieces[from_pieces] = np.arange(len(together))
            in_order = np.array_equal(from_pieces, np.arange(len(to_pieces)))
            indices = (None, None) if in_order else (to_pieces, from_pieces)
            by_dimension[dimension] = _Cut(order, longest, len(mine[dimension]), *indices)
        return _Pieces(by_dimension, {axis: ranks.sizes[axis] for axis in axes})

    @property
    def lie_end_to_end(self) -> bool:
        """Whether the whole is the pieces' rows in the group's order, as collectives take it."""
        first = self.cut.get(0)
        return bool(first and first.axes == list(self.sizes) and first.to_pieces is None)

    def padded(self, x: Tensor) -> Tensor:
        for dimension, cut in self.cut.items():
            if cut.length < cut.longest:
                spare = (*x.shape[:dimension], cut.longest - cut.length, *x.shape[dimension + 1 :])
                x = torch.cat([x, x.new_zeros(spare)], dimension)
        return x.contiguous()

    def trimmed(self, x: Tensor) -> Tensor:
        for dimension, cut in self.cut.items():
            x = x.narrow(dimension, 0, cut.length)
        return x.contiguous()

    def _apart(self, rank: int) -> list[int]:
        """Where each dimension of (axes..., shard...) goes, for axes to precede what they cut."""
        order, count = [], len(self.sizes)
        for dimension in range(rank):
            axes = self.cut[dimension].axes if dimension in self.cut else []
            order += [*map(list(self.sizes).index, axes), count + dimension]
        return order

    def stacked(self, x: Tensor) -> Tensor:
        """Cut `x` into a piece for each device of the group."""
        shard = [self.cut[d].longest if d in self.cut else n for d, n in enumerate(x.shape)]
        for dimension, cut in self.cut.items():
            x = _reordered(x, dimension, cut.to_pieces)
        apart, sizes = self._apart(len(shard)), [*self.sizes.values(), *shard]
        x = x.reshape([sizes[each] for each in apart]).permute(np.argsort(apart).tolist())
        return x.contiguous().flatten(0, len(self.sizes) - 1)

    def joined(self, pieces: Tensor) -> Tensor:
        """Undo `stacked`."""
        whole = list(pieces.shape[1:])
        x = torch.unflatten(pieces, 0, list(self.sizes.values())).permute(self._apart(len(whole)))
        for dimension, cut in self.cut.items():
            whole[dimension] *= math.prod(self.sizes[axis] for axis in cut.axes)
        x = x.reshape(whole)
        for dimension, cut in self.cut.items():
            x = _reordered(x, dimension, cut.from_pieces)
        return x.contiguous()


def _reordered(x: Tensor, dimension: int, order: np.ndarray | None) -> Tensor:
    if order is None:
        return x
    return x.index_select(dimension, on_device(order, x.device))


def _exchanged(ranks: Ranks, shape: Shape, x: Tensor, move: Move) -> Transfer:
    """Each device sends each other one just the elements that it needs."""
    sent, received = messages_of(ranks, shape, move)
    sizes = [[math.prod(lengths(at)) if at else 0 for at in side] for side in (received, sent)]
    messages = [taken(x, where).flatten() for where in sent if where]
    x = torch.cat(messages) if len(messages) > 1 else messages[0].contiguous()
    del messages
    x = yield Collective("all_to_all", move.axes, x, sizes)
    wanted = lengths(ranks.share(shape, move.target))
    if move.kind == "permute":
        return x.view(wanted)
    arrived: Tensor = x.new_empty(wanted)
    for where, message in zip(received, x.split(sizes[0]), strict=True):
        _put(arrived, where, message.view(lengths(where)))
    return arrived


@lru_cache(maxsize=_KEPT)
def messages_of(ranks: Ranks, shape: Shape, move: Move) -> tuple[list[Share], list[Share]]:
    """For each peer, the positions in this device's shards of what it sends and receives."""
    peers = ranks.peers(move.axes)
    me = peers.index(ranks.coordinate)
    held, wanted = (
        [share(shape, end, ranks.sizes, p) for p in peers] for end in (move.source, move.target)
    )
    suppliers = _suppliers(held, wanted) if move.kind == "permute" else None

    def message(sender: int, receiver: int, holder: Share) -> Share:
        if suppliers and suppliers[receiver] != sender:
            return []
        return within(list(map(np.intersect1d, held[sender], wanted[receiver])), holder)

    return (
        [message(me, peer, held[me]) for peer in range(len(peers))],
        [message(peer, me, wanted[me]) for peer in range(len(peers))],
    )


def _suppliers(held: Sequence[Share], wanted: Sequence[Share]) -> list[int]:
    """Choose who sends each device its shard: itself where it can, and nobody more than once."""
    has, wants = ([tuple(each[0] for each in at) for at in side] for side in (held, wanted))
    offers = defaultdict(list)
    for peer, shard in enumerate(has):
        if shard != wants[peer]:
            offers[shard].append(peer)
    return [peer if shard == has[peer] else offers[shard].pop() for peer, shard in enumerate(wants)]
