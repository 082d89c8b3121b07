"""Attention, whose queries may be split, and rotary embedding."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.kernels.blocks import Block
from shardplan.engines.torch.kernels.masks import bias, follows_flags, masking, scores_of
from shardplan.engines.torch.kernels.ring import hidden_score, ring_attention
from shardplan.engines.torch.shards.local import Kernel, Local, wide


def _heads_first(local: Local, operands: tuple[Tensor, ...]) -> list[Tensor]:
    """View the operands as (batch, heads, length, width)."""
    if not local.info.heads:
        return list(operands)
    width = local.count([-1]) // local.info.heads
    counts = [each.shape[-1] // width for each in operands[:2]]  # values have their keys' heads
    pairs = zip(operands, [*counts, counts[-1]], strict=False)
    return [each.unflatten(-1, (count, -1)).transpose(1, 2) for each, count in pairs]


def _packed(local: Local, x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2) if local.info.heads else x


def _attention(local: Local, *inputs: Tensor) -> Tensor:
    query, key, value = _heads_first(local, inputs[:3])
    if local.is_ring:
        return _packed(local, ring_attention(local, query, key, value))
    if local.info.sinks or local.info.softcap:
        return _packed(local, _beyond_torchs_kernel(local, query, key, value, *inputs[3:]))
    mask, is_causal, keys = masking(local, query, inputs[3] if inputs[3:] else None)
    if keys < key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    if not query.is_cpu and not shares_keys_in_a_fused_kernel(query, value, mask):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    info, gqa = local.info, key.shape[1] < query.shape[1]
    with local.random() if info.dropout else nullcontext():
        result = functional.scaled_dot_product_attention(
            query, key, value, mask, info.dropout, is_causal, scale=info.scale, enable_gqa=gqa
        )
    return _packed(local, result)


class _WithSinks(torch.autograd.Function):
    """A sink is a block of one key whose value is zero, so it only scales the others' result."""

    @staticmethod
    def forward(ctx: Any, block: Block, sinks: Tensor | None, *operands: Tensor) -> Tensor:
        result, statistic = block.forward()
        if sinks is not None:
            joined = torch.logaddexp(statistic, sinks[:, None].to(statistic.dtype))
            result, statistic = (
                result * (statistic - joined).exp()[..., None].to(result.dtype),
                joined,
            )
        ctx.save_for_backward(sinks, result, statistic, *operands)
        ctx.settings = block[3:]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, result, statistic, *operands), to_sinks = ctx.saved_tensors, None
        if sinks is not None:
            terms = (sinks[:, None] - statistic).exp() * (gradient * result).sum(
                -1, dtype=wide(result)
            )
            to_sinks = -terms.sum((0, 2)).to(sinks.dtype)
        block = Block(*operands, *ctx.settings)
        return None, to_sinks, *block.backward(gradient, result, statistic)


def _beyond_torchs_kernel(
    local: Local, query: Tensor, key: Tensor, value: Tensor, *last: Tensor
) -> Tensor:
    """Attention with sinks, or with a cap. Either may have a mask, if it learns nothing."""
    info, scores = local.info, scores_of(local)
    is_whole = len(scores[2]) == key.shape[2]
    is_triangle = follows_flags(local) and info.causal and not info.window and is_whole
    added = (
        None
        if is_triangle
        else bias(local, scores, query.dtype).clamp(min=hidden_score(query.dtype))
    )
    scale = query.shape[-1] ** -0.5 if info.scale is None else info.scale
    block = Block(query, key, value, added, is_triangle, scale, None, info.softcap)
    result: Tensor = _WithSinks.apply(block, last[0] if info.sinks else None, query, key, value)
    return result


def shares_keys_in_a_fused_kernel(query: Tensor, value: Tensor, mask: Any) -> bool:
    """On a GPU only FlashAttention does. Any other call with `enable_gqa` would keep the scores."""
    is_flash = query.dtype.itemsize == 2 and query.shape[-1] == value.shape[-1] <= 256
    return query.shape[1] == value.shape[1] or (is_flash and mask is None)


def _rotate_halves(x: Tensor, cos: Tensor, first: Tensor, second: Tensor, sign: int) -> Tensor:
    result, (low, high) = (x * cos).to(x.dtype), x.chunk(2, -1)
    result.chunk(2, -1)[0].addcmul_(high, first, value=-sign)
    result.chunk(2, -1)[1].addcmul_(low, second, value=sign)
    return result


class _Rotation(torch.autograd.Function):
    """Rotary embedding takes three kernels each way, with no temporaries."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin, *([x] if any(ctx.needs_input_grad[1:]) else []))
        first, second = sin.expand(*sin.shape[:-1], x.shape[-1]).chunk(2, -1)
        return _rotate_halves(x, cos, first, second, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *kept = ctx.saved_tensors
        first, second = sin.expand(*sin.shape[:-1], gradient.shape[-1]).chunk(2, -1)
        to_x = _rotate_halves(gradient, cos, second, first, -1)
        if not kept:
            return to_x, None, None
        low, high = kept[0].chunk(2, -1)
        terms = (kept[0], cos), (torch.cat([-high, low], -1), sin)
        return to_x, *((gradient * x).sum_to_size(table.shape) for x, table in terms)


def _rotated(x: Tensor, *tables: Tensor) -> Tensor:
    result: Tensor = _Rotation.apply(x, *(each.reshape(each.shape[-4:]) for each in tables))
    return result


def _rotary(local: Local, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _packed(local, _rotated(*_heads_first(local, (x,)), cos, sin))


def _partial_rotary(local: Local, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (x,), width = _heads_first(local, (x,)), local.info.rotated
    if local.info.leading:
        return _packed(local, torch.cat([_rotated(x[..., :width], cos, sin), x[..., width:]], 3))
    plain, end = x[..., :-width], x[..., -width:]
    if local.info.interleaved:
        end = end.unflatten(3, (-1, 2)).mT.flatten(3)
    return _packed(local, torch.cat([plain, _rotated(end, cos, sin)], 3))


def _expand(local: Local, pairs: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    (pairs,), width = _heads_first(local, (pairs,)), local.info.value_width
    keys = torch.cat([pairs[..., :-width], shared[:, None].expand(*pairs.shape[:3], -1)], 3)
    return _packed(local, keys), _packed(local, pairs[..., -width:]).contiguous()


KERNELS: dict[str, Kernel] = {
    "Attention": _attention,
    "ExpandKV": _expand,
    "PartialRotary": _partial_rotary,
    "RotaryEmbedding": _rotary,
}
