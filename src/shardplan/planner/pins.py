"""Pins: reading them, finding what they name, and testing layouts against them."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Annotated, Any

import msgspec

from shardplan import files
from shardplan.errors import ShardplanError, first_few, suggest, unknown
from shardplan.files import naming
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.mesh import MAX_SEARCHED_AXES, Mesh
from shardplan.layout.layout import Layout
from shardplan.operators.rule import Rule, named
from shardplan.operators.splits import factor_splits_for

# For each dimension, a count, or axis names joined by `+`, outermost first.
TensorPin = tuple[int | str, ...]
OperatorPin = tuple[TensorPin, ...]
# As a user writes it, and as a plan file holds it.
WrittenPins = dict[str, list[Any]]


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name itself if there is one, else the names that it matches as a glob."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def name_of(target: object) -> str:
    """A tensor stands for its name."""
    return target.name if isinstance(target, Tensor) else str(target)


def written_pins(pins: Mapping[Any, Any]) -> WrittenPins:
    """Pins as nested lists of counts and axis names."""

    def entry(value: Any, name: str) -> int | str:
        if isinstance(value, bool) or not isinstance(value, Integral | str):
            raise ShardplanError(
                f"pin {name_of(name)}={pins[name]!r} is not a list of counts, like [2,1], or a"
                " list of them for each input, like [[2,4],[4,1]]"
            )
        return value if isinstance(value, str) else int(value)

    def written(name: str, pin: Any) -> list[Any]:
        if not isinstance(pin, list | tuple):
            entry(None, name)
        if pin and all(isinstance(part, list | tuple) for part in pin):
            return [[entry(value, name) for value in part] for part in pin]
        return [entry(value, name) for value in pin]

    if not isinstance(pins, Mapping):
        raise ShardplanError(f"pins is {pins!r}; give a mapping, like {{'up': [[2, 1], [4, 1]]}}")
    return {name_of(name): written(name, pin) for name, pin in pins.items()}


class _Counts(msgspec.Struct):
    parallel_strategy: list[list[Annotated[int, msgspec.Meta(gt=0)]]]
    stage: int = 0


class _TensorMap(msgspec.Struct):
    dev_matrix: list[Annotated[int, msgspec.Meta(gt=0)]]
    tensor_map: list[list[int]]


def strategies_in(path: files.PathLike) -> dict[str, list[list[int]]]:
    """The splits of each operator's inputs, from MindSpore's operator strategy file."""
    content, found = files.read_json_object(path), {}
    with naming(path):
        keys = ("parallel_strategy_item", "parallel_layout_value_item")
        if content.keys().isdisjoint(keys):
            raise ShardplanError(
                f"it has no {keys[0]}; give the file that MindSpore's set_op_strategy_config"
                " saved, or that `shardplan export --to mindspore` wrote"
            )
        for key in keys:
            with naming(key):
                entries = msgspec.convert(content.get(key, {}), dict[str, Any])
            for name, entry in entries.items():
                with naming(name):
                    found[name] = _counts(entry) if key == keys[0] else _mapped_counts(entry)
    return found


def _counts(entry: Any) -> list[list[int]]:
    if (own := msgspec.convert(entry, _Counts, strict=False)).stage:
        raise ShardplanError(f"it is in stage {own.stage}; give a strategy with no pipeline")
    return own.parallel_strategy


def _mapped_counts(entry: Any) -> list[list[int]]:
    """A tensor map counts axes from the right, and -1 is none."""
    found = []
    for _, own in sorted(msgspec.convert(entry, dict[int, _TensorMap], strict=False).items()):
        sizes = dict(enumerate(own.dev_matrix[::-1])) | {-1: 1}
        if not all(axis in sizes for axes in own.tensor_map for axis in axes):
            raise ShardplanError(
                f"tensor_map {own.tensor_map} has an axis that dev_matrix {own.dev_matrix} lacks;"
                f" use -1 to {len(sizes) - 2}"
            )
        found.append([math.prod(sizes[axis] for axis in axes) for axes in own.tensor_map])
    return found


def unflattened(counts: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Splits for a shape whose first dimensions were counted as one."""
    found, left = [], math.prod(counts[:1])
    for size in shape[: max(0, len(shape) - len(counts))]:
        found.append(math.gcd(left, int(size)))
        left //= found[-1]
    return [*found, left, *counts[1:]]


def show_pins(pins: WrittenPins) -> str:
    """As they are typed on the command line."""
    shown = [name + "=" + re.sub("[ ']", "", str(pin)) for name, pin in pins.items()]
    return first_few(shown, 6)


def holds(pin: TensorPin, layout: Layout, mesh: Mesh) -> bool:
    """Whether a layout is what a pin asks for."""
    for wanted, axes in zip(pin, layout.axes(len(pin)), strict=True):
        if isinstance(wanted, int):
            if wanted != mesh.devices_along(axes):
                return False
        elif (asked := _axes(wanted, mesh)) is None or axes != [
            a for a in asked if mesh.sizes[a] > 1
        ]:
            return False
    return True


def _axes(entry: str, mesh: Mesh) -> list[int] | None:
    numbers = {name.lower(): axis for axis, name in enumerate(mesh.names)}
    names = [name.strip().lower() for name in entry.split("+")]
    return [numbers[name] for name in names] if numbers.keys() >= set(names) else None


@dataclass
class Pins:
    """The pins on each operator and tensor of a graph."""

    operators: dict[str, OperatorPin] = field(default_factory=dict)
    tensors: dict[str, TensorPin] = field(default_factory=dict)

    @classmethod
    def on(
        cls, graph: Graph, written: WrittenPins, devices: int, mesh: Mesh | None, uneven: bool
    ) -> "Pins":
        """A glob skips other ranks. An exact name beats a glob, and a later glob an earlier."""
        pins = cls()
        rules = {node.name: node.info.rule for node in graph.nodes}
        for pattern, pin in sorted(written.items(), key=lambda item: item[0] in graph.tensors):
            if pin and isinstance(pin[0], list):
                ranks = {name: list(map(len, rule.inputs)) for name, rule in rules.items()}
                for name in _targets(pattern, "operator", ranks, list(map(len, pin))):
                    with naming(name):
                        _check(rules[name].uneven if uneven else rules[name], pin, devices, mesh)
                    pins.operators[name] = tuple(map(tuple, pin))
            else:
                ranks = {name: [len(tensor.shape)] for name, tensor in graph.tensors.items()}
                for name in _targets(pattern, "tensor", ranks, [len(pin)]):
                    with naming(name):
                        _check_tensor(graph.tensors[name], pin, devices, mesh, uneven)
                    pins.tensors[name] = tuple(pin)
        return pins

    def on_results(self, graph: Graph) -> dict[str, TensorPin]:
        """What the pins say of each result, to tell which chains can't be one kernel."""
        found = dict(self.tensors)
        for node in graph.nodes:
            if pin := self.operators.get(node.name):  # inputs broadcast, from the right
                dimensions = itertools.zip_longest(*map(reversed, pin), fillvalue=1)
                splits = [next((each for each in own if each != 1), 1) for own in dimensions]
                found[node.name] = tuple(splits[::-1])
        return found


def _targets(
    pattern: str, what: str, ranks: Mapping[str, list[int]], wanted: list[int]
) -> Sequence[str]:
    names = matching(pattern, ranks)
    if not names and "{" in pattern:
        raise ShardplanError(f"pin {pattern!r} matches no {what}; write * for the layers in braces")
    if not names:
        form = (
            "a list for each input pins an operator"
            if what == "operator"
            else "one list pins a tensor"
        )
        raise ShardplanError(
            f"pin {pattern!r} matches no {what} ({form}); {suggest(pattern, ranks)}"
        )
    return [name for name in names if ranks[name] == wanted] or names


def _check(rule: Rule, pin: list[list[int | str]], devices: int, mesh: Mesh | None) -> None:
    """Refuse a pin that no mesh could satisfy. A named axis has a size only on a given mesh."""
    known = mesh or Mesh.unnamed([1] * MAX_SEARCHED_AXES)

    def count(entry: int | str) -> int:
        if isinstance(entry, int):
            return entry
        if (axes := _axes(entry, known)) is None:
            raise unknown("mesh axis", entry, known.names)
        return known.devices_along(axes)

    counts = [list(map(count, entries)) for entries in pin]
    if mesh is None and any(isinstance(entry, str) for entries in pin for entry in entries):
        counts = [[1] * len(entries) for entries in pin]
    factor_splits_for(rule, counts, devices)


def _check_tensor(
    tensor: Tensor, pin: list[int | str], devices: int, mesh: Mesh | None, uneven: bool
) -> None:
    shape = tensor.shape
    if len(pin) != len(shape):
        raise ShardplanError(
            f"pin {pin} doesn't match shape {shape}; give a count for each dimension, like"
            f" {[1] * len(shape)}"
        )
    if tensor.parameter:  # stored with padding, so any count of devices will do
        counts = [entry for entry in pin if isinstance(entry, int)]
        if min(counts, default=1) > 0 and devices % math.prod(counts):
            raise ShardplanError(
                f"pin {pin} makes {math.prod(counts)} shards, which doesn't divide {devices}"
                " devices; use counts that do"
            )
        shape = tuple(devices if size > 1 else 1 for size in shape)
    sizes = named("d", shape)
    rule = Rule.parse(f"{' '.join(sizes)} -> {' '.join(sizes)}", sizes)
    _check(rule.uneven if uneven else rule, [pin], devices, mesh)
