"""The plan for a request that isn't kept to recipes, beside its baselines.

A small request tunes the baselines first, since a good plan in hand rules most candidates out. So
does one with a time limit, which must have a plan early. On a large one the two take about as long
as each other, so the baselines get a core of their own, and are compared only at the end.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardplan.cost.masks import Mask
from shardplan.errors import warn
from shardplan.planner.outcome import make_plan, seconds_by_kind, with_baselines
from shardplan.result.record import PlanRecord
from shardplan.search import workers
from shardplan.search.baselines import BEST_RECIPE, Tuner
from shardplan.search.candidate_bounds import ProvenBounds
from shardplan.search.candidates import Candidate
from shardplan.search.coarse_blocks import CoarseBlocks
from shardplan.search.progress import Progress
from shardplan.search.search import CandidateSearch, free_search
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.sizes import Dynamic, multiple
from shardplan.solver.problem import Point
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Chunks

FREE = "free"  # the free search's name in a warm start
_LARGE_REQUEST = 100  # candidates

Proven = dict[Hashable, ProvenBounds]


def free_plan(
    tables: Tables,
    deadline: float,
    progress: Progress,
    proven: Proven,
    solutions: dict[str, Solution],
) -> PlanRecord:
    """It starts from what is `proven` and from earlier `solutions`, and leaves its own there."""
    search = free_search(tables, deadline, proven.get(FREE))
    search.offer(solutions.get(FREE))
    baselines: dict[str, Solution] = {}
    is_large = (
        len(search.scope.candidates) >= _LARGE_REQUEST and deadline == math.inf and not proven
    )
    is_complete = False
    try:
        if is_large and workers.cores() > 1:
            _beside_baselines(search, tables, progress, proven, baselines)
        else:
            for name, solution in Tuner(tables, deadline, proven).baselines(solutions):
                baselines[name] = solution
                search.offer(None if is_large else solution)
            search.run(replace(progress, elsewhere_ns=partial(_quickest_ns, search, baselines)))
        is_complete = True
    except KeyboardInterrupt:
        if not search.best and _quickest_ns(search, baselines) == math.inf:
            raise
    for solution in baselines.values() if is_large else ():
        search.prefer(solution)
    result = search.result()
    proven[FREE] = result.proven
    _warn_of_an_unsplit_batch(tables)
    result = replace(result, finished=result.finished and is_complete)
    solutions.update(baselines | ({FREE: result.best} if result.best else {}))
    return with_baselines(make_plan(result, tables), tables, baselines)


def _quickest_ns(search: CandidateSearch, baselines: dict[str, Solution]) -> float:
    fitting = filter(search.scope.admits, baselines.values())
    return min((each.step_ns for each in fitting), default=math.inf)


class _Tuned(NamedTuple):
    """A baseline's solution without its tables, as it travels between processes."""

    name: str
    candidate: Candidate
    mask: Mask
    schedule: Schedule
    cuts: list[Chunks]
    points: list[Point]
    readings: dict[str, Any]


class _Learnt(NamedTuple):
    """What tuning all the baselines leaves for replanning."""

    proven: Proven
    coarse: dict[Hashable, list[CoarseBlocks]]


def _beside_baselines(
    search: CandidateSearch,
    tables: Tables,
    progress: Progress,
    proven: Proven,
    baselines: dict[str, Solution],
) -> None:
    def tune() -> Iterator[_Tuned | _Learnt]:
        for name, best in Tuner(tables, math.inf, proven).baselines({}):
            if name == BEST_RECIPE:
                seconds_by_kind(best, tables)  # while its tables are at hand
            yield _Tuned(
                name,
                best.candidate,
                best.mask,
                best.schedule,
                best.cuts,
                best.points,
                best.readings,
            )
        yield _Learnt(proven, tables.coarse)

    def take(message: _Tuned | _Learnt) -> None:
        if isinstance(message, _Learnt):
            proven.update(message.proven)
            tables.coarse.update(message.coarse)
        else:
            name, candidate, mask, schedule, cuts, points, readings = message
            baselines[name] = Solution(
                tables.pricing(candidate, mask), schedule, cuts, points, mask
            )
            baselines[name].readings.update(readings)

    def catch_up() -> float:
        for message in worker.so_far():
            take(message)
        return _quickest_ns(search, baselines)

    with workers.forked(tune) as worker:
        try:
            if (result := search.run(replace(progress, elsewhere_ns=catch_up))).best:
                make_plan(result, tables)  # meanwhile, since a solution keeps what is read from it
            for message in worker:
                take(message)
        except KeyboardInterrupt:
            catch_up()
            raise


def _warn_of_an_unsplit_batch(tables: Tables) -> None:
    graph, devices = tables.step.graph, tables.cluster.devices
    first = next((t for t in graph.tensors.values() if t.shape and not t.parameter), None)
    batch = first.shape[0] if first and devices > 1 else 1
    if isinstance(batch, Dynamic) and multiple(batch) == 1 and not tables.step.request.allow_uneven:
        warn(
            f"dimension {batch} may be any number, so it is never split; declare what it is a"
            f" multiple of, such as {devices}, or allow uneven splits"
        )
