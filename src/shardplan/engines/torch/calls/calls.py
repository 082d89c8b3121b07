"""The ways that a module has been called, each traced once and found to be the plan's."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from shardplan.engines.sizes import at_sizes, input_names, naming_micro_batches
from shardplan.engines.torch.calls.agreement import share_advice
from shardplan.engines.torch.calls.binding import Binding, bind
from shardplan.engines.torch.calls.sparse_limits import naming_sparse_limits
from shardplan.engines.torch.calls.stand_in import StandIn, is_from_transformers, settings_of
from shardplan.engines.torch.shards.ranks import unobserved
from shardplan.engines.torch.shards.weights import torch_dtype
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.layout.layout import at_end
from shardplan.result.execution_plan import ExecutionPlan

_KEPT = 64


def _described(leaf: object) -> Hashable:
    """Make a leaf's cache key. The plan decides the precision, so all floats are alike."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype.is_floating_point or leaf.dtype
    return repr(leaf)


def _by_name(call: inspect.BoundArguments) -> dict[str, Any]:
    """Return a call's arguments, with each of any `**keywords` under its own name."""
    declared = call.signature.parameters
    named = {n: x for n, x in call.arguments.items() if declared[n].kind != declared[n].VAR_KEYWORD}
    return named | call.kwargs


class Calls:
    """`known` caches the latest bindings, keyed by all that could change a trace."""

    def __init__(self, execution: ExecutionPlan, stand_in: StandIn) -> None:
        self.execution, self._stand_in, self.signature = execution, stand_in, stand_in.signature
        self.known: dict[Hashable, Binding] = {}

    def bound(
        self, module: nn.Module, /, *arguments: Any, **keywords: Any
    ) -> tuple[Binding, list[Tensor]]:
        """Return the call's binding, and its tensors in the order that the trace has them."""
        call = self._signed(arguments, keywords)
        leaves, structure = tree_flatten((call.args, call.kwargs))
        key = (str(structure), *map(_described, leaves), settings_of(module))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if (binding := self.known.pop(key, None)) is None:
            graph = self._at_sizes(call, tensors)
            with naming_sparse_limits(graph, module, _by_name(call)):
                traced = self._stand_in.traced(module, call.args, call.kwargs)
                binding = bind(self.execution, graph, traced)
        self.known = dict([*self.known.items(), (key, binding)][-_KEPT:])
        return binding, tensors

    def forget(self) -> None:
        """Trace all calls anew."""
        self.known.clear()
        self._stand_in.programs.clear()

    def named(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name."""
        return _by_name(self._signed(arguments, keywords))

    def tensors_in(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Tensor]:
        """Return a call's tensors, in the order that `bound` gives them."""
        call = self._signed(arguments, keywords)
        return [each for each in tree_leaves((call.args, call.kwargs)) if isinstance(each, Tensor)]

    def _signed(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*arguments, **keywords)
        except TypeError as error:
            wanted = ", ".join(input_names(self.execution.graph))
            raise ShardplanError(f"forward: {error}; the plan's inputs are {wanted}") from None

    def _at_sizes(self, call: inspect.BoundArguments, tensors: list[Tensor]) -> Graph:
        """A batch that is too small may be one rank's own."""
        graph = self.execution.graph
        shapes = {n: tuple(x.shape) for n, x in _by_name(call).items() if isinstance(x, Tensor)}
        try:
            with naming_micro_batches(self.execution.micro_batches):
                return at_sizes(graph, shapes, [tuple(x.shape) for x in tensors])
        except ShardplanError as error:
            for name in input_names(graph):
                if name in shapes and shapes[name][:1] < graph.tensors[name].shape[:1]:
                    raise ShardplanError(f"{error}; or {share_advice(name)}") from None
            raise

    def check_default_call(self, module: nn.Module) -> None:
        """If the plan's inputs leave no doubt how the module is called, bind that call now."""
        graph, declared = self.execution.graph, self.signature.parameters
        names = [name for name in input_names(graph) if name not in dict(module.named_buffers())]
        plain = [name for name, each in declared.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        are_all_given = len(declared) == len(names) or is_from_transformers(module)
        is_single = len(plain) == len(declared) == len(names) == 1
        if set(plain) >= set(names) and are_all_given:
            keys = names
        elif is_single and not names[0].startswith(f"{plain[0]}_"):
            keys = plain  # a graph may have its own name for it, unless that is an item of it
        else:
            return
        tensors = zip(keys, map(graph.tensors.__getitem__, names), strict=True)
        with unobserved():
            examples = {
                key: torch.empty(at_end(each.shape), dtype=torch_dtype(each.dtype), device="meta")
                for key, each in tensors
            }
        self.bound(module, **examples)
