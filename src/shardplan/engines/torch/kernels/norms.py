"""Normalisations, whose statistics may span several devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import Kernel, Local, wide
from shardplan.engines.torch.shards.ranks import taken

# Two vectors, either of which may be absent.
_Pair = tuple[Tensor | None, Tensor | None]


class _Span(NamedTuple):
    """The dimensions of a shard that a statistic spans, and the whole's elements along them."""

    local: Local
    dimensions: list[int]
    elements: int

    def sum(self, terms: Tensor) -> Tensor:
        """Sum over this device's part of the span."""
        return terms.sum(self.dimensions, keepdim=True, dtype=wide(terms))

    def means(self, sums: list[Tensor]) -> Tensor:
        """Turn several local sums into means, with one all-reduce."""
        return self.local.reduced(torch.stack(sums)) / self.elements

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance. In float32, a large mean's square would swamp the variance."""
        moments = torch.var_mean(x, self.dimensions, correction=0, keepdim=True)
        variance, mean = (moment.double() for moment in moments)
        count = x.numel() // mean.numel()
        mean, square = self.means([mean * count, (variance + mean.square()) * count])
        return mean.to(x.dtype), (square - mean.square()).clamp(min=0).to(x.dtype)


class _Normalize(torch.autograd.Function):
    """Gives the result, the mean and the variance. It keeps its input and those statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, over: _Span) -> tuple[Tensor, ...]:
        ctx.over, ctx.is_centred = over, over.local.info.type != "RMSNorm"
        y = x.to(wide(x), copy=True)
        if ctx.is_centred:
            mean, variance = over.moments(y)
        else:
            (variance,) = over.means([over.sum(y.square_())])
            mean = torch.zeros_like(variance)
        scale = (variance + over.local.info.epsilon).rsqrt()
        ctx.save_for_backward(x, weight, mean if ctx.is_centred else None, scale)
        ctx.mark_non_differentiable(mean, variance)
        torch.sub(x, mean, out=y).mul_(scale)
        return (y if weight is None else y.mul_(weight)).to(x.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """The gradients take only two float32 buffers."""
        x, weight, mean, scale = ctx.saved_tensors
        normal = x * scale if mean is None else (x - mean).mul_(scale)
        terms, factor = gradient * normal, 1 if weight is None else weight
        of_weight = None
        if weight is not None:
            of_weight = terms.sum_to_size(weight.shape).to(weight.dtype, copy=True)
        sums = [ctx.over.sum(terms.mul_(factor))]
        terms.copy_(gradient).mul_(factor)
        along, *shift = ctx.over.means([*sums, ctx.over.sum(terms)] if ctx.is_centred else sums)
        to_x = normal.mul_(-along).add_(terms)
        del terms
        return (to_x.sub_(shift[0]) if shift else to_x).mul_(scale).to(x.dtype), of_weight, None


def _pair(vectors: Sequence[Tensor], dtype: torch.dtype) -> _Pair:
    weight, bias, *_ = (*(each.to(dtype) for each in vectors), None, None)
    return weight, bias


def _normalized(x: Tensor, affine: _Pair, shape: Sequence[int], over: _Span) -> list[Tensor]:
    weight, bias = (None if each is None else each.reshape(shape) for each in affine)
    y, mean, variance = _Normalize.apply(x, weight, over)
    return [y if bias is None else y + bias, mean, variance]


def _layer_norm(local: Local, x: Tensor, *vectors: Tensor) -> Tensor:
    """Off CUDA, torch's own RMSNorm keeps float32 copies of its input."""
    info, (weight, bias) = local.info, _pair(vectors, x.dtype)
    width, offset = local.count([-1]) // info.heads, local.call.exact.get("weight_offset")
    if offset:  # in 16 bits, the sum would lose most of a small weight
        weight = vectors[0].to(wide(x)) + offset
    rows = x.unflatten(-1, (-1, width)) if info.heads > 1 else x
    if local.reduced_axes or offset or (info.type == "RMSNorm" and not x.is_cuda):
        y = _normalized(rows, (weight, bias), [-1], _Span(local, [-1], width))[0]
    elif info.type == "LayerNorm":
        y = functional.layer_norm(rows, [width], weight, bias, info.epsilon)
    else:
        y = functional.rms_norm(rows, [width], weight, info.epsilon)
        y = y if bias is None else y + bias
    return y.reshape(x.shape)


def _group_norm(local: Local, x: Tensor, *vectors: Tensor) -> Tensor:
    channels, affine = local.count([1]) // local.info.groups, _pair(vectors, x.dtype)
    groups = x.shape[1] // channels
    if not local.reduced_axes:
        return functional.group_norm(x, groups, *affine, local.info.epsilon)
    over = _Span(local, [2, 3], channels * local.count(range(2, x.dim())))
    grouped = x.reshape(x.shape[0], groups, channels, -1)
    return _normalized(grouped, affine, [groups, channels, 1], over)[0].reshape(x.shape)


def _batch_norm(local: Local, x: Tensor, *given: Tensor) -> Tensor:
    """Running statistics are whole on every device."""
    info, momentum, vectors = local.info, local.call.exact["momentum"], given[:2]
    buffers = list(map(local.context.part, local.call.exact["running"]))
    running = [taken(each, local.outputs[1]).to(wide(x), copy=True) for each in buffers]
    if local.reduced_axes:
        others = [0, *range(2, x.dim())]
        over, shape = _Span(local, others, local.count(others)), [-1, *[1] * (x.dim() - 2)]
        y, mean, variance = _normalized(x, _pair(vectors, x.dtype), shape, over)
        unbiased = variance * over.elements / max(1, over.elements - 1)
        for old, new in zip(running, (mean, unbiased), strict=False):
            old.lerp_(new.flatten(), momentum)
    else:
        arguments = *_pair(running, wide(x)), *_pair(vectors, wide(x))
        y = functional.batch_norm(x, *arguments, info.training, momentum, info.epsilon)
    for buffer, new in zip(buffers, running, strict=True) if info.training else ():
        if not local.context.is_rerun:
            buffer.copy_(local.gathered(new, 1))
    return y


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _layer_norm),
    "GroupNorm": _group_norm,
    "BatchNorm": _batch_norm,
}
