"""What `to_torch` runs exactly as it is priced."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardplan.hardware.mesh import Mesh
from shardplan.layout.shares import has_empty_shards, is_tiled
from shardplan.planner.routes import Operator, Stop
from shardplan.planner.targets.target import Target

if TYPE_CHECKING:
    from shardplan.planner.options import OperatorOptions, RouteOptions


class Torch(Target):
    """It runs every step of a path, so the limits are those of DTensor and of torch's kernels."""

    title = "PyTorch"
    eager = True
    recomputes = False
    schedules = False

    def runs(self, operator: Operator, own: "OperatorOptions", mesh: Mesh) -> Sequence[bool]:
        """Many kernels refuse an empty tensor."""
        rule = operator.info.rule
        if not any(slot.uneven for slot in operator.slots):
            return super().runs(operator, own, mesh)
        return [not has_empty_shards(rule.sizes, each, mesh.sizes) for each in own.strategies]

    def rests(self, own: "RouteOptions", stop: Stop, mesh: Mesh) -> Sequence[bool]:
        """Parameters and inputs are DTensors, and a checkpoint takes one box from each device."""
        if stop != "source":
            return super().rests(own, stop, mesh)
        return [is_tiled(own.route.shape, each, mesh.sizes) for each in own.stops[stop].gradients]
