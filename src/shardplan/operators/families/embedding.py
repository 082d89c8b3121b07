"""Looking up rows of a table."""

from dataclasses import dataclass

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Kept, Shard, Usage


@dataclass(frozen=True, repr=False)
class Embedding(OperatorInfo):
    """With the rows split, a device gives zeros for those it lacks, which leaves a pending sum."""

    types = ("Embedding",)
    index_inputs = (1,)

    def declare(self) -> Rule:
        self.require_inputs("table", "ids")
        table, ids = self.inputs
        if len(table) != 2:
            raise ShardplanError(f"Embedding's table has shape {table}; it must be (rows, width)")
        places = " ".join(named("d", ids))
        return Rule.parse(
            f"rows width, {places} -> {places} width",
            named("d", ids) | {"rows": table[0], "width": table[1]},
            roles={"rows": "vocabulary", "width": "hidden"},
        )

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([1]))

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return [Kernel(shard.input_bytes[1] + 2 * shard.output_bytes[0])]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """Clear a dense gradient, then add into the rows that were read."""
        return [
            Kernel(shard.input_bytes[0]),
            Kernel(shard.input_bytes[1] + 3 * shard.output_bytes[0]),
        ]
