"""Kinds of operator and of tensor: all that decides their options and prices, and nothing more.

Repeated layers have equal kinds, so each kind is priced once, however often it occurs.

A tensor may be needed in several layouts during a step. Each is a *copy* of it, and the solver
chooses a layout for every copy. Two copies that get the same layout share one buffer.

    source -> held -> shared -> each reader's port

`source` is the tensor as it is produced, stored or passed in. `held` waits for the backward pass,
and exists if a reader keeps a produced tensor. `shared` exists if there are several readers: they
all start from it, and their gradients are added there. Gradients come back by `shared`, and skip
`held`. An `Edge` joins two copies, and lists the redistributions that run between their layouts.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Literal, NamedTuple

from shardplan.graph.recomputation import Modes
from shardplan.layout.arrangements import Slot
from shardplan.layout.device_order import DeviceOrder
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import Usage
from shardplan.request.pins import OperatorPin, TensorPin
from shardplan.request.precision import Storage

# An input with no gradient and more readers than this, such as a mask that every layer reads, is
# held whole. Each reader slices it for free, so it doesn't tie their choices together.
MAX_READERS_OF_A_SPLIT_INPUT = 8


class OperatorKind(NamedTuple):
    """`slots` are the places where its factors can be split, and `roles` say what each means."""

    info: OperatorInfo
    usage: Usage
    slots: tuple[Slot, ...]
    roles: tuple[str | None, ...]
    takes_partial: bool = False  # it is linear, and all its inputs may be partial sums
    pin: OperatorPin | None = None
    result_pins: tuple[TensorPin | None, ...] = (None,)
    parameter_elements: int = 0  # of all the parameters that it reads
    ends_graph: bool = False  # it stands for the caller, who takes an output, and does no work
    reruns: Modes = 0  # the modes of recomputation in which it runs again
    makes_logits: bool = False  # it may run a chunk of rows at a time, together with the loss
    quantized: tuple[tuple[int, Storage], ...] = ()  # its quantised weights, by position
    fp8: bool = False  # whether its matmuls run in FP8
    beside_experts: bool = False  # a server launches it on a second stream, behind the experts
    form: str = ""  # if it is written out as several operators: see `written_out.py`
    copies_input: bool = False  # an adapter that keeps its own copy of its layer's input
    in_reference: bool = False  # its forward pass also runs in DPO's reference model
    device_order: DeviceOrder | None = None  # if it is pinned to a strategy; empty for any


class Port(NamedTuple):
    """An input or an output of a kind of operator."""

    operator: int
    position: int
    gradient: bool = False  # whether a gradient comes back through it
    kept: bool = False  # whether the backward pass reads it
    reruns: Modes = 0


Copy = Literal["source", "held", "shared"] | Port
# `forward` takes the value to the later copy, and `again` repeats that for the backward pass.
# `gradient` runs from the later copy to the earlier. With micro-batches, a parameter's `gradient`
# ends where it accumulates, and `reduce` takes it on from there once a step. `update` spreads a
# parameter's new values from its state's layout to its own.
RedistributionKind = Literal["forward", "again", "gradient", "reduce", "update"]


class Edge(NamedTuple):
    """Two copies of a tensor. In the modes `reruns`, recomputation runs `forward` once more."""

    earlier: Copy
    later: Copy
    redistributions: tuple[RedistributionKind, ...]
    reruns: Modes = 0


@dataclass(frozen=True)
class TensorKind:
    """A tensor's size, where it comes from, and who reads it."""

    shape: Shape
    dtype: str
    producer: Port | None
    storage: Storage | None  # for a parameter
    readers: tuple[Port, ...]
    fused: bool  # it is made and read inside one kernel
    pin: TensorPin | None  # for a parameter or an input
    constant: bool = False  # each reader makes its own shard, when it runs
    looked_up: int = 0  # for a sparse table, how many rows a step reads
    dropped: Modes = 0  # the modes in which it is made again instead of kept
    logits: bool = False  # a loss in chunks holds only a chunk of it
    cache: bool = False  # it stays on the device between steps
    offloaded: bool = False  # it waits in main memory, if the layer that it enters is recomputed

    @property
    def stays(self) -> bool:
        """Whether it is read only as it lies: inside a kernel, as a sparse table or as a cache."""
        return self.fused or bool(self.looked_up) or self.cache

    @property
    def is_trained(self) -> bool:
        """Whether it is a parameter that an optimiser updates."""
        return bool(self.storage and self.storage.gradients)

    @cached_property
    def gradient(self) -> bool:
        """Whether any gradient comes back."""
        return any(reader.gradient for reader in self.readers)

    @cached_property
    def kept(self) -> bool:
        """Whether any reader's backward pass needs it."""
        return any(reader.kept for reader in self.readers)

    @cached_property
    def held_whole(self) -> bool:
        """Whether readers take it for free: a constant, or an input with too many of them."""
        is_plain_input = not (self.producer or self.storage or self.gradient or self.pin)
        has_many_readers = len(self.readers) > MAX_READERS_OF_A_SPLIT_INPUT
        return self.constant or (is_plain_input and has_many_readers)

    @cached_property
    def copies(self) -> tuple[Copy, ...]:
        """The copies before the readers'. An input or a parameter is held at its source."""
        copies: list[Copy] = ["source"]
        if self.kept and self.producer:
            copies.append("held")
        if len(self.readers) > 1 and not (self.held_whole or self.looked_up or self.cache):
            copies.append("shared")
        return tuple(copies)

    @property
    def waiting_copy(self) -> Copy:
        """The one that lasts until the backward pass."""
        return "held" if "held" in self.copies else "source"

    @cached_property
    def edges_to(self) -> dict[Copy, list[Edge]]:
        """The edges that end at each copy."""
        return {later: self._edges_to(later) for later in (*self.copies, *self.readers)}

    def _edges_to(self, later: Copy) -> list[Edge]:
        if later == "source" or self.held_whole:
            return []
        earlier, reruns = self.before(later), 0 if self.stays else self.reruns_to(later)
        if later == "held":
            return [Edge(earlier, later, ("forward",), reruns)]
        needs = later if isinstance(later, Port) else self
        kinds: list[RedistributionKind] = ["forward", "again"] if needs.kept else ["forward"]
        if needs.gradient and earlier == "held":
            return [Edge(earlier, later, (*kinds,), reruns), Edge("source", later, ("gradient",))]
        if needs.gradient:
            kinds += (
                ["gradient", "update"] if earlier == "source" and self.storage else ["gradient"]
            )
        return [Edge(earlier, later, (*kinds,), reruns)]

    def reruns_to(self, copy: Copy) -> Modes:
        """The modes in which recomputing a layer makes a copy once more."""
        if copy == "shared":
            return reduce(or_, (reader.reruns for reader in self.readers))
        return copy.reruns if isinstance(copy, Port) else self.dropped

    def before(self, copy: Copy) -> Copy:
        """The copy that another gets its values from."""
        return self.copies[-1 if isinstance(copy, Port) else self.copies.index(copy) - 1]


@dataclass(frozen=True)
class Kinds:
    """A step's distinct kinds, and the number of each operator's and each tensor's among them.

    `of_operator` is in running order. After the graph's operators, it has one for the caller's
    read of each output.
    """

    operators: list[OperatorKind]
    tensors: list[TensorKind]
    of_operator: list[int]
    of_tensor: dict[str, int]

    @property
    def storages(self) -> list[Storage]:
        """The distinct ways in which parameters are held."""
        return list(dict.fromkeys(kind.storage for kind in self.tensors if kind.storage))
