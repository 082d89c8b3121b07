"""DeepSeek's attention over a part of a long context: keys that an indexer picks, or summaries.

A summary stands for `ratio` tokens. It is the softmax-weighted mean of their entries, under gates
and a bias for each place, with an RMSNorm. Entries that are twice as wide as the summary overlap:
their first half goes to the next summary (DeepSeek-V3.2, 2025; DeepSeek-V4, 2026).
"""

from collections.abc import Sequence

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Matmul
from shardplan.operators.families.attention import causal_scores
from shardplan.operators.families.stateful import State, Stateful
from shardplan.operators.rule import Rule
from shardplan.operators.work import STATISTIC_BYTES, Kept, Shard, Usage

_ENTRIES = "batch keys compressed"
_WAITING = "batch waiting (both compressed)"  # the entries and gates of the next summary


def _summarising(width: str) -> list[str]:
    """The entries, their gates, the bias of each place, and the norm's weight."""
    return [_ENTRIES, _ENTRIES, "ratio compressed", width]


class _Sparse(Stateful, base=True):
    ratio: int = 1

    def _summary_sizes(self, entries: int, width: int) -> dict[str, int]:
        if self.ratio < 1 or entries not in (width, 2 * width):
            raise ShardplanError(
                f"{self.type} needs a ratio of 1 or more, and entries of width {width} or"
                f" {2 * width}; it got {self.ratio} and {entries}"
            )
        sizes = {"ratio": self.ratio, "compressed": entries, "both": 2}
        return sizes | {"waiting": self.ratio * entries // width}

    def _summary_states(self, context: int, width: int) -> dict[str, State]:
        batch = self.inputs[0][0]
        states = {"cache": State((batch, -(-context // self.ratio), width))}
        if self.ratio > 1:
            entries = self.size_of("compressed")
            shape = batch, self.ratio * entries // width, 2 * entries
            states["waiting_state"] = State(shape, self.dtypes[0])
        return states

    def _seen(self, shard: Shard, most: Amount = np.inf) -> Amount:
        """The keys or summaries that a sequence's last queries see in all, if each sees `most`."""
        if self.decodes:
            return np.minimum(shard.size("context"), most)
        queries, keys = shard.size("queries"), shard.size("keys")
        return causal_scores(queries, keys, np.minimum(keys, most * self.ratio)) / self.ratio


class Indexer(_Sparse):
    """(queries with packed heads, keys that the heads share, a weight for each head, and with a
    `ratio` the keys' gates, bias and norm) gives the places of each query's `k` best earlier keys.
    A key's score is the weighted sum of the heads' ReLUs. The batch and the queries split, and no
    gradient comes back.
    """

    k: int

    @property
    def state_count(self) -> int:
        return min(2, self.ratio) if self.decodes else 0

    def declare(self) -> Rule:
        keys, *summarising = _summarising("index_width")
        operands = ["batch queries (index_heads index_width)", keys, "batch queries index_heads"]
        operands += summarising if self.ratio > 1 else []
        operands += ["batch context index_width", _WAITING][: self.state_count]
        (batch, queries, packed), (_, length, entries), (*_, heads), *_ = self.require_ranks(
            operands
        )
        sizes = {"batch": batch, "queries": queries, "keys": length, "chosen": self.k}
        sizes |= {"index_heads": heads, "index_width": packed // heads}
        sizes |= self._summary_sizes(entries, packed // heads)
        sizes |= {"context": self.inputs[self.caches[0]][1]} if self.decodes else {}
        return self.checked_rule(operands, "batch queries chosen", sizes, ["batch", "queries"])

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return ("int32",)

    @property
    def differentiable_inputs(self) -> Sequence[int]:
        return ()

    def states(self, context: int) -> dict[str, State]:
        return self._summary_states(context, self.size_of("index_width"))

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """One kernel writes the scores in float32, and another reads them to pick the best."""
        scores = shard.size("batch") * self._seen(shard)
        heads, width = shard.size("index_heads"), shard.size("index_width")
        matmul = Matmul(1, scores, width, heads, self.dtypes[0], tiled=False)
        scoring = Kernel(shard.total_bytes() + STATISTIC_BYTES * scores, matmul, launches=2)
        return [scoring, Kernel(STATISTIC_BYTES * scores)]


class CompressedAttention(_Sparse):
    """(queries with packed heads, one vector for each token that is both key and value, sinks, and
    with a `ratio` the summaries' entries, gates, bias and norm, optional summaries that an Indexer
    chose). A query sees the last `window` tokens, and the earlier summaries. The batch, the heads
    and the queries split.
    """

    window: int

    @property
    def state_count(self) -> int:
        return (3 if self.ratio > 1 else 1) if self.decodes else 0

    @property
    def _is_indexed(self) -> bool:
        return len(self.inputs) - self.state_count > 7

    def declare(self) -> Rule:
        result = "batch queries (KV_heads groups width)"
        operands = [result, "batch keys width", "(KV_heads groups)"]
        operands += _summarising("width") if self.ratio > 1 else []
        operands += ["batch queries chosen"] if self._is_indexed else []
        operands += ["batch recent width", "batch context width", _WAITING][: self.state_count]
        (batch, queries, _), (_, keys, width), (heads,), *others = self.require_ranks(operands)
        sizes = {"batch": batch, "KV_heads": 1, "groups": heads, "queries": queries}
        sizes |= {"keys": keys, "width": width}
        sizes |= self._summary_sizes(others[0][2] if self.ratio > 1 else width, width)
        sizes |= {"chosen": others[4][-1]} if self._is_indexed else {}
        lengths = (self.inputs[at][1] for at in self.caches)
        sizes |= dict(zip(("recent", "context"), lengths, strict=False))
        return self.checked_rule(operands, result, sizes, ["batch", "groups", "queries"])

    def states(self, context: int) -> dict[str, State]:
        batch, _, width = self.inputs[1]
        states = {"window_cache": State((batch, min(context, self.window), width))}
        return states | (self._summary_states(context, width) if self.ratio > 1 else {})

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(len(self.inputs))), output=True)

    def statistic_bytes(self, shard: Shard) -> Amount:
        return STATISTIC_BYTES * shard.size("batch", "groups", "queries")

    def _summaries(self, shard: Shard) -> Amount:
        if self.ratio == 1:
            return 0.0
        return self._seen(shard, shard.size("chosen") if self._is_indexed else np.inf)

    def _matmul(self, shard: Shard, count: int) -> Matmul:
        queries, keys = shard.size("queries"), shard.size("keys")
        recent = causal_scores(queries, keys, np.minimum(keys, self.window))
        scores = (shard.size("recent") if self.decodes else recent) + self._summaries(shard)
        rows, width = shard.size("groups"), shard.size("width")
        return Matmul(count * shard.size("batch"), rows, width, scores, self.dtypes[0], tiled=False)

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """In decoding it reads only the summaries that it sees, and one place of those waiting."""
        moved = shard.total_bytes()
        if self.decodes and self.ratio > 1:
            *_, summaries, waiting = shard.input_bytes
            moved = (
                moved - waiting - summaries * (1 - self._summaries(shard) / shard.size("context"))
            )
        return [Kernel(moved, self._matmul(shard, 2), launches=2 + (self.ratio > 1))]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """It makes the scores again, and then four gradients."""
        return [Kernel(2 * shard.total_bytes(), self._matmul(shard, 5), 1 + (self.ratio > 1))]

    def useful_flops(self, usage: Usage) -> float:
        return float(np.sum(self._matmul(self.whole, 6 if usage.gradients else 2).flops))
