"""A graph's document without what no output needs."""

from typing import Any

from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph

Entry = dict[str, Any]


def pruned(document: Entry, replaced: dict[str, str] | None = None) -> Graph:
    """Drop the operators, inputs and constants that no output needs. Every parameter stays.

    First, whatever reads a tensor that has been `replaced` reads the other one.
    """
    names = replaced or {}
    outputs = [names.get(name, name) for name in document["outputs"]]
    needed, nodes = set(outputs), []
    for entry in reversed(document["nodes"]):
        if entry["name"] in needed:
            inputs = [names.get(name, name) for name in entry["inputs"]]
            nodes.append(entry | {"inputs": inputs})
            needed.update(inputs, (name.rpartition(":")[0] for name in inputs))
    tensors = {n: t for n, t in document["tensors"].items() if n in needed or t.get("parameter")}
    return from_document(document | {"nodes": nodes[::-1], "tensors": tensors, "outputs": outputs})
