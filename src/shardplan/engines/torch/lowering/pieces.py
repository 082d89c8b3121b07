"""Cut a recorded step into the pieces that run at one time, each as generated code.

Pieces pass values on in a store, by their nodes' names. A piece takes out of it what nothing
later needs, and its code drops each value after the last use, so memory is freed just as the
graph's order says.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.fx.graph import _BoxedCodeGen
from torch.utils._pytree import tree_leaves

from shardplan.engines.torch.lowering.recording import Key, Phase, Recorded

Store = dict[str, Any]
# It takes a list of values, which it empties, and returns others.
Code = Callable[[list[Any]], Sequence[Any]]

_AGAIN, _COLLECTIVES = torch.ops.shardplan.again.default, torch.ops._c10d_functional
_IN_PLACE = {
    _COLLECTIVES.all_reduce.default: _COLLECTIVES.all_reduce_.default,
    _COLLECTIVES.all_reduce_coalesced.default: _COLLECTIVES.all_reduce_coalesced_.default,
}
# A tensor's method takes a third of the time to call. These take their operator's own arguments.
_AS_METHODS = """view.default _unsafe_view.default t.default transpose.int permute.default
unsqueeze.default select.int split.Tensor mul.Tensor mul_.Tensor add.Tensor add_.Tensor div.Tensor
addcmul_.default copy_.default clone.default rsqrt.default mm.default"""
_METHODS: dict[Any, str] = {
    attrgetter(name)(torch.ops.aten): name.partition(".")[0].removeprefix("_unsafe_")
    for name in _AS_METHODS.split()
}


class Piece:
    """Some nodes, in order. `later` are those that will run after them, on the same store."""

    def __init__(
        self,
        recorded: Recorded,
        nodes: Sequence[fx.Node],
        later: Collection[fx.Node],
        kept: Collection[fx.Node] = (),
        *,
        marks_repeats: bool = False,
    ) -> None:
        own, kept = set(nodes), {*kept, *recorded.results.values()}

        def is_needed(node: fx.Node) -> bool:
            return node in kept or any(user in later for user in node.users)

        read = (each for node in nodes for each in node.all_input_nodes if each not in own)
        reads, writes = list(dict.fromkeys(read)), list(filter(is_needed, nodes))
        self.reads, self.writes = ([node.name for node in each] for each in (reads, writes))
        self._frees = [node.name for node in reads if not is_needed(node)]
        self._parts, self._kept, self._marks_repeats = (reads, nodes, writes), kept, marks_repeats

    @cached_property
    def code(self) -> Code:
        """For a compiler, which decides for itself what to do in place."""
        return self._generated(lambda node: node.target)

    @cached_property
    def _eager_code(self) -> Code:
        """An all-reduce writes over what nothing else reads, where it would first make a copy."""
        own = set(self._parts[1]) - self._kept

        def is_spare(node: fx.Node) -> bool:
            schema = getattr(node.target, "_schema", None)
            if not (node in own and len(node.users) == 1 and schema) or schema.is_mutable:
                return False
            is_view = schema.returns[0].alias_info or schema.name == "aten::_unsafe_view"
            return (
                is_spare(node.all_input_nodes[0]) if is_view else schema.name.startswith("aten::")
            )

        def target(node: fx.Node) -> Any:
            if node.target not in _IN_PLACE:
                return node.target
            given, operands = tree_leaves(node.args[0]), node.all_input_nodes
            are_spare = len(given) == len(operands) and all(map(is_spare, operands))
            return _IN_PLACE[node.target] if are_spare else node.target

        return self._generated(target)

    def _generated(self, target: Callable[[fx.Node], Any]) -> Code:
        (reads, nodes, writes), graph = self._parts, fx.Graph()
        graph.set_codegen(_BoxedCodeGen())
        copies = {node: graph.placeholder(node.name) for node in reads}
        for node in nodes:
            arguments, keywords = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.target is _AGAIN and not self._marks_repeats:
                copies[node] = arguments[0]  # type: ignore[assignment]
            elif (method := _METHODS.get(node.target)) and isinstance(node.args[0], fx.Node):
                copies[node] = graph.call_method(method, arguments, keywords)
            else:
                copies[node] = graph.create_node(node.op, target(node), arguments, keywords)
        graph.output([copies[node] for node in writes])
        return fx.GraphModule({}, graph).forward

    def run(self, store: Store, code: Code | None = None) -> None:
        """`code` is a compiled form of its own."""
        values = [store[name] for name in self.reads]
        for name in self._frees:
            del store[name]
        store.update(zip(self.writes, (code or self._quickly)(values), strict=True))

    def _quickly(self, values: list[Any]) -> Sequence[Any]:
        """Autograd has no part in it, so it need not note which tensors are views."""
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._eager_code(values)


def in_phases(recorded: Recorded, first: Phase, last: Phase, **options: bool) -> Piece:
    """Make one piece of some phases. One that makes the working copies leaves them in the store."""
    phases = recorded.phases
    nodes = [node for node, phase in phases.items() if first <= phase <= last]
    later = {node for node, phase in phases.items() if phase > last}
    return Piece(
        recorded, nodes, later, lasting(recorded) if first <= Phase.UPDATE else (), **options
    )


def lasting(recorded: Recorded) -> list[fx.Node]:
    """List the working copies, which serve until the weights change."""
    phases = recorded.phases
    made = (node for node, phase in phases.items() if phase == Phase.UPDATE)
    return [node for node in made if any(phases[user] > Phase.UPDATE for user in node.users)]


def without(recorded: Recorded, missing: Collection[Key]) -> Recorded:
    """Return the step without some of the gradients that it takes, and all that only they cause.

    The backward pass is linear in them. So a node that is made from no other one is dropped, a sum
    loses that term, and anything else reads zeros. The other nodes keep their names.
    """
    if not missing:
        return recorded
    inputs, phases = recorded.inputs, recorded.phases
    gradients = {node: key in missing for key, node in inputs.items() if key[0] == "tangent"}
    is_zero: dict[fx.Node, bool] = dict(gradients)  # of those that are made from any gradient
    for node in phases:
        if made_from := [is_zero[each] for each in node.all_input_nodes if each in is_zero]:
            is_zero[node] = all(made_from)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    pruned = Recorded(specs=recorded.specs, landings=recorded.landings)

    def copy_of(node: fx.Node, phase: Phase) -> fx.Node:
        if not is_zero.get(node):
            return copies[node]
        like = node.meta["val"]
        options = {"dtype": like.dtype, "device": like.device}
        maker, name = torch.ops.aten.zeros.default, f"missing_{node.name}"
        zeros = graph.call_function(maker, (list(like.shape),), options, name=name)
        pruned.phases[zeros] = phase
        return zeros

    for node, phase in phases.items():
        terms = [each for each in node.all_input_nodes if not is_zero.get(each)]
        if node in recorded.sums and len(terms) == 1 < len(node.all_input_nodes):
            copies[node] = copies[terms[0]]
        elif not is_zero.get(node):
            copies[node] = graph.node_copy(node, lambda each, p=phase: copy_of(each, p))  # type: ignore[misc]
            pruned.phases[copies[node]] = phase
    pruned.inputs = {key: copies[node] for key, node in inputs.items() if node in copies}
    pruned.results = {
        key: copies[node]
        for key, node in recorded.results.items()
        if not is_zero.get(recorded.origins.get(key, node))
    }
    return pruned
