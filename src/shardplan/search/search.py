"""The outer search: branch and bound over meshes, stages and micro-batches.

Every candidate starts with a bound that costs almost nothing. It is *ruled out* as soon as the best
plan so far is within the gap of its bound. Until then it gets more and more work:

1. Its mesh is priced, and one layer of each kind gives a quick bound (`layer_bounds.py`).
2. It *waits*, unless that bound is promising, since a better plan may yet rule it out.
3. It is *open*: its stages are solved with a price on memory, which gives plans and a tight bound.
4. If doubt remains at the end, the solver branches, and then closes the gap with CP-SAT.

The least bound of all candidates, tried or not, is the search's bound. So the answer is true at
every instant, and an interrupted search still has one.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from shardplan.cost.masks import Mask, mask_of
from shardplan.request.recipe import SPLIT_BACKWARD
from shardplan.search.attempt import WELL_UNDER, Attempt
from shardplan.search.bulk_bounds import bounds_by_mesh
from shardplan.search.candidate_bounds import CandidateBounds, ProvenBounds
from shardplan.search.candidate_order import FineCandidates, coarse_candidates
from shardplan.search.candidate_solver import CandidateSolver
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import PriceHint
from shardplan.search.minimum_memory import MinimumMemory, minimum_memory
from shardplan.search.refusal import refusal
from shardplan.search.scope import Effort, Scope
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables

# A more complex plan must be quicker by this share to replace a simpler one.
_NEAR_TIE = 0.001
# Multiples of the solver's usual work. Only a request with a time limit goes past the first.
_EFFORTS = (1, 4, 16, 64, 256)
_MAX_WAITING = 16
# Bounding more candidates than this takes many minutes and gigabytes, so it needs a time limit.
_MAX_CANDIDATES_TO_BOUND = 2_000

Progress = Callable[[int, int], None]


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
        self._scope, self._effort = scope, scope.effort
        self._bounds = CandidateBounds(scope, earlier or ProvenBounds())
        self._hint = PriceHint()
        self._waiting: list[Attempt] = []
        self._open: list[Attempt] = []
        self._minimum_memory = MinimumMemory()
        self._finished = False
        self._too_large_for_host: Solution | None = None
        self.best: Solution | None = None

    def offer(self, solution: Solution | None) -> None:
        """Start from a plan that is known from elsewhere, if it fits and is the best so far."""
        if solution and self._scope.admits(solution):
            self.best = solution if solution.step_ns < self._best_ns else self.best

    def run(
        self,
        progress: Progress = lambda done, total: None,
        *,
        closes_gap: bool = True,
        bounds_all: bool = True,
    ) -> SearchResult:
        """Try the candidates, then work where doubt remains. `progress` gets (done, total).

        Unless it `bounds_all`, it may leave many unpromising candidates with their loose bounds.
        """
        first = self._bounds.earlier.best
        if first and first in self._bounds.quick and not self._is_out_of_time():
            self._try(first)
            self._solve_waiting()
        for done, candidate in enumerate(self._candidates_in_order(bounds_all)):
            if self._is_out_of_time():
                return self.result()
            progress(done, len(self._scope.candidates))
            self._try(candidate)
        self._branch()
        if not self._scope.mask.is_recipe:  # a baseline needs no proof
            if self._best_ns == math.inf:
                self._look_for_minimum_memory()
            if closes_gap or self._best_ns == math.inf:
                self._close_the_gap()
        has_doubt = self._open or self._waiting or any(map(self._is_left_out, self._bounds.quick))
        self._finished = not (has_doubt and self._is_out_of_time())
        return self.result()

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
            proven=self._bounds.for_later(proven, self.best.candidate if self.best else None),
            too_large_for_host=self._too_large_for_host,
        )

    @property
    def _best_ns(self) -> float:
        return self.best.step_ns if self.best else self._scope.rival_ns

    def _is_ruled_out(self, bound_ns: float) -> bool:
        return self._effort.rules_out(bound_ns, self._best_ns)

    def _is_left_out(self, candidate: Candidate) -> bool:
        bounds = self._bounds
        return not (candidate in bounds.tried or self._is_ruled_out(bounds.quick[candidate]))

    def _is_out_of_time(self) -> bool:
        """A time limit never stops a search that has no plan yet."""
        return self._best_ns < math.inf and time.monotonic() >= self._effort.deadline

    def _candidates_in_order(self, bounds_all: bool) -> Iterator[Candidate]:
        """The caller tries each before it asks for the next."""
        yield from coarse_candidates(self._scope)
        self._solve_waiting()
        proven = self._bounds.proven([*self._waiting, *self._open])
        fine = FineCandidates(self._scope, self._bounds, proven)
        fine.favour(self.best)
        for candidate in fine:
            yield candidate
            fine.favour(self.best)
        if not self._scope.mask.is_recipe:
            self._branch()  # a better plan may rule some of the rest out
            rest = list(filter(self._is_left_out, fine.passed_over))
            is_small = len(self._scope.candidates) <= _MAX_CANDIDATES_TO_BOUND
            has_time_limit = self._effort.deadline < math.inf
            if fine.can_afford(len(rest)) or (has_time_limit and not self.best):
                yield from rest
            elif bounds_all and self.best and (is_small or has_time_limit):
                self._bound_in_bulk(rest)
                yield from sorted(rest, key=self._bounds.quick.__getitem__)

    def _bound_in_bulk(self, candidates: list[Candidate]) -> None:
        if self._is_out_of_time():
            return
        with closing(bounds_by_mesh(self._scope, self._bounds, candidates, self._best_ns)) as every:
            for bounds in every:
                for candidate, bound_ns in bounds.items():
                    self._bounds.raise_to(candidate, bound_ns)
                if self._is_out_of_time():
                    return

    def _try(self, candidate: Candidate) -> None:
        """Price it and bound it. If that doesn't rule it out, solve it or let it wait."""
        if not self._is_left_out(candidate):
            return
        if (attempt := self._bounds.attempted(candidate, self._hint, self._best_ns)) is None:
            return
        attempt.masked.forget()
        if not self._is_ruled_out(attempt.bound_ns):
            self._waiting.append(attempt)
            if attempt.layer_bounds is None or attempt.bound_ns < WELL_UNDER * self._best_ns:
                self._solve(attempt)
            self._solve_waiting(_MAX_WAITING)

    def _solve_waiting(self, most: int = 0) -> None:
        """Lowest bound first, until only `most` wait."""
        while len(self._waiting) > most and not self._is_out_of_time():
            self._solve(min(self._waiting, key=lambda attempt: attempt.bound_ns))

    def _solve(self, attempt: Attempt) -> None:
        """Open an attempt that waits. If its recipe has an open flag, each value replaces it."""
        if rows := attempt.masked.mask.refinements(attempt.candidate.mesh):
            for row in rows:
                self._bounds.settle(attempt.candidate, self._refine(attempt, row))
            self._waiting = [other for other in self._waiting if other is not attempt]
            self._retire()
            return
        self._open.append(attempt)
        self._waiting.remove(attempt)
        for solver in attempt.best_first():
            solver.tighten(self._best_ns)
            self._advance(solver, solver.price)
            attempt.masked.forget()

    def _refine(self, attempt: Attempt, row: list[Mask]) -> float:
        """Attempt a row of masks, each slower than the last. Gives a bound on those it skips."""
        for mask in row:
            if self._is_ruled_out(attempt.bound_ns):
                return attempt.bound_ns
            finer = Attempt.of(self._scope, attempt.candidate, mask, self._hint)
            if finer is None or finer.bound_ns == math.inf:
                continue
            self._waiting.append(finer)
            if finer.bound_ns <= attempt.bound_ns * (1 + self._effort.gap):
                self._solve(finer)
            rest_of_row_ns = finer.bound_at_any_memory(finer.candidate)
            if mask != row[-1] and self._is_ruled_out(rest_of_row_ns):
                return rest_of_row_ns
        return math.inf

    def _branch(self) -> None:
        self._solve_waiting()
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

    def _advance(self, solver: CandidateSolver, work: Callable[[float], None]) -> None:
        """Do some of a solver's work, and take its plan if that is better."""
        try:
            work(self._best_ns)
        finally:  # also after Ctrl-C
            if solver.best and self._is_better(solver.best, solver.bound_ns):
                self._take(solver)
        self._retire()

    def _take(self, solver: CandidateSolver) -> None:
        """The solver doesn't see main memory, so its bound also holds under that second limit.

        If its plan is past that limit, the plan is dropped, and a recipe has no other.
        """
        if solver.best and self._scope.admits(solver.best):
            self.best = solver.best
            return
        known = filter(None, (self._too_large_for_host, solver.best))
        self._too_large_for_host = min(known, key=self._scope.tables.host_bytes)
        if self._scope.mask.is_recipe:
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

    def _look_for_minimum_memory(self) -> None:
        """The plan that takes the least memory may fit after all."""
        tried = [*self._bounds.earlier.entries, *self._bounds.tried]
        self._minimum_memory = minimum_memory(self._scope, tried)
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
