"""The points of a sweep: the quickest plan at each, or the edge of what fits."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shardplan.counts import largest
from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.hardware.cluster import MAX_DEVICES, Cluster
from shardplan.hardware.mesh import divisors
from shardplan.planner.free_plan import FREE
from shardplan.planner.no_plan import why_no_plan
from shardplan.planner.recipe_search import RecipeSearch
from shardplan.planner.replan import Changes, changed_limit, changed_request, changed_tables
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.record import PlanRecord
from shardplan.search.candidate_bounds import ProvenBounds
from shardplan.search.search import SearchResult, free_search
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.search.warm_start import WarmStart
from shardplan.units import show_bytes

RULED_OUT = "ruled out"
# The fewest devices are looked for until twice as many would still need this share of the memory.
_NO_BETTER = 0.95
_MAX_BATCH_FOR_A_DEVICE = 2**20


class Setting(NamedTuple):
    """What a sweep varies. A memory of None is the plan's own."""

    cluster: Cluster
    batch: int | None
    memory: str | float | None


class Point(NamedTuple):
    """The answer under one setting. Without `solution`, the note says why."""

    setting: Setting
    limit_bytes: int
    tables: Tables | None = None
    solution: Solution | None = None
    bound_ns: float = math.inf
    note: str = ""
    needs_bytes: float = math.inf


class Explorer:
    """Searches a plan's request under other settings, with no baselines.

    Less memory on the same cluster and batch starts from the tables and bounds of the last search.
    """

    def __init__(
        self, plan: PlanRecord, warm_start: WarmStart | None, *, accumulates: bool, revisits: bool
    ) -> None:
        self._plan, self._accumulates, self._revisits = plan, accumulates, revisits
        self._warm_start = warm_start
        self._last: tuple[Setting, Tables, SearchResult] | None = None
        self._refusal: ShardplanError | None = None
        self._was_possible = False

    def point(self, setting: Setting, *, any_fit: bool = False) -> Point:
        """Search one setting. A mesh that was given holds only on the plan's number of devices."""
        is_resized = setting.cluster.devices != self._plan._context.cluster.devices
        changes = Changes(None, setting.memory, setting.batch, setting.cluster)
        request = changed_request(self._plan, replace(changes, mesh="auto" if is_resized else None))
        if not self._accumulates:
            request = replace(request, constraints=replace(request.constraints, micro_batch=None))
        limit = request.memory_limit_bytes
        proven: ProvenBounds | None = None
        known: Solution | None = None
        try:
            if self._last and self._last[0][:2] == setting[:2]:
                tables, before = self._last[1].under(request), self._last[2]
                smallest = before.minimum_memory.solution
                if smallest and not before.best and limit <= before.proven.limit_bytes:
                    return _too_large(setting, limit, smallest.peak_bytes)
                proven, known = before.proven, before.best
            else:
                self._last = None
                tables, earlier = changed_tables(self._plan, self._warm_start, changes, request)
                tables = tables.for_many_searches() if self._revisits else tables
                proven = earlier.holding_for(tables).get(FREE) if earlier else None
                known = earlier.solutions_for(tables).get(FREE) if earlier else None
            deadline = 0 if any_fit else request.deadline(time.monotonic())
            if isinstance(request.target, RecipeEngine):
                result = RecipeSearch(request.target, tables, deadline).quickest()
            else:
                search = free_search(tables, deadline, proven)
                search.offer(known)
                result = search.run()
        except ShardplanError as error:
            if isinstance(error, NoPlanFitsError) and error.least_memory_bytes:
                self._was_possible = True
                return _too_large(setting, limit, error.least_memory_bytes)
            return self._ruled_out(setting, limit, error)
        self._last, smallest = (setting, tables, result), result.minimum_memory.solution
        self._was_possible |= bool(result.best or smallest)
        if result.best:
            return Point(setting, limit, tables, result.best, result.bound_ns)
        if smallest:
            return _too_large(setting, limit, smallest.peak_bytes)
        return self._ruled_out(setting, limit, why_no_plan(result, tables))

    def _ruled_out(self, setting: Setting, limit: int, error: ShardplanError) -> Point:
        self._refusal = self._refusal or error
        return Point(setting, limit, note=f"{RULED_OUT}: {error}")

    def check_some_point_was_possible(self) -> None:
        """If the request rules out every point, it is the request that is wrong."""
        if self._refusal and not self._was_possible:
            raise self._refusal

    def fewest_devices(self, setting: Setting, scaled: Callable[[Setting], Setting]) -> Point:
        """Doubles from the count that holds the weights, then tries round counts just below."""
        cluster, request = setting.cluster, self._plan._context.request

        def on(devices: int) -> Setting:
            return scaled(setting._replace(cluster=cluster._resized(devices)))

        limit = changed_limit(self._plan, setting.memory, cluster)
        tables, _ = changed_tables(self._plan, self._warm_start, Changes(), request)
        least = tables.least_bytes * tables.cluster.devices / limit
        needs = math.inf
        octaves = ([n for n in octave if n >= least] for octave in _octaves(cluster.per_node))
        for *between, count in [*filter(None, octaves)] or [[MAX_DEVICES]]:
            if (point := self.point(on(count), any_fit=True)).solution:
                return self.point(on(next((n for n in between if self._fits(on(n))), count)))
            if point.needs_bytes == math.inf:  # the flags or pins may suit a count in between
                if fitting := next((n for n in between if self._fits(on(n))), None):
                    return self.point(on(fitting))
            elif point.needs_bytes > _NO_BETTER * needs:
                break
            needs = min(needs, point.needs_bytes)
        return point

    def largest_batch(self, setting: Setting) -> Point:
        """The largest that fits among the device count's multiples, or else among its divisors."""
        devices = setting.cluster.devices
        fits = cache(lambda batch: self._fits(setting._replace(batch=batch)))
        batch = devices * largest(lambda n: n < _MAX_BATCH_FOR_A_DEVICE and fits(n * devices))
        if not batch:
            sizes = divisors(devices, devices)
            batch = sizes[max(0, largest(lambda n: n <= len(sizes) and fits(sizes[n - 1])) - 1)]
        return self.point(setting._replace(batch=batch))

    def _fits(self, setting: Setting) -> bool:
        return self.point(setting, any_fit=True).solution is not None


def _too_large(setting: Setting, limit: int, needs_bytes: int) -> Point:
    note = f"doesn't fit: needs {show_bytes(needs_bytes, round_up=True)}"
    return Point(setting, limit, note=note, needs_bytes=needs_bytes)


def _octaves(per_node: int) -> Iterator[list[int]]:
    """Any number in one node; then whole nodes, in up to four even steps to each power of two."""
    yield list(range(1, per_node + 1))
    for power in range(1, (MAX_DEVICES // per_node).bit_length()):
        step = max(1, 2**power // 8)
        yield [nodes * per_node for nodes in range(2**power // 2 + step, 2**power + 1, step)]
