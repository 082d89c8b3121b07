"""The language model inside a graph that also has a vision tower."""

from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.pruning import pruned
from shardplan.graph.writing import to_document
from shardplan.operators.families.images import PlaceImages


def image_tokens(graph: Graph) -> int:
    """How many of each sequence's tokens come from images."""
    placing = (node.info for node in graph.nodes if isinstance(node.info, PlaceImages))
    return next((info.inputs[1][1] for info in placing), 0)


def without_images(graph: Graph) -> Graph:
    """The graph on text alone. The tower's weights stay, and nothing reads them."""
    placing = [node for node in graph.nodes if isinstance(node.info, PlaceImages)]
    if not placing:
        return graph
    text = pruned(to_document(graph), {node.name: node.inputs[0] for node in placing})
    text._config = graph._config
    return text
