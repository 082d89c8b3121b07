"""Sending each token to some of many experts, and adding up what comes back.

The experts' rows are `(experts, ..., slots, hidden)`, with as many slots as the mean load. Slots
split as the tokens do, so going from split tokens to split experts is an ordinary all-to-all.
"""

import math
from collections.abc import Sequence
from typing import Literal

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Kept, Shard, Usage
from shardplan.sizes import multiple


class Router(OperatorInfo):
    """(logits of (..., experts)) gives each token's `k` best scores, which add up to 1 with
    `normalize`, and their experts. Only the tokens split.
    """

    k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True

    def declare(self) -> Rule:
        (logits,) = self.require_inputs("logits")
        experts = logits[self.require_axis(-1)]
        if not 1 <= self.k <= experts:
            raise ShardplanError(
                f"a token can't go to {self.k} of {experts} experts; use 1 to {experts}"
            )
        tokens = " ".join(sizes := named("d", logits[:-1]))
        return Rule.parse(
            f"{tokens} scores -> {tokens} choices, {tokens} choices",
            sizes | {"scores": experts, "choices": self.k},
            whole=["scores", "choices"],
            roles={"scores": "scores"},  # they are no features, for tensor parallelism to split
        )

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return (self.dtypes[0], "int64")

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([0]))


def _rounds(text: str, tokens: Shape, experts: int, k: int, hidden: int) -> Rule:
    """A round is the fewest tokens whose choices fill the same number of slots for every expert."""
    shared, outer = math.gcd(experts, k), named("d", tokens[:-1])
    sizes = {"experts": experts, **outer, "rounds": tokens[-1] // (experts // shared)}
    sizes |= {"tokens": experts // shared, "slots": k // shared, "hidden": hidden}
    leading = " ".join(outer)
    return Rule.parse(
        text.format(tokens=f"{leading} (rounds tokens)", slots=f"experts {leading} (rounds slots)"),
        sizes | ({"choices": k} if "choices" in text else {}),
        whole=["tokens", "slots", "choices", "hidden"],
        roles={"experts": "expert"},
    )


class Dispatch(OperatorInfo):
    """(x of (..., length, hidden), weights and choices of (..., length, k)) gives a row for each
    choice, as (experts, ..., slots, hidden), its weight, and its origin. Tokens and experts split.

    A round's choices are sorted by expert, and an origin is a place among them before that. Where
    `experts` doesn't divide length x k, neighbouring experts share their slots.
    """

    experts: int

    index_inputs = (2,)

    def declare(self) -> Rule:
        x, weights, choices = self.require_inputs("x", "weights", "choices")
        if len(x) < 2 or weights != choices or x[:-1] != choices[:-1]:
            raise ShardplanError(
                f"Dispatch got {x}, {weights} and {choices}; give x of (..., length, hidden), and"
                " weights and choices of (..., length, k)"
            )
        if (k := choices[-1]) > self.experts:
            raise ShardplanError(
                f"a token can't go to {k} of {self.experts} experts; give at least {k} experts"
            )
        text = "{tokens} hidden, {tokens} choices, {tokens} choices"
        text += " -> {slots} hidden, {slots}, {slots}"
        return _rounds(text, x[:-1], math.gcd(self.experts, multiple(x[-2]) * k), k, x[-1])

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return (*self.dtypes[:2], "int64")

    @property
    def differentiable_inputs(self) -> Sequence[int]:
        return (0, 1)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([2]))

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """Sort the choices, then copy a row for each."""
        rows, weights, origins = shard.output_bytes
        sorting = shard.total_bytes(frozenset([1, 2])) + weights + origins
        return [Kernel(sorting), Kernel(2 * rows)]


class Combine(OperatorInfo):
    """(rows, weights, origins), shaped as Dispatch gives them, makes the weighted sum of each
    token's `k` rows. Tokens split, and splitting the experts leaves a partial sum.
    """

    k: int

    index_inputs = (2,)

    def declare(self) -> Rule:
        rows, weights, origins = self.require_inputs("rows", "weights", "origins")
        if len(rows) < 3 or not rows[:-1] == weights == origins:
            raise ShardplanError(
                f"Combine got {rows}, {weights} and {origins}; give rows of (experts, ..., slots,"
                " hidden), and weights and origins of (experts, ..., slots)"
            )
        experts, *outer, slots, hidden = rows
        if self.k < 1 or experts * slots % self.k:
            raise ShardplanError(
                f"Combine can't add up {experts} x {slots} rows, {self.k} to a token; give the k"
                " of the choices that were dispatched"
            )
        tokens = (*outer, experts * slots // self.k)
        text = "{slots} hidden, {slots}, {slots} -> {tokens} hidden"
        return _rounds(text, tokens, experts, self.k, hidden)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([2, *(1 - index for index in gradients)]))
