"""Rotary position embedding."""

from dataclasses import dataclass

from shardplan.errors import ShardplanError
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import Kept


@dataclass(frozen=True, repr=False)
class RotaryEmbedding(OperatorInfo):
    """On (batch, heads, length, width), or with `heads` on (batch, length, heads x width).

    The cosine and sine tables, each (length, width), may be left out: the kernel then makes them.
    """

    heads: int | None = None

    types = ("RotaryEmbedding",)

    def declare(self) -> Rule:
        self.require_inputs("x", "cos", "sin", optional=2)
        x, *tables = self.inputs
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
        if width % 2 or any(table != (length, width) for table in tables):
            raise ShardplanError(
                f"RotaryEmbedding of {x} needs heads of even width, and any tables of shape"
                f" {(length, width)}; the width is {width} and the tables are {tables}"
            )
        return Rule.parse(
            f"{operand}{', length width' * len(tables)} -> {operand}",
            {"batch": batch, "heads": heads, "length": length, "width": width},
            whole=["width"],
            roles={"heads": "heads", "length": "sequence"},
        )

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(0 if gradients - {0} else 1, len(self.inputs))))
