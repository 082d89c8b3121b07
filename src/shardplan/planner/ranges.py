"""How sure a plan's time is: where the times of measured runs like it fell."""

import math

from shardplan.graph.linears import linears
from shardplan.graph.slots import INNER_ROLES
from shardplan.operators.families.images import PlaceImages
from shardplan.operators.families.stateful import Stateful
from shardplan.request.measured import DEFAULT_RUNS
from shardplan.request.recipe import SPLIT_BACKWARD
from shardplan.request.workload import Workload
from shardplan.result.record import PlanRecord
from shardplan.step.step import Step


def step_seconds_range(plan: PlanRecord, step: Step) -> list[float] | None:
    """None if no run resembles it. None had other prices, a frozen weight or a split backward."""
    request, cluster, graph = step.request, plan._context.cluster, step.graph._source or step.graph
    every = request.target.measured if request.target else DEFAULT_RUNS
    if not (every and graph._config) or request.framework or plan.schedule in SPLIT_BACKWARD:
        return None
    if request.offload or request.objective != "sft":
        return None
    workload = Workload.of(graph, request, cluster, tuple(step.kinds.storages))
    if not (workload and workload.is_causal_language_model and workload.compute == "bfloat16"):
        return None
    if any(isinstance(node.info, Stateful | PlaceImages) for node in graph.nodes):
        return None  # no run had a recurrence, sparse attention or images
    if request.serving:
        is_usual = plan.stages == 1 and cluster.devices <= cluster.per_node
    else:
        is_usual = plan.trained_parameter_count == plan.parameter_count
    roles = plan.operators[linears(step.graph)[0].node.name]["roles"]
    ways = (size for size, role in zip(plan.mesh, roles, strict=True) if role not in INNER_ROLES)
    tokens = workload.batch * workload.sequence / plan.micro_batches / math.prod(ways)
    for runs in every if is_usual else ():
        if (
            (runs.decodes, runs.has_experts) == (bool(request.serving), workload.has_experts)
            and cluster.device.name in runs.chips
            and plan.parameter_count >= runs.least_parameters
            and (runs.decodes or tokens >= runs.least_tokens)
            and plan.seconds_by_kind["communication"] <= runs.most_waiting * plan.step_seconds
        ):
            return [plan.step_seconds * ratio for ratio in runs.over_predicted]
    return None
