"""A step over one micro-batch: the same structure, with smaller operators and tensors."""

import itertools
from dataclasses import replace
from functools import cached_property

from shardplan.graph.batch import divided, divided_shape
from shardplan.graph.graph import Graph
from shardplan.graph.slots import SlotMap
from shardplan.step.classify import caller_of
from shardplan.step.pipeline.stages import Stages
from shardplan.step.step import Step

_UNCUT = (
    "so the batch can't be cut into micro-batches; leave out --micro-batch and --pp, or trace the"
    " model at a smaller batch"
)


class MicroBatches:
    """Gives the step for each number of micro-batches."""

    def __init__(self, step: Step, stages: Stages) -> None:
        self._step, self._stages, self._steps = step, stages, {1: step}

    def __getitem__(self, count: int) -> Step:
        if count not in self._steps:
            self._steps[count] = self._divided(count)
        return self._steps[count]

    @cached_property
    def _batch_dimensions(self) -> dict[str, set[int]]:
        return self._step.slot_map.dimensions_with("batch")

    @cached_property
    def _folded(self) -> tuple[Graph, list[int]]:
        """The graph without the blocks that repeat the one before, and its operators' kinds."""
        step, block_kinds = self._step, self._stages.block_kinds
        folded, kinds = Graph(step.graph.name), []
        same_as: dict[str | None, str | None] = {}
        for number, (block, after) in enumerate(
            itertools.zip_longest(step.blocks, step.blocks[1:])
        ):
            if number and after and block_kinds[number] == block_kinds[number - 1]:
                same_as[after.entry] = same_as.get(block.entry, block.entry)
                continue
            kinds += step.kinds.of_operator[block.start : block.end]
            folded.nodes += [
                replace(node, inputs=tuple(same_as.get(name) or name for name in node.inputs))
                for node in step.graph.nodes[block.start : block.end]
            ]
        names = {name for node in folded.nodes for name in (*node.inputs, *node.results)}
        folded.tensors = {name: each for name, each in step.graph.tensors.items() if name in names}
        return folded, kinds

    def _divided(self, count: int) -> Step:
        whole, (folded, kinds), dimensions = self._step, self._folded, self._batch_dimensions
        graph, uneven = divided(folded, dimensions, count, _UNCUT), whole.request.allow_uneven
        slot_map = SlotMap(graph, uneven)
        operators, tensors = list(whole.kinds.operators), list(whole.kinds.tensors)
        for index, (node, kind) in enumerate(zip(graph.nodes, kinds, strict=True)):
            slots, roles = slot_map.slots(index), slot_map.roles(index)
            operators[kind] = operators[kind]._replace(info=node.info, slots=slots, roles=roles)
        for name, tensor in graph.tensors.items():
            tensors[whole.kinds.of_tensor[name]] = replace(whole.kind_of(name), shape=tensor.shape)
        callers = whole.kinds.of_operator[len(whole.graph.nodes) :]
        for name, kind in zip(whole.graph.outputs, callers, strict=True):
            shape = whole.graph.tensors[name].shape
            shape = divided_shape(shape, dimensions.get(name, set()), count)
            operators[kind] = caller_of(operators[kind], shape, uneven)
        smaller = replace(whole.kinds, operators=operators, tensors=tensors)
        return replace(whole, kinds=smaller, micro_batches=count)


def graph_of(step: Step) -> Graph:
    """The whole graph, at the size of one of the step's micro-batches."""
    if step.micro_batches == 1:
        return step.graph
    return divided(step.graph, step.slot_map.dimensions_with("batch"), step.micro_batches, _UNCUT)
