"""Matrix products, with transposes and broadcast batch dimensions."""

from dataclasses import dataclass

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Product
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, broadcast
from shardplan.operators.work import Kept, Shard, Usage


@dataclass(frozen=True, repr=False)
class MatMul(OperatorInfo):
    """`a @ b` over the last two dimensions."""

    transpose_a: bool = False
    transpose_b: bool = False

    types = ("MatMul", "BatchMatMul")

    def declare(self) -> Rule:
        self.require_inputs("a", "b")
        a, b = self.inputs
        operation = f"{self.type} of {a} and {b}"
        if min(len(a), len(b)) < 2:
            raise ShardplanError(
                f"{operation} needs two dimensions in each; reshape (n,) to (1, n)"
            )
        if self.dtypes[0] != self.dtypes[1]:
            raise ShardplanError(f"{operation} mixes {' and '.join(self.dtypes)}; Cast one of them")
        m, k = a[:-3:-1] if self.transpose_a else a[-2:]
        depth, n = b[:-3:-1] if self.transpose_b else b[-2:]
        if k != depth:
            raise ShardplanError(
                f"{operation} contracts size {k} with size {depth}; make them equal, or check"
                " transpose_a and transpose_b"
            )
        if not (batch := broadcast([a[:-2], b[:-2]], "batch")):
            raise ShardplanError(
                f"{operation} can't broadcast batch dimensions {a[:-2]} and {b[:-2]}; each pair"
                " must be equal, or one of them 1"
            )
        sizes, (left, right) = batch
        left += " k m" if self.transpose_a else " m k"
        right += " n k" if self.transpose_b else " k n"
        text = f"{left}, {right} -> {' '.join(sizes)} m n"
        return Rule.parse(text, sizes | {"m": m, "k": k, "n": n})

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(1 - index for index in gradients))

    def _sizes(self, shard: Shard) -> tuple[Amount, Amount, Amount, Amount]:
        """Count, rows, depth and columns. A batch factor of one input only lengthens that input."""
        a, b, output = (set(places) for places in self.rule.places)
        shared, rows, depth, columns = a & b & output, a - b, (a & b) - output, b - a
        return (
            shard.product(shared),
            shard.product(rows),
            shard.product(depth),
            shard.product(columns),
        )

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(shard.total_bytes(), Product(*self._sizes(shard), self.dtypes[0]))]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        count, m, k, n = self._sizes(shard)
        products = (
            Product(count, m, n, k, self.dtypes[0]),
            Product(count, k, m, n, self.dtypes[0]),
        )
        return [Kernel(shard.total_bytes(), products[index]) for index in sorted(usage.gradients)]
