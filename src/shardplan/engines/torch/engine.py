"""What `to_torch` runs exactly as it is priced."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.layout.layout import Layout, Shape
from shardplan.layout.shares import is_tiled
from shardplan.request.engine import Engine, MeshSizes
from shardplan.request.profiles import COMPILED


class Torch(Engine):
    """Its plans run in an ordinary loop, in which each backward pass leaves finished gradients.

    Its other limits are those of DTensor and of torch's kernels.
    """

    name, title = "torch", "PyTorch"
    call = "sp.to_torch(plan, module)"
    decodes = quantizes = has_reference_model = False
    searches_stages = chunks_loss = False  # either would change the caller's loop
    has_sparse_gradients = False  # a DTensor's gradient can't be sparse
    splits_factored_state = False  # torch's Adafactor fails on a DTensor that is split
    uneven_shards = "not empty"  # many kernels refuse an empty tensor
    profile, compiles, switches = replace(COMPILED, title="PyTorch"), False, ("compile",)
    updates_one_tensor = True
    once_a_step: tuple[str, ...] = ("update",)

    def with_stages(self) -> Engine:
        return _IN_STAGES

    def check_model(self, config: Mapping[str, Any], *, trains: bool) -> None:
        """A config's model is the one that transformers builds."""
        if trains and config.get("mtp_num_layers"):
            raise ShardplanError(
                "transformers' models have no heads for further tokens; remove mtp_num_layers from"
                " the config, or plan with --target megatron"
            )

    def holds_input(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Parameters and inputs are DTensors, and a checkpoint takes one box from each device."""
        return is_tiled(shape, layout, mesh_sizes)


class _InStages(Torch):
    """A pipeline runs through `forward_backward`, which has the whole step to itself."""

    chunks_loss, updates_one_tensor = True, False
    once_a_step = Engine.once_a_step


ENGINE, _IN_STAGES = Torch(), _InStages()
