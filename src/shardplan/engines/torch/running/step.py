"""`forward_backward`: a whole batch through the plan's micro-batches and stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.engines.torch.calls.binding import Binding
from shardplan.engines.torch.calls.splitting import MicroBatch, micro_batches_of
from shardplan.engines.torch.running.losses import (
    CallersLosses,
    Losses,
    Weight,
    own_loss,
    weights_of,
)
from shardplan.engines.torch.running.micro_batches import ChunkPasses, add_gradient
from shardplan.engines.torch.running.pipeline import Schedule, forward_only
from shardplan.engines.torch.running.program import Compiler
from shardplan.engines.torch.running.runtime import Runtime
from shardplan.engines.torch.shards.host import to_device
from shardplan.engines.torch.shards.moves import moved
from shardplan.errors import ShardplanError
from shardplan.importers.tracing.values import Value

_SCHEDULES: WeakKeyDictionary[Runtime, Schedule] = WeakKeyDictionary()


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

    def prepare() -> tuple[Binding, list[MicroBatch], tuple[Value, ...]]:
        parts = micro_batches_of(runtime.calls, runtime.padding, arguments, keywords, targets)
        binding, tensors = runtime.bound(parts[0].arguments, parts[0].keywords)
        if pipeline.count > 1 and learners and any(x.requires_grad for x in tensors):
            raise ShardplanError("a pipeline gives its inputs no gradients; detach them")
        outputs = dict.fromkeys(binding.traced.outputs) if loss_fn else [own_loss(binding)]
        return binding, parts, tuple(outputs)

    binding, parts, outputs = runtime.checked(runtime.calls.named(arguments, keywords), prepare)
    calls = [
        runtime.call(binding, runtime.calls.tensors_in(part.arguments, part.keywords))
        for part in parts
    ]
    defers = loss_fn is None and compiler is None
    programs = runtime.programs(calls[0], learners, outputs, len(calls) > 1, defers_loss=defers)

    def loss_of(number: int, made: Mapping[Value, Tensor]) -> Any:
        assert loss_fn
        returned, part = (
            binding.traced.returned(map(made.get, binding.traced.outputs)),
            parts[number],
        )
        if runtime.padding and part.size:
            if not part.size[0]:  # a pipeline runs even one of mere padding
                floats = (x.to_local() for x in made.values() if isinstance(x, DTensor))
                return sum(x.flatten()[:0].sum() for x in floats)
            returned = runtime.padding.trimmed(returned, part.size)
        return loss_fn(returned, *part.targets)

    weights: Sequence[Weight] = [1.0] * len(calls)
    if runtime.chunks[-1].sent is None:
        weights = weights_of(runtime, calls, parts, None if loss_fn else outputs[0])
    weights, tied = [weight * share for weight in weights], dict[str, Tensor]()
    losses = Losses(programs[-1], weights)
    if loss_fn:
        losses = CallersLosses(runtime, programs[-1], weights, outputs, loss_of)
    passes = [
        ChunkPasses(runtime, program, calls, tied, compiler, None if chunk.sent else losses)
        for chunk, program in zip(runtime.chunks, programs, strict=True)
    ]
    try:
        _run(runtime, passes, len(calls), bool(learners))
    finally:
        runtime.note_buffers()
    _finish_tied(runtime, tied)
    return _shared_loss(runtime, losses.terms())


def _run(runtime: Runtime, passes: Sequence[ChunkPasses], count: int, trains: bool) -> None:
    if runtime.execution.pipeline.count > 1 and trains:
        if runtime not in _SCHEDULES:
            _SCHEDULES[runtime] = Schedule(runtime)
        _SCHEDULES[runtime].run(passes)
        return
    for number in range(count):
        forward_only(runtime, passes, number)
        passes[0].backward(number, {}, with_weights=True)


def _finish_tied(runtime: Runtime, tied: dict[str, Tensor]) -> None:
    """Each stage that holds one reduces its own terms, and then they add theirs together."""
    ranks, parameters = runtime.ranks, runtime.parameters()
    for name in sorted(tied):
        weight, gradient = runtime.weights[name], tied.pop(name)
        if weight.sums_on_host:
            gradient = to_device(gradient, ranks.device)
        gradient = moved(ranks, weight.shape, weight.reduce, gradient).contiguous()
        if weight.is_on_host:  # another stage's sum may be in that type already
            gradient = gradient.to(weight.master_dtype)
        if len(weight.stages) > 1:
            dist.all_reduce(gradient, group=ranks.across(tuple(weight.stages)))
        add_gradient(parameters[name], weight.landed(gradient).to(weight.master_dtype))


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
