"""Pins, recipes and ZeRO stages all do one thing: they take options away from a problem."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardplan.layout.layout import REPLICATED
from shardplan.planner.options import Options, RouteOptions
from shardplan.planner.pins import holds
from shardplan.planner.pricing import Pricing
from shardplan.planner.recipes import Recipe
from shardplan.planner.routes import Leg, Port, Stop
from shardplan.planner.step import OnRoute
from shardplan.solver.problem import Indices, Problem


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


def masked(pricing: Pricing, kept: list[Indices], zero: int | None) -> Problem:
    """The problem with these options, and all but sparse tables at a ZeRO stage if one is given."""
    problem = pricing.problem
    if zero is not None:
        costs = list(problem.costs)
        for index, key in enumerate(pricing.step.cost_keys):
            if (
                isinstance(key, OnRoute)
                and isinstance(key.part, Leg)
                and key.part.earlier == "source"
            ):
                own = pricing.options.routes[key.route]
                if own.stored and not own.route.looked_up:
                    costs[index] = np.where(
                        _at_stage(own, key.part, zero, pricing), costs[index], np.inf
                    )
        problem = replace(problem, costs=costs)
    return problem.restricted(kept)


def _at_stage(own: RouteOptions, leg: Leg, zero: int, pricing: Pricing) -> NDArray[np.bool_]:
    """A parameter is split as its reader takes it, and over all other axes as the stage says."""
    stage = zero if own.route.gradient or zero == 3 else 0
    if max(own.route.shape, default=1) == 1:
        stage = 0
    read_as = own.stops[leg.later].values
    allowed = np.ones((len(own.stored), len(read_as)), dtype=bool)
    for axis in pricing.options.fabric.active:
        stages = np.array([option.zero_stage(axis) for option in own.stored])[:, np.newaxis]
        stored = np.array([option.weights[axis] for option in own.stored])[:, np.newaxis]
        read = np.array([layout[axis] for layout in read_as])
        unused = (read == REPLICATED).all(axis=1)
        allowed &= np.where(unused, stages == stage, (stored == read).all(axis=2))
    return allowed
