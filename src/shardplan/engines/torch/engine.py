"""What `to_torch` runs exactly as it is priced."""

from collections.abc import Sequence

from shardplan.layout.layout import Layout, Shape
from shardplan.layout.shares import is_tiled
from shardplan.operators.info import OperatorInfo
from shardplan.request.engine import Engine, MeshSizes
from shardplan.request.profiles import UNBUCKETED


class Torch(Engine):
    """It runs one operator at a time, and issues each priced collective itself.

    So its limits are those of DTensor and of torch's kernels.
    """

    name, title = "torch", "PyTorch"
    call = "sp.to_torch(plan, module)"
    schedules = decodes = quantizes = False
    has_sparse_gradients = False  # a DTensor's gradient can't be sparse
    uneven_shards = "not empty"  # many kernels refuse an empty tensor
    profile, compiles, shares_gathers = UNBUCKETED, False, False
    prefetches_parameters = updates_one_tensor = True
    once_a_step = ("update",)

    def runs(
        self, info: OperatorInfo, strategies: Sequence[Layout], mesh_sizes: MeshSizes
    ) -> Sequence[bool]:
        """It can't split a grouped matmul's experts, since a shard has no fixed number of rows."""
        if info.type != "GroupedMatMul":
            return super().runs(info, strategies, mesh_sizes)
        weights = info.rule.input_layouts(len(info.inputs) - 1, strategies)
        return [not weight.axes(3)[0] for weight in weights]

    def holds_input(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Parameters and inputs are DTensors, and a checkpoint takes one box from each device."""
        return is_tiled(shape, layout, mesh_sizes)


ENGINE = Torch()
