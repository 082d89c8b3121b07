"""Fused attention with grouped KV heads. It never holds the matrix of scores."""

import math

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Matmul
from shardplan.operators.families.dimensions import stretched
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import STATISTIC_BYTES, Kept, Shard, Usage

# Matmuls the size of the scores, over the keys' width and over the values'. The backward pass
# makes the scores again, then four gradients.
_FORWARD_MATMULS, _BACKWARD_MATMULS = (1, 1), (3, 2)


def causal_scores(queries: Amount, keys: Amount, reach: Amount) -> Amount:
    """How many scores the last of a sequence's queries have, if none sees over `reach` keys."""
    growing = np.maximum(0, reach - np.maximum(0, keys - queries))  # those that see fewer
    scores: Amount = np.minimum(queries, keys) * reach - growing**2 / 2
    return scores


class Attention(OperatorInfo):
    """(query, key, value, optional mask or bias). Keys and values may have fewer heads, and values
    another width. It splits the batch, KV heads, query heads in a group, and query length.

    On (batch, heads, length, width), or with `heads` on (batch, length, heads x width). `window` is
    how many earlier keys a causal query sees or, if `chunked`, the length of the chunks that no
    query sees beyond. In the mask's place there may be `sinks`, one more score for each head's
    softmax, or the keys `selected` for each query, as (batch, queries, keys chosen). `scale`,
    `softcap` and `dropout` cost nothing.
    """

    causal: bool = False
    heads: int | None = None
    window: int | None = None
    scale: float | None = None
    dropout: float = 0.0
    softcap: float | None = None
    chunked: bool = False
    sinks: bool = False
    selected: bool = False

    def unpacked(self) -> list[tuple[int, ...]]:
        """Query, key and value as (batch, heads, length, width); none if they make no sense."""
        if self.heads is None:
            return [shape for shape in self.inputs[:3] if len(shape) == 4]
        query, key, value = shapes = self.inputs[:3]
        if self.heads < 1 or any(len(shape) != 3 for shape in shapes) or query[2] % self.heads:
            return []
        width = query[2] // self.heads
        if key[2] % width or value[2] % (kv_heads := key[2] // width):
            return []
        counts = zip(shapes, (self.heads, kv_heads, kv_heads), strict=True)
        return [(batch, n, length, columns // n) for (batch, length, columns), n in counts]

    def declare(self) -> Rule:
        self.require_inputs("query", "key", "value", "mask", optional=1)
        shapes, operation = self.unpacked(), f"Attention of {', '.join(map(str, self.inputs))}"
        if len(shapes) != 3 or shapes[1][:3] != shapes[2][:3] or shapes[0][::3] != shapes[1][::3]:
            raise ShardplanError(
                f"{operation} needs one batch size and head width, and a value for each key:"
                " (batch, heads, length, width), or (batch, length, heads x width) with heads"
            )
        (batch, heads, queries, width), (_, kv_heads, keys, _), (*_, value_width) = shapes
        if heads % kv_heads:
            raise ShardplanError(
                f"{operation}: {kv_heads} KV heads must divide {heads} query heads"
            )
        if self.window is not None and (self.window < 1 or not (self.causal or self.chunked)):
            raise ShardplanError(
                f"{operation}: window {self.window} must be positive, with causal or chunked"
            )
        query, key = "batch (KV_heads groups) queries width", "batch KV_heads keys width"
        if self.heads:
            query, key = "batch queries (KV_heads groups width)", "batch keys (KV_heads width)"
        sizes = {"batch": batch, "KV_heads": kv_heads, "groups": heads // kv_heads}
        sizes |= {"queries": queries, "keys": keys, "width": width}
        value, output = key, query
        if value_width != width:
            value, output = (each.replace("width", "value_width") for each in (key, query))
            sizes["value_width"] = value_width
        scores = {"batch": batch, "(KV_heads groups)": heads, "queries": queries, "keys": keys}
        if self.selected:
            sizes["chosen"] = math.prod(self.inputs[-1][2:])
        return Rule.parse(
            f"{query}, {key}, {value}{self._last_input(scores)} -> {output}",
            sizes,
            whole=["keys", "width", "value_width", "chosen"],
            last_resort=["groups"] if kv_heads > 1 else [],
            roles={"KV_heads": "heads", "groups": "heads", "queries": "sequence"},
        )

    def _last_input(self, scores: dict[str, int]) -> str:
        """The rule's part for the sinks, the selected keys or the mask, if there are any."""
        (batch, heads, queries, _), last = scores.values(), self.inputs[3:]
        if self.sinks and not self.selected and last == ((heads,),):
            return ", (KV_heads groups)"
        if self.selected and not self.sinks and [x[:-1] for x in last] == [(batch, queries)]:
            return ", batch queries chosen"
        if self.sinks or self.selected:
            raise ShardplanError(
                f"Attention's fourth input is either sinks, of {(heads,)}, or the selected keys, of"
                f" ({batch}, {queries}, keys chosen); it got {last[0] if last else 'none'}"
            )
        if not last:
            return ""
        if (words := stretched(self.inputs[3], scores)) is None:
            raise ShardplanError(
                f"Attention's mask has shape {self.inputs[3]}; it must broadcast to"
                f" {tuple(scores.values())}, which is (batch, heads, queries, keys)"
            )
        return f", {' '.join(words)}"

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(len(self.inputs))), output=True)

    def statistic_bytes(self, shard: Shard) -> Amount:
        return STATISTIC_BYTES * shard.size("batch", "KV_heads", "groups", "queries")

    def _visible_share(self, shard: Shard) -> Amount:
        """The share of scores that the mask leaves to the last queries, which see the most."""
        queries, keys = shard.size("queries"), shard.size("keys")
        reach = np.minimum(keys, int(self.window) if self.window else keys)
        if self.selected:
            reach = np.minimum(reach, shard.size("chosen"))
        if not self.causal:
            return reach / keys
        if self.chunked:  # a device's odd queries end a chunk, unless it has all the queries
            chunks, odd = np.divmod(queries, reach)
            seen = chunks * reach**2 / 2 + np.where(queries < keys, reach - odd / 2, odd / 2) * odd
        else:
            seen = causal_scores(queries, keys, reach)
        share: Amount = seen / (queries * keys)
        return share

    def _matmul(self, shard: Shard, matmuls: tuple[int, int], skips: bool = True) -> Matmul:
        share = self._visible_share(shard) if skips else 1.0
        count = shard.size("batch", "KV_heads") * sum(matmuls) * share
        rows = shard.size("groups", "queries")
        _, key, value = self.unpacked()
        width = (matmuls[0] * key[3] + matmuls[1] * value[3]) / sum(matmuls)
        return Matmul(count, rows, width, shard.size("keys"), self.dtypes[0])

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(shard.total_bytes(), self._matmul(shard, _FORWARD_MATMULS))]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(2 * shard.total_bytes(), self._matmul(shard, _BACKWARD_MATMULS))]

    def scores(self, shard: Shard) -> Amount:
        """How many there are, masked ones included."""
        return shard.size("batch", "KV_heads", "groups", "queries", "keys")

    def unfused(self, shard: Shard, *, backward: bool) -> Kernel:
        """Its matmuls, if each is a kernel that skips nothing, and the scores are kept."""
        passes = 1 + backward
        matmul = self._matmul(shard, (passes, passes), skips=False)
        return Kernel(passes * shard.total_bytes(), matmul, launches=2 * passes)

    def useful_flops(self, usage: Usage) -> float:
        """Making the scores again is not counted."""
        forward = float(np.sum(self._matmul(self.whole, _FORWARD_MATMULS).flops))
        return forward * (3 if usage.gradients else 1)
