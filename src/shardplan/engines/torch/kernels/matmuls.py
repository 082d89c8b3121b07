"""Matmuls, convolutions and pooling."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import Kernel, Local


def _matmul(local: Local, a: Tensor, b: Tensor) -> Tensor:
    return (a.mT if local.info.transpose_a else a) @ (b.mT if local.info.transpose_b else b)


def _block_matmul(local: Local, x: Tensor, weight: Tensor) -> Tensor:
    blocks = x.shape[-1] // weight.shape[1]
    operands = x.unflatten(-1, (blocks, -1)), weight.unflatten(0, (blocks, -1))
    return torch.einsum("...bk,bnk->...bn", *operands).flatten(-2)


def _convolution(local: Local, x: Tensor, weight: Tensor) -> Tensor:
    info, is_transposed = local.info, local.info.type == "ConvTranspose"
    more = [each for before, after in info.padding[::-1] for each in (0, after - before)]
    return torch.convolution(
        functional.pad(x, more) if any(more) else x,
        weight,
        None,
        info.stride,
        [before for before, _ in info.padding],
        info.dilation,
        is_transposed,
        info.output_padding if is_transposed else [0] * len(info.stride),
        (local.shape[1] if is_transposed else x.shape[1]) // weight.shape[1],
    )


def _pool(local: Local, x: Tensor) -> Any:
    info, word = local.info, local.info.type[:3].lower()
    extra = {"dilation": info.dilation} if word == "max" else local.call.exact
    pool = getattr(functional, f"{word}_pool{len(info.kernel_size)}d")
    padding = [before for before, _ in info.padding]
    return pool(x, info.kernel_size, info.stride, padding, ceil_mode=info.ceil_mode, **extra)


def _adaptive_pool(local: Local, x: Tensor) -> Any:
    count, word = len(local.info.output_size), local.info.type[8:11].lower()
    return getattr(functional, f"adaptive_{word}_pool{count}d")(x, local.shape[-count:])


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("MatMul", "BatchMatMul"), _matmul),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("AdaptiveMaxPool", "AdaptiveAvgPool"), _adaptive_pool),
    "BlockMatMul": _block_matmul,
    "Einsum": lambda local, *operands: torch.einsum(local.info.equation, *operands),
}
