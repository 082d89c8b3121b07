"""Operators with no rule whose own kernels can't be lowered, written in others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """torch's backward pass has a size that depends on the mask, which makes the host wait."""
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():
        return x.clone()
    places = (mask.flatten().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape).to(x.dtype), x)


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """torch has no kernel for integers on a CPU, nor a gradient."""
    wide = x.detach().double() if x.device.type == "cpu" else x.detach().float()
    return torch.histc(wide, bins, min, max).to(x.dtype)


SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    _ATEN.masked_scatter.default: _masked_scatter,
    _ATEN.masked_scatter_.default: _masked_scatter,
    _ATEN.histc.default: _histc,
}
