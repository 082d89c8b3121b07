"""Fused attention with grouped KV heads. It never holds the matrix of scores."""

from dataclasses import dataclass

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Product
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import STATISTIC_BYTES, Kept, Shard, Usage

# Products the size of the scores. The backward pass makes the scores again, then four gradients.
_FORWARD_PRODUCTS, _BACKWARD_PRODUCTS = 2, 5


@dataclass(frozen=True, repr=False)
class Attention(OperatorInfo):
    """On (batch, heads, length, width), or with `heads` on (batch, length, heads x width).

    `window` is how many earlier keys a causal query sees.
    """

    causal: bool = False
    heads: int | None = None
    window: int | None = None

    types = ("Attention",)

    def _unpacked(self) -> list[tuple[int, ...]]:
        """Each input as (batch, heads, length, width); none if the shapes make no sense."""
        if self.heads is None:
            return [shape for shape in self.inputs if len(shape) == 4]
        query = self.inputs[0]
        if self.heads < 1 or len(query) != 3 or query[2] % self.heads:
            return []
        width = query[2] // self.heads
        packed = (shape for shape in self.inputs if len(shape) == 3 and shape[2] % width == 0)
        return [(batch, columns // width, length, width) for batch, length, columns in packed]

    def declare(self) -> Rule:
        self.require_inputs("query", "key", "value")
        shapes, operation = self._unpacked(), f"Attention of {', '.join(map(str, self.inputs))}"
        if len(shapes) != 3 or shapes[1] != shapes[2] or shapes[0][::3] != shapes[1][::3]:
            raise ShardplanError(
                f"{operation} needs one batch size and head width, and keys shaped like values:"
                " (batch, heads, length, width), or (batch, length, heads x width) with heads"
            )
        (batch, heads, queries, width), (_, kv_heads, keys, _), _ = shapes
        if heads % kv_heads:
            raise ShardplanError(
                f"{operation}: {kv_heads} KV heads must divide {heads} query heads"
            )
        if self.window is not None and (self.window < 1 or not self.causal):
            raise ShardplanError(f"{operation}: window {self.window} must be positive, with causal")
        query, key = "batch (KV_heads groups) queries width", "batch KV_heads keys width"
        if self.heads:
            query, key = "batch queries (KV_heads groups width)", "batch keys (KV_heads width)"
        sizes = {"batch": batch, "KV_heads": kv_heads, "groups": heads // kv_heads}
        return Rule.parse(
            f"{query}, {key}, {key} -> {query}",
            sizes | {"queries": queries, "keys": keys, "width": width},
            whole=["keys", "width"],
            last_resort=["groups"] * (kv_heads > 1),
            roles={"KV_heads": "heads", "groups": "heads", "queries": "sequence"},
        )

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([0, 1, 2]), output=True)

    def statistic_bytes(self, shard: Shard) -> Amount:
        return STATISTIC_BYTES * shard.size("batch", "KV_heads", "groups", "queries")

    def _visible_share(self) -> float:
        """The share of scores that the mask leaves. Split queries are taken to share it evenly."""
        if not self.causal:
            return 1.0
        (_, _, queries, _), (_, _, keys, _), _ = self._unpacked()
        reach = min(keys, self.window or keys)
        growing = max(0, reach - max(0, keys - queries))  # the queries that see fewer than `reach`
        return (min(queries, keys) * reach - growing**2 / 2) / (queries * keys)

    def _product(self, shard: Shard, products: int) -> Product:
        count = shard.size("batch", "KV_heads") * products * self._visible_share()
        rows = shard.size("groups", "queries")
        return Product(count, rows, shard.size("width"), shard.size("keys"), self.dtypes[0])

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(shard.total_bytes(), self._product(shard, _FORWARD_PRODUCTS))]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(2 * shard.total_bytes(), self._product(shard, _BACKWARD_PRODUCTS))]

    def useful_flops(self, usage: Usage) -> float:
        """Making the scores again is not counted."""
        products = _FORWARD_PRODUCTS * (3 if usage.gradients else 1)
        return float(np.sum(self._product(self.whole, products).flops))
