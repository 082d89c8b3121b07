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
    return (columns <= last) & (columns > last - (local.info.window or length))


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

    key = (mask, local.info.causal, local.info.window, *(each.tobytes() for each in scores))
    return not mask or local.context.holds_now(key, is_its_pattern)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
    return mask if mask.dtype == dtype else mask.clamp(min=torch.finfo(dtype).min).to(dtype)


def bias(local: Local, scores: Share, dtype: torch.dtype, given: Tensor | None = None) -> Tensor:
    """Return what to add to some scores. `given` is that part of the mask, if it is an operand."""
    info, context, mask = local.info, local.context, local.call.exact.get("mask")
    where = (dtype, *(each.tobytes() for each in scores))

    def part_of(value: Value) -> Tensor:
        return _additive(context.part(value, _mask_share(value, scores)), dtype)

    def by_flags() -> Tensor:
        return _additive(_visible(local, *scores[2:]), dtype)

    pattern = ("flags", info.causal, info.window, *_lengths(local), where)
    if _reads_a_mask(local):
        added = part_of(local.call.inputs[3]) if given is None else _additive(given, dtype)
        total = added + context.once(pattern, by_flags) if info.causal and not mask else added
    elif follows_flags(local):
        total = context.once(pattern, by_flags)
    else:
        total = context.once((mask, where), lambda: part_of(local.call.exact["mask"]))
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
