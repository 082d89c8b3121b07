"""The layouts that experts write by hand, stated in roles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardplan.graph.slots import INNER_ROLES
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import REPLICATED, Layout, Placement
from shardplan.operators.families.embedding import Embedding
from shardplan.planner.routes import Operator


@dataclass(frozen=True)
class Baseline:
    """A recipe with its degrees left open."""

    zero: int = 0
    tensor_parallel: bool = False
    sequence_parallel: bool = False


BASELINES = {
    "data parallel": Baseline(),
    "ZeRO-1": Baseline(zero=1),
    "ZeRO-2": Baseline(zero=2),
    "ZeRO-3": Baseline(zero=3),
    "tensor parallel": Baseline(tensor_parallel=True),
    "tensor + sequence parallel": Baseline(tensor_parallel=True, sequence_parallel=True),
    "FSDP + tensor parallel": Baseline(zero=3, tensor_parallel=True, sequence_parallel=True),
}


@dataclass(frozen=True)
class Recipe:
    """A baseline on a mesh: these axes are tensor parallel, and the others split the batch."""

    baseline: Baseline
    tensor_axes: tuple[int, ...]

    def applies(self, operators: Sequence[Operator], mesh: Mesh) -> bool:
        """Whether each axis has something to split. A batch of one has not."""
        roles = {role for operator in operators for role in operator.roles}
        splits_batch = mesh.devices_along(self.tensor_axes) < mesh.devices
        lacks_inner = bool(self.tensor_axes) and roles.isdisjoint(INNER_ROLES)
        return not lacks_inner and ("batch" in roles or not splits_batch)

    def allowed(self, operator: Operator, strategies: Sequence[Layout], mesh: Mesh) -> list[bool]:
        """Whether the recipe would split an operator each of these ways."""
        if isinstance(operator.info, Embedding) and operator.info.is_sparse:
            return [True] * len(strategies)  # a recommender splits its tables under any recipe
        tensor_roles = self._tensor_roles(operator, mesh)
        placements = set().union(*strategies)
        degree, heads = mesh.devices_along(self.tensor_axes), _heads(operator)
        repeats = degree // heads if heads and degree % heads == 0 else 1  # where heads run out
        choices = []
        for axis, size in enumerate(mesh.sizes):
            wanted = tensor_roles if axis in self.tensor_axes else {"batch"}
            if size > 1 and not wanted.isdisjoint(operator.roles):
                idle = {REPLICATED} if repeats > 1 and axis in self.tensor_axes else set()
                choices.append({p for p in placements if role_of(operator, p) in wanted} | idle)
            else:
                choices.append(placements if operator.ends_graph else {REPLICATED})
        return [
            all(map(set.__contains__, choices, strategy))
            and (repeats == 1 or self._repeats(strategy, mesh) == repeats)
            for strategy in strategies
        ]

    def _repeats(self, strategy: Layout, mesh: Mesh) -> int:
        return mesh.devices_along(set(self.tensor_axes) & set(strategy.axes_with(REPLICATED)))

    def _tensor_roles(self, operator: Operator, mesh: Mesh) -> set[str]:
        """Inside a block, heads or features. Between blocks, the tokens or nothing."""
        degree = mesh.devices_along(self.tensor_axes)
        inner = {
            role
            for slot, role in zip(operator.slots, operator.roles, strict=True)
            if role in INNER_ROLES
            # A vocabulary that doesn't divide stays whole.
            and (role != "vocabulary" or operator.info.rule.sizes[slot.dimension] % degree == 0)
        }
        if inner or not self.baseline.sequence_parallel:
            return inner
        return {"sequence" if "sequence" in operator.roles else "batch"}


def _heads(operator: Operator) -> int:
    """How many ways an operator's heads can split; 0 if it has none."""
    factors = {
        s.dimension for s, r in zip(operator.slots, operator.roles, strict=True) if r == "heads"
    }
    return math.prod(operator.info.rule.sizes[each] for each in factors) if factors else 0


def recipes(baseline: Baseline, mesh: Mesh) -> Iterator[Recipe]:
    """Tensor parallelism takes the axis named `tp`, or else any run of the fastest axes."""
    axes = [axis for axis, size in enumerate(mesh.sizes) if size > 1]
    named = [axis for axis in axes if mesh.names[axis].lower() == "tp"]
    if not baseline.tensor_parallel:
        yield Recipe(baseline, ())
    elif named:
        yield Recipe(baseline, tuple(named))
    else:
        yield from (Recipe(baseline, tuple(axes[first:])) for first in reversed(range(len(axes))))


def role_of(operator: Operator, placement: Placement) -> str | None:
    """What a mesh axis splits: a role, or else the factor's name. None if it splits nothing."""
    factor, blocks = placement
    for slot, role in zip(operator.slots[::-1], operator.roles[::-1], strict=True):
        if slot.dimension == factor and slot.blocks <= blocks:
            return role or operator.info.rule.factors[factor].name
    return None
