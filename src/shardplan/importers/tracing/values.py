"""The tensors of a traced model, and the calls that make them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import is_float
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.operators.registry import build
from shardplan.sizes import Dynamic

# A buffer with more elements is worth storing and splitting, so it becomes an input.
MAX_CONSTANT_BUFFER = 2**24
_LEAST_WEIGHT = 2**16
# A table with narrower rows is taken to hold positions' rotations, not embeddings.
_LEAST_TABLE_WIDTH = 257
_MATMULS = ("MatMul", "BatchMatMul", "Einsum", "Conv")

_ORDER = itertools.count()
T = TypeVar("T")


class Origin(IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    INDICES = 1  # integer or boolean inputs, as a padding mask does
    LIVE = 2  # parameters or floating-point inputs


class Spec(NamedTuple):
    """A tensor's shape and type, as the framework gives them."""

    shape: Shape
    dtype: str


class Aten(NamedTuple):
    """The ATen function that a call really is, and what that takes after the call's operands."""

    name: str
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = {}


@dataclass(eq=False, repr=False)
class Call:
    """One operator. `scope` is the user's name for the module or node that it came from.

    `exact` has what running it needs and pricing it doesn't, such as a mask that became a flag.
    `keeps_float32` is set where the model asks for float32, which its types alone may not show.
    """

    info: OperatorInfo
    inputs: tuple["Value", ...]
    exact: Mapping[str, Any] = field(default_factory=dict)
    scope: str | None = None
    keeps_float32: bool = False
    order: int = field(default_factory=_ORDER.__next__)


@dataclass(eq=False, repr=False)
class Value:
    """A call's result, or else an input, a parameter or a constant."""

    shape: Shape
    dtype: str
    origin: Origin
    call: Call | None = None
    index: int = 0  # among its call's results
    name: str | None = None
    parameter: bool = False
    requires_grad: bool = False  # it is trained, or is made from what is
    stored: bool = False  # a constant that is, or is made from, a buffer big enough to be a weight
    elements: NDArray[Any] | None = None  # of a constant, where they are known
    maker: Any = None  # of any other constant: how its framework makes it
    same_as: "Value | None" = None  # an equal, which a rewrite put in its place for other readers
    # Other forms of it that rewrites have made, so that all its readers get the same one.
    forms: dict[Hashable, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self.name or self.type or 'constant'}{list(self.shape)}"

    @property
    def type(self) -> str:
        """The type of the operator that made it, or an empty string if none did."""
        return self.call.info.type if self.call else ""

    @property
    def inputs(self) -> tuple["Value", ...]:
        """The inputs of the operator that made it."""
        return self.call.inputs if self.call else ()

    @property
    def info(self) -> Any:
        """The operator that made it, for its attributes."""
        return self.call and self.call.info

    @property
    def rank(self) -> int:
        """Its number of dimensions."""
        return len(self.shape)

    def before(self, *types: str) -> "Value":
        """Follow first inputs back, past every operator of these types."""
        value = self
        while value.type in types:
            value = value.inputs[0]
        return value


Specs = Sequence[Spec]
Operand = Value | float
Rewrite = Callable[[Value], Value | None]

# By operator type; those under "elementwise" come first for every elementwise operator. Each has
# the one framework whose traces it is for, or None.
_REWRITES: dict[str, list[tuple[Rewrite, str | None]]] = defaultdict(list)
_FRAMEWORK: ContextVar[str | None] = ContextVar("framework", default=None)


def model_input(name: str, spec: Spec, requires_grad: bool = False) -> Value:
    """Make a tensor that the caller supplies."""
    origin = Origin.LIVE if is_float(spec.dtype) else Origin.INDICES
    return Value(*spec, origin, name=name, requires_grad=requires_grad)


def parameter(name: str, spec: Spec, trained: bool = True) -> Value:
    """Make a weight. Tied weights are one value."""
    return Value(*spec, Origin.LIVE, name=name, parameter=True, requires_grad=trained)


def constant(spec: Spec, elements: Any = None, name: str | None = None) -> Value:
    """Make a buffer, a mask or a table. `elements`, if known, broadcast to its shape."""
    if name and math.prod(spec.shape) > MAX_CONSTANT_BUFFER:
        return Value(*spec, Origin.LIVE, name=name)
    known = None if elements is None else np.asarray(elements)
    stored = len(spec.shape) > 1 and math.prod(spec.shape) >= _LEAST_WEIGHT
    return Value(*spec, Origin.CONSTANT, name=name, stored=stored, elements=known)


def sizes_constant(sizes: Sequence[int] | int) -> Value:
    """Make a constant of one size or several, which stay dynamic through arithmetic."""
    elements = np.array(sizes, dtype=object)
    return constant(Spec(elements.shape, "int64"), elements)


def rewrites(*types: str, only: str | None = None) -> Callable[[Rewrite], Rewrite]:
    """Register a function that returns a simpler equal of a fresh result, or None."""

    def register(rewrite: Rewrite) -> Rewrite:
        for type in types:
            _REWRITES[type].append((rewrite, only))
        return rewrite

    return register


@contextmanager
def tracing(framework: str) -> Iterator[None]:
    """Also apply the rewrites that are `only` for this framework."""
    before = _FRAMEWORK.set(framework)
    try:
        yield
    finally:
        _FRAMEWORK.reset(before)


def op(type: str, /, *operands: Operand, **attributes: Any) -> Value:
    """Apply an operator, and return its first result, simplified."""
    return results(type, *operands, **attributes)[0]


def results(type: str, /, *operands: Operand, **attributes: Any) -> tuple[Value, ...]:
    """Apply an operator. Numbers become constants of the tensors' type. `exact` is the call's."""
    exact = attributes.pop("exact", {})
    inputs = tuple([_as_value(each, operands) for each in operands])
    shapes, dtypes = (tuple([getattr(v, key) for v in inputs]) for key in ("shape", "dtype"))
    info = build(type, shapes, dtypes, attributes)
    call = Call(info, inputs, exact)
    origin = max((each.origin for each in inputs), default=Origin.CONSTANT)
    stored = origin == Origin.CONSTANT and any(each.stored for each in inputs)
    if origin == Origin.INDICES and any(is_weight(each, call) for each in inputs):
        origin = Origin.LIVE
    trained = any(inputs[index].requires_grad for index in info.differentiable_inputs)
    made = tuple(
        Value(*spec, origin, call, n, requires_grad=trained and is_float(spec.dtype), stored=stored)
        for n, spec in enumerate(map(Spec, info.outputs, info.output_dtypes))
    )
    candidates = [*(_REWRITES["elementwise"] if info.elementwise else ()), *_REWRITES[info.type]]
    for rewrite, only in candidates if len(made) == 1 else ():
        try:
            if only in (None, _FRAMEWORK.get()) and (simpler := rewrite(made[0])) is not None:
                return (simpler,)
        except ShardplanError:  # the pattern matched, but not its shapes
            continue
    return made


def is_weight(value: Value, reader: Call) -> bool:
    """Say whether a constant is really a frozen weight, kept in a buffer or a closure."""
    if not value.stored:
        return False
    looks_up = reader.info.type in ("Embedding", "Gather") and value is reader.inputs[0]
    wide = looks_up and value.shape[-1] >= _LEAST_TABLE_WIDTH
    return wide or reader.info.type.startswith(_MATMULS)


def rebuilt(old: Value, *inputs: Value, **changes: Any) -> Value:
    """Apply the operator that made `old`, under the same scope, to other inputs."""
    assert old.call
    exact = {**old.call.exact, **changes.pop("exact", {})}
    start = next_order()
    new = op(old.type, *inputs, exact=exact, **old.call.info.attributes | changes)
    if old.call.keeps_float32:
        keep_float32([new], start)
    if old.call.scope is not None:
        name_calls([new], old.call.scope)
    return new


def instances_in(nested: Any, kind: type[T]) -> list[T]:
    """List the items of one class in nested lists, in order."""
    items, waiting = [], [nested]
    while waiting:
        if isinstance(item := waiting.pop(), kind):
            items.append(item)
        elif isinstance(item, list):
            waiting += reversed(item)
    return items


def tensors_in(nested: Any) -> list[Value]:
    """List the values in nested lists, in order."""
    return instances_in(nested, Value)


def name_calls(values: Sequence[Value], scope: str) -> None:
    """Give a scope to the calls behind these values that have none yet."""
    waiting = list(values)
    while waiting:
        if (call := waiting.pop().call) and call.scope is None:
            call.scope = scope
            waiting += call.inputs


def next_order() -> int:
    """Return a number that is less than the order of every call made from now on."""
    return next(_ORDER)


def calls_since(values: Sequence[Value], start: int) -> set[Call]:
    """Return the calls behind these values that were made since `next_order` gave `start`."""
    waiting, calls = list(values), set[Call]()
    while waiting:
        if (call := waiting.pop().call) and call.order > start and call not in calls:
            calls.add(call)
            waiting += call.inputs
    return calls


def keep_float32(values: Sequence[Value], start: int) -> None:
    """Mark all the calls that `calls_since` finds."""
    for call in calls_since(values, start):
        call.keeps_float32 = True


def _as_value(operand: Operand, others: Sequence[Operand]) -> Value:
    if isinstance(operand, Value):
        return operand
    tensors = [each.dtype for each in others if isinstance(each, Value) and each.dtype != "bool"]
    dtype = "bool" if isinstance(operand, bool) else tensors[-1] if tensors else "int64"
    if isinstance(operand, float) and not is_float(dtype):
        dtype = "float32"
    elements = np.array(operand, dtype=object if isinstance(operand, Dynamic) else None)
    return constant(Spec((), dtype), elements)
