"""Normalisations, whose statistics may span several devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.exporters.torch.local import Kernel, Local, wide
from shardplan.exporters.torch.ranks import taken

# Two vectors, either of which may be absent.
_Pair = tuple[Tensor | None, Tensor | None]


class _Over(NamedTuple):
    """The dimensions of a shard that a statistic spans, and the whole's elements along them."""

    local: Local
    dimensions: list[int]
    elements: int

    def means(self, *terms: Tensor) -> Tensor:
        """In one exchange."""
        sums = [each.sum(self.dimensions, keepdim=True, dtype=wide(each)) for each in terms]
        return self.local.reduced(torch.stack(sums)) / self.elements


class _Normalize(torch.autograd.Function):
    """Gives the result, the mean and the variance. It keeps its input and those statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, over: _Over) -> tuple[Tensor, ...]:
        ctx.over, ctx.is_centred = over, over.local.info.type != "RMSNorm"
        *means, square = over.means(*[x] * ctx.is_centred, x.to(wide(x), copy=True).square_())
        mean = means[0] if means else x.new_zeros((), dtype=square.dtype)
        variance = (square - mean.square()).clamp(min=0)
        scale = (variance + over.local.info.epsilon).rsqrt()
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.mark_non_differentiable(mean, variance)
        found = x.to(wide(x), copy=True).sub_(mean).mul_(scale)
        return (found if weight is None else found.mul_(weight)).to(x.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, mean, scale = ctx.saved_tensors
        normal, of_weight = x.to(wide(x), copy=True).sub_(mean).mul_(scale), None
        if weight is not None:
            of_weight = (gradient * normal).sum_to_size(weight.shape).to(weight.dtype)
            gradient = gradient * weight
        along, *shift = ctx.over.means(gradient * normal, *[gradient] * ctx.is_centred)
        found = normal.mul_(-along).add_(gradient)
        return (found.sub_(shift[0]) if shift else found).mul_(scale).to(x.dtype), of_weight, None


def _pair(vectors: Sequence[Tensor], dtype: torch.dtype) -> _Pair:
    weight, bias, *_ = (*(each.to(dtype) for each in vectors), None, None)
    return weight, bias


def _normalized(x: Tensor, affine: _Pair, shape: Sequence[int], over: _Over) -> list[Tensor]:
    weight, bias = (None if each is None else each.reshape(shape) for each in affine)
    found, mean, variance = _Normalize.apply(x, weight, over)
    return [found if bias is None else found + bias, mean, variance]


def _layer_norm(local: Local, x: Tensor, *vectors: Tensor) -> Tensor:
    """Off CUDA, torch's own RMSNorm keeps float32 copies of its input."""
    info, (weight, bias) = local.info, _pair(vectors, x.dtype)
    width = local.count([-1]) // info.heads
    rows = x.unflatten(-1, (-1, width)) if info.heads > 1 else x
    if local.reduced_axes or (info.type == "RMSNorm" and not x.is_cuda):
        found = _normalized(rows, (weight, bias), [-1], _Over(local, [-1], width))[0]
    elif info.type == "LayerNorm":
        found = functional.layer_norm(rows, [width], weight, bias, info.epsilon)
    else:
        found = functional.rms_norm(rows, [width], weight, info.epsilon)
        found = found if bias is None else found + bias
    return found.reshape(x.shape)


def _group_norm(local: Local, x: Tensor, *vectors: Tensor) -> Tensor:
    channels, affine = local.count([1]) // local.info.groups, _pair(vectors, x.dtype)
    groups = x.shape[1] // channels
    if not local.reduced_axes:
        return functional.group_norm(x, groups, *affine, local.info.epsilon)
    over = _Over(local, [2, 3], channels * local.count(range(2, x.dim())))
    grouped = x.reshape(x.shape[0], groups, channels, -1)
    return _normalized(grouped, affine, [groups, channels, 1], over)[0].reshape(x.shape)


def _batch_norm(local: Local, x: Tensor, *given: Tensor) -> Tensor:
    """Running statistics are whole on every device."""
    info, momentum, vectors = local.info, local.call.exact["momentum"], given[:2]
    buffers = list(map(local.context.part, local.call.exact["running"]))
    running = [taken(each, local.outputs[1]).to(wide(x), copy=True) for each in buffers]
    if local.reduced_axes:
        others = [0, *range(2, x.dim())]
        over, shape = _Over(local, others, local.count(others)), [-1, *[1] * (x.dim() - 2)]
        found, mean, variance = _normalized(x, _pair(vectors, x.dtype), shape, over)
        unbiased = variance * over.elements / max(1, over.elements - 1)
        for old, new in zip(running, (mean, unbiased), strict=False):
            old.lerp_(new.flatten(), momentum)
    else:
        statistics, affine = _pair(running, wide(x)), _pair(vectors, wide(x))
        found = functional.batch_norm(
            x, *statistics, *affine, info.training, momentum, info.epsilon
        )
    for buffer, new in zip(buffers, running, strict=True) if info.training else ():
        buffer.copy_(local.gathered(new, 1))
    return found


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _layer_norm),
    "GroupNorm": _group_norm,
    "BatchNorm": _batch_norm,
}
