"""A plan as choices among options again, so that all that priced it can be read."""

from dataclasses import replace

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.graph.document import from_document
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import Fabric
from shardplan.planner.options import Options, RouteOptions
from shardplan.planner.pins import Pins
from shardplan.planner.plan import Plan, StageLayouts
from shardplan.planner.pricing import Pricing
from shardplan.planner.routes import Stop
from shardplan.planner.search import Found
from shardplan.planner.step import Step
from shardplan.planner.storage import Stored
from shardplan.planner.targets.find import find_target


def restored(plan: Plan, engine: str | None = None) -> Found:
    """The same layouts, at this release's prices. One engine's own paths don't suit another."""
    if not isinstance(plan, Plan):
        raise ShardplanError(
            f"a {type(plan).__name__} is not a plan; make one with shardplan.plan or Plan.load"
        )
    request, cluster = plan._context.request, plan._context.cluster
    if engine not in (None, request.target) and find_target(request.target).mirrors:
        request = replace(request, target=None)
    try:
        graph = from_document(plan._context.graph)
        pins = Pins.on(graph, request.pins, cluster.devices, request.mesh, request.allow_uneven)
        mesh = Mesh(tuple(plan.mesh), tuple(plan.mesh_axes))
        options = Options(Step(graph, request, pins), Fabric(cluster, mesh))
        choices = np.array(_choices(options, plan._context.stages[0]), dtype=np.intp)
    except (LookupError, ValueError) as error:
        raise ShardplanError(
            f"the plan is damaged: its layouts don't fit its graph ({error!r}); plan it again"
        ) from None
    pricing = Pricing(options)
    return Found(pricing, pricing.problem.evaluate(choices))


def _choices(options: Options, layouts: StageLayouts) -> list[int]:
    step = options.step
    choices = [0] * len(step.structure.kinds)
    operands = [
        {
            tuple(str(each[choice]) for each in (*own.inputs, *own.outputs)): choice
            for choice in reversed(range(len(own.strategies)))
        }
        for own in options.operators
    ]
    wanted = [layouts["operators"][node.name] for node in step.graph.nodes]
    keys = [(*each["inputs"], *each["outputs"]) for each in wanted]
    keys += [(layouts["tensors"][name]["output"],) * 2 for name in step.graph.outputs]
    for key, kind, node in zip(keys, step.operator_kinds, step.operator_nodes, strict=True):
        choices[node] = operands[kind][key]
    for name, placed in step.tensors.items():
        own = options.routes[placed.route]
        stops = {stop: Layout.parse(text) for stop, text in layouts["tensors"][name].items()}
        for stop, node in placed.nodes.items():
            if stop != "source" or not own.route.producer:
                choices[node] = _option(own, stop, stops)
    return choices


def _option(own: RouteOptions, stop: Stop, stops: dict[str, Layout]) -> int:
    value = stops[str(stop)]
    if stop == "source" and own.stored:
        further = (stops.get(each, value) for each in ("gradient", "state"))
        return own.stored.index(Stored(value, *further))
    if stop == "shared" and "shared_gradient" in stops:
        pairs = list(zip(own.stops[stop].values, own.stops[stop].gradients, strict=True))
        return pairs.index((value, stops["shared_gradient"]))
    return own.stops[stop].values.index(value)
