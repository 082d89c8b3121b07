"""Pair a plan's operators with the calls of a traced model, or name the first difference.

Both are walked back from their outputs. Parameters must have the same names; operators need not.
Changes of precision and dropout may differ, since the plan's types rule, and since a model has
dropout only while it trains. So may the zeroing of padded tokens, which only some calls ask for.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.graph.linears import adapter_half
from shardplan.graph.parts import Node
from shardplan.graph.rewrites.adapters import SCALING
from shardplan.hardware.dtypes import is_float
from shardplan.importers.tracing.assembly import is_folded
from shardplan.importers.tracing.rewrites.views import uncast
from shardplan.importers.tracing.values import Call, Origin, Value
from shardplan.layout.layout import Shape, at_end
from shardplan.operators.info import OperatorInfo

_SYNONYMS = {"BatchMatMul": "MatMul", "BiasAdd": "Add", "EmbeddingLookup": "Embedding"}
_SYNONYMS |= {"RealDiv": "Div", "Select": "Where", "Conv1D": "Conv", "Conv2D": "Conv"}
_COMMUTATIVE = ("Add", "Mul", "Maximum", "Minimum")
# How far back to look, to tell the two operands of a sum apart.
_LOOK_BACK = 4
_PLAN_WHAT_RUNS = "plan the model and the shapes that will run"


class MismatchError(ShardplanError):
    """A plan was made for something else."""

    def __init__(self, difference: str, remedy: str = _PLAN_WHAT_RUNS) -> None:
        super().__init__(f"{difference}; {remedy}")


@dataclass
class Match:
    """The keys are the plan's names. An operator with no call passes its input on, or is idle."""

    values: dict[str, Value] = field(default_factory=dict)  # after any dropout or padding mask
    calls: dict[str, Call] = field(default_factory=dict)
    # For each input of a call, the operator's input that it is, or None if the plan lacks it.
    operands: dict[str, list[int | None]] = field(default_factory=dict)
    # Those that the model applies to a result and the plan lacks, in running order.
    dropouts: dict[str, list[Call]] = field(default_factory=dict)


def check_parameters(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Refuse a model whose parameters have other names or shapes than the plan's."""
    planned = {name: each.shape for name, each in graph.tensors.items() if each.parameter}
    for name, shape in planned.items():
        if name not in shapes:
            remedy = _remedy_for_lacking(name, planned, shapes)
            raise MismatchError(f"the plan has a parameter {name}, which the model lacks", remedy)
        if tuple(shapes[name]) != shape:
            raise MismatchError(
                f"parameter {name} has shape {tuple(shapes[name])}, but {shape} in the plan"
            )
    for name, shape in shapes.items():
        if name not in planned and 0 not in shape:
            raise MismatchError(f"the model has a parameter {name}, which the plan lacks")


def _remedy_for_lacking(name: str, planned: Iterable[str], present: Iterable[str]) -> str:
    """Say what to do about a parameter that is among the `planned` and not the `present`."""

    def wraps_a_language_model(names: Iterable[str]) -> bool:
        return any("language_model" in each.split(".") for each in names)

    if wraps_a_language_model(planned) and not wraps_a_language_model(present):
        return "load the model with AutoModelForImageTextToText, or plan its text_config alone"
    if adapter_half(name):
        return "plan only the layers that have adapters, as in --lora R:q_proj,v_proj for rank R"
    return _PLAN_WHAT_RUNS


def match(graph: Graph, outputs: Sequence[str], values: Sequence[Value]) -> Match:
    """Pair a graph with a model. `values` are the model's counterparts of the `outputs`."""
    if len(outputs) != len(values):
        raise MismatchError(f"the model has {len(values)} outputs, but {len(outputs)} in the plan")
    matcher = _Matcher(graph)
    waiting = list(zip(outputs, values, strict=True))
    while waiting:
        waiting += matcher.pair(*waiting.pop())
    if matcher.differences:
        raise MismatchError(min(matcher.differences)[1])
    return matcher.matched


def _is_optional(info: OperatorInfo) -> bool:
    retypes = info.type == "Cast" and is_float(info.dtypes[0]) and is_float(info.output_dtypes[0])
    return retypes or info.type == "Dropout"


def _is_extra(value: Value, planned: OperatorInfo) -> bool:
    """Whether it is dropout, or a product with a padding mask, where the plan has neither."""
    masks = [(x.origin, x.shape[-1:]) for x in value.inputs[1:]]
    is_mask = value.type == "Mul" and masks == [(Origin.INDICES, (1,))]
    return value.type != planned.type and (is_mask or value.type == "Dropout")


def _kind(info: OperatorInfo) -> str:
    return _SYNONYMS.get(info.type, getattr(info, "label", info.type))


def _described(value: Value) -> str:
    if value.call:
        return f"{_kind(value.info)}{f' in {value.call.scope}' if value.call.scope else ''}"
    return f"{'parameter' if value.parameter else 'input'} {value.name}"


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.matched = graph, Match()
        self._producers = {name: node for node in graph.nodes for name in node.results}
        self._order = {name: number for number, name in enumerate(graph.tensors)}
        self.differences: list[tuple[int, str]] = []

    def pair(self, name: str, value: Value) -> list[tuple[str, Value]]:
        """Record that a tensor is this value. Returns the pairs that follow from it."""
        node = self._producers.get(name)
        # The model's own dropout is matched. A Cast never is: it runs as the plan states it.
        is_dropout = node and node.info.type == "Dropout" == uncast(value).type
        if node and _is_optional(node.info) and not is_dropout:
            return [(node.inputs[0], value)]
        if node and node.name.endswith(SCALING) and uncast(value).type != "Mul":  # by 1
            return [(node.inputs[0], value)]
        if not (node and node.info.type == "Cast"):
            value = uncast(value)
        if name in self.matched.values:
            if self.matched.values[name] is not value:
                self._differ(name, f"{name} is one tensor in the plan, but two in the model")
            return []
        self.matched.values[name] = value
        while node and value.call and _is_extra(value, node.info):
            self.matched.dropouts.setdefault(name, []).insert(0, value.call)
            value = uncast(value.inputs[0])
        if difference := self._difference(name, value):
            self._differ(name, difference)
            if not (node and value.call and len(node.inputs) == len(value.inputs)):
                return []  # otherwise go on, since an earlier difference may be the cause
        if node is None or value.call is None or node.name in self.matched.calls:
            return []
        operands = self._operands(node, value.call)
        self.matched.calls[node.name], self.matched.operands[node.name] = value.call, operands
        return [
            (node.inputs[position], each)
            for position, each in zip(operands, value.inputs, strict=True)
            if position is not None
        ]

    def _differ(self, name: str, difference: str) -> None:
        self.differences.append((self._order[name], difference))

    def _difference(self, name: str, value: Value) -> str | None:
        tensor, node = self._graph.tensors[name], self._producers.get(name)
        if node:
            same = value.call and _kind(node.info) == _kind(value.info)
            same = same and node.results[value.index :][:1] == (name,)
            planned = _kind(node.info)
        elif tensor.parameter:
            same, planned = value.parameter and value.name == name, "a parameter"
        else:
            same, planned = value.origin != Origin.LIVE or not value.call, "an input"
            same = same and not value.parameter
        if not same:
            return f"{name} is {planned} in the plan, but the model has {_described(value)} there"
        if at_end(value.shape) != at_end(tensor.shape):
            return f"{name} has shape {value.shape}, but {tensor.shape} in the plan"
        if node and _factors(node.info) != _factors(value.info):
            return f"{name} is {value.info}, but {node.info} in the plan"
        return None

    def _operands(self, node: Node, call: Call) -> list[int | None]:
        """Masks and tables are made where they are read, so only the others are paired."""
        tensors = self._graph.tensors
        planned = [i for i, name in enumerate(node.inputs) if not tensors[name].constant]
        traced = [i for i, each in enumerate(call.inputs) if not is_folded(each, call)]
        if len(planned) != len(traced):  # a graph may take as an input what a model makes itself
            shorter = min(len(node.inputs), len(call.inputs))
            given = (i for i in range(shorter) if i in planned)
            extra = [i for i in traced if i not in planned and call.inputs[i].origin == Origin.LIVE]
            if extra or max(planned, default=0) >= shorter:
                counts = f"{len(traced)} tensors, but {len(planned)} in the plan"
                self._differ(node.name, f"{node.name} reads {counts}")
            planned = traced = list(given)
        elif len(planned) == 2 and _kind(node.info) in _COMMUTATIVE:
            names, values = [node.inputs[i] for i in planned], [call.inputs[i] for i in traced]
            if self._likeness(names[::-1], values) > self._likeness(names, values):
                planned.reverse()
        positions = dict(zip(traced, planned, strict=True))
        return [positions.get(index) for index in range(len(call.inputs))]

    def _likeness(self, names: Sequence[str], values: Sequence[Value], depth: int = 0) -> float:
        """Agreement near the operator counts for most. Ties leave the operands in their order."""
        total = 0.0
        for name, value in zip(names, values, strict=False):
            while (node := self._producers.get(name)) and _is_optional(node.info):
                name = node.inputs[0]
            while value.call and _is_optional(value.info):
                value = value.inputs[0]
            if self._difference(name, value) is None:
                total += 1
                if node and depth < _LOOK_BACK:
                    total += self._likeness(node.inputs, value.inputs, depth + 1) / 4
        return total


def _factors(info: OperatorInfo) -> object:
    """Return what two operators must agree on for a strategy to mean the same."""
    by_mode = info.type.startswith(("BatchNorm", "Embedding"))  # training or not, sparse or not
    factors = [(int(each.size), by_mode or each.kind) for each in info.rule.factors]
    return factors, info.rule.inputs if _kind(info) == "MatMul" else info.rule.outputs
