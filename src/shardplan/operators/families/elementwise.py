"""Operators that work element by element, with numpy's broadcasting."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import canonical_dtype, element_bytes, is_float
from shardplan.hardware.kernels import Kernel
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, broadcast
from shardplan.operators.work import Kept, Shard, Usage


class _Function(NamedTuple):
    inputs: int | None  # None for any number
    backward_reads: Literal["nothing", "inputs", "other input", "output"]
    linear: bool = False


_FUNCTIONS = {
    "AddN": _Function(None, "nothing", linear=True),
    **dict.fromkeys(("Add", "Sub"), _Function(2, "nothing", linear=True)),
    "Neg": _Function(1, "nothing", linear=True),
    # A bias is added once, not once for each term, so BiasAdd takes no pending sum.
    **dict.fromkeys(("BiasAdd", "FloorDiv"), _Function(2, "nothing")),
    **dict.fromkeys(("Identity", "Cast"), _Function(1, "nothing")),
    "Mul": _Function(2, "other input"),
    **dict.fromkeys(("Div", "RealDiv", "Pow", "Maximum", "Minimum"), _Function(2, "inputs")),
    **dict.fromkeys(("ReLU", "Sigmoid", "Tanh", "Exp", "Sqrt", "Rsqrt"), _Function(1, "output")),
    **dict.fromkeys(("GeLU", "FastGeLU", "SiLU", "Log", "Square", "Abs"), _Function(1, "inputs")),
}
# Their gradient is the output's gradient itself, so it takes no kernel unless it is summed.
_PASS_GRADIENTS_ON = ("Add", "AddN", "BiasAdd", "Identity")


@dataclass(frozen=True, repr=False)
class Elementwise(OperatorInfo):
    """Arithmetic and activations."""

    types = tuple(_FUNCTIONS)
    elementwise = True

    def declare(self) -> Rule:
        count = _FUNCTIONS[self.type].inputs or max(1, len(self.inputs))
        self.require_inputs(*(f"x{index}" for index in range(count)))
        shapes = " and ".join(map(str, self.inputs))
        if self.type == "BiasAdd" and self.inputs[1] != self.inputs[0][-1:]:
            raise ShardplanError(f"BiasAdd of {shapes} needs a bias of shape {self.inputs[0][-1:]}")
        if not (factors := broadcast(self.inputs, "d")):
            raise ShardplanError(
                f"{self.type} can't broadcast {shapes}; from the right, sizes must be equal or 1"
            )
        sizes, operands = factors
        return Rule.parse(f"{', '.join(operands)} -> {' '.join(sizes)}", sizes)

    @property
    def linear(self) -> bool:
        return _FUNCTIONS[self.type].linear

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        """The widest type wins, floats first, but a scalar doesn't widen a tensor."""
        ranked = [
            (is_float(dtype), bool(shape), element_bytes(dtype), dtype)
            for dtype, shape in zip(self.dtypes, self.inputs, strict=True)
        ]
        return (max(ranked)[-1],)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        reads = _FUNCTIONS[self.type].backward_reads
        if reads == "other input":
            return Kept(frozenset(1 - index for index in gradients))
        every = frozenset(range(len(self.inputs)) if reads == "inputs" else ())
        return Kept(every, output=reads == "output")

    def passes_gradients_on(self, gradients: frozenset[int]) -> bool:
        same = all(self.inputs[index] == self.outputs[0] for index in gradients)
        return same and self.type in _PASS_GRADIENTS_ON

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        read = shard.total_bytes(frozenset(range(len(self.inputs))) - usage.fused_inputs)
        return [
            Kernel(read, launches=0) if usage.fused_output else Kernel(read + shard.output_bytes[0])
        ]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        written = usage.gradients - usage.fused_inputs
        if not usage.fused_backward:
            if self.passes_gradients_on(usage.gradients):
                return []
            written = frozenset(i for i in written if not self.passes_gradients_on(frozenset([i])))
        moved = shard.total_bytes(written) + shard.total_bytes(usage.kept.inputs)
        moved = moved + shard.output_bytes[0] * (usage.kept.output + (not usage.fused_backward))
        return [Kernel(moved, launches=0 if usage.fused_backward else 1)]


@dataclass(frozen=True, repr=False)
class Cast(Elementwise):
    """A change of element type."""

    to: str

    types = ("Cast",)

    def declare(self) -> Rule:
        canonical_dtype(self.to)
        return super().declare()

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        return (canonical_dtype(self.to),)
