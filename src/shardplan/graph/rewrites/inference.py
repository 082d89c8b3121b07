"""The part of a training graph that inference runs."""

from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.writing import to_document


def without_training_loss(graph: Graph) -> Graph:
    """A final loss marked `training_only` goes, with its labels, and its logits are the output.

    Heads that predict further tokens come after the first such loss, and go with it.
    """
    marked = [
        at for at, node in enumerate(graph.nodes) if node.info.attributes.get("training_only")
    ]
    first = marked[0] if marked else 0
    if not first or (len(marked) == 1 and first < len(graph.nodes) - 1):
        return graph
    document, kept, dropped = to_document(graph), graph.nodes[:first], graph.nodes[first:]
    logits, losses = dropped[0].inputs[0], {node.name for node in dropped}
    document["nodes"] = document["nodes"][:first]
    outputs = (logits if name in losses else name for name in document["outputs"])
    document["outputs"] = list(dict.fromkeys(outputs))
    needed = {logits, *document["outputs"], *(name for node in kept for name in node.inputs)}
    for name in {name for node in dropped for name in node.inputs} - needed:
        document["tensors"].pop(name, None)
    return from_document(document)
