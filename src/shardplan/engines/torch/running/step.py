"""`forward_backward`: a whole batch through the plan's micro-batches and stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.engines.torch.calls.binding import Binding, cross_entropy_in
from shardplan.engines.torch.calls.splitting import micro_batches_of
from shardplan.engines.torch.running.micro_batches import ChunkPasses, add_gradient
from shardplan.engines.torch.running.pipeline import Schedule, forward_only
from shardplan.engines.torch.running.program import Compiler, Program
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.engines.torch.shards.moves import moved
from shardplan.errors import ShardplanError
from shardplan.importers.tracing.values import Origin, Value

_SCHEDULES: WeakKeyDictionary[Runtime, Schedule] = WeakKeyDictionary()


class _Losses:
    """Each micro-batch's loss, weighted so that they add up to that of the whole batch."""

    def __init__(
        self,
        runtime: Runtime,
        program: Program,
        outputs: Sequence[Value],
        weights: Sequence[Tensor | float],
        loss_of: Callable[[int, Mapping[Value, Tensor]], Any],
    ) -> None:
        self._ranks, self._program, self._outputs = runtime.ranks, program, outputs
        self._weights, self._loss_of = weights, loss_of
        self.terms: list[Tensor] = []

    def __call__(self, number: int, shards: Sequence[Tensor]) -> dict[int, Tensor]:
        inputs, weight = self._program.recorded.inputs, self._weights[number]
        leaves = [x.detach().requires_grad_(("tangent", n) in inputs) for n, x in enumerate(shards)]
        laid_out = zip(self._outputs, leaves, self._program.layouts, strict=True)
        loss = self._loss_of(
            number, {v: self._ranks.dtensor(x, v.shape, at) for v, x, at in laid_out}
        )
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ShardplanError(
                f"loss_fn returned {type(loss).__name__}, and not one number as a tensor"
            )
        loss = (loss.full_tensor() if isinstance(loss, DTensor) else loss).reshape(())
        term = loss * weight
        if isinstance(weight, Tensor):  # a micro-batch with no labels has a mean of nothing
            term = torch.where(weight == 0, 0, term)
        self.terms.append(term.detach())
        if not term.requires_grad:
            return {}
        term.backward()  # the caller's function may have parameters of its own
        return {n: x.grad.contiguous() for n, x in enumerate(leaves) if x.grad is not None}


def run_step(
    runtime: Runtime,
    compiler: Compiler | None,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    loss_fn: Callable[..., Any] | None,
    share: float = 1.0,
) -> Tensor:
    """See `forward_backward`. The loss is scaled by `share`, for one part of a larger batch."""
    pipeline, learners = runtime.execution.pipeline, runtime.learners(runtime.parameters())
    is_for_the_loss = loss_fn is not None and "target" not in runtime.calls.signature.parameters
    targets = [keywords.pop("target")] if is_for_the_loss and "target" in keywords else []

    def prepare() -> tuple[Binding, list[Any], tuple[Value, ...]]:
        parts = micro_batches_of(runtime.calls, runtime.padding, arguments, keywords, targets)
        binding, tensors = runtime.bound(*parts[0][:2])
        if pipeline.count > 1 and learners and any(x.requires_grad for x in tensors):
            raise ShardplanError("a pipeline gives its inputs no gradients; detach them")
        outputs = dict.fromkeys(binding.traced.outputs) if loss_fn else [_own_loss(binding)]
        return binding, parts, tuple(outputs)

    binding, parts, outputs = runtime.checked(runtime.calls.named(arguments, keywords), prepare)
    calls = [runtime.call(binding, runtime.calls.tensors_in(*part[:2])) for part in parts]
    programs = runtime.programs(calls[0], learners, outputs, accumulates=len(calls) > 1)

    def loss_of(number: int, made: Mapping[Value, Tensor]) -> Any:
        if loss_fn is None:
            return made[outputs[0]]
        return loss_fn(
            binding.traced.returned(map(made.get, binding.traced.outputs)), *parts[number][2]
        )

    is_last = runtime.chunks[-1].sent is None
    is_summed = keywords.get("num_items_in_batch") is not None  # transformers has divided by it
    weights = (
        [1.0] * len(calls)
        if is_summed or not is_last
        else _weights(runtime, calls, outputs[0], loss_fn)
    )
    weights = [weight * share for weight in weights]
    losses, tied = _Losses(runtime, programs[-1], outputs, weights, loss_of), dict[str, Tensor]()
    passes = [
        ChunkPasses(runtime, program, calls, tied, compiler, None if chunk.sent else losses)
        for chunk, program in zip(runtime.chunks, programs, strict=True)
    ]
    try:
        _run(runtime, passes, len(calls), bool(learners))
    finally:
        runtime.note_buffers()
    _finish_tied(runtime, tied)
    return _shared_loss(runtime, losses.terms)


def _run(runtime: Runtime, passes: Sequence[ChunkPasses], count: int, trains: bool) -> None:
    if runtime.execution.pipeline.count > 1 and trains:
        if runtime not in _SCHEDULES:
            _SCHEDULES[runtime] = Schedule(runtime)
        _SCHEDULES[runtime].run(passes)
        return
    for number in range(count):
        forward_only(runtime, passes, number)
        passes[0].backward(number, {}, with_weights=True)


def _own_loss(binding: Binding) -> Value:
    loss = binding.named_loss or next(iter(binding.traced.outputs), None)
    if not isinstance(loss, Value) or loss.shape:
        raise ShardplanError(
            "the module returns neither one number nor a .loss; pass labels if it takes them, or"
            " give loss_fn, a function from its outputs to the loss"
        )
    return loss


def _weights(
    runtime: Runtime, calls: Sequence[Call], loss: Value, loss_fn: object
) -> list[Tensor | float]:
    """A mean over the labels that count has more of them in some micro-batches than in others."""
    entropy = None if loss_fn else cross_entropy_in(loss)
    exact = entropy.call.exact if entropy and entropy.call else {}
    if len(calls) == 1 or not exact.get("by_weight") or exact["weights"].origin == Origin.LIVE:
        return [1 / len(calls)] * len(calls)
    dtype = torch.float64 if runtime.ranks.device.type == "cpu" else torch.float32
    counts = torch.stack(
        [runtime.at_once(c).part(exact["weights"]).sum(dtype=dtype) for c in calls]
    )
    shares = (counts / counts.sum()).to(getattr(torch, entropy.dtype if entropy else "float32"))
    return list(shares.unbind())


def _finish_tied(runtime: Runtime, tied: dict[str, Tensor]) -> None:
    """Each stage that holds one reduces its own terms, and then they add theirs together."""
    ranks, parameters = runtime.ranks, runtime.parameters()
    for name in sorted(tied):
        weight = runtime.weights[name]
        gradient = moved(ranks, weight.shape, weight.reduce, tied.pop(name)).contiguous()
        if len(weight.stages) > 1:
            dist.all_reduce(gradient, group=ranks.across(tuple(weight.stages)))
        add_gradient(parameters[name], gradient.to(weight.master_dtype))


def _shared_loss(runtime: Runtime, terms: Sequence[Tensor]) -> Tensor:
    """Only the last stage has its terms."""
    pipeline, ranks = runtime.execution.pipeline, runtime.ranks
    if pipeline.count == 1:
        return torch.stack(list(terms)).sum()
    is_wide = any(each.dtype == "float64" for each in runtime.execution.graph.tensors.values())
    loss = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32, device=ranks.device)
    for term in terms:
        loss += term
    last = pipeline.schedule.stage_of(pipeline.count - 1)
    dist.broadcast(loss, group=ranks.stage_group, group_src=last)
    return loss
