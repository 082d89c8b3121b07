"""What an operator is told when it states its work, and what it says in return."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.hardware.kernels import Amount
from shardplan.layout.layout import at_end
from shardplan.operators.rule import Rule

# Statistics that an operator reduces or keeps (means, maxima, log-sums) are float32.
STATISTIC_BYTES = 4


@dataclass(frozen=True)
class Kept:
    """The values that a backward pass reads."""

    inputs: frozenset[int] = frozenset()
    output: bool = False


@dataclass(frozen=True)
class Usage:
    """How a graph uses an operator."""

    gradients: frozenset[int] = frozenset()  # the inputs that need one
    kept: Kept = Kept()
    fused_inputs: frozenset[int] = frozenset()  # made in the same kernel, never in memory
    fused_output: bool = False
    fused_backward: bool = False  # a later operator of the chain launches the backward kernel
    unfused: bool = False  # it runs as plain kernels, which no compiler fuses


class Shard:
    """The part of an operator that one device runs, under each of many strategies.

    Dynamic sizes are at their maximum, or with `least` at their minimum.
    """

    def __init__(
        self,
        rule: Rule,
        element_bytes: Sequence[int],
        factor_splits: Sequence[Sequence[int]] | NDArray[np.intp],
        least: bool = False,
    ) -> None:
        splits = np.reshape(factor_splits, (len(factor_splits), len(rule.sizes))).T
        self._sizes = list(np.ceil(np.array(at_end(rule.sizes, least=least))[:, None] / splits))
        self._rule, self._ones = rule, np.ones(len(factor_splits))
        sizes = map(self.product, rule.places)
        operands = [size * width for size, width in zip(sizes, element_bytes, strict=True)]
        self.input_bytes: list[Amount] = operands[: len(rule.inputs)]
        self.output_bytes: list[Amount] = operands[len(rule.inputs) :]

    def scaled(self, shares: Mapping[int, Amount]) -> "Shard":
        """With some inputs held in these shares of their bytes."""
        other = copy.copy(self)
        other.input_bytes = [own * shares.get(at, 1) for at, own in enumerate(self.input_bytes)]
        return other

    def unbounded(self, name: str) -> "Shard":
        """With no limit to the size of one factor. The operands' bytes stay as they are."""
        other, pairs = copy.copy(self), zip(self._rule.factors, self._sizes, strict=True)
        other._sizes = [size * np.inf if factor.name == name else size for factor, size in pairs]
        return other

    def size(self, *prefixes: str) -> Amount:
        """The product of the local sizes of the factors whose names start like these."""
        factors = enumerate(self._rule.factors)
        return self.product(number for number, own in factors if own.name.startswith(prefixes))

    def product(self, factors: Iterable[int]) -> Amount:
        """The product of the local sizes of the factors with these numbers."""
        return math.prod((self._sizes[factor] for factor in factors), start=self._ones)

    def total_bytes(self, inputs: frozenset[int] | None = None) -> Amount:
        """The bytes of these inputs; by default of every input and output."""
        if inputs is None:
            return sum((*self.input_bytes, *self.output_bytes), start=0.0)
        return sum((self.input_bytes[index] for index in inputs), start=0.0)
