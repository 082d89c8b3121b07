"""Kernels for indexers, and for attention to summaries.

`operators/families/sparse_attention.py` defines both. Padding is in no summary and is never picked,
and a query that is padding picks nothing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.kernels.blockwise import (
    Piece,
    Scoring,
    aligned,
    blockwise_attention,
    row_pieces,
)
from shardplan.engines.torch.kernels.masks import additive, marked, part_of
from shardplan.engines.torch.kernels.rotary import with_end_rotated
from shardplan.engines.torch.shards.local import Kernel, Local, wide

_INDEX_SCORES_AT_ONCE = 2**26


def _tokens(local: Local) -> tuple[Tensor, Tensor]:
    """Return which places hold a token and not padding, and how many tokens each has up to it."""
    counts = local.call.exact["counts"]
    counts = local.context.part(counts, [local.inputs[0][0], np.arange(counts.shape[1])])
    return counts.diff(dim=1) > 0, counts[:, 1:]


def _finished_summaries(local: Local) -> Tensor:
    """Count the summaries that each of this device's queries may see, as (batch, queries)."""
    is_token, counts = _tokens(local)
    finished: Tensor = counts * is_token // local.info.ratio
    return finished[:, local.tensor(local.inputs[0][1])]


def _summaries(local: Local, entries: Tensor, gates: Tensor, bias: Tensor, norm: Tensor) -> Tensor:
    """Summarise every `ratio` tokens, as (batch, summaries, width). Unfinished ones are junk."""
    ratio, exact, dtype = local.info.ratio, local.call.exact, entries.dtype
    padding_last = (~_tokens(local)[0]).to(torch.uint8).argsort(dim=1, stable=True)

    def grouped(x: Tensor) -> Tensor:
        x = x.take_along_dim(padding_last[..., None], 1)
        return torch.unflatten(functional.pad(x, (0, 0, 0, -x.shape[1] % ratio)), 1, (-1, ratio))

    def overlapped(x: Tensor, before_the_first: float) -> Tensor:
        for_next_group, for_this_group = x.chunk(2, -1)
        filler = torch.full_like(for_next_group[:, :1], before_the_first)
        from_previous_group = torch.cat([filler, for_next_group[:, :-1]], 1)
        return torch.cat([from_previous_group, for_this_group], 2)

    entries, gates = grouped(entries), grouped(gates).to(wide(gates)) + bias
    if entries.shape[-1] > len(norm):
        entries, gates = overlapped(entries, 0), overlapped(gates, -torch.inf)
    means = (entries * gates.softmax(2).to(dtype)).sum(2)
    normed = functional.rms_norm(means, [len(norm)], norm.to(dtype), exact["epsilon"])
    return with_end_rotated(normed, *(local.context.part(exact[key]) for key in ("cos", "sin")))


@torch.library.custom_op("shardplan::best_keys", mutates_args=())
def _best_keys(
    query: Tensor, keys: Tensor, weights: Tensor, reach: Tensor, is_key: Tensor, k: int
) -> Tensor:
    """Pick each query's `k` best among its first `reach` keys, with -1 where it has too few."""
    (batch, _, heads, _), count, dtype = query.shape, keys.shape[1], wide(query)
    rows = max(1, _INDEX_SCORES_AT_ONCE // (batch * heads * count))
    places, columns, picks = torch.arange(count, device=keys.device), keys.to(dtype).mT, []
    pieces = zip(*(x.split(rows, 1) for x in (query, weights, reach)), strict=True)
    for piece_query, piece_weights, piece_reach in pieces:
        by_head = (piece_query.to(dtype).flatten(1, 2) @ columns).relu_().unflatten(1, (-1, heads))
        scores = (piece_weights.to(dtype)[:, :, None] @ by_head).squeeze(2)
        is_seen = (places < piece_reach[..., None]) & is_key[:, None]
        best, picked = scores.masked_fill_(~is_seen, -torch.inf).topk(min(k, count))
        picks.append(picked.masked_fill_(best == -torch.inf, -1).int())
    return functional.pad(torch.cat(picks, 1), (0, max(0, k - count)), value=-1)


@_best_keys.register_fake
def _(
    query: Tensor, keys: Tensor, weights: Tensor, reach: Tensor, is_key: Tensor, k: int
) -> Tensor:
    return query.new_empty((*query.shape[:2], k), dtype=torch.int32)


@torch.no_grad()
def _indexer(
    local: Local, query: Tensor, keys: Tensor, weights: Tensor, *summarising: Tensor
) -> Tensor:
    """Pick tokens, or summaries if `summarising` has their gates, bias and norm's weight."""
    if summarising:
        keys, reach = _summaries(local, keys, *summarising), _finished_summaries(local)
        is_key = torch.ones_like(keys[..., 0], dtype=torch.bool)
    else:
        is_key, places = _tokens(local)[0], local.tensor(local.inputs[0][1])
        reach = (places + 1) * is_key[:, places]
    query = query.unflatten(2, (weights.shape[2], -1))
    picked: Tensor = _best_keys(query, keys, weights, reach, is_key, local.info.k)
    return picked


def _compressed(
    local: Local,
    query: Tensor,
    key: Tensor,
    sinks: Tensor,
    entries: Tensor | None = None,
    gates: Tensor | None = None,
    place_bias: Tensor | None = None,
    norm: Tensor | None = None,
    picked: Tensor | None = None,
) -> Tensor:
    """Attend to a window of tokens, and to any summaries: the `picked`, or all that are finished.

    The summaries follow the tokens as further keys, and every key is also its own value.
    """
    (batch, places, _), (length, width), dtype = local.inputs[0], key.shape[1:], query.dtype
    finished, pieces = None, row_pieces(len(places))
    windows = [_window(local, batch, places[rows], dtype) for rows in pieces]
    if entries is not None:
        assert gates is not None and place_bias is not None and norm is not None
        finished = _finished_summaries(local)
        summaries = _summaries(local, entries, gates, place_bias, norm)
        spare = aligned(summaries.shape[1]) - summaries.shape[1]
        key = torch.cat([key, functional.pad(summaries, (0, 0, 0, spare))], 1)

    def masks(picked: Tensor | None) -> Iterator[Piece]:
        for rows, (recent, bias) in zip(pieces, windows, strict=True):
            if finished is None:
                yield Piece(rows, local.tensor(recent), bias)
                continue
            earlier = np.arange(aligned((places[rows].max() + 1) // local.info.ratio))
            if picked is None:
                is_seen = local.tensor(earlier) < finished[:, None, rows, None]
            else:
                is_seen = marked(picked[:, None, rows], len(earlier))
            bias = torch.cat([bias.expand(*is_seen.shape[:3], -1), additive(is_seen, dtype)], 3)
            yield Piece(rows, local.tensor(np.r_[recent, length + earlier]), bias)

    operands = query.unflatten(2, (-1, width)).transpose(1, 2), key[:, None], key[:, None]
    result = blockwise_attention(Scoring(masks, width**-0.5), *operands, sinks=sinks, picked=picked)
    return result.transpose(1, 2).flatten(2)


def _window(
    local: Local, batch: np.ndarray, places: np.ndarray, dtype: torch.dtype
) -> tuple[np.ndarray, Tensor]:
    """Return the recent tokens that queries at these places may see, and the mask over them."""
    mask, end = local.call.exact["mask"], places.max() + 1
    count = min(mask.shape[3], aligned(end - places.min() + local.info.window - 1))
    recent = np.arange(count) + max(0, end - count)
    scores = [batch, np.arange(1), places, recent]
    key = mask, dtype, *(each.tobytes() for each in scores)
    return recent, local.context.once(key, lambda: part_of(local.context, mask, scores, dtype))


KERNELS: dict[str, Kernel] = {"CompressedAttention": _compressed, "Indexer": _indexer}
