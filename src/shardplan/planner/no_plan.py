"""The error that says why a request has no plan."""

import math

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.hardware.mesh import MAX_SEARCHED_AXES
from shardplan.operators.families.unknown import Unknown
from shardplan.request.pins import show_pins
from shardplan.request.request import Request
from shardplan.result.readout import Readout
from shardplan.result.record import OPTIMAL_GAP, spelled
from shardplan.search.search import SearchResult
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.units import show_bytes


class HostLimitError(NoPlanFitsError):
    """A plan fits the devices, but what it offloads doesn't fit main memory."""

    @classmethod
    def of(cls, solution: Solution, tables: Tables) -> "HostLimitError":
        """For the plan that comes nearest."""
        request = tables.step.request
        needed = show_bytes(tables.host_bytes(solution), round_up=True)
        return cls(
            f"with --offload {request.offload} the devices have room, but each node needs {needed}"
            f" of main memory, and has {show_bytes(request.host_limit_on(tables.cluster))}; if"
            " yours has more, give --host-memory"
        )


def why_no_plan(result: SearchResult, tables: Tables) -> ShardplanError:
    """Either the constraints can't be met, or nothing fits in memory."""
    step, cluster, request = tables.step, tables.cluster, tables.step.request
    if result.too_large_for_host:
        return HostLimitError.of(result.too_large_for_host, tables)
    constraints = _constraints(request)
    smallest, least_bound = result.minimum_memory
    if smallest is None:
        meshes = (
            f"mesh {request.mesh} can't"
            if request.mesh
            else f"no mesh of {cluster.devices} devices can"
        )
        return ShardplanError(
            f"{meshes} satisfy {' and '.join(constraints) or 'this graph'};"
            f" {_why_not(result, request)}"
        )
    if (least := smallest.peak_bytes) <= request.memory_limit_bytes and request.offload:
        return HostLimitError.of(smallest, tables)
    kinds = Readout(smallest, tables.stages).memory_bytes_by_kind()
    parts = sorted((item for item in kinds.items() if item[1]), key=lambda item: -item[1])
    remedies = ["raise the limit"]
    if request.zero != 0:  # at stage 0, more replicas each hold as much
        remedies.append("add devices")
    if parts[0][0] in ("activations", "temporaries"):
        first = next((each for each in step.graph.tensors.values() if not each.parameter), None)
        now = f" ({first.name} is {' x '.join(map(str, first.shape))})" if first else ""
        remedies[1:] = [f"shrink the batch or the sequence{now}", "add devices for the same batch"]
    could_accumulate = (tables.space.sizes.batch or 1) > 1 and not request.target
    if (
        parts[0][0] == "activations"
        and request.constraints.micro_batch is None
        and could_accumulate
    ):
        remedies.append("allow micro-batches with --micro-batch auto")
    remedies += [f"relax {each}" for each in constraints]
    if unsplit := sorted(
        {o.info.label for o in step.kinds.operators if isinstance(o.info, Unknown)}
    ):
        remedies.append(f"declare a rule for {', '.join(unsplit[:4])}, which run unsplit")
    proven = result.bound_ns == math.inf or least_bound > request.memory_limit_bytes
    verdict = "no plan fits" if proven else "found no plan that fits"
    floor = max(least_bound, request.memory_limit_bytes * proven)
    doubt = f", or at best {show_bytes(floor)}" if floor < least * (1 - OPTIMAL_GAP) else ""
    return NoPlanFitsError(
        f"{verdict} in {show_bytes(request.memory_limit_bytes)} per device; the least memory that"
        f" would do is {show_bytes(least, round_up=True)} ({least:,} bytes){doubt}; it goes to"
        f" {', '.join(f'{spelled(kind)} {show_bytes(size)}' for kind, size in parts)};"
        f" {', or '.join(remedies)}",
        least,
    )


def _constraints(request: Request) -> list[str]:
    """What the request asks besides its memory limit."""
    asked = {
        f"the pins {show_pins(request.pins)}": request.pins,
        f"ZeRO stage {request.zero}": request.zero is not None,
        request.constraints.flags or "a recipe's splits": request.constraints.flags
        or request.constraints.shapes_matmuls,
        f"target {request.engine.name}": request.target,
    }
    return [constraint for constraint in asked if asked[constraint]]


def _why_not(result: SearchResult, request: Request) -> str:
    if result.tried:
        return "each can be met alone, but they contradict each other, so drop one"
    if not request.pins and (request.constraints.shapes_matmuls or request.zero is not None):
        return "leave out the recipe's flags, and the search will choose"
    reasons = ["each count must be a product of axis sizes, with no axis used twice"]
    if any("+" in str(pin) for pin in request.pins.values()):
        reasons.append("only a parameter's axes may be out of mesh order")
    if request.quantization:
        reasons.append("a split can't cut a quantisation group")
    if not request.allow_uneven:
        reasons.append("a split that doesn't divide needs --allow-uneven")
    if request.mesh is None:
        reasons.append(f"a mesh of more than {MAX_SEARCHED_AXES} axes must be given with --mesh")
    return f"{'; '.join(reasons)}; change a pin or the mesh"
