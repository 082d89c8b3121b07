"""One chunk's passes over the micro-batches of a step, in the order that a schedule asks for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.engines.torch.lowering.pieces import Store
from shardplan.engines.torch.lowering.recording import SEED, Key, Phase
from shardplan.engines.torch.running.autograd import like_owner, owner_of
from shardplan.engines.torch.running.program import Compiler, Missing, Program
from shardplan.engines.torch.running.runtime import Call, Runtime

# Given a micro-batch's number and the shards of its outputs, the gradients of those that have any.
Loss = Callable[[int, Sequence[Tensor]], Mapping[int, Tensor]]


class ChunkPasses:
    """The first forward pass makes the working copies, and the last backward pass reduces.

    `tied` has the accumulators of the parameters that other chunks read too, for all to add to.
    """

    def __init__(
        self,
        runtime: Runtime,
        program: Program,
        calls: Sequence[Call],
        tied: dict[str, Tensor],
        compiler: Compiler | None = None,
        loss: Loss | None = None,
    ) -> None:
        self._runtime, self.program, self._calls = runtime, program, calls
        self._compiler, self._loss, self._parameters = compiler, loss, runtime.parameters()
        given: dict[Key, Any] = {
            ("master", n): x._local_tensor for n, x in self._parameters.items()
        }
        for key in program.keys("accumulator"):
            name = str(key[1])
            given[key] = tied[name] if name in tied else program.recorded.specs[key].empty().zero_()
            if runtime.weights[name].is_tied:
                tied[name] = given[key]
        self._lasting: Store = program.recorded.constants | program.store(given)
        self._stores: dict[int, Store] = {}
        self._missing: dict[int, Missing] = {}

    def forward(self, number: int, received: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Return what goes to the next chunk, or else the outputs."""
        program = self.program
        given: dict[Key, Any] = self._calls[number].inputs | {
            ("received", n): x for n, x in received.items()
        }
        if program.is_random:
            seed = self._runtime.next_seed()
            given[SEED] = torch.tensor(seed) if self._compiler else seed
        store = self._lasting | program.store(given)
        if number == len(self._calls) - 1:  # its backward pass frees them as it goes
            self._lasting = {}
        self._run(store, Phase.FORWARD if number else Phase.UPDATE, Phase.FORWARD)
        if number == 0 and self._calls[1:]:
            self._lasting |= {name: store[name] for name in program.working_copies}
        outputs, tangents = program.results(store, "output"), program.keys("tangent")
        gradients = self._loss(number, list(outputs.values())) if self._loss else {}
        if tangents:
            self._stores[number] = store | program.store(
                {("tangent", n): x for n, x in gradients.items()}
            )
            self._missing[number] = frozenset(
                k for k in tangents if self._loss and k[1] not in gradients
            )
        return program.results(self._stores.get(number, store), "sent") or outputs

    def backward(
        self, number: int, gradients: Mapping[int, Tensor], with_weights: bool
    ) -> dict[int, Tensor]:
        """Return the gradients of what was received."""
        if (store := self._stores.get(number)) is None:
            return {}
        store |= self.program.store({("tangent", n): x for n, x in gradients.items()})
        last = self._last_phase(number) if with_weights else Phase.BACKWARD
        self._run(store, Phase.BACKWARD, last, self._missing[number])
        results = self.program.recorded.results.items()
        sent = {
            n: store.pop(x.name)
            for (kind, n), x in results
            if kind == "gradient" and isinstance(n, int)
        }
        if with_weights:
            self._finish(number)
        return sent

    def weights(self, number: int) -> None:
        """Run the rest of a backward pass that was without them."""
        if number in self._stores:
            self._run(
                self._stores[number], Phase.WEIGHTS, self._last_phase(number), self._missing[number]
            )
            self._finish(number)

    def _last_phase(self, number: int) -> Phase:
        return Phase.REDUCE if number == len(self._calls) - 1 else Phase.WEIGHTS

    def _run(self, store: Store, first: Phase, last: Phase, missing: Missing = frozenset()) -> None:
        with torch.no_grad(), torch.autocast(self._runtime.ranks.device.type, enabled=False):
            self.program.run(store, first, last, missing, self._compiler)

    def _finish(self, number: int) -> None:
        """Gradients widen only now, when the activations have gone, and one at a time."""
        store, missing = self._stores.pop(number), self._missing.pop(number)
        if self._last_phase(number) == Phase.REDUCE:
            with torch.no_grad():
                self.program.run(store, Phase.WIDEN, Phase.WIDEN, missing)
        gradients = self.program.results(store, "gradient")
        del store
        while gradients:
            name, gradient = gradients.popitem()
            owner = owner_of(("gradient", name), self._parameters, self._calls[number])
            add_gradient(owner, gradient)


def add_gradient(owner: Tensor, shard: Tensor) -> None:
    """Hand a gradient to autograd, which adds it to any that is there, and calls any hooks."""
    gradient = like_owner(shard, owner)
    has_hooks = owner._backward_hooks or owner._post_accumulate_grad_hooks
    if owner.is_leaf and owner.grad is None and not has_hooks:
        owner.grad = gradient
    else:
        torch.autograd.backward(owner, gradient, retain_graph=True)
