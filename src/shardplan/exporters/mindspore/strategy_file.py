"""A plan as the operator strategy file that MindSpore's `set_op_strategy_config` loads."""

import math
import re
import warnings
from collections import Counter
from typing import Any

from shardplan import files
from shardplan.errors import ShardplanError, first_few
from shardplan.exporters.mindspore.limits import (
    TAKE_LAYOUTS,
    check_runnable,
    finished_layouts,
    relaid,
)
from shardplan.graph.graph import Node
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout, Shape
from shardplan.planner.itinerary import Itinerary, PlannedOperator
from shardplan.planner.plan import Plan
from shardplan.planner.targets.mindspore import OPERATOR_NAME, by_stem

_SECTIONS = ("strategy", "layout_value", "out_layout_value")
# The operators that a primitive is imported as, where they have another name.
_IMPORTED_AS = """BiasAdd:Add Conv2D:Conv Divs:Div Gather:Embedding MaskedFill:Where
MatMul:BatchMatMul Mean:ReduceMean Muls:Mul RealDiv:Div Select:Where StridedSlice:Slice
Sum:ReduceSum""".lower().split()
# These take counts. MindSpore can split any other primitive only by its batch, over all devices.
_TAKE_COUNTS = """AvgPool BatchNorm BroadcastTo Concat Conv2D Dropout Gather MaskedFill MaxPool
MeanExt ReduceMax ReduceMean ReduceMin ReduceSum Select Slice Stack StridedSlice SumExt""".split()
# A number that they read is a tensor with no dimensions.
_BINARY = "Add AddExt Div MaskedFill Maximum Minimum Mul Pow RealDiv Sub SubExt".split()

_Operand = tuple[Shape, Layout]


def written(plan: Plan) -> str:
    """It has layouts, which say which device does what, for the primitives that take them."""
    itinerary = Itinerary(plan)
    check_runnable(itinerary)
    stems = {stem: own for stem, own in by_stem(itinerary.graph).items() if "/Reshape" not in stem}
    _check_names(itinerary, stems)
    counts, layouts, outputs = _fillers(itinerary), {}, {}
    mesh, finished = itinerary.mesh, finished_layouts(itinerary)
    for stem, nodes in stems.items():
        for number, node in enumerate(nodes):
            operator, key = itinerary.operators[node.name], f"{stem}-op{number}"
            operands = _operands(stem, operator, mesh)
            counts[key] = [list(layout.splits(len(s), mesh.sizes)) for s, layout in operands]
            if stem.rpartition("/")[2] not in TAKE_LAYOUTS:
                _check_counts(node, stem, counts[key], mesh)
            elif any(shape for shape, _ in operands):
                layouts[key] = {str(n): _layout(*each, mesh) for n, each in enumerate(operands)}
                if finished[node.name] != operator.outputs[0].finished():
                    outputs[key] = {"0": _scattered(node, layouts[key])}
                del counts[key]
    _warn_of_what_it_lacks(itinerary)
    strategies = {key: {"stage": 0, "parallel_strategy": own} for key, own in counts.items()}
    parts = zip(_SECTIONS, (strategies, layouts, outputs), strict=True)
    content = {f"parallel_{name}_item": part for name, part in parts}
    return files.outlined({"current_stage": 0, **content}, {key: {} for key in content})


def _check_names(itinerary: Itinerary, stems: dict[str, list[Node]]) -> None:
    """The file must list every primitive, so the importer must have merged none away."""
    if not stems:
        raise ShardplanError(
            "the file needs MindSpore's names for the operators; plan the net's .mindir file"
        )
    merged = []
    for node in itinerary.graph.nodes:
        name, type = OPERATOR_NAME.fullmatch(node.name), node.info.type.lower()
        if name is None or type == "reshape":
            merged += [node.name] * (type != "reshape")
            continue
        plain = re.sub("(Ext|Tensor)$", "", name[2]).lower()
        same = type in (plain, "unknown") or f"{plain}:{type}" in _IMPORTED_AS
        took_a_transpose = name[2] == "MatMulExt" and node.info.attributes
        numbers = [int(each.name.rpartition("-op")[2]) for each in stems.get(name[1], [node])]
        if not same or took_a_transpose or max(numbers) - min(numbers) >= len(numbers):
            merged.append(node.name)
    if merged:
        raise ShardplanError(
            f"the plan has merged other primitives into {first_few(merged)}, and the file needs"
            " an entry for each; apply the plan with shardplan.to_mindspore"
        )


def _check_counts(node: Node, stem: str, counts: list[list[int]], mesh: Mesh) -> None:
    primitive, pieces = stem.rpartition("/")[2], math.prod(counts[0])
    if primitive not in _TAKE_COUNTS and counts[0] and not pieces == counts[0][0] == mesh.devices:
        raise ShardplanError(
            f"{node.name}: from a file, MindSpore splits {primitive} only by its batch, over all"
            f" {mesh.devices} devices, not as {counts}; pin that, or apply the plan with"
            " shardplan.to_mindspore"
        )


def _fillers(itinerary: Itinerary) -> dict[str, list[list[int]]]:
    """The entries that MindSpore must find and doesn't use.

    The importer drops reshapes, so each scope gets enough: two for each of its operators.
    """
    graph = itinerary.graph
    results = {name for node in graph.nodes for name in node.results}
    sources = (each for name, each in graph.tensors.items() if name not in results)
    inputs = [[1] * len(each.shape) for each in sources if not (each.parameter or each.constant)]
    outputs = [[1] * len(graph.tensors[name].shape) for name in graph.outputs]
    found = {f"Default/_VirtualDataset-op{number}": inputs for number in (0, 1)}
    found |= {f"Default/_VirtualOutput-op{n}": [own] for n, own in enumerate(outputs[::-1])}
    scopes: Counter[str] = Counter()
    for node in graph.nodes:
        parts = node.name.split("/")
        scopes.update({"/".join(parts[:end]): 0 for end in range(1, len(parts))})
        scopes["/".join(parts[:-1])] += 2
    for scope, count in scopes.items():
        found |= {f"{scope}/Reshape-op{number}": [[1]] for number in range(count + 2)}
    return found


def _operands(stem: str, operator: PlannedOperator, mesh: Mesh) -> list[_Operand]:
    """As the primitive reads them: its layer has flattened their rows."""
    info, (scope, _, primitive) = operator.node.info, stem.rpartition("/")
    shapes = list(info.inputs)
    if primitive == "MatMul" or primitive == info.type == "BiasAdd":
        shapes[0] = (math.prod(shapes[0][:-1]), shapes[0][-1])
    if primitive == "BiasAdd" or (primitive == "Gather" and scope.endswith("-Embedding")):
        shapes[1] = (math.prod(shapes[1]),)
    found = [
        (new, relaid(read.layout, old, new, mesh.sizes))
        for old, new, read in zip(info.inputs, shapes, operator.reads, strict=True)
    ]
    for position, number in enumerate(info.attributes.get("scalars", ())):
        if number is not None and primitive in _BINARY:
            found.insert(position, ((), Layout.replicated(len(mesh.sizes))))
    return found[::-1] if primitive == "MaskedFill" else found


def _layout(shape: Shape, layout: Layout, mesh: Mesh) -> dict[str, Any]:
    last = len(mesh.sizes) - 1
    return {
        "dev_matrix": mesh.sizes,
        "tensor_map": [[last - axis for axis in axes] or [-1] for axes in layout.axes(len(shape))],
        "interleaved_parallel": False,
        "alias_name": [f"axis{axis}" for axis in range(last + 1)],
    }


def _scattered(node: Node, inputs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """MatMul reduce-scatters if it is told that its rows end with the axes that it sums."""
    flags = (node.info.attributes.get(flag) for flag in ("transpose_a", "transpose_b"))
    (rows, summed), (_, columns) = (
        own["tensor_map"][:: -1 if swapped else 1]
        for own, swapped in zip(inputs.values(), flags, strict=True)
    )
    return inputs["0"] | {"tensor_map": [rows + summed, columns]}


def _warn_of_what_it_lacks(itinerary: Itinerary) -> None:
    """It has no entry for a parameter, nor for a tensor between two operators."""
    reads = [read for each in itinerary.operators.values() for read in each.reads]
    stored = {name: own.stops for name, own in itinerary.tensors.items() if own.storage}
    apart = {
        read.tensor: None
        for read in reads
        if (own := stored.get(read.tensor)) and own.get("state", own["source"]) != read.layout
    }
    if apart:
        warnings.warn(
            f"the file can't say that {first_few(list(apart))} and their optimiser state are"
            " stored otherwise than they are read, so memory will differ from the plan's; plan"
            " with --zero 0, or apply the plan with shardplan.to_mindspore",
            stacklevel=3,
        )
