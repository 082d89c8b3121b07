"""Attention that torch's public kernel lacks: with sinks, a cap, or keys picked for each query.

It goes through the queries a piece at a time, so that only one piece's mask exists at once. It
keeps what a fused kernel keeps: its operands, its result, and each query's statistic.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.engines.torch.kernels.blocks import Block, hidden_score
from shardplan.engines.torch.shards.local import wide

EVERY = slice(None)
_QUERIES_IN_A_PIECE = 1024
_KEYS_IN_A_TILE = 8  # a GPU's kernel takes a mask only for a multiple of this


def row_pieces(queries: int) -> list[slice]:
    """Return the slices of the queries that are scored at a time."""
    return [slice(at, at + _QUERIES_IN_A_PIECE) for at in range(0, queries, _QUERIES_IN_A_PIECE)]


def aligned(keys: int) -> int:
    """Round a number of keys up to what a kernel takes."""
    return int(keys + -keys % _KEYS_IN_A_TILE)


class Piece(NamedTuple):
    """Some queries, the keys that they may see, and what to add to those scores.

    With nothing to add, the mask is causal.
    """

    rows: slice
    keys: slice | Tensor
    bias: Tensor | None

    @property
    def is_whole(self) -> bool:
        """Whether it has all the queries and all the keys, and so is the only piece."""
        return self.rows is EVERY and self.keys is EVERY


class Scoring(NamedTuple):
    """How queries are scored against keys.

    `pieces` takes the picked keys, or None, and yields pieces that cover all the queries in order.
    """

    pieces: Callable[[Any], Iterator[Piece]]
    scale: float
    softcap: float | None = None

    def blocks(self, picked: Tensor | None, *operands: Tensor) -> Iterator[tuple[Piece, Block]]:
        """Yield each piece with its share of the queries, keys and values."""
        query, key, value = operands
        for piece in self.pieces(picked):
            rows, keys, bias = piece
            bias = None if bias is None else bias.clamp(min=hidden_score(query.dtype))
            shares = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            yield piece, Block(*shares, bias, bias is None, self.scale, None, self.softcap)


def _joined(parts: Any) -> Tensor:
    """Join the pieces' results along the queries. A single one is not copied."""
    joined: Tensor = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
    return joined


class _Blockwise(torch.autograd.Function):
    """Attention by pieces. A sink is a further key with a value of zero, so it only rescales."""

    @staticmethod
    def forward(
        ctx: Any, scoring: Scoring, sinks: Tensor | None, picked: Tensor | None, *operands: Tensor
    ) -> Tensor:
        made = [block.forward() for _, block in scoring.blocks(picked, *operands)]
        result, statistic = map(_joined, zip(*made, strict=True))
        if sinks is not None:
            total = torch.logaddexp(statistic, sinks[:, None].to(statistic.dtype))
        else:  # a query that sees nothing gives zeros, as in torch
            total = statistic.masked_fill(statistic < hidden_score(result.dtype) / 2, 0)
        result = result * (statistic - total).exp()[..., None].to(result.dtype)
        ctx.save_for_backward(sinks, picked, result, total, *operands)
        ctx.scoring = scoring
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, picked, result, statistic, *operands), to_sinks = ctx.saved_tensors, None
        if sinks is not None:
            products = (gradient * result).sum(-1, dtype=wide(result))
            to_sinks = -((sinks[:, None] - statistic).exp() * products).sum((0, 2)).to(sinks.dtype)
        to_queries, to_keys_and_values = [], list[Tensor]()
        for piece, block in ctx.scoring.blocks(picked, *operands):
            to_query, *terms = block.backward(
                *(x[:, :, piece.rows] for x in (gradient, result, statistic))
            )
            if piece.is_whole:
                return None, to_sinks, None, to_query, *terms
            to_queries.append(to_query)
            if not to_keys_and_values:
                to_keys_and_values = [torch.zeros_like(x, dtype=wide(x)) for x in operands[1:]]
            for total, term in zip(to_keys_and_values, terms, strict=True):
                total[:, :, piece.keys] += term
        to_key, to_value = (x.to(result.dtype) for x in to_keys_and_values)
        return None, to_sinks, None, _joined(to_queries), to_key, to_value


def blockwise_attention(
    scoring: Scoring, *operands: Tensor, sinks: Tensor | None = None, picked: Tensor | None = None
) -> Tensor:
    """Attend with queries, keys and values of (batch, heads, length, width), as the result is."""
    result: Tensor = _Blockwise.apply(scoring, sinks, picked, *operands)
    return result
