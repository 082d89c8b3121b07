"""Attention, whose queries may be split."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.kernels.blockwise import (
    EVERY,
    Piece,
    Scoring,
    aligned,
    blockwise_attention,
    row_pieces,
)
from shardplan.engines.torch.kernels.masks import (
    additive,
    bias,
    follows_flags,
    marked,
    masking,
    scores_of,
)
from shardplan.engines.torch.kernels.ring import ring_attention
from shardplan.engines.torch.shards.local import Kernel, Local
from shardplan.engines.torch.shards.ranks import Share


def heads_first(local: Local, operands: tuple[Tensor, ...]) -> list[Tensor]:
    """View the operands as (batch, heads, length, width)."""
    if not local.info.heads:
        return list(operands)
    width = local.count([-1]) // local.info.heads
    counts = [each.shape[-1] // width for each in operands[:2]]  # values have their keys' heads
    pairs = zip(operands, [*counts, counts[-1]], strict=False)
    return [each.unflatten(-1, (count, -1)).transpose(1, 2) for each, count in pairs]


def packed(local: Local, x: Tensor) -> Tensor:
    """Undo `heads_first`."""
    return x.transpose(1, 2).flatten(2) if local.info.heads else x


def _attention(local: Local, *inputs: Tensor) -> Tensor:
    query, key, value = heads_first(local, inputs[:3])
    extra = inputs[3] if len(inputs) > 3 else None  # a learned mask, the sinks, or the picked keys
    if local.is_ring:
        return packed(local, ring_attention(local, query, key, value))
    if local.info.sinks or local.info.softcap or local.info.selected:
        return packed(local, _beyond_torchs_kernel(local, query, key, value, extra))
    mask, is_causal, keys = masking(local, query, extra)
    if keys < key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    if not query.is_cpu and not shares_keys_in_a_fused_kernel(query, value, mask):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    info, gqa = local.info, key.shape[1] < query.shape[1]
    with local.random() if info.dropout else nullcontext():
        result = functional.scaled_dot_product_attention(
            query, key, value, mask, info.dropout, is_causal, scale=info.scale, enable_gqa=gqa
        )
    return packed(local, result)


def _beyond_torchs_kernel(
    local: Local, query: Tensor, key: Tensor, value: Tensor, picked_or_sinks: Tensor | None
) -> Tensor:
    """Attend to picked keys, with sinks, or with a cap. No gradient goes to a mask here."""
    info, scores, dtype = local.info, scores_of(local), query.dtype
    scale = query.shape[-1] ** -0.5 if info.scale is None else info.scale
    if info.selected:
        scoring = Scoring(partial(_picked_pieces, scores, dtype), scale, info.softcap)
        return blockwise_attention(scoring, query, key, value, picked=picked_or_sinks)
    is_whole = len(scores[2]) == key.shape[2]
    is_triangle = follows_flags(local) and info.causal and not info.window and is_whole
    piece = Piece(EVERY, EVERY, None if is_triangle else bias(local, scores, dtype))
    scoring = Scoring(lambda _: iter([piece]), scale, info.softcap)
    sinks = picked_or_sinks if info.sinks else None
    return blockwise_attention(scoring, query, key, value, sinks=sinks)


def _picked_pieces(scores: Share, dtype: torch.dtype, picked: Tensor) -> Iterator[Piece]:
    """Yield pieces that mask all but the picked keys. Each ends at its last query's own key."""
    _, _, query_places, key_places = scores
    for rows in row_pieces(len(query_places)):
        keys = min(len(key_places), aligned(query_places[rows].max() + 1))
        yield Piece(rows, slice(keys), additive(marked(picked[:, None, rows], keys), dtype))


def shares_keys_in_a_fused_kernel(query: Tensor, value: Tensor, mask: Any) -> bool:
    """Say whether a GPU has a fused kernel for these heads, without repeating keys and values.

    Only FlashAttention shares them. Any other call with `enable_gqa` would keep the scores.
    """
    is_flash = query.dtype.itemsize == 2 and query.shape[-1] == value.shape[-1] <= 256
    return query.shape[1] == value.shape[1] or (is_flash and mask is None)


def _expand(local: Local, pairs: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    (pairs,), width = heads_first(local, (pairs,)), local.info.value_width
    keys = torch.cat([pairs[..., :-width], shared[:, None].expand(*pairs.shape[:3], -1)], 3)
    return packed(local, keys), packed(local, pairs[..., -width:]).contiguous()


KERNELS: dict[str, Kernel] = {
    "Attention": _attention,
    "ExpandKV": _expand,
}
