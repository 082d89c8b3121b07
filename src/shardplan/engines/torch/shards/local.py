"""What a kernel knows of the shard that it runs on."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shardplan.engines.torch.shards.moves import all_reduce, moved, unpriced
from shardplan.engines.torch.shards.ranks import Ranks, Share, lengths, on_device
from shardplan.engines.torch.shards.rows import Mixture
from shardplan.importers.tracing.values import Call, Value
from shardplan.layout.layout import Layout


class Context(Protocol):
    """One call of the module."""

    ranks: Ranks
    mixtures: dict[Value, Mixture]  # by their routers' choices
    is_fake: bool  # the module's tensors have no values
    is_rerun: bool  # the operator has run before, in the forward pass

    def part(self, value: Value, share: Share | None = None) -> Tensor:
        """Compute some or all of a tensor that the plan doesn't move."""

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Make what many operators share once for this call."""

    def holds_now(self, key: Hashable, test: Callable[["Context"], bool]) -> bool:
        """Test the module's constants once for all calls, in a context that computes at once."""

    def random(self, origin: Call | Value, shard: Hashable = ()) -> AbstractContextManager[None]:
        """Seed random numbers by nothing but the call's number, `origin` and `shard`."""


@dataclass(frozen=True)
class Local:
    """`strategy` is all replicated for a part of a constant, which `inputs` and `outputs` give."""

    call: Call
    strategy: Layout
    inputs: Sequence[Share]
    outputs: Sequence[Share]
    context: Context
    is_ring: bool = False

    @property
    def info(self) -> Any:
        """The operator, for its attributes."""
        return self.call.info

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this device's first result."""
        return lengths(self.outputs[0])

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The mesh axes over which it exchanges statistics."""
        return self.call.info.rule.axes_on("reduced", self.strategy)

    def reduced(self, x: Tensor, reduction: str = "sum") -> Tensor:
        """All-reduce a statistic over all the shards."""
        axes = self.reduced_axes
        return all_reduce(self.context.ranks, axes, x, reduction) if axes else x

    def count(self, dimensions: Sequence[int]) -> int:
        """Count the elements of the whole first input along some dimensions."""
        return math.prod(self.call.inputs[0].shape[each] for each in dimensions)

    def is_whole(self, dimension: int) -> bool:
        """Say whether this device has all of a dimension of the first input."""
        return len(self.inputs[0][dimension]) == self.call.inputs[0].shape[dimension]

    def tensor(self, positions: np.ndarray) -> Tensor:
        """Return positions as a tensor on the device."""
        return on_device(positions, self.context.ranks.device)

    def located(
        self, indices: Tensor, dimension: int, wraps: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Map indices into the first input to its shard, or to 0, and mark those that fall in it.

        A negative one counts from the end if it `wraps`, and is otherwise torch's error.
        """
        held = self.inputs[0][dimension]
        places = np.full(self.call.inputs[0].shape[dimension], -1)
        places[held] = np.arange(len(held))
        table = self.tensor(places)
        if wraps:
            at = table[indices]
        else:
            at = table.index_select(0, indices.flatten()).view(indices.shape)
        return at.clamp(min=0), at >= 0

    def random(self) -> AbstractContextManager[None]:
        """Seed the same numbers on devices that repeat work, and different ones on other shards."""
        return self.context.random(self.call, self.context.ranks.shard_number(self.strategy))

    def gathered(self, x: Tensor, output: int) -> Tensor:
        """All-gather a small tensor that has the layout of one of the results."""
        ranks, info = self.context.ranks, self.call.info
        (layout,) = info.rule.output_layouts(output, [self.strategy])
        moves = unpriced("all_gather", layout, ranks.replicated)
        return moved(ranks, info.outputs[output], moves, x)


# It takes a `Local` and the operands, and returns a tensor or several.
Kernel = Callable[..., Any]


def wide(x: Tensor) -> torch.dtype:
    """Return the type of a tensor's statistics."""
    return torch.promote_types(x.dtype, torch.float32)
