"""The outermost choices of a search: what to offload, and an engine's backend.

Each changes which tables a step has, so each *variant* of a request has its own. They are searched
in turn, the least offloaded first, and a later one must beat the best plan so far. The least of
their bounds holds for all.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    searched: tuple[Tables, ...] = ()  # those of every variant that wasn't refused

    def at_other_stages(self) -> list[Tables]:
        """A variant for each other ZeRO stage that offloads as much, by one backend if possible."""
        best, by_stage = self.tables.step.request, dict[int | None, Tables]()
        for tables in self.searched:
            backend, offload = tables.step.request.backend, tables.step.request.offload
            if best.backend and backend and offload == best.offload:
                is_wanted = backend.stage not in by_stage or backend.name == best.backend.name
                if is_wanted and backend.stage != best.backend.stage:
                    by_stage[backend.stage] = tables
        return list(by_stage.values())


# Finding why a variant has no plan takes long, and is needed only if none has one.
_Reason = Callable[[], ShardplanError]


class _Searched(NamedTuple):
    tables: Tables
    result: SearchResult | None  # None if the variant was refused
    why_none: _Reason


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
    best, reasons = Choice(tables), list[_Reason]()
    for request in every:
        tables, result, why_none = _searched(request, tables, deadline, best.step_ns)
        reasons.append(why_none)
        if result:
            bound_ns = min(best.bound_ns, result.bound_ns)
            best = best._replace(bound_ns=bound_ns, searched=(*best.searched, tables))
            if result.best and result.best.step_ns * (1 + _NEAR_TIE) < best.step_ns:
                best = best._replace(tables=tables, step_ns=result.best.step_ns)
    if best.step_ns == math.inf:
        raise _nearest([reason() for reason in reasons])
    return best


def _searched(request: Request, known: Tables, deadline: float, rival_ns: float) -> _Searched:
    try:
        tables = _tables_of(request, known)
        if isinstance(request.target, RecipeEngine):
            search = RecipeSearch(request.target, tables, deadline, rival_ns)
            return _Searched(tables, search.searched(), search.why_none)
        result = free_search(tables, deadline, rival_ns=rival_ns).run()
        return _Searched(tables, result, partial(why_no_plan, result, tables))
    except ShardplanError as error:
        refusal = error
    return _Searched(known, None, lambda: refusal)


def _tables_of(request: Request, known: Tables) -> Tables:
    """Another ZeRO stage of one backend changes only some prices."""
    earlier = known.step.request
    if request == earlier:
        return known
    if request.backend and earlier.backend:
        restaged = replace(earlier.backend, stage=request.backend.stage)
        if request == replace(earlier, backend=restaged):
            return known.repriced(request)
    tables = tables_for(known.step.graph, known.cluster, request)
    tables.borrow_paths(known)
    return tables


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
    offloaded = [each for each in variants(replace(request, searches_offload=True)) if each.offload]
    by_host = []
    for own, result in _first_recipes(offloaded, tables):
        if result.best:
            flag, time = own.step.request.offload, show_seconds(result.best.step_ns / NS_PER_SECOND)
            return _with_sentence(error, f"It fits with --offload {flag}, at {time} a step or less")
        if result.too_large_for_host:
            by_host.append(HostLimitError.of(result.too_large_for_host, own))
    return _with_sentence(error, f"Or else, {by_host[0]}") if by_host else error


def _first_recipes(
    requests: list[Request], tables: Tables
) -> Iterator[tuple[Tables, SearchResult]]:
    """A plan with free layouts is no slower than the first recipe that fits, so that will do."""
    for request in requests:
        with suppress(ShardplanError):
            tables = _tables_of(request, tables)
            if isinstance(request.target, RecipeEngine):
                yield tables, RecipeSearch(request.target, tables, math.inf).searched()
            else:
                scope = Tuner(tables, deadline=0).scope(BASELINES[BEST_RECIPE])
                yield tables, CandidateSearch(scope).run()
