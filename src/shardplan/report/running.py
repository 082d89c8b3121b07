"""How to run a plan: the call or command for it, or else for the quickest recipe of any engine."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

from shardplan.engines.launch.export import compared_seconds, for_engine
from shardplan.engines.registry import NAMES, TRAINER_FORMATS, find_engine
from shardplan.engines.support import check_features, execution_plan, recipe_engines
from shardplan.errors import ShardplanError, either
from shardplan.graph.graph import Graph
from shardplan.planner.replan import graph_of
from shardplan.request.engine import Engine
from shardplan.request.parameters import storages
from shardplan.request.recipe import SCHEDULES, Recipe
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.record import PlanRecord
from shardplan.search.workers import in_parallel
from shardplan.units import show_seconds


def how_to_run(plan: PlanRecord) -> str:
    """The summary's `Run` line. It may need a search for a recipe, so the plan keeps it."""
    kept = vars(plan)
    if "_how_to_run" not in kept:
        with warnings.catch_warnings(action="ignore"):  # planning gave them already
            kept["_how_to_run"] = _sentences(plan)
    return str(kept["_how_to_run"])


def _sentences(plan: PlanRecord) -> str:
    if not plan.fits:
        return "Not as it is, since it doesn't fit. shardplan plan looks for a recipe that does."
    if target := plan._context.request.target:
        if isinstance(target, RecipeEngine) and (reason := _earlier_release(plan, target)):
            return f"{target.title} {reason}."
        return _call_for(plan, target) if target.call else _export_command(target)
    if not plan._is_estimate and (call := _by_call(plan)):
        return call
    engines = _engines_with_recipes_for(plan)
    if plan._is_estimate:  # a recipe is best run by an engine that takes one
        return _by_recipe(plan, engines) or _by_call(plan) or _by_another_plan(plan, engines)
    return _by_recipe(plan, engines) or _by_another_plan(plan, engines)


def _earlier_release(plan: PlanRecord, engine: RecipeEngine) -> str | None:
    context = plan._context
    if not plan._is_estimate:
        return None
    workload = engine.workload(graph_of(plan), context.request, context.cluster, context.storages)
    return engine.needs_earlier_release(workload)


def _export_command(engine: Engine) -> str:
    formats = either(TRAINER_FORMATS) if engine.name in TRAINER_FORMATS else engine.name
    return f"shardplan export PLAN --to {formats}, for a PLAN saved with --output"


def _engines_with_calls_for(plan: PlanRecord) -> list[Engine]:
    """Those that may have the model. A config's is transformers', which is PyTorch's."""
    if "primitives" in (context := plan._context).graph:
        return [find_engine("mindspore")]
    engines = []
    for engine in map(find_engine, ("torch",) if context.config else ("torch", "jax")):
        with suppress(ShardplanError):
            engine.check_model(context.config or {}, trains=bool(context.request.optimizer))
            engines.append(engine)
    return engines


def _engines_with_recipes_for(plan: PlanRecord) -> dict[RecipeEngine, Graph]:
    """Those that have this model, this device and this kind of step, each with its graph.

    One that splits only the batch is listed only if no other is.
    """
    context, accepting = plan._context, dict[RecipeEngine, Graph]()
    graph = graph_of(plan) if context.config else None
    for engine in map(find_engine, NAMES):
        if graph and isinstance(engine, RecipeEngine) and not (accepting and engine.fixed_flags):
            with suppress(ShardplanError):
                request = engine.variants(context.request)[0]
                held = (
                    storages(graph, replace(request, target=engine), ())
                    if engine.has_backends
                    else {}
                )
                engine.check_release(
                    engine.workload(
                        graph, request, context.cluster, [*held.values()] or context.storages
                    )
                )
                accepting[engine] = graph
    return accepting


def _by_call(plan: PlanRecord) -> str | None:
    """The calls that run these very layouts, if any do."""
    engines = []
    for engine in _engines_with_calls_for(plan):
        with suppress(ShardplanError):
            check_features(plan, engine)
            # One with the whole schedule takes any layout too, unless a device is left nothing.
            if not engine.schedules or plan._context.request.allow_uneven:
                execution_plan(plan, engine)
            engines.append(engine)
    if not engines:
        return None
    model = "" if plan._context.config else ", if the graph was traced from that model"
    calls = "; or ".join(_call_for(plan, engine) for engine in engines)
    if engines[0].schedules and not (
        plan._context.request.framework or _switches_that_differ(plan, engines[0])
    ):
        return f"{calls}{model}."
    targets = either(engine.name for engine in engines)
    flags = f"--target {targets}{_without(_switches_that_differ(plan, engines[0]))}"
    return f"{calls}{model}. For that engine's own prices, plan with {flags}."


def _call_for(plan: PlanRecord, engine: Engine) -> str:
    """PyTorch compiles only if it is asked to, and needs a step's whole batch to schedule it."""
    request, call = plan._context.request, engine.call
    if engine.name == "torch" and request.fuses_operators:
        call = f"torch.compile({call})"
    is_scheduled = plan.stages > 1 or (
        plan.micro_batches > 1 and "reduce" in request.engine.once_a_step
    )
    if engine.schedules and is_scheduled and request.optimizer:
        call += ", and sp.forward_backward for each step"
    return call


def _switches_that_differ(plan: PlanRecord, engine: Engine) -> list[str]:
    return plan._context.request.switches_lacking(engine.switches, engine.compiles)


def _without(flags: list[str]) -> str:
    return f", and without any {either(flags)}" if flags else ""


def _by_recipe(plan: PlanRecord, engines: dict[RecipeEngine, Graph]) -> str | None:
    """What exporting gives, on the engine where that is quickest, if it fits on any."""
    request = plan._context.request
    if engines and (plan.stopped_early or request.time_limit_seconds is not None):
        names = either(engine.name for engine in engines)  # there is no time to search again
        return f"shardplan export PLAN --to {names} looks for the quickest recipe that it can run."
    if not (
        fitting := list(filter(None, in_parallel(partial(_launched, plan), [*engines.items()])))
    ):
        return None
    seconds, _, name, title, flags = min(fitting)
    time = f"{show_seconds(seconds)} {'per token' if plan.serving else 'a step'}"
    what = "This recipe" if plan._is_estimate else f"The quickest recipe of any engine, {flags},"
    prices = f"the prices of {request.profile.title}" if request.framework else "its own prices"
    return f"{what} takes {time} on {title}, at {prices}: {_export_command(find_engine(name))}."


def _launched(
    plan: PlanRecord, on: tuple[RecipeEngine, Graph]
) -> tuple[float, int, str, str, str] | None:
    """If it fits: its time, the engine's place in a tie, its name and title, and the flags."""
    with suppress(ShardplanError):
        if (launched := for_engine(*on, plan)).fits and launched.recipe:
            request, name = launched._context.request, on[0].name
            flags = request.flags_of(Recipe(**launched.recipe))
            return compared_seconds(launched), NAMES.index(name), name, request.engine.title, flags
    return None


def _by_another_plan(plan: PlanRecord, engines: dict[RecipeEngine, Graph]) -> str:
    """How to change a request that no engine runs."""
    by_call = _engines_with_calls_for(plan)
    if engines and (plan._is_estimate or plan.serving or not by_call):
        names = either(engine.name for engine in engines)
        return f"No engine runs this as it is. With --target {names}, an error says what to change."
    if plan.serving:
        names = recipe_engines(serving=True)
        return f"No engine serves this. shardplan export PLAN --to {names} says why."
    if not by_call:
        return "No engine trains this. shardplan export PLAN --to megatron says why."
    request, dropped = plan._context.request, _switches_that_differ(plan, by_call[0])
    if plan.stages > 1 and not by_call[0].schedules:
        dropped.append("--pp")
    if request.constraints.schedule in SCHEDULES and not by_call[0].schedules:
        dropped.append("--schedule")
    if request.matmul_format:
        dropped.append(f"--precision {request.matmul_format}")
    elif request.fp8_matmuls:
        dropped.append("--compute fp8")
    if request.quantization and request.quantization.method is None:
        dropped.append("--weights")
    flags = f"--target {either(engine.name for engine in by_call)}{_without(dropped)}"
    return f"Plan again with {flags}, for layouts that the engine runs as priced."
