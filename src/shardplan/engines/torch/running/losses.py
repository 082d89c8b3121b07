"""Each micro-batch's loss, weighted so that they add up to that of the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.engines.torch.calls.binding import Binding, cross_entropy_in
from shardplan.engines.torch.calls.splitting import MicroBatch
from shardplan.engines.torch.running.program import Program
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.errors import ShardplanError
from shardplan.importers.tracing.values import Origin, Value

Weight = Tensor | float


class Losses:
    """The module's own losses. Their gradients don't depend on them, so they may arrive late.

    Calling it with a micro-batch's number and the shards of its outputs gives their gradients.
    """

    def __init__(self, program: Program, weights: Sequence[Weight]) -> None:
        self._program, self._weights = program, weights
        self._losses: dict[int, Tensor] = {}

    def __call__(self, number: int, shards: Sequence[Tensor]) -> dict[int, Tensor]:
        (self._losses[number],) = shards
        is_trained = ("tangent", 0) in self._program.recorded.inputs
        return {0: torch.ones_like(shards[0]).mul_(self._weights[number])} if is_trained else {}

    def terms(self) -> list[Tensor]:
        """Return the weighted losses."""
        arrived = map(torch.ops._c10d_functional.wait_tensor, self._losses.values())
        return list(map(_weighted, arrived, map(self._weights.__getitem__, self._losses)))


class CallersLosses(Losses):
    """Those that a function makes of a micro-batch's number and outputs."""

    def __init__(
        self,
        runtime: Runtime,
        program: Program,
        weights: Sequence[Weight],
        outputs: Sequence[Value],
        loss_of: Callable[[int, Mapping[Value, Tensor]], Any],
    ) -> None:
        super().__init__(program, weights)
        self._ranks, self._outputs, self._loss_of = runtime.ranks, outputs, loss_of

    def __call__(self, number: int, shards: Sequence[Tensor]) -> dict[int, Tensor]:
        inputs = self._program.recorded.inputs
        leaves = [x.detach().requires_grad_(("tangent", n) in inputs) for n, x in enumerate(shards)]
        laid_out = zip(self._outputs, leaves, self._program.layouts, strict=True)
        made = {value: self._ranks.dtensor(x, value.shape, at) for value, x, at in laid_out}
        loss = self._loss_of(number, made)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ShardplanError(
                f"loss_fn returned {type(loss).__name__}, and not one number as a tensor"
            )
        loss = (loss.full_tensor() if isinstance(loss, DTensor) else loss).reshape(())
        self._losses[number] = loss.detach()
        if not loss.requires_grad:
            return {}
        (loss * self._weights[number]).backward()  # the function may have parameters of its own
        return {n: x.grad.contiguous() for n, x in enumerate(leaves) if x.grad is not None}


def _weighted(loss: Tensor, weight: Weight) -> Tensor:
    """A micro-batch with no labels has a mean of nothing."""
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, loss * weight).to(loss.dtype)
    return loss * weight


def own_loss(binding: Binding) -> Value:
    """Return the output that a module names as its loss, or else its first."""
    loss = binding.named_loss or next(iter(binding.traced.outputs), None)
    if not isinstance(loss, Value) or loss.shape:
        raise ShardplanError(
            "the module returns neither one number nor a .loss; pass labels if it takes them, or"
            " give loss_fn, a function from its outputs to the loss"
        )
    return loss


def weights_of(
    runtime: Runtime, calls: Sequence[Call], parts: Sequence[MicroBatch], loss: Value | None
) -> list[Weight]:
    """A mean over the labels that count has more of them in some micro-batches than in others.

    Any other loss is taken for a mean over rows.
    """
    if counted := [part.weight for part in parts if part.weight is not None]:
        return list(counted)
    entropy = loss and cross_entropy_in(loss)
    exact = entropy.call.exact if entropy and entropy.call else {}
    if len(calls) == 1 or not exact.get("by_weight") or exact["weights"].origin == Origin.LIVE:
        rows = [part.size[0] if part.size else 1 for part in parts]
        return [each / sum(rows) for each in rows]
    dtype = torch.float64 if runtime.ranks.device.type == "cpu" else torch.float32
    by_label = (runtime.at_once(call).part(exact["weights"]) for call in calls)
    counts = torch.stack([each.sum(dtype=dtype) for each in by_label])
    shares = (counts / counts.sum()).to(getattr(torch, entropy.dtype if entropy else "float32"))
    return list(shares.unbind())
