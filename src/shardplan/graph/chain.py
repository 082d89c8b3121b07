"""A graph from operators alone: each reads the result before it, and weights of its own."""

from collections.abc import Mapping, Sequence

from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.graph.precision_classes import LOOKUPS
from shardplan.hardware.dtypes import is_float
from shardplan.operators.info import OperatorInfo
from shardplan.sizes import ranges

# What can be planned. Operators in a list are named by type and place, such as `MatMul0`.
Model = Graph | OperatorInfo | Sequence[OperatorInfo] | Mapping[str, OperatorInfo]


def as_graph(model: Model) -> Graph:
    """A graph as it is, or the chain of some operators."""
    if isinstance(model, Graph):
        return model
    named = _by_name(model)
    graph = Graph(next(iter(named)) if len(named) == 1 else "chain")
    result: Tensor | None = None
    for name, info in named.items():
        with naming(name):
            info = info.with_ranges
            if result is not None:
                _check_link(result, info)
        operands = [result] if result else []
        for position in range(len(operands), len(info.inputs)):
            operands.append(_add_source(graph, name, info, position))
        graph.op(info, *operands, name=name)
        result = graph.tensors[name]
    return graph


def _by_name(model: object) -> Mapping[str, OperatorInfo]:
    infos = [model] if isinstance(model, OperatorInfo) else model
    if not isinstance(infos, list | tuple | Mapping):
        raise ShardplanError(
            f"{model!r} is not a Graph or an OperatorInfo; make one with shardplan.load, Graph()"
            " or operator_info"
        )
    if not infos:
        raise ShardplanError("the chain has no operators; give at least one OperatorInfo")
    for place, info in infos.items() if isinstance(infos, Mapping) else enumerate(infos):
        if not isinstance(info, OperatorInfo):
            raise ShardplanError(
                f"entry {place!r} of the chain is {info!r}, not an OperatorInfo; make one with"
                " shardplan.operator_info"
            )
    if isinstance(infos, Mapping):
        return infos
    return {f"{info.type}{place}": info for place, info in enumerate(infos)}


def _check_link(result: Tensor, info: OperatorInfo) -> None:
    if not info.inputs or (info.inputs[0], info.dtypes[0]) != (result.shape, result.dtype):
        wanted = f"{info.dtypes[0]} {info.inputs[0]}" if info.inputs else "missing"
        raise ShardplanError(
            f"its first input is {wanted}, but {result.name} before it gives {result.dtype}"
            f" {result.shape}; make them equal, put a Reshape or a Cast between, or build a Graph"
        )


def _add_source(graph: Graph, name: str, info: OperatorInfo, position: int) -> Tensor:
    """Ids, labels, masks and what varies in size are data. So is the chain's first input,
    unless it is a lookup's table. The rest are parameters.
    """
    shape, dtype = info.inputs[position], info.dtypes[position]
    is_weight = position > 0 or info.type in LOOKUPS
    if is_weight and is_float(dtype) and not ranges(shape):
        return graph.parameter(f"{name}.input{position}", shape, dtype)
    return graph.input(f"{name}.input{position}", shape, dtype)
