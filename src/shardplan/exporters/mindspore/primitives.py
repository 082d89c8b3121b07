"""The primitives that MindSpore finds in a net, worked out from its plan alone.

The importer keeps rows apart where a layer flattens them, so those reshapes are put back here.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.errors import ShardplanError, first_few
from shardplan.exporters.mindspore.limits import relaid
from shardplan.graph.graph import Graph, Node
from shardplan.layout.layout import Layout, Shape
from shardplan.planner.itinerary import Itinerary, PlannedOperator
from shardplan.planner.targets.mindspore import OPERATOR_NAME, in_numbered_order

# The operators that a primitive is imported as, where they have another name.
_IMPORTED_AS = """BiasAdd:Add Conv2D:Conv Divs:Div Gather:Embedding MaskedFill:Where
MatMul:BatchMatMul Mean:ReduceMean Muls:Mul RealDiv:Div Select:Where StridedSlice:Slice
Sum:ReduceSum""".lower().split()
# A number that they read is a tensor with no dimensions.
_BINARY = "Add AddExt Div MaskedFill Maximum Minimum Mul Pow RealDiv Select Sub SubExt".split()


@dataclass(eq=False)
class Primitive:
    """`node` is the plan's operator. A reshape has none, and follows its neighbours."""

    scope: str
    type: str
    operands: list[tuple[Shape, Layout]]
    node: Node | None
    makers: list["Primitive"]


class _Made(NamedTuple):
    """A tensor before any reshapes, and the scope of the last of those."""

    source: str
    shape: Shape
    makers: tuple[Primitive, ...]
    scope: str


def primitives(itinerary: Itinerary, training: bool) -> dict[str, Primitive]:
    """By the names that they get in a process that has compiled nothing else."""
    _check_names(itinerary.graph)
    net = _Net(itinerary)
    outputs = [each for name in itinerary.graph.outputs for each in net.read(name)]
    counts: Counter[str] = Counter()
    found = {}
    for each in in_numbered_order(outputs, lambda own: own.makers, training):
        stem = f"{each.scope}/{each.type}"
        found[f"{stem}-op{counts[stem]}"] = each
        counts[stem] += 1
    return found


def _check_names(graph: Graph) -> None:
    """Refuse a graph in which the importer has merged primitives, reshapes aside."""
    if not all(node.name.startswith("Default/") for node in graph.nodes):
        raise ShardplanError(
            "the file needs MindSpore's names for the operators; plan the net's .mindir file"
        )
    merged: list[str] = []
    numbers: dict[str, list[int]] = defaultdict(list)
    for node in (each for each in graph.nodes if each.info.type != "Reshape"):
        if name := OPERATOR_NAME.fullmatch(node.name):
            own = numbers[name[1]]
            own.append(int(name[3]))
            plain, type = re.sub("(Ext|Tensor)$", "", name[2]).lower(), node.info.type.lower()
            same = type in (plain, "unknown") or f"{plain}:{type}" in _IMPORTED_AS
            took_a_transpose = name[2] == "MatMulExt" and node.info.attributes
            if same and not took_a_transpose and own[-1] - own[0] < len(own):
                continue
        merged.append(node.name)
    if merged:
        raise ShardplanError(
            f"the plan has merged other primitives into {first_few(merged)}, and the file needs"
            " an entry for each; apply the plan with shardplan.to_mindspore"
        )


class _Net:
    def __init__(self, itinerary: Itinerary) -> None:
        self._tensors, self._sizes = itinerary.graph.tensors, itinerary.mesh.sizes
        self._whole = Layout.replicated(len(self._sizes))
        self._made = {name: _Made(name, x.shape, (), "") for name, x in self._tensors.items()}
        self._reshapes: dict[tuple[str, Shape, str], Primitive] = {}
        for operator in itinerary.operators.values():
            node, scope = operator.node, operator.node.name.rpartition("/")[0]
            if node.info.type == "Reshape":
                self._made[node.name] = self._made[node.inputs[0]]._replace(scope=scope)
            else:
                self._add(operator, scope)

    def read(self, name: str, shape: Shape | None = None, scope: str = "") -> list[Primitive]:
        """What makes a tensor, in the shape that a reader in this scope takes."""
        made, own = self._made[name], self._tensors[name].shape
        if made.shape == (shape or own):
            return list(made.makers)
        scope = made.scope if shape in (None, own) else scope
        reshape = Primitive(scope, "Reshape", [(made.shape, self._whole)], None, list(made.makers))
        return [self._reshapes.setdefault((made.source, shape or own, scope), reshape)]

    def _add(self, operator: PlannedOperator, scope: str) -> None:
        node, info = operator.node, operator.node.info
        type = node.name.rpartition("/")[2].rpartition("-")[0]
        shapes, results = list(info.inputs), list(info.outputs)
        looks_up = type == "Gather" and scope.endswith("-Embedding")
        if type == "BiasAdd" or looks_up:
            shapes[1] = (math.prod(shapes[1]),)
        if type == "MatMul" or type == info.type == "BiasAdd":
            shapes[0], results[0] = _as_matrix(shapes[0]), _as_matrix(results[0])
        elif looks_up:
            results[0] = _as_matrix(results[0])
        operands = [
            (new, relaid(read.layout, old, new, self._sizes))
            for old, new, read in zip(info.inputs, shapes, operator.reads, strict=True)
        ]
        for position, number in enumerate(info.attributes.get("scalars", ())):
            if number is not None and type in _BINARY:
                operands.insert(position, ((), self._whole))
        reads = [self.read(*each, scope) for each in zip(node.inputs, shapes, strict=True)]
        if type == "MaskedFill":  # Where has the tensor last
            operands, reads = [operands[-1], *operands[:-1]], [reads[-1], *reads[:-1]]
        made = Primitive(scope, type, operands, node, [maker for own in reads for maker in own])
        for name, shape in zip(node.results, results, strict=True):
            self._made[name] = _Made(name, shape, (made,), scope)


def _as_matrix(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]
