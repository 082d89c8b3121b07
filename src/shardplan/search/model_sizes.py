"""The sizes of a model that a recipe's degrees must divide, and the rules for dividing them."""

import math
from dataclasses import dataclass

from shardplan.cost.recipes import factors_with
from shardplan.graph.batch import first_input
from shardplan.graph.slots import INNER_ROLES
from shardplan.operators.families.routing import Dispatch
from shardplan.request.recipe import even_layer_counts
from shardplan.sizes import Dynamic, multiple
from shardplan.step.step import Step


@dataclass(frozen=True)
class ModelSizes:
    """Heads, experts and features are the greatest common divisor of all operators', or else 0."""

    batch: int | None  # the first input's first dimension, if it is fixed
    rows: int  # what `dp` splits: the batch, or 1 if no operator has one
    sequence: int  # or in decoding, the context
    heads: int
    kv_heads: int
    experts: int
    features: int
    dealt_tokens: int  # those that experts are dealt at a time
    layers: int  # that can start a stage
    has_joined_layers: bool  # which can't, since they read an earlier one's keys or inputs
    has_inner_roles: bool  # whether `tp` has anything to split
    has_bare_ends: bool  # whether something comes before the layers, and something after
    decodes: bool
    allow_uneven: bool

    @classmethod
    def of(cls, step: Step) -> "ModelSizes":
        """They are read from the operators' factors and roles, so any graph has them."""
        roles = {role for operator in step.kinds.operators for role in operator.roles}
        first, serving = first_input(step.graph), step.request.serving
        batch, sequence, *_ = (*(first.shape if first else ()), 1, 1)
        if step.request.objective == "dpo":  # the two sequences of a pair stay together
            batch //= 2
        if step.decodes:
            sequence = serving.context if serving else 1
        heads, kv_heads, experts, features, dealt_tokens = 0, 0, 0, 0, 1
        for operator in step.kinds.operators:
            rule = operator.info.rule
            sizes = {factor.name: factor.size for factor in rule.factors}
            if "KV_heads" in sizes and operator.info.built_in:
                kv_heads = math.gcd(kv_heads, sizes["KV_heads"])
                heads = math.gcd(heads, sizes["KV_heads"] * sizes["groups"])
            if isinstance(operator.info, Dispatch) and "sequence" in operator.roles:
                dealt_tokens = math.lcm(dealt_tokens, sizes["tokens"])
            if operator.parameter_elements and {*operator.roles} & {*INNER_ROLES} == {"features"}:
                widths = (multiple(rule.sizes[at]) for at in factors_with(operator, "features"))
                features = math.gcd(features, math.prod(widths))
            for factor in factors_with(operator, "expert")[:1]:
                experts = math.gcd(experts, rule.sizes[factor])
        return cls(
            batch if first and not isinstance(batch, Dynamic) else None,
            batch if "batch" in roles else 1,
            sequence if step.decodes or "sequence" in roles else 1,
            *(heads, kv_heads, experts, features, dealt_tokens),
            layers=sum(block.starts_a_stage for block in step.blocks),
            has_joined_layers=any(block.name and block.is_joined for block in step.blocks),
            has_inner_roles=not roles.isdisjoint(INNER_ROLES),
            has_bare_ends=step.blocks[0].name is None and step.blocks[-1].name is None,
            decodes=step.decodes,
            allow_uneven=step.request.allow_uneven,
        )

    def has_chunks(self, count: int) -> bool:
        """Whether a pipeline can have so many. Only the first and last may be without a layer."""
        if count > self.layers + 2 or not self.layers:
            return False
        return self.has_bare_ends or 0 not in even_layer_counts(self.layers, count)

    def sequence_fault(self, pieces: int) -> str:
        """Why the sequence can't be cut so many ways; empty if it can."""
        length, tokens = self.sequence, self.dealt_tokens
        if pieces > length if self.decodes else self._misfits(length, pieces):
            return f"doesn't divide the sequence of {length}"
        if tokens > 1 and multiple(length) % (tokens * pieces):
            return (
                f"doesn't cut the sequence of {length} into multiples of {tokens} tokens, as the"
                f" experts need; a sequence of {length + -length % (tokens * pieces)} would do"
            )
        return ""

    def folded_over(self, dp: int, tp: int, cp: int, ep: int) -> tuple[str, ...]:
        """The flags whose devices `ep` takes, if it is folded over them.

        Engines count ranks from `tp` through `cp` to `dp`, and give the experts the first `ep`.
        A server may give them a part of `tp`, whose other part slices each of them.
        """
        if ep == tp or (self.decodes and tp % ep == 0):
            return ("tp",)
        return ("tp", "cp") if ep % (tp * cp) == 0 and dp * tp * cp % ep == 0 else ()

    def faults(self, dp: int, tp: int, cp: int, ep: int) -> list[str]:
        """Why these degrees don't suit the model."""
        heads, kv_heads, experts = self.heads, self.kv_heads, self.experts
        or_folded = ", and can't take all of --tp and --cp with them" if tp * cp > 1 else ""
        faults = {
            f"--dp {dp} doesn't divide the batch of {self.rows}": self._misfits(self.rows, dp),
            f"--cp {cp} {self.sequence_fault(cp)}": self.sequence_fault(cp),
            f"--tp {tp} has no heads or features to split": tp > 1 and not self.has_inner_roles,
            f"--tp {tp} doesn't divide the {heads} heads": heads % tp,
            f"--tp {tp} x --cp {cp} doesn't divide the {heads} heads": (
                self.decodes and not heads % tp and heads % (tp * cp)
            ),
            f"--tp {tp} neither divides the {kv_heads} KV heads nor is a multiple of them": (
                not heads % tp and kv_heads % tp and tp % kv_heads
            ),
            f"--tp {tp} doesn't divide the {self.features} features": (
                not (self.allow_uneven or heads % tp) and self.features % tp
            ),
            f"--ep {ep} doesn't divide the {experts} experts": experts % ep,
            f"--ep {ep} has no experts to split": ep > 1 and not experts,
            f"--ep {ep} doesn't divide --dp {dp}, whose devices it uses{or_folded}": (
                dp % ep and not self.folded_over(dp, tp, cp, ep)
            ),
        }
        return [fault for fault, applies in faults.items() if applies]

    def _misfits(self, size: int, pieces: int) -> bool:
        return pieces > size if self.allow_uneven else multiple(size) % pieces > 0
