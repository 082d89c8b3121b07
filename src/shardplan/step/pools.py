"""Which compute each parameter's traffic runs beside.

An engine gathers a layer's parameters while the layer before computes, and reduces their gradients
while that layer runs backward. So a parameter's traffic hides behind all of a layer's work, and not
only behind its reader's. A block with work to spare also serves the blocks after it, but never
those before: nothing runs ahead of an embedding's gather, or after its gradient's reduction.

Blocks that share their work in this way form a *pool*. Each parameter has a fixed share of its
pool, which keeps a step's time a sum of tables. Where a pool's parameters travel alike, as under a
recipe, that is exact. Elsewhere an engine may hide more than is priced.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.graph.layers import Block
from shardplan.hardware.dtypes import element_bytes
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.routing import Router
from shardplan.step.kinds import Kinds, TensorKind
from shardplan.step.nodes import Nodes

# That of PyTorch's DistributedDataParallel.
_LEAST_BUCKET_BYTES = 25 * 2**20


@dataclass(frozen=True, eq=False)
class Pools:
    """`shares` says how many operators of each kind a parameter has to itself.

    It is by kind of tensor and then kind of operator, as a mean over the parameters of a kind.
    """

    shares: NDArray[np.float64]
    bucket_bytes: float  # of a collective that smaller parameters share; 0 if each has its own
    buckets: float  # how many the parameters fill

    @classmethod
    def of(
        cls, kinds: Kinds, nodes: Nodes, blocks: Sequence[Block], most_bucket_bytes: float
    ) -> "Pools":
        """A bucket is a block's parameters, within limits."""
        weights = _weights(kinds)
        shares, counts = np.zeros((len(weights), len(kinds.operators))), np.zeros(len(weights))
        for pool in _pools(kinds, nodes, blocks, weights):
            operators, numbers = list(pool.operators), np.array(list(pool.operators.values()))
            for kind, count in pool.parameters.items():
                shares[kind, operators] += count * weights[kind] / pool.weight * numbers
                counts[kind] += count
        total_bytes = sum(
            int(count) * math.prod(tensor.shape) * element_bytes(tensor.dtype)
            for tensor, count in zip(kinds.tensors, counts, strict=True)
            if count
        )
        size = max(total_bytes / len(blocks), _LEAST_BUCKET_BYTES)
        size = min(size, most_bucket_bytes, total_bytes)
        buckets = total_bytes / size if size else math.inf
        return cls(shares / np.maximum(counts, 1)[:, np.newaxis], size, buckets)


@dataclass
class _Pool:
    operators: Counter[int]  # how many it has of each kind
    parameters: Counter[int]
    flops: float
    weight: float  # of its parameters


def _travels(tensor: TensorKind) -> bool:
    return bool(tensor.storage and tensor.readers) and not tensor.looked_up


def _weights(kinds: Kinds) -> list[float]:
    """What a pool is shared out by, for each kind of tensor: a parameter's size.

    An expert's weights count for less. If experts are split, a device sends only its own, and if
    they aren't, all; the geometric mean of the used and the whole size serves for both.
    """
    routers = (each.info for each in kinds.operators if isinstance(each.info, Router))
    used = min((router.k / router.inputs[0][-1] for router in routers), default=1.0)
    return [
        math.prod(tensor.shape) * (math.sqrt(used) if _is_experts(tensor, kinds) else 1.0)
        if _travels(tensor)
        else 0.0
        for tensor in kinds.tensors
    ]


def _is_experts(tensor: TensorKind, kinds: Kinds) -> bool:
    return isinstance(kinds.operators[tensor.readers[0].operator].info, GroupedMatMul)


def _pools(
    kinds: Kinds, nodes: Nodes, blocks: Sequence[Block], weights: Sequence[float]
) -> list[_Pool]:
    """A block joins the pool before it if that has more arithmetic for each parameter."""
    flops = [each.info.useful_flops(each.usage) for each in kinds.operators]
    parameters: list[Counter[int]] = [Counter() for _ in blocks]
    for placed in nodes.of_tensor.values():
        if weights[placed.kind]:
            parameters[placed.blocks[0]][placed.kind] += 1
    pools: list[_Pool] = []
    for block, held in zip(blocks, parameters, strict=True):
        operators = Counter(kinds.of_operator[block.start : block.end])
        pool = _Pool(
            operators,
            held,
            sum(flops[kind] * count for kind, count in operators.items()),
            sum(weights[kind] * count for kind, count in held.items()),
        )
        while pools and pools[-1].flops * pool.weight > pool.flops * pools[-1].weight:
            earlier = pools.pop()
            pool = _Pool(
                earlier.operators + pool.operators,
                earlier.parameters + pool.parameters,
                earlier.flops + pool.flops,
                earlier.weight + pool.weight,
            )
        pools.append(pool)
    return pools
