"""Ring attention: keys and values pass from device to device, while each works on those it has.

Under a causal mask, later queries have more to do. So each device first swaps the second half of
its tokens with its mirror image in the ring, which gives all the same work at every turn. That is
the zigzag order of Liu et al.'s ring (2023), for a sequence that is split in plain order elsewhere.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplan.cost.rings import query_axes, query_dimension, swaps_halves
from shardplan.engines.torch.kernels import masks
from shardplan.engines.torch.kernels.blocks import Block, hidden_score
from shardplan.engines.torch.shards.flights import Collective, InFlight, Transfer
from shardplan.engines.torch.shards.local import Local, wide
from shardplan.layout.shares import as_slice, positions

_LENGTH = 2  # the dimension, in (batch, heads, length, width)


class _Ring:
    """One device's place in it. A device's tokens are in one piece, or in two after the swap."""

    def __init__(self, local: Local) -> None:
        self._local, self._ranks = local, local.context.ranks
        info, self._axes = local.info, query_axes(local.info, local.strategy)
        (layout,), peers = (
            info.rule.input_layouts(0, [local.strategy]),
            self._ranks.peers(self._axes),
        )
        where = info.inputs[0], layout, self._ranks.sizes
        held = [positions(*where, peer, query_dimension(info)) for peer in peers]
        self.turns, self._me = len(peers), peers.index(self._ranks.coordinate)
        self._follows_flags = masks.follows_flags(local)
        self._pieces, self._mirror = [[each] for each in held], None
        if swaps_halves(info, len(held[0])):
            order = sorted(range(self.turns), key=lambda peer: held[peer][0])
            mirrors = dict(zip(order, order[::-1], strict=True))
            halves = [np.split(each, 2) for each in held]
            self._pieces = [[halves[p][0], halves[mirrors[p]][1]] for p in range(self.turns)]
            self._mirror = mirrors[self._me]

    def pieces(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Cut each of some tensors into this device's pieces."""
        if self._mirror is None:
            return [[each] for each in tensors]
        halves = [each.chunk(2, _LENGTH) for each in tensors]
        theirs = self.sending([each[1] for each in halves], self._mirror, self._mirror)()
        return [[own[0], other] for own, other in zip(halves, theirs, strict=True)]

    def joined(self, pieces: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Undo `pieces`. The results lie in memory as (batch, length, heads, width)."""
        if self._mirror is None:
            return [each[0] for each in pieces]
        own = self.sending([each[1] for each in pieces], self._mirror, self._mirror)()
        pairs = ([first[0], second] for first, second in zip(pieces, own, strict=True))
        return [torch.cat([x.transpose(1, 2) for x in pair], 1).transpose(1, 2) for pair in pairs]

    def passing(self, tensors: Sequence[Tensor]) -> Any:
        """Start to pass some tensors on. Calling the result gives those of the device before."""
        return self.sending(tensors, (self._me + 1) % self.turns, (self._me - 1) % self.turns)

    def sending(self, tensors: Sequence[Tensor], receiver: int, sender: int) -> Any:
        """As `passing`, to one device and from another, in one message."""
        sizes = [each.numel() for each in tensors]
        peers = range(self.turns)
        splits = [[sum(sizes) * (peer == other) for peer in peers] for other in (sender, receiver)]

        def steps() -> Transfer:
            message = torch.cat([each.flatten() for each in tensors])
            return (yield Collective("all_to_all", self._axes, message, splits))

        def arrived() -> list[Tensor]:
            parts = flight.results()[0].split(sizes)
            return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]

        flight = InFlight(self._ranks, {0: steps()})
        return arrived

    def blocks(
        self, turn: int, queries: Sequence[Tensor], pairs: Sequence[Tensor]
    ) -> Iterator[tuple[int, int, Block]]:
        """Those with any visible score. `pairs` are the keys' pieces, and then the values'."""
        local, info, dtype = self._local, self._local.info, queries[0].dtype
        scale = queries[0].shape[-1] ** -0.5 if info.scale is None else info.scale
        for i, rows in enumerate(self._pieces[self._me]):
            for j, keys in enumerate(self._pieces[(self._me - turn) % self.turns]):
                if (seen := self._seen(rows, keys)) == "none":
                    continue
                bias = None
                if seen == "some":
                    bias = masks.bias(local, [*masks.scores_of(local)[:2], rows, keys], dtype)
                    bias = bias.clamp(min=hidden_score(dtype))
                kept = partial(self._kept, (turn, i, j)) if info.dropout else None
                operands = queries[i], pairs[j], pairs[len(queries) + j]
                yield i, j, Block(*operands, bias, seen == "triangle", scale, kept, info.softcap)

    def _seen(self, rows: np.ndarray, keys: np.ndarray) -> str:
        """Which of a block's scores are visible: none, some, a triangle, or all."""
        if not (self._follows_flags and self._local.info.causal):
            return "all" if self._follows_flags else "some"
        window = self._local.info.window or np.inf
        ends = rows[[0, -1]]
        firsts = ends - (ends % window if self._local.info.chunked else window - 1)  # keys seen
        if keys[0] > rows[-1] or keys[-1] < firsts[0]:
            return "none"
        if keys[0] < firsts[1]:
            return "some"
        if keys[-1] <= rows[0]:
            return "all"
        return "triangle" if as_slice(rows) and as_slice(rows) == as_slice(keys) else "some"

    def _kept(self, block: tuple[int, ...], shares: Tensor) -> Tensor:
        local, dropout = self._local, self._local.info.dropout
        with local.context.random(local.call, (self._ranks.shard_number(local.strategy), block)):
            return torch.rand_like(shares).ge(dropout).to(shares.dtype).div(1 - dropout)


class _RingAttention(torch.autograd.Function):
    """It keeps its operands and its result as they lie, and swaps them again."""

    @staticmethod
    def forward(ctx: Any, ring: _Ring, *operands: Tensor) -> Tensor:
        (queries, keys, values), dtype = ring.pieces(operands), operands[0].dtype
        pairs, terms = [*keys, *values], dict[int, tuple[Tensor, Tensor]]()
        for turn in range(ring.turns):
            coming = ring.passing(pairs) if turn + 1 < ring.turns else list
            for i, _, block in ring.blocks(turn, queries, pairs):
                result, statistic = block.forward()
                if i in terms:
                    share = torch.sigmoid(statistic - terms[i][1])[..., None]
                    result = terms[i][0].to(share.dtype).lerp(result.to(share.dtype), share)
                    statistic = torch.logaddexp(statistic, terms[i][1])
                terms[i] = result, statistic
            pairs = coming()
        results, statistics = [], []
        for result, statistic in map(terms.__getitem__, range(len(queries))):
            sees_nothing = statistic < hidden_score(dtype) / 2  # and so gives zeros, as in torch
            results.append(result.masked_fill(sees_nothing[..., None], 0).to(dtype))
            statistics.append(statistic.masked_fill(sees_nothing, 0))
        (whole,), ctx.ring = ring.joined([results]), ring
        ctx.save_for_backward(*operands, whole, *statistics)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of a device's keys and values follow them round, and so end at home."""
        ring, statistics, dtype = ctx.ring, ctx.saved_tensors[4:], gradient.dtype
        queries, keys, values, results, gradients = ring.pieces([*ctx.saved_tensors[:4], gradient])
        pairs, count = [*keys, *values], len(queries)
        to_queries = [torch.zeros_like(each, dtype=wide(each)) for each in queries]
        for turn in range(ring.turns):
            coming = ring.passing(pairs) if turn + 1 < ring.turns else list
            to_pairs = [torch.zeros_like(each, dtype=wide(each)) for each in pairs]
            for i, j, block in ring.blocks(turn, queries, pairs):
                terms = block.backward(gradients[i], results[i], statistics[i])
                to_queries[i] = to_queries[i] + terms[0]
                to_pairs[j], to_pairs[count + j] = (
                    to_pairs[j] + terms[1],
                    to_pairs[count + j] + terms[2],
                )
            if turn == 0:
                to_own, following = to_pairs, None
            else:
                sums = map(torch.add, to_pairs, following()) if following else to_pairs
                following = ring.passing([each.to(dtype) for each in sums])
            pairs = coming()
        assert following
        totals = [each.to(dtype) for each in (*to_queries, *map(torch.add, to_own, following()))]
        return None, *ring.joined([totals[at : at + count] for at in range(0, 3 * count, count)])


def ring_attention(local: Local, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The operands are this device's own, as (batch, heads, length, width)."""
    result: Tensor = _RingAttention.apply(_Ring(local), query, key, value)
    return result
