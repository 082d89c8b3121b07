"""`shardplan.to_torch`."""

from typing import Any

from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.result.record import PlanRecord


def to_torch(plan: PlanRecord, module: Any) -> Any:
    """A copy of a `torch.nn.Module` that runs as the plan says. Call it on every rank.

    Its parameters and outputs are DTensors, and its inputs are whole tensors or DTensors. It also
    has `device_mesh`, and `from_share(name, tensor)` to make an input from this rank's part of it.
    """
    torch = require("torch", "torch", "to_torch")
    if not isinstance(module, torch.nn.Module):
        raise ShardplanError(f"to_torch takes a torch.nn.Module, not a {type(module).__name__}")
    from shardplan.engines.torch.module import sharded

    return sharded(plan, module)
