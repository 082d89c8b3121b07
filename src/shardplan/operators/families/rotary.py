"""Rotary position embedding."""

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel
from shardplan.layout.layout import Shape
from shardplan.operators.families.dimensions import stretched
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import Kept, Shard, Usage


class RotaryEmbedding(OperatorInfo):
    """(x, optional cosine and sine tables that broadcast to (batch, 1, length, width)). All but a
    head's width splits.

    On (batch, heads, length, width), or with `heads` on (batch, length, heads x width). Without
    tables, the kernel makes them. `scaled` says that they carry YaRN's factor.
    """

    heads: int | None = None
    scaled: bool = False

    def declare(self) -> Rule:
        x, *tables = self.require_inputs("x", "cos", "sin", optional=2)
        if self.heads is None and len(x) == 4:
            (batch, heads, length, width), operand = x, "batch heads length width"
        elif self.heads and self.heads > 0 and len(x) == 3 and x[2] % self.heads == 0:
            (batch, length, _), heads, width = x, self.heads, x[2] // self.heads
            operand = "batch length (heads width)"
        else:
            raise ShardplanError(
                f"RotaryEmbedding got {x} and heads={self.heads}; give (batch, heads, length,"
                " width), or (batch, length, heads x width) with heads"
            )
        target = {"batch": batch, "1": 1, "length": length, "width": width}
        words = [_table_words(table, target) for table in tables]
        if width % 2 or None in words:
            raise ShardplanError(
                f"RotaryEmbedding of {x} needs heads of even width, and any tables of shape"
                f" {(length, width)}, or another that broadcasts to {tuple(target.values())}; the"
                f" width is {width} and the tables are {tables}"
            )
        return Rule.parse(
            f"{operand}{''.join(f', {each}' for each in words)} -> {operand}",
            {"batch": batch, "heads": heads, "length": length, "width": width},
            whole=["width"],
            roles={"heads": "heads", "length": "sequence"},
        )

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return _three_kernels(shard) if usage.unfused else super().forward(shard, usage)

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return _three_kernels(shard) if usage.unfused else super().backward(shard, usage)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(0 if gradients - {0} else 1, len(self.inputs))))


def _three_kernels(shard: Shard) -> list[Kernel]:
    """A product with the cosines, then each half of the result gains a term from the other half."""
    return [Kernel(shard.total_bytes() + 3 * shard.output_bytes[0], launches=3)]


def _table_words(table: Shape, target: dict[str, int]) -> str | None:
    leading, words = table[: -len(target)], stretched(table[-len(target) :], target)
    if words is None or any(size != 1 for size in leading):
        return None
    return " ".join(["1"] * len(leading) + words)
