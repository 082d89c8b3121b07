"""The base of the mixers that decode from states of their own, in place of a plain KV cache."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardplan.errors import ShardplanError
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule, dimensions_in
from shardplan.operators.work import Kept

_ROLES = {"KV_heads": "heads", "groups": "heads", "queries": "sequence"}
# These are summed into scores, so tensor parallelism leaves the projections that make them whole.
_ROLES |= dict.fromkeys(("index_heads", "index_width", "compressed", "width"), "scores")


class State(NamedTuple):
    """What stays on the device between steps. With no `dtype`, it has the KV cache's."""

    shape: Shape
    dtype: str | None = None


class Stateful(OperatorInfo, base=True):
    """If it `decodes`, its sequences have one new token, and its states follow its other inputs."""

    decodes: bool = False

    @abstractmethod
    def states(self, context: int) -> dict[str, State]:
        """By name, what it keeps of sequences of so many tokens."""

    @property
    def state_count(self) -> int:
        """How many of its inputs are states."""
        return int(self.decodes)

    @property
    def caches(self) -> Sequence[int]:
        return range(len(self.inputs) - self.state_count, len(self.inputs))

    @property
    def differentiable_inputs(self) -> Sequence[int]:
        return () if self.decodes else range(len(self.inputs))

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset(range(len(self.inputs))))

    def size_of(self, factor: str) -> int:
        """One factor's whole size."""
        return next(each.size for each in self.rule.factors if each.name == factor)

    def checked_rule(
        self, operands: Sequence[str], result: str, sizes: Mapping[str, int], free: Collection[str]
    ) -> Rule:
        """The rule in which only the `free` factors split, if the inputs have its shapes."""
        text = f"{', '.join(operands)} -> {result}"
        rule = Rule.parse(
            text,
            {name: size for name, size in sizes.items() if name in text},
            whole=sizes.keys() - free,
            last_resort=["groups"] if sizes.get("KV_heads", 1) > 1 else [],
            roles=_ROLES,
        )
        if tuple(map(rule.shape, rule.inputs)) != self.inputs or (
            self.decodes and self.inputs[0][1] != 1
        ):
            raise self.misfit(operands)
        return rule

    def misfit(self, operands: Sequence[str]) -> ShardplanError:
        """The error for inputs that don't have these forms."""
        length = ", with one token in each sequence" if self.decodes else ""
        return ShardplanError(
            f"{self.type} got {', '.join(map(str, self.inputs))}; give inputs of the form"
            f" {', '.join(f'[{each}]' for each in operands)}{length}"
        )

    def require_ranks(self, operands: Sequence[str]) -> tuple[Shape, ...]:
        """Return the inputs' shapes, if each has as many dimensions as its form."""
        if list(map(len, self.inputs)) != [len(dimensions_in(each)) for each in operands]:
            raise self.misfit(operands)
        return self.inputs
