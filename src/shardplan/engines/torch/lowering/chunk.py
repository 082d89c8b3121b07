"""Lower one chunk of a plan: record its forward pass, and then its backward pass, as it is priced.

Autograd gives each operator's own gradients. All that lies between operators is written out here,
so the graph has the plan's collectives and recomputation, in the plan's order, and no others.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from shardplan.engines.torch.lowering.edges import Edges, Job
from shardplan.engines.torch.lowering.loss_chunks import ChunkedLoss
from shardplan.engines.torch.lowering.operators import Operators, Tape
from shardplan.engines.torch.lowering.parameters import Parameters, Use
from shardplan.engines.torch.lowering.recording import Phase, Recorded, Recording, record
from shardplan.engines.torch.lowering.tensors import Purpose
from shardplan.engines.torch.shards.ranks import Ranks
from shardplan.engines.torch.shards.weights import Weight
from shardplan.graph.recomputation import logits
from shardplan.graph.usage import with_gradients
from shardplan.layout.layout import Layout
from shardplan.operators.families.contraction import Contraction
from shardplan.result.execution_plan import ExecutionPlan, PlannedOperator


class Lowered(NamedTuple):
    """`layouts` are those of the job's outputs, if the chunk is the last."""

    recorded: Recorded
    layouts: list[Layout]


def lower(
    execution: ExecutionPlan, ranks: Ranks, weights: Mapping[str, Weight], job: Job
) -> Lowered:
    """No collective runs, and no tensor is made."""
    layouts: list[Layout] = []

    def step(recording: Recording) -> None:
        lowering = _Lowering(recording, execution, ranks, weights, job)
        lowering.forward()
        with recording.phase(Phase.BACKWARD):
            lowering.backward()
        layouts.extend(lowering.edges.layouts)

    recorded = record(step)
    if job.defers_loss and not job.chunk.sent:
        recorded.leave_unawaited(("output", 0))
    return Lowered(recorded, layouts)


def is_loss_in_chunks(execution: ExecutionPlan, job: Job) -> bool:
    """Whether the logits are made a few rows at a time. They can't be an output then."""
    runs_loss = job.binding.graph.nodes[-1].name in job.binding.operators
    if not (execution.loss_chunks > 1 and job.learners and runs_loss and not job.chunk.sent):
        return False
    exposed, _ = job.binding.read_beyond_the_plan(job.outputs)
    return exposed.keys().isdisjoint(logits(job.binding.graph))


class _Lowering:
    def __init__(
        self,
        recording: Recording,
        execution: ExecutionPlan,
        ranks: Ranks,
        weights: Mapping[str, Weight],
        job: Job,
    ) -> None:
        self._recording, self._execution, self._job = recording, execution, job
        graph, matched = job.binding.graph, job.binding.matched
        nodes = ((at, graph.nodes[at].name) for at in job.chunk.operators)
        self._operators = {
            at: execution.operators[n] for at, n in nodes if n in job.binding.operators
        }
        self._producers = {name: op for op in self._operators.values() for name in op.node.results}
        given = {value for value, argument in job.arguments.items() if argument.requires_grad}
        inputs = [name for name, value in matched.values.items() if value in given]
        self._needs = with_gradients(graph, [*job.learners, *inputs])
        self._end = 2 * len(graph.nodes)
        self._layer_ends = {block.name: block.end for block in execution.pipeline.blocks}
        with_backward = (op for op in self._operators.values() if self._needing(op))
        self._rerun_layers = {op.reruns_in for op in with_backward} - {None}
        chain = [*logits(graph), graph.nodes[-1].name] if is_loss_in_chunks(execution, job) else []
        self._chain = {name: execution.operators[name] for name in chain}
        uses = [use for use in self._uses() if use.read.tensor in weights]
        self._parameters = Parameters(
            recording, execution, ranks, weights, uses, job.learners, job.accumulates
        )
        self.edges = Edges(recording, execution, ranks, weights, job, self._parameters, self._needs)
        self._tensors, self._kernels = self.edges.tensors, Operators(matched, self.edges.context)
        self._tapes: dict[str, Tape] = {}
        self._loss = None
        if chain:
            parts = list(self._chain.values()), self._kernels, self._tensors, self._needing
            self._loss = ChunkedLoss(execution, graph, *parts)

    def forward(self) -> None:
        self.edges.receive()
        sent, last = self._job.chunk.sent, None
        for moment, operator in self._operators.items():
            self._parameters.advance_to(moment)
            if not (self._loss and operator.node.name in self._chain):
                results = self._run(operator, "forward")
            else:
                results = [self._loss.forward()] if operator is self._loss.chain[-1] else []
            for name, x, layout in zip(
                operator.node.results, results, operator.outputs, strict=False
            ):
                self.edges.expose(name, x, layout)
                last = x if sent and name == sent.tensor else last
                if self._job.chunk.number in self._execution.pipeline.chunks_with(name):
                    self._tensors.hold(name, x)
        self._parameters.advance_to(self._end // 2 if not sent else self._job.chunk.operators.stop)
        self.edges.send(last)

    def backward(self) -> None:
        self.edges.receive_gradients()
        layers: dict[int, list[PlannedOperator]] = {}
        for operator in self._operators.values():
            if operator.reruns_in in self._rerun_layers:
                layers.setdefault(self._rerun_at(operator), []).append(operator)
        for number in reversed(self._job.chunk.operators):
            self._parameters.advance_to(self._end - number)
            for operator in layers.get(self._end - number, ()):
                self._rerun(operator)
            if operator := self._operators.get(number):  # type: ignore[assignment]
                self._run_backward(operator)
        self.edges.send_gradients()
        self._parameters.advance_to(math.inf)

    def _uses(self) -> Iterator[Use]:
        readers = {read.tensor: at for at, op in self._operators.items() for read in op.reads}
        for moment, operator in self._operators.items():
            last = moment  # a fused chain is made again for the last operator in it
            while self._operators[last].usage.fused_output:
                last = readers[self._operators[last].node.name]
            is_read_again = (
                self._needing(self._operators[last]) and operator.node.name not in self._chain
            )
            for position, read in enumerate(operator.reads):
                is_kept = is_read_again and position in operator.usage.kept.inputs
                again = self._end - last if is_kept else None
                if operator.reruns_in in self._rerun_layers:
                    again = self._rerun_at(operator)
                yield Use(read, moment, again)
        for value in () if self._job.chunk.sent else self._job.outputs:
            if read := self._job.binding.read_of(value, self._execution):  # type: ignore[assignment]
                yield Use(read, self._end // 2, None)

    def _rerun_at(self, operator: PlannedOperator) -> int:
        return self._end - self._layer_ends[operator.reruns_in] + 1

    def _needing(self, operator: PlannedOperator) -> list[int]:
        """The positions of the operands that get a gradient."""
        positions = self._job.binding.matched.operands.get(operator.node.name, [0])
        reached = (at for at in sorted(operator.usage.gradients) if at in positions)
        return [at for at in reached if operator.reads[at].tensor in self._needs]

    def _run(self, operator: PlannedOperator, purpose: Purpose) -> list[Tensor]:
        node, mixtures = operator.node, self._tensors.mixtures
        positions = self._kernels.positions(operator)
        operands = {at: self._operand(operator, at, purpose) for at in positions}
        tape = self._kernels.run(operator, operands, self._needing(operator))
        if purpose != "backward":
            self._tapes[node.name] = tape
        if node.info.type == "Dispatch":
            choices = self._job.binding.matched.calls[node.name].inputs[2]
            mixtures.update(dict.fromkeys(node.results, self.edges.context.mixtures[choices]))
        elif node.inputs and node.inputs[0] in mixtures and node.info.type != "Combine":
            mixtures.update(dict.fromkeys(node.results, mixtures[node.inputs[0]]))
        return tape.results

    def _operand(self, operator: PlannedOperator, position: int, purpose: Purpose) -> Tensor:
        """A plan for fused kernels keeps nothing from inside one, so its chain makes that again."""
        read = operator.reads[position]
        is_inside = position in operator.usage.fused_inputs
        if purpose == "backward" and is_inside and not self._producers[read.tensor].reruns_in:
            return self._run(self._producers[read.tensor], purpose)[0]
        return self._tensors.read(read, purpose)

    def _is_made_again(self, fused: str) -> bool:
        """Whether the plan keeps all that it takes to make a value from inside a fused chain."""
        producer = self._producers[fused]
        return bool(producer.reruns_in) or all(
            at in producer.usage.kept.inputs
            or (
                at in producer.usage.fused_inputs and self._is_made_again(producer.reads[at].tensor)
            )
            for at in self._kernels.positions(producer)
        )

    def _rerun(self, operator: PlannedOperator) -> None:
        self.edges.context.is_rerun = True
        for name, x in zip(operator.node.results, self._run(operator, "rerun"), strict=False):
            if self._execution.tensors[name].dropped:
                self._tensors.hold(name, x)

    def _run_backward(self, operator: PlannedOperator) -> None:
        name, usage = operator.node.name, operator.usage
        gradients = list(map(self._tensors.gradient, operator.node.results))
        if all(each is None for each in gradients) or not self._needing(operator):
            return
        if self._loss and gradients[0] is not None and name in self._chain:
            self._loss.backward(gradients[0])
            return
        # A matmul has its weight's gradient apart, so a schedule can put that off.
        may_wait = isinstance(operator.node.info, Contraction)
        with self._recording.phase(Phase.WEIGHTS if may_wait else Phase.BACKWARD):
            tape, positions = self._tapes[name], self._kernels.positions(operator)
            kept = [at for at in positions if at in usage.kept.inputs]
            inside = usage.fused_inputs & tape.saved
            kept += (at for at in inside if self._is_made_again(operator.reads[at].tensor))
            copies = {at: self._operand(operator, at, "backward") for at in sorted(kept)}
            made = tape.gradients(gradients, copies)
        for position, gradient in made.items():
            read = operator.reads[position]
            is_weight = self._execution.tensors[read.tensor].storage
            with self._recording.phase(Phase.WEIGHTS if is_weight else Phase.BACKWARD):
                self._tensors.send_back(read, gradient)
