"""The strategies that a recipe, such as Megatron-LM's tensor parallelism, gives each operator.

A recipe gives each mesh axis a purpose, and a purpose splits whichever factor has the right role:
`dp` the batch, `cp` the sequence, `ep` the experts, and `tp` heads, features or the vocabulary.
`graph/slots.py` finds the roles, so a recipe applies to any model and names no operator.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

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
        info = operator.info
        is_matmul = isinstance(info, Contraction) or info.type in FUSED_MATMULS
        is_free = self.matmuls_only and not is_matmul
        if is_free or (isinstance(info, Embedding) and info.is_sparse):
            return [True] * len(strategies)  # a recommender splits its tables under any recipe
        purposes = outside_experts(self.purposes)
        if _is_inside_experts(operator):
            purposes = tuple("ep" if p in FOLDED.values() else p for p in self.purposes)
        tensor_axes = {axis for axis, purpose in enumerate(purposes) if purpose == "tp"}
        degree, heads = mesh.devices_along(tensor_axes), _heads(operator)
        # Where there are fewer heads than devices, this many devices repeat each head's work.
        repeats = degree // heads if heads and degree % heads == 0 else 1
        placements = set().union(*strategies)
        by_axis = []  # the placements that each axis may have
        for purpose, size in zip(purposes, mesh.sizes, strict=True):
            wanted = self._roles(purpose, operator, degree) if size > 1 else set()
            if wanted.isdisjoint(operator.roles):
                by_axis.append(placements if operator.ends_graph else {REPLICATED})
                continue
            by_axis.append({p for p in placements if role_of(operator, p) in wanted})
            is_either_way = self.sequence_parallel is None and wanted.isdisjoint(INNER_ROLES)
            if purpose == "tp" and (repeats > 1 or is_either_way):
                by_axis[-1].add(REPLICATED)
        if self.adds_partial_sums and operator.takes_partial:
            by_axis = [{*each, PARTIAL} for each in by_axis]

        def repeats_of(strategy: Layout) -> int:
            return mesh.devices_along(tensor_axes.intersection(strategy.axes_with(REPLICATED)))

        return [
            all(map(set.__contains__, by_axis, strategy))
            and (repeats == 1 or repeats_of(strategy) == repeats)
            for strategy in strategies
        ]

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


def _heads(operator: OperatorKind) -> int:
    """How many ways an operator's heads can split; 0 if it has none."""
    factors = factors_with(operator, "heads")
    return math.prod(operator.info.rule.sizes[each] for each in factors) if factors else 0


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
