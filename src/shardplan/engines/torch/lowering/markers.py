"""The two kinds of node in a lowered graph that mean one thing eagerly, and another compiled."""

from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_with_rng_state
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

from shardplan.engines.torch.shards.ranks import number_for, seeded


@torch.library.custom_op("shardplan::again", mutates_args=())
def again(x: Tensor) -> Tensor:
    """A copy that the backward pass starts from, to gather or to compute something again.

    A compiler of both passes would otherwise see the same work twice, and keep its first result.
    Any other graph has `x` itself in its place, so the copy has the same strides.
    """
    extent = x.numel() and 1 + sum(
        (n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)
    )
    return x.as_strided([extent], [1]).clone().as_strided(x.shape, x.stride())


again.register_fake(lambda x: x.new_empty_strided(x.shape, x.stride()))


def with_seed(
    seed: Tensor | int, salt: int, operator: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Run a random operator from a seed of its own, and leave the caller's generators alone."""
    tensors = (each.device for each in tree_leaves(arguments) if isinstance(each, Tensor))
    device = keywords.get("device") or next(tensors, torch.device("cpu"))
    if isinstance(seed, Tensor) and (torch.compiler.is_compiling() or get_proxy_mode()):
        state = _generator_state(seed, salt, device)
        return run_with_rng_state(state, operator, *arguments, **keywords)
    with seeded(device, number_for(int(seed), salt)):
        return operator(*arguments, **keywords)


@torch.library.custom_op("shardplan::generator_state", mutates_args=())
def _generator_state(seed: Tensor, salt: int, device: torch.device) -> Tensor:
    return torch.Generator(device).manual_seed(number_for(int(seed), salt)).get_state()


@_generator_state.register_fake
def _(seed: Tensor, salt: int, device: torch.device) -> Tensor:
    return seed.new_empty(len(torch.Generator(device).get_state()), dtype=torch.uint8)
