"""A graph as the plain data of a graph file. `document.py` reads that back."""

from collections.abc import Callable
from typing import Any

import msgspec

from shardplan.graph.dimensions import Dimensions
from shardplan.graph.parts import GraphParts


def to_document(graph: GraphParts, retype: Callable[[str], str] = str) -> dict[str, Any]:
    """`retype` may replace the element types that the graph states."""
    results = {name for node in graph.nodes for name in node.results}
    dimensions, tensors = Dimensions(), {}
    plain = dimensions.write
    for name, tensor in graph.tensors.items():
        if name not in results:
            entry: dict[str, Any] = {"shape": plain(tensor.shape), "dtype": retype(tensor.dtype)}
            if tensor.parameter:
                entry["parameter"] = True
            if tensor.constant:
                entry["constant"] = True
            if tensor.requires_grad != tensor.parameter:
                entry["requires_grad"] = tensor.requires_grad
            tensors[name] = entry
    nodes = []
    for node in graph.nodes:
        entry = {"name": node.name, "op": node.info.type, "inputs": list(node.inputs)}
        entry.update({key: plain(value) for key, value in node.info.attributes.items()})
        if hasattr(node.info, "to"):
            entry["to"] = retype(node.info.output_dtypes[0])
        if node.info.type == "Unknown":
            entry["output_types"] = list(map(retype, node.info.output_dtypes))
        if node.name in graph._float32:
            entry["keep_float32"] = True
        nodes.append(entry)
    about = {"name": graph.name, "tokens": plain(graph.tokens)}
    if dimensions.ranges:
        about["dimensions"] = [each._asdict() for each in dimensions.ranges.values()]
    document = about | {"tensors": tensors, "nodes": nodes, "outputs": graph.outputs}
    if graph._primitives:  # as JSON gives them back, so that a saved plan equals the loaded one
        document["primitives"] = msgspec.json.decode(msgspec.json.encode(graph._primitives))
    return document
