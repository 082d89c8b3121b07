"""A parameter as the optimiser sees it, and its ways to the operators and back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.engines.torch.shards.flights import Transfer
from shardplan.engines.torch.shards.host import HOST, to_device, to_host
from shardplan.engines.torch.shards.moves import transfer, unpriced
from shardplan.engines.torch.shards.ranks import Ranks, lengths
from shardplan.layout.layout import at_end
from shardplan.layout.resharding import Move
from shardplan.layout.shares import tiled
from shardplan.result.execution_plan import ExecutionPlan


def torch_dtype(name: str) -> torch.dtype:
    """Return torch's type for a plan's name of it."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def typed(x: Tensor, dtype: str) -> Tensor:
    """Cast floats to a plan's precision. Integers stay as the model makes them."""
    wanted = torch_dtype(dtype)
    return x.to(wanted) if x.is_floating_point() and wanted.is_floating_point else x


class Weight:
    """The parameter is the master copy, and lies as its optimiser state does, in `layout`.

    Under ZeRO 1 and 2, or in mixed precision, a working copy lies as the plan stores the weights.

    A plan that offloads may keep the parameter and its gradient in main memory, which `is_on_host`
    says, and the working copy too. Every collective still runs on the device.
    """

    def __init__(self, ranks: Ranks, execution: ExecutionPlan, name: str) -> None:
        tensor, planned = execution.graph.tensors[name], execution.tensors[name]
        storage, home = planned.storage, execution.pipeline.home(name)
        assert storage
        self.ranks, self.shape, self.planned = ranks, at_end(tensor.shape), planned
        self.layout = tiled(self.shape, home.layout, ranks.sizes)  # a checkpoint takes boxes
        self.shard_shape = lengths(ranks.share(self.shape, self.layout))
        self.placements = ranks.placements(self.layout)
        self.dtype, self.compute_dtype = torch_dtype(storage.weights), torch_dtype(tensor.dtype)
        self.master_dtype = torch_dtype(storage.master_weights)
        self.gradient_dtype = torch_dtype(storage.gradients or storage.weights)
        self.has_gradient = bool(storage.gradients)  # none reaches an indexer or an idle tower
        # A parameter that several chunks read has its gradient finished after them all.
        self.is_tied = len(execution.pipeline.chunks_with(name)) > 1
        self.stages = execution.pipeline.stages_with(name)
        self.is_first_holder = self.stages[0] == ranks.stage
        untiling = unpriced("all_to_all", self.layout, home.layout)
        self.update = (*untiling, *home.to_own, *planned.update)
        tiling = unpriced("all_to_all", home.layout, self.layout)
        self.reduce = (*planned.reduce, *home.back, *tiling)
        self.is_on_host = storage.state_on_host or storage.weights_on_host
        self.device = HOST if self.is_on_host else ranks.device  # of the parameter
        self.works_from_host = storage.weights_on_host
        # Gradients that are still to be reduced add up on the device.
        self.sums_on_host = storage.state_on_host and not planned.reduce

    def parameter(self, shard: Tensor) -> DTensor:
        """Wrap a shard where it lies. `DTensor.from_local` would move it to the mesh's device."""
        blank = self.ranks.dtensor(torch.empty_like(shard, device="meta"), self.shape, self.layout)
        return DTensor(shard, blank._spec, requires_grad=False)

    def updated(self, master: Tensor) -> Transfer:
        """Make the working copy."""
        if not self.is_on_host:
            return (yield from transfer(self.ranks, self.shape, self.update, master.to(self.dtype)))
        working = master if master.dtype == self.dtype else to_host(master, self.dtype)
        if self.works_from_host and not self.update:
            return working
        working = to_device(working, self.ranks.device)
        working = yield from transfer(self.ranks, self.shape, self.update, working)
        return to_host(working, self.dtype) if self.works_from_host else working

    def fetched(self, moves: Sequence[Move], working: Tensor) -> Transfer:
        """Weights travel in the narrower of their own type and the operators'."""
        if self.works_from_host:
            working = to_device(working, self.ranks.device)
        narrower = min(self.compute_dtype, self.dtype, key=lambda dtype: dtype.itemsize)
        steps = transfer(self.ranks, self.shape, moves, working.to(narrower))
        return (yield from steps).to(self.compute_dtype)

    def returned(self, moves: Sequence[Move], gradient: Tensor) -> Transfer:
        """Send a gradient some steps on its way, in its own type."""
        steps = transfer(self.ranks, self.shape, moves, gradient.to(self.gradient_dtype))
        return (yield from steps)

    def reduced(self, gradient: Tensor, is_sum: bool) -> Transfer:
        """Take a gradient, or the sum of the micro-batches', the rest of its way."""
        if is_sum and self.sums_on_host:
            if not self.reduce:
                return gradient
            gradient = to_device(gradient, self.ranks.device)
        return self.landed((yield from transfer(self.ranks, self.shape, self.reduce, gradient)))

    def landed(self, gradient: Tensor) -> Tensor:
        """Move a gradient from the device to main memory, if the parameter is there."""
        return to_host(gradient.contiguous(), self.master_dtype) if self.is_on_host else gradient
