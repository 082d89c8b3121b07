"""A mixture of experts that drops no token. `shards/rows.py` says which rows a device has."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import Kernel, Local, wide
from shardplan.engines.torch.shards.rows import Mixture
from shardplan.layout.layout import Layout

_ALIGNED_ELEMENTS = 8  # torch's grouped matmul needs rows of whole 16-byte words
_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


def _router(local: Local, logits: Tensor) -> tuple[Tensor, Tensor]:
    info, exact, logits = local.info, local.call.exact, logits.to(wide(logits))
    scores = _SCORINGS[info.scoring](logits)
    ranked = logits.detach()  # in the scores' order, but with no ties where those saturate
    if "groups" in exact:
        bias, groups, kept, counted = exact["groups"]
        ranked = (scores.detach() + local.context.part(bias)).unflatten(-1, (groups, -1))
        best = ranked.topk(counted).values.sum(-1).topk(kept).indices
        hidden = torch.ones_like(ranked[..., 0], dtype=torch.bool).scatter_(-1, best, False)
        ranked = ranked.masked_fill(hidden[..., None], -math.inf).flatten(-2)
    if "chosen" in exact:
        choices = local.context.part(exact["chosen"], local.outputs[1])
    else:
        choices = ranked.topk(info.k).indices
    weights = scores.gather(-1, choices)
    if info.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + exact.get("epsilon", 0))
    return weights * exact.get("scale", 1), choices


def _layout(local: Local, operand: int) -> Layout:
    (layout,) = local.info.rule.input_layouts(operand, [local.strategy])
    return Layout(layout)


def _dispatch(local: Local, x: Tensor, weights: Tensor, choices: Tensor) -> tuple[Tensor, ...]:
    """A row's origin is its expert. The mixture knows the rest."""
    info, context, chosen = local.info, local.context, local.call.inputs[2]
    if chosen not in context.mixtures:  # a layer that runs again keeps its first routes
        sizes = chosen.shape, info.outputs[1], info.experts
        context.mixtures[chosen] = Mixture(
            context.ranks, choices, _layout(local, 2), *sizes, context.is_fake
        )
    (layout,) = info.rule.output_layouts(0, [local.strategy])
    experts, places = context.mixtures[chosen].rows(layout)
    rows = x.flatten(0, -2).index_select(0, places // choices.shape[-1])
    weights = weights.flatten().index_select(0, places)
    if local.call.exact.get("weighs_inputs"):
        return rows * weights[:, None].to(rows.dtype), weights, experts
    return rows, weights, experts


def _combine(local: Local, rows: Tensor, weights: Tensor, _: Tensor) -> Tensor:
    """Rows are put back and then summed, since adding them in place would round after each."""
    (*tokens, hidden), k = local.shape, local.info.k
    mixture = local.context.mixtures[local.call.inputs[2].inputs[2]]
    by_token = rows.new_zeros(math.prod(tokens) * k, hidden)
    is_weighted = local.call.exact.get("weighs_inputs")
    weighted = rows if is_weighted else rows * weights[:, None].to(rows.dtype)
    by_token.index_put_((mixture.rows(_layout(local, 0)).places,), weighted)
    return by_token.view(*tokens, k, hidden).sum(-2)


@torch.library.custom_op("shardplan::grouped_mm", mutates_args=())
def _one_by_one(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's `grouped_mm`, for the types and sizes that it lacks."""
    cuts = ends[:-1].tolist()
    if b.dim() == 3:
        return torch.cat([x @ w for x, w in zip(a.tensor_split(cuts), b, strict=True)])
    pairs = zip(a.tensor_split(cuts, 1), b.tensor_split(cuts), strict=True)
    return torch.stack([x @ y for x, y in pairs])


@_one_by_one.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*([] if b.dim() == 3 else ends.shape), a.shape[0], b.shape[-1])


def _multiplied(a: Tensor, b: Tensor, ends: Tensor, is_aligned: bool) -> Tensor:
    if is_aligned and a.dtype == torch.bfloat16:
        return functional.grouped_mm(a, b, offs=ends)
    result: Tensor = _one_by_one(a, b, ends)
    return result


def _dense(weight: Tensor) -> Tensor:
    """The kernel takes each matrix by rows or by columns."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        to_x, to_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if to_weight else None, weight if to_x else None, ends)
        ctx.is_aligned = not any(size % _ALIGNED_ELEMENTS for size in weight.shape[1:])
        return _multiplied(x.contiguous(), _dense(weight).mT, ends, ctx.is_aligned)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, ends), gradient = ctx.saved_tensors, gradient.contiguous()
        to_x = to_weight = None
        if weight is not None:
            to_x = _multiplied(gradient, _dense(weight), ends, ctx.is_aligned)
        if x is not None:
            to_weight = _multiplied(gradient.mT, x.contiguous(), ends, ctx.is_aligned)
        return to_x, to_weight, None


def _grouped_matmul(local: Local, x: Tensor, weight: Tensor, *biases: Tensor) -> Any:
    """Where the sum is split, only the device with its first terms adds the bias."""
    info, mixture = local.info, local.context.mixtures[local.call.exact["choices"]]
    ends = mixture.ends(_layout(local, 0))
    y = _Grouped.apply(x, weight if info.transpose_b else weight.mT, ends)
    for bias in biases:
        experts = torch.searchsorted(ends, torch.arange(x.shape[0], device=x.device), right=True)
        y = y + (bias.to(y.dtype) * int(local.inputs[0][-1][0] == 0)).index_select(0, experts)
    if info.interleaved:
        return y.unflatten(-1, (-1, info.output_num)).unbind(-1)
    return y.chunk(info.output_num, -1)


KERNELS: dict[str, Kernel] = {
    "Router": _router,
    "Dispatch": _dispatch,
    "GroupedMatMul": _grouped_matmul,
    "Combine": _combine,
}
