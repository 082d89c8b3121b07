"""When each operator of a step runs, and so when each tensor is made and read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardplan.graph.graph import Graph
from shardplan.graph.layers import Block
from shardplan.graph.parts import Node
from shardplan.graph.usage import neighbouring_matmuls
from shardplan.operators.families.matmul import MatMul
from shardplan.request.request import Request
from shardplan.step.kinds import Kinds
from shardplan.step.lifetimes import Clock, Reading
from shardplan.step.nodes import Nodes


class Timeline(NamedTuple):
    """Each operator's moment, and each tensor's readings in the order of its readers."""

    clock: Clock
    moments: list[int]
    readings: dict[str, list[Reading]]


def prefetching(graph: Graph, blocks: Sequence[Block], request: Request) -> list[tuple[int, int]]:
    """For each operator, the first and the last during which its parameters may be in flight.

    An engine with buckets works a layer ahead, or in a model without layers, one matmul ahead.
    """
    if not request.profile.bucket_bytes:
        return []
    windows = list(zip(*neighbouring_matmuls(graph), strict=True))
    if sum(block.name is not None for block in blocks) > 1:
        padded = [blocks[0], *blocks, blocks[-1]]
        for before, block, after in zip(padded, blocks, padded[2:], strict=False):
            for at in range(block.start, block.end):
                early, late = windows[at]
                if block.name:
                    windows[at] = before.start, after.end - 1
                elif before.name and early < block.start:  # such as the output head
                    windows[at] = before.start, late
    return windows


def timeline_of(
    graph: Graph,
    operators: Sequence[Node],
    kinds: Kinds,
    nodes: Nodes,
    clock: Clock,
    windows: Sequence[tuple[int, int]],
) -> Timeline:
    """It goes from the last operator to the first, since an operator depends on its readers.

    A fused chain runs at its last operator's moment, and a view keeps its operand's buffer in use
    for as long as its own readers need it.
    """
    readings: dict[str, list[Reading]] = defaultdict(list)
    moments = [0] * len(operators)
    for index, operator in reversed([*enumerate(operators)]):
        usage, later = kinds.operators[kinds.of_operator[index]].usage, readings[operator.name]
        moment = moments[index] = later[0].moment if usage.fused_output else min(index, clock.turn)
        ends = (max(clock.needed_until(reading), reading.reach) for reading in later)
        reach = max(ends, default=0) if operator.info.view else 0
        for name in operator.inputs:
            port, node = nodes.of_tensor[name].readers[-1 - len(readings[name])]
            is_prefetched = index < len(windows) and graph.tensors[name].parameter
            window = windows[index] if is_prefetched else (moment, moment)
            is_done_first = isinstance(operator.info, MatMul) and len(usage.gradients) == 2
            is_done_first = is_done_first and port.position == 0
            readings[name].append(Reading(port, node, moment, reach, *window, is_done_first))
    return Timeline(clock, moments, {name: readings[name][::-1] for name in nodes.of_tensor})
