"""Priced recipes as runs of an engine that is launched with one, for its rules to judge."""

from dataclasses import replace

from msgspec import structs

from shardplan.errors import ShardplanError
from shardplan.planner.outcome import make_recipe_plan
from shardplan.planner.stage_memory import parameter_memories, stage_memories
from shardplan.request.recipe_engine import RecipeEngine, Run
from shardplan.result.readout import Readout
from shardplan.result.record import PlanRecord
from shardplan.search.baselines import recipe_of_solution
from shardplan.search.search import SearchResult
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.step.pipeline.stages import Stages


class EngineRuns:
    """One request's recipes on its target. It refuses a request that no recipe would suit."""

    def __init__(self, engine: RecipeEngine, tables: Tables) -> None:
        self.engine, self._tables = engine, tables
        step = tables.step
        graph = step.graph._source or step.graph
        self.workload = engine.workload(graph, step.request, tables.cluster, step.kinds.storages)

    def run_of(self, solution: Solution) -> Run:
        """For a solution that was found under a recipe's mask."""
        assert solution.mask.splitting
        recipe = recipe_of_solution(self._tables.space, solution)
        run = Run(self.workload, recipe, solution.mask.splitting.experts)
        return with_memory(run, solution, self._tables.stages)

    def holds(self, solution: Solution) -> bool:
        """Whether it fits, by the engine's own way of budgeting memory."""
        return self.engine.fit(self.run_of(solution)).spare_bytes >= 0

    def check_expressible(self, run: Run) -> None:
        """Refuse a recipe that the engine's settings can't state."""
        if faults := self.engine.faults(run):
            raise ShardplanError(
                f"{self.engine.title} can't express {run.recipe}: it {', and it '.join(faults)};"
                f" change those flags, or run shardplan plan with --target {self.engine.name} to"
                " get the best recipe that it can"
            )

    def plan_of(self, result: SearchResult) -> PlanRecord:
        """The best recipe's plan, with the engine's own budget of memory and largest batch."""
        assert result.best
        plan, run = make_recipe_plan(result, self._tables), self.run_of(result.best)
        if plan.serving and (largest_batch := self.engine.largest_batch(run)) is not None:
            plan.serving["largest_batch"] = largest_batch
        context = structs.replace(plan._context, experts=run.experts, fit=self.engine.fit(run))
        return structs.replace(plan, _context=context)


def with_memory(run: Run, solution: Solution, stages: Stages) -> Run:
    """With its peak, and the parts of each stage's memory."""
    run, readout = replace(run, peak_bytes=solution.peak_bytes), Readout(solution, stages)
    if run.workload.request.serving:
        return replace(run, stages=stage_memories(readout, stages.step, run))
    return replace(run, parameters=parameter_memories(readout))
