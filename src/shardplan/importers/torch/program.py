"""Run an exported program's nodes as traced values. Live programs and `.pt2` files both use it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.importers.torch import arithmetic, layers, shapes
from shardplan.importers.tracing.building import bounds, broadcast, cast, reshape, window
from shardplan.importers.tracing.translation import (
    Dimensions,
    UnsupportedError,
    check_dimensions,
    declared_size,
    translate,
)
from shardplan.importers.tracing.values import Spec, Value, name_calls, op
from shardplan.sizes import Range, multiple, parse_size

# Each takes the specs of its results, then the operator's own arguments.
HANDLERS: dict[str, Callable[..., Any]] = arithmetic.HANDLERS | layers.HANDLERS | shapes.HANDLERS

_PLACEMENT = ("dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking")
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan")


class Name(str):
    """An argument that refers to an earlier result."""

    __slots__ = ()


@dataclass(frozen=True)
class Node:
    """`target` is like `aten.add`. `specs` is called only if there are tensor `results`."""

    name: str
    target: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    results: Sequence[str]
    specs: Callable[[], list[Spec]]
    scope: str


class Body(NamedTuple):
    """A graph, or a region of one."""

    inputs: Sequence[str]
    nodes: Iterable[Node]
    outputs: Sequence[str]


class Symbols:
    """torch's symbolic sizes. Each is named for where it first appears, like `input_ids_0`."""

    def __init__(
        self,
        input_shapes: Mapping[str, Sequence[int | str]],
        limits: Mapping[str, tuple[int, int | None]],
        dimensions: Dimensions,
    ) -> None:
        """Sizes are numbers or sympy's text. `limits` are by symbol."""
        self._known: dict[str, int] = {}
        names = []
        for tensor, shape in input_shapes.items():
            for axis, text in enumerate(shape):
                new = [s for s in limits if f"'{s}'" in str(text) and s not in self._known]
                for symbol in new:
                    names.append(f"{tensor}_{axis}" if len(new) == 1 else symbol)
                    self._declare(symbol, names[-1], str(text), limits[symbol], dimensions)
        check_dimensions(dimensions, names)
        self.size = cache(self._size)

    def _declare(
        self, symbol: str, name: str, text: str, limit: tuple[int, int | None], given: Dimensions
    ) -> None:
        """A dimension exported as `8 * Dim` is a multiple of 8."""
        is_multiple = text.startswith("Mul(Integer(") and text.count("Symbol") == 1
        unit = parse_size(text, {symbol: 1}) if is_multiple else 1
        least, most = limit
        stated = None if most is None else Range(name, max(1, least) * unit, most * unit, unit)
        if multiple(size := declared_size(name, given, stated)) % unit:
            raise ShardplanError(
                f"dimension {name} was exported as a multiple of {unit}; keep it so"
            )
        self._known[symbol] = size // unit

    def _size(self, size: int | str) -> int:
        try:
            return size if isinstance(size, int) else parse_size(size, self._known)
        except ShardplanError:
            raise ShardplanError(
                "its shape depends on the data, so it can't be inferred; compute with a fixed size"
                " and a mask, as torch.where does"
            ) from None


def run(body: Body, inputs: Sequence[Any]) -> list[Value]:
    """The values of a body's outputs."""
    machine = _Machine(dict(zip(body.inputs, inputs, strict=True)))
    for node in body.nodes:
        with naming(f"{node.scope or 'the model'}: node {node.name} ({node.target})"):
            machine.step(node)
    return [machine.values[name] for name in body.outputs]


class _Machine:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        # For each slice: the tensor that it views, and the attributes that say where.
        self._slices: dict[str, tuple[str, dict[str, list[int]], Sequence[int]]] = {}

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._resolved, argument))
        if callable(argument):  # a size, which is read only if needed
            return argument()
        return self.values[argument] if isinstance(argument, Name) else argument

    def step(self, node: Node) -> None:
        namespace, _, word = node.target.rpartition(".")
        if namespace == "higher_order" and word in _CONTROL_FLOW:
            raise ShardplanError(
                "control flow that depends on data can't be planned; export the branch or the"
                " steps that run, or choose between results with torch.where"
            )
        if not node.results:
            return
        specs, arguments = node.specs(), self._resolved(list(node.arguments))
        if word in _REGIONS:
            made = self._region(node, word, arguments)
        else:
            keywords = {
                k: self._resolved(v) for k, v in node.keywords.items() if k not in _PLACEMENT
            }
            handler = HANDLERS.get(word.strip("_")) if namespace == "aten" else None
            made = translate(
                node.target,
                node.scope,
                handler and (lambda: _call(handler, specs, arguments, keywords)),
                list(_tensors([arguments, *keywords.values()])),
                specs,
            )
        self.values.update(zip(node.results, made, strict=True))
        if word in ("slice", "select"):
            self._remember_slice(node, word, *arguments)
        elif word.endswith("_") and not word.endswith("__") and isinstance(node.arguments[0], Name):
            self._write(node.arguments[0], made[0], node.scope)

    def _region(self, node: Node, word: str, arguments: list[Any]) -> list[Value]:
        at = next(index for index, each in enumerate(arguments) if isinstance(each, Body))
        made = run(arguments[at], arguments[at + 1 :])
        if word == "wrap_with_set_grad_enabled" and not arguments[0]:
            made = [op("StopGradient", each) for each in made]
            name_calls(made, node.scope)
        return made

    def _remember_slice(self, node: Node, word: str, x: Value, axis: int = 0, *rest: Any) -> None:
        start, stop, step = rest + (None, None, 1)[len(rest) :]
        span = bounds(x.shape[axis], start, start + 1 or None if word == "select" else stop)
        shape = list(x.shape)
        shape[axis] = (span[1] - span[0] + step - 1) // step
        self._slices[node.results[0]] = node.arguments[0], window(x.shape, axis, *span, step), shape

    def _write(self, name: str, value: Value, scope: str) -> None:
        """An in-place operator changes its first argument, and any tensor that is a slice of."""
        self.values[name] = value
        if name in self._slices and 0 not in value.shape:
            base, where, shape = self._slices[name]
            old, part = self.values[base], reshape(value, shape)
            if part.shape != old.shape:
                part = op("SliceUpdate", old, cast(part, old.dtype), **where)
            name_calls([part], scope)
            self._write(base, broadcast(part, old.shape), scope)


_signature = cache(inspect.signature)


def _call(
    handler: Callable[..., Any], specs: list[Spec], arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    try:
        _signature(handler).bind(specs, *arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(str(error)) from None
    return handler(specs, *arguments, **keywords)


def _tensors(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    for each in argument if isinstance(argument, list) else ():
        yield from _tensors(each)
