"""A graph in a plan's compute type, with float32 left where the model needs it.

The rule is `torch.autocast`'s. Matmuls give the compute type. The operators on autocast's float32
list give float32, and so do those that the model marks. Any other operator gives the widest type
that it reads, so float32 spreads from inputs, buffers and parameters as far as the next matmul.

It is narrower than autocast in the parts that every network has, which would otherwise put each
residual stream in float32: embeddings and biases take the compute type, and a norm takes its first
operand's. It is wider on the way to an operator that magnifies rounding errors, such as a sine or a
router's choice. No type is ever made wider than the model has it.

The result states all this in its types and in Cast operators, so that a plan prices the bytes that
an exporter moves.
"""

import math
from collections import defaultdict
from enum import Enum, auto
from typing import Any

from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Node
from shardplan.graph.precision_classes import (
    AUTOCAST_FLOAT32,
    COPYING,
    FUSED_MATMULS,
    LOOKUPS,
    MAGNIFYING,
    ROUTING,
    WIDEN_THEMSELVES,
)
from shardplan.graph.writing import to_document
from shardplan.hardware.dtypes import element_bytes, is_float
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.elementwise import Elementwise

FLOAT32 = "float32"

# How many of their first operands must have the operator's type. The others, such as masks, tables
# and statistics, may have any.
_TYPED_OPERANDS = dict.fromkeys((*WIDEN_THEMSELVES, *ROUTING), 1)
_TYPED_OPERANDS |= dict.fromkeys(("Attention", "GatedDeltaRule", "Mamba2"), 3)
_SUMS = ("Add", "AddN", "BiasAdd")


class _Need(Enum):
    """The type in which an operator must get an operand that the model has in float32."""

    WIDE = auto()
    NARROW = auto()
    EITHER = auto()


def in_compute_type(graph: Graph, dtype: str) -> Graph:
    """The same graph as it runs in `dtype`. Doing this again changes nothing."""
    document = to_document(graph, lambda old: dtype if is_float(old) else old)
    sources = (graph.tensors[name].dtype for name in document["tensors"])
    stated = (
        old for node in graph.nodes if _states_a_type(node) for old in node.info.output_dtypes
    )
    if _is_wide(dtype) or not any(map(_is_wide, (*sources, *stated))):
        return from_document(document)
    return _Rewriter(graph, _Types(graph), dtype).rewritten(document)


def _is_wide(dtype: str) -> bool:
    return is_float(dtype) and element_bytes(dtype) >= element_bytes(FLOAT32)


def _states_a_type(node: Node) -> bool:
    """Whether its results have a type of their own, and not their operands'."""
    return hasattr(node.info, "to") or not any(map(is_float, node.info.dtypes)) or _is_unknown(node)


def _is_unknown(node: Node) -> bool:
    return node.info.type == "Unknown"


def _may_narrow(node: Node) -> bool:
    """Whether the model runs it in float32 or wider."""
    result, operands = node.info.output_dtypes[0], node.info.dtypes
    if is_float(result) and node.info.type != "CrossEntropy":
        return _is_wide(result)
    return any(map(_is_wide, operands))


class _Types:
    """Decides which operators, and which of the graph's sources, are `wide`: in float32."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        # Parameters, and what is made from parameters and constants alone.
        self._weights = {name for name, tensor in graph.tensors.items() if tensor.parameter}
        # The other tensors that depend on a parameter.
        self._activations: set[str] = set()
        self._makers = {name: node for node in graph.nodes for name in node.results}
        for node in graph.nodes:
            self._classify(node)
        self.wide = self._needed_in_float32()
        # The tensors that make their readers float32.
        self._carrying = {
            name
            for name, tensor in graph.tensors.items()
            if _is_wide(tensor.dtype) and name not in self._makers
        }
        # The operators that are float32 only because they are on autocast's list.
        self._only_listed: set[str] = set()
        self._promote()
        self._follow_readers()

    def _classify(self, node: Node) -> None:
        for position, name in enumerate(node.inputs):
            self._readers[name].append((node, position))
        varying = [name for name in node.inputs if not self._graph.tensors[name].constant]
        if varying and self._weights.issuperset(varying):
            self._weights.update(node.results)
        elif any(name in self._weights or name in self._activations for name in varying):
            self._activations.update(node.results)

    def _is_matmul(self, node: Node) -> bool:
        """An outer product sums nothing. An unknown operator is one if it reads a weight matrix."""
        info = node.info
        if isinstance(info, Contraction):
            return math.prod(info.rule.sizes[each] for each in info.matmul_factors()[2]) > 1
        if _is_unknown(node) or not info.built_in:
            operands = zip(node.inputs, info.inputs, strict=True)
            return any(name in self._weights and len(shape) > 1 for name, shape in operands)
        return info.type in FUSED_MATMULS

    def _needed_in_float32(self) -> set[str]:
        """The operators that the model keeps in float32, and those that lead to a magnifying one.

        The way back from such an operator ends at a matmul, and where activations meet or part.
        So it never spreads along a residual stream.
        """
        graph = self._graph
        asked = {node.name for node in graph.nodes if node.name in graph._float32}
        wide, precise = set(), set[str]()
        for node in filter(_may_narrow, reversed(graph.nodes)):
            info = node.info
            activations = self._activations.intersection(self._floats(node))
            if node.name in asked and info.type not in WIDEN_THEMSELVES:
                wide.add(node.name)
            if info.type.startswith("Reduce") and not info.outputs[0]:  # a loss
                wide.add(node.name)
            if info.type not in MAGNIFYING and precise.isdisjoint(node.results):
                continue
            if self._is_matmul(node):
                if self._is_cheap(node):
                    wide.add(node.name)
                    precise.update(set(node.inputs) - activations)
            elif not (activations and info.type in ("Split", "Unstack")):
                wide.add(node.name)
                precise.update(set(node.inputs) - (activations if len(activations) > 1 else set()))
        return wide

    def _floats(self, node: Node) -> list[str]:
        return [name for name in node.inputs if is_float(self._graph.tensors[name].dtype)]

    def _is_cheap(self, matmul: Node) -> bool:
        """It reads no activation, as with positions; or it shrinks one, as a router's does."""
        pairs = zip(matmul.inputs, matmul.info.inputs, strict=True)
        sizes = [math.prod(shape) for name, shape in pairs if name in self._activations]
        return not sizes or (len(sizes) == 1 and math.prod(matmul.info.outputs[0]) < sizes[0])

    def _promote(self) -> None:
        """Carry float32 forward, as far as the next matmul."""
        graph = self._graph
        matmuls = [node for node in graph.nodes if self._is_matmul(node)]
        # A model that narrows most of its matmuls itself means every float32 that it has left.
        is_mixed = 2 * sum(map(_may_narrow, matmuls)) < len(matmuls)
        for node in filter(_may_narrow, graph.nodes):
            if self._is_promoted(node, is_mixed):
                self.wide.add(node.name)
            elif node.info.type in AUTOCAST_FLOAT32 and node.name not in self.wide:
                self.wide.add(node.name)
                self._only_listed.add(node.name)
            if node.name in self.wide or node.info.type == "CrossEntropy":
                self._carrying.update(
                    name for name in node.results if _is_wide(graph.tensors[name].dtype)
                )

    def _is_promoted(self, node: Node, is_mixed: bool) -> bool:
        info, tensors = node.info, self._graph.tensors
        if info.type in LOOKUPS and node.inputs[0] in self._weights:
            return not self._is_embedding(node)
        if self._is_matmul(node):
            return is_mixed and node.name not in self._weights
        if is_mixed or not self._floats(node):
            return True
        if info.type == "Cast" and not _is_wide(info.dtypes[0]):
            return True
        operands = node.inputs[: _TYPED_OPERANDS.get(info.type)]
        typed = [name for name in operands if not self._is_bias_or_table(name, node)]
        has_elements = any(tensors[name].shape for name in self._floats(node))
        return any(
            name in self._carrying and (tensors[name].shape or not has_elements) for name in typed
        )

    def _is_embedding(self, lookup: Node) -> bool:
        """Whether arithmetic only sums or scales its rows. Otherwise they are coefficients."""
        waiting = list(lookup.results)
        while waiting:
            for reader, _ in self._readers[waiting.pop()]:
                if reader.info.type in COPYING:
                    waiting += reader.results
                elif isinstance(reader.info, Elementwise) and (
                    reader.name in self._graph._float32 or reader.info.type not in (*_SUMS, "Mul")
                ):
                    return False
        return True

    def _is_bias_or_table(self, name: str, reader: Node) -> bool:
        """Whether it is a matmul's bias, or an embedding with no lookup, like a class token.

        One that goes straight into an exponential or the like is neither, as with Mamba's step.
        """
        tensor, type = self._graph.tensors[self._copied(name)], reader.info.type
        if not tensor.parameter or type not in (*_SUMS, "Concat"):
            return False
        for later, _ in self._readers[reader.name]:
            if isinstance(later.info, Elementwise) and later.info.type in AUTOCAST_FLOAT32:
                return False
        if type == "Concat" or sum(size != 1 for size in tensor.shape) > 1:
            return reader.name not in self._weights
        makers = (self._makers.get(self._copied(each)) for each in reader.inputs)
        return any(maker is not None and self._is_matmul(maker) for maker in makers)

    def _copied(self, name: str) -> str:
        """The tensor that a chain of reshapes, slices and other copies starts from."""
        while (maker := self._makers.get(name)) and maker.info.type in COPYING:
            if maker.info.type in (*LOOKUPS, "Concat"):
                break
            name = maker.inputs[0]
        return name

    def _follow_readers(self) -> None:
        """Widen the weights that a reader needs wide, and narrow what would be rounded at once.

        A copy loses nothing by that. Nor does one kernel with narrow operands, such as a softmax
        between two matmuls, since it computes in float32 inside.
        """
        graph, outputs = self._graph, set(self._graph.outputs)
        for node in filter(_may_narrow, reversed(graph.nodes)):
            needs = {each for name in node.results for each in self.needs_of(name)}
            is_copy = node.info.type in COPYING
            if node.name in self._weights and not self._is_matmul(node):
                if _Need.WIDE in needs:
                    self.wide.add(node.name)
                elif is_copy and outputs.isdisjoint(node.results):
                    self.wide.discard(node.name)
            is_rounded = needs == {_Need.NARROW} and outputs.isdisjoint(node.results)
            if is_rounded and (is_copy or node.name in self._only_listed):
                self.wide.discard(node.name)
        for name, tensor in graph.tensors.items():
            if name not in self._makers and _is_wide(tensor.dtype):
                needs = set(self.needs_of(name))
                if (_Need.WIDE in needs) if tensor.parameter else (needs != {_Need.NARROW}):
                    self.wide.add(name)

    def needs_of(self, name: str) -> list[_Need]:
        """What each of a tensor's readers needs."""
        return [self.need(node, position) for node, position in self._readers[name]]

    def need(self, node: Node, position: int) -> _Need:
        """What an operator needs of the operand at this position."""
        info = node.info
        if node.name in self.wide:
            return _Need.WIDE
        if not _may_narrow(node):  # the model itself gives float32 to a narrow operator
            return _Need.NARROW if info.type == "Cast" else _Need.WIDE
        if position >= _TYPED_OPERANDS.get(info.type, len(node.inputs)):
            return _Need.EITHER
        if isinstance(info, Elementwise) and info.outputs[0] and not info.inputs[position]:
            # A scalar doesn't widen the result, so a learned one can stay float32 for nothing.
            return _Need.WIDE if node.inputs[position] in self._weights else _Need.EITHER
        return _Need.NARROW


class _Rewriter:
    """Builds the graph again in the chosen types. A tensor's readers share one Cast of it."""

    def __init__(self, graph: Graph, types: _Types, narrow: str) -> None:
        self._old, self._types, self._narrow = graph, types, narrow
        self._new, self._casts = Graph(), dict[str, str]()

    def rewritten(self, document: dict[str, Any]) -> Graph:
        """`document` is the old graph's, with every float in the narrow type."""
        for name in self._types.wide.intersection(document["tensors"]):
            document["tensors"][name]["dtype"] = FLOAT32
        self._new = from_document(document | {"nodes": [], "outputs": [], "primitives": []})
        for node in self._old.nodes:
            self._add(node)
        self._new.output(*self._old.outputs)
        self._new._primitives, self._new._float32 = self._old._primitives, self._old._float32
        return self._new

    def _add(self, node: Node) -> None:
        def retyped(dtype: str) -> str:
            if not is_float(dtype):
                return dtype
            stays = node.name in self._types.wide or not _may_narrow(node)
            return FLOAT32 if stays and _is_wide(dtype) else self._narrow

        attributes = dict(node.info.attributes)
        if hasattr(node.info, "to"):
            attributes["to"] = retyped(node.info.output_dtypes[0])
        if _is_unknown(node):
            attributes["output_types"] = list(map(retyped, node.info.output_dtypes))
        operands = [self._operand(node, position) for position in range(len(node.inputs))]
        self._new.op(node.info.type, *operands, name=node.name, **attributes)

    def _operand(self, node: Node, position: int) -> str:
        name, need = node.inputs[position], self._types.need(node, position)
        if node.info.type == "Cast" or not _is_wide(node.info.dtypes[position]):
            return name
        if need is _Need.EITHER:
            return name
        # Several readers share a Cast, so that their gradients are summed before they are rounded.
        is_only_reader = self._types.needs_of(name).count(_Need.WIDE) == 1
        if need is _Need.WIDE and is_only_reader and self._widens_it(node):
            return name
        return self._in_type(name, FLOAT32 if need is _Need.WIDE else self._narrow)

    def _widens_it(self, node: Node) -> bool:
        """Whether an operator widens narrow operands itself, as arithmetic on two types does."""
        operands = [self._new.tensors[name] for name in node.inputs]
        has_wide = any(each.shape and _is_wide(each.dtype) for each in operands)
        return has_wide and isinstance(node.info, Elementwise)

    def _in_type(self, name: str, dtype: str) -> str:
        """Each reader makes a constant for itself, so that needs no operator."""
        tensor = self._new.tensors[name]
        if tensor.dtype == dtype:
            return name
        if name not in self._casts:
            cast = f"{name}.to_{dtype}"
            while cast in self._old.tensors:
                cast += "_"
            if tensor.constant:
                self._new.constant(cast, tensor.shape, dtype)
            else:
                self._new.op("Cast", name, name=cast, to=dtype)
            self._casts[name] = cast
        return self._casts[name]
