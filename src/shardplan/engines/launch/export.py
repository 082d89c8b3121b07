"""An engine's launch settings for a saved plan, under comments that say what they cost."""

import textwrap
import time
from dataclasses import replace

from shardplan.engines.literals import quoted
from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.planner.engine_runs import with_memory
from shardplan.planner.estimate import priced_recipe
from shardplan.planner.preparation import tables_for
from shardplan.planner.recipe_search import RecipeSearch
from shardplan.planner.replan import graph_of
from shardplan.planner.variants import best_variant
from shardplan.render import text
from shardplan.request.recipe import Method, Recipe
from shardplan.request.recipe_engine import RecipeEngine, Run
from shardplan.request.request import Request
from shardplan.result.record import PlanRecord, time_per_token
from shardplan.result.restore import restored
from shardplan.units import show_bytes, show_seconds

_EXPERTS = {None: "", "whole": ", with each expert whole", "sliced": ", with every expert sliced"}


def written(engine: RecipeEngine, plan: PlanRecord) -> tuple[str, str]:
    """The file's text, and the verdict that is also among its comments."""
    with naming("the plan's graph"):
        graph = graph_of(plan)
    launched = for_engine(engine, graph, plan)
    run = run_of(engine, graph, launched)
    method, substitution = _method(engine, run, launched)
    cautions = [f"{engine.title} {caution}." for caution in engine.cautions(run)]
    verdict = [f"Recipe: {run.workload.request.flags_of(run.recipe)}{_EXPERTS[run.experts]}"]
    remarks = [*substitution, *cautions, *engine.remarks(run)]
    verdict += wrapped(_compared(launched, plan), memory(engine, run), *remarks)
    comments = heading(engine.title, run, plan, verdict)
    return comments + engine.settings(run, method), "\n".join(verdict)


def wrapped(*paragraphs: str) -> list[str]:
    """As lines that fit in a comment."""
    width = text.WIDTH - len("# ")
    each_wrapped = (textwrap.wrap(each, width, break_on_hyphens=False) for each in paragraphs)
    return [text.printable(line) for lines in each_wrapped for line in lines]


def heading(title: str, run: Run, plan: PlanRecord, verdict: list[str]) -> str:
    """The comments at the top of a file, and the empty line below them."""
    cluster, workload = plan._context.cluster, run.workload
    length = plan.serving["context"] if plan.serving else workload.sequence
    batch = str(workload.batch)
    if workload.request.objective == "dpo":
        batch = f"{text.counted(workload.batch, 'pair')} of 2"
    # Python reads an encoding's name from a comment in the first two lines, so users' names follow.
    comments = [
        f"Settings for {title}, written by shardplan.",
        "",
        f"Model: {quoted(workload.graph.name)}, on {batch} x {length} tokens",
        f"Devices: {cluster.devices} of {quoted(cluster.device.name)}",
        *verdict,
    ]
    return "".join(f"# {line}".rstrip() + "\n" for line in comments) + "\n"


def for_engine(engine: RecipeEngine, graph: Graph, plan: PlanRecord) -> PlanRecord:
    """What the plan's own command gives with this engine as its target."""
    if plan.recipe:
        _check_recipe(plan, Recipe(**plan.recipe))
        if plan._context.request.target == engine:
            return plan
    request = replace(plan._context.request, target=engine)
    if plan.recipe and plan._is_estimate:
        tables = tables_for(graph, plan._context.cluster, request)
        return priced_recipe(tables, plan.recipe["sequence_parallel"])
    request = replace(
        request, allow_uneven=False, searches_backend=engine.has_backends and not request.backend
    )
    return searched(engine, graph, plan, request)


def searched(engine: RecipeEngine, graph: Graph, plan: PlanRecord, request: Request) -> PlanRecord:
    """The quickest recipe for a request that is like the plan's own."""
    tables, deadline = (
        tables_for(graph, plan._context.cluster, request),
        request.deadline(time.monotonic()),
    )
    try:
        search = RecipeSearch(engine, best_variant(tables, deadline).tables, deadline)
        return search.runs.plan_of(search.quickest())
    except NoPlanFitsError as error:
        if error.least_memory_bytes:
            error.args = (f"{error}. The plan itself takes {show_bytes(plan.peak_memory_bytes)}",)
        raise


def _check_recipe(plan: PlanRecord, recipe: Recipe) -> None:
    """A file's recipe may have been edited."""
    request, devices = plan._context.request, plan._context.cluster.devices
    asked = replace(recipe, **request.constraints.fixed)  # type: ignore[arg-type]
    schedule = recipe.pp, recipe.virtual_stages, recipe.dp * recipe.tp * recipe.cp * recipe.pp
    if asked.expert_slices == recipe.expert_slices:  # a recipe states it only if it must
        asked = replace(asked, expert_tp=recipe.expert_tp)
    if recipe.micro_batch is None and plan.micro_batches == 1:  # it is a replica's whole share
        asked = replace(asked, micro_batch=None)
    is_as_asked = recipe == asked and request.zero in (None, recipe.zero)
    if not is_as_asked or schedule != (plan.stages, plan.virtual_stages, devices):
        raise ShardplanError(
            f"the plan is damaged: {recipe} is no recipe for {devices} devices; estimate it again"
        )


def run_of(engine: RecipeEngine, graph: Graph, plan: PlanRecord) -> Run:
    """A plan for this engine, as its rules see it."""
    assert plan.recipe
    context, (solution, stages) = plan._context, restored(plan)
    workload = engine.workload(graph, context.request, context.cluster, context.storages)
    engine.check_release(workload)
    return with_memory(Run(workload, Recipe(**plan.recipe), context.experts), solution, stages)


def compared_seconds(plan: PlanRecord) -> float:
    """What recipes are chosen by: the step or, in serving, the time per token."""
    return time_per_token(plan.serving) if plan.serving else plan.step_seconds


def _compared(launched: PlanRecord, plan: PlanRecord) -> str:
    seconds = compared_seconds(launched)
    words = f"Predicted {'time per token' if plan.serving else 'step'}: {show_seconds(seconds)}"
    if plan._is_estimate:
        words += ". This is the estimate's own recipe; shardplan plan may find a quicker one."
    elif launched is plan:
        words += ". This is the plan's own recipe."
    else:  # a plan of layouts for another target is compared as it would be with none
        free = (not plan.recipe and plan.unrestricted_step_seconds) or compared_seconds(plan)
        excess = seconds / max(free, 1e-9) - 1
        change = f"{abs(excess):.1%} {'quicker' if round(excess, 3) < 0 else 'slower'}"
        words += (
            f", {change} than the {'saved' if plan.recipe else 'free'} plan's {show_seconds(free)}."
        )
    if launched._context.request.profile != plan._context.request.profile:
        words += " That time is at this engine's prices, which the saved plan didn't use."
    if launched.stopped_early:
        words += " The search for a recipe stopped early."
    return words


def memory(engine: RecipeEngine, run: Run) -> str:
    """The verdict's sentences on what a run needs, by the engine's own budget."""
    fit = engine.fit(run)
    needed, room = map(show_bytes, fit[:2])
    verdict = f", so it doesn't fit {engine.title}" if fit.spare_bytes < 0 else ""
    return f"Predicted memory: {needed} of {room} per device{fit.when}{verdict}. {engine.counted}"


def _method(engine: RecipeEngine, run: Run, plan: PlanRecord) -> tuple[Method | None, list[str]]:
    """A recipe leaves attention's method to the solver, which may take one that is missing."""
    if run.recipe.cp == 1 or not (offered := engine.methods(run)):
        return None, []
    used = {m for record in plan.operators.values() for m in record.get("context_parallel", ())}
    if len(used) == 1 and used <= set(offered):
        return used.pop(), []
    return offered[0], [
        f"Attention was priced as {' and '.join(sorted(used)) or 'unsplit'}, which"
        f" {engine.title} lacks here. It is set to {offered[0]}, so expect a slower step."
    ]
