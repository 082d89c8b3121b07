"""Where a chunk meets the rest: the caller's tensors, its outputs, and the chunks on each side.

What the module computes beyond its plan, such as a scaled loss, is made from the plan's results by
`unplanned.py`, under autograd. Those results are *exposed*, and a pipeline carries them to its end.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardplan.engines.torch.calls.binding import Binding
from shardplan.engines.torch.lowering.operators import Tape
from shardplan.engines.torch.lowering.parameters import Parameters
from shardplan.engines.torch.lowering.recording import Key, Recording, Spec
from shardplan.engines.torch.lowering.tensors import Tensors
from shardplan.engines.torch.lowering.unplanned import Shard, Unplanned, redistributed
from shardplan.engines.torch.shards.host import to_device
from shardplan.engines.torch.shards.moves import moved, unpriced
from shardplan.engines.torch.shards.ranks import Ranks, lengths, taken
from shardplan.engines.torch.shards.weights import Weight, torch_dtype, typed
from shardplan.importers.tracing.rewrites.views import uncast
from shardplan.importers.tracing.values import Origin, Value
from shardplan.layout.layout import Layout
from shardplan.layout.shares import tiled
from shardplan.result.execution_plan import ExecutionPlan, Read
from shardplan.result.pipeline import Chunk


class Argument(NamedTuple):
    """This device's shard of a buffer, or of a tensor that the caller passes."""

    spec: Spec
    layout: Layout
    requires_grad: bool


class Job(NamedTuple):
    """What a graph is lowered for."""

    binding: Binding
    chunk: Chunk
    arguments: Mapping[Value, Argument]
    learners: Collection[str]  # the parameters that get gradients
    outputs: tuple[Value, ...]
    accumulates: bool  # gradients, over several micro-batches
    defers_loss: bool  # the caller waits for any all-reduce that its one output ends in
    at_once: Unplanned | None  # with the module's buffers, unless they are fake


class Edges:
    """`needs` are the tensors that get a gradient. `layouts` will have those of the outputs."""

    def __init__(
        self,
        recording: Recording,
        execution: ExecutionPlan,
        ranks: Ranks,
        weights: Mapping[str, Weight],
        job: Job,
        parameters: Parameters,
        needs: Collection[str],
    ) -> None:
        self._recording, self._execution, self._ranks = recording, execution, ranks
        self._weights, self._job, self._parameters, self._needs = weights, job, parameters, needs
        self._graph, self._chunk = job.binding.graph, job.chunk
        self.exposed, shared = job.binding.read_beyond_the_plan(job.outputs)
        self.context = Unplanned(
            ranks, self._source, shared, recording, job.at_once, job.chunk.number
        )
        self.tensors = Tensors(recording, execution, self._graph, ranks, parameters, self._arrival)
        self.layouts: list[Layout] = []
        self._sources: dict[Value, Shard] = {}  # as leaves of autograd's graph
        self._reads: list[tuple[Read, Tensor]] = []  # the same, for the outputs that the plan has
        self._results: dict[Key, Tensor] = {}
        self._arrivals: dict[str, Tape] = {}

    def receive(self) -> None:
        """Take the activation from the chunk before, and the exposed results of all before."""
        if crossing := self._chunk.received:
            x = self._received(0, crossing.tensor, crossing.layout)
            self.tensors.hold(
                crossing.tensor, self.tensors.moved(crossing.tensor, crossing.forward, x)
            )
        for number, name in enumerate(self._carried(self._chunk.number), 1):
            layout = self._execution.pipeline.made(name)[1]
            self.expose(name, self._received(number, name, layout), layout)

    def expose(self, name: str, x: Tensor, layout: Layout) -> None:
        """Offer a result to what lies beyond the plan."""
        if name in self.exposed:
            leaf = x.detach().requires_grad_(name in self._needs)
            self._sources[self.exposed[name]] = Shard(leaf, layout)

    def send(self, last: Tensor | None) -> None:
        """End the forward pass. `last` is the activation for the next chunk, as it was made."""
        if crossing := self._chunk.sent:
            assert last is not None
            x = self.tensors.moved(crossing.tensor, crossing.forward, last)
            self._recording.result(("sent", 0), x.contiguous())
            for number, name in enumerate(self._carried(self._chunk.number + 1), 1):
                self._recording.result(
                    ("sent", number), self._sources[self.exposed[name]].x.contiguous()
                )
        else:
            for number, value in enumerate(self._job.outputs):
                with torch.enable_grad():
                    self._results["tangent", number], layout = self._output(value)
                self._recording.result(("output", number), self._results["tangent", number])
                self.layouts.append(layout)
        if self._chunk.number == self._execution.pipeline.chunks[0].number:
            self._write_in_place()

    def receive_gradients(self) -> None:
        """Start the backward pass, from those of what was sent or returned."""
        if crossing := self._chunk.sent:
            if crossing.tensor in self._needs:
                x = self._received(0, crossing.tensor, crossing.layout, "tangent")
                gradient = self.tensors.moved(crossing.tensor, crossing.gradient, x)
                self.tensors.add_at_source(crossing.tensor, gradient)
            for number, name in enumerate(self._carried(self._chunk.number + 1), 1):
                if name in self._needs:
                    layout = self._execution.pipeline.made(name)[1]
                    self.tensors.add_at_source(
                        name, self._received(number, name, layout, "tangent")
                    )
        elif outputs := {key: x for key, x in self._results.items() if x.requires_grad}:
            self._through_the_outputs(outputs)

    def send_gradients(self) -> None:
        """End the backward pass."""
        recording, ends = self._recording, []
        if crossing := self._chunk.received:
            carried = enumerate(self._carried(self._chunk.number), 1)
            for number, name in ((0, crossing.tensor), *carried):
                if name in self._needs:
                    self._send_gradient(number, name)
        for name, tape in self._arrivals.items():
            for gradient in tape.gradients([self.tensors.gradient(name)]).values():
                argument = self._job.binding.matched.values[name]
                recording.result(("gradient", (argument, "planned")), gradient.contiguous())
                ends.append(("gradient", (argument, "planned")))
        recording.recorded.landings.append(list(ends))

    def _send_gradient(self, number: int, name: str) -> None:
        assert self._chunk.received
        gradient, spec = (
            self.tensors.gradient(name),
            self._recording.recorded.specs["received", number],
        )
        if gradient is None:
            gradient = spec.empty().zero_()
        elif number == 0:
            gradient = self.tensors.moved(name, self._chunk.received.gradient, gradient)
        self._recording.result(("gradient", number), gradient.contiguous())

    def _through_the_outputs(self, outputs: Mapping[Key, Tensor]) -> None:
        recording, names = self._recording, {value: name for name, value in self.exposed.items()}
        leaves: list[tuple[Read | Value, Tensor]] = [*self._reads]
        leaves += ((value, shard.x) for value, shard in self._sources.items())
        leaves = [(origin, x) for origin, x in leaves if x.requires_grad]
        tangents = [recording.input(key, Spec.of(x)) for key, x in outputs.items()]
        made = torch.autograd.grad(
            list(outputs.values()), [x for _, x in leaves], tangents, allow_unused=True
        )
        direct: list[Key] = []
        for (origin, _), gradient in zip(leaves, made, strict=True):
            if gradient is None:
                continue
            if isinstance(origin, Read):
                self.tensors.send_back(origin, gradient)
            elif origin in names:
                self.tensors.add_at_source(names[origin], gradient)
            else:
                direct.append(("gradient", (origin, "unplanned")))
                gradient = gradient.clone(memory_format=torch.contiguous_format)
                if origin.parameter:
                    gradient = self._weights[str(origin.name)].landed(gradient)
                recording.result(direct[-1], gradient)
        recording.recorded.landings.append(direct)

    def _carried(self, into: int) -> list[str]:
        """The exposed results that enter a chunk. Any that no parameter affects is made anew."""
        made = self._execution.pipeline.made
        live = (name for name, value in self.exposed.items() if value.origin == Origin.LIVE)
        return [name for name in live if made(name)[0] < into]

    def _received(self, number: int, name: str, layout: Layout, kind: str = "received") -> Tensor:
        tensor, ranks = self._graph.tensors[name], self._ranks
        shape = lengths(ranks.share(tensor.shape, layout))
        return self._recording.input(
            (kind, number), Spec(shape, torch_dtype(tensor.dtype), ranks.device)
        )

    def _source(self, value: Value) -> Shard | None:
        """What `Unplanned` need not compute. A tensor that the call changes is read from a copy."""
        name = value.name or ""
        if value not in self._sources and value.parameter:
            x = self._parameters.master(name)
            x = to_device(x, self._ranks.device) if self._weights[name].is_on_host else x
            leaf = x.detach().requires_grad_(name in self._job.learners)
            self._sources[value] = Shard(leaf, self._weights[name].layout)
        elif value not in self._sources and (argument := self._job.arguments.get(value)):
            x = self._recording.input(("argument", value), argument.spec)
            x = x.clone() if value in self._job.binding.traced.written else x
            leaf = x.detach().requires_grad_(argument.requires_grad)
            self._sources[value] = Shard(leaf, argument.layout)
        return self._sources.get(value)

    def _arrival(self, name: str) -> Tensor:
        """This device's share of an input, or of anything that any chunk can make."""
        ranks, tensor = self._ranks, self._graph.tensors[name]
        value = self._job.binding.matched.values[name]
        layout = self._execution.tensors[name].copies["source"]
        share, source = ranks.share(tensor.shape, layout), not value.call and self._source(value)
        if source and (source.x.requires_grad or source.layout == layout):

            def arrived(given: Mapping[int, Tensor]) -> list[Tensor]:
                shard = source._replace(x=given[0].to(ranks.device))
                if shard.layout != layout:
                    whole = redistributed(ranks, tensor.shape, shard, ranks.replicated)
                    shard = Shard(whole, ranks.replicated)
                return [typed(redistributed(ranks, tensor.shape, shard, layout), tensor.dtype)]

            self._arrivals[name] = Tape(arrived, {0: source.x}, [0] * source.x.requires_grad)
            return self._arrivals[name].results[0]
        x = typed(self.context.part(value, share).detach(), tensor.dtype)
        return moved(ranks, tensor.shape, unpriced("zero_fill", layout.finished(), layout), x)

    def _output(self, value: Value) -> Shard:
        """One that the plan lacks stays as it was produced, or else is computed whole."""
        if read := self._job.binding.read_of(value, self._execution):
            x = self.tensors.read(read, "forward")
            self._reads.append((read, x.detach().requires_grad_(read.tensor in self._needs)))
            shard, shape = Shard(self._reads[-1][1], read.layout), value.shape
        elif uncast(value) in self.exposed.values() and uncast(value) in self._sources:
            shard, shape = self._sources[uncast(value)], value.shape
        else:
            return Shard(self.context.part(value), self._ranks.replicated)
        boxes = tiled(shape, shard.layout, self._ranks.sizes)
        return Shard(redistributed(self._ranks, shape, shard, boxes), boxes)

    def _write_in_place(self) -> None:
        written = self._job.binding.traced.written
        own = {old: new for old, new in written.items() if old in self._job.arguments}
        for old, whole in [(old, self.context.part(new)) for old, new in own.items()]:
            spec, layout, _ = self._job.arguments[old]
            shard = taken(whole.detach(), self._ranks.share(old.shape, layout))
            self._recording.input(("argument", old), spec).copy_(shard)
