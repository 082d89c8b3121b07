"""Ring attention: keys and values stay split with the queries, and pass from device to device."""

from collections.abc import Sequence

from shardplan.layout.layout import REPLICATED, Layout
from shardplan.operators.families.attention import Attention
from shardplan.operators.info import OperatorInfo
from shardplan.request.recipe import Method


def _factor(info: OperatorInfo, name: str) -> int:
    return [factor.name for factor in info.rule.factors].index(name)


def queries_and_keys(info: OperatorInfo) -> tuple[int, int]:
    """The numbers of those two factors of an Attention."""
    return _factor(info, "queries"), _factor(info, "keys")


def query_axes(info: OperatorInfo, strategy: Layout) -> tuple[int, ...]:
    """The mesh axes that split an Attention's queries."""
    queries = _factor(info, "queries") if isinstance(info, Attention) else None
    return tuple(axis for axis, (factor, _) in enumerate(strategy) if factor == queries)


def query_dimension(info: OperatorInfo) -> int:
    """Where an Attention's first operand has its tokens."""
    return info.rule.places[0][_factor(info, "queries")][0]


def methods(
    roles: Sequence[str | None], before: Sequence[Sequence[str | None]], is_ring: bool
) -> list[Method]:
    """Those of an Attention, given what each axis splits in it and in the matmul before it."""
    turned = any(("sequence", "heads") in zip(each, roles, strict=True) for each in before)
    found: list[Method] = ["all-to-all"] if turned else []
    if "sequence" in roles:
        found.append("ring" if is_ring else "gathered")
    return found


def has_ring(info: OperatorInfo) -> bool:
    """Whether an operator can run as one: self-attention with no mask tensor."""
    if not isinstance(info, Attention) or len(info.inputs) > 3:
        return False
    queries, keys = queries_and_keys(info)
    return info.rule.sizes[queries] == info.rule.sizes[keys] and not info.rule.slots[-1].uneven


def as_rings(
    info: OperatorInfo, strategies: Sequence[Layout], mesh_sizes: Sequence[int]
) -> list[Layout]:
    """The strategies that can also run as a ring."""
    if not has_ring(info):
        return []
    queries, keys = queries_and_keys(info)
    length, count = info.rule.sizes[keys], len(info.rule.factors)
    pieces = ((each, each.splits(count, mesh_sizes)[queries]) for each in strategies)
    return [each for each, ways in pieces if ways > 1 and length % ways == 0]


def swaps_halves(info: OperatorInfo, tokens: int) -> bool:
    """Whether a ring with so many tokens on each device can even out its work by halves."""
    return isinstance(info, Attention) and info.causal and not info.window and tokens % 2 == 0


def with_keys_split(info: OperatorInfo, index: int, strategy: Layout, layout: Layout) -> Layout:
    """A key's or a value's layout, or its gradient's, cut as the queries are."""
    dimension, _ = info.rule.places[index][_factor(info, "keys")]
    axes = query_axes(info, strategy)
    return Layout((dimension, strategy[a][1]) if a in axes else own for a, own in enumerate(layout))


def one_turn(info: OperatorInfo, strategy: Layout, is_ring: bool) -> Layout:
    """A strategy on the mesh taken twice, whose second half splits a ring's keys."""
    axes = query_axes(info, strategy) if is_ring else ()
    keys = ((_factor(info, "keys"), 1) if a in axes else REPLICATED for a in range(len(strategy)))
    return Layout([*strategy, *keys])
