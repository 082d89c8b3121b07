"""Which keys each of a device's queries sees, as flags for a kernel or else as a tensor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from shardplan.engines.torch.shards.local import Context, Local
from shardplan.engines.torch.shards.ranks import Share
from shardplan.importers.tracing.rewrites.attention import HIDDEN
from shardplan.importers.tracing.values import Origin, Value
from shardplan.layout.shares import as_slice

# A constant mask is compared with its pattern this many rows at a time.
_ROWS_AT_ONCE = 256


def scores_of(local: Local) -> Share:
    """Return this device's positions among (batch, heads, queries, keys)."""
    query, key = local.inputs[:2]
    if not local.info.heads:
        return [*query[:3], key[2]]
    width = local.count([-1]) // local.info.heads
    return [query[0], query[2][::width] // width, query[1], key[1]]


def _lengths(local: Local) -> list[int]:
    """Of the whole queries, and of the whole keys."""
    return [each.shape[1 if local.info.heads else 2] for each in local.call.inputs[:2]]


def _mask_share(mask: Value, scores: Share) -> Share:
    sizes = zip(scores[len(scores) - mask.rank :], mask.shape, strict=True)
    return [at if size > 1 else np.arange(1) for at, size in sizes]


def _visible(local: Local, rows: np.ndarray, keys: np.ndarray) -> Tensor:
    """Mark the keys that each of these query rows sees, by the operator's flags alone."""
    queries, length = _lengths(local)
    last, columns = local.tensor(rows + length - queries)[:, None], local.tensor(keys)
    if not local.info.causal:
        return torch.ones_like(columns <= last)
    reach = local.info.window or length
    first = last - last % reach if local.info.chunked else last - reach + 1
    return (columns <= last) & (columns >= first)


def _flags(local: Local) -> tuple[bool, int | None, bool]:
    return local.info.causal, local.info.window, local.info.chunked


def _reads_a_mask(local: Local) -> bool:
    return bool(local.call.inputs[3:]) and not local.info.sinks


def follows_flags(local: Local) -> bool:
    """Whether the flags say all. The importer chose them from only a few rows of any mask."""
    mask, scores = local.call.exact.get("mask"), scores_of(local)
    if _reads_a_mask(local) or (mask and mask.origin != Origin.CONSTANT):
        return False
    if local.is_ring:  # its devices exchange queries, so they must all give one answer
        scores[2] = scores[3]

    def is_its_pattern(context: Context) -> bool:
        assert mask
        for rows in np.array_split(scores[2], -(-len(scores[2]) // _ROWS_AT_ONCE)):
            part = context.part(mask, _mask_share(mask, [*scores[:2], rows, scores[3]]))
            visible = _visible(local, rows, scores[3])
            if part.dtype != torch.bool:
                part = torch.where(visible, part == 0, ~(part < HIDDEN))
            if not (part == visible).all():
                return False
        return True

    key = (mask, *_flags(local), *(each.tobytes() for each in scores))
    return not mask or local.context.holds_now(key, is_its_pattern)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask as what it adds to scores of this type."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
    least = torch.finfo(dtype).min
    return (mask.clamp(min=least) if torch.finfo(mask.dtype).min < least else mask).to(dtype)


def marked(picked: Tensor, keys: int) -> Tensor:
    """Turn lists of picked keys, in which -1 picks none, into a mask over so many keys."""
    mask = picked.new_zeros((*picked.shape[:-1], keys + 1), dtype=torch.bool)
    return mask.scatter_(-1, picked.long() + 1, True)[..., 1:]


def part_of(context: Context, mask: Value, scores: Share, dtype: torch.dtype) -> Tensor:
    """Return what a mask adds to some scores."""
    return additive(context.part(mask, _mask_share(mask, scores)), dtype)


def bias(local: Local, scores: Share, dtype: torch.dtype, given: Tensor | None = None) -> Tensor:
    """Return what to add to some scores. `given` is that part of the mask, if it is an operand."""
    info, context, mask = local.info, local.context, local.call.exact.get("mask")
    where = (dtype, *(each.tobytes() for each in scores))

    def by_flags() -> Tensor:
        return additive(_visible(local, *scores[2:]), dtype)

    pattern = ("flags", *_flags(local), *_lengths(local), where)
    if _reads_a_mask(local):
        added = (
            part_of(context, local.call.inputs[3], scores, dtype)
            if given is None
            else additive(given, dtype)
        )
        total = added + context.once(pattern, by_flags) if info.causal and not mask else added
    elif follows_flags(local):
        total = context.once(pattern, by_flags)
    else:
        total = context.once(
            (mask, where), lambda: part_of(context, local.call.exact["mask"], scores, dtype)
        )
    return total[(None,) * (4 - total.dim())]


def masking(local: Local, query: Tensor, given: Tensor | None) -> tuple[Any, bool, int]:
    """Return the kernel's mask, whether it is to be causal, and how many keys it needs."""
    info, scores = local.info, scores_of(local)
    (queries, keys), span = _lengths(local), as_slice(scores[2])
    if follows_flags(local):
        if not info.causal:
            return None, False, keys
        if span and not info.window and queries == keys:
            if span.start == 0:
                return None, True, span.stop
            if query.is_cuda:
                return causal_lower_right(len(scores[2]), span.stop), False, span.stop
    return bias(local, scores, query.dtype, given), False, keys
