"""Turn a finished search into a plan's record."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import cast

from msgspec import structs

from shardplan.cost.options import Options
from shardplan.graph.writing import to_document
from shardplan.hardware.kernels import peak_flops_per_second, with_tf32
from shardplan.layout.resharding import CollectiveCosts
from shardplan.operators.work import Usage
from shardplan.planner.no_plan import why_no_plan
from shardplan.planner.ranges import step_seconds_range
from shardplan.planner.serving import serving_record
from shardplan.result.fallbacks import fallback_seconds
from shardplan.result.readout import Readout
from shardplan.result.record import (
    FORMAT,
    OPTIMAL_GAP,
    BaselineRecord,
    Context,
    PlanRecord,
    RecipeRecord,
    Searched,
)
from shardplan.search.baselines import BEST_RECIPE, baselines_of, recipe_of_solution
from shardplan.search.search import SearchResult
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.sizes import ranges
from shardplan.step.lifetimes import LOSS_CHUNKS
from shardplan.units import NS_PER_SECOND


def make_recipe_plan(result: SearchResult, tables: Tables) -> PlanRecord:
    """The plan of a search under a recipe's mask. Its axes are named for their purposes."""
    assert result.best and result.best.mask.splitting
    seen: Counter[str] = Counter()
    names = []
    for purpose in result.best.mask.splitting.purposes:
        seen[purpose] += 1
        names.append(purpose if seen[purpose] == 1 else f"{purpose}{seen[purpose]}")
    recipe = _recipe_record(result.best, tables)
    return structs.replace(make_plan(result, tables), mesh_axes=names, recipe=recipe)


def with_baselines(
    plan: PlanRecord,
    tables: Tables,
    solutions: Mapping[str, Solution],
    fits: Callable[[Solution], bool] = lambda solution: True,
) -> PlanRecord:
    """A baseline with no solution can't apply. `fits` is any test besides the memory limit."""
    records = {}
    for name in baselines_of(tables):
        solution = solutions.get(name)
        recipe = _recipe_record(solution, tables) if solution else None
        is_within_limit = solution is not None and solution.peak_bytes <= plan.memory_limit_bytes
        records[name] = BaselineRecord(
            step_seconds=solution.step_ns / NS_PER_SECOND if solution else None,
            fits=solution is not None
            and is_within_limit
            and tables.fits_host(solution)
            and fits(solution),
            peak_memory_bytes=solution.peak_bytes if solution else None,
            tensor_parallel=recipe["tp"] if recipe else None,
            recipe=recipe,
        )
        if solution and name == BEST_RECIPE:
            records[name]["seconds_by_kind"] = seconds_by_kind(solution, tables)
    return structs.replace(plan, baselines=records)


def seconds_by_kind(solution: Solution, tables: Tables) -> dict[str, float]:
    """Where its step's time goes. The solution keeps the answer."""
    if "seconds" not in solution.readings:
        solution.readings["seconds"] = Readout(solution, tables.stages).seconds_by_kind()
    return cast(dict[str, float], solution.readings["seconds"])


def with_bound(plan: PlanRecord, bound_ns: float) -> PlanRecord:
    """With a bound that also covers other variants of its request, if that is lower."""
    if (seconds := bound_ns / NS_PER_SECOND) >= plan.lower_bound_seconds:
        return plan
    searched = structs.replace(plan._context.searched, bound_without_left_out_seconds=seconds)
    return structs.replace(
        plan,
        status="optimal" if plan.step_seconds <= seconds * (1 + OPTIMAL_GAP) else "feasible",
        lower_bound_seconds=seconds,
        _context=structs.replace(plan._context, searched=searched),
    )


def make_plan(result: SearchResult, tables: Tables) -> PlanRecord:
    """A search's best, with no baselines yet. If it has none, this raises the reason."""
    if (solution := result.best) is None:
        raise why_no_plan(result, tables)
    request, searched = tables.step.request, _searched(result, tables)
    if "plan" not in solution.readings:
        solution.readings["plan"] = _described(solution, tables, searched)
    plan: PlanRecord = solution.readings["plan"]
    return structs.replace(
        plan,
        status="optimal" if solution.step_ns <= result.bound_ns * (1 + OPTIMAL_GAP) else "feasible",
        stopped_early=not result.finished,
        lower_bound_seconds=result.bound_ns / NS_PER_SECOND,
        memory_limit_bytes=request.memory_limit_bytes,
        serving=serving_record(solution, tables),
        _context=structs.replace(plan._context, request=request, searched=searched),
    )


def _described(solution: Solution, tables: Tables, searched: Searched) -> PlanRecord:
    """With all that depends on neither the memory limit nor the proof."""
    step, readout = tables.step, Readout(solution, tables.stages)
    graph, seconds = step.graph, solution.step_ns / NS_PER_SECOND
    parameters = {t.name: math.prod(t.shape) for t in graph.tensors.values() if t.parameter}
    is_pipeline = solution.schedule.stages > 1
    plan = PlanRecord(
        format=FORMAT,
        status="feasible",
        stopped_early=False,
        step_seconds=seconds,
        smallest_step_seconds=_smallest_seconds(solution, tables),
        lower_bound_seconds=0.0,
        target=step.request.target.name if step.request.target else None,
        peak_memory_bytes=solution.peak_bytes,
        memory_limit_bytes=step.request.memory_limit_bytes,
        host_memory_bytes=tables.host_bytes(solution),
        parameter_count=sum(parameters.values()),
        trained_parameter_count=sum(
            size for name, size in parameters.items() if step.kind_of(name).is_trained
        ),
        tokens_per_second=int(graph.tokens) / seconds if graph.tokens and seconds else None,
        utilization=ideal_seconds(tables) / seconds if seconds else 0.0,
        seconds_by_kind=readout.seconds_by_kind(),
        memory_bytes_by_kind=readout.memory_bytes_by_kind(),
        mesh=list(solution.mesh.sizes),
        mesh_axes=list(solution.mesh.names),
        micro_batches=solution.schedule.micro_batches,
        stages=solution.schedule.stages,
        virtual_stages=solution.schedule.virtual_stages,
        schedule=solution.schedule.name if is_pipeline and step.clock.training else None,
        pipeline=readout.pipeline() if is_pipeline else [],
        recomputed=readout.recomputed(),
        loss_chunks=LOSS_CHUNKS if any(each.chunks_loss for each in readout.stages) else 1,
        serving=None,
        baselines={},
        fallbacks=[node.name for node in graph.nodes if node.info.type == "Unknown"],
        operators=readout.with_methods(readout.operators()),
        tensors=readout.tensors(),
        collectives=readout.collectives(),
        _context=Context(
            step.request,
            tables.cluster,
            to_document(graph),
            step.kinds.storages,
            searched,
            [each.layouts() for each in readout.stages],
            fallback_seconds(solution, readout.stages),
            graph._config,
            to_document(graph._source) if graph._source else None,
        ),
    )
    return structs.replace(plan, step_seconds_range=step_seconds_range(plan, step))


def _searched(result: SearchResult, tables: Tables) -> Searched:
    candidates = result.proven.bounds
    meshes = {candidate.mesh for candidate in candidates}
    return Searched(
        meshes=len(meshes),
        solved=len({candidate.mesh for candidate in result.tried}),
        too_large=len(tables.too_large & meshes),
        most_stages=max(candidate.stages for candidate in candidates),
        most_micro_batches=max(candidate.micro_batches for candidate in candidates),
        left_out=result.left_out,
        bound_without_left_out_seconds=result.bound_without_left_out_ns / NS_PER_SECOND,
    )


def _smallest_seconds(solution: Solution, tables: Tables) -> float | None:
    """The same choices, priced with every dynamic size at its minimum."""
    step = solution.pricing.step
    if not ranges(size for kind in step.kinds.tensors for size in kind.shape):
        return None
    least = CollectiveCosts(
        tables.cluster, solution.mesh, step.profile.doubling_seconds, least=True
    )
    return solution.repriced(Options(step, least), tables.stages).step_ns / NS_PER_SECOND


def ideal_seconds(tables: Tables) -> float:
    """The matrix matmuls at every device's nominal rate."""
    step, cluster = tables.step, tables.cluster
    device = with_tf32(cluster.device) if step.profile.tf32 else cluster.device
    narrow = step.profile.matmul_format or "fp8"
    by_kind = [
        (
            each.info.useful_flops(each.usage)
            + (each.in_reference and each.info.useful_flops(Usage()))
        )
        / peak_flops_per_second(device, narrow if each.fp8 else dtypes[0])
        for each in step.kinds.operators
        if (dtypes := each.info.dtypes or each.info.output_dtypes)
    ]
    return sum(by_kind[kind] for kind in step.kinds.of_operator) / cluster.devices


def _recipe_record(solution: Solution, tables: Tables) -> RecipeRecord:
    flags = asdict(recipe_of_solution(tables.space, solution))
    implied = [flag for flag in ("schedule", "expert_tp") if flags[flag] is None]
    return cast(RecipeRecord, {flag: flags[flag] for flag in flags if flag not in implied})
