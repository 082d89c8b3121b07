"""What a request means for each parameter: whether it is trained, by what, and how sparsely."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from shardplan.errors import ShardplanError, suggest
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.linears import linears
from shardplan.graph.parts import Node
from shardplan.graph.writing import to_document
from shardplan.operators.families.embedding import Embedding
from shardplan.operators.families.experts import Experts
from shardplan.request.pins import matching
from shardplan.request.precision import OPTIMIZERS, PADDED_FORMATS, Slices, Storage
from shardplan.request.quantization import quantized_layers
from shardplan.request.request import Request


def _matching(option: str, pattern: str, parameters: Collection[str]) -> list[str]:
    """A parameter's name, a glob, or a module's name."""
    if names := matching(pattern, parameters) or matching(f"{pattern}.*", parameters):
        return names
    raise ShardplanError(
        f"{option} {pattern!r} matches no parameter; {suggest(pattern, sorted(parameters))}"
    )


def trained(graph: Graph, request: Request) -> set[str]:
    """The parameters and inputs that want a gradient."""
    parameters = {name for name, tensor in graph.tensors.items() if tensor.parameter}
    wanted = {name for name, tensor in graph.tensors.items() if tensor.requires_grad}
    for pattern in request.freeze:
        wanted.difference_update(_matching("freeze", pattern, parameters))
    return wanted if request.optimizer else set()


def optimizers(graph: Graph, request: Request) -> dict[str, str]:
    """By parameter; none in inference. An exact name beats a glob, and a later glob an earlier."""
    parameters = (name for name, tensor in graph.tensors.items() if tensor.parameter)
    chosen = dict.fromkeys(parameters, request.optimizer or "")
    for pattern, name in sorted(request.optimizer_for.items(), key=lambda item: item[0] in chosen):
        chosen.update(dict.fromkeys(_matching("optimizer", pattern, chosen), name))
    return chosen if request.optimizer else {}


def storages(graph: Graph, request: Request, gradients: Collection[str]) -> dict[str, Storage]:
    """How each parameter is held."""
    chosen = optimizers(graph, request)
    unquantized = {
        name: Storage.of(t.dtype, request.precision, chosen[name] if name in gradients else None)
        for name, t in graph.tensors.items()
        if t.parameter
    }
    held = dict(unquantized)
    for linear, asked in quantized_layers(graph, request.quantization, gradients).items():
        shape = graph.tensors[linear.weight].shape
        held[linear.weight] = unquantized[linear.weight].quantized(asked, shape, linear.depth)
        if isinstance(info := linear.node.info, Experts) and asked.dtype in PADDED_FORMATS:
            features = next(n for n, f in enumerate(info.rule.factors) if f.name == "features")
            dimension, _ = info.rule.places[linear.position][features]
            slices = Slices(dimension, info.rule.sizes[features], asked.inputs or 1)
            held[linear.weight] = replace(held[linear.weight], slices=slices)
    return held


def in_fp8(graph: Graph, request: Request, held: Mapping[str, Storage]) -> set[str]:
    """The operators whose matmuls run in FP8."""
    if not (request.fp8_matmuls or (request.quantization and request.quantization.fp8_matmuls)):
        return set()
    return {
        linear.node.name
        for linear in linears(graph)
        if (request.fp8_matmuls or held[linear.weight].weights == "fp8")
        and not (linear.is_head or linear.is_router or linear.node.info.caches)
    }


def is_sparse_lookup(node: Node) -> bool:
    """Whether a node reads its first input as a sparse table."""
    return isinstance(node.info, Embedding) and node.info.is_sparse


def with_sparse_tables(graph: Graph, request: Request) -> Graph:
    """With the lookups of each table all sparse, or all dense.

    A table is sparse if only lookups read it, and one of them or its optimiser is sparse.
    """
    lookups: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.info, Embedding):
            lookups[node.inputs[0]].append(node)
    tables = {name for name, each in optimizers(graph, request).items() if OPTIMIZERS[each].sparse}
    tables.update(name for name, nodes in lookups.items() if any(map(is_sparse_lookup, nodes)))
    if not tables:
        return graph
    dense = not request.engine.has_sparse_gradients
    tables = {name for name in tables if graph.tensors[name].parameter and not dense}.difference(
        graph.outputs, *(node.inputs[isinstance(node.info, Embedding) :] for node in graph.nodes)
    )
    document = to_document(graph)
    for node, entry in zip(graph.nodes, document["nodes"], strict=True):
        if isinstance(node.info, Embedding):
            entry["sparse"] = node.inputs[0] in tables
    return from_document(document)
