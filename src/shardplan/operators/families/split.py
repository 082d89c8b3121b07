"""Split along one axis into equal parts."""

from dataclasses import dataclass

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Shard, Usage

MAX_PARTS = 1024


@dataclass(frozen=True, repr=False)
class Split(OperatorInfo):
    """Every device gets its share of each part, so a fused projection can split its heads."""

    output_num: int
    axis: int = 0

    types = ("Split",)

    def declare(self) -> Rule:
        self.require_inputs("x")
        sizes, along = named("d", self.inputs[0]), f"d{self.require_axis(self.axis)}"
        if not 1 <= self.output_num <= MAX_PARTS or sizes[along] % self.output_num:
            raise ShardplanError(
                f"Split can't cut size {sizes[along]} into {self.output_num} equal parts;"
                f" output_num must divide it, and be at most {MAX_PARTS}"
            )
        sizes[along] //= self.output_num
        part = " ".join(sizes)
        text = f"{part.replace(along, f'(parts {along})')} -> {', '.join([part] * self.output_num)}"
        return Rule.parse(text, sizes | {"parts": self.output_num}, whole=["parts"])

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return []  # the parts are read where they lie; only their gradients are copied together
