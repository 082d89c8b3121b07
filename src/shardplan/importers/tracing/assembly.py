"""The graph of the calls that a model's outputs need, under the user's names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from shardplan.errors import ShardplanError, first_few, warn
from shardplan.graph.graph import Graph
from shardplan.graph.usage import with_gradients
from shardplan.importers.tracing.values import Call, Origin, Value, is_weight

# The operators that a module is named for, when it holds others too.
_PRINCIPALS = re.compile(
    r".*MatMul|Conv.*|Embedding.*|.*Attention|.*Norm|Einsum|GatedDeltaRule|Mamba2|Indexer"
)
_WORDS = {"BiasAdd": "add_bias", "RotaryEmbedding": "rotary", "CrossEntropy": "loss"}
_WORDS |= {"PartialRotary": "rotary", "ExpandKV": "expand"}
_READ_MASKS_OR_TABLES = ("Attention", "RotaryEmbedding", "PartialRotary")


def assemble(name: str, sources: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """`sources` are the parameters and inputs. Every parameter counts, read or not."""
    outputs = planned_outputs(outputs)
    calls = needed_calls(outputs)
    if not calls:
        raise ShardplanError(f"{name} computes nothing from its inputs; there is nothing to plan")
    inputs = [each for each in sources if not each.parameter and each.origin != Origin.CONSTANT]
    ids = [each for each in inputs[:1] if each.rank == 2 and each.origin == Origin.INDICES]
    assembly = _Assembly(Graph(name, tokens=math.prod(ids[0].shape) if ids else None))
    for source in dict.fromkeys(sources):
        if source.origin != Origin.CONSTANT and 0 not in source.shape:
            assembly.tensor(source, "")
    for call, wanted in zip(calls, _names(calls, assembly.graph.tensors), strict=True):
        assembly.add(call, wanted)
    assembly.graph.output(*(assembly.tensor(each, "") for each in outputs))
    _warn_of_lost_gradients(assembly.graph)
    return assembly.graph


def _warn_of_lost_gradients(graph: Graph) -> None:
    """A custom backward pass is not traced, so a straight-through estimator stops gradients."""
    read = {name for node in graph.nodes for name in node.inputs}
    trained = [t.name for t in graph.tensors.values() if t.parameter and t.requires_grad]
    reached = with_gradients(graph, trained)
    if lost := [name for name in trained if name in read and name not in reached]:
        warn(
            f"no gradient reaches {first_few(lost)},"
            " so the plan doesn't train them; if it should, write any custom backward pass as"
            " x + stop_gradient(f(x) - x), or return a loss that depends on them"
        )


def planned_outputs(outputs: Sequence[Value]) -> list[Value]:
    """Beside a loss, the logits that it was made from get no gradient of their own."""
    live = [each for each in outputs if each.origin != Origin.CONSTANT]
    losses = [each for each in live if not each.shape and each.requires_grad]
    behind = set(needed_calls(losses))
    return [each for each in dict.fromkeys(live) if each in losses or each.call not in behind]


def is_folded(value: Value, reader: Call) -> bool:
    """Masks and tables made from integer inputs are folded too, or they would tie all layers."""
    if value.stored:  # a weight stays, with the operators that unpack it
        unpacks = all(each.origin == Origin.CONSTANT for each in reader.inputs)
        return not (unpacks or is_weight(value, reader))
    if value.origin != Origin.INDICES or all(each.origin != Origin.LIVE for each in reader.inputs):
        return value.origin == Origin.CONSTANT
    masks = reader.info.elementwise or reader.info.type in _READ_MASKS_OR_TABLES
    return masks and value.call is not None


def needed_calls(outputs: Sequence[Value]) -> list[Call]:
    """List the calls that these outputs depend on, in the order that they were made."""
    needed: set[Call] = set()
    waiting = list(outputs)
    while waiting:
        if (call := waiting.pop().call) and call not in needed:
            needed.add(call)
            waiting += (each for each in call.inputs if not is_folded(each, call))
    return sorted(needed, key=lambda call: call.order)


def _names(calls: Sequence[Call], taken: Container[str]) -> list[str]:
    """A scope's name goes to its only principal call, or a leaf's only one. Others add a type."""
    members: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        members[call.scope or ""].append(call)
    names, parents = {}, {scope.rpartition(".")[0] for scope in members}
    for scope, scoped in members.items():
        principal = [call for call in scoped if _PRINCIPALS.fullmatch(call.info.type)]
        for call in scoped:
            type = getattr(call.info, "label", call.info.type).rpartition(".")[2]
            word = _WORDS.get(type, type.lower())
            alone = [call] == principal or ([call] == scoped and scope not in parents)
            alone = alone and scope not in taken
            names[call] = (scope if alone else scope and f"{scope}.{word}") or word
    return [names[call] for call in calls]


class _Assembly:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._names: dict[tuple[Call | Value, int], str] = {}
        self._uses: Counter[str] = Counter()

    def _unique(self, wanted: str) -> str:
        name = wanted = "".join(c if c.isprintable() else "_" for c in wanted) or "tensor"
        while name in self.graph.tensors:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        return name

    def tensor(self, value: Value, reader: str, *, folded: bool = False) -> str:
        """Return a value's name in the graph. A source is added when it is first asked for."""
        key = (value, 0) if folded or not value.call else (value.call, value.index)
        if key not in self._names:
            name = self._names[key] = self._unique(value.name or f"{reader}.constant")
            if folded:
                self.graph.constant(name, value.shape, value.dtype)
            else:
                add = self.graph.parameter if value.parameter else self.graph.input
                add(name, value.shape, value.dtype, requires_grad=value.requires_grad)
        return self._names[key]

    def add(self, call: Call, wanted: str) -> None:
        inputs = [self.tensor(each, wanted, folded=is_folded(each, call)) for each in call.inputs]
        self.graph.op(call.info.type, *inputs, name=self._unique(wanted), **call.info.attributes)
        if call.keeps_float32 and "float32" in (*call.info.dtypes, *call.info.output_dtypes):
            self.graph._float32.add(self.graph.nodes[-1].name)
        for index, name in enumerate(self.graph.nodes[-1].results):
            self._names[call, index] = name
