"""One device's part of an operator under each of many strategies: all that its prices need."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.cost import rings
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import Shard
from shardplan.solver.problem import Indices, Table


class Shards(NamedTuple):
    """Each field is by strategy. A set of mesh axes is a bit mask."""

    shard: Shard  # of a ring, one turn's
    turns: Table  # how often it runs its kernels
    reduced_axes: Indices  # those that split a factor that the operator puts together itself
    ring_axes: Indices

    @classmethod
    def of(
        cls,
        info: OperatorInfo,
        factors: Indices,
        sizes: Indices,
        is_ring: NDArray[np.bool_],
        least: bool = False,
    ) -> "Shards":
        """`factors` and `sizes` are by mesh axis and strategy. A negative factor splits nothing."""
        numbers = np.arange(len(info.rule.factors))
        splits = np.where(factors == numbers[:, None, None], sizes, 1).prod(axis=1)
        bits = 1 << np.arange(len(factors))
        is_reduced = np.array([*(each.kind == "reduced" for each in info.rule.factors), 0, 0])
        turns, ring_axes = np.ones(len(is_ring)), np.zeros(len(is_ring), dtype=np.intp)
        if is_ring.any():
            queries, keys = rings.queries_and_keys(info)
            turns[is_ring] = splits[queries, is_ring]
            splits[keys, is_ring] *= splits[queries, is_ring]
            ring_axes = bits @ (factors == queries) * is_ring
        shard = info.shard_by_splits(splits.T, least=least)
        return cls(shard, turns, bits @ is_reduced[factors], ring_axes)
