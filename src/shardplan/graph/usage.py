"""Which tensors need gradients, which operators fuse, and what each keeps for its backward pass."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from shardplan.graph.graph import Graph
from shardplan.graph.parts import Node
from shardplan.hardware.dtypes import is_float
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.work import Kept, Usage

_MATMULS = (Contraction, Attention)


def with_gradients(graph: Graph, trained: Collection[str]) -> set[str]:
    """The tensors that lie between something trained and an output."""
    depends = set(trained)
    for node in graph.nodes:
        if not depends.isdisjoint(_differentiable(node)):
            depends.update(name for name in node.results if is_float(graph.tensors[name].dtype))
    needed = depends.intersection(graph.outputs)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(depends.intersection(_differentiable(node)))
    return needed


def _differentiable(node: Node) -> list[str]:
    return [node.inputs[index] for index in node.info.differentiable_inputs]


def fused_tensors(graph: Graph, pinned: Mapping[str, Hashable]) -> set[str]:
    """The results that pass from one elementwise operator to the next inside one kernel.

    A kernel has one layout, so a chain is cut between operators that are `pinned` differently. It
    is also cut where a server adds routed and shared experts, whose partial sums it reduces as one.
    """
    routed = {node.name for node in graph.nodes if node.info.type == "Experts"}
    readings = Counter(name for node in graph.nodes for name in node.inputs)
    readings.update(graph.outputs)
    chain_pins: dict[str, Hashable] = {}
    fused = set()
    for node in graph.nodes:
        if node.info.elementwise:
            pin = pinned.get(node.name)
            for name, shape in zip(node.inputs, node.info.inputs, strict=True):
                joins = name in chain_pins and readings[name] == 1 and shape == node.info.outputs[0]
                if joins and (pin is None or chain_pins[name] in (None, pin)):
                    fused.add(name)
                    pin = pin or chain_pins[name]
            if routed.isdisjoint(node.inputs):
                chain_pins[node.name] = pin
    return fused


def usages(graph: Graph, gradients: Collection[str], fused: Collection[str]) -> list[Usage]:
    """Work out each operator's usage. A fused value is never kept, but made again by its chain."""
    made_again: set[str] = set()
    launched: set[str] = set()
    backwards = []
    distinct: dict[Usage, Usage] = {}  # one object for all layers
    for node in reversed(graph.nodes):
        backward = any(name in gradients for name in node.results)
        numbered = list(enumerate(node.inputs))
        reached = node.info.differentiable_inputs if backward else ()
        needs = frozenset(index for index in reached if node.inputs[index] in gradients)
        inside = frozenset(index for index, name in numbered if name in fused)
        kept = node.info.keeps(needs) if needs else Kept()
        if node.name in made_again or (kept.output and node.name in fused):
            kept = Kept(frozenset(range(len(node.inputs))))
        made_again.update(node.inputs[index] for index in kept.inputs & inside)
        if node.name in launched or (needs and not node.info.passes_gradients_on(needs)):
            launched.update(node.inputs[index] for index in inside)
        kept = replace(kept, inputs=kept.inputs - inside)
        usage = Usage(needs, kept, inside, node.name in fused, node.name in launched)
        backwards.append(distinct.setdefault(usage, usage))
    return backwards[::-1]


def neighbouring_matmuls(graph: Graph) -> tuple[list[int], list[int]]:
    """For each operator, the matmul before it and the one after it, or else itself."""
    numbers = [n for n, node in enumerate(graph.nodes) if isinstance(node.info, _MATMULS)]
    places = range(len(graph.nodes))
    return (
        [numbers[at - 1] if (at := bisect_left(numbers, n)) else n for n in places],
        [numbers[at] if (at := bisect_right(numbers, n)) < len(numbers) else n for n in places],
    )


def shared_experts(graph: Graph) -> set[str]:
    """The operators between a served layer's input and its sum with the routed experts' result."""
    found, after_experts = set[str](), list[Node]()
    for node in graph.nodes:
        if node.info.type == "Experts":
            after_experts = [node]
        elif after_experts and after_experts[0].name in node.inputs:
            found.update(each.name for each in after_experts[1:])
            after_experts = []
        elif after_experts:
            after_experts.append(node)
    return found
