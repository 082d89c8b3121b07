"""A program's forward and backward passes, as one device runs them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardplan.exporters.jax.collectives import communicates, detour, moved
from shardplan.exporters.jax.partition import is_inexact
from shardplan.exporters.jax.program import Program
from shardplan.exporters.jax.tasks import Argument, Operand, Task, Tensor, planned_type
from shardplan.extras import require
from shardplan.planner.itinerary import Moves

jax = require("jax", "jax", "to_jax")
lax, jnp = jax.lax, jax.numpy

_Mover = Callable[[Any, Tensor, Moves], Any]


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def _stored(x: Any, dtype: str | None) -> Any:
    """In one of the types that a plan gives a parameter."""
    return _cast(x, planned_type(dtype, x.dtype))


def _run(task: Task, operands: Sequence[Any]) -> list[Any]:
    """The equations keep the function's own types, and tensors between them take the plan's."""
    own = (_cast(x, each.variable.dtype) for x, each in zip(operands, task.operands, strict=True))
    return [
        _cast(x, each.dtype) for x, each in zip(task.partition(*own), task.results, strict=True)
    ]


class Passes:
    """`varied` are the numbers of the arguments whose gradients are wanted."""

    def __init__(self, program: Program, varied: Collection[int] = ()) -> None:
        self._program, self._varied = program, varied
        self._active = {x for number in varied for x in program.arguments[number].tensors.values()}
        for task in program.tasks:
            if self._positions(task):
                self._active.update(each for each in task.results if is_inexact(each.dtype))

    def _positions(self, task: Task) -> list[int]:
        operands = enumerate(task.operands)
        return [n for n, each in operands if each.differentiable and each.tensor in self._active]

    def _moved(self, x: Any, tensor: Tensor, moves: Moves) -> Any:
        return moved(x, moves, tensor.shape, self._program.mesh)

    def _linearised(self, task: Task, operands: Sequence[Any]) -> tuple[list[Any], Any]:
        """Its results, and a function from their gradients to its operands'."""
        positions = self._positions(task)

        def run(*own: Any) -> tuple[list[Any], list[Any]]:
            given = dict(enumerate(operands)) | dict(zip(positions, own, strict=True))
            made = _run(task, list(given.values()))
            return [each for each in made if is_inexact(each.dtype)], made

        _, pull, made = jax.vjp(run, *(operands[n] for n in positions), has_aux=True)
        return made, pull

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and what each task keeps for the backward pass."""
        values: dict[Tensor, Any] = {}
        held: dict[Tensor, Any] = {}
        reads = _Reads(self._moved)
        for argument, array in zip(self._program.arguments, arguments, strict=True):
            for index, tensor in argument.tensors.items():
                values[tensor] = self._arrived(array[index] if index else array, argument, tensor)

        def read(operand: Operand) -> Any:
            tensor = operand.tensor
            if tensor not in held:
                held[tensor] = self._moved(values[tensor], tensor, tensor.planned.to_held)
            shared = tensor.planned.to_shared.forward
            return reads.read(tensor, held[tensor], shared, operand.read.trips.forward)

        kept = []
        for task in self._program.tasks:
            operands, own = list(map(read, task.operands)), None
            if self._positions(task) and not task.is_repeated:
                made, own = self._linearised(task, operands)
            else:
                made = _run(task, operands)
            if task.is_repeated and self._varied:
                own = [
                    (None if each.tensor.fused else held[each.tensor]) if each.remade else x
                    for each, x in zip(task.operands, operands, strict=True)
                ]
            kept.append(own)
            values.update(zip(task.results, made, strict=True))
        return [values[each] for each in self._program.outputs], kept

    def _arrived(self, x: Any, argument: Argument, tensor: Tensor) -> Any:
        """A parameter is given as its state lies, so the gather after an update happens here."""
        planned = tensor.planned
        moves = planned.update
        if argument.layout != tensor.home:
            moves = self._program.path(tensor, argument.layout, planned.stops["source"])
        x = _stored(x, planned.storage.weights if planned.storage else None)
        return _cast(self._moved(x, tensor, moves), tensor.dtype)

    def backward(self, kept: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The varied arguments' gradients, from the outputs'. None stands for zeros in both."""
        sums = _Sums(self._moved)
        for tensor, gradient in zip(self._program.outputs, outputs, strict=True):
            if gradient is not None:
                sums.add_at_home(tensor, gradient)
        by_task = dict(zip(self._program.tasks, kept, strict=True))
        again = _Again(self._moved, by_task)
        for task in reversed(self._program.tasks):
            results = [each for each in task.results if is_inexact(each.dtype)]
            found = list(map(sums.total, results))
            if not (positions := self._positions(task)) or all(x is None for x in found):
                continue
            found = list(map(self._or_zeros, found, results))
            pull = by_task[task]
            if task.is_repeated:
                _, pull = self._linearised(task, again.operands(task, found))
            for position, gradient in zip(positions, pull(found), strict=True):
                sums.add(task.operands[position], gradient)
        return [self._gathered(self._program.arguments[each], sums) for each in self._varied]

    def _or_zeros(self, x: Any, tensor: Tensor) -> Any:
        shape = tensor.home.shard_shape(tensor.shape, self._program.mesh.sizes)
        return jnp.zeros(shape, tensor.dtype) if x is None else x

    def _gathered(self, argument: Argument, sums: "_Sums") -> Any:
        found = []
        for tensor in argument.tensors.values():
            x = self._or_zeros(sums.total(tensor), tensor)
            if argument.layout != tensor.home:
                x = self._moved(x, tensor, self._program.path(tensor, tensor.home, argument.layout))
            found.append(_cast(x, argument.variable.dtype))
        depth = len(next(iter(argument.tensors)))
        return jnp.stack(found).reshape(*argument.variable.shape[:depth], *found[0].shape)


class _Reads:
    """The copy that a tensor's readers share is made once, and each goes on from there."""

    def __init__(self, move: _Mover) -> None:
        self._moved = move
        self.shared: dict[Tensor, Any] = {}
        self._sent: set[Tensor] = set()

    def read(self, tensor: Tensor, held: Any, to_shared: Moves, onward: Moves) -> Any:
        """Without the barrier XLA would merge two readers' trips, and hold the copy in between."""
        if tensor not in self.shared:
            self.shared[tensor] = self._moved(held, tensor, to_shared)
        if communicates(onward):
            if tensor in self._sent:
                self.shared[tensor] = lax.optimization_barrier(self.shared[tensor])
            self._sent.add(tensor)
        return self._moved(self.shared[tensor], tensor, onward)


class _Again:
    """The operands of tasks whose backward pass gathers them again."""

    def __init__(self, move: _Mover, kept: dict[Task, Any]) -> None:
        self._reads, self._kept = _Reads(move), kept
        self._made: dict[Task, list[Any]] = {}

    def operands(self, task: Task, gradients: list[Any]) -> list[Any]:
        """`gradients` are the results', which are replaced by themselves after a barrier."""
        if task not in self._made:
            pairs = zip(task.operands, self._kept[task], strict=True)
            self._made[task] = [self._remade(o, x, gradients) if o.remade else x for o, x in pairs]
        return self._made[task]

    def _remade(self, operand: Operand, x: Any, gradients: list[Any]) -> Any:
        """The barrier keeps XLA from reusing the forward pass's gather, or starting this early."""
        tensor, to_shared = operand.tensor, operand.tensor.planned.to_shared.again
        if tensor.fused and tensor.producer:
            return _run(tensor.producer, self.operands(tensor.producer, gradients))[0]
        if not communicates(to_shared):
            self._reads.shared.pop(tensor, None)
        if tensor not in self._reads.shared:
            x, gradients[:] = lax.optimization_barrier((x, gradients))
        return self._reads.read(tensor, x, to_shared, operand.read.trips.again)


class _Sums:
    """Readers' gradients are added where the plan says, before the reduction that they share."""

    def __init__(self, move: _Mover) -> None:
        self._moved = move
        self._shared: dict[Tensor, Any] = {}
        self._home: dict[Tensor, Any] = {}

    def add(self, operand: Operand, x: Any) -> None:
        """The caller may want a gradient that the plan has no trip for, such as an input's."""
        tensor, read = operand.tensor, operand.read
        x = _stored(x, tensor.planned.storage.gradients if tensor.planned.storage else None)
        if read.gradient is None:
            moves = detour(read.layout.finished(), tensor.home)
            _add(self._home, tensor, self._moved(x, tensor, moves))
        else:
            _add(self._shared, tensor, self._moved(x, tensor, read.trips.gradient))

    def add_at_home(self, tensor: Tensor, x: Any) -> None:
        _add(self._home, tensor, x)

    def total(self, tensor: Tensor) -> Any:
        if tensor in self._shared:
            x = self._moved(self._shared.pop(tensor), tensor, tensor.planned.to_shared.gradient)
            _add(self._home, tensor, x)
        return self._home.pop(tensor, None)


def _add(sums: dict[Tensor, Any], tensor: Tensor, x: Any) -> None:
    sums[tensor] = sums[tensor] + x if tensor in sums else x
