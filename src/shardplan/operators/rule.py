"""An operator's factors, and which dimensions of its operands they make up.

As in Shardy's sharding rules, a factor is one loop of the operator, such as a matmul's `k`. A
strategy gives each mesh axis a factor to split, or none. Every operand's layout follows from where
it has those factors, and so do the partial sums and the gradients' layouts.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from shardplan.layout.arrangements import Slot
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Placement, Shape
from shardplan.sizes import Dynamic

FactorKind = Literal["free", "summed", "reduced", "whole"]
# For each dimension, the numbers of the factors whose product it is, outermost first.
Operand = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Factor:
    """One loop of an operator.

    Splitting a summed factor leaves a partial sum. A reduced one is put together inside the
    operator, by the exchanges that it declares.
    """

    name: str
    size: int
    kind: FactorKind
    role: str | None = None
    last_resort: bool = False  # split only where the factor before it has no room
    uneven: bool = False  # its pieces need not divide it


@dataclass(frozen=True, repr=False)
class Rule:
    """Prints like `m k, k n -> m n`. A strategy is a `Layout` whose dimensions are the factors."""

    factors: tuple[Factor, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @classmethod
    def parse(
        cls,
        text: str,
        sizes: Mapping[str, int],
        *,
        whole: Collection[str] = (),
        reduced: Collection[str] = (),
        last_resort: Collection[str] = (),
        uneven: Collection[str] = (),
        roles: Mapping[str, str] | None = None,
    ) -> "Rule":
        """`(a b)` is one dimension of two factors, and `1` is a dimension of none.

        A factor that no output has is summed, unless listed as whole or reduced. `sizes` gives
        the factors' order in a device matrix.
        """
        numbers = {name: number for number, name in enumerate(sizes)}

        def operand(part: str) -> Operand:
            return tuple(tuple(numbers[name] for name in names) for names in dimensions_in(part))

        inputs, outputs = (tuple(map(operand, side.split(","))) for side in text.split("->"))
        survivors = {factor for output in outputs for factors in output for factor in factors}

        def kind(name: str) -> FactorKind:
            if name in whole:
                return "whole"
            if name in reduced:
                return "reduced"
            return "free" if numbers[name] in survivors else "summed"

        roles = roles or {}
        factors = (
            Factor(name, size, kind(name), roles.get(name), name in last_resort, name in uneven)
            for name, size in sizes.items()
        )
        return cls(tuple(factors), inputs, outputs)

    def __repr__(self) -> str:
        def dimension(factors: tuple[int, ...]) -> str:
            names = " ".join(self.factors[factor].name for factor in factors) or "1"
            return f"({names})" if len(factors) > 1 else names

        sides = (self.inputs, self.outputs)
        return " -> ".join(", ".join(" ".join(map(dimension, o)) for o in side) for side in sides)

    @cached_property
    def sizes(self) -> Shape:
        """Each factor's size."""
        return tuple(factor.size for factor in self.factors)

    @cached_property
    def places(self) -> tuple[dict[int, Placement], ...]:
        """For each input, then each output: where in it each of its factors starts."""
        return tuple(
            {
                factor: (dimension, math.prod(self.sizes[outer] for outer in factors[:position]))
                for dimension, factors in enumerate(operand)
                for position, factor in enumerate(factors)
            }
            for operand in (*self.inputs, *self.outputs)
        )

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The start of each factor that can be split."""
        return tuple(
            Slot(number, 1, factor.last_resort, factor.uneven)
            for number, factor in enumerate(self.factors)
            if factor.kind != "whole" and factor.size > 1
        )

    def with_fixed_starts(self) -> "Rule":
        """A factor inside a dynamic one stays whole: where its pieces lie changes with the size."""
        starts = (pair for places in self.places for pair in places.items())
        moving = {factor for factor, (_, blocks) in starts if isinstance(blocks, Dynamic)}
        return self._changed(moving, kind="whole")

    @cached_property
    def uneven(self) -> "Rule":
        """With uneven splits allowed wherever padding the shards with zeros would do no harm.

        Padding would shift the other factors of a dimension, and enter a reduced one's statistics,
        but a loss can mask the padding of its vocabulary.
        """
        numbers = {
            number
            for number, factor in enumerate(self.factors)
            if factor.kind in ("free", "summed")
            or (factor.kind, factor.role) == ("reduced", "vocabulary")
        }
        for operand in (*self.inputs, *self.outputs):
            for factors in operand:
                if sum(self.sizes[factor] > 1 for factor in factors) > 1:
                    numbers.difference_update(factors)
        return self._changed(numbers, uneven=True)

    def _changed(self, numbers: Collection[int], **changes: Any) -> "Rule":
        factors = (replace(f, **changes) if n in numbers else f for n, f in enumerate(self.factors))
        return replace(self, factors=tuple(factors)) if numbers else self

    def shape(self, operand: Operand) -> Shape:
        """An operand's whole shape."""
        return tuple(math.prod(self.sizes[factor] for factor in factors) for factors in operand)

    def axes_on(self, kind: FactorKind, strategy: Layout) -> tuple[int, ...]:
        """The mesh axes that split factors of this kind."""
        factors = (factor for factor, _ in strategy)
        return tuple(a for a, f in enumerate(factors) if f >= 0 and self.factors[f].kind == kind)

    def input_layouts(self, index: int, strategies: Sequence[Layout]) -> list[Layout]:
        """How each strategy needs an input to lie."""
        return self._layouts(index, strategies, (), PARTIAL)

    def gradient_layouts(self, index: int, strategies: Sequence[Layout]) -> list[Layout]:
        """An input's gradient is partial on every axis that splits a factor the input lacks."""
        return self._layouts(index, strategies, range(len(self.factors)), REPLICATED)

    def output_layouts(self, index: int, strategies: Sequence[Layout]) -> list[Layout]:
        """How each strategy leaves an output."""
        summed = [number for number, factor in enumerate(self.factors) if factor.kind == "summed"]
        return self._layouts(len(self.inputs) + index, strategies, summed, PARTIAL)

    def _layouts(
        self, operand: int, strategies: Sequence[Layout], summed: Iterable[int], passed: Placement
    ) -> list[Layout]:
        places, partial = self.places[operand], set(summed)
        translation = {REPLICATED: REPLICATED, PARTIAL: passed}
        for factor, blocks in set().union(*strategies) - set(translation):
            if factor in places:
                translation[factor, blocks] = (places[factor][0], places[factor][1] * blocks)
            else:
                translation[factor, blocks] = PARTIAL if factor in partial else REPLICATED
        by_axis = [map(translation.__getitem__, axis) for axis in zip(*strategies, strict=True)]
        return list(map(Layout, zip(*by_axis, strict=True)))


def dimensions_in(part: str) -> list[list[str]]:
    """The names of the factors of each dimension, in one operand's part of a rule."""
    words = re.findall(r"\(.*?\)|\S+", part)
    return [[name for name in word.strip("()").split() if name != "1"] for word in words]


def named(prefix: str, shape: Shape) -> dict[str, int]:
    """A factor for each dimension: `d0`, `d1`, ..."""
    return {f"{prefix}{index}": size for index, size in enumerate(shape)}


def broadcast(shapes: Sequence[Shape], prefix: str) -> tuple[dict[str, int], list[str]] | None:
    """The factors of numpy's broadcast, and each shape in those factors; None if they clash."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    if any(len({1, *sizes}) > 2 for sizes in zip(*padded, strict=True)):
        return None
    factors = named(prefix, tuple(map(max, zip(*padded, strict=True))))
    words = [
        " ".join(
            name if size == factors[name] else "1"
            for name, size in zip(list(factors)[rank - len(shape) :], shape, strict=True)
        )
        for shape in shapes
    ]
    return factors, words
