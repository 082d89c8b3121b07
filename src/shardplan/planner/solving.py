"""From a request's tables to its plan: the baselines, the search, and what its target costs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from shardplan.errors import warn
from shardplan.planner.free_plan import free_plan
from shardplan.planner.outcome import with_bound
from shardplan.planner.preparation import tables_for
from shardplan.planner.recipe_search import RecipeSearch
from shardplan.planner.variants import best_variant
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.fallbacks import describe_fallbacks
from shardplan.result.record import PlanRecord
from shardplan.search import workers
from shardplan.search.progress import Progress
from shardplan.search.search import free_search
from shardplan.search.tables import Tables
from shardplan.search.warm_start import WarmStart
from shardplan.units import NS_PER_SECOND

_FEW_BLOCKS = 8


class Solved(NamedTuple):
    """A plan, and what its search leaves for planning the same request again."""

    plan: PlanRecord
    warm_start: WarmStart


def solved(
    tables: Tables, started: float, progress: Progress, earlier: WarmStart | None = None
) -> Solved:
    """`earlier` is from a plan of the same graph on the same cluster."""
    deadline = tables.step.request.deadline(started)
    variant = best_variant(tables, deadline)
    tables, request = variant.tables, variant.tables.step.request
    proven = earlier.holding_for(tables) if earlier else {}
    solutions = earlier.solutions_for(tables) if earlier else {}
    with _without_target(tables, deadline) as unrestricted:
        if isinstance(request.target, RecipeEngine):
            plan = RecipeSearch(request.target, tables, deadline).plan(progress)
            for other in variant.at_other_stages():
                plan = _with_baselines_of(other, plan, deadline)
        else:
            plan = free_plan(tables, deadline, progress, proven, solutions)
        plan = with_bound(plan, variant.bound_ns)
        if plan.fallbacks:
            warn(describe_fallbacks(plan))
        with suppress(KeyboardInterrupt):
            for seconds in () if plan.stopped_early else unrestricted:
                plan = structs.replace(plan, unrestricted_step_seconds=seconds)
    return Solved(plan, WarmStart(tables, proven, solutions))


def _with_baselines_of(variant: Tables, plan: PlanRecord, deadline: float) -> PlanRecord:
    """A backend has tables for each ZeRO stage, so the plan's own give only its stage's."""
    engine = variant.step.request.target
    assert isinstance(engine, RecipeEngine)
    with suppress(KeyboardInterrupt):
        if not plan.stopped_early:
            return RecipeSearch(engine, variant, deadline).with_its_baselines(plan)
    return structs.replace(plan, stopped_early=True)


@contextmanager
def _without_target(tables: Tables, deadline: float) -> Iterator[Iterable[float]]:
    """Gives `_seconds_without_target`, which a large model works out meanwhile on another core."""
    request, work = tables.step.request, partial(_seconds_without_target, tables, deadline)
    if not request.target or request.backend:
        yield ()
    elif len(tables.step.blocks) > _FEW_BLOCKS and workers.cores() > 1:
        with workers.forked(work) as worker:
            yield worker
    else:
        yield work()


def _seconds_without_target(tables: Tables, deadline: float) -> Iterator[float]:
    """The step time of the same request with no target, unless that search is cut short.

    A recipe is compared with any layouts at its own prices, and that needs no proof.
    """
    request = tables.step.request
    constraints = request.constraints_without_target or request.constraints
    free = replace(request, target=None, constraints=constraints, compile=None)
    if is_recipe := isinstance(request.target, RecipeEngine):
        free = replace(free, framework=request.profile, compile=request.fuses_operators)
    search = free_search(tables_for(tables.step.graph, tables.cluster, free), deadline)
    is_finished = search.likely_best() if is_recipe else search.run().finished
    if is_finished and search.best:
        yield search.best.step_ns / NS_PER_SECOND
