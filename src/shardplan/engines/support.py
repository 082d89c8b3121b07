"""Refuse a plan that uses something which an engine lacks, and say which engines have it."""

from shardplan.engines.registry import NAMES, find_engine
from shardplan.errors import ShardplanError, either, first_few
from shardplan.request.engine import Engine
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.execution_plan import ExecutionPlan
from shardplan.result.record import PlanRecord
from shardplan.result.restore import check_plan


def execution_plan(
    plan: PlanRecord, engine: Engine | None = None, stage: int = 0, *, any_layout: bool = False
) -> ExecutionPlan:
    """The steps for an engine to follow in one stage. With no engine, there must be no other.

    `any_layout` is for a caller that deals itself with layouts which its engine's plans never have.
    """
    check_plan(plan)
    if engine:
        check_features(plan, engine)
    elif plan.stages > 1:
        raise ShardplanError(
            f"one mesh can't describe a plan with {plan.stages} pipeline stages; plan again with"
            f" --pp 1{_or_export(plan)}"
        )
    execution = ExecutionPlan(plan, engine, stage)
    if engine and not any_layout and (refused := execution.beyond(engine)):
        raise ShardplanError(
            f"{engine.title} can't split {first_few(refused)} as the plan does; plan with"
            f' target="{engine.name}"'
        )
    return execution


def check_features(plan: PlanRecord, engine: Engine) -> None:
    """Refuse a kind of job, a number format or a schedule that an engine lacks."""
    _check_job(plan, engine)
    engine.check_model(plan._context.config or {}, trains=bool(plan._context.request.optimizer))
    _check_schedule(plan, engine)


def recipe_engines(*, serving: bool) -> str:
    """The names of those that are launched with any recipe, for serving or else for training."""
    launched = (each for each in map(find_engine, NAMES) if isinstance(each, RecipeEngine))
    return either(each.name for each in launched if each.serves == serving and not each.fixed_flags)


def ringed(plan: PlanRecord) -> list[str]:
    """The operators that pass keys and values round a ring."""
    methods = {name: record.get("context_parallel", ()) for name, record in plan.operators.items()}
    return [name for name in methods if "ring" in methods[name]]


def _or_export(plan: PlanRecord) -> str:
    if plan._context.config and (plan.serving or plan._context.request.optimizer):
        return f", or export it to {recipe_engines(serving=bool(plan.serving))}"
    return ""


def _check_job(plan: PlanRecord, engine: Engine) -> None:
    if plan.serving and not engine.decodes:
        raise ShardplanError(
            f"{engine.title} can't run a plan with a KV cache; export it to"
            f" {recipe_engines(serving=True)}, or plan again with --inference in place of --decode"
            " and its options"
        )
    if (offload := plan._context.request.offload) and not engine.offloads:
        raise ShardplanError(
            f"{engine.title} can't run a plan with --offload {offload}; plan again without that"
        )
    if plan._context.request.objective == "dpo" and not engine.has_reference_model:
        raise ShardplanError(
            f"{engine.title} can't run DPO's reference model; plan again with --target transformers"
        )
    quantized = [f"{each.weights} weights" for each in plan._context.storages if each.groups]
    if plan._context.request.fp8_matmuls:
        quantized.append("FP8 matmuls")
    if quantized and not engine.quantizes:
        raise ShardplanError(
            f"{engine.title} can't run a plan with {quantized[0]}; plan again with --target"
            f" {engine.name}, and without --weights or --compute"
        )


def _check_schedule(plan: PlanRecord, engine: Engine) -> None:
    target = plan._context.request.engine
    # A plan for an engine that doesn't schedule reduces its gradients at every call.
    is_called_for_each = engine.accumulates and "reduce" not in target.once_a_step
    how = " whose gradients are reduced once a step" if engine.accumulates else ""
    is_used = {
        f"{plan.stages} pipeline stages": plan.stages > 1,
        f"{plan.micro_batches} micro-batches{how}": plan.micro_batches > 1
        and not is_called_for_each,
        f"ring attention in {first_few(ringed(plan))}": ringed(plan),
        "a loss in chunks": plan.loss_chunks > 1,
    }
    lacked = [feature for feature in is_used if is_used[feature] and not engine.schedules]
    if plan.recomputed and not engine.recomputes:
        lacked.append(f"recomputation in {first_few([*plan.recomputed])}")
    if lacked:
        without = " and without --pp" if plan.stages > 1 else ""
        raise ShardplanError(
            f"{engine.title} can't run a plan with {' or '.join(lacked)}; plan again with --target"
            f" {engine.name} (in Python, target=){without}{_or_export(plan)}"
        )
