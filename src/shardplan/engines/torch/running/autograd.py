"""One call of a one-stage module under autograd, whose backward pass is the program's own.

That pass is a chain of autograd's nodes, one for each bucket of gradients. So each gradient reaches
its parameter, and its hooks, as soon as it has arrived, and no second copy of them all builds up.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardplan.engines.torch.lowering.pieces import Piece, Store
from shardplan.engines.torch.lowering.recording import SEED, Key, Phase
from shardplan.engines.torch.running.program import Program
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.importers.tracing.values import Value


@cache
def _optimizer_steps() -> list[int]:
    """Count all optimisers' steps. A fused one leaves no other trace on what it updates."""
    count = [0]

    def note(*_: Any) -> None:
        count[0] += 1

    register_optimizer_step_post_hook(note)
    return count


class WorkingCopies:
    """They serve again only while gradients accumulate, which all ranks agree on."""

    def __init__(self) -> None:
        self._seen: object = None
        self.kept: Store = {}

    def are_fresh(self, program: Program, parameters: Mapping[str, Tensor]) -> bool:
        """If they aren't, they are freed."""
        learning = [x for x in parameters.values() if x.requires_grad and torch.is_grad_enabled()]
        now = program, _optimizer_steps()[0], [(id(x), x._version) for x in parameters.values()]
        is_fresh = now == self._seen and any(x.grad is not None for x in learning)
        self._seen, self.kept = now, self.kept if is_fresh else {}
        return is_fresh


def owner_of(key: Key, parameters: Mapping[str, Tensor], call: Call) -> Tensor:
    """Return the parameter or the argument that a gradient is for."""
    if isinstance(key[1], str):
        return parameters[key[1]]
    value, _ = cast(tuple[Value, object], key[1])
    return parameters[str(value.name)] if value.parameter else call.shards[value].x


def like_owner(gradient: Tensor, owner: Tensor) -> Tensor:
    """Give a shard of a gradient its owner's placements, or its device."""
    if isinstance(owner, DTensor):
        return DTensor(gradient, owner._spec, requires_grad=False)
    return gradient.to(owner.device)


class _Passes:
    """What the nodes of one call share."""

    def __init__(
        self, program: Program, store: Store, first: Phase, working: WorkingCopies
    ) -> None:
        self.program, self.store, self.first, self.working = program, store, first, working
        self.pieces: list[Piece] = []
        self.reserved: dict[int, Tensor] = {}

    def forward(self) -> list[Tensor]:
        self.program.run(self.store, self.first, Phase.FORWARD)
        self.working.kept = {
            name: self.store[name] for name in self.program.working_copies if name in self.store
        } | self.working.kept
        return list(self.program.results(self.store, "output").values())


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, token: Tensor) -> tuple[Tensor, ...]:
        outputs, program = [each.detach() for each in passes.forward()], passes.program
        read = program.piece(Phase.BACKWARD, Phase.WIDEN, frozenset()).reads
        kept, passes.store = {n: passes.store[n] for n in read if n in passes.store}, {}
        ctx.passes, ctx.names = passes, [name for name in kept if isinstance(kept[name], Tensor)]
        ctx.sizes = {name: size for name, size in kept.items() if not isinstance(size, Tensor)}
        ctx.save_for_backward(token, *map(kept.__getitem__, ctx.names))
        ctx.set_materialize_grads(False)
        inputs = program.recorded.inputs
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(outputs) if ("tangent", n) not in inputs)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        passes, (token, *saved) = ctx.passes, ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        given = {("tangent", n): x.contiguous() for n, x in enumerate(gradients) if x is not None}
        passes.store = (
            dict(zip(ctx.names, saved, strict=True)) | ctx.sizes | passes.program.store(given)
        )
        passes.pieces = passes.program.landings(
            frozenset(passes.program.keys("tangent")).difference(given)
        )
        return None, token


class _Landing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, number: int, token: Tensor, *owners: Tensor) -> Tensor:
        ctx.passes, ctx.number, ctx.owners = passes, number, owners
        return token.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        passes, recorded = ctx.passes, ctx.passes.program.recorded
        passes.reserved.pop(ctx.number, None)
        with torch.autocast(token.device.type, enabled=False):
            passes.pieces[ctx.number].run(passes.store)
        names = (recorded.results[key].name for key in recorded.landings[ctx.number])
        pairs = zip((passes.store.pop(name, None) for name in names), ctx.owners, strict=True)
        gradients = [None if x is None else like_owner(x, owner) for x, owner in pairs]
        if ctx.number == len(recorded.landings) - 1:
            passes.store = {}
        return None, None, token, *gradients


def run_call(
    runtime: Runtime,
    program: Program,
    call: Call,
    parameters: Mapping[str, DTensor],
    working: WorkingCopies,
) -> list[Tensor]:
    """Return this device's shards of the outputs."""
    first = Phase.FORWARD if working.are_fresh(program, parameters) else Phase.UPDATE
    given: dict[Key, Any] = {("master", n): x._local_tensor.detach() for n, x in parameters.items()}
    given |= {key: x.detach() for key, x in call.inputs.items()}
    if program.is_random:
        given[SEED] = runtime.next_seed()
    store = program.recorded.constants | program.store(given) | working.kept
    passes = _Passes(program, store, first, working)
    if not program.keys("tangent"):
        with torch.no_grad():
            return passes.forward()
    token = torch.empty(0, device=runtime.ranks.device)
    on_host = {id(x) for name, x in parameters.items() if runtime.weights[name].is_on_host}
    for number, keys in reversed([*enumerate(program.recorded.landings)]):
        owners = [owner_of(key, parameters, call) for key in keys]
        if runtime.execution.engine.updates_one_tensor:  # the plan counts them from the start
            on_device = (x for x in owners if isinstance(x, DTensor) and id(x) not in on_host)
            new = (x._local_tensor for x in on_device if x.grad is None)
            passes.reserved[number] = token.new_empty(sum(x.nbytes for x in new), dtype=torch.uint8)
        token = _Landing.apply(passes, number, token, *owners)
    return list(_Forward.apply(passes, token))
