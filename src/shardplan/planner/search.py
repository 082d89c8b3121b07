"""The outer search: try each candidate mesh, and drop those that their bound rules out."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import Mesh, factorisations
from shardplan.layout.resharding import Fabric, TooManyLayoutsError
from shardplan.planner.masks import at_zero_stages, kept_options
from shardplan.planner.options import Options
from shardplan.planner.pricing import Pricing, least_ticks
from shardplan.planner.recipes import BASELINES, Recipe, recipes
from shardplan.planner.step import Step
from shardplan.solver.least_memory import least_memory
from shardplan.solver.problem import Indices, Point, Problem
from shardplan.solver.relaxation import Prices
from shardplan.solver.search import Search

# A mesh with more axes must be quicker by this share to replace a simpler one.
_NEAR_TIE = 0.001
# Multiples of the solver's usual work. Only a request with a time limit goes past the first.
_EFFORTS = (1, 4, 16, 64, 256)


@dataclass(frozen=True)
class Found:
    """A plan: choices among the options of one mesh's full problem."""

    pricing: Pricing
    point: Point

    @property
    def mesh(self) -> Mesh:
        """The mesh that it is for."""
        return self.pricing.options.fabric.mesh


@dataclass(frozen=True)
class Scored:
    """What is remembered of a baseline."""

    ticks: float
    peak_bytes: int
    fits: bool
    tensor_parallel: int


@dataclass(frozen=True)
class _Candidate:
    pricing: Pricing
    kept: list[Indices]
    problem: Problem

    def found(self, point: Point) -> Found:
        return Found(self.pricing, self.pricing.problem.widened(point, self.kept))


class MeshSearch:
    """Its fields are valid at every instant, so an interrupted search still has an answer."""

    def __init__(
        self, step: Step, cluster: Cluster, deadline: float, *, baselines: bool = True
    ) -> None:
        self._step, self._cluster, self._deadline = step, cluster, deadline
        self._gap, self._has_baselines = step.request.gap, baselines
        meshes = [step.request.mesh] if step.request.mesh else factorisations(cluster.devices)
        floors = [least_ticks(each, cluster.device, cluster.devices) for each in step.operators]
        self.bounds: dict[Mesh, float] = dict.fromkeys(
            meshes, sum(floors[k] for k in step.operator_kinds)
        )
        self.best: Found | None = None
        self.leanest: Found | None = None  # while nothing fits
        self.least_memory_bound = math.inf
        self.baselines: dict[str, Scored] = {}
        self.searched: list[Mesh] = []
        self.too_large: list[Mesh] = []
        self.finished = False
        self._prices: Prices = {}
        self._open: dict[Mesh, tuple[_Candidate, Search]] = {}
        self._maybe_leaner: list[tuple[float, _Candidate]] = []

    @property
    def ticks(self) -> float:
        """The best step time so far."""
        return self.best.point.cost if self.best else math.inf

    @property
    def bound(self) -> float:
        """What no plan on any candidate can beat."""
        return min(self.ticks, *self.bounds.values())

    def run(self, progress: Callable[[int, int], None]) -> None:
        """Price memory on every candidate, then work harder on those still in doubt."""
        waiting = list(self.bounds)
        while waiting and not self._out_of_time():
            progress(len(self.bounds) - len(waiting), len(self.bounds))
            mesh = min(waiting, key=self._promise)
            self._try(mesh)
            waiting.remove(mesh)
        progress(len(self.bounds) - 1, len(self.bounds))
        for mesh in self._in_doubt():
            self._advance(mesh, lambda search: search.branch(self.ticks))
        for effort in _EFFORTS if self._deadline < math.inf else _EFFORTS[:1]:
            self._close(effort)
        if self.best is None:
            self._find_least_memory()
        self.finished = not waiting and not (self._open and self._out_of_time())

    def _in_doubt(self) -> Iterator[Mesh]:
        """The meshes that are not settled, lowest bound first."""
        meshes = sorted(self._open, key=self.bounds.__getitem__)
        return (mesh for mesh in meshes if mesh in self._open and not self._out_of_time())

    def _close(self, effort: float) -> None:
        """A mesh that stays open holds the bound down, whatever is proved of the others."""
        for mesh in self._in_doubt():
            self._advance(mesh, lambda search: search.close(self.ticks, effort))
            if mesh in self._open and self.best:
                return

    def _out_of_time(self) -> bool:
        return self.best is not None and time.monotonic() >= self._deadline

    def _promise(self, mesh: Mesh) -> tuple[int, float]:
        """Fewest axes first, then the meshes that refine the best of the coarser ones."""
        sizes = mesh.sizes
        merged = (
            Mesh.unnamed([*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])
            for axis in range(len(sizes) - 1)
        )
        return len(sizes), min((self.bounds.get(each, 0) for each in merged), default=0)

    def _try(self, mesh: Mesh) -> None:
        try:
            options = Options(self._step, Fabric(self._cluster, mesh))
        except TooManyLayoutsError:
            if self._step.request.mesh:
                raise
            self.too_large.append(mesh)
            self.bounds[mesh] = math.inf
            return
        if (kept := kept_options(options)) is None:
            self.bounds[mesh] = math.inf
            return
        pricing = Pricing(options)
        at_stage = at_zero_stages(pricing)
        if self._has_baselines:
            self._price_baselines(pricing, at_stage)
        candidate = _Candidate(pricing, kept, at_stage(self._step.request.zero).restricted(kept))
        self._open[mesh] = candidate, Search(candidate.problem, self._gap, self._deadline)
        self._advance(mesh, lambda search: search.price(self.ticks, self._prices))
        self.searched.append(mesh)
        if self.best is None:
            self._maybe_leaner.append((self._lean(candidate, branch=False), candidate))
        self._maybe_leaner = [
            each for each in self._maybe_leaner if not self.best and each[0] < self._leanest_peak
        ]

    @property
    def _leanest_peak(self) -> float:
        return self.leanest.point.peak if self.leanest else math.inf

    def _lean(self, candidate: _Candidate, *, branch: bool) -> float:
        """Look for a leaner plan on a candidate. Returns a peak that none on it gets under."""
        found = least_memory(candidate.problem, 0, self._leanest_peak, branch=branch)
        if found.point and found.peak < self._leanest_peak:
            self.leanest = candidate.found(found.point)
            if found.peak <= candidate.problem.limit:
                self.best = self.leanest
        return found.bound

    def _find_least_memory(self) -> None:
        bounds = [self._lean(candidate, branch=True) for _, candidate in self._maybe_leaner]
        self.least_memory_bound = min([self._leanest_peak, *bounds])

    def _advance(self, mesh: Mesh, work: Callable[[Search], None]) -> None:
        candidate, search = self._open[mesh]
        try:
            work(search)
        finally:  # also after Ctrl-C
            self.bounds[mesh] = max(self.bounds[mesh], search.bound)
            if search.best and self._improves(search, mesh):
                self.best, self._prices = candidate.found(search.best), search.prices
        self._open = {m: each for m, each in self._open.items() if not each[1].settled(self.ticks)}

    def _improves(self, search: Search, mesh: Mesh) -> bool:
        assert search.best
        if self.best is None or search.best.cost >= self.ticks:
            return self.best is None
        simpler = len(self.best.mesh.sizes) < len(mesh.sizes)
        near_tie = self.ticks <= search.best.cost * (1 + _NEAR_TIE)
        return not (simpler and near_tie and self.ticks <= search.bound * (1 + self._gap))

    def _price_baselines(self, pricing: Pricing, at_stage: Callable[[int], Problem]) -> None:
        mesh, request = pricing.options.fabric.mesh, self._step.request
        kept_by_splits: dict[Recipe, list[Indices] | None] = {}
        for name, baseline in BASELINES.items():
            for recipe in recipes(baseline, mesh) if request.zero in (None, baseline.zero) else ():
                splits = replace(recipe, baseline=replace(baseline, zero=0))
                if splits not in kept_by_splits:
                    kept_by_splits[splits] = kept_options(pricing.options, recipe)
                if kept := kept_by_splits[splits]:
                    candidate = _Candidate(pricing, kept, at_stage(baseline.zero).restricted(kept))
                    self._score(name, mesh.devices_along(recipe.tensor_axes), candidate)

    def _score(self, name: str, degree: int, candidate: _Candidate) -> None:
        """Keep a baseline's quickest plan that fits, or else its quickest."""
        problem, known = candidate.problem, self.baselines.get(name)
        standing = (not known.fits, known.ticks) if known else (True, math.inf)
        least_cost = problem.least_cost()
        if (False, least_cost) >= standing:
            return
        may_fit = problem.least_profile().max() <= problem.limit
        if (not may_fit, least_cost) >= standing:
            return
        unlimited = Search(replace(problem, limit=math.inf), self._gap)
        unlimited.price()
        if (point := unlimited.best) is None:
            return
        rival = known.ticks if known and known.fits else math.inf
        if may_fit and point.peak > problem.limit and point.cost < rival:
            limited = Search(problem, self._gap)
            limited.price(rival)
            point = limited.best or point
        fits = point.peak <= problem.limit
        if (not fits, point.cost) < standing:
            self.baselines[name] = Scored(point.cost, point.peak, fits, degree)
        if fits and point.cost < self.ticks:
            self.best = candidate.found(point)
