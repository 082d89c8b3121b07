"""Hyper-connections: several residual streams, which each block reads as one and writes back to.

The weights of that depend on the token. Those between streams are made doubly stochastic by
Sinkhorn's iteration (Xie et al., 2025). All streams lie side by side in the last dimension.
"""

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel, Matmul
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import Kept, Shard, Usage

_STREAMS = "batch length (streams hidden)"


class _Streams(OperatorInfo, base=True):
    streams: int

    def _rule(self, text: str, **whole: int) -> Rule:
        x = self.inputs[0]
        if len(x) == 3 and self.streams > 0:
            whole |= {"streams": self.streams, "hidden": x[2] // self.streams}
            sizes = {"batch": x[0], "length": x[1]} | whole
            rule = Rule.parse(text, sizes, whole=whole, roles={"logits": "scores"})
            if tuple(map(rule.shape, rule.inputs)) == self.inputs:
                return rule
        raise ShardplanError(
            f"{self.type} of {self.streams} streams got {', '.join(map(str, self.inputs))}; its"
            f" rule is {text}, with {whole}"
        )

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(len(self.inputs))))


class ReadStreams(_Streams):
    """(x of (batch, length, streams x hidden), logits for each token, their bias, their scales)
    gives the streams' weighted sum. With `streams` x (`streams` + 2) logits and three scales, in
    place of `streams` and one, it also gives the weights that WriteStreams takes. Tokens split.
    """

    def declare(self) -> Rule:
        *_, scales = self.require_inputs("x", "logits", "bias", "scales")
        text = f"{_STREAMS}, batch length logits, logits, scales -> batch length hidden"
        if scales == (1,):
            return self._rule(text, logits=self.streams, scales=1)
        weights = self.streams * (self.streams + 1)
        sizes = {"logits": self.streams + weights, "scales": 3, "weights": weights}
        return self._rule(f"{text}, batch length weights", **sizes)


class WriteStreams(_Streams):
    """(x of (batch, length, streams x hidden), a block's result, weights from ReadStreams). Each
    stream becomes a mixture of all, plus its share of the result. Tokens split.
    """

    def declare(self) -> Rule:
        self.require_inputs("x", "result", "weights")
        text = f"{_STREAMS}, batch length hidden, batch length weights -> {_STREAMS}"
        return self._rule(text, weights=self.streams * (self.streams + 1))

    def _mixing(self, shard: Shard, passes: int) -> list[Kernel]:
        count, hidden = passes * shard.size("batch", "length"), shard.size("hidden")
        matmul = Matmul(count, self.streams, self.streams, hidden, self.dtypes[0], tiled=False)
        return [Kernel(passes * shard.total_bytes(), matmul)]

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return self._mixing(shard, 1)

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return self._mixing(shard, 2)
