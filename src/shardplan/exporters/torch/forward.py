"""The sharded module's `forward`: it checks a call, traces it once, and runs it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten

from shardplan.errors import ShardplanError, unknown
from shardplan.exporters.matching import MismatchError
from shardplan.exporters.sizes import at_sizes, input_names
from shardplan.exporters.torch.binding import Binding, bind
from shardplan.exporters.torch.program import Program
from shardplan.exporters.torch.ranks import Ranks, lengths, number_for
from shardplan.exporters.torch.twin import Twin
from shardplan.exporters.torch.weights import Weight
from shardplan.importers.tracing.values import Value
from shardplan.layout.layout import at_end
from shardplan.planner.itinerary import Itinerary
from shardplan.sizes import Dynamic


class Calls:
    """The calls of a module that have been traced and found to be the plan's."""

    def __init__(self, itinerary: Itinerary, twin: Twin) -> None:
        self.itinerary, self._twin, self.signature = itinerary, twin, twin.signature
        self.known: dict[Hashable, Binding] = {}

    def bound(
        self, module: nn.Module, *arguments: Any, **keywords: Any
    ) -> tuple[Binding, list[Tensor]]:
        """The call's binding, and its tensors in the order that the trace has them."""
        call = self._twin.signature.bind(*arguments, **keywords)
        leaves, structure = tree_flatten((call.args, call.kwargs))
        described = (
            (x.shape, x.dtype.is_floating_point or x.dtype) if isinstance(x, Tensor) else repr(x)
            for x in leaves
        )
        key = (str(structure), *described, *(each.training for each in module.modules()))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if key not in self.known:
            named = {**call.arguments, **call.kwargs}.items()
            by_name = {name: tuple(x.shape) for name, x in named if isinstance(x, Tensor)}
            graph = at_sizes(self.itinerary.graph, by_name, [tuple(x.shape) for x in tensors])
            traced = self._twin.traced(module, call.args, call.kwargs)
            self.known[key] = bind(self.itinerary, graph, traced)
        return self.known[key], tensors


class Forward:
    """It stands in for the method. `weights` are by the parameters' names."""

    def __init__(
        self,
        module: nn.Module,
        calls: Calls,
        ranks: Ranks,
        weights: Mapping[str, Weight],
        seed: int,
    ) -> None:
        self._module, self._calls, self._ranks, self._weights = module, calls, ranks, weights
        self._itinerary, self._seed, self._count = calls.itinerary, seed, 0
        self._programs: dict[int, Program] = {}
        self._buffers = self._buffer_versions()
        self.__signature__ = calls.signature

    def _buffer_versions(self) -> list[tuple[int, int]]:
        return [(id(each), each._version) for each in self._module.buffers()]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._buffers != self._buffer_versions():  # a mask may have changed
            self._calls.known.clear()
            self._programs.clear()
        binding, tensors = self._calls.bound(self._module, *arguments, **keywords)
        if id(binding) not in self._programs:
            self._programs[id(binding)] = Program(
                self._itinerary, binding, self._ranks, self._weights
            )
        sources = self._sources(binding, tensors)
        self._count += 1
        try:
            with torch.autocast(self._ranks.device.type, enabled=False):
                return self._programs[id(binding)](sources, number_for(self._seed, self._count))
        finally:
            self._buffers = self._buffer_versions()

    def _sources(self, binding: Binding, tensors: list[Tensor]) -> dict[Value, Tensor]:
        held = dict(self._module.named_parameters(remove_duplicate=False))
        held |= dict(self._module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        sources: dict[Value, Tensor] = {
            x: held[x.name] for x in binding.traced.sources if x.name in held
        }
        sources.update(zip(binding.traced.inputs, tensors, strict=True))
        self._check_gradients(binding, sources)
        for name, weight in self._weights.items():
            weight.begin(name, held[name])
        return sources

    def _check_gradients(self, binding: Binding, sources: Mapping[Value, Tensor]) -> None:
        """Without its steps in the plan, a gradient would be silently wrong."""
        for name, value in binding.found.values.items() if torch.is_grad_enabled() else ():
            if (
                value in sources
                and sources[value].requires_grad
                and name not in self._itinerary.trained
            ):
                raise ShardplanError(
                    f"{name} requires a gradient, but the plan gives it none; detach or freeze it,"
                    " or plan with it requiring one"
                )

    def forget_weights(self, *_: Any) -> None:
        """Whoever holds a state dict may write to it unseen."""
        for weight in self._weights.values():
            weight.forget()

    def from_share(self, name: str, share: Tensor) -> DTensor:
        """An input, from the part of it that `plan.share(name, rank)` gives this rank."""
        graph, ranks = self._itinerary.graph, self._ranks
        if name not in input_names(graph):
            raise unknown("input", name, input_names(graph))
        layout, whole = self._itinerary.tensors[name].stops["source"], graph.tensors[name].shape
        counts = zip(whole, share.shape, layout.splits(len(whole), ranks.sizes), strict=False)
        shape = tuple(n * count if isinstance(size, Dynamic) else size for size, n, count in counts)
        if len(shape) != len(whole) or share.shape != lengths(ranks.share(shape, layout)):
            wanted = lengths(ranks.share(at_end(whole), layout))
            raise MismatchError(
                f"this rank's share of {name} has shape {wanted}, not {tuple(share.shape)}"
            )
        return ranks.dtensor(share.to(ranks.device), shape, layout)
