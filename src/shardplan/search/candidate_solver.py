"""Solve one candidate under one schedule: its stages, and the cuts between them.

Each stage is a problem for `shardplan.solver`. With several stages there are too many possible
cuts to solve them all, so every possible stage first gets a quick bound from `LayerBounds`. Dynamic
programming picks the cuts that look best by those bounds, and only their stages are solved. The
solved bounds replace the quick ones, and the cuts are picked again, until they stay.

Stages with the same kinds of layer share a solve. Its bound also holds with more micro-batches in
flight, since they only take more memory, and its plan also fits with fewer.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from shardplan.cost.masks import Masked
from shardplan.search.layer_bounds import LayerBounds
from shardplan.search.scope import NOTHING_KNOWN, Effort, Known
from shardplan.search.solution import Solution
from shardplan.solver.exact.least_memory import least_memory
from shardplan.solver.problem import Point, Problem, Table
from shardplan.solver.search import Search
from shardplan.step.pipeline.cuts import best_cuts, even_stages, loaded, moves_cuts
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Chunks, Stages

_MAX_TIGHTENINGS = 4
# A stage may be priced again once its cutoff has risen by this factor.
_HIGHER_CUTOFF = 1.001
_JUST_OVER = 1.0001  # so that rounding doesn't leave a bound just short of what it must reach


@dataclass
class _StageSolve:
    search: Search
    cutoff_ns: float = -math.inf  # the one that it was last priced against
    done: set[Hashable] = field(default_factory=set)  # the levels of work that it has had

    def is_priced_for(self, cutoff_ns: float) -> bool:
        """Whether pricing it again would add nothing.

        It may add something if the cutoff has risen, and the last pricing stopped at the old one or
        found no plan.
        """
        search = self.search
        ran_to_the_end = search.best and (search.settled() or not search.settled(self.cutoff_ns))
        return bool(ran_to_the_end) or cutoff_ns <= self.cutoff_ns * _HIGHER_CUTOFF


class CandidateSolver:
    """`best` and `bound_ns` are for the whole step, and are valid at every instant.

    A *cutoff* is the time of a plan that is known from elsewhere. Work stops once the bound is
    within the gap of the cutoff, or of `best`. A stage's cost is what a step would take if every
    stage were like it. A step only rises with each cost, so stages' bounds bound the step.
    """

    def __init__(
        self,
        masked: Masked,
        stages: Stages,
        schedule: Schedule,
        layer_bounds: LayerBounds | None,
        effort: Effort,
        known: Known = NOTHING_KNOWN,
    ) -> None:
        self._masked, self._stages, self._schedule = masked, stages, schedule
        self._layer_bounds, self._effort = layer_bounds, effort
        self.best: Solution | None = None
        self.bound_ns, self._known_stages_ns = known
        # By the stage's signature, and then by the micro-batches in flight.
        self._solves: dict[Hashable, dict[float, _StageSolve]] = {}
        self._in_flight = [schedule.in_flight(stage) for stage in range(schedule.stages)]
        self._moves_cuts = not masked.mask.is_recipe and moves_cuts(stages, schedule)
        self._even = even_stages(stages, schedule)
        self._cuts = self._even.cuts
        self._stage_bounds: list[float] = []  # of the present cuts
        self._choose_cuts()

    @property
    def _best_ns(self) -> float:
        return self.best.step_ns if self.best else math.inf

    def is_settled(self, cutoff_ns: float) -> bool:
        """Whether nothing more is worth proving."""
        return min(cutoff_ns, self._best_ns) <= self.bound_ns * (1 + self._effort.gap)

    def forget(self) -> None:
        """Free the solves once it is settled. Its bound and its best plan stay."""
        self._solves.clear()

    def tighten(self, cutoff_ns: float) -> None:
        """Raise the quick bound, by putting a price on the memory of the fullest stages."""
        if self._layer_bounds is None or self._masked.mask.is_recipe:  # it can't trade for memory
            return
        for _ in range(_MAX_TIGHTENINGS):
            if self.is_settled(cutoff_ns):
                return
            stages = [loaded(self._stages, self._schedule, *each) for each in enumerate(self._cuts)]
            overflows = [self._layer_bounds.overflow(*stage) for stage in stages]
            if not max(overflows):
                return
            worst = int(np.argmax(overflows))
            cuts, bound_ns = self._cuts, self.bound_ns
            enough_ns = self._cutoff(worst, cutoff_ns / (1 + self._effort.gap) * _JUST_OVER)
            self._layer_bounds.tighten(*stages[worst], enough_ns, self._effort.gap)
            self._choose_cuts()
            if cuts == self._cuts and self.bound_ns <= bound_ns * (1 + self._effort.gap):
                return

    def price(self, cutoff_ns: float) -> None:
        """Solve stages at a price on memory, until the best cuts need no other."""
        self._work(cutoff_ns, "price", lambda search, stage_cutoff_ns: None)

    def branch(self, cutoff_ns: float) -> None:
        """Go on from `price`, by branching on the choices that take the most memory."""
        self._work(cutoff_ns, "branch", Search.branch)

    def close(self, cutoff_ns: float, effort: float) -> None:
        """Go on from `branch` with CP-SAT, for this multiple of its usual work."""
        self._work(cutoff_ns, effort, lambda search, cutoff: search.close(cutoff, effort))

    def minimum_memory(
        self, useless_bytes: float, *, branch: bool
    ) -> tuple[Solution | None, float]:
        """On even cuts: the plan with the lowest peak, and a peak that none gets under."""
        by_signature, bound, points = {}, 0.0, []
        for stage, chunks in enumerate(self._even.cuts):
            key = self._stages.signature(chunks)
            if key not in by_signature:  # the first has the most in flight
                problem = self._problem(stage, chunks)
                by_signature[key] = least_memory(problem, 0, useless_bytes, branch=branch)
                bound = max(bound, by_signature[key].bound)
            if (point := by_signature[key].point) is None or bound >= useless_bytes:
                return None, bound
            points.append(point)
        return self._solution(self._even.cuts, points), bound

    def _work(
        self, cutoff_ns: float, level: Hashable, work: Callable[[Search, float], None]
    ) -> None:
        """Give one stage after another its pricing, and then this level of work."""
        while not self.is_settled(cutoff_ns):
            cutoff_ns = min(cutoff_ns, self._best_ns)
            for stage in self._most_in_doubt():
                solve, stage_cutoff_ns = self._solve(stage), self._cutoff(stage, cutoff_ns)
                is_priced = solve.is_priced_for(stage_cutoff_ns)
                if not (
                    is_priced and (level in solve.done or solve.search.settled(stage_cutoff_ns))
                ):
                    break
            else:
                return
            try:
                if is_priced:
                    solve.done.add(level)
                    work(solve.search, stage_cutoff_ns)
                else:
                    self._price(stage, solve, stage_cutoff_ns)
            finally:  # also after Ctrl-C
                self._choose_cuts()

    def _price(self, stage: int, solve: _StageSolve, cutoff_ns: float) -> None:
        structure = self._stages.stage(self._cuts[stage], self._schedule)
        last_prices = self._effort.memory_prices
        solve.cutoff_ns = cutoff_ns
        solve.done.add("price")
        solve.search.price(cutoff_ns, last_prices.get(structure))
        if solve.search.best:
            last_prices[structure] = solve.search.prices

    def _most_in_doubt(self) -> list[int]:
        """The stages that are not within the gap: those with no plan first, then the slowest."""
        costs = [point.cost if point else math.inf for point in self._best_points()]
        bounds, gap = self._stage_bounds, self._effort.gap
        doubted = [stage for stage, cost in enumerate(costs) if cost > bounds[stage] * (1 + gap)]
        return sorted(doubted, key=lambda stage: (-costs[stage], -bounds[stage]))

    def _cutoff(self, stage: int, cutoff_ns: float) -> float:
        """The cost at which one stage would make the step as slow as the step's cutoff."""
        if self._schedule.stages == 1 or cutoff_ns == math.inf:
            return cutoff_ns
        return self._schedule.cost_for(cutoff_ns, stage, self._stage_bounds)

    def _solve(self, stage: int) -> _StageSolve:
        chunks, effort = self._cuts[stage], self._effort
        alike = self._solves.setdefault(self._stages.signature(chunks), {})
        if (in_flight := self._in_flight[stage]) not in alike:
            search = Search(self._problem(stage, chunks), effort.gap, effort.deadline)
            search.bound = max(search.bound, self._stage_bounds[stage])
            alike[in_flight] = _StageSolve(search)
        return alike[in_flight]

    def _problem(self, stage: int, chunks: Chunks) -> Problem:
        structure, passes = self._stages.stage(chunks, self._schedule), self._schedule.passes
        return self._masked.problem(
            structure, passes, self._in_flight[stage], self._effort.limit_bytes
        )

    def _best_points(self) -> list[Point | None]:
        """For each of the present stages, the best choices that any solve has found to fit it."""
        best = []
        for chunks, needed in zip(self._cuts, self._in_flight, strict=True):
            alike = self._solves.get(self._stages.signature(chunks), {}).items()
            points = (solve.search.best for in_flight, solve in alike if in_flight >= needed)
            best.append(min(filter(None, points), key=lambda point: point.cost, default=None))
        return best

    def _solution(self, cuts: list[Chunks], points: list[Point]) -> Solution:
        """A shared solve's memory is counted again, with each stage's own number in flight."""
        among_all_options = []
        for stage, (chunks, point) in enumerate(zip(cuts, points, strict=True)):
            problem = self._problem(stage, chunks)
            point = problem.evaluate(point.choices) if len(cuts) > 1 else point
            among_all_options.append(problem.widened(point, self._masked.kept))
        masked = self._masked
        return Solution(masked.pricing, self._schedule, cuts, among_all_options, masked.mask)

    def _choose_cuts(self) -> None:
        """Keep the present cuts' plan if it is the best, and move to the best cuts by bounds."""
        self._keep_if_best()
        if self._moves_cuts:
            bounds = self._bounds_of_runs()
            bound_ns, cuts = best_cuts(bounds, self._schedule)
            self._cuts = cuts or self._cuts
            runs = enumerate(self._cuts)
            self._stage_bounds = [float(bounds[s, run.start, len(run) - 1]) for s, (run,) in runs]
            self._keep_if_best()
        else:
            quick = enumerate(self._quick_bounds())
            self._stage_bounds = [self._stage_bound(stage, quick_ns) for stage, quick_ns in quick]
            bound_ns = self._schedule.step_ns(self._stage_bounds)
        self.bound_ns = max(self.bound_ns, bound_ns)

    def _keep_if_best(self) -> None:
        if self._solves:
            points = self._best_points()
            costs = [point.cost if point else math.inf for point in points]
            if self._schedule.step_ns(costs) < self._best_ns:
                self.best = self._solution(self._cuts, list(filter(None, points)))

    def _stage_bound(self, stage: int, quick_ns: float) -> float:
        chunks, needed = self._cuts[stage], self._in_flight[stage]
        alike = self._solves.get(self._stages.signature(chunks), {}).items() if self._solves else ()
        solved = [solve.search.bound for in_flight, solve in alike if in_flight <= needed]
        if self._layer_bounds is None and not solved:
            return max(quick_ns, self._problem(stage, chunks).least_cost())
        return max([quick_ns, *solved])

    def _quick_bounds(self) -> list[float]:
        """Those of the even cuts' stages."""
        known_ns = self._known_stages_ns or [0.0] * self._schedule.stages
        if self._layer_bounds is None:
            return known_ns
        even, passes = self._even, self._schedule.passes
        bounds = self._layer_bounds.bounds(even.counts, even.in_flight, passes, every=True)
        if self._schedule.stages > 1 and bounds.max() < math.inf:
            received_ns, sent_ns = self._boundary_ns
            bounds += (received_ns[even.starts] + sent_ns[even.stops]).sum(axis=1)
        return list(np.maximum(bounds, known_ns).tolist())

    def _bounds_of_runs(self) -> Table:
        """For every possible stage: by its number, its first block, and its blocks less one."""
        assert self._layer_bounds
        runs = self._stages.runs(self._schedule.stages)
        in_flight = np.array(self._in_flight)[:, np.newaxis, np.newaxis]
        received_ns, sent_ns = self._boundary_ns
        bounds = self._layer_bounds.bounds(runs.counts, in_flight, self._schedule.passes)
        bounds += received_ns[:-1, np.newaxis] + sent_ns[runs.stops]
        for signature, alike in self._solves.items():
            for solved_in_flight, solve in alike.items():
                holds = (runs.kinds == runs.numbers[signature]) & (in_flight >= solved_in_flight)
                bounds[holds] = np.maximum(bounds[holds], solve.search.bound)
        return np.where(runs.kinds < 0, np.inf, bounds)

    @cached_property
    def _boundary_ns(self) -> tuple[Table, Table]:
        """The least that a cut before each block costs the stage after it, and the one before."""
        pricing, passes = self._masked.pricing, self._schedule.passes
        kinds, by_block = self._stages.entry_kinds
        key = partial(self._stages.boundary_key, virtual_stages=self._schedule.virtual_stages)
        least = [
            [0.0, *(pricing.cost(key(kind, side)).over(passes).min() for kind in kinds)]
            for side in ("received", "sent")
        ]
        return np.array(least[0])[by_block], np.array(least[1])[by_block]
