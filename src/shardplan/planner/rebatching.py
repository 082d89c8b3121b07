"""The same model on another batch."""

from contextlib import suppress
from fractions import Fraction

from shardplan.errors import ShardplanError
from shardplan.graph.batch import divided, first_input
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.images import image_tokens
from shardplan.graph.slots import SlotMap
from shardplan.importers.huggingface.config import from_config
from shardplan.sizes import Dynamic


def batch_of(graph: Graph) -> int | None:
    """The first dimension of its first input."""
    first = first_input(graph)
    return first.shape[0] if first else None


def with_batch(graph: Graph, batch: int) -> Graph:
    """A config is built again. In any other graph, the batch is followed through the operators."""
    old = batch_of(graph)
    if graph._config and old and graph.tokens:
        sizes = batch, graph.tokens // old, image_tokens(graph)
        with suppress(ShardplanError):  # a saved plan's config may be one that is now refused
            built = from_config(graph._config, graph.name, *sizes)
            if graph.nodes[-1].name in built.tensors:  # or else its caller added operators
                return built
    if old in (None, 1) or isinstance(old, Dynamic):
        raise ShardplanError(
            f"{graph.name} has no batch of one size above 1, so there is none to change;"
            " build the graph with the batch that you want"
        )
    remedy = "so the batch can't be changed; build the graph with the batch that you want"
    dimensions = SlotMap(graph).dimensions_with("batch")
    changed = divided(graph, dimensions, ratio := Fraction(old or 1, batch), remedy)
    changed.output(*graph.outputs)
    changed.tokens = graph.tokens and max(1, graph.tokens // ratio)
    return changed


def in_pairs(graph: Graph) -> Graph:
    """With a chosen and a rejected sequence for each row. TRL runs both in one batch."""
    pairs = batch_of(graph)
    if not (pairs and graph.tokens and graph.nodes[-1].info.type == "CrossEntropy"):
        raise ShardplanError(
            f"DPO compares a language model's losses on sequences, and {graph.name} doesn't end in"
            " a cross-entropy over tokens; plan a model's config, or leave out --objective dpo"
        )
    return with_batch(graph, 2 * pairs)
