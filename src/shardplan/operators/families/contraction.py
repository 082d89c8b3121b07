"""The kernels of operators that multiply two tensors and sum over some factors."""

from dataclasses import dataclass
from typing import ClassVar

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Product
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import Kept, Shard, Usage


@dataclass(frozen=True, repr=False)
class Contraction(OperatorInfo):
    """Priced as matrix products. An input that is not multiplied is a bias."""

    multiplied: ClassVar[tuple[int, int]] = (0, 1)

    def require_one_dtype(self) -> None:
        """Refuse to multiply two types."""
        a, b = self.multiplied
        if self.dtypes[a] != self.dtypes[b]:
            raise ShardplanError(
                f"{self.type} of {self.inputs[a]} and {self.inputs[b]} mixes {self.dtypes[a]} and"
                f" {self.dtypes[b]}; Cast one of them"
            )

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return (self.dtypes[self.multiplied[0]],)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        pairs = (self.multiplied, self.multiplied[::-1])
        return Kept(frozenset(other for own, other in pairs if own in gradients))

    def product_factors(self) -> tuple[set[int], set[int], set[int], set[int]]:
        """Count, rows, depth and columns. A batch factor of one input only lengthens that input."""
        a, b, output = (set(self.rule.places[index]) for index in (*self.multiplied, -1))
        return a & b & output, (a - b) & output, (a & b) - output, (b - a) & output

    def product_sizes(self, shard: Shard) -> list[Amount] | None:
        """The local sizes of those four; None if the work is no matrix product."""
        return list(map(shard.product, self.product_factors()))

    def _products(self, shard: Shard) -> list[Product | None]:
        """The forward product, then the one for each multiplied input's gradient."""
        if (sizes := self.product_sizes(shard)) is None:
            return [None] * 3
        (count, m, k, n), (dtype,) = sizes, self.output_dtypes
        return [Product(count, *each, dtype) for each in ((m, k, n), (m, n, k), (k, m, n))]

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(shard.total_bytes(), self._products(shard)[0])]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        products = dict(zip(self.multiplied, self._products(shard)[1:], strict=True))
        return [
            Kernel(shard.total_bytes(), products[index])
            if index in products
            else Kernel(shard.output_bytes[0] + shard.input_bytes[index])
            for index in sorted(usage.gradients)
        ]
