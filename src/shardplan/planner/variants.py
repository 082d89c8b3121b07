"""The outermost choices of a search: what to offload, and an engine's backend.

Each changes which tables a step has, so each *variant* of a request has its own. They are searched
in turn, the least offloaded first, and a later one must beat the best plan so far. The least of
their bounds holds for all.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.planner.no_plan import HostLimitError, why_no_plan
from shardplan.planner.preparation import tables_for
from shardplan.planner.recipe_search import RecipeSearch
from shardplan.request.offload import EVERY_OFFLOAD
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.request.request import Request
from shardplan.search.baselines import BASELINES, BEST_RECIPE, Tuner
from shardplan.search.search import CandidateSearch, SearchResult, free_search
from shardplan.search.tables import Tables
from shardplan.units import NS_PER_SECOND, show_seconds

# A later variant is more involved, so it must be quicker by this share.
_NEAR_TIE = 0.002


class Choice(NamedTuple):
    """The best variant's tables, and a step time that no variant beats."""

    tables: Tables
    bound_ns: float = math.inf
    step_ns: float = math.inf


def variants(request: Request) -> list[Request]:
    """Offloading activations is tried only where layers may be recomputed in full."""
    may_recompute = request.constraints.recompute in ("auto", "full")
    offloads = [each for each in EVERY_OFFLOAD if may_recompute or not each.activations]
    every = [replace(request, offload=each) for each in offloads]
    every = every if request.searches_offload else [request]
    if not isinstance(target := request.target, RecipeEngine):
        return every
    return [variant for each in every for variant in target.variants(each)]


def best_variant(tables: Tables, deadline: float) -> Choice:
    """`tables` are any variant's. If none has a plan, this raises the nearest one's error."""
    if len(every := variants(tables.step.request)) == 1:
        return Choice(tables)
    best, errors = Choice(tables), list[ShardplanError]()
    for request in every:
        try:
            own = _tables_of(request, tables)
            result = _searched(own, deadline, best.step_ns)
        except ShardplanError as error:
            errors.append(error)
            continue
        best = best._replace(bound_ns=min(best.bound_ns, result.bound_ns))
        if result.best and result.best.step_ns * (1 + _NEAR_TIE) < best.step_ns:
            best = best._replace(tables=own, step_ns=result.best.step_ns)
    if best.step_ns == math.inf:
        raise _nearest(errors)
    return best


def _tables_of(request: Request, tables: Tables) -> Tables:
    if request == tables.step.request:
        return tables
    own = tables_for(tables.step.graph, tables.cluster, request)
    own.borrow_paths(tables)
    return own


def _searched(tables: Tables, deadline: float, rival_ns: float) -> SearchResult:
    if isinstance(target := tables.step.request.target, RecipeEngine):
        return RecipeSearch(target, tables, deadline).quickest()
    result = free_search(tables, deadline, rival_ns=rival_ns).run()
    if result.best is None and rival_ns == math.inf:
        raise why_no_plan(result, tables)
    return result


def _nearest(errors: list[ShardplanError]) -> ShardplanError:
    """That of the variant that takes least of a device, and of any that main memory stops."""
    by_host = [error for error in errors if isinstance(error, HostLimitError)]
    by_device = [e for e in errors if isinstance(e, NoPlanFitsError) and e.least_memory_bytes]
    if not by_device:
        return (by_host or errors)[0]
    nearest = min(by_device, key=lambda error: error.least_memory_bytes)
    return _with_sentence(nearest, f"Or else, {by_host[0]}") if by_host else nearest


def _with_sentence(error: NoPlanFitsError, sentence: str) -> NoPlanFitsError:
    return NoPlanFitsError(f"{error}. {sentence}", error.least_memory_bytes)


def with_offloading_advice(error: NoPlanFitsError, tables: Tables) -> NoPlanFitsError:
    """A refusal, with the flag and the time of a plan that fits by offloading, if there is one."""
    request = tables.step.request
    may_offload = request.optimizer and request.engine.offloads and error.least_memory_bytes
    if request.offload or request.searches_offload or not may_offload:
        return error
    for sentence in _what_offloading_gives(tables):
        return _with_sentence(error, sentence)
    return error


def _what_offloading_gives(tables: Tables) -> Iterator[str]:
    """It takes the first recipe that fits, so its time is only a ceiling."""
    request, host_errors = tables.step.request, []
    for variant in variants(replace(request, searches_offload=True)):
        if not variant.offload:
            continue
        try:
            own = _tables_of(variant, tables)
            if best := _first_recipe(own).best:
                seconds = show_seconds(best.step_ns / NS_PER_SECOND)
                yield f"It fits with --offload {variant.offload}, at {seconds} a step or less"
        except HostLimitError as error:
            host_errors.append(error)
        except ShardplanError:
            continue
    yield from (f"Or else, {error}" for error in host_errors[:1])


def _first_recipe(tables: Tables) -> SearchResult:
    if isinstance(tables.step.request.target, RecipeEngine):
        return _searched(tables, math.inf, math.inf)
    scope = Tuner(tables, time.monotonic()).scope(BASELINES[BEST_RECIPE])
    result = CandidateSearch(scope).run()
    if result.too_large_for_host and not result.best:
        raise HostLimitError.of(result.too_large_for_host, tables)
    return result
