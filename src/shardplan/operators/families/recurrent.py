"""Mixers whose state has one size at any length: a short convolution, and two linear recurrences.

Each head of a recurrence has a matrix, which decays at every token, gains that token's key times
its value, and is read by the query. Training runs it in chunks: within one as masked attention, and
between them through the matrices (Dao and Gu, 2024; Yang et al., 2025). A sequence stays whole.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount, Kernel, Matmul
from shardplan.operators.families.stateful import State, Stateful
from shardplan.operators.rule import Rule
from shardplan.operators.work import Shard, Usage

_KEYS = "batch length (KV_heads width)"
_VALUES = "batch length (KV_heads groups value_width)"
_BY_TOKEN, _BY_HEAD = "batch length (KV_heads groups)", "(KV_heads groups)"
_MATRICES = "batch (KV_heads groups) width value_width"


class CausalConv(Stateful):
    """(x of (batch, length, channels), weight of (channels, 1, taps), optional bias). Each channel
    mixes its last tokens, and then goes through SiLU. The batch and the channels split.
    """

    def declare(self) -> Rule:
        operands = ["batch length channels", "channels 1 taps"]
        operands += ["channels"] if len(self.inputs) - self.state_count > 2 else []
        operands += ["batch channels taps"] if self.decodes else []
        (batch, length, channels), weight, *_ = self.require_ranks(operands)
        sizes = {"batch": batch, "length": length, "channels": channels, "taps": weight[2]}
        return self.checked_rule(operands, operands[0], sizes, ["batch", "channels"])

    def states(self, context: int) -> dict[str, State]:
        (batch, _, channels), (*_, taps) = self.inputs[:2]
        return {"conv_state": State((batch, channels, taps), self.dtypes[0])}


class Recurrence(Stateful, base=True):
    """`key_heads` have queries and keys, and each serves a group of the heads that have values."""

    key_heads: int
    chunk: int = 64

    # How many kernels the published implementation launches, forward and backward.
    launches: ClassVar[tuple[int, int]]

    def _rule(self, gates: list[str]) -> Rule:
        operands = [_KEYS, _KEYS, _VALUES, *gates, *([_MATRICES] if self.decodes else [])]
        (batch, length, keys), _, (*_, values), (*_, heads), *_ = self.require_ranks(operands)
        if self.key_heads < 1 or self.chunk < 1:
            raise ShardplanError(f"{self.type} needs key_heads and chunk of 1 or more")
        sizes = {"batch": batch, "KV_heads": self.key_heads, "groups": heads // self.key_heads}
        sizes |= {"length": length, "width": keys // self.key_heads, "value_width": values // heads}
        return self.checked_rule(operands, _VALUES, sizes, ["batch", "KV_heads", "groups"])

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return (self.dtypes[2],)

    def states(self, context: int) -> dict[str, State]:
        batch, _, heads = self.inputs[3]
        shape = batch, heads, self.size_of("width"), self.size_of("value_width")
        return {"recurrent_state": State(shape, "float32")}

    @abstractmethod
    def _multiplications(self, groups: Amount, width: Amount, value_width: Amount) -> Amount:
        """For one token and one head."""

    @abstractmethod
    def _scratch_bytes(self, width: Amount, value_width: Amount) -> Amount:
        """What its kernels pass to each other through memory, for one token and one head."""

    def _kernel(self, shard: Shard, passes: int, launches: int) -> Kernel:
        groups, width, value_width = map(shard.size, ("groups", "width", "value_width"))
        chunks = shard.size("batch", "KV_heads", "groups") * np.ceil(
            shard.size("length") / self.chunk
        )
        depth = self._multiplications(groups, width, value_width) / value_width
        matmul = Matmul(passes * chunks, self.chunk, depth, value_width, self.dtypes[2])
        scratch = 2 * chunks * self.chunk * self._scratch_bytes(width, value_width)
        return Kernel(passes * (shard.total_bytes() + scratch), matmul, launches)

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """A step of decoding reads each matrix and writes it back."""
        if self.decodes:
            return [Kernel(shard.total_bytes() + shard.input_bytes[-1])]
        return [self._kernel(shard, 1, self.launches[0])]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """It makes the chunks' matrices again, and then two gradients for each matmul."""
        return [self._kernel(shard, 3, self.launches[1])]

    def useful_flops(self, usage: Usage) -> float:
        matmul = self.forward(self.whole, usage)[0].matmul
        return float(np.sum(matmul.flops)) * (3 if usage.gradients else 1) if matmul else 0.0


class GatedDeltaRule(Recurrence):
    """(query, key, value, log of the decay, rate of writing, optional log of each head's speed and
    its bias). A token first erases what the matrix holds for its key. Heads are packed as Attention
    takes them, and the two gates are (batch, length, heads). With the last two inputs, the log of
    the decay is -speed x softplus(the fourth + bias). The batch and the heads split.
    """

    launches = (8, 12)  # fla/ops/gated_delta_rule/chunk.py, with its norms of queries and keys

    def declare(self) -> Rule:
        has_speeds = len(self.inputs) - self.state_count > 5
        return self._rule([_BY_TOKEN, _BY_TOKEN, *([_BY_HEAD] * 2 if has_speeds else [])])

    def _multiplications(self, groups: Amount, width: Amount, value_width: Amount) -> Amount:
        """Scores of keys and of queries, their values, and three matmuls with the matrix."""
        return self.chunk * (2 * width + value_width) + 3 * width * value_width

    def _scratch_bytes(self, width: Amount, value_width: Amount) -> Amount:
        """A chunk's matrix and its triangular system, and the keys and values that solve that."""
        elements = width * value_width / self.chunk + self.chunk + width + 2 * value_width
        return elements * element_bytes(self.dtypes[2])

    def statistic_bytes(self, shard: Shard) -> Amount:
        """Each chunk's solved system is kept."""
        rows = shard.size("batch", "length", "KV_heads", "groups")
        return rows * self.chunk * element_bytes(self.dtypes[2])


class Mamba2(Recurrence):
    """(C, B, x, time step, log of each head's speed, the step's bias, D). C, B and x are the
    queries, keys and values, with heads packed as Attention takes them. The step is (batch, length,
    heads), and goes through softplus. The batch and the heads split.
    """

    launches = (5, 11)  # mamba_ssm/ops/triton/ssd_combined.py

    def declare(self) -> Rule:
        return self._rule([_BY_TOKEN, _BY_HEAD, _BY_HEAD, _BY_HEAD])

    def _multiplications(self, groups: Amount, width: Amount, value_width: Amount) -> Amount:
        """Scores, which a group shares; their values; and two matmuls with the matrix."""
        return self.chunk * (width / groups + value_width) + 2 * width * value_width

    def _scratch_bytes(self, width: Amount, value_width: Amount) -> Amount:
        """A chunk's own matrix in float32, and the one that reaches it."""
        both = element_bytes("float32") + element_bytes(self.dtypes[2])
        return both * width * value_width / self.chunk
