"""One search's coarse bounds, which come for all that have the same stages and micro-batches."""

from collections.abc import Hashable, Sequence

from shardplan.cost.masks import Mask
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.search.candidates import Candidate
from shardplan.search.coarse_blocks import BlockPricer, CoarseBlocks
from shardplan.search.coarse_bounds import CoarseBounds
from shardplan.search.scope import NOTHING_KNOWN, Known, Scope
from shardplan.step.pipeline.schedule import Schedule

# So few candidates are as quick to price in full.
_FEW_CANDIDATES = 2


class CoarseCandidates:
    """A candidate is `in` it once it has a bound for its own mesh."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._pricers: dict[tuple[int, int], BlockPricer] = {}
        self._blocks: dict[Candidate, CoarseBlocks] = {}
        self._bounds: dict[Hashable, CoarseBounds] = {}

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._blocks

    def lacks(self, candidate: Candidate) -> bool:
        """Whether its bound is still to come."""
        is_worth_it = len(self._scope.candidates) > _FEW_CANDIDATES
        is_possible = len(candidate.mesh.sizes) <= MAX_SEARCHED_AXES
        return is_worth_it and is_possible and candidate not in self

    def next_bounds(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """For some that have the same stages and micro-batches, and for those cut finer.

        At the first call for those, one bound serves all their meshes, and that is often enough.
        """
        scope, first = self._scope, candidates[0]
        schedules, key = scope.schedules(first), (first.stages, first.micro_batches)
        if key not in self._pricers:
            pricer = scope.tables.block_pricer(first, scope.mask, scope.least_passes(first))
            self._pricers[key] = pricer
            (bound_ns,) = (
                self._bounds_under(pricer.on_any_mesh, scope.mask).least_ns(schedules).tolist()
            )
            return dict.fromkeys(candidates, bound_ns)
        bounds_ns = {}
        for blocks in self._pricers[key].on_meshes(candidates):
            bounds = self._bounds_under(blocks, scope.mask)
            by_count = {first.micro_batches: bounds.least_ns(schedules).tolist()}
            for count, passes in scope.finer(first).items():
                by_count[count] = bounds.at_any_memory(first.stages, passes).tolist()
            for count, by_column in by_count.items():
                for (mesh, stages, _, purposes), column in blocks.columns.items():
                    bounds_ns[Candidate(mesh, stages, count, purposes)] = by_column[column]
            self._blocks |= dict.fromkeys(blocks.columns, blocks)
        return bounds_ns

    def known(self, candidate: Candidate, mask: Mask, schedule: Schedule) -> Known:
        """Under a mask that takes away no less than the search's own."""
        if (blocks := self._blocks.get(candidate)) is None:
            return NOTHING_KNOWN
        ns, stages_ns = self._bounds_under(blocks, mask).under(schedule)
        column = blocks.columns[candidate]
        return Known(float(ns[column]), None if stages_ns is None else stages_ns[column].tolist())

    def _bounds_under(self, blocks: CoarseBlocks, mask: Mask) -> CoarseBounds:
        if (key := (blocks, mask.zero, mask.recompute)) not in self._bounds:
            limit_bytes, trees = self._scope.effort.limit_bytes, self._scope.tables.trees
            self._bounds[key] = CoarseBounds(blocks, trees, mask, limit_bytes)
        return self._bounds[key]
