"""The rows that a router sends to the experts, however uneven its choices are.

A plan gives each expert a fixed number of slots. Here such a tensor is a matrix instead, with a row
for each choice that a device's tokens make of its experts, sorted by expert and then by token. The
layout says which tokens and experts those are, so the choices say which rows any device holds. Each
of the plan's collectives then becomes an all-to-all of uneven sizes, whose two sides both know it.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardplan.engines.torch.shards.flights import Collective, Transfer
from shardplan.engines.torch.shards.moves import as_one_term, messages_of, moved, unpriced, within
from shardplan.engines.torch.shards.ranks import Ranks, Share, lengths, on_device, taken
from shardplan.layout.layout import REPLICATED, Layout, Shape
from shardplan.layout.resharding import Move
from shardplan.layout.shares import is_even


class Rows(NamedTuple):
    """For each of a device's rows: its expert, and which of the device's choices it stands for."""

    experts: Tensor
    places: Tensor


class _Selection(NamedTuple):
    """The rows in the messages to or from each peer, one message after another."""

    rows: Tensor
    counts: list[int]


class Mixture:
    """One layer's choices. `slots` is the plan's shape of (experts, ..., slots).

    With `is_balanced` the sizes are those of an even load, since fake tensors have no choices.
    """

    def __init__(
        self,
        ranks: Ranks,
        choices: Tensor,
        layout: Layout,
        shape: Shape,
        slots: Shape,
        experts: int,
        is_balanced: bool,
    ) -> None:
        self._ranks, self._choices, self._layout, self._shape = ranks, choices, layout, shape
        self._cells, self._k = (slots[0], *shape[:-1]), shape[-1]  # by experts' shard and token
        self._neighbours, self._is_balanced = experts // slots[0], is_balanced
        self._rows: dict[Layout, Rows] = {}
        self._selections: dict[Hashable, _Selection] = {}

    def rows(self, layout: Layout) -> Rows:
        """Return this device's rows under a layout of the slots."""
        layout = self._of_rows(layout)
        if layout not in self._rows:
            shards, *_ = share = self._ranks.share(self._cells, layout)
            choices = self._choices_under(layout).flatten()
            if len(shards) == self._cells[0]:
                self._rows[layout] = Rows(*choices.sort(stable=True))
            else:
                is_own = self._table(np.isin(self._shard_of_expert(), shards))[choices]
                count = self._mean(share) if self._is_balanced else is_own.sum().item()
                places = torch.nonzero_static(is_own, size=count)[:, 0]  # type: ignore[arg-type]
                experts, order = choices[places].sort(stable=True)
                self._rows[layout] = Rows(experts, places[order])
        return self._rows[layout]

    def ends(self, layout: Layout) -> Tensor:
        """Return where the rows of each of this device's experts end."""
        shards = self._ranks.share(self._cells, self._of_rows(layout))[0]
        own = self._table(np.flatnonzero(np.isin(self._shard_of_expert(), shards)))
        return torch.searchsorted(self.rows(layout).experts, own, right=True, out_int32=True)

    def transfer(self, shape: Shape, moves: Iterable[Move], x: Tensor) -> Transfer:
        """As `moves.transfer`, for rows of this planned shape, or for a number with each row."""
        whole = (*self._cells, *shape[len(self._cells) :])
        for move in moves:
            source, target = (self._ranks.share(whole, end) for end in (move.source, move.target))
            if move.kind == "all_reduce":
                x = yield Collective("all_reduce", move.axes, x.contiguous())
            elif move.kind == "slice":
                part = within(target, source)
                x = self._columns(x[self._selection(move.source, [part]).rows], part).contiguous()
            elif move.kind == "zero_fill":
                parts, x = [within(source, target)], as_one_term(self._ranks, move, x)
                x = self._added_up([x], self._selection(move.target, parts), parts, move, target)
            else:
                x = yield from self._exchanged(whole, move, x, target)
        return x

    def _exchanged(self, whole: Shape, move: Move, x: Tensor, target: Share) -> Transfer:
        sent, received = messages_of(self._ranks, whole, move)
        leaving = self._selection(move.source, sent)
        arriving = self._selection(move.target, received)
        widths = [[self._width(part) for part in side] for side in (received, sent)]
        if self._of_columns(move.source) == self._of_columns(move.target):
            splits = arriving.counts, leaving.counts
            x = yield Collective("all_to_all", move.axes, x[leaving.rows], splits)
            return self._added_up([x], arriving, [], move, target)
        pairs = zip(leaving.rows.split(leaving.counts), sent, strict=True)
        x = torch.cat([self._columns(x[rows], part).flatten() for rows, part in pairs if part])
        sizes = [
            [count * width for count, width in zip(side.counts, each, strict=True)]
            for side, each in zip((arriving, leaving), widths, strict=True)
        ]
        x = yield Collective("all_to_all", move.axes, x, sizes)
        shaped = zip(x.split(sizes[0]), arriving.counts, widths[0], strict=True)
        messages = [message.view(count, width) for message, count, width in shaped]
        return self._added_up(messages, arriving, received, move, target)

    def _added_up(
        self,
        messages: Sequence[Tensor],
        selection: _Selection,
        parts: Sequence[Share],
        move: Move,
        target: Share,
    ) -> Tensor:
        """Make the target's shard. With no `parts`, the one message has every peer's whole rows."""
        columns = lengths(target[len(self._cells) :])
        total = messages[0].new_zeros(self.rows(move.target).places.shape[0], *columns)
        if not (parts and columns):
            return total.index_put_((selection.rows,), messages[0], move.kind == "reduce_scatter")
        by_peer = selection.rows.split(selection.counts) if parts[1:] else [selection.rows]
        for message, rows, part in zip(messages, by_peer, parts, strict=True):
            if part:
                total.index_put_((rows[:, None], self._table(part[-1])), message, accumulate=True)
        return total

    def _selection(self, layout: Layout, parts: Sequence[Share]) -> _Selection:
        """Find the rows in some parts of this device's shard. The host waits for their counts."""
        layout, rank = self._of_rows(layout), len(self._cells)
        shards, *tokens = self._ranks.share(self._cells, layout)
        by_expert = np.zeros((len(parts), self._cells[0]), bool)
        by_token = np.zeros((len(parts), *lengths(tokens)), bool)
        for peer, part in enumerate(parts):
            if part:
                by_expert[peer, shards[part[0]]] = by_token[peer][np.ix_(*part[1:rank])] = True
        if (key := (layout, by_expert.tobytes(), by_token.tobytes())) not in self._selections:
            experts, places = self.rows(layout)
            is_in = self._table(by_expert[:, self._shard_of_expert()])[:, experts]
            is_in = is_in & self._table(by_token.reshape(len(parts), -1))[:, places // self._k]
            counts = [self._mean(part) if part else 0 for part in parts]
            counts = counts if self._is_balanced else is_in.sum(1).tolist()
            rows = torch.nonzero_static(is_in, size=sum(counts))[:, 1]
            self._selections[key] = _Selection(rows, counts)
        return self._selections[key]

    def _choices_under(self, layout: Layout) -> Tensor:
        """Gather the choices of the tokens that this device has rows for. No plan prices that."""
        ranks, shape, held = self._ranks, self._shape, self._layout
        wanted = Layout((dim - 1, blocks) if dim > 0 else REPLICATED for dim, blocks in layout)
        is_nested = is_even(shape, held, ranks.sizes) and is_even(shape, wanted, ranks.sizes)
        differing = [a for a, own in enumerate(held) if own != wanted[a] or not is_nested]
        wider = held if wanted == held else held.with_axes(differing, REPLICATED)
        x = moved(ranks, shape, unpriced("all_gather", held, wider), self._choices)
        return taken(x, within(ranks.share(shape, wanted), ranks.share(shape, wider)))

    def _mean(self, share: Share) -> int:
        return math.prod(lengths(share[: len(self._cells)])) * self._k // self._cells[0]

    def _of_rows(self, layout: Layout) -> Layout:
        return Layout(each if 0 <= each[0] < len(self._cells) else REPLICATED for each in layout)

    def _of_columns(self, layout: Layout) -> Layout:
        return Layout(each if each[0] == len(self._cells) else REPLICATED for each in layout)

    def _columns(self, x: Tensor, part: Share) -> Tensor:
        return taken(x.mT, part[-1:]).mT if x.dim() > 1 else x

    def _width(self, part: Share) -> int:
        return math.prod(lengths(part[len(self._cells) :])) if part else 0

    def _shard_of_expert(self) -> np.ndarray:
        return np.arange(self._cells[0] * self._neighbours) // self._neighbours

    def _table(self, table: np.ndarray) -> Tensor:
        return on_device(table, self._ranks.device)
