"""A graph's layers: the units that are recomputed, and between which pipeline stages are cut."""

import itertools
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shardplan.graph.graph import Graph

_NUMBERED_PART = re.compile(r".*?[./_\[]\d+(?=[./_\]]|$)\]?")
_TRANSFORMER_LAYER = re.compile(r"(.*\.)?(layers|blocks)\.\d+")


class Block(NamedTuple):
    """A run of operators that one activation enters, and one leaves.

    Only a layer has a name. The other blocks are what comes before and after the layers.
    """

    start: int
    end: int
    name: str | None
    entry: str | None  # the tensor that enters; the first block has none
    is_joined: bool = False  # other activations enter too, so it stays with the block before it

    @property
    def starts_a_stage(self) -> bool:
        """Whether it is a layer before which a pipeline can be cut."""
        return self.name is not None and not self.is_joined


def blocks(graph: Graph, fused: Collection[str]) -> list[Block]:
    """A layer is named by its parameters, up to their first number: `model.layers.3`.

    Layers that more than one activation passes between, such as a U-Net's, are one block. But a
    transformer's, which may read an earlier layer's keys or an image's features, are only joined.
    """
    alive, newest = _alive(graph)
    starts: list[tuple[int, str | None]] = []
    last_labelled, current = -1, None
    for index, node in enumerate(graph.nodes):
        parameters = [name for name in node.inputs if graph.tensors[name].parameter]
        if not parameters:
            continue
        label = _layer_of(parameters[0])
        if not starts:
            starts.append((0, label))
        elif label != current:
            places = range(index, last_labelled, -1)
            most = 1
            if _TRANSFORMER_LAYER.fullmatch(label or ""):
                most = min(alive[at] for at in places)
            cuts = (at for at in places if 0 < alive[at] <= max(1, most))
            if cut := next((at for at in cuts if newest[at] not in fused), 0):
                starts.append((cut, label))
            elif starts[-1][1] is None:
                starts[-1] = (starts[-1][0], label)
        last_labelled, current = index, label
    starts = starts or [(0, None)]
    ends = [*(start for start, _ in starts[1:]), len(graph.nodes)]
    seen: Counter[str] = Counter()
    result = []
    for (start, name), end in zip(starts, ends, strict=True):
        if name is not None:
            seen[name] += 1
            if seen[name] > 1:
                name += f" (use {seen[name]})"
        result.append(Block(start, end, name, newest[start], alive[start] > 1))
    return result


def _layer_of(parameter: str) -> str | None:
    if match := _NUMBERED_PART.match(parameter):
        return match[0]
    number = re.search(r"\d+", parameter)
    return f"layer {number[0]}" if number else None


def _alive(graph: Graph) -> tuple[list[int], list[str | None]]:
    """By operator: how many activations are alive just before it, and the newest of them.

    What depends on no parameter, such as a mask, doesn't count: any stage can make it.
    """
    last_read = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    last_read.update(zip(graph.outputs, itertools.repeat(len(graph.nodes))))
    depends = {name for name, tensor in graph.tensors.items() if tensor.parameter}
    alive: dict[str, None] = {}
    counts: list[int] = [0]
    newest: list[str | None] = [None]
    for index, node in enumerate(graph.nodes):
        if not depends.isdisjoint(node.inputs):
            depends.update(node.results)
            alive.update((name, None) for name in node.results if name in last_read)
        for name in node.inputs:
            if last_read[name] == index:
                alive.pop(name, None)
        counts.append(len(alive))
        newest.append(next(reversed(alive), None))
    return counts, newest
