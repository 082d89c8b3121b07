"""The engines, by the names that `target` takes."""

from shardplan.errors import unknown
from shardplan.planner.targets.jax import Jax
from shardplan.planner.targets.mindspore import MindSpore
from shardplan.planner.targets.target import Target
from shardplan.planner.targets.torch import Torch

TARGETS: dict[str, Target] = {"torch": Torch(), "jax": Jax(), "mindspore": MindSpore()}


def checked_target(name: str | None) -> str | None:
    """In its usual spelling."""
    if name is None:
        return None
    spelled = str(name).strip().lower().removeprefix("py")
    if spelled not in TARGETS:
        raise unknown("target", name, TARGETS)
    return spelled


def find_target(name: str | None) -> Target:
    """The engine of this name. With none, one that can run anything."""
    return TARGETS[spelled] if (spelled := checked_target(name)) else Target()
