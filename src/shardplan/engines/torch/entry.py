"""`shardplan.to_torch`, and a training loop's functions. torch loads when one is called."""

from collections.abc import Callable
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.files import PathLike
from shardplan.result.record import PlanRecord


def to_torch(plan: PlanRecord, module: Any, *, weights: PathLike | None = None) -> Any:
    """A copy of a `torch.nn.Module` that runs as the plan says. Call it on every rank.

    Its parameters and outputs are DTensors, and its inputs are whole tensors or DTensors. It also
    has `device_mesh`, and `from_share(name, tensor)` to make an input from this rank's part of it.
    `weights` is a safetensors file, or a folder of them, from which each rank reads its own shards.
    """
    torch = require("torch", "torch", "to_torch")
    if not isinstance(module, torch.nn.Module):
        raise ShardplanError(f"to_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if hasattr(module, "_orig_mod"):
        raise ShardplanError("give to_torch the plain module, and torch.compile what it returns")
    from shardplan.engines.torch.module import sharded

    return sharded(plan, module, weights)


def forward_backward(
    model: Any, /, *arguments: Any, loss_fn: Callable[..., Any] | None = None, **keywords: Any
) -> Any:
    """Run a step's whole batch through the plan's micro-batches and stages. Call it on every rank.

    It adds the mean loss's gradients to `.grad`, and returns that loss as a plain tensor. The loss
    is the module's scalar result or its `.loss`, or else what `loss_fn` makes of a micro-batch's
    outputs, and of its part of any `target=`. Under `torch.no_grad()` it gives only the loss.
    """
    require("torch", "torch", "forward_backward")
    from shardplan.engines.torch.running.runtime import runtime_of
    from shardplan.engines.torch.running.step import run_step

    runtime = runtime_of(model, "forward_backward")
    if runtime.module._forward_hooks or runtime.module._forward_pre_hooks:
        raise ShardplanError(
            "forward_backward would skip the sharded module's own forward hooks; register them"
            " before to_torch"
        )
    compiler = getattr(model, "dynamo_ctx", runtime.compiler)
    return run_step(runtime, compiler, arguments, keywords, loss_fn)


def clip_grad_norm_(model: Any, max_norm: float, norm_type: float = 2.0) -> Any:
    """As torch's own, over all the stages of a module from `to_torch`. Call it on every rank.

    It returns the gradients' norm before clipping, as a plain tensor.
    """
    require("torch", "torch", "clip_grad_norm_")
    from shardplan.engines.torch.running.clipping import clip
    from shardplan.engines.torch.running.runtime import runtime_of

    if not (max_norm >= 0 and norm_type > 0):
        raise ShardplanError(
            f"max_norm is {max_norm} and norm_type {norm_type}; use numbers above 0, like 1 and 2"
        )
    return clip(runtime_of(model, "clip_grad_norm_"), float(max_norm), float(norm_type))
