"""Each tensor's copies in one chunk, as `step/kinds.py` has them: source, held, shared and read.

Nothing is kept or freed here. A copy lasts as long as the recorded graph reads it, so the backward
pass is simply given one that is made again, wherever the plan says so. In the same way, it reads a
copy that has come back from main memory in place of a tensor that the plan offloads.
"""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from shardplan.engines.torch.lowering.markers import again
from shardplan.engines.torch.lowering.parameters import Parameters
from shardplan.engines.torch.lowering.recording import Recording
from shardplan.engines.torch.shards.flights import awaited
from shardplan.engines.torch.shards.host import to_device, to_host
from shardplan.engines.torch.shards.moves import collectives_in, moved
from shardplan.engines.torch.shards.ranks import Ranks
from shardplan.engines.torch.shards.rows import Mixture
from shardplan.graph.graph import Graph
from shardplan.result.execution_plan import ExecutionPlan, Moves, Read, Redistributions

# A tensor is read in the forward pass, when its reader runs again, and for its reader's gradients.
Purpose = Literal["forward", "rerun", "backward"]


class Tensors:
    """`source_of` gives a tensor that the chunk doesn't make. `graph` has the call's sizes."""

    def __init__(
        self,
        recording: Recording,
        execution: ExecutionPlan,
        graph: Graph,
        ranks: Ranks,
        parameters: Parameters,
        source_of: Callable[[str], Tensor],
    ) -> None:
        self._recording, self._planned, self._graph = recording, execution.tensors, graph
        self._ranks, self._parameters, self._source_of = ranks, parameters, source_of
        self.mixtures: dict[str, Mixture] = {}  # of the tensors that are experts' rows
        self._held: dict[str, Tensor] = {}
        self._on_host: dict[str, Tensor] = {}
        self._shared: dict[tuple[str, Purpose], Tensor] = {}
        self._remade: set[str] = set()
        self._from_readers: dict[str, Tensor] = {}
        self._from_others: dict[str, Tensor] = {}

    def moved(self, name: str, moves: Moves, x: Tensor) -> Tensor:
        """Run some steps of a tensor, or of its gradient, and wait for them."""
        shape = self._graph.tensors[name].shape
        if mixture := self.mixtures.get(name):
            return awaited(self._ranks, mixture.transfer(shape, moves, x))
        return moved(self._ranks, shape, moves, x)

    def hold(self, name: str, x: Tensor) -> None:
        """Take a tensor as it is made, or made again, to the layout that it waits in."""
        if name in self._held:
            self._remade.add(name)
        self._held[name] = held = self.moved(name, self._planned[name].to_held, x)
        if self._planned[name].offloaded:
            self._on_host[name] = to_host(held, held.dtype)

    def read(self, read: Read, purpose: Purpose) -> Tensor:
        """Return an operand."""
        name, moves = read.tensor, self._onward(read).forward
        if self._planned[name].storage:
            x = (self._parameters.first if purpose == "forward" else self._parameters.again)[name]
        else:
            x = self._shared_copy(name, purpose)
        if purpose == "backward" and collectives_in(moves) and name not in self._remade:
            x = again(x)
        return self.moved(name, moves, x)

    def _shared_copy(self, name: str, purpose: Purpose) -> Tensor:
        if name not in self._held:
            self.hold(name, self._source_of(name))
        if purpose != "forward" and name in self._on_host:
            self._held[name] = to_device(self._on_host.pop(name), self._ranks.device)
            self._remade.add(name)
        if (name, purpose) not in self._shared:
            x, moves = self._held[name], self._planned[name].to_shared.forward
            repeats = purpose == "rerun" or (purpose == "backward" and collectives_in(moves))
            x = again(x) if repeats and name not in self._remade else x
            self._shared[name, purpose] = self.moved(name, moves, x)
        return self._shared[name, purpose]

    def _onward(self, read: Read) -> Redistributions:
        """A parameter's bucket takes it all the way to a lone reader."""
        planned = self._planned[read.tensor]
        is_there = planned.storage and "shared" not in planned.copies
        return Redistributions() if is_there else read.redistributions

    def send_back(self, read: Read, gradient: Tensor) -> None:
        """Add a reader's gradient to those of the tensor's other readers."""
        name = read.tensor
        sums = self._parameters.gradients if self._planned[name].storage else self._from_readers
        gradient = self.moved(name, self._onward(read).gradient, gradient)
        sums[name] = self._recording.sum(sums.get(name), gradient)

    def add_at_source(self, name: str, gradient: Tensor) -> None:
        """Add one that lies as the tensor was made."""
        self._from_others[name] = self._recording.sum(self._from_others.get(name), gradient)

    def gradient(self, name: str) -> Tensor | None:
        """Return a tensor's whole gradient, once all its readers have had their backward pass."""
        total = self._from_others.pop(name, None)
        if name not in self._from_readers:
            return total
        moves = self._planned[name].to_shared.gradient
        return self._recording.sum(total, self.moved(name, moves, self._from_readers.pop(name)))
