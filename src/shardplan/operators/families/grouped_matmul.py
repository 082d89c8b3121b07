"""Each expert's rows times that expert's matrix."""

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel, Matmul
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.dimensions import MAX_PARTS
from shardplan.operators.families.unknown import Unknown
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Shard, Usage

# Assumed, for a router that is trained to balance: the fullest expert shard's load over the mean.
IMBALANCE = 1.2
# PyTorch's matmuls of (rows sorted by expert, weight of (experts, in, out), each expert's end).
SORTED_MATMULS = ("aten._grouped_mm", "transformers.grouped_mm_fallback")


def is_unsplit_grouped_matmul(info: OperatorInfo) -> bool:
    """Whether it is the experts' matmul of a traced mixture that became no GroupedMatMul."""
    is_named = isinstance(info, Unknown) and info.label in SORTED_MATMULS
    return is_named and list(map(len, info.inputs[:3])) == [2, 3, 1]


def unsplit_grouped_matmul(info: OperatorInfo) -> Matmul:
    """Its arithmetic, with the rows spread evenly over the experts."""
    (rows, _), (experts, inputs, outputs) = info.inputs[:2]
    return Matmul(experts, rows / experts, inputs, outputs, info.dtypes[0])


def check_imbalance(imbalance: float) -> None:
    """Refuse one below 1."""
    if imbalance < 1:
        raise ShardplanError(
            f"imbalance is {imbalance}; it is the fullest load over the mean, so use 1 or more"
        )


class GroupedMatMul(Contraction):
    """(rows as Dispatch gives them, weight of (experts, out, in), optional bias of (experts, out)),
    cut into `output_num` results, whose columns take turns if they are `interleaved`. Without
    `transpose_b`, the weight is (experts, in, out). It splits the experts, and as MatMul does.
    Split experts wait for the fullest shard, which has `imbalance` times the mean load.
    """

    output_num: int = 1
    imbalance: float = IMBALANCE
    transpose_b: bool = True
    interleaved: bool = False

    def declare(self) -> Rule:
        x, weight, *biases = self.require_inputs("rows", "weight", "bias", optional=1)
        operation = f"GroupedMatMul of {x} and {weight}"
        weight = weight if self.transpose_b else weight[:1] + weight[:0:-1]
        if len(x) < 3 or len(weight) != 3 or weight[0] % x[0] or x[-1] != weight[2]:
            raise ShardplanError(
                f"{operation} needs rows of (experts, ..., slots, in) and a weight of (experts,"
                " out, in)"
            )
        if biases not in ([], [weight[:2]]):
            raise ShardplanError(f"{operation} needs a bias of {weight[:2]}, not {biases[0]}")
        if not 1 <= self.output_num <= MAX_PARTS or weight[1] % self.output_num:
            raise ShardplanError(
                f"{operation} can't cut {weight[1]} columns into {self.output_num} equal parts;"
                f" output_num must divide them, and be at most {MAX_PARTS}"
            )
        check_imbalance(self.imbalance)
        self.require_one_dtype()
        rows = " ".join(sizes := {"experts": x[0]} | named("d", x[1:-1]))
        sizes |= {"k": x[-1], "n": weight[1] // self.output_num}
        results = ", ".join([f"{rows} n"] * self.output_num)
        stack, columns = "(experts neighbours)", "(n parts)" if self.interleaved else "(parts n)"
        operands = [f"{stack} {columns} k" if self.transpose_b else f"{stack} k {columns}"]
        operands += [f"{stack} {columns}" for _ in biases]
        return Rule.parse(
            f"{rows} k, {', '.join(operands)} -> {results}",
            sizes | {"neighbours": weight[0] // x[0], "parts": self.output_num},
            whole=["neighbours", "parts"],
            roles={"experts": "expert"},
        )

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return self.dtypes[:1] * self.output_num

    def _kernels(self, shard: Shard, usage: Usage, gradient: int | None) -> list[Kernel]:
        """No shard has more than all the rows. Unfused, each expert's are copied out and back.

        Each expert's matmul starts and drains on its own, which costs what a launch does.
        """
        load = np.minimum(self.imbalance, self.inputs[0][0] / shard.size("experts"))
        m = load * shard.size("d") / shard.size("neighbours")
        k, n = shard.size("k"), shard.product(self.rule.inputs[1][1 if self.transpose_b else 2])
        sizes = {None: (m, k, n), 0: (m, n, k), 1: (k, m, n)}[gradient]
        rows = load * sum(shard.output_bytes, start=shard.input_bytes[0])
        matmul = Matmul(shard.size("experts", "neighbours"), *sizes, self.dtypes[0])
        copies = Kernel(2 * rows, launches=3 * self.inputs[1][0] - 1)
        return [
            Kernel(rows + shard.input_bytes[1], matmul, matmul.count),
            *[copies] * usage.unfused,
        ]

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return self._kernels(shard, usage, None)

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        multiplied = sorted(usage.gradients - {2})
        kernels = [each for index in multiplied for each in self._kernels(shard, usage, index)]
        if 2 in usage.gradients:  # the bias's is a sum over the rows
            kernels.append(Kernel(sum(shard.output_bytes, start=shard.input_bytes[2])))
        return kernels
