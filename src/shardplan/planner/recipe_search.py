"""The plan for an engine that is launched with a recipe: the quickest that it can express and hold.

It is the baselines' search, less the recipes that the engine's rules refuse. What an engine needs
besides a plan's tensors depends on the recipe, so that can't be a table. Instead the quickest
recipe within the limit is checked, and if the engine can't hold it, the search runs without it.
"""

import math
from collections import Counter
from dataclasses import replace

from msgspec import structs

from shardplan.cost.masks import Mask
from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.hardware.mesh import divisors
from shardplan.planner.engine_runs import EngineRuns
from shardplan.planner.no_plan import HostLimitError
from shardplan.planner.outcome import with_baselines
from shardplan.planner.serving import serving_record
from shardplan.request.recipe import ExpertLayout, Recipe
from shardplan.request.recipe_engine import RecipeEngine, Run
from shardplan.result.record import PlanRecord, time_per_token
from shardplan.search.baselines import BEST_RECIPE, Baseline, Tuner, baselines_of, recipe_of
from shardplan.search.candidates import Candidate
from shardplan.search.progress import SILENT, Progress
from shardplan.search.refusal import refusal
from shardplan.search.search import CandidateSearch, SearchResult
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.step.pipeline.schedule import Schedule
from shardplan.units import show_bytes

# When nothing fits, the least memory that would do is found to within this factor.
_NEAR_ENOUGH = 1.02


class RecipeSearch:
    """The request of `tables` has the engine as its target. A recipe must beat `rival_ns`."""

    def __init__(
        self, engine: RecipeEngine, tables: Tables, deadline: float, rival_ns: float = math.inf
    ) -> None:
        self._engine, self._tables, self._request = engine, tables, tables.step.request
        self.runs, self._tuner = EngineRuns(engine, tables), Tuner(tables, deadline)
        engine.check_release(self.runs.workload)
        self._rival_ns = rival_ns
        self._any_recipe = baselines_of(tables)[BEST_RECIPE]
        self._faults: dict[tuple[ExpertLayout, Recipe], list[str]] = {}
        self._too_large: dict[tuple[ExpertLayout, Recipe], Run] = {}
        # Each search's result, with its number of replicas if that was fixed.
        self._results: list[tuple[int | None, SearchResult]] = []
        self._running: CandidateSearch | None = None

    def plan(self, progress: Progress) -> PlanRecord:
        """The quickest recipe, beside the baselines that the engine can express."""
        space, asked = self._tables.space, self._request.constraints
        if not space.recipes(asked):
            raise refusal(space, asked, space.recipes)
        baselines: dict[str, Solution] = {}
        try:
            is_cut_short = not (self.quickest(progress).finished and self._tune(baselines))
        except HostLimitError:
            raise
        except NoPlanFitsError as error:
            raise error if error.least_memory_bytes else ShardplanError(str(error)) from None
        except KeyboardInterrupt:
            self._keep_what_is_known()
            if not any(result.best for _, result in self._results):
                raise
            is_cut_short = True
        result = replace(self._best_result(), finished=not is_cut_short)
        baselines |= {BEST_RECIPE: result.best} if result.best else {}
        return with_baselines(self.runs.plan_of(result), self._tables, baselines, self.runs.holds)

    def with_its_baselines(self, plan: PlanRecord) -> PlanRecord:
        """Another variant's plan, with the baselines that only this one can express."""
        solutions: dict[str, Solution] = {}
        self._tune(solutions)
        own = with_baselines(plan, self._tables, solutions, self.runs.holds).baselines
        return structs.replace(plan, baselines=plan.baselines | {n: own[n] for n in solutions})

    def quickest(self, progress: Progress = SILENT) -> SearchResult:
        """It raises the reason if no recipe fits."""
        if (result := self.searched(progress)).best is None:
            raise self.why_none()
        return result

    def searched(self, progress: Progress = SILENT) -> SearchResult:
        """Its bound covers every number of replicas, and every layout of the experts."""
        request, devices = self._request, self._tables.cluster.devices
        is_open = self.runs.workload.has_experts and request.constraints.ep == "auto"
        # More replicas each take fewer prompts, which the time of a bare step doesn't show.
        has_prompts = request.serving and request.serving.output_tokens
        for dp in divisors(devices, devices) if has_prompts else [None]:
            known = None
            for experts in self._engine.expert_layouts if is_open else (None,):
                result = self._held(replace(self._any_recipe, experts=experts), dp, known, progress)
                self._results.append((dp, result))
                known = result.best
        self._running = None
        return self._best_result()

    def _best_result(self) -> SearchResult:
        """Of the searches with as many replicas, the last is the best: it started from theirs."""
        every = [result for _, result in self._results]
        found = {dp: result for dp, result in self._results if result.best}
        first, *others = found.values() or every[:1]
        return replace(
            min(first, *others, key=self._seconds_per_token) if others else first,
            bound_ns=min(result.bound_ns for result in every),
            bound_without_left_out_ns=min(result.bound_without_left_out_ns for result in every),
            left_out=sum(result.left_out for result in every),
            finished=all(result.finished for result in every),
        )

    def _seconds_per_token(self, result: SearchResult) -> float:
        serving = serving_record(result.best, self._tables) if result.best else None
        return time_per_token(serving) if serving else math.inf

    def _keep_what_is_known(self) -> None:
        """After Ctrl-C in `quickest`: the running search's plan, and a bound on all the rest."""
        if self._running:
            if self._running.best and self.runs.holds(self._running.best):
                self._results.append((0, self._running.result()))
            self._results.append((0, self._search(self._any_recipe, None).result()))

    def _tune(self, baselines: dict[str, Solution]) -> bool:
        """Add each family's best recipe that fits, or else its quickest. False if time ran out."""
        for name, family in baselines_of(self._tables).items():
            if name != BEST_RECIPE and family.suits(self._request):
                result = self._held(family)
                if not result.finished:
                    return False
                if best := result.best or self._search(family, math.inf).run().best:
                    baselines[name] = best
        return True

    def _held(
        self,
        family: Baseline,
        dp: int | None = None,
        known: Solution | None = None,
        progress: Progress = SILENT,
    ) -> SearchResult:
        """A family's quickest recipe that the engine holds."""
        while True:
            search = self._search(family, None, dp)
            if family.tensor_parallel is None:  # it is not a baseline's
                self._running = search
            search.offer(known)
            result = search.run(progress)
            if result.best is None or self.runs.holds(result.best):
                return result
            run = self.runs.run_of(result.best)
            self._too_large[run.experts, run.recipe] = run

    def _search(
        self, family: Baseline, limit_bytes: float | None, dp: int | None = None
    ) -> CandidateSearch:
        def allows(candidate: Candidate, mask: Mask, schedule: Schedule) -> bool:
            recipe = recipe_of(self._tables.space, candidate, mask, schedule)
            is_too_large = limit_bytes is None and (family.experts, recipe) in self._too_large
            is_wanted = dp in (None, recipe.dp) and not is_too_large
            return is_wanted and self._can_express(recipe, family.experts)

        scope = self._tuner.scope(family, limit_bytes)
        return CandidateSearch(replace(scope, allows=allows, rival_ns=self._rival_ns))

    def _can_express(self, recipe: Recipe, experts: ExpertLayout) -> bool:
        if experts and (recipe.ep if experts == "sliced" else recipe.tp * recipe.cp) == 1:
            return False  # it is the recipe's own layout, which is searched anyway
        if (experts, recipe) not in self._faults:
            run = Run(self.runs.workload, recipe, experts)
            self._faults[experts, recipe] = self._engine.faults(run) + self._engine.cautions(run)
        return not self._faults[experts, recipe]

    def why_none(self) -> NoPlanFitsError:
        """After a search that found no recipe."""
        engine, request = self._engine, self._request
        for _, result in self._results:
            if result.too_large_for_host:
                return HostLimitError.of(result.too_large_for_host, self._tables)
        if self._faults and all(self._faults.values()):
            counts = Counter(reason for reasons in self._faults.values() for reason in reasons)
            return NoPlanFitsError(
                f"{engine.title} can express no recipe that this plan's request allows: it"
                f" {counts.most_common(1)[0][0]}; plan again with fewer pins or flags, or on other"
                " devices"
            )
        limit = show_bytes(request.memory_limit_bytes)
        if (nearest := self._nearest()) is None:
            return NoPlanFitsError(
                f"no recipe that {engine.title} can express suits the model on these devices under"
                " this plan's pins and flags; plan again with fewer of those, or on other devices"
            )
        ways = [f"with {flag}" for flag in engine.remedies(nearest)]
        ways.append(f"on {engine.other_devices(nearest)}")
        if request.pins or request.constraints.flags or request.mesh or request.zero is not None:
            ways[-1] += " with fewer pins or flags"
        if request.memory_limit_bytes < self._tables.cluster.device.usable_bytes:
            ways.append("with more --memory")
        needed, room, _ = fit = engine.fit(nearest)
        return NoPlanFitsError(
            f"this plan doesn't fit {engine.title}; no recipe that it can express fits in {limit}"
            f" per device. The nearest recipe ({request.flags_of(nearest.recipe)}) needs"
            f" {show_bytes(needed, round_up=True)} per device{fit.when}, where it has"
            f" {show_bytes(room)}. {engine.counted} Plan again {', or '.join(ways)}",
            needed,
        )

    def _nearest(self) -> Run | None:
        """The recipe that comes nearest to fitting, by bisection on the limit."""
        if self._too_large:
            return max(self._too_large.values(), key=lambda run: self._engine.fit(run).spare_bytes)
        self._tuner = Tuner(self._tables, deadline=0)  # any recipe that fits will do
        smallest = self._search(self._any_recipe, math.inf).run().best
        too_little: float = self._request.memory_limit_bytes
        while smallest and smallest.peak_bytes > too_little * _NEAR_ENOUGH:
            limit_bytes = math.sqrt(too_little * smallest.peak_bytes)
            if smaller := self._search(self._any_recipe, limit_bytes).run().best:
                smallest = smaller
            else:
                too_little = limit_bytes
        return self.runs.run_of(smallest) if smallest else None
