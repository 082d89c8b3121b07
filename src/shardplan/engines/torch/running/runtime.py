"""What a sharded module holds besides tensors: its plan, and a program for each kind of call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor

from shardplan.engines.batches import CheckSchedule
from shardplan.engines.sizes import input_names
from shardplan.engines.torch.calls.agreement import check_ranks_agree, refusing_together
from shardplan.engines.torch.calls.binding import Binding
from shardplan.engines.torch.calls.calls import Calls
from shardplan.engines.torch.calls.padding import Padding
from shardplan.engines.torch.lowering.chunk import lower
from shardplan.engines.torch.lowering.edges import Argument, Job
from shardplan.engines.torch.lowering.recording import Key, Spec
from shardplan.engines.torch.lowering.unplanned import Shard, Unplanned
from shardplan.engines.torch.running.program import Compiler, Program
from shardplan.engines.torch.shards.ranks import Ranks, number_for, unobserved
from shardplan.engines.torch.shards.weights import Weight
from shardplan.errors import ShardplanError
from shardplan.importers.tracing.values import Value
from shardplan.layout.shares import tiled

_KEPT_SEEDS, _KEPT_PROGRAMS = 256, 64


class Call(NamedTuple):
    """One call of the module. `shards` are this device's parts of its tensors and the buffers."""

    binding: Binding
    shards: dict[Value, Shard]

    @property
    def inputs(self) -> dict[Key, Tensor]:
        """The same, as a program takes them."""
        return {("argument", value): shard.x for value, shard in self.shards.items()}


class Runtime:
    """`weights` are this stage's, by the parameters' names."""

    def __init__(
        self,
        module: nn.Module,
        calls: Calls,
        ranks: Ranks,
        weights: Mapping[str, Weight],
        seed: int,
        padding: Padding | None,
    ) -> None:
        self.module, self.calls, self.ranks, self.weights = module, calls, ranks, weights
        self.execution, self.padding = calls.execution, padding
        self.chunks = self.execution.pipeline.chunks
        self.seed, self._seeds = seed, dict[int, int]()
        self._programs: dict[Hashable, list[Program]] = {}
        self.compiler: Compiler | None = None  # if the module was compiled in place
        self._checks = CheckSchedule()
        self._tables = {name: _table_of(module, name, "_parameters") for name in weights}
        self._buffers = {
            n: _table_of(module, n, "_buffers")
            for n, _ in module.named_buffers(remove_duplicate=False)
        }
        self._versions = self._buffer_versions()

    def parameters(self) -> dict[str, DTensor]:
        """Return this stage's, which must still lie as the plan says."""
        held = {name: table[key] for name, (table, key) in self._tables.items()}
        for name, x in held.items():
            if not isinstance(x, DTensor) or x.placements != self.weights[name].placements:
                raise ShardplanError(
                    f"{name} no longer has the plan's placements {self.weights[name].placements};"
                    " copy values into it, as load_state_dict does without assign"
                )
            if self.weights[name].is_on_host and x.device != self.weights[name].device:
                raise ShardplanError(
                    f"{name} is on {x.device}, but the plan keeps it in main memory; don't move the"
                    " module that to_torch returns"
                )
        return held

    def learners(self, parameters: Mapping[str, Tensor]) -> frozenset[str]:
        """Return the parameters that get gradients. Another stage's are taken to be as planned."""
        trained, is_on = self.execution.trained, torch.is_grad_enabled()
        wanted = {name for name, x in parameters.items() if x.requires_grad and is_on}
        self._check_planned(wanted)
        others = (
            n for n in trained if n not in parameters and self.execution.graph.tensors[n].parameter
        )
        return frozenset(wanted.union(others if is_on else ()))

    def checked(self, arguments: Mapping[str, Any], prepare: Callable[[], Any]) -> Any:
        """Prepare a call. Now and then, compare the ranks' arguments, and share any error."""
        if not self._checks.is_due((self.module.training, torch.is_grad_enabled())):
            return prepare()
        with refusing_together():
            prepared = prepare()
        check_ranks_agree(arguments, input_names(self.execution.graph))
        return prepared

    def bound(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Binding, list[Tensor]]:
        """Return a call's binding and its tensors. It is traced if it is new, or a buffer is."""
        if self._versions != self._buffer_versions():  # a mask may have changed
            self.calls.forget()
        binding, tensors = self.calls.bound(self.module, *arguments, **keywords)
        self.note_buffers()
        names = {value: name for name, value in binding.matched.values.items() if not value.call}
        given = zip(binding.traced.inputs, tensors, strict=True) if torch.is_grad_enabled() else ()
        self._check_planned(
            {names[value] for value, x in given if x.requires_grad and value in names}
        )
        return binding, tensors

    def call(
        self,
        binding: Binding,
        tensors: Sequence[Tensor],
        traced_as: Callable[[Tensor], Tensor] = lambda buffer: buffer,
    ) -> Call:
        """A DTensor that doesn't lie as the plan takes it is gathered."""
        given = dict(zip(binding.traced.inputs, tensors, strict=True))
        for value in binding.traced.sources:
            if value not in given and not value.parameter and value.name in self._buffers:
                table, key = self._buffers[value.name]
                x = traced_as(table[key])
                given[value] = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        return Call(binding, {value: self._shard(binding, value, x) for value, x in given.items()})

    def programs(
        self,
        call: Call,
        learners: frozenset[str],
        outputs: tuple[Value, ...],
        accumulates: bool,
        defers_loss: bool = False,
    ) -> list[Program]:
        """Return one for each of this stage's chunks."""
        arguments = {
            value: Argument(Spec.of(x), layout, x.requires_grad and torch.is_grad_enabled())
            for value, (x, layout) in call.shards.items()
        }
        key = call.binding, learners, outputs, accumulates, defers_loss, *arguments.values()
        if (programs := self._programs.pop(key, None)) is None:
            held = (*self.parameters().values(), *(shard.x for shard in call.shards.values()))
            at_once = None if any(map(is_fake, held)) else self.at_once(call)
            jobs = (
                Job(
                    call.binding, c, arguments, learners, outputs, accumulates, defers_loss, at_once
                )
                for c in self.chunks
            )
            programs = [
                Program(lower(self.execution, self.ranks, self.weights, job)) for job in jobs
            ]
        self._programs = dict([*self._programs.items(), (key, programs)][-_KEPT_PROGRAMS:])
        return programs

    def at_once(self, call: Call) -> Unplanned:
        """Return a way to compute, outside any program, what depends on a call's tensors alone."""
        return Unplanned(self.ranks, call.shards.get, ())

    def next_seed(self) -> int:
        """Ranks' own generators may differ, so they serve only to recognise a recomputation.

        Activation checkpointing restores them, then calls again from the backward pass.
        """
        with unobserved():
            drawn = int(torch.randint(2**62, (), device="cpu"))
        if torch._C._current_graph_task_id() < 0 or drawn not in self._seeds:
            self.seed = number_for(self.seed)
            self._seeds = dict([*self._seeds.items(), (drawn, self.seed)][-_KEPT_SEEDS:])
        return self._seeds[drawn]

    def note_buffers(self) -> None:
        """Take the buffers as they are now for those that the traces know."""
        self._versions = self._buffer_versions()

    def _buffer_versions(self) -> list[tuple[int, int]]:
        return [(id(table[key]), table[key]._version) for table, key in self._buffers.values()]

    def _shard(self, binding: Binding, value: Value, x: Tensor) -> Shard:
        if not isinstance(x, DTensor):
            return Shard(x.contiguous(), self.ranks.replicated)
        for name, planned in self.execution.tensors.items():
            if (
                binding.matched.values.get(name) is value
                and x.device_mesh == self.ranks.device_mesh
            ):
                shape, layout = tuple(x.shape), planned.copies["source"]
                for each in (layout, tiled(shape, layout, self.ranks.sizes)):
                    if x.placements == self.ranks.placements(each):
                        return Shard(x.to_local().contiguous(), each)
        return Shard(x.full_tensor().contiguous(), self.ranks.replicated)

    def _check_planned(self, needing_gradients: set[str]) -> None:
        """Without its steps in the plan, a gradient would be silently wrong."""
        if name := min(needing_gradients.difference(self.execution.trained), default=None):
            raise ShardplanError(
                f"{name} requires a gradient, but the plan gives it none; detach or freeze it, or"
                " plan with it requiring one"
            )


def _table_of(module: nn.Module, name: str, kind: str) -> tuple[dict[str, Any], str]:
    """Find where a module keeps a tensor, so that each call need not walk all its parts."""
    path, _, key = name.rpartition(".")
    return getattr(module.get_submodule(path), kind), key


def runtime_of(model: object, caller: str) -> Runtime:
    """Return that of a module from `to_torch`, compiled or not."""
    runtime = getattr(getattr(getattr(model, "_orig_mod", model), "forward", None), "runtime", None)
    if not isinstance(runtime, Runtime):
        raise ShardplanError(
            f"{caller} takes the module that to_torch returns, not a plain {type(model).__name__}"
        )
    return runtime
