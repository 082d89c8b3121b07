"""What else one operator or tensor of a plan could have done, and what the step would then take."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from shardplan.cost.engine_masks import holdable_options
from shardplan.cost.masks import Mask, Masked, Masks, mask_of, unmasked
from shardplan.cost.recipes import role_of
from shardplan.layout.layout import Layout
from shardplan.request.pins import pin_of
from shardplan.result.readout import Readout
from shardplan.result.record import PlanRecord
from shardplan.result.restore import restored
from shardplan.search.candidates import Space
from shardplan.solver.exact.marginals import Marginals
from shardplan.solver.exact.prices import worst_row
from shardplan.solver.exact.relaxation import Prices
from shardplan.solver.problem import Problem
from shardplan.solver.search import Search
from shardplan.step.pipeline.stages import Stage
from shardplan.units import NS_PER_SECOND

Reason = Literal["target", "pin", "flags", "neighbours", "memory"]

# The price of memory is searched until its bound is this near the plan, or can't rise.
_PRICE_GAP = 1e-4


class Option(NamedTuple):
    """All the choices that one pin stands for, at their best. A reason rules them all out."""

    pin: list[Any]
    roles: list[str | None]
    is_chosen: bool
    step_seconds: float
    reason: Reason | None
    number: int  # of the best one, among those that the masks leave


class Alternatives:
    """A saved plan, opened for questions."""

    def __init__(self, plan: PlanRecord) -> None:
        self._plan, self._request = plan, plan._context.request
        self.solution, self._stages = restored(plan)
        self.step, self._options = self.solution.pricing.step, self.solution.pricing.options
        self.readout = Readout(self.solution, self._stages)
        self._masks = Masks(self.solution.pricing)
        self._prices: dict[int, Prices] = {}
        self._marginals: dict[str, tuple[int, Marginals]] = {}

    @cached_property
    def _masked(self) -> Masked:
        """The request's masks. A plan doesn't keep its axes' purposes, so find those that suit."""
        from_flags, plan = mask_of(self._request), self._plan
        if recipe := plan.recipe:
            splits_sequence = recipe["sequence_parallel"] and not self.step.decodes
            flags = splits_sequence, recipe["zero"], recipe["recompute"]
            from_flags = Mask.of_recipe(*flags, plan._context.experts)
        masks = [from_flags]
        if plan.recipe or self._request.constraints.shapes_matmuls:
            recipes = Space(self.step, plan._context.cluster).recipes(self._request.constraints)
            alike = (each for each in recipes if each.mesh.sizes == tuple(plan.mesh))
            masks = [*dict.fromkeys(from_flags.on(each.purposes) for each in alike)]
        for masked in filter(None, map(self._masks.masked, [*masks, Mask()])):
            if all(self._allows(masked, stage) for stage in range(plan.stages)):
                return masked
        return unmasked(self.solution.pricing)

    def _stage(self, number: int) -> Stage:
        return self._stages.stage(self.solution.cuts[number], self.solution.schedule)

    def _allows(self, masked: Masked, stage: int) -> bool:
        kinds = self._stage(stage).structure.kinds.tolist()
        pairs = set(zip(kinds, self.solution.points[stage].choices.tolist(), strict=True))
        return all(choice in masked.kept[kind] for kind, choice in pairs)

    def problem(self, stage: int) -> Problem:
        """What the solver was given for a stage."""
        schedule, part = self.solution.schedule, self._stage(stage)
        limit = self._plan.memory_limit_bytes if self._plan.fits else math.inf
        return self._masked.problem(part, schedule.passes, schedule.in_flight(stage), limit)

    def prices(self, stage: int) -> Prices:
        """What a byte is worth to a stage, in nanoseconds, at each moment where memory binds."""
        if stage not in self._prices:
            search = Search(self.problem(stage), _PRICE_GAP)
            search.price(self.solution.points[stage].cost)
            self._prices[stage] = search.prices
        return self._prices[stage]

    def stage_of(self, name: str) -> int:
        """The stage that makes a tensor, or else the first that reads it."""
        block = self.step.nodes.block_of[self.step.nodes.of_tensor[name].copies["source"]]
        return next(at for at, each in enumerate(self.readout.stages) if block in each.blocks)

    def _marginals_of(self, name: str) -> tuple[int, Marginals]:
        if name not in self._marginals:
            stage, node = self.stage_of(name), self.step.nodes.of_tensor[name].copies["source"]
            place = int(self._stages.nodes(self.solution.cuts[stage]).searchsorted(node))
            self._marginals[name] = stage, Marginals(self.problem(stage), place)
        return self._marginals[name]

    def options(self, name: str) -> list[Option]:
        """A tensor's options, quickest first. Each lets the rest adapt, at the price of memory."""
        stage, marginals = self._marginals_of(name)
        node, point = self.step.nodes.of_tensor[name].copies["source"], self.solution.points[stage]
        kind, chosen = self.step.nodes.kinds[node], self.readout.stages[stage].choices[node]
        places = {option: at for at, option in enumerate(self._masked.kept[kind].tolist())}
        costs = marginals.least(prices := self.prices(stage))
        if prices or not marginals.are_exact:
            costs += point.cost - costs[places[chosen]]
        too_big = marginals.least_memory(worst_row(point)) > marginals.problem.limit
        allowed = np.where(too_big, np.inf, costs)
        groups: dict[str, list[int]] = defaultdict(list)
        for option, pin in enumerate(pins := self._pins(name)):
            groups[repr(pin)].append(option)
        options = []
        for group in groups.values():
            kept = [(allowed[places[each]], each) for each in group if each in places]
            cost, best = min(kept, default=(math.inf, group[0]))
            reason = None
            if cost == math.inf:
                is_possible = any(costs[places[each]] < math.inf for _, each in kept)
                reason = "memory" if is_possible else self._why_not(name, group, bool(kept))
            shown = chosen if chosen in group else best
            seconds = self._step_seconds(stage, cost)
            roles, place = self._roles(name, shown), places.get(best, 0)
            options.append(Option(pins[best], roles, chosen in group, seconds, reason, place))
        return sorted(options, key=lambda each: each.step_seconds)

    def is_exact(self, name: str, option: Option) -> bool:
        """Whether pinning an option gives that very time, on the same candidate."""
        stage, marginals = self._marginals_of(name)
        if self.prices(stage) or self._plan.stages > 1 or not marginals.are_exact:
            return False
        return marginals.point(option.number).peak <= marginals.problem.limit

    def _step_seconds(self, stage: int, cost: float) -> float:
        costs = [cost if at == stage else each.cost for at, each in enumerate(self.solution.points)]
        return float(self.solution.schedule.step_ns(costs)) / NS_PER_SECOND

    def _pins(self, name: str) -> list[list[Any]]:
        """For each option, the pin that asks for it."""
        tensor = self._options.tensors[self.step.nodes.of_tensor[name].kind]
        if not (producer := tensor.kind.producer):
            return [self.pin(x, len(tensor.kind.shape)) for x in tensor.copies["source"].values]
        ranks = list(map(len, self.step.kinds.operators[producer.operator].info.inputs))
        options = self._options.operators[producer.operator]
        return [
            [self.pin(each[at], rank) for each, rank in zip(options.inputs, ranks, strict=True)]
            for at in range(len(options.strategies))
        ]

    def pin(self, layout: Layout, rank: int) -> list[int | str]:
        """The pin that asks for a layout, with the plan's names for its axes."""
        return pin_of(layout, rank, self._plan.mesh_axes)

    def _roles(self, name: str, option: int) -> list[str | None]:
        if not (producer := self.step.kind_of(name).producer):
            return []
        strategy = self._options.operators[producer.operator].strategies[option]
        return [role_of(self.step.kinds.operators[producer.operator], each) for each in strategy]

    def _why_not(self, name: str, group: list[int], is_kept: bool) -> Reason:
        placed, mesh_sizes = self.step.nodes.of_tensor[name], self.solution.mesh.sizes
        tensor = self._options.tensors[placed.kind]
        if producer := tensor.kind.producer:
            runnable = self._options.runnable(producer.operator)
        else:
            runnable = holdable_options(self.step.engine, tensor, "source", mesh_sizes)
        if set(group).isdisjoint(runnable):
            return "target"
        pinned, kind = self._masks.masked(Mask()), self.step.nodes.kinds[placed.copies["source"]]
        if pinned and set(group).isdisjoint(pinned.kept[kind]):
            return "pin"
        return "neighbours" if is_kept else "flags"
