"""A plan as choices among options again, so that all that priced it can be read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from shardplan.cost.operator_prices import pass_shares
from shardplan.cost.options import Options
from shardplan.cost.pricing import Pricing
from shardplan.cost.tensor_options import TensorOptions
from shardplan.errors import ShardplanError
from shardplan.graph.document import from_document
from shardplan.graph.recomputation import MODES
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import CollectiveCosts
from shardplan.layout.storage import Stored
from shardplan.request.engine import Engine
from shardplan.request.profiles import Profile
from shardplan.request.recipe import usual_schedule
from shardplan.request.request import pins_of
from shardplan.result.record import PlanRecord, StageLayouts
from shardplan.search.solution import Solution, priced
from shardplan.step.kinds import Copy
from shardplan.step.micro_batches import MicroBatches
from shardplan.step.pipeline.schedule import PassShares, Schedule
from shardplan.step.pipeline.stages import Stages
from shardplan.step.step import Step


def restored(plan: PlanRecord, engine: Engine | None = None) -> tuple[Solution, Stages]:
    """The same layouts, at this release's prices. One engine's tensor paths don't suit another."""
    check_plan(plan)
    request, cluster = plan._context.request, plan._context.cluster
    if engine not in (None, request.target) and request.engine.mirrors_forward:
        request = replace(request, target=None)
    name = plan.schedule or usual_schedule(plan.virtual_stages)
    try:
        graph = from_document(plan._context.graph)
        graph._config = plan._context.config
        devices = cluster.devices // plan.stages
        pins = pins_of(request, graph, devices)
        stages = Stages(whole := Step.of(graph, request, pins))
        shares = pass_shares(whole, cluster.device) if plan.stages > 1 else PassShares()
        schedule = Schedule(plan.stages, plan.micro_batches, plan.virtual_stages, name, shares)
        mesh = mesh_of(plan)
        collective_costs = CollectiveCosts(cluster, mesh, whole.profile.doubling_seconds)
        pricing = Pricing(
            Options(MicroBatches(whole, stages)[plan.micro_batches], collective_costs)
        )
        cuts, choices = [], []
        for layouts in plan._context.stages:
            runs = layouts["blocks"] if plan.stages > 1 else [(0, stages.count)]
            cuts.append(tuple(range(*ends) for ends in runs))
            choices.append(
                np.array(_choices(pricing.options, layouts, plan))[stages.nodes(cuts[-1])]
            )
        return priced(pricing, stages, schedule, cuts, choices), stages
    except (LookupError, ValueError, ArithmeticError) as error:
        raise ShardplanError(
            f"the plan is damaged: its layouts don't fit its graph ({error!r}); plan it again"
        ) from None


def under_profiles(plan: PlanRecord, profiles: Iterable[Profile]) -> Iterator[Solution]:
    """A plan's layouts with other constants. Each must give the step the same structure."""
    solution, stages = restored(plan)
    step, collective_costs = solution.pricing.step, solution.pricing.options.collective_costs
    for profile in profiles:
        changed = replace(step, request=replace(step.request, framework=profile))
        yield solution.repriced(Options(changed, collective_costs), stages)


def mesh_of(plan: PlanRecord) -> Mesh:
    """One stage's, with the names of its axes."""
    return Mesh(tuple(plan.mesh), tuple(plan.mesh_axes))


def check_plan(plan: object) -> None:
    """For the functions that take one."""
    if not isinstance(plan, PlanRecord):
        raise ShardplanError(
            f"a {type(plan).__name__} is not a plan; make one with shardplan.plan or Plan.load"
        )


def _choices(options: Options, layouts: StageLayouts, plan: PlanRecord) -> list[int]:
    """For all the step's nodes. Those of other stages take their first option."""
    step, is_whole = options.step, plan.stages == 1
    choices = [0] * len(step.nodes.kinds)
    for name, placed in step.nodes.of_tensor.items():
        if is_whole or name in layouts["tensors"]:
            tensor = options.tensors[placed.kind]
            copies = {copy: Layout.parse(text) for copy, text in layouts["tensors"][name].items()}
            for copy, node in placed.copies.items():
                is_made_here = copy == "source" and name in layouts["operators"]
                if (is_whole or copy in copies) and not is_made_here:
                    choices[node] = _option(tensor, copy, copies)
    operands = [
        {
            tuple(str(each[choice]) for each in (*operator.inputs, *operator.outputs)): choice
            for choice in reversed(range(len(operator.strategies)))
        }
        for operator in options.operators
    ]
    wanted = [layouts["operators"].get(node.name) for node in step.graph.nodes]
    keys = [each and (*each["inputs"], *each["outputs"]) for each in wanted]
    taken = (layouts["tensors"].get(name, {}).get("output") for name in step.graph.outputs)
    keys += [(each, each) if each else None for each in taken]
    for key, kind, node in zip(keys, step.kinds.of_operator, step.nodes.of_operator, strict=True):
        if key or is_whole:
            choices[node] = operands[kind][key or ()]
    for block, node in step.nodes.layer_switches.items():
        choices[node] = MODES.index(plan.recomputed.get(step.blocks[block].name or "", "none"))
    if step.nodes.loss_switch is not None:
        choices[step.nodes.loss_switch] = int(plan.loss_chunks > 1)
    return choices


def _option(tensor: TensorOptions, copy: Copy, copies: dict[str, Layout]) -> int:
    value = copies[str(copy)]
    if copy == "source" and tensor.stored:
        further = (copies.get(each, value) for each in ("gradient", "state"))
        return tensor.stored.index(Stored(value, *further))
    if copy == "shared" and "shared_gradient" in copies:
        pairs = list(zip(tensor.copies[copy].values, tensor.copies[copy].gradients, strict=True))
        return pairs.index((value, copies["shared_gradient"]))
    return tensor.copies[copy].values.index(value)
