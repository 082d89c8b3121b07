"""Pins, targets, recipes and ZeRO stages all do one thing: they take options away."""

from collections.abc import Callable, Iterable, Sequence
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
from shardplan.planner.step import OnRoute, Placed
from shardplan.planner.targets.target import Target
from shardplan.solver.problem import Indices, Problem

_EVERY_STAGE = 0b1111


def kept_options(options: Options, recipe: Recipe | None = None) -> list[Indices] | None:
    """The options of each kind of node that pins, target and recipe allow; None if one has none."""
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
    kept = own.runnable
    pins = (*(operator.pin or [None] * len(own.inputs)), *operator.result_pins)
    for pin, layouts in zip(pins, (*own.inputs, *own.outputs), strict=True):
        if pin is not None:
            kept = [index for index in kept if holds(pin, layouts[index], mesh)]
    if recipe:
        allowed = recipe.allowed(operator, own.strategies, mesh)
        kept = [index for index in kept if allowed[index]]
    return kept


def _stop(options: Options, key: OnRoute[Stop], strategies: list[list[int]] | None) -> list[int]:
    """Under a recipe, a tensor rests only in layouts that its two ends use, if it can."""
    own = options.routes[key.route]
    route, layouts = own.route, own.stops[key.part].values
    mesh = options.fabric.mesh
    kept: list[int] = np.flatnonzero(options.step.target.rests(own, key.part, mesh)).tolist()
    if key.part == "source" and route.pin is not None:
        return [index for index in kept if holds(route.pin, layouts[index], mesh)]
    if strategies is None or (key.part == "source" and (route.held_whole or route.storage)):
        return kept
    ends: list[tuple[Stop, Port]] = [(port, port) for port in route.readers]
    ends += [("source", route.producer)] if route.producer else []
    used = {
        own.stops[stop].values[i].finished()
        for stop, port in ends
        for i in strategies[port.operator]
    }
    return [index for index in kept if layouts[index] in used] or kept


def beyond(target: Target, options: Options, choices: Sequence[int]) -> list[str]:
    """The operators and tensors whose choices an engine's masks would have taken away."""
    step, mesh = options.step, options.fabric.mesh
    runs = [
        target.runs(*each, mesh) for each in zip(step.operators, options.operators, strict=True)
    ]
    rests = cache(lambda route, stop: target.rests(options.routes[route], stop, mesh))
    travels = cache(lambda route, leg: target.travels(options.routes[route], leg, mesh))

    def is_possible(placed: Placed) -> bool:
        own = options.routes[placed.route]
        stops = (s for s in placed.nodes if s != "source" or not own.route.producer)
        for leg, earlier, later in () if own.route.stays else step.legs(placed):
            if (allowed := travels(placed.route, leg)) is not None:
                shape = [len(own.stops[stop].values) for stop in leg[:2]]
                if not np.broadcast_to(allowed, shape)[choices[earlier], choices[later]]:
                    return False
        return all(rests(placed.route, stop)[choices[placed.nodes[stop]]] for stop in stops)

    names = [*(node.name for node in step.graph.nodes), *step.graph.outputs]
    operators = zip(names, step.operator_kinds, step.operator_nodes, strict=True)
    refused = {name for name, kind, node in operators if not runs[kind][choices[node]]}
    return [n for n, placed in step.tensors.items() if n in refused or not is_possible(placed)]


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
