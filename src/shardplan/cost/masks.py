"""Pins, an engine's limits, recipes and ZeRO stages all do one thing: they take options away.

So a mesh is priced once, with every option open, and each search cuts its own rows and columns out
of those tables. The baselines, `estimate` and the free search all read the same prices.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.allowed import allowed_options, zero_stages
from shardplan.cost.pricing import Cost, Pricing
from shardplan.cost.recipes import Purpose, Splitting, outside_experts
from shardplan.graph.recomputation import MODES, Mode
from shardplan.hardware.mesh import Mesh
from shardplan.request.recipe import ExpertLayout
from shardplan.request.request import Request
from shardplan.solver.problem import Indices, Problem, Table
from shardplan.step.keys import CostKey, OnTensor, UseKey
from shardplan.step.kinds import Copy, Edge
from shardplan.step.pipeline.stages import Stage


@dataclass(frozen=True)
class Mask:
    """What is taken away besides what pins and the engine take. None leaves a thing open."""

    splitting: Splitting | None = None
    zero: int | None = None
    recompute: Mode | None = None

    @classmethod
    def of_recipe(
        cls,
        sequence_parallel: bool | None,
        zero: int | None,
        recompute: Mode | None,
        experts: ExpertLayout = None,
    ) -> "Mask":
        """For any candidate; `on` gives its axes their purposes."""
        return cls(Splitting((), sequence_parallel, experts=experts), zero, recompute)

    @property
    def is_recipe(self) -> bool:
        """Whether it says how every operator splits."""
        return bool(self.splitting and not self.splitting.matmuls_only)

    @property
    def fixes_loss(self) -> bool:
        """Whether the loss runs in chunks only if the engine's profile says so."""
        return bool(self.recompute or self.is_recipe)

    def on(self, purposes: tuple[Purpose, ...] | None) -> "Mask":
        """For a candidate whose axes have these purposes."""
        if purposes is None:
            return self
        splitting = self.splitting or Splitting((), matmuls_only=True)
        if "tp" not in outside_experts(purposes):
            splitting = replace(splitting, sequence_parallel=False)
        return replace(self, splitting=replace(splitting, purposes=purposes))

    def refinements(self, mesh: Mesh) -> list[list["Mask"]]:
        """A recipe's mask with its next open flags fixed, in every way. Empty if none is open.

        A row is one ZeRO stage under each mode of recomputation, so it starts with its quickest.
        Sequence parallelism is fixed last.
        """
        if not (self.is_recipe and (splitting := self.splitting)):
            return []
        if self.recompute is None or self.zero is None:
            purposes = outside_experts(splitting.purposes)
            sharding_axes = (axis for axis, use in enumerate(purposes) if use != "tp")
            can_shard = mesh.devices_along(sharding_axes) > 1
            stages = range(4 if can_shard else 1) if self.zero is None else [self.zero]
            modes = [self.recompute] if self.recompute else MODES
            return [[replace(self, zero=z, recompute=mode) for mode in modes] for z in stages]
        if splitting.sequence_parallel is not None:
            return []
        either = (replace(splitting, sequence_parallel=is_on) for is_on in (True, False))
        return [[replace(self, splitting=fixed)] for fixed in either]

    def completions(self, mesh: Mesh) -> Iterator["Mask"]:
        """The masks with no flag open that this one allows."""
        if not (finer := self.refinements(mesh)):
            yield self
        for mask in itertools.chain.from_iterable(finer):
            yield from mask.completions(mesh)


def mask_of(request: Request) -> Mask:
    """What a request's ZeRO stage and mode of recomputation take away."""
    mode = request.constraints.recompute
    return Mask(zero=request.zero, recompute=None if mode == "auto" else mode)


class Masks:
    """One mesh's tables under any mask."""

    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        self._kept: dict[tuple[Splitting | None, int | None], list[Indices] | None] = {}
        self._zero_stages: dict[tuple[int, Copy], NDArray[np.int64]] = {}

    def masked(self, mask: Mask) -> "Masked | None":
        """None if some kind of node has no option left."""
        if (kept := self._options(mask.splitting, mask.zero)) is None:
            return None
        fixed: dict[object, Indices] = {}  # the switches that have no choice
        if mask.recompute:
            fixed["layer"] = np.array([MODES.index(mask.recompute)])
        if mask.fixes_loss:
            fixed["loss"] = np.array([int(self.pricing.step.profile.chunks_loss)])
        return Masked(self, mask, list(map(fixed.get, self.pricing.step.nodes.keys, kept)))

    def _options(self, splitting: Splitting | None, zero: int | None) -> list[Indices] | None:
        if (splitting, zero) not in self._kept:
            if zero is None:
                kept = allowed_options(self.pricing.options, splitting)
            else:
                kept = self._options(splitting, None)
                kept = kept and self._stored_at(zero, kept)
            self._kept[splitting, zero] = kept
        return self._kept[splitting, zero]

    def _stored_at(self, zero: int, kept: list[Indices]) -> list[Indices]:
        """Without the ways to store a parameter that are at no such stage, however it is read."""
        step, kept = self.pricing.step, list(kept)
        for key, rows in step.places.costs.items():
            if (allowed := self.at_stage(key, zero)) is not None:
                _, *ends = rows[0, :3].tolist()  # its owner, and the nodes at the edge's two ends
                stored, read = (step.nodes.kinds[node] for node in ends)
                if (possible := allowed[np.ix_(kept[stored], kept[read])].any(axis=1)).any():
                    kept[stored] = kept[stored][possible]
        return kept

    def at_stage(self, key: CostKey, zero: int | None) -> NDArray[np.bool_] | None:
        """Which entries of a parameter's first edge are at a ZeRO stage; None for other tables."""
        if zero is None or not (isinstance(key, OnTensor) and isinstance(edge := key.part, Edge)):
            return None
        options, kind = self.pricing.options, self.pricing.step.kinds.tensors[key.tensor]
        if edge.earlier != "source" or not kind.storage or kind.looked_up:
            return None
        if (place := (key.tensor, edge.later)) not in self._zero_stages:
            axes = list(options.collective_costs.active)
            self._zero_stages[place] = zero_stages(options.tensors[key.tensor], edge.later, axes)
        has_parts_to_shard = (kind.gradient or zero == 3) and max(kind.shape, default=1) > 1
        return (self._zero_stages[place] & (1 << (zero if has_parts_to_shard else 0))) > 0


class Masked:
    """One mesh's tables under one mask. `kept` has the options that it leaves, by kind of node."""

    def __init__(self, masks: Masks, mask: Mask, kept: list[Indices]) -> None:
        self._masks, self.pricing, self.mask, self.kept = masks, masks.pricing, mask, kept
        self._costs: dict[tuple[CostKey, float], Table] = {}
        self._uses: dict[UseKey, Table] = {}

    def at_least_recomputation(self) -> "Masked":
        """What is quickest where memory is free."""
        mask = replace(self.mask, recompute=self.mask.recompute or "none")
        return self if mask == self.mask else self._masks.masked(mask) or self

    def problem(self, stage: Stage, passes: float, in_flight: float, limit: float) -> Problem:
        """The solver's problem for a stage, with this many micro-batches' activations in flight."""
        structure, costs = stage.structure, []
        for key, sites in zip(stage.cost_keys, structure.costs, strict=True):
            if (table := self._costs.get((key, passes))) is None:
                table = self._cost(key, passes, structure.kinds_of(sites))
                self._costs[key, passes] = table
            costs.append(table)
        uses = stage.with_waiting(self.uses(stage), in_flight)
        return Problem(structure, list(map(len, self.kept)), costs, uses, limit)

    def forget(self) -> None:
        """Free the cost tables, which are quick to cut again."""
        self._costs.clear()

    def uses(self, stage: Stage) -> list[Table]:
        """A stage's memory tables, for one micro-batch."""
        for key, sites in zip(stage.use_keys, stage.structure.uses, strict=True):
            if key not in self._uses:
                self._uses[key] = self._cut(self.pricing.use(key), stage.structure.kinds_of(sites))
        return [self._uses[key] for key in stage.use_keys]

    def _cost(self, key: CostKey, passes: float, kinds: list[int]) -> Table:
        parts = (self._cut(np.asarray(part), kinds) for part in self.pricing.cost(key))
        table = Cost(*parts).over(passes)
        if (allowed := self._masks.at_stage(key, self.mask.zero)) is None:
            return table
        allowed = self._cut(allowed, kinds)
        return np.where(allowed[..., None] if table.ndim > 2 else allowed, table, np.inf)

    def _cut(self, table: NDArray[Any], kinds: list[int]) -> NDArray[Any]:
        for axis, (kind, size) in enumerate(zip(kinds, table.shape, strict=False)):
            if len(self.kept[kind]) < size:
                table = table.take(self.kept[kind], axis)
        return table


def unmasked(pricing: Pricing) -> Masked:
    """With every option open, even those that pins and the engine take away."""
    every = [np.arange(pricing.options.count(key)) for key in pricing.step.nodes.keys]
    return Masked(Masks(pricing), Mask(), every)
