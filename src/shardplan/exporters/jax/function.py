"""`shardplan.to_jax`: a function that runs as a plan says."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from shardplan.errors import ShardplanError, first_few
from shardplan.importers.extras import require
from shardplan.planner.itinerary import Itinerary
from shardplan.planner.masks import beyond
from shardplan.planner.plan import Plan
from shardplan.planner.targets.jax import Jax

if TYPE_CHECKING:
    from shardplan.exporters.jax.sharded import ShardedFunction


def to_jax(
    plan: Plan, fn: Callable[..., Any], *, devices: Sequence[Any] | None = None
) -> "ShardedFunction":
    """`fn`, with the same arguments and results, split over `devices` or else all of JAX's.

    It works under `jax.jit` and `jax.grad`, and gives its `mesh` and its arguments' `shardings`.
    """
    jax = require("jax", "jax", "to_jax")
    itinerary = Itinerary(plan, "jax")
    if not callable(fn):
        raise ShardplanError(f"to_jax takes a plan and a function, not a {type(fn).__name__}")
    devices = list(jax.devices() if devices is None else devices)
    if len(devices) != itinerary.mesh.devices:
        raise ShardplanError(
            f"the plan is for {itinerary.mesh.devices} devices, but there are {len(devices)};"
            f" plan for {len(devices)}, or pass {itinerary.mesh.devices} as devices="
        )
    found = itinerary.found
    if refused := beyond(Jax(), found.pricing.options, found.point.choices.tolist()):
        raise ShardplanError(
            f'JAX can\'t split {first_few(refused)} as the plan does; plan with target="jax"'
        )
    from shardplan.exporters.jax.sharded import ShardedFunction  # it needs JAX to load

    return ShardedFunction(itinerary, fn, devices)
