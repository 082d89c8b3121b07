"""A one-stage module's call as `torch.compile` sees it: one function, with both passes inside.

The compiler traces that function's generated code, so it gets the very graph that runs eagerly.
"""

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.engines.torch.lowering.pieces import in_phases
from shardplan.engines.torch.lowering.recording import SEED, Key, Phase
from shardplan.engines.torch.running.program import Program, reading_sizes
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.importers.tracing.values import Value

# A traced call can pass only numbers and tensors, so it names its function by number.
_KNOWN: WeakValueDictionary[int, "Whole"] = WeakValueDictionary()
_NUMBERS = itertools.count()


class Whole:
    """A program for the calls that are like one. It takes `keys`, in that order."""

    def __init__(
        self, runtime: Runtime, program: Program, call: Call, outputs: Sequence[Value]
    ) -> None:
        self.runtime, self.program, self.binding, self.outputs = (
            runtime,
            program,
            call.binding,
            outputs,
        )
        self.forward = in_phases(program.recorded, Phase.UPDATE, Phase.FORWARD)
        self.backward = in_phases(program.recorded, Phase.BACKWARD, Phase.WIDEN, marks_repeats=True)
        self.number = next(_NUMBERS)
        _KNOWN[self.number] = self


class _Shard(torch.autograd.Function):
    """As `to_local`, which would move the gradient of a parameter in main memory to the device."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.spec = parameter._spec
        ctx.set_materialize_grads(False)
        return parameter._local_tensor.view_as(parameter._local_tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> DTensor | None:
        return None if gradient is None else DTensor(gradient, ctx.spec, requires_grad=False)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, whole: Whole, keys: Sequence[Key], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        program = whole.program
        constants = program.recorded.constants.items()
        store = {name: torch.ops.aten.lift_fresh_copy(x) for name, x in constants}
        store |= program.store(dict(zip(keys, tensors, strict=True)))
        whole.forward.run(store, whole.forward.code)
        outputs = [each.detach() for each in program.results(store, "output").values()]
        kept = {name: store[name] for name in whole.backward.reads if name in store}
        ctx.whole, ctx.keys, ctx.names = (
            whole,
            keys,
            [n for n in kept if isinstance(kept[n], Tensor)],
        )
        ctx.sizes = {name: size for name, size in kept.items() if not isinstance(size, Tensor)}
        ctx.save_for_backward(*map(kept.__getitem__, ctx.names))
        inputs = program.recorded.inputs
        ctx.mark_non_differentiable(
            *(x for n, x in enumerate(outputs) if ("tangent", n) not in inputs)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        program, sums = ctx.whole.program, dict[Key, Tensor]()
        store = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.sizes
        store |= program.store({("tangent", n): x.contiguous() for n, x in enumerate(gradients)})
        ctx.whole.backward.run(store, ctx.whole.backward.code)
        for owner, gradient in program.results(store, "gradient").items():
            key: Key = "master", owner
            if not isinstance(owner, str):
                key = ("master", owner[0].name) if owner[0].parameter else ("argument", owner[0])
            sums[key] = sums[key] + gradient if key in sums else gradient
        return None, None, *map(sums.get, ctx.keys)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run_whole(
    number: int, seed: Tensor, parameters: list[Any], buffers: list[Tensor], tensors: list[Tensor]
) -> list[Tensor]:
    """Return the outputs. The parameters and the buffers are all the module's, in its order."""
    whole = _KNOWN[number]
    runtime, module = whole.runtime, whole.runtime.module
    names = (name for name, _ in module.named_parameters())
    given: dict[Key, Tensor] = {
        ("master", name): _Shard.apply(x)
        for name, x in zip(names, parameters, strict=True)
        if name in runtime.weights
    }
    by_id = dict(zip(map(id, module.buffers()), buffers, strict=True))
    given |= runtime.call(whole.binding, tensors, lambda x: by_id[id(x)]).inputs
    given[SEED] = seed
    with reading_sizes():
        shards = _Passes.apply(whole, list(given), *given.values())
    laid_out = zip(shards, whole.outputs, whole.program.layouts, strict=True)
    return [runtime.ranks.dtensor(x, value.shape, layout) for x, value, layout in laid_out]
