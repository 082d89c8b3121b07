"""Kernels that read and write several residual streams: see `operators/families/streams.py`."""

import torch
from torch import Tensor

from shardplan.engines.torch.shards.local import Kernel, Local, wide


def _doubly_stochastic(matrices: Tensor, rounds: int, epsilon: float) -> Tensor:
    """Scale positive matrices, whose rows sum to 1 already, until their columns do too.

    This is Sinkhorn's iteration (Sinkhorn and Knopp, 1967), as hyper-connections use it (Xie et
    al., 2025): rows and columns are divided by their sums in turn.
    """
    matrices = matrices / (matrices.sum(-2, keepdim=True) + epsilon)
    for _ in range(rounds - 1):
        matrices = matrices / (matrices.sum(-1, keepdim=True) + epsilon)
        matrices = matrices / (matrices.sum(-2, keepdim=True) + epsilon)
    return matrices


def _read(local: Local, x: Tensor, logits: Tensor, bias: Tensor, scales: Tensor) -> list[Tensor]:
    """Return the streams' weighted sum and, if a block follows, the weights that `_write` takes."""
    count, epsilon = local.info.streams, local.call.exact["epsilon"]
    sizes = [count, count, count * count][: len(scales)]
    parts = zip(logits.to(wide(logits)).split(sizes, -1), scales, bias.split(sizes), strict=True)
    read_logits, *write_logits = (part * scale + shift for part, scale, shift in parts)
    shares = (read_logits.sigmoid() + epsilon).to(x.dtype)
    total = (shares[..., None, :] @ x.unflatten(-1, (count, -1))).squeeze(-2)
    if not write_logits:
        return [total]
    share_logits, mixing_logits = write_logits
    mixing = mixing_logits.unflatten(-1, (count, count)).softmax(-1) + epsilon
    mixing = _doubly_stochastic(mixing, local.call.exact["rounds"], epsilon)
    return [total, torch.cat([2 * share_logits.sigmoid(), mixing.flatten(-2)], -1)]


def _write(local: Local, x: Tensor, result: Tensor, weights: Tensor) -> Tensor:
    """Mix the streams with one another, and add to each its share of a block's result."""
    count = local.info.streams
    shares, mixing = weights.to(x.dtype).tensor_split([count], -1)
    mixed = mixing.unflatten(-1, (count, count)).mT @ x.unflatten(-1, (count, -1))
    return torch.addcmul(mixed, shares[..., None], result[..., None, :]).flatten(-2)


KERNELS: dict[str, Kernel] = {"ReadStreams": _read, "WriteStreams": _write}
