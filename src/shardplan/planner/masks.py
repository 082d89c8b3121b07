"""Pins, recipes and ZeRO stages all do one thing: they take options away from a problem."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from shardplan.layout.layout import REPLICATED, Layout, Placement
from shardplan.planner.options import Options
from shardplan.planner.pins import holds
from shardplan.planner.pricing import Pricing
from shardplan.planner.recipes import Recipe
from shardplan.planner.routes import Leg, Port, Stop
from shardplan.planner.step import OnRoute
from shardplan.solver.problem import Indices, Problem

_EVERY_STAGE = 0b1111


def kept_options(options: Options, recipe: Recipe | None = None) -> list[Indices] | None:
    """The options of each kind of node that the pins and a recipe allow; None if one has none."""
    if recipe and not recipe.applies(options.step.operators, options.fabric.mesh):
        return None
    strategies = []
    for kind in range(len(options.operators)):
        strategies.append(_strategies(options, kind, recipe))
        if not strategies[-1]:
            return None
    kept = [
        strategies[key]
        if isinstance(key, int)
        else _stop(options, key, strategies if recipe else None)
        for key in options.step.node_keys
    ]
    return [np.array(each, dtype=np.intp) for each in kept] if all(kept) else None


def _strategies(options: Options, kind: int, recipe: Recipe | None) -> list[int]:
    operator, own, mesh = options.step.operators[kind], options.operators[kind], options.fabric.mesh
    kept = list(range(len(own.strategies)))
    pins = (*(operator.pin or [None] * len(own.inputs)), *operator.result_pins)
    for pin, layouts in zip(pins, (*own.inputs, *own.outputs), strict=True):
        if pin is not None:
            kept = [index for index in kept if holds(pin, layouts[index], mesh)]
    if recipe:
        allowed = recipe.allowed(operator, own.strategies, mesh)
        kept = [index for index in kept if allowed[index]]
    return kept


def _stop(options: Options, key: OnRoute[Stop], strategies: list[list[int]] | None) -> list[int]:
    """Under a recipe, a tensor rests only in layouts that its two ends use."""
    own = options.routes[key.route]
    route, layouts = own.route, own.stops[key.part].values
    if key.part == "source" and route.pin is not None:
        return [
            i for i, layout in enumerate(layouts) if holds(route.pin, layout, options.fabric.mesh)
        ]
    if strategies is None or (key.part == "source" and (route.held_whole or route.storage)):
        return list(range(len(layouts)))
    ends: list[tuple[Stop, Port]] = [(port, port) for port in route.readers]
    ends += [("source", route.producer)] if route.producer else []
    used = {
        own.stops[stop].values[i].finished()
        for stop, port in ends
        for i in strategies[port.operator]
    }
    return [index for index, layout in enumerate(layouts) if layout in used or not used]


def at_zero_stages(pricing: Pricing) -> Callable[[int | None], Problem]:
    """Gives the problem with all but sparse tables held to a ZeRO stage, if there is one."""
    stages = cache(partial(_stages, pricing.options))

    @cache
    def at_stage(zero: int | None) -> Problem:
        if zero is None:
            return pricing.problem
        costs = list(pricing.problem.costs)
        for index, key in enumerate(pricing.step.cost_keys):
            if isinstance(key, OnRoute) and isinstance(key.part, Leg):
                route = pricing.step.routes[key.route]
                if key.part.earlier == "source" and route.storage and not route.looked_up:
                    splits = (route.gradient or zero == 3) and max(route.shape, default=1) > 1
                    allowed = stages(key.route, key.part.later) >> (zero if splits else 0) & 1
                    costs[index] = np.where(allowed, costs[index], np.inf)
        return replace(pricing.problem, costs=costs)

    return at_stage


def _stages(options: Options, route: int, reader: Stop) -> NDArray[np.int64]:
    """For each way to store and to read a parameter, a bit for each stage that they are at.

    It is split as its reader takes it, and over all other axes as the stage says.
    """
    own, axes = options.routes[route], list(options.fabric.active)
    numbers: dict[Placement, int] = {REPLICATED: 0}

    def numbered(layouts: Iterable[Layout]) -> NDArray[np.int64]:
        return np.array([[numbers.setdefault(p, len(numbers)) for p in each] for each in layouts])

    stored = np.stack([numbered(each)[:, axes] for each in zip(*own.stored, strict=True)])
    read = numbered(own.stops[reader].values)[:, axes]
    at_stage = 1 << np.count_nonzero(stored, axis=0)[:, np.newaxis]
    by_axis = np.where(read == 0, at_stage, (stored[0, :, np.newaxis] == read) * _EVERY_STAGE)
    return np.asarray(np.bitwise_and.reduce(by_axis, axis=2, initial=_EVERY_STAGE))
