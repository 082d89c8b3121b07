"""Reading and writing several residual streams: see `operators/families/streams.py`."""

import torch
from torch import Tensor

from shardplan.engines.torch.shards.local import Kernel, Local, wide


def _read(local: Local, x: Tensor, logits: Tensor, bias: Tensor, scales: Tensor) -> list[Tensor]:
    """The weights for writing are each stream's share of a result, and then those among streams."""
    count, epsilon = local.info.streams, local.call.exact["epsilon"]
    sizes = [count, count, count * count][: len(scales)]
    parts = zip(logits.to(wide(logits)).split(sizes, -1), scales, bias.split(sizes), strict=True)
    reading, *writing = (part * scale + shift for part, scale, shift in parts)
    shares = (reading.sigmoid() + epsilon).to(x.dtype)
    total = (shares[..., None, :] @ x.unflatten(-1, (count, -1))).squeeze(-2)
    if not writing:
        return [total]
    mixing = writing[1].unflatten(-1, (count, count)).softmax(-1) + epsilon
    for turn in range(2 * local.call.exact["rounds"] - 1):  # columns and rows, in turn
        mixing = mixing / (mixing.sum(turn % 2 - 2, keepdim=True) + epsilon)
    return [total, torch.cat([2 * writing[0].sigmoid(), mixing.flatten(-2)], -1)]


def _write(local: Local, x: Tensor, result: Tensor, weights: Tensor) -> Tensor:
    count = local.info.streams
    shares, mixing = weights.to(x.dtype).tensor_split([count], -1)
    mixed = mixing.unflatten(-1, (count, count)).mT @ x.unflatten(-1, (count, -1))
    return torch.addcmul(mixed, shares[..., None], result[..., None, :]).flatten(-2)


KERNELS: dict[str, Kernel] = {"ReadStreams": _read, "WriteStreams": _write}
