"""The outer search: branch and bound over meshes, stages and micro-batches.

Every candidate starts with a bound that costs almost nothing. It is *ruled out* as soon as the best
plan so far is within the gap of its bound. Until then it gets more and more work:

1. It gets a coarse bound, together with all that have its stages and micro-batches.
2. Its mesh is priced, and one layer of each kind gives a closer bound (`layer_bounds.py`).
3. It *waits* while another's bound is lower, since a better plan may yet rule it out.
4. It is *open*: its stages are solved with a price on memory, which gives plans and a tight bound.
   If that bound rises far, it is put aside until it is the lowest again.
5. If doubt remains at the end, the solver branches, and then closes the gap with CP-SAT.

The work always goes to the candidate with the lowest bound, so most never get past the first step.

The least bound of all candidates, tried or not, is the search's bound. So the answer is true at
every instant, and an interrupted search still has one.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from shardplan.cost.masks import Mask, mask_of
from shardplan.request.recipe import SPLIT_BACKWARD
from shardplan.search.attempt import Attempt
from shardplan.search.candidate_bounds import CandidateBounds, Cutoffs, ProvenBounds
from shardplan.search.candidate_queue import CandidateQueue
from shardplan.search.candidate_solver import CandidateSolver
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import PriceHint
from shardplan.search.minimum_memory import MinimumMemory, minimum_memory
from shardplan.search.progress import SILENT, Progress
from shardplan.search.refusal import refusal
from shardplan.search.scope import Effort, Scope
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables

# A more complex plan must be quicker by this share to replace a simpler one.
_NEAR_TIE = 0.001
# Multiples of the solver's usual work. Only a request with a time limit goes past the first.
_EFFORTS = (1, 4, 16, 64, 256)
_MAX_WAITING = 6
_LIKELY_CANDIDATES = 2  # how many `likely_best` solves
# Where memory is tight, solving a candidate to the end takes long. So while others are left, it is
# put aside once it has no plan within the first factor of its bound, and later the second.
_HOPED_FOR, _HOPED_FOR_LATER = 1.05, 1.5
# A plan is seldom further than this share above the bound from its layers.
_LIKELY_GAP = 0.02
# How many candidates are bounded side by side. It is the same on any number of cores.
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 8


@dataclass(frozen=True)
class SearchResult:
    """The best plan, and how much is proven of it. The bounds are step times in nanoseconds."""

    best: Solution | None
    bound_ns: float  # on every candidate
    bound_without_left_out_ns: float
    tried: list[Candidate]
    left_out: int  # candidates that were neither tried nor ruled out
    finished: bool  # neither Ctrl-C nor the time limit cut it short
    minimum_memory: MinimumMemory  # looked for only if nothing fits
    proven: ProvenBounds
    too_large_for_host: Solution | None = None  # the least so, of the plans that fit the devices


class CandidateSearch:
    """`earlier` is from a search that had all of this one's options."""

    def __init__(self, scope: Scope, earlier: ProvenBounds | None = None) -> None:
        self.scope, self._effort = scope, scope.effort
        self._bounds = CandidateBounds(scope, earlier or ProvenBounds())
        self._hint = PriceHint()
        self._waiting: list[Attempt] = []
        self._open: list[Attempt] = []
        self._put_aside: list[Attempt] = []  # open attempts whose pricing is still to be finished
        self._minimum_memory = MinimumMemory()
        self._finished, self._progress = False, SILENT
        self._too_large_for_host: Solution | None = None
        self.best: Solution | None = None

    def offer(self, solution: Solution | None) -> None:
        """Start from a plan that is known from elsewhere, if it fits and is the best so far."""
        if solution and self.scope.admits(solution):
            self.best = solution if solution.step_ns < self._best_ns else self.best

    def prefer(self, solution: Solution) -> None:
        """End with a simpler plan from elsewhere, if it is as quick or nearly so."""
        is_near_tie = solution.step_ns <= self._best_ns * (1 + _NEAR_TIE)
        is_proven = self._effort.rules_out(self.result().bound_ns, solution.step_ns)
        is_wanted = solution.step_ns <= self._best_ns or (is_near_tie and is_proven)
        if is_wanted and self.scope.admits(solution):
            self.best = solution

    def run(self, progress: Progress = SILENT) -> SearchResult:
        """Try the candidates, then work where doubt remains."""
        self._progress, queue = progress, CandidateQueue(self._bounds.quick, self._is_left_out)
        reported, total = 0, len(self._bounds.quick)
        while (candidate := queue.first()) is not None:
            if self._is_out_of_time():
                return self.result()
            # Bounds rule nothing out until there is a plan, so until then they aren't progress.
            has_plan = min(self._best_ns, progress.elsewhere_ns()) < math.inf
            done = min(len(self._bounds.bounded if has_plan else self._bounds.tried), total - 1)
            progress.count(range(reported, done + 1), total)
            reported = max(reported, done + 1)
            self._show()
            self._work_on_first(candidate, queue)
        self._solve_waiting()
        progress.count(range(reported, total), total)
        self._branch()
        if not self.scope.mask.is_recipe:  # a baseline needs no proof
            if self._best_ns == math.inf:
                self._look_for_minimum_memory()
            self._close_the_gap()
        has_doubt = self._open or self._waiting or any(map(self._is_left_out, self._bounds.quick))
        self._finished = not (has_doubt and self._is_out_of_time())
        return self.result()

    def likely_best(self) -> Solution | None:
        """With no proof: the best plan of the few candidates whose coarse bounds are lowest."""
        queue, bounds = CandidateQueue(self._bounds.quick, self._is_left_out), self._bounds
        while (candidate := queue.first()) and not self._is_out_of_time():
            if self.best and len(bounds.tried) >= _LIKELY_CANDIDATES:
                break
            if bounds.coarse.lacks(candidate):
                self._work_on_first(candidate, queue)
            else:
                queue.drop_first()
                self._try(candidate)
                self._solve_waiting()
        while self._put_aside and not self._is_out_of_time():
            self._price(self._put_aside.pop(0), math.inf)
        return None if self._is_out_of_time() else self.best

    def result(self) -> SearchResult:
        """As things stand, also after Ctrl-C."""
        proven = self._bounds.proven([*self._waiting, *self._open])
        covered = [bound for candidate, bound in proven.items() if not self._is_left_out(candidate)]
        return SearchResult(
            best=self.best,
            bound_ns=min([self._best_ns, *proven.values()]),
            bound_without_left_out_ns=min([self._best_ns, *covered]),
            tried=list(self._bounds.tried),
            left_out=len(proven) - len(covered),
            finished=self._finished,
            minimum_memory=self._minimum_memory,
            proven=self._bounds.for_later(proven),
            too_large_for_host=self._too_large_for_host,
        )

    @property
    def _best_ns(self) -> float:
        return self.best.step_ns if self.best else self.scope.rival_ns

    @property
    def _cutoffs(self) -> Cutoffs:
        """The best plan is likely to be near the lowest bound that is still to be solved."""
        lowest_ns = min(
            map(self._bounds.quick.__getitem__, self._bounds.unsolved), default=math.inf
        )
        return Cutoffs(self._best_ns, min(self._best_ns, lowest_ns * (1 + _LIKELY_GAP)))

    @property
    def _has_others_to_try(self) -> bool:
        return not self._needs_a_plan and any(map(self._is_left_out, self._bounds.quick))

    @property
    def _needs_a_plan(self) -> bool:
        """Under a time limit, any plan comes before the best one."""
        return self._best_ns == math.inf and self._effort.deadline < math.inf

    def _is_ruled_out(self, bound_ns: float) -> bool:
        return self._effort.rules_out(bound_ns, self._best_ns)

    def _is_left_out(self, candidate: Candidate) -> bool:
        bounds = self._bounds
        return not (candidate in bounds.tried or self._is_ruled_out(bounds.quick[candidate]))

    def _is_out_of_time(self) -> bool:
        """A time limit never stops a search that has no plan yet."""
        return self._best_ns < math.inf and time.monotonic() >= self._effort.deadline

    def _show(self) -> None:
        self._progress.show(self._best_ns, lambda: self.result().bound_ns)

    def _work_on_first(self, candidate: Candidate, queue: CandidateQueue) -> None:
        """Take the next step with the candidate whose bound is the lowest, or one that waits."""
        bounds = self._bounds
        near_ns = bounds.quick[candidate] * (1 + self._effort.gap)
        if any(attempt.bound_ns <= near_ns for attempt in self._waiting):
            self._solve_waiting(len(self._waiting) - 1)
        elif due := [attempt for attempt in self._put_aside if attempt.bound_ns <= near_ns]:
            self._put_aside.remove(due[0])
            self._price(due[0], _HOPED_FOR_LATER)
        elif bounds.coarse.lacks(candidate):
            alike = queue.with_schedule_of(candidate)
            bounds.add_coarse_bounds(list(filter(bounds.coarse.lacks, alike)))
            best = min(alike, key=bounds.quick.__getitem__)
            if self._needs_a_plan and self._is_left_out(best) and not bounds.coarse.lacks(best):
                self._try(best)
        elif len(together := self._side_by_side_with(candidate, queue)) >= _FEWEST_AT_ONCE:
            bounds.add_parallel_bounds(together, self._hint, self._cutoffs)
        else:
            queue.drop_first()
            self._try(candidate)

    def _side_by_side_with(self, first: Candidate, queue: CandidateQueue) -> list[Candidate]:
        """The next few that are worth a core each.

        The first with so many axes goes alone, since its plan often rules out all the others. So
        do all under a time limit, when plans matter more than bounds.
        """
        is_first = all(len(each.mesh.sizes) < len(first.mesh.sizes) for each in self._bounds.tried)
        if (
            is_first
            or self._effort.deadline < math.inf
            or not self._bounds.awaits_parallel_bound(first)
        ):
            return []
        return list(filter(self._bounds.awaits_parallel_bound, queue.in_order()))[:_MOST_AT_ONCE]

    def _try(self, candidate: Candidate) -> None:
        """Price it and bound it. If that doesn't rule it out, solve it or let it wait."""
        if (attempt := self._bounds.attempted(candidate, self._hint, self._cutoffs)) is None:
            return
        attempt.masked.forget()
        if not self._is_ruled_out(attempt.bound_ns):
            self._waiting.append(attempt)
            self._solve_waiting(0 if self._needs_a_plan else _MAX_WAITING)

    def _solve_waiting(self, most: int = 0) -> None:
        """Lowest bound first, until only `most` wait."""
        while len(self._waiting) > most and not self._is_out_of_time():
            self._solve(min(self._waiting, key=lambda attempt: attempt.bound_ns))

    def _solve(self, attempt: Attempt) -> None:
        """Open an attempt that waits. If its recipe has an open flag, each value replaces it."""
        self._bounds.unsolved.discard(attempt.candidate)
        if rows := attempt.masked.mask.refinements(attempt.candidate.mesh):
            for row in rows:
                self._bounds.settle(attempt.candidate, self._refine(attempt, row))
            self._waiting = [other for other in self._waiting if other is not attempt]
            self._retire()
            return
        self._open.append(attempt)
        self._waiting.remove(attempt)
        self._price(attempt, _HOPED_FOR)
        if attempt in self._open:
            self._put_aside.append(attempt)

    def _price(self, attempt: Attempt, hoped_for: float) -> None:
        """Solve an open attempt at a price on memory, for plans within a factor of its bound."""
        hoped_ns = math.inf
        if self._has_others_to_try and attempt.bound_ns:
            hoped_ns = hoped_for * attempt.bound_ns
        for solver in attempt.best_first():
            cutoff_ns = min(self._best_ns, hoped_ns)
            solver.tighten(cutoff_ns)
            self._advance(solver, solver.price, cutoff_ns)
            attempt.masked.forget()

    def _refine(self, attempt: Attempt, row: list[Mask]) -> float:
        """Attempt a row of masks, each slower than the last. Gives a bound on those it skips."""
        skipped_ns = math.inf
        for mask in row:
            if self._is_ruled_out(attempt.bound_ns):
                return min(skipped_ns, attempt.bound_ns)
            finer, bound_ns = self._bounds.attempt(
                attempt.candidate, mask, self._hint, self._best_ns
            )
            if finer is None or bound_ns == math.inf:
                skipped_ns = min(skipped_ns, bound_ns)
                continue
            self._waiting.append(finer)
            if bound_ns <= attempt.bound_ns * (1 + self._effort.gap):
                self._solve(finer)
            rest_of_row_ns = finer.bound_at_any_memory(finer.candidate)
            if mask != row[-1] and self._is_ruled_out(rest_of_row_ns):
                return min(skipped_ns, rest_of_row_ns)
        return skipped_ns

    def _branch(self) -> None:
        for solver in self._in_doubt():
            self._advance(solver, solver.branch)

    def _close_the_gap(self) -> None:
        for effort in _EFFORTS if self._effort.deadline < math.inf else _EFFORTS[:1]:
            for solver in self._in_doubt():
                self._advance(solver, partial(solver.close, effort=effort))
                if self.best and not solver.is_settled(self._best_ns):
                    break  # it holds the bound down, whatever is proved of the others

    def _in_doubt(self) -> Iterator[CandidateSolver]:
        """The open attempts' solvers that are not settled, lowest bound first."""
        solvers = [solver for attempt in self._open for solver in attempt.solvers]
        for solver in sorted(solvers, key=lambda solver: solver.bound_ns):
            if not (solver.is_settled(self._best_ns) or self._is_out_of_time()):
                yield solver

    def _advance(
        self, solver: CandidateSolver, work: Callable[[float], None], cutoff_ns: float = math.inf
    ) -> None:
        """Do some of a solver's work, and take its plan if that is better."""
        try:
            work(min(cutoff_ns, self._best_ns))
        finally:  # also after Ctrl-C
            if solver.best and self._is_better(solver.best, solver.bound_ns):
                self._take(solver)
        self._retire()
        self._show()

    def _take(self, solver: CandidateSolver) -> None:
        """The solver doesn't see main memory, so its bound also holds under that second limit.

        If its plan is past that limit, the plan is dropped, and a recipe has no other.
        """
        if solver.best and self.scope.admits(solver.best):
            self.best = solver.best
            return
        known = filter(None, (self._too_large_for_host, solver.best))
        self._too_large_for_host = min(known, key=self.scope.tables.host_bytes)
        if self.scope.mask.is_recipe:
            solver.bound_ns = math.inf

    def _is_better(self, solution: Solution, its_bound_ns: float) -> bool:
        """In a near tie the simpler plan stays, as long as that keeps it within the gap."""
        if self.best is None or solution.step_ns >= self._best_ns:
            return solution.step_ns < self._best_ns
        is_more_complex = _complexity(solution) > _complexity(self.best)
        is_near_tie = self._best_ns <= solution.step_ns * (1 + _NEAR_TIE)
        return not (is_more_complex and is_near_tie and self._is_ruled_out(its_bound_ns))

    def _retire(self) -> None:
        """Of what is settled, keep only the bound."""
        for attempts in (self._waiting, self._open):
            for attempt in list(attempts):
                settled = [each for each in attempt.solvers if each.is_settled(self._best_ns)]
                for solver in settled:
                    solver.forget()
                if len(settled) == len(attempt.solvers):
                    self._bounds.settle(attempt.candidate, attempt.bound_ns)
                    attempts.remove(attempt)
        self._put_aside = [attempt for attempt in self._put_aside if attempt in self._open]

    def _look_for_minimum_memory(self) -> None:
        """The plan that takes the least memory may fit after all."""
        tried = [*self._bounds.earlier.tried, *self._bounds.tried]
        self._minimum_memory = minimum_memory(self.scope, tried)
        self.offer(self._minimum_memory.solution)


def free_search(
    tables: Tables,
    deadline: float = math.inf,
    earlier: ProvenBounds | None = None,
    rival_ns: float = math.inf,
) -> CandidateSearch:
    """The search over all that a request leaves open."""
    request = tables.step.request
    if not (candidates := tables.space.free()):
        raise refusal(tables.space, request.constraints, tables.space.recipes)
    effort = Effort(request.memory_limit_bytes, request.gap, deadline, tables.memory_prices)
    scope = Scope(
        tables, candidates, request.constraints, mask_of(request), effort, rival_ns=rival_ns
    )
    return CandidateSearch(scope, earlier)


def _complexity(solution: Solution) -> tuple[int, ...]:
    stages, micro_batches, virtual_stages, name, _ = solution.schedule
    return stages, name in SPLIT_BACKWARD, virtual_stages, micro_batches, len(solution.mesh.sizes)
