"""Write a traced net out again in the order of a plan, with a marker after each resharding step."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from shardplan.engines.matching import Match
from shardplan.engines.mindspore.engine import is_box
from shardplan.engines.mindspore.limits import finished_layouts
from shardplan.engines.mindspore.program import Program, Var
from shardplan.engines.mindspore.replay import Replay
from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.importers.mindir.model import Traced
from shardplan.importers.mindir.primitives import unreshaped
from shardplan.importers.tracing.values import Value
from shardplan.layout.layout import PARTIAL
from shardplan.layout.resharding import Move
from shardplan.result.execution_plan import ExecutionPlan, PlannedOperator, Read


class Emitter:
    """Fills a program. Its arguments are `x0`, `x1` and so on."""

    def __init__(
        self,
        program: Program,
        execution: ExecutionPlan,
        traced: Traced,
        matched: Match,
        parameters: dict[str, Any],
        rank: int,
    ) -> None:
        self._program, self._execution, self._matched = program, execution, matched
        names = [f"x{number}" for number in range(len(traced.inputs))]
        names += [program.named(parameters[str(each.name)]) for each in traced.weights]
        self._given = {
            value: Var(name, value.shape, value.dtype, program.whole)
            for value, name in zip((*traced.inputs, *traced.weights), names, strict=True)
        }
        self._replay = Replay(program, traced.applied, self._given, rank)
        self._finished = finished_layouts(execution)
        self._shared: dict[str, Var] = {}
        for operator in execution.operators.values():
            with naming(operator.node.name):
                self._run(operator)
        known = {
            unreshaped(value): self._shared[name]
            for name, value in matched.values.items()
            if name in self._shared
        }
        for name, read in execution.outputs.items():
            known[unreshaped(matched.values[name])] = self._read(read)
        program.lines.append(f"return {program.written(self._output(traced.outputs[0], known))}")

    def _output(self, given: Any, known: dict[Value, Var]) -> Any:
        if isinstance(given, list):
            return [self._output(each, known) for each in given]
        if not isinstance(given, Value):
            return given
        held = self._replay.value(given, known)
        return self._program.resharded(held, held.layout)

    def _moved(self, x: Var, moves: Sequence[Move]) -> Var:
        """MindSpore finds its own way past layouts that it can't state."""
        for layout in (move.target for move in moves):
            possible = PARTIAL not in layout and is_box(x.shape, layout, self._program.mesh.sizes)
            if possible and layout != x.layout:
                x = self._program.resharded(x, layout)
        return x

    def _share(self, name: str, x: Var) -> None:
        tensor = self._execution.tensors[name]
        self._shared[name] = self._moved(x, (*tensor.to_held, *tensor.to_shared.forward))

    def _source(self, name: str) -> Var:
        """MindSpore stores a parameter, and its optimiser state, as its first reader takes it."""
        value, tensor = self._matched.values[name], self._execution.tensors[name]
        if not value.parameter:
            return self._replay.value(value, {})  # with no marker, it may arrive split already
        stored = tensor.copies.get("state", tensor.copies["source"])
        if "state" not in tensor.copies and stored == self._program.whole and value.rank == 1:
            return self._given[value]  # a norm may update it in place
        return self._moved(self._program.resharded(self._given[value], stored), tensor.update)

    def _read(self, read: Read) -> Var:
        if read.tensor not in self._shared:
            self._share(read.tensor, self._source(read.tensor))
        x = self._moved(self._shared[read.tensor], read.redistributions.forward)
        return x if x.layout == read.layout else self._program.resharded(x, read.layout)

    def _run(self, operator: PlannedOperator) -> None:
        node, program, matched = operator.node, self._program, self._matched
        layouts = [self._finished[name] for name in node.results]
        if (call := matched.calls.get(node.name)) is None:
            made = ChainMap[str, Any](self._shared, matched.values)
            if node.info.type in ("Cast", "Dropout") and node.inputs[0] in made:
                x = self._read(operator.reads[0])
                self._share(node.name, program.cast(x, node.info.output_dtypes[0]))
            return
        positions = matched.operands[node.name]
        folded = (read for at, read in enumerate(operator.reads) if at not in positions)
        operands = []
        for value, position in zip(call.inputs, positions, strict=True):
            if position is not None:
                operands.append(program.cast(self._read(operator.reads[position]), value.dtype))
            elif read := next(folded, None):
                operands.append(program.resharded(self._replay.value(value, {}), read.layout))
            else:
                raise ShardplanError(f"the plan has no layout for its operand {value!r}")
        for name, x in zip(node.results, self._replay.run(call, operands, layouts), strict=False):
            for dropout in matched.dropouts.get(name, ()):
                if dropout.info.type != "Dropout":
                    raise ShardplanError(
                        f"the net masks {name}, and the plan doesn't; plan the net"
                    )
                x = program.cast(x, dropout.inputs[0].dtype)
                (x,) = self._replay.run(dropout, [x], [x.layout])
            self._share(name, x)
