"""When nothing fits: the plan that takes the least memory, whatever its time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardplan.cost.masks import Masked
from shardplan.search.candidate_solver import CandidateSolver
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import LayerBounds
from shardplan.search.scope import Scope
from shardplan.search.solution import Solution

# Of more candidates than this, only so many are solved, and only the best of those is branched on.
_MOST_CANDIDATES = 6


class MinimumMemory(NamedTuple):
    """The plan with the lowest peak that was found, and a peak that no plan gets under."""

    solution: Solution | None = None
    bound_bytes: float = math.inf


def minimum_memory(scope: Scope, tried: Sequence[Candidate]) -> MinimumMemory:
    """A quick bound orders the candidates, and each is solved unless an earlier one beats that."""
    stages, unlimited = scope.tables.stages, replace(scope.effort, limit_bytes=math.inf)

    def masked(candidate: Candidate) -> Masked | None:
        return scope.tables.masked(candidate, scope.mask.on(candidate.purposes))

    floors = {}
    for candidate in _likeliest(scope, tried) if scope.varies_schedule else scope.candidates:
        if tables := masked(candidate):
            total = LayerBounds(tables, stages, 1, math.inf).least_bytes(
                stages.running_counts[-1], 1
            )
            floors[candidate] = total / candidate.stages
    found: dict[Candidate, Solution] = {}

    def least_peak() -> float:
        return min((each.peak_bytes for each in found.values()), default=math.inf)

    def solve(candidate: Candidate, branch: bool) -> None:
        if floors[candidate] < least_peak() and (tables := masked(candidate)):
            schedule = scope.schedules(candidate)[0]
            layer_bounds = LayerBounds(tables, stages, schedule.passes, math.inf)
            solver = CandidateSolver(tables, stages, schedule, layer_bounds, unlimited)
            solution, bound = solver.minimum_memory(least_peak(), branch=branch)
            if candidate.stages == 1:  # otherwise, other cuts may take less
                floors[candidate] = max(floors[candidate], bound)
            if solution and solution.peak_bytes < least_peak():
                found[candidate] = solution

    in_order = sorted(floors, key=floors.__getitem__)
    if len(in_order) > _MOST_CANDIDATES:
        for candidate in in_order[:_MOST_CANDIDATES]:
            solve(candidate, branch=False)
        in_order = list(found)[-1:] or in_order
    for candidate in in_order:
        solve(candidate, branch=True)
    best = min(found.values(), key=lambda solution: solution.peak_bytes, default=None)
    of_the_others = scope.tables.least_bytes if scope.varies_schedule else math.inf
    return MinimumMemory(best, min([least_peak(), of_the_others, *floors.values()]))


def _likeliest(scope: Scope, tried: Sequence[Candidate]) -> list[Candidate]:
    """The finest cut of the batch on each coarse mesh, in the fewest stages."""
    finest = {candidate._replace(micro_batches=0): candidate for candidate in scope.candidates}
    candidates = list(dict.fromkeys([*finest.values(), *tried]))
    candidates = [each for each in candidates if len(each.mesh.sizes) <= 2] or candidates
    fewest = min(candidate.stages for candidate in candidates)
    return [candidate for candidate in candidates if candidate.stages == fewest]
