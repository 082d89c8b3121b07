"""What a request means for each parameter: whether it is trained, by what, and how sparsely."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from shardplan.errors import ShardplanError, suggest
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.linears import adapter_half, linears
from shardplan.graph.parts import Node, Tensor
from shardplan.graph.writing import to_document
from shardplan.hardware.dtypes import element_bytes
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
    chosen, tables = _muon_on_matrices(graph, optimizers(graph, request)), _tables(graph)
    unquantized = {
        name: _storage(tensor, request, chosen[name] if name in gradients else None, name in tables)
        for name, tensor in graph.tensors.items()
        if tensor.parameter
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
    return _offloaded(_with_reference(held, graph, request), request)


def _muon_on_matrices(graph: Graph, chosen: dict[str, str]) -> dict[str, str]:
    """Muon is for the layers' matrices, and leaves vectors, embeddings and the head to AdamW."""
    if "muon" not in chosen.values():
        return chosen
    ends = _tables(graph).union(each.weight for each in linears(graph) if each.is_head)
    is_matrix = {name: len(graph.tensors[name].shape) > 1 and name not in ends for name in chosen}
    return {n: "adamw" if own == "muon" and not is_matrix[n] else own for n, own in chosen.items()}


def _tables(graph: Graph) -> set[str]:
    return {node.inputs[0] for node in graph.nodes if isinstance(node.info, Embedding)}


def _storage(tensor: Tensor, request: Request, optimizer: str | None, is_table: bool) -> Storage:
    if optimizer is None:
        return Storage.of(tensor.dtype, request.precision, None)
    is_adapter = adapter_half(tensor.name) is not None
    precision = request.engine.precision_of(request.precision, tensor.dtype, is_adapter=is_adapter)
    return Storage.of(tensor.dtype, precision, optimizer).under(optimizer, tensor.shape, is_table)


def _with_reference(held: dict[str, Storage], graph: Graph, request: Request) -> dict[str, Storage]:
    """DPO's reference is a frozen copy of the model or, with adapters, the model without them."""
    is_shared = all(adapter_half(name) for name, own in held.items() if own.gradients)
    if request.objective != "dpo" or is_shared:
        return held
    sizes = {name: element_bytes(graph.tensors[name].dtype) for name in held}
    return {
        name: replace(own, reference_bytes=min(sizes[name], own.weight_bytes))
        for name, own in held.items()
    }


def _offloaded(held: dict[str, Storage], request: Request) -> dict[str, Storage]:
    if not (offload := request.offload):
        return held
    if offload.optimizer and any(own.updates_whole for own in held.values()):
        raise ShardplanError("muon's matmuls need the device; leave optimizer out of --offload")
    if offload.parameters and not offload.optimizer and all(own.gradients for own in held.values()):
        raise ShardplanError(
            "weights that are trained stay with their optimiser; give --offload"
            " optimizer,parameters"
        )
    return {
        name: replace(
            own,
            weights_on_host=offload.parameters and (offload.optimizer or not own.gradients),
            state_on_host=offload.optimizer and bool(own.gradients),
        )
        for name, own in held.items()
    }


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
