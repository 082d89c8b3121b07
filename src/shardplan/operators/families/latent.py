"""The queries, keys and values of latent attention, with their heads packed."""

from dataclasses import replace

from shardplan.errors import ShardplanError
from shardplan.operators.families.rotary import RotaryEmbedding
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule


class ExpandKV(OperatorInfo):
    """(each head's key and value side by side, a rotated key that all heads share), both (batch,
    length, ...), gives keys that end in the shared one, and values. Batch, length and heads split.
    """

    heads: int
    value_width: int

    def declare(self) -> Rule:
        pairs, shared = self.require_inputs("pairs", "shared key")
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


class PartialRotary(RotaryEmbedding):
    """RotaryEmbedding of the last `rotated` elements of each of `heads` packed heads, with tables
    that wide, or of the first if they are `leading`. `interleaved` pairs lie side by side, and come
    out in two halves.
    """

    rotated: int
    interleaved: bool = False
    leading: bool = False

    def declare(self) -> Rule:
        self.require_inputs("x", "cos", "sin", optional=2)
        (x, *tables), heads = self.inputs, self.heads or 0
        if len(x) != 3 or heads < 1 or x[2] % heads or not 0 < self.rotated <= x[2] // heads:
            raise ShardplanError(
                f"PartialRotary got {x} and heads={self.heads}; give (batch, length, heads x"
                f" width), with heads at least {self.rotated} wide"
            )
        turning = replace(self, inputs=((*x[:2], heads * self.rotated), *tables))
        rule = RotaryEmbedding.declare(turning)
        *factors, rotated = rule.factors
        width = replace(rotated, name="head_width", size=x[2] // heads)
        whole = (*rule.inputs[0][:2], (rule.inputs[0][2][0], len(rule.factors)))
        return Rule((*factors, rotated, width), (whole, *rule.inputs[1:]), (whole,))
