"""Rotary embedding. It turns pairs of elements: one from each half of a head, or neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.engines.torch.kernels.attention import heads_first, packed
from shardplan.engines.torch.shards.local import Kernel, Local


def _members(x: Tensor, in_pairs: bool) -> Sequence[Tensor]:
    """View the first element of every pair, and the second."""
    return (x[..., 0::2], x[..., 1::2]) if in_pairs else x.chunk(2, -1)


def _turned(x: Tensor, cos: Tensor, sines: Sequence[Tensor], sign: int, in_pairs: bool) -> Tensor:
    """Turn each pair by its angle, or back by it if `sign` is -1."""
    result, (first, second) = (x * cos).to(x.dtype), _members(x, in_pairs)
    _members(result, in_pairs)[0].addcmul_(second, sines[0], value=-sign)
    _members(result, in_pairs)[1].addcmul_(first, sines[1], value=sign)
    return result


class _Rotation(torch.autograd.Function):
    """A rotation that takes three kernels in each pass, with no temporaries."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, in_pairs: bool) -> Tensor:
        ctx.save_for_backward(cos, sin, *([x] if any(ctx.needs_input_grad[1:]) else []))
        ctx.in_pairs = in_pairs
        sines = _members(sin.expand(*sin.shape[:-1], x.shape[-1]), in_pairs)
        return _turned(x, cos, sines, 1, in_pairs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, *kept = ctx.saved_tensors
        sines = _members(sin.expand(*sin.shape[:-1], gradient.shape[-1]), ctx.in_pairs)
        to_x = _turned(gradient, cos, sines[::-1], -1, ctx.in_pairs)
        if not kept:
            return to_x, None, None, None
        first, second = _members(kept[0], ctx.in_pairs)
        quarter_turn = torch.stack([-second, first], -1 if ctx.in_pairs else -2).flatten(-2)
        terms = (kept[0], cos), (quarter_turn, sin)
        return to_x, *((gradient * x).sum_to_size(table.shape) for x, table in terms), None


def _rotated(x: Tensor, *tables: Tensor, in_pairs: bool) -> Tensor:
    result: Tensor = _Rotation.apply(x, *(t.reshape(t.shape[-4:]) for t in tables), in_pairs)
    return result


def with_end_rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate neighbouring pairs among the last elements of `x`, as many as `cos` is wide."""
    unrotated, turning = x.tensor_split([-cos.shape[-1]], -1)
    return torch.cat([unrotated, _rotated(turning, cos, sin, in_pairs=True)], -1)


def _rotary(local: Local, x: Tensor, *tables: Tensor) -> Tensor:
    in_pairs = local.call.exact.get("in_pairs", False)
    return packed(local, _rotated(*heads_first(local, (x,)), *tables, in_pairs=in_pairs))


def _partial_rotary(local: Local, x: Tensor, *tables: Tensor) -> Tensor:
    """Rotate the leading or the trailing elements of each head, and pass the rest on."""
    (x,), info = heads_first(local, (x,)), local.info
    if info.leading:
        turning, unrotated = x.tensor_split([info.rotated], 3)
    else:
        unrotated, turning = x.tensor_split([-info.rotated], 3)
    if info.interleaved:
        turning = turning.unflatten(3, (-1, 2)).mT.flatten(3)
    turned = _rotated(turning, *tables, in_pairs=local.call.exact.get("in_pairs", False))
    return packed(local, torch.cat([turned, unrotated] if info.leading else [unrotated, turned], 3))


KERNELS: dict[str, Kernel] = {"PartialRotary": _partial_rotary, "RotaryEmbedding": _rotary}
