"""Cutting a tensor into parts along one axis."""

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Kernel
from shardplan.operators.families.dimensions import MAX_PARTS, aligned, resized, rule_of
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, named
from shardplan.operators.work import Shard, Usage
from shardplan.sizes import ranges


class _Parts(OperatorInfo, base=True):
    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        return []  # the parts are read where they lie; only their gradients are copied together


class Split(_Parts):
    """Into `output_num` equal parts, or parts of `sizes`. Each device gets its share of every equal
    part, so a fused projection can split its heads. Unequal parts keep the axis whole, unless it
    is `groups` runs that each hold a share of every part. Those split as wholes.
    """

    output_num: int | None = None
    axis: int = 0
    sizes: tuple[int, ...] = ()
    groups: int = 1

    def _lengths(self, size: int) -> tuple[int, ...]:
        count = len(self.sizes) if self.output_num is None else self.output_num
        if self.sizes:
            fits = sum(self.sizes) == size and min(self.sizes) > 0
            if not fits or not len(self.sizes) == count <= MAX_PARTS:
                raise ShardplanError(
                    f"Split can't cut size {size} into {count} parts of {self.sizes}; give a"
                    f" positive size for each part, at most {MAX_PARTS}, that add up to {size}"
                )
            return self.sizes
        if not 1 <= count <= MAX_PARTS or size % count:
            raise ShardplanError(
                f"Split can't cut size {size} into {count} equal parts; output_num must divide it,"
                f" and be at most {MAX_PARTS}, or give sizes"
            )
        return (size // count,) * count

    def declare(self) -> Rule:
        self.require_inputs("x")
        x, axis = self.inputs[0], self.require_axis(self.axis)
        parts = [resized(x, axis, length) for length in self._lengths(x[axis])]
        if self.groups != 1:
            return self._in_groups(axis, [part[axis] for part in parts])
        if len(set(parts)) > 1:
            return aligned([x], parts, [axis])
        sizes = named("d", parts[0])
        joined = [f"(parts {name})" if name == f"d{axis}" else name for name in sizes]
        outputs = [list(sizes)] * len(parts)
        return rule_of([joined], outputs, sizes | {"parts": len(parts)}, whole=["parts"])

    def _in_groups(self, axis: int, lengths: list[int]) -> Rule:
        if self.groups < 1 or any(length % self.groups for length in lengths):
            raise ShardplanError(f"Split's {self.groups} groups must divide its parts, {lengths}")
        sizes = named("d", self.inputs[0]) | {f"d{axis}": self.groups}
        runs = named("run", tuple(length // self.groups for length in (sum(lengths), *lengths)))
        joined, *parts = (
            [f"({name} {run})" if name == f"d{axis}" else name for name in sizes] for run in runs
        )
        return rule_of([joined], parts, sizes | runs, whole=runs)


class Unstack(_Parts):
    """An output for each index of `axis`, which stays whole."""

    axis: int = 0

    def declare(self) -> Rule:
        self.require_inputs("x")
        sizes, along = named("d", self.inputs[0]), f"d{self.require_axis(self.axis)}"
        if sizes[along] > MAX_PARTS or ranges([sizes[along]]):
            raise ShardplanError(
                f"Unstack can't cut {self.inputs[0]} into {sizes[along]} parts; use an axis of"
                f" fixed size, at most {MAX_PARTS}"
            )
        part = [name for name in sizes if name != along]
        return rule_of([list(sizes)], [part] * sizes[along], sizes, whole=[along])
