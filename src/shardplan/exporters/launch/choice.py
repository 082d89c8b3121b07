"""The recipe to launch: an estimate's own, or the quickest that a framework can express."""

import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.exporters.launch.framework import Framework, Run
from shardplan.exporters.launch.workload import Workload
from shardplan.hardware.mesh import divisors
from shardplan.hardware.units import show_bytes
from shardplan.planner.knobs import Recipe
from shardplan.planner.outcome import make_estimate
from shardplan.planner.pipeline import Found
from shardplan.planner.plan import Plan, time_per_token
from shardplan.planner.preparation import tables_for
from shardplan.planner.recipes import ExpertLayout
from shardplan.planner.tuning import BEST_RECIPE, Tuner, baselines_of


def chosen(framework: Framework, workload: Workload, plan: Plan) -> tuple[Run, Plan]:
    """A run, and its estimate."""
    if refusals := framework.refusals(workload):
        raise ShardplanError(f"{framework.title} can't take this plan: it {refusals[0]}")
    priced, experts = (plan, None) if plan.recipe else _quickest(framework, workload, plan)
    assert priced.recipe
    run = Run(workload, Recipe(**priced.recipe), experts, priced.peak_memory_bytes)
    if plan.recipe:
        _check_estimate(framework, run, plan)
    return run, priced


def seconds_of(plan: Plan) -> float:
    """What recipes are compared by."""
    return time_per_token(plan.serving) if plan.serving else plan.step_seconds


def _check_estimate(framework: Framework, run: Run, plan: Plan) -> None:
    recipe, devices = run.recipe, plan._context.cluster.devices
    if plan._context.request.allow_uneven:
        raise ShardplanError(
            f"{framework.title} takes only splits that divide; estimate without --allow-uneven"
        )
    request = plan._context.request
    asked = replace(recipe, **request.knobs.fixed, zero=request.zero)  # type: ignore[arg-type]
    if recipe != asked or recipe.dp * recipe.tp * recipe.cp * recipe.pp != devices:
        raise ShardplanError(
            f"the plan is damaged: {recipe} is no recipe for {devices} devices; estimate it again"
        )
    if faults := framework.faults(run):
        raise ShardplanError(
            f"{framework.title} can't express {recipe}: it {', and it '.join(faults)}; change"
            " those flags, or export what shardplan plan saves to get the best recipe that it can"
        )


def _quickest(framework: Framework, workload: Workload, plan: Plan) -> tuple[Plan, ExpertLayout]:
    """Under the plan's own request, so that the two times compare."""
    request = replace(plan._context.request, allow_uneven=False)
    seconds = request.time_limit_seconds
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    tables = tables_for(workload.graph, plan._context.cluster, request)
    reasons: dict[tuple[ExpertLayout, Recipe], list[str]] = {}

    def allows(experts: ExpertLayout, dp: int | None, recipe: Recipe) -> bool:
        if dp not in (None, recipe.dp):
            return False
        if experts and (recipe.ep if experts == "sliced" else recipe.tp * recipe.cp) == 1:
            return False  # it is the recipe's own layout
        if (experts, recipe) not in reasons:
            run = Run(workload, recipe, experts)
            reasons[experts, recipe] = framework.faults(run) + framework.cautions(run)
        return not reasons[experts, recipe]

    tuner, estimates = Tuner(tables, deadline), []
    is_open = workload.has_experts and request.knobs.ep == "auto"
    # More replicas each take fewer prompts, which the time of a bare step doesn't show.
    devices, has_prompts = tables.cluster.devices, request.serving and request.serving.output_tokens
    for dp in divisors(devices, devices) if has_prompts else [None]:
        known: list[Found] = []
        for experts in framework.expert_layouts if is_open else (None,):
            family = replace(baselines_of(tables)[BEST_RECIPE], experts=experts)
            search = tuner.search(family, known, allows=partial(allows, experts, dp))
            search.run()
            known = [search.best] if search.best else []
        if search.best and (splitting := search.best.mask.splitting):
            estimates.append((make_estimate(search, tables), splitting.experts))
    if estimates:
        return min(estimates, key=lambda each: seconds_of(each[0]))
    loosen = "with fewer pins or flags"
    if reasons and all(reasons.values()):
        ((commonest, _),) = Counter(r for each in reasons.values() for r in each).most_common(1)
        raise NoPlanFitsError(
            f"{framework.title} can express no recipe that this plan's request allows: it"
            f" {commonest}; plan again {loosen}, or on other devices"
        )
    raise NoPlanFitsError(
        f"no recipe that {framework.title} can express fits in"
        f" {show_bytes(request.memory_limit_bytes)} per device, where the free plan takes"
        f" {show_bytes(plan.peak_memory_bytes)}; plan again with more memory or devices,"
        f" or {loosen}"
    )
