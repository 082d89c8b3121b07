"""The output head and the loss over a few rows at a time, so that all the logits never exist.

Each chunk's backward pass follows its forward pass at once, with a gradient of 1 for the loss. The
real backward pass then only scales the results. A chunk takes every n-th row, so it is the same
share of each device's rows under any layout.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardplan.engines.torch.lowering.operators import Operators, Tape, row_dimension
from shardplan.engines.torch.lowering.tensors import Tensors
from shardplan.engines.torch.shards.moves import moved
from shardplan.graph.graph import Graph
from shardplan.result.execution_plan import ExecutionPlan, Moves, PlannedOperator


class ChunkedLoss:
    """`chain` runs from the head to the loss, and each operator's first operand is the last result.

    `needs` gives the operands of one that need gradients.
    """

    def __init__(
        self,
        execution: ExecutionPlan,
        graph: Graph,
        chain: Sequence[PlannedOperator],
        operators: Operators,
        tensors: Tensors,
        needs: Callable[[PlannedOperator], list[int]],
    ) -> None:
        self._execution, self._graph, self.chain = execution, graph, chain
        self._operators, self._tensors, self._needs = operators, tensors, needs
        self._ranks = operators.context.ranks
        self._count = self._most_chunks()
        # By operator and position: each chunk's gradient, or their sum if the operand has no rows.
        self._gradients: dict[tuple[int, int], list[Tensor]] = {}

    def forward(self) -> Tensor:
        """Return this device's term of the loss."""
        outside = {
            (number, at): self._tensors.read(operator.reads[at], "forward")
            for number, operator in enumerate(self.chain)
            for at in self._operators.positions(operator)
            if at or not number
        }
        losses = []
        for chunk in range(self._count):
            tapes = self._run(outside, slice(chunk, None, self._count))
            losses.append(tapes[-1].results[0])
            self._run_backward(tapes)
        return torch.stack(losses).sum()

    def backward(self, of_loss: Tensor) -> None:
        """Send the gradients to the operands."""
        for (number, at), parts in self._gradients.items():
            dimension, total = self._rows_of(number, at), parts[0]
            if dimension is not None:
                total = torch.stack(parts, dimension + 1).flatten(dimension, dimension + 1)
            self._tensors.send_back(self.chain[number].reads[at], total * of_loss)

    def _run(self, outside: dict[tuple[int, int], Tensor], rows: slice) -> list[Tape]:
        tapes: list[Tape] = []
        for number, operator in enumerate(self.chain):
            operands = {}
            for at in self._operators.positions(operator):
                if (x := outside.get((number, at))) is None:
                    x = self._moved(number, self._path_to(number), tapes[-1].results[0])
                elif (dimension := self._rows_of(number, at)) is not None:
                    x = x[(slice(None),) * dimension + (rows,)].contiguous()
                operands[at] = x
            tapes.append(self._operators.run(operator, operands, self._needs(operator), rows))
        return tapes

    def _run_backward(self, tapes: Sequence[Tape]) -> None:
        gradient: Tensor | None = torch.ones_like(tapes[-1].results[0])
        for number in reversed(range(len(tapes))):
            made, gradient = tapes[number].gradients([gradient]), None
            if number and 0 in made:
                moves = self.chain[number].reads[0].redistributions.gradient
                gradient = self._moved(number, moves, made.pop(0))
            for at, part in made.items():
                parts = self._gradients.setdefault((number, at), [])
                if parts and self._rows_of(number, at) is None:
                    parts[0] = parts[0].add_(part)
                else:
                    parts.append(part)

    def _rows_of(self, number: int, at: int) -> int | None:
        node = self.chain[number].node
        return row_dimension(node.info.type, at, len(node.info.inputs[at]))

    def _path_to(self, number: int) -> Moves:
        read = self.chain[number].reads[0]
        return *self._execution.tensors[read.tensor].to_held, *read.redistributions.forward

    def _moved(self, number: int, moves: Moves, x: Tensor) -> Tensor:
        *outer, rows, classes = self._graph.tensors[self.chain[number].reads[0].tensor].shape
        return moved(self._ranks, (*outer, rows // self._count, classes), moves, x)

    def _most_chunks(self) -> int:
        """The count must divide each run of rows that a device holds."""
        count = self._execution.loss_chunks
        for number, operator in enumerate(self.chain):
            read = operator.reads[0]
            shape = self._graph.tensors[read.tensor].shape
            moves = (*self._path_to(number), *read.redistributions.gradient) if number else ()
            for layout in (read.layout, *(end for m in moves for end in (m.source, m.target))):
                cuts = zip(layout, self._ranks.sizes, strict=True)
                runs = max([1, *(n * size for (dim, n), size in cuts if dim == len(shape) - 2)])
                count = 1 if shape[-2] % runs else math.gcd(count, shape[-2] // runs)
        return count
