"""Copies between a device and main memory, for what a plan offloads.

They are operators of their own, which copy even where the device is a CPU. So a step has the same
graph everywhere, and a compiler can neither merge two of them nor move one to the other pass. Each
returns only when its copy is complete, since an optimiser on the CPUs doesn't wait for a stream.
"""

import torch
from torch import Tensor
from torch._library.effects import EffectType

from shardplan.engines.torch.shards.ranks import this_device

HOST = torch.device("cpu")
# What only passes through a device, to be cast or sent, does so in pieces of this many elements.
PIECE_ELEMENTS = 2**22


@torch.library.custom_op("shardplan::to_host", mutates_args=())
def to_host(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor to main memory, which is pinned if there is an accelerator to read it."""
    copy = torch.empty_like(x, dtype=dtype, device=HOST, pin_memory=this_device() != HOST)
    if x.dtype == dtype or x.device == HOST or not x.is_contiguous():
        return copy.copy_(x)
    pieces = (each.view(-1).split(PIECE_ELEMENTS) for each in (copy, x))
    for target, source in zip(*pieces, strict=True):
        target.copy_(source.to(dtype))  # the device casts faster than the CPUs would
    return copy


@torch.library.custom_op("shardplan::to_device", mutates_args=())
def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from main memory."""
    return torch.empty_like(x, device=device).copy_(x)


to_host.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype, device=HOST))
to_device.register_fake(lambda x, device: torch.empty_like(x, device=device))
to_host.register_effect(EffectType.ORDERED)
to_device.register_effect(EffectType.ORDERED)
