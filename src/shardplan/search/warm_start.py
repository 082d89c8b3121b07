"""What one plan's searches leave for replanning: their bounds, and for a while their tables."""

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import replace

from shardplan.request.request import Request
from shardplan.search.candidate_bounds import ProvenBounds
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.step.step import Step

# Tables are large, so only this many of the latest plans keep theirs.
_KEEPING_TABLES = 3
_latest: deque[weakref.ref["WarmStart"]] = deque()


class WarmStart:
    """It has what each search proved and what it found, by the search's name."""

    def __init__(
        self, tables: Tables, searches: dict[Hashable, ProvenBounds], solutions: dict[str, Solution]
    ) -> None:
        self._solutions = solutions
        self.tables: Tables | None = tables
        self.request, self._pins = tables.step.request, tables.step.pins
        self._searches, self._fused = searches, _fused(tables.step)
        _latest.append(weakref.ref(self))
        if len(_latest) > _KEEPING_TABLES and (oldest := _latest.popleft()()):
            oldest.tables, oldest._solutions = None, {}

    def holding_for(self, tables: Tables) -> dict[Hashable, ProvenBounds]:
        """For another request on the same graph and cluster: all, if it only adds pins, or none.

        A pin that cuts a fused chain changes prices, so the old bounds don't hold under it.
        """
        step, old = tables.step, self.request
        is_alike = without_limits(replace(step.request, pins=old.pins)) == without_limits(old)
        holds = is_alike and _fused(step) == self._fused and step.pins.includes(self._pins)
        return dict(self._searches) if holds else {}

    def solutions_for(self, tables: Tables) -> dict[str, Solution]:
        """Those that are still plans, whether or not they fit: all, if only limits changed."""
        is_same = self.tables is not None and tables.stages is self.tables.stages
        is_same = is_same and without_limits(tables.step.request) == without_limits(self.request)
        return dict(self._solutions) if is_same else {}


def without_limits(request: Request) -> Request:
    """What is left decides the tables."""
    return replace(request, memory_limit_bytes=0, gap=0.0, time_limit_seconds=None)


def _fused(step: Step) -> set[str]:
    return {name for name in step.graph.tensors if step.kind_of(name).fused}
