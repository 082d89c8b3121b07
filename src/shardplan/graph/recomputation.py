"""What a layer runs again in its backward pass, so as not to keep the results."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

from shardplan.graph.graph import Graph
from shardplan.graph.layers import Block
from shardplan.graph.parts import Node
from shardplan.graph.precision_classes import FUSED_MATMULS
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.cross_entropy import CrossEntropy
from shardplan.operators.families.matmul import MatMul
from shardplan.operators.families.unknown import Unknown
from shardplan.operators.work import Usage

Mode = Literal["none", "selective", "full"]
MODES: tuple[Mode, ...] = get_args(Mode)
# A set of modes, with a bit for each.
Modes = int
SELECTIVE, FULL = 0b010, 0b100


class Recomputation:
    """`reruns` has the modes in which each operator runs again, and `dropped` those in which a
    tensor isn't kept. With `whole_layers`, `full` doesn't stop at the last result that is needed.
    With `keeps_scores`, attention holds so much that `selective` runs it again too. With
    `alternate_matmuls`, it also runs a layer's second matmul with a weight, its fourth, and so on.
    """

    def __init__(
        self,
        graph: Graph,
        usages: Sequence[Usage],
        layers: Sequence[Block],
        *,
        whole_layers: bool = False,
        keeps_scores: bool = False,
        alternate_matmuls: bool = False,
    ) -> None:
        self._graph, self._usages, self._keeps_scores = graph, usages, keeps_scores
        self.reruns: list[Modes] = [0] * len(graph.nodes)
        self.dropped: dict[str, Modes] = defaultdict(int)
        self._last_read = {name: at for at, node in enumerate(graph.nodes) for name in node.inputs}
        self._last_read.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
        self._kept: set[str] = set()
        self._weights = {name for name, tensor in graph.tensors.items() if tensor.parameter}
        for node, usage in zip(graph.nodes, usages, strict=True):
            self._kept.update(node.inputs[position] for position in usage.kept.inputs)
            self._kept.update(node.results if usage.kept.output else ())
            if node.inputs and self._weights.issuperset(node.inputs):
                self._weights.update(node.results)
        for layer in layers:
            everything = range(layer.start, layer.end)
            cheap = (
                self._all_but_alternate(everything)
                if alternate_matmuls
                else self._cheap(everything)
            )
            self._rerun(layer, cheap, SELECTIVE, to_the_end=False)
            self._rerun(layer, everything, FULL, to_the_end=whole_layers)

    def _cheap(self, numbers: range) -> list[int]:
        """The operators that are quick, and need nothing that isn't there in any case."""
        nodes = self._graph.nodes
        missing = {name for at in numbers for name in nodes[at].results} - self._kept
        cheap = []
        for at in numbers:
            if self._is_quick(nodes[at]) and missing.isdisjoint(nodes[at].inputs):
                cheap.append(at)
                missing.difference_update(nodes[at].results)
        return cheap

    def _all_but_alternate(self, numbers: range) -> list[int]:
        """All but attention, and the first matmul with a weight, the third, and so on."""
        nodes = self._graph.nodes
        slow = [at for at in numbers if not self._is_quick(nodes[at])]
        matmuls = [at for at in slow if type(nodes[at].info) is MatMul]
        return sorted({*numbers}.difference(slow).union(matmuls[1::2]))

    def _is_quick(self, node: Node) -> bool:
        if isinstance(node.info, Contraction):
            return self._weights.isdisjoint(node.inputs)
        if isinstance(node.info, Attention):
            return self._keeps_scores
        is_slow = node.info.type in FUSED_MATMULS or isinstance(node.info, Unknown)
        return node.info.built_in and not is_slow

    def _rerun(self, layer: Block, allowed: Sequence[int], mode: Modes, to_the_end: bool) -> None:
        """What later blocks read is kept in any case."""
        needed: set[str] = set()
        for at in reversed(allowed):
            node = self._graph.nodes[at]
            inside = [name for name in node.results if self._last_read.get(name, at) < layer.end]
            is_wanted = any(name in self._kept or name in needed for name in inside)
            if is_wanted or (to_the_end and self._usages[at].gradients):
                self.reruns[at] |= mode
                needed.update(node.inputs)
                for name in inside:
                    self.dropped[name] |= mode


def logits(graph: Graph) -> list[str]:
    """The tensors from the output head's matmul to the loss, if they can be made a few rows at a
    time: nothing else reads them, and each row comes from one row before it.
    """
    loss = graph.nodes[-1]
    readers = [name for node in graph.nodes for name in node.inputs] + graph.outputs
    makers = {node.name: node for node in graph.nodes}
    chain, name = [], loss.inputs[0] if isinstance(loss.info, CrossEntropy) else ""
    while (node := makers.get(name)) and readers.count(name) == 1:
        chain.append(name)
        info, (first, *others) = node.info, node.info.inputs
        if type(info) is MatMul and not info.transpose_a and len(others[0]) == 2:
            return chain[::-1]
        merges_rows = info.type == "Reshape" and 1 < len(info.outputs[0]) <= len(first)
        merges_rows = merges_rows and info.outputs[0][-1] == first[-1]
        by_element = (
            info.elementwise and first == info.outputs[0] and all(len(x) < 2 for x in others)
        )
        if not (merges_rows or by_element):
            break
        name = node.inputs[0]
    return []
