"""Sort a graph's operators and tensors into kinds, which share their options and their prices."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from shardplan.graph.graph import Graph
from shardplan.graph.layers import Block
from shardplan.graph.parts import Node
from shardplan.graph.recomputation import FULL, Recomputation, logits
from shardplan.graph.slots import SlotMap
from shardplan.graph.usage import shared_experts, usages
from shardplan.layout.arrangements import plain_slots
from shardplan.layout.layout import Shape
from shardplan.operators.families.routing import Combine
from shardplan.operators.registry import build
from shardplan.operators.work import Usage
from shardplan.request.parameters import in_fp8, is_sparse_lookup, storages
from shardplan.request.pins import Pins
from shardplan.request.precision import Storage
from shardplan.request.request import Request
from shardplan.step.kinds import Kinds, OperatorKind, Port, TensorKind
from shardplan.step.written_out import form_of, is_adapters_first_half

T = TypeVar("T", bound=Hashable)


def numbered(values: Iterable[T]) -> tuple[list[T], list[int]]:
    """The distinct values in order of appearance, and each value's number among them."""
    numbers: dict[T, int] = {}
    each = [numbers.setdefault(value, len(numbers)) for value in values]
    return list(numbers), each


def with_callers(graph: Graph) -> list[Node]:
    """A graph's operators, then the caller's read of each output as one more, with no result."""
    outputs = (graph.tensors[name] for name in graph.outputs)
    reads = ((t.name, build("Identity", (t.shape,), (t.dtype,), {})) for t in outputs)
    return [*graph.nodes, *(Node(name, info, (name,), ()) for name, info in reads)]


def caller_of(caller: OperatorKind, shape: Shape, uneven: bool) -> OperatorKind:
    """A caller that takes an output of this shape."""
    slots = plain_slots(shape, uneven)
    info = replace(caller.info, inputs=(shape,))
    return caller._replace(info=info, slots=slots, roles=(None,) * len(slots))


def _without_combined_rows(node: Node, usage: Usage) -> Usage:
    """Where rows are weighted before the experts' last matmul, adding them up keeps none."""
    return _without_first_input(usage) if isinstance(node.info, Combine) else usage


def _without_first_input(usage: Usage) -> Usage:
    return replace(usage, kept=replace(usage.kept, inputs=usage.kept.inputs - {0}))


@dataclass(frozen=True)
class Classifier:
    """What a request means for each operator and tensor of a graph."""

    graph: Graph
    request: Request
    pins: Pins
    slot_map: SlotMap
    blocks: Sequence[Block]
    gradients: Collection[str]  # the tensors that have one
    fused: set[str]

    def kinds(self, operators: Sequence[Node]) -> Kinds:
        """`operators` are the graph's, with the callers."""
        callers = map(self._caller, operators[len(self.graph.nodes) :])
        operator_kinds, of_operator = numbered([*self._operators(), *callers])
        producers: dict[str, Port | None] = {}  # each parameter comes beside its first reader
        readers: dict[str, list[Port]] = defaultdict(list)
        for node, number in zip(operators, of_operator, strict=True):
            usage, reruns = operator_kinds[number].usage, operator_kinds[number].reruns
            for position in reversed(range(len(node.inputs))):
                needs = position in usage.gradients, position in usage.kept.inputs
                readers[node.inputs[position]].append(Port(number, position, *needs, reruns))
            producers.update((name, None) for name in node.inputs if name not in producers)
            producers.update((name, Port(number, at)) for at, name in enumerate(node.results))
        producers.update((name, None) for name in self.graph.tensors if name not in producers)
        tensor_kinds, of_tensor = numbered(self._tensors(producers, readers))
        by_name = dict(zip(producers, of_tensor, strict=True))
        return Kinds(operator_kinds, tensor_kinds, of_operator, by_name)

    @cached_property
    def _storages(self) -> dict[str, Storage]:
        return storages(self.graph, self.request, self.gradients)

    @cached_property
    def _usages(self) -> Sequence[Usage]:
        used = usages(self.graph, self.gradients, self.fused)
        if self.request.profile.weighs_rows_early:
            used = list(map(_without_combined_rows, self.graph.nodes, used))
        if self.request.profile.adapter_input_bytes:
            pairs = zip(map(is_adapters_first_half, self.graph.nodes), used, strict=True)
            used = [_without_first_input(own) if copies else own for copies, own in pairs]
        if self.request.fuses_operators:
            return used
        return [replace(usage, unfused=True) for usage in used]

    @cached_property
    def _recomputation(self) -> Recomputation:
        profile, may_recompute = self.request.profile, self.request.constraints.recompute != "none"
        return Recomputation(
            self.graph,
            self._usages,
            [block for block in self.blocks if block.name and may_recompute],
            whole_layers=profile.reruns_whole_layers,
            keeps_scores=bool(profile.score_passes),
            alternate_matmuls=profile.reruns_alternate_matmuls,
        )

    @cached_property
    def _logits(self) -> list[str]:
        """The tensors that a loss in chunks would hold only a chunk of, if it may be chosen."""
        request, engine = self.request, self.request.engine
        is_searched = (
            request.constraints.recompute == "auto" and engine.schedules and engine.chunks_loss
        )
        may_chunk = request.profile.chunks_loss or (
            is_searched and not request.profile.logit_copies
        )
        if not (may_chunk and self.gradients):
            return []
        names = logits(self.graph)
        return [] if any(map(self._recomputation.dropped.get, names)) else names

    def _operators(self) -> Iterator[OperatorKind]:
        graph, pins = self.graph, self.pins
        fp8 = in_fp8(graph, self.request, self._storages)
        shared = shared_experts(graph)
        profile = self.request.profile
        has_copies = bool(profile.adapter_input_bytes)
        maybe_partial: set[str] = set()
        for index, (node, usage) in enumerate(zip(graph.nodes, self._usages, strict=True)):
            takes_partial = node.info.linear and maybe_partial.issuperset(node.inputs)
            if takes_partial or any(factor.kind == "summed" for factor in node.info.rule.factors):
                maybe_partial.update(node.results)
            operands = [graph.tensors[name] for name in node.inputs]
            stored = enumerate(map(self._storages.get, node.inputs))
            reruns = self._recomputation.reruns[index]
            yield OperatorKind(
                node.info,
                usage,
                self.slot_map.slots(index),
                self.slot_map.roles(index),
                takes_partial,
                pins.operators.get(node.name),
                tuple(map(pins.tensors.get, node.results)),
                sum(math.prod(operand.shape) for operand in operands if operand.parameter),
                reruns=reruns,
                makes_logits=not reruns and node.name in self._logits[:1],
                quantized=tuple([(at, held) for at, held in stored if held and held.groups]),
                fp8=node.name in fp8,
                beside_experts=node.name in shared,
                form=form_of(graph, node, usage, has_copies) if profile.is_written_out else "",
                copies_input=has_copies and is_adapters_first_half(node),
                in_reference=self.request.objective == "dpo" and ".lora_" not in node.name,
                device_order=pins.orders.get(node.name),
            )

    def _caller(self, node: Node) -> OperatorKind:
        output = self.graph.tensors[node.name]
        usage = Usage(frozenset([0] if output.name in self.gradients else []))
        elements = math.prod(output.shape) if output.parameter else 0
        caller = OperatorKind(
            node.info, usage, (), (), parameter_elements=elements, ends_graph=True
        )
        return caller_of(caller, output.shape, self.request.allow_uneven)

    def _tensors(
        self, producers: dict[str, Port | None], readers: dict[str, list[Port]]
    ) -> Iterator[TensorKind]:
        graph = self.graph
        looked_up: Counter[str] = Counter()
        for table, ids in (node.inputs for node in graph.nodes if is_sparse_lookup(node)):
            looked_up[table] += math.prod(graph.tensors[ids].shape)
        read_as_cache = {node.inputs[at] for node in graph.nodes for at in node.info.caches}
        entries = {block.entry for block in self.blocks if self.request.offload.activations}
        for name, producer in producers.items():
            tensor = graph.tensors[name]
            yield TensorKind(
                tensor.shape,
                tensor.dtype,
                producer,
                self._storages.get(name),
                tuple(readers[name]),
                fused=name in self.fused,
                pin=None if producer or tensor.constant else self.pins.tensors.get(name),
                constant=tensor.constant,
                looked_up=looked_up[name],
                dropped=self._recomputation.dropped.get(name, 0),
                logits=name in self._logits,
                cache=name in read_as_cache and not (producer or tensor.parameter),
                offloaded=name in entries and any(port.reruns & FULL for port in readers[name]),
            )
