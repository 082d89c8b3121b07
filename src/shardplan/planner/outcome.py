"""Turn a finished search into a `Plan`, or into the error that says why there is none."""

import math

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.graph.document import to_document
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.kernels import peak_flops_per_second
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.hardware.units import TICKS_PER_SECOND, show_bytes
from shardplan.layout.resharding import Fabric
from shardplan.operators.families.unknown import Unknown
from shardplan.planner.fallbacks import fallback_seconds
from shardplan.planner.options import Options
from shardplan.planner.pins import show_pins
from shardplan.planner.plan import (
    FORMAT,
    OPTIMAL_GAP,
    BaselineRecord,
    Context,
    Plan,
    Searched,
    StageLayouts,
    spelled,
)
from shardplan.planner.pricing import Pricing
from shardplan.planner.readout import Readout
from shardplan.planner.recipes import BASELINES
from shardplan.planner.request import Request
from shardplan.planner.search import Found, MeshSearch, Scored
from shardplan.planner.step import Step
from shardplan.sizes import ranges


def make_plan(search: MeshSearch, step: Step, cluster: Cluster) -> Plan:
    """The search's best."""
    if search.best is None:
        raise _why_no_plan(search, step, cluster)
    graph, readout, seconds = step.graph, Readout(search.best), search.ticks / TICKS_PER_SECOND
    stops = {name: readout.stops(name) for name in graph.tensors}
    collectives = readout.collectives()
    parameters = {t.name: math.prod(t.shape) for t in graph.tensors.values() if t.parameter}
    layouts = StageLayouts(
        operators=readout.operator_layouts(),
        tensors={
            name: {stop: str(each) for stop, each in own.items()} for name, own in stops.items()
        },
    )
    searched = Searched(len(search.bounds), len(search.searched), len(search.too_large))
    storages = list(dict.fromkeys(route.storage for route in step.routes if route.storage))
    return Plan(
        format=FORMAT,
        status="optimal" if search.ticks <= search.bound * (1 + OPTIMAL_GAP) else "feasible",
        stopped_early=not search.finished,
        step_seconds=seconds,
        smallest_step_seconds=_smallest_seconds(search.best, step, cluster),
        lower_bound_seconds=search.bound / TICKS_PER_SECOND,
        target=step.request.target,
        peak_memory_bytes=search.best.point.peak,
        memory_limit_bytes=step.request.memory_limit_bytes,
        parameter_count=sum(parameters.values()),
        trained_parameter_count=sum(
            size for name, size in parameters.items() if name in step.gradients
        ),
        tokens_per_second=int(graph.tokens) / seconds if graph.tokens and seconds else None,
        utilization=_ideal_seconds(step, cluster) / seconds if seconds else 0.0,
        seconds_by_kind=readout.seconds_by_kind(collectives),
        memory_bytes_by_kind=readout.memory_bytes_by_kind(),
        mesh=list(search.best.mesh.sizes),
        mesh_axes=list(search.best.mesh.names),
        micro_batches=1,
        stages=1,
        baselines={name: _baseline(search.baselines.get(name)) for name in BASELINES},
        fallbacks=[node.name for node in graph.nodes if node.info.type == "Unknown"],
        operators=readout.operators(),
        tensors={name: readout.tensor(name, own["source"]) for name, own in stops.items()},
        collectives=collectives,
        _context=Context(
            step.request,
            cluster,
            to_document(graph),
            storages,
            searched,
            [layouts],
            fallback_seconds(search.best),
        ),
    )


def _smallest_seconds(found: Found, step: Step, cluster: Cluster) -> float | None:
    """The same choices, priced with every dynamic size at its minimum."""
    if not ranges(size for route in step.routes for size in route.shape):
        return None
    problem = Pricing(Options(step, Fabric(cluster, found.mesh, least=True))).problem
    entries = (sites.entries(table, found.point.choices) for sites, table in problem.cost_terms())
    return sum(int(each.sum()) for each in entries) / TICKS_PER_SECOND


def _ideal_seconds(step: Step, cluster: Cluster) -> float:
    """The matrix products at every device's nominal rate."""
    by_kind = [
        each.info.useful_flops(each.usage)
        / peak_flops_per_second(cluster.device, (each.info.dtypes or each.info.output_dtypes)[0])
        for each in step.operators
    ]
    return sum(by_kind[kind] for kind in step.operator_kinds) / cluster.devices


def _baseline(scored: Scored | None) -> BaselineRecord:
    if scored is None:
        return BaselineRecord(
            step_seconds=None, fits=False, peak_memory_bytes=None, tensor_parallel=None
        )
    return BaselineRecord(
        step_seconds=scored.ticks / TICKS_PER_SECOND,
        fits=scored.fits,
        peak_memory_bytes=scored.peak_bytes,
        tensor_parallel=scored.tensor_parallel,
    )


def _why_no_plan(search: MeshSearch, step: Step, cluster: Cluster) -> ShardplanError:
    request = step.request
    constraints = [f"the pins {show_pins(request.pins)}"] * bool(request.pins)
    constraints += [f"ZeRO stage {request.zero}"] * (request.zero is not None)
    constraints += [f"target {request.target}"] * (request.target is not None)
    if search.leanest is None:
        meshes = (
            f"mesh {request.mesh} can't"
            if request.mesh
            else f"no mesh of {cluster.devices} devices can"
        )
        return ShardplanError(
            f"{meshes} satisfy {' and '.join(constraints) or 'this graph'};"
            f" {_why_not(search, request)}"
        )
    least = search.leanest.point.peak
    kinds = Readout(search.leanest).memory_bytes_by_kind()
    parts = sorted((item for item in kinds.items() if item[1]), key=lambda item: -item[1])
    remedies = ["raise the limit", "add devices"]
    if parts[0][0] in ("activations", "temporaries"):
        first = next((each for each in step.graph.tensors.values() if not each.parameter), None)
        now = f" ({first.name} is {' x '.join(map(str, first.shape))})" if first else ""
        remedies[1:] = [f"shrink the batch or the sequence{now}", "add devices for the same batch"]
    remedies += [f"relax {each}" for each in constraints]
    if unsplit := sorted({o.info.label for o in step.operators if isinstance(o.info, Unknown)}):
        remedies.append(f"declare a rule for {', '.join(unsplit[:4])}, which run unsplit")
    proven = search.bound == math.inf or search.least_memory_bound > request.memory_limit_bytes
    verdict = "no plan fits" if proven else "found no plan that fits"
    floor = max(search.least_memory_bound, request.memory_limit_bytes * proven)
    doubt = f", or at best {show_bytes(floor)}" if floor < least * (1 - OPTIMAL_GAP) else ""
    return NoPlanFitsError(
        f"{verdict} in {show_bytes(request.memory_limit_bytes)} per device; the least memory that"
        f" would do is {show_bytes(least, round_up=True)} ({least:,} bytes){doubt}; it goes to"
        f" {', '.join(f'{spelled(kind)} {show_bytes(size)}' for kind, size in parts)};"
        f" {', or '.join(remedies)}",
        least,
    )


def _why_not(search: MeshSearch, request: Request) -> str:
    if search.searched:
        return "each can be met alone, but they contradict each other, so drop one"
    reasons = ["each count must be a product of axis sizes, with no axis used twice"]
    if any("+" in str(pin) for pin in request.pins.values()):
        reasons.append("only a parameter's axes may be out of mesh order")
    if not request.allow_uneven:
        reasons.append("a split that doesn't divide needs --allow-uneven")
    if request.mesh is None:
        reasons.append(f"a mesh of more than {MAX_SEARCHED_AXES} axes must be given with --mesh")
    return f"{'; '.join(reasons)}; change a pin or the mesh"
