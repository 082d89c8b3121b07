"""Run an exported program's nodes as traced values. Live programs and `.pt2` files both use it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.importers.torch import arithmetic, complex_numbers, layers, losses, shapes
from shardplan.importers.torch.float32 import Float32Requests, turns_autocast_off
from shardplan.importers.torch.kernels import heads, tokens  # noqa: F401 (their rewrites)
from shardplan.importers.torch.kernels.operators import OWN_HANDLERS
from shardplan.importers.torch.memory import Memory
from shardplan.importers.torch.nodes import VIEWS, Name, Node
from shardplan.importers.tracing.building import full
from shardplan.importers.tracing.translation import (
    UnsupportedError,
    check_dimensions,
    control_flow_error,
    declared_size,
    translate,
)
from shardplan.importers.tracing.values import (
    Spec,
    Value,
    keep_float32,
    name_calls,
    next_order,
    op,
    tensors_in,
    tracing,
)
from shardplan.sizes import GivenSizes, Range, multiple, parse_size

# Each takes the specs of its results, then the operator's own arguments.
HANDLERS = arithmetic.HANDLERS | layers.HANDLERS | losses.HANDLERS | shapes.HANDLERS

_PLACEMENT = ("dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking")
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan")
_AS_WRITTEN = ("Unknown", "Resize")
_REFILLS = ("uniform_", "normal_", "bernoulli_")


class Original(NamedTuple):
    """A node as the program has it, with values for its tensors. `result` picks among several."""

    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = {}
    result: int = 0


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
        dimensions: GivenSizes,
        known: Mapping[str, int] = {},
    ) -> None:
        """Sizes are numbers or sympy's text. `limits`, and any `known` sizes, are by symbol."""
        self._known = dict(known)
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
        self, symbol: str, name: str, text: str, limit: tuple[int, int | None], given: GivenSizes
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
    """Return the values of a body's outputs."""
    return list(map(final_memory(body, inputs).read, body.outputs))


def final_memory(
    body: Body, inputs: Sequence[Any], requests: Float32Requests | None = None
) -> Memory:
    """Run a body, and return all of its tensors, its inputs among them."""
    memory = Memory(dict(zip(body.inputs, inputs, strict=True)))
    requests = requests or Float32Requests()
    for node in body.nodes:
        with (
            naming(f"{node.scope or 'the model'}: node {node.name} ({node.target})"),
            tracing("torch"),
        ):
            _step(memory, node, requests)
    return memory


def _resolved(memory: Memory, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_resolved(memory, each) for each in argument]
    if callable(argument):  # a size, which is read only if needed
        return argument()
    return memory.read(argument) if isinstance(argument, Name) else argument


def _step(memory: Memory, node: Node, requests: Float32Requests) -> None:
    namespace, _, word = node.target.rpartition(".")
    if namespace == "higher_order" and word in _CONTROL_FLOW:
        raise control_flow_error("torch.where")
    if not (node.results or node.written or word in _REGIONS):
        return
    specs = node.specs() or [Spec(old.shape, old.dtype) for old in map(memory.read, node.written)]
    arguments = _resolved(memory, list(node.arguments))
    keywords = {k: _resolved(memory, v) for k, v in node.keywords.items() if k not in _PLACEMENT}
    handler = (
        HANDLERS.get(word.strip("_")) if namespace == "aten" else OWN_HANDLERS.get(node.target)
    )

    def results(*first: Any) -> list[Value]:
        given = [*first, *arguments[len(first) :]]
        call = handler and (lambda: _call(handler, specs, given, keywords))
        if node.complex:
            call = partial(complex_numbers.in_parts, node, handler, specs, given, keywords)
        tensors = tensors_in([given, *keywords.values()])
        return translate(node.target, node.scope, call, tensors, specs)

    def result(index: int, first: Value) -> Value:
        return results(first)[index]

    if word in _REGIONS:
        made = _region(memory, node, arguments, requests)
    else:
        start = next_order()
        made = results()
        requests.follow(node, memory, made, start)
    if node.function and word not in _REGIONS:
        _keep_original(node, made, arguments, _resolved(memory, [*node.keywords.values()]))
    if node.written and (namespace == "aten" or not node.results):
        for name, value in zip(node.written, made, strict=False):
            memory.write(name, value)
        if len(node.results) == len(node.written):
            for names in zip(node.results, node.written, strict=True):
                memory.add_name(*names)
            return
    for index, (name, value) in enumerate(zip(node.results, made, strict=False)):
        memory.add(name, value)
        if namespace == "aten" and word in VIEWS:
            memory.mark_view(name, node.arguments[0], partial(result, index))


def _keep_original(node: Node, made: list[Value], arguments: list[Any], named: list[Any]) -> None:
    """Where the graph doesn't say what a result is, torch's own function will make it."""
    assert node.function
    if node.word.endswith("_like") or node.word.startswith("new_") or node.word in _REFILLS:
        arguments = [full(Spec(arguments[0].shape, arguments[0].dtype), 0), *arguments[1:]]
    function = complex_numbers.on_pairs(node) if node.complex else node.function
    original = Original(function, arguments, dict(zip(node.keywords, named, strict=True)))
    for index, value in enumerate(made):
        call = value.inputs[0].call if value.type == "Cast" else value.call
        if call and (call.info.type in _AS_WRITTEN or not call.info.built_in):
            call.exact = {"original": original, **call.exact}
        elif not (value.call or value.name or value.maker) and value.elements is None:
            value.maker = original._replace(result=index)


def _region(
    memory: Memory, node: Node, arguments: list[Any], requests: Float32Requests
) -> list[Value]:
    """Run a `no_grad` or `autocast` region. What it writes in place is written outside it too."""
    at = next(index for index, each in enumerate(arguments) if isinstance(each, Body))
    body, given = arguments[at], arguments[at + 1 :]
    start, requests_inside = next_order(), Float32Requests()
    for outer, inner in zip(node.arguments[at + 1 :], body.inputs, strict=True):
        requests_inside.put([inner], requests.of(outer, node.scope))
    inside = final_memory(body, given, requests_inside)
    for outer, inner in zip(node.results, body.outputs, strict=False):
        requests.put([outer], requests_inside.of(inner, node.scope))
    if node.word == "wrap_with_autocast" and turns_autocast_off(*arguments[1:3]):
        keep_float32(list(map(inside.read, body.outputs)), start)

    def final(name: str) -> Value:
        value: Value = inside.read(name)
        if node.word == "wrap_with_set_grad_enabled" and not arguments[0]:
            name_calls([value := op("StopGradient", value)], node.scope)
        return value

    for outer, inner, old in zip(node.arguments[at + 1 :], body.inputs, given, strict=True):
        if inside.read(inner) is not old:
            memory.write(outer, final(inner))
    return list(map(final, body.outputs))


_signature = cache(inspect.signature)


def _call(
    handler: Callable[..., Any], specs: list[Spec], arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    try:
        _signature(handler).bind(specs, *arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(str(error)) from None
    return handler(specs, *arguments, **keywords)
