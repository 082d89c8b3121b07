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
    """Cut so many queries into pieces."""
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


class Scoring(NamedTuple):
    """`pieces` takes the picked keys, if there are any, and covers all the queries in order."""

    pieces: Callable[[Any], Iterator[Piece]]
    scale: float
    softcap: float | None = None

    def blocks(self, picked: Tensor | None, *operands: Tensor) -> Iterator[tuple[Piece, Block]]:
        """Yield each piece with its share of the queries, keys and values."""
        query, key, value = operands
        for piece in self.pieces(picked):
            rows, keys, bias = piece
            bias = None if bias is None else bias.clamp(min=hidden_score(query.dtype))
            own = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            yield piece, Block(*own, bias, bias is None, self.scale, None, self.softcap)


def _joined(parts: Any) -> Tensor:
    joined: Tensor = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
    return joined


class _Blockwise(torch.autograd.Function):
    """A sink is one more key, whose value is zero, so it only scales the others' result."""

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
        to_queries, to_pairs = [], list[Tensor]()
        for (rows, keys, _), block in ctx.scoring.blocks(picked, *operands):
            to_query, *terms = block.backward(
                *(x[:, :, rows] for x in (gradient, result, statistic))
            )
            if rows is keys is EVERY:
                return None, to_sinks, None, to_query, *terms
            to_queries.append(to_query)
            to_pairs = to_pairs or [torch.zeros_like(x, dtype=wide(x)) for x in operands[1:]]
            for total, term in zip(to_pairs, terms, strict=True):
                total[:, :, keys] += term
        return None, to_sinks, None, _joined(to_queries), *(x.to(result.dtype) for x in to_pairs)


def blockwise_attention(
    scoring: Scoring, *operands: Tensor, sinks: Tensor | None = None, picked: Tensor | None = None
) -> Tensor:
    """The queries, keys and values are (batch, heads, length, width), as the result is."""
    result: Tensor = _Blockwise.apply(scoring, sinks, picked, *operands)
    return result
