"""`clip_grad_norm_`, over the shards of every stage."""

import math
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Replicate

from shardplan.engines.torch.running.runtime import Runtime


def clip(runtime: Runtime, max_norm: float, norm_type: float) -> Tensor:
    """One all-reduce finds the norm. Of the devices with the same shard, the first counts it."""
    ranks = runtime.ranks
    shards, counted = [], []
    for name, parameter in runtime.parameters().items():
        if parameter.grad is not None and (shard := parameter.grad._local_tensor).numel():  # type: ignore[attr-defined]
            shards.append(shard)
            places = zip(ranks.coordinate, parameter.placements, strict=True)
            is_first = not any(at for at, placement in places if placement == Replicate())
            counted += [shard] if is_first and runtime.weights[name].is_first_holder else []
    is_wide = any(each.dtype == "float64" for each in runtime.execution.graph.tensors.values())
    dtype = torch.float64 if is_wide else torch.float32
    place = shards[0].device if shards else ranks.device  # main memory, if they are offloaded
    norms = [torch.zeros((), dtype=dtype, device=place)]
    widest = reduce(torch.promote_types, {each.dtype for each in counted}, dtype)
    norms += torch._foreach_norm(counted, norm_type, widest) if counted else ()
    own = torch.stack(norms).to(ranks.device, dtype)
    if math.isinf(norm_type):
        dist.all_reduce(norm := own.max(), dist.ReduceOp.MAX)
    else:
        dist.all_reduce(total := own.pow(norm_type).sum())
        norm = total.pow(1 / norm_type)
    if shards and not math.isinf(max_norm):
        torch._foreach_mul_(shards, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(place))
    return norm
