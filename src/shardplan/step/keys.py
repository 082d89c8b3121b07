"""What each kind of node, and each table, of a step's problem stands for.

A key names something of a *kind* of operator or tensor, so one table serves every place where that
kind occurs. A bare number as a key is a kind of operator.
"""

from collections.abc import Hashable
from typing import Generic, Literal, NamedTuple, TypeVar

from shardplan.step.kinds import Copy, Edge
from shardplan.step.lifetimes import Holding, MemoryKind, Shares

T = TypeVar("T", bound=Hashable)


class OnTensor(NamedTuple, Generic[T]):
    """A copy, an edge or a holding of one kind of tensor."""

    tensor: int
    part: T


class Extra(NamedTuple):
    """The work that a switch adds to a kind of operator: running again, or in chunks."""

    operator: int


class Statistics(NamedTuple):
    """What a kind of operator keeps for the backward pass, besides its operands."""

    operator: int
    kind: MemoryKind
    shares: Shares


class Workspace(NamedTuple):
    """What a kind of operator needs while its `forward` or `backward` kernels run."""

    operator: int
    when: Literal["forward", "backward"]


class EngineBuffers(NamedTuple):
    """One of the fields of an engine's `Buffers`. It is charged to the last caller."""

    when: str


# A layer's switch picks its mode of recomputation, and the loss's whether it runs in chunks.
Switch = Literal["layer", "loss"]
# What a pipeline adds: an activation that leaves a stage or enters it, and a parameter in two.
Boundary = Literal["sent", "received", "tied"]


class Overlapped(NamedTuple):
    """An activation that crosses between stages while another chunk of the stage computes."""

    side: Boundary


class Blocking(NamedTuple):
    """An edge to or from the experts, in a stage that has no other work to run beside it."""

    edge: Edge


NodeKey = int | OnTensor[Copy] | Switch
# The cost of a `source` copy is a parameter's update, and of a `shared` one the sum of gradients.
# `host` is a tensor's traffic with main memory, and `whole` a gather for its optimiser's sake.
Upkeep = Literal["host", "whole"]
CostKey = int | Extra | OnTensor[Copy | Edge | Boundary | Overlapped | Blocking | Upkeep]
UseKey = Statistics | Workspace | EngineBuffers | OnTensor[Holding]


def memory_kind(key: UseKey) -> MemoryKind:
    """What a memory table holds."""
    if isinstance(key, OnTensor):
        holding: Holding = key.part
        return holding.kind
    return key.kind if isinstance(key, Statistics) else "temporaries"


def is_on_host(key: UseKey) -> bool:
    """Whether a memory table is of main memory."""
    return isinstance(key, OnTensor) and key.part.on_host
