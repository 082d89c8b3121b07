"""The points of a sweep: the quickest plan at each, or the edge of what fits."""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardplan.errors import ShardplanError
from shardplan.exploring.replan import Changes, changed_request, changed_tables
from shardplan.hardware.cluster import MAX_DEVICES, Cluster
from shardplan.hardware.mesh import divisors
from shardplan.hardware.units import show_bytes
from shardplan.planner.lessons import Lesson
from shardplan.planner.no_plan import why_no_plan
from shardplan.planner.pipeline import Found
from shardplan.planner.plan import Plan
from shardplan.planner.search import CandidateSearch, free_search
from shardplan.planner.solving import FREE
from shardplan.planner.tables import Tables

# The fewest devices are looked for count by count this many times, and then by halving.
_ONE_BY_ONE = 8
_MAX_BATCH_FOR_A_DEVICE = 2**20


class Setting(NamedTuple):
    """What a sweep varies. A memory of None is the plan's own."""

    cluster: Cluster
    batch: int | None
    memory: str | float | None


class Point(NamedTuple):
    """Without `found`, the note says why."""

    setting: Setting
    limit_bytes: int
    tables: Tables | None = None
    found: Found | None = None
    bound_ticks: float = math.inf
    note: str = ""


class Explorer:
    """Searches a plan's request under other settings, with no baselines.

    Less memory on the same cluster and batch starts from the tables and bounds of the last search.
    """

    def __init__(self, plan: Plan, *, accumulates: bool, revisits: bool) -> None:
        self._plan, self._accumulates, self._revisits = plan, accumulates, revisits
        self._last: tuple[Setting, Tables, CandidateSearch] | None = None

    def point(self, setting: Setting, *, any_fit: bool = False) -> Point:
        """A mesh that was given holds only on the plan's own number of devices."""
        is_resized = setting.cluster.devices != self._plan._context.cluster.devices
        changes = Changes(None, setting.memory, setting.batch, setting.cluster)
        request = changed_request(self._plan, replace(changes, mesh="auto" if is_resized else None))
        if not self._accumulates:
            request = replace(request, knobs=replace(request.knobs, micro_batch=None))
        limit = request.memory_limit_bytes
        lesson: Lesson | None
        try:
            if self._last and self._last[0][:2] == setting[:2]:
                tables, before = self._last[1].under(request), self._last[2]
                if before.leanest and not before.best and limit <= before.lesson.limit:
                    return Point(setting, limit, note=_needs(before.leanest))
                lesson, known = before.lesson, before.best
            else:
                self._last = None
                tables, earlier = changed_tables(self._plan, changes, request)
                tables = tables.for_many_searches() if self._revisits else tables
                lesson, known = earlier.holding_for(tables).get(FREE) if earlier else None, None
            seconds = 0 if any_fit else request.time_limit_seconds
            search = free_search(
                tables, math.inf if seconds is None else time.monotonic() + seconds
            )
        except ShardplanError as error:
            return Point(setting, limit, note=str(error))
        search.learn(lesson)
        search.offer(known)
        search.run()
        self._last = setting, tables, search
        if search.best:
            return Point(setting, limit, tables, search.best, search.bound)
        note = _needs(search.leanest) if search.leanest else str(why_no_plan(search, tables))
        return Point(setting, limit, note=note)

    def fewest_devices(self, setting: Setting, scaled: Callable[[Setting], Setting]) -> Point:
        """Among any number in one node, and whole nodes, from those that hold the weights up."""
        cluster, request = setting.cluster, self._plan._context.request

        def on(devices: int) -> Setting:
            return scaled(setting._replace(cluster=replace(cluster, devices=devices)))

        limit = changed_request(self._plan, Changes(None, setting.memory, None, cluster, "auto"))
        tables, _ = changed_tables(self._plan, Changes(), request)
        least = tables.least_bytes * tables.cluster.devices / limit.memory_limit_bytes
        counts = [*range(1, cluster.per_node), *range(0, MAX_DEVICES + 1, cluster.per_node)[1:]]
        counts = [count for count in counts if count >= least] or counts[-1:]
        first = _first(counts, lambda count: self._fits(on(count)), _ONE_BY_ONE)
        return self.point(on(counts[min(first, len(counts) - 1)]))

    def largest_batch(self, setting: Setting) -> Point:
        """Among the divisors of the device count, and its multiples."""
        devices = setting.cluster.devices
        sizes: Sequence[int] = range(devices, devices * _MAX_BATCH_FOR_A_DEVICE, devices)

        def overflows(batch: int) -> bool:
            return not self._fits(setting._replace(batch=batch))

        if not (first := _first(sizes, overflows, 1)):
            first = _first(sizes := divisors(devices, devices), overflows, 1)
        return self.point(setting._replace(batch=sizes[max(0, first - 1)]))

    def _fits(self, setting: Setting) -> bool:
        return self.point(setting, any_fit=True).found is not None


def _needs(leanest: Found) -> str:
    return f"doesn't fit: needs {show_bytes(leanest.peak, round_up=True)}"


def _first(values: Sequence[int], holds: Callable[[int], bool], one_by_one: int) -> int:
    """The position of the first value that a test holds for, or else their number."""
    low = 0
    for place in _strides(one_by_one):
        place = min(place, len(values) - 1)
        if place < low:
            break
        if holds(values[place]):
            return bisect.bisect_left(values, True, low, place, key=holds)
        low = place + 1
    return len(values)


def _strides(one_by_one: int) -> Iterator[int]:
    yield from range(one_by_one)
    yield from (one_by_one * 2**power - 1 for power in itertools.count(1))
