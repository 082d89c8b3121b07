"""A graph over preference pairs: a chosen and a rejected sequence for each row of its batch."""

from fractions import Fraction

from shardplan.errors import ShardplanError
from shardplan.graph.batch import divided
from shardplan.graph.graph import Graph
from shardplan.graph.slots import SlotMap

_INSTEAD = "leave out --objective dpo"


def in_pairs(graph: Graph) -> Graph:
    """Both sequences go through the model in one batch, as in TRL."""
    dimensions = SlotMap(graph).dimensions_with("batch")
    if not (dimensions and graph.tokens and graph.nodes[-1].info.type == "CrossEntropy"):
        raise ShardplanError(
            f"DPO compares a language model's losses on sequences, and {graph.name} doesn't end in"
            f" a cross-entropy over a batch of tokens; plan a model's config, or {_INSTEAD}"
        )
    doubled = divided(graph, dimensions, Fraction(1, 2), f"so it can't take pairs; {_INSTEAD}")
    doubled.tokens = 2 * graph.tokens
    return doubled
