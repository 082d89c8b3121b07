"""The keys and values of latent attention, with their heads packed."""

from dataclasses import dataclass

from shardplan.errors import ShardplanError
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule


@dataclass(frozen=True, repr=False)
class ExpandKV(OperatorInfo):
    """(each head's key and value side by side, a rotated key that all heads share), both (batch,
    length, ...), gives keys that end in the shared one, and values. Batch, length and heads split.
    """

    heads: int
    value_width: int

    types = ("ExpandKV",)

    def declare(self) -> Rule:
        self.require_inputs("pairs", "shared key")
        pairs, shared = self.inputs
        fits = len(pairs) == len(shared) == 3 and pairs[:2] == shared[:2] and self.heads > 0
        if not fits or pairs[2] % self.heads or not 0 < self.value_width < pairs[2] // self.heads:
            raise ShardplanError(
                f"ExpandKV got {pairs} and {shared}; give (batch, length, {self.heads} heads x (key"
                f" width + {self.value_width})) and (batch, length, shared width)"
            )
        pair = pairs[2] // self.heads
        widths = {"pair": pair, "shared": shared[2], "value": self.value_width}
        widths["key"] = pair - self.value_width + shared[2]
        return Rule.parse(
            "batch length (heads pair), batch length shared"
            " -> batch length (heads key), batch length (heads value)",
            {"batch": pairs[0], "length": pairs[1], "heads": self.heads} | widths,
            whole=widths,
            roles={"heads": "heads"},
        )
