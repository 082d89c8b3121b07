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
    schedules = False
    once_a_step = ("update",)

    def runs(self, operator: Operator, own: "OperatorOptions", mesh: Mesh) -> Sequence[bool]:
        """Many kernels refuse an empty tensor. A shard of experts has no fixed number of rows."""
        info, uneven = operator.info, any(slot.uneven for slot in operator.slots)
        is_grouped = info.type == "GroupedMatMul"
        return [
            not (uneven and has_empty_shards(info.rule.sizes, each, mesh.sizes))
            and not (is_grouped and weight.axes(3)[0])
            for each, weight in zip(own.strategies, own.inputs[-1], strict=True)
        ]

    def rests(self, own: "RouteOptions", stop: Stop, mesh: Mesh) -> Sequence[bool]:
        """Parameters and inputs are DTensors, and a checkpoint takes one box from each device."""
        if stop != "source":
            return super().rests(own, stop, mesh)
        return [is_tiled(own.route.shape, each, mesh.sizes) for each in own.stops[stop].gradients]
