"""A layer's routed MLPs as one operator, as serving engines run them."""

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Kernel, Matmul
from shardplan.operators.families.grouped_matmul import IMBALANCE, check_imbalance
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Shard, Usage


class Experts(OperatorInfo):
    """(x, weights and choices as Router gives them, (experts, 2 x features, hidden), (experts,
    hidden, features), optional biases of those two), for inference. Experts with no gate have only
    `features` rows in the first matrix. `transpose_b` and `interleaved` are GroupedMatMul's. Tokens
    split; splitting experts or features leaves a partial sum. Only the experts that some token
    chooses are read.
    """

    imbalance: float = IMBALANCE
    transpose_b: bool = True
    interleaved: bool = False

    index_inputs = (2,)

    def declare(self) -> Rule:
        names = "x", "weights", "choices", "gate and up", "down", "up's bias", "down's bias"
        x, _, choices, up, down, *biases = self.require_inputs(*names, optional=2)
        check_imbalance(self.imbalance)
        error = ShardplanError(
            f"Experts got {', '.join(map(str, self.inputs))}; give x of (..., hidden), weights"
            " and choices of (..., k), matrices of (experts, 2 x features, hidden) and"
            " (experts, hidden, features), and both their biases or neither"
        )
        if len(up) != 3 or len(down) != 3 or len(x) < 2 or not choices:
            raise error
        features, columns = (down[2], up[1]) if self.transpose_b else (down[1], up[2])
        tokens = " ".join(sizes := named("d", x[:-1]))
        whole = {"parts": 1 if columns == features else 2, "choices": choices[-1], "hidden": x[-1]}
        gated = "(features parts)" if self.interleaved else "(parts features)"
        matrices = [(gated, "hidden"), ("hidden", "features")]
        operands = [
            f"experts {a} {b}" if self.transpose_b else f"experts {b} {a}" for a, b in matrices
        ]
        operands += [f"experts {outputs}" for outputs, _ in matrices if biases]
        rule = Rule.parse(
            f"{tokens} hidden, {tokens} choices, {tokens} choices, {', '.join(operands)}"
            f" -> {tokens} hidden",
            sizes | {"experts": down[0], "features": features} | whole,
            whole=whole,
            roles={"experts": "expert", "features": "features"},
        )
        if tuple(map(rule.shape, rule.inputs)) != self.inputs:
            raise error
        if choices[-1] > down[0]:
            raise ShardplanError(f"a token can't go to {choices[-1]} of {down[0]} experts")
        return rule

    @property
    def differentiable_inputs(self) -> tuple[int, ...]:
        return ()

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """Sort the choices, multiply, gate, multiply, and add up. Tokens choose independently."""
        experts, local = self.inputs[4][0], shard.size("experts")
        tokens, chance = shard.size("d"), self.inputs[2][-1] / experts
        load = np.minimum(self.imbalance, experts / local)
        rows = load * tokens * chance * local
        read = np.minimum(local, load * local * (1 - (1 - chance) ** tokens))
        hidden, features, parts = map(shard.size, ("hidden", "features", "parts"))
        row_bytes, dtype = rows * element_bytes(self.dtypes[0]), self.dtypes[0]
        matmuls = [
            Kernel(
                shard.input_bytes[index] * read / local + row_bytes * (depth + columns),
                Matmul(read, rows / read, depth, columns, dtype),
            )
            for index, depth, columns in ((3, hidden, parts * features), (4, features, hidden))
        ]
        passes = row_bytes * ((parts + 1) * features + hidden) + shard.output_bytes[0]
        return [*matmuls, Kernel(passes, launches=3)]
