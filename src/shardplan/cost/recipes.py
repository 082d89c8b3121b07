"""The strategies that a recipe, such as Megatron-LM's tensor parallelism, gives each operator.

A recipe gives each mesh axis a purpose, and a purpose splits whichever factor has the right role:
`dp` the batch, `cp` the sequence, `ep` the experts, and `tp` heads, features or the vocabulary.
`graph/slots.py` finds the roles, so a recipe applies to any model and names no operator.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardplan.graph.precision_classes import FUSED_MATMULS
from shardplan.graph.slots import INNER_ROLES
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout, Placement
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.cached_attention import Cached
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.embedding import Embedding
from shardplan.operators.families.experts import Experts
from shardplan.operators.families.recurrent import CausalConv, Recurrence
from shardplan.request.recipe import ExpertLayout
from shardplan.step.kinds import OperatorKind

# What a mesh axis is for. Outside the experts, an `ep` axis splits the batch as `dp` does. A
# folded axis is for `cp` or `tp` outside the experts, and for `ep` inside them.
Purpose = Literal["dp", "ep", "cp", "tp", "cp_ep", "tp_ep"]
FOLDED: dict[Purpose, Purpose] = {"cp": "cp_ep", "tp": "tp_ep"}
PURPOSES: tuple[Purpose, ...] = ("dp", "ep", "cp", "tp")  # slowest links first
_INSIDE_EXPERTS: dict[ExpertLayout, dict[Purpose, Purpose]] = {
    "whole": {"tp": "ep", "cp": "ep"},
    "sliced": {"ep": "tp"},
}


def outside_experts(purposes: Sequence[Purpose]) -> tuple[Purpose, ...]:
    """With each folded axis as what it is for the rest of the model."""
    unfolded = {folded: purpose for purpose, folded in FOLDED.items()}
    return tuple(unfolded.get(purpose, purpose) for purpose in purposes)


class AxisUse(NamedTuple):
    """What a recipe lets one mesh axis do to one operator."""

    roles: set[str] | None  # those that it may split; None for any use at all
    may_idle: bool
    may_be_partial: bool

    def has(self, operator: OperatorKind, placement: Placement) -> bool:
        """Whether a placement is such a use."""
        if self.roles is None:
            return True
        if placement in (REPLICATED, PARTIAL):
            return self.may_idle if placement == REPLICATED else self.may_be_partial
        return role_of(operator, placement) in self.roles


def are_among(
    uses: Sequence[AxisUse], operator: OperatorKind, strategies: Sequence[Layout]
) -> list[bool]:
    """Whether each strategy uses every axis so."""
    placements = set().union(*strategies)
    by_axis = [{each for each in placements if use.has(operator, each)} for use in uses]
    return [all(map(set.__contains__, by_axis, strategy)) for strategy in strategies]


@dataclass(frozen=True)
class Splitting:
    """How a recipe splits operators, given each axis's purpose. None allows either way.

    With `matmuls_only`, it says nothing of the operators between the matmuls.
    """

    purposes: tuple[Purpose, ...]
    sequence_parallel: bool | None = None
    matmuls_only: bool = False
    experts: ExpertLayout = None
    adds_partial_sums: bool = False  # before it reduces them, as servers do with shared experts

    def for_decoding(self, operator: OperatorKind) -> "Splitting":
        """Where there is one new token, `cp` splits the cache, and elsewhere adds to `tp`."""
        if isinstance(operator.info, Cached):
            return self
        instead: dict[Purpose, Purpose] = {"cp": "tp", "cp_ep": "tp_ep"}
        if self.experts and _is_inside_experts(operator):
            instead |= _INSIDE_EXPERTS[self.experts]
        purposes = tuple(instead.get(p, p) for p in self.purposes)
        return replace(self, purposes=purposes, adds_partial_sums=True)

    def allowed(
        self, operator: OperatorKind, strategies: Sequence[Layout], mesh: Mesh
    ) -> list[bool]:
        """Whether the recipe would split an operator each of these ways."""
        if (uses := self.uses(operator, mesh.sizes)) is None:
            return [True] * len(strategies)
        allowed, tensor_axes = are_among(uses, operator, strategies), self._tensor_axes(operator)
        if (repeats := _repeats(operator, mesh.devices_along(tensor_axes))) == 1:
            return allowed
        return [
            is_allowed
            and mesh.devices_along(a for a in tensor_axes if strategy[a] == REPLICATED) == repeats
            for is_allowed, strategy in zip(allowed, strategies, strict=True)
        ]

    def uses(self, operator: OperatorKind, mesh_sizes: Sequence[int]) -> list[AxisUse] | None:
        """What each mesh axis may do to an operator. None if the recipe doesn't say."""
        info = operator.info
        is_matmul = isinstance(info, Contraction) or info.type in FUSED_MATMULS
        is_free = self.matmuls_only and not is_matmul
        if is_free or (isinstance(info, Embedding) and info.is_sparse):
            return None  # a recommender splits its tables under any recipe
        degree = math.prod(mesh_sizes[axis] for axis in self._tensor_axes(operator))
        may_be_partial, uses = self.adds_partial_sums and operator.takes_partial, []
        for purpose, size in zip(self._purposes_in(operator), mesh_sizes, strict=True):
            wanted = self._roles(purpose, operator, degree) if size > 1 else set()
            if wanted.isdisjoint(operator.roles):
                uses.append(AxisUse(None if operator.ends_graph else set(), True, may_be_partial))
                continue
            is_either_way = self.sequence_parallel is None and wanted.isdisjoint(INNER_ROLES)
            may_idle = purpose == "tp" and (is_either_way or _repeats(operator, degree) > 1)
            uses.append(AxisUse(wanted, may_idle, may_be_partial))
        return uses

    def _purposes_in(self, operator: OperatorKind) -> tuple[Purpose, ...]:
        if _is_inside_experts(operator):
            return tuple("ep" if p in FOLDED.values() else p for p in self.purposes)
        return outside_experts(self.purposes)

    def _tensor_axes(self, operator: OperatorKind) -> list[int]:
        return [axis for axis, use in enumerate(self._purposes_in(operator)) if use == "tp"]

    def _roles(self, purpose: Purpose, operator: OperatorKind, degree: int) -> set[str]:
        if purpose == "tp":
            return self._tensor_roles(operator, degree)
        if purpose == "cp":  # heads are reached by an all-to-all
            if isinstance(operator.info, Recurrence | CausalConv):
                return {"heads", "features"}
            return {"sequence", "heads"} if isinstance(operator.info, Attention) else {"sequence"}
        return {"expert" if purpose == "ep" and _is_inside_experts(operator) else "batch"}

    def _tensor_roles(self, operator: OperatorKind, degree: int) -> set[str]:
        """Inside a block, heads or features. Between blocks, the tokens or nothing."""
        inner = {
            role
            for slot, role in zip(operator.slots, operator.roles, strict=True)
            if role in INNER_ROLES
            and _keeps_groups(operator, slot.dimension, degree)
            # A vocabulary that doesn't divide stays whole.
            and (
                role != "vocabulary"
                or slot.uneven
                or operator.info.rule.sizes[slot.dimension] % degree == 0
            )
        }
        if inner or self.sequence_parallel is False:
            return inner
        return {"sequence" if "sequence" in operator.roles else "batch"}


def factors_with(operator: OperatorKind, role: str) -> list[int]:
    """The factors that have a role, outermost first."""
    slots = zip(operator.slots, operator.roles, strict=True)
    return list(dict.fromkeys(slot.dimension for slot, its_role in slots if its_role == role))


def _keeps_groups(operator: OperatorKind, factor: int, ways: int) -> bool:
    """A quantised weight whose groups an even split would cut stays whole."""
    rule = operator.info.rule
    return all(
        storage.keeps_groups(operator.info.inputs[at], Layout([rule.places[at][factor]]), [ways])
        for at, storage in operator.quantized
        if factor in rule.places[at] and "heads" not in operator.roles
    )


def _repeats(operator: OperatorKind, degree: int) -> int:
    """Where there are fewer heads than devices, how many devices repeat each head's work."""
    factors = factors_with(operator, "heads")
    heads = math.prod(operator.info.rule.sizes[each] for each in factors)
    return degree // heads if factors and degree % heads == 0 else 1


def _is_inside_experts(operator: OperatorKind) -> bool:
    """Dispatching and combining have the experts on one side only."""
    factors, places = factors_with(operator, "expert"), operator.info.rule.places
    is_fused = isinstance(operator.info, Experts)
    return bool(factors) and (is_fused or all(factors[0] in each for each in places))


def role_of(operator: OperatorKind, placement: Placement) -> str | None:
    """What a mesh axis splits: a role, or else the factor's name. None if it splits nothing."""
    factor, blocks = placement
    for slot, role in zip(operator.slots[::-1], operator.roles[::-1], strict=True):
        if slot.dimension == factor and slot.blocks <= blocks:
            return role or operator.info.rule.factors[factor].name
    return None
