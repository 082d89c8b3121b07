"""The least cost of each kind of block, by one pass over its trees.

A branch's *message* is the least that it costs under each strategy of its last operator. Its reader
adds the redistribution between the two, and keeps the least for each strategy of its own. Messages
are by strategy, objective, mode of recomputation and mesh.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from shardplan.cost.coarse.meshes import (
    ACTIVATION_DIGITS,
    PARAMETER_DIGITS,
    SPLIT,
    Meshes,
    Sent,
    Times,
    digits_of,
    number_of,
)
from shardplan.cost.coarse.parameters import Objective, ParameterSums
from shardplan.cost.coarse.strategies import Merged, Recipes, Strategies
from shardplan.cost.coarse.trees import Branch, Input, Parameter, Trees
from shardplan.cost.overlap import Overlap
from shardplan.cost.pricing import sum_of_gradients_ns
from shardplan.cost.recipes import Splitting
from shardplan.cost.tensor_options import sent_gradient_bytes, sent_value_bytes
from shardplan.graph.recomputation import MODES
from shardplan.solver.minplus import minimum_of_sum
from shardplan.solver.problem import Indices, Table
from shardplan.step.lifetimes import only_in
from shardplan.step.step import Step


class BlockSums(NamedTuple):
    """Both are by kind of block and objective, and end with the mesh."""

    ns: Table  # with the mode of recomputation between. It is infinite where nothing is allowed
    extra_bytes: Table  # the least beyond an even share


class _Message(NamedTuple):
    ns: Times
    extra_bytes: Table
    layouts: Indices  # of the branch's result, by strategy
    gradients: Indices


def block_sums(
    step: Step,
    trees: Trees,
    meshes: Meshes,
    recipes: Sequence[Splitting],
    objectives: Sequence[Objective],
    in_flight: float,
) -> BlockSums:
    """`step` is over one micro-batch, and memory is priced for so many of them `in_flight`."""
    messages = _Pass(step, trees, meshes, recipes, objectives, in_flight).messages()
    shape = len(trees.roots), len(objectives), len(MODES), meshes.count
    sums = BlockSums(np.zeros(shape), np.zeros((*shape[:2], meshes.count)))
    for kind, roots in enumerate(trees.roots):
        for message in map(messages.__getitem__, roots):
            sums.ns[kind] += message.ns.min(axis=0, initial=np.inf)
            sums.extra_bytes[kind] += message.extra_bytes
    return sums


@cache
def _finished_by_mask(axes: int) -> Indices:
    """A column for each set of axes, with the layouts that they split and that have no sum."""
    is_split, digits = digits_of(axes, 2), digits_of(axes, 2) + SPLIT
    return number_of(digits[:, :, np.newaxis] * is_split[:, np.newaxis], ACTIVATION_DIGITS)


def _in_modes(modes: int) -> Times:
    return np.array(only_in(modes), dtype=np.float32)[:, np.newaxis]


class _Pass:
    def __init__(
        self,
        step: Step,
        trees: Trees,
        meshes: Meshes,
        recipes: Sequence[Splitting],
        objectives: Sequence[Objective],
        in_flight: float,
    ) -> None:
        self._step, self._trees, self._meshes = step, trees, meshes
        self._recipes = Recipes.of(recipes, meshes, step.decodes)
        self._is_recipe = bool(recipes) and not recipes[0].matmuls_only
        self._objectives, self._in_flight = objectives, in_flight
        self._overlap = Overlap(step, meshes.cluster, meshes.devices)
        self._strategies: dict[int, Strategies] = {}
        self._parameters: dict[Parameter, tuple[Indices, Times, Table]] = {}
        self._messages: list[_Message] = []

    def messages(self) -> list[_Message]:
        for branch in self._trees.branches:
            self._messages.append(self._message(branch))
        return self._messages

    def _message(self, branch: Branch) -> _Message:
        operator = self._step.kinds.operators[branch.operator]
        if branch.operator not in self._strategies:
            own = Strategies(
                self._step,
                operator,
                self._meshes,
                self._recipes,
                self._trees.known_uses[branch.operator],
            )
            self._strategies[branch.operator] = own
        read = [each.operand for each in branch.parameters + branch.inputs]
        merged = self._strategies[branch.operator].merged((*read, *filter(None, [branch.output])))
        own_ns = merged.ns[:, np.newaxis] + _in_modes(branch.extra_modes) * merged.extra_ns[:, None]
        ns = own_ns.astype(np.float32)[:, np.newaxis]
        extra_bytes = np.zeros((len(self._objectives), self._meshes.count))
        for parameter in branch.parameters:
            parameter_ns, parameter_bytes = self._of_parameter(branch, parameter, merged)
            ns, extra_bytes = ns + parameter_ns, extra_bytes + parameter_bytes
        for each in branch.inputs:
            layouts, gradients = _layouts(merged, each.operand.position)
            if each.branch is None:
                ns = ns + self._adding_up_ns(each, gradients)[:, np.newaxis, np.newaxis]
            else:
                earlier = self._messages[each.branch]
                ns = ns + self._through_edge(earlier, each, layouts, gradients)
                extra_bytes = extra_bytes + earlier.extra_bytes
        layouts = gradients = np.zeros(0, dtype=np.intp)
        if branch.output:
            layouts, gradients = _layouts(merged, branch.output.position)
        if branch.leaving is not None:
            ns = ns + self._finishing_ns(branch.leaving, layouts)[:, np.newaxis, np.newaxis]
        return _Message(ns, extra_bytes, layouts, gradients)

    def _of_parameter(
        self, branch: Branch, parameter: Parameter, merged: Merged
    ) -> tuple[Times, Table]:
        def pairs(strategies: Merged) -> Indices:
            position = parameter.operand.position
            digits = strategies.values[position], strategies.gradients[position]
            return number_of(np.concatenate(digits), PARAMETER_DIGITS)

        if parameter not in self._parameters:
            reader = self._strategies[branch.operator].merged((parameter.operand,))
            sums = ParameterSums(self._step, parameter, reader, self._meshes, self._overlap)
            least = sums.least_ns(self._objectives), sums.least_extra_bytes(self._objectives)
            self._parameters[parameter] = pairs(reader), *least
        known, ns, extra_bytes = self._parameters[parameter]
        order = known.argsort()
        return ns[order[known.searchsorted(pairs(merged), sorter=order)]], extra_bytes

    def _sent(self, kind: int, *, gradient: bool = False) -> Sent:
        step, tensor = self._step, self._step.kinds.tensors[kind]
        element_bytes = (sent_gradient_bytes if gradient else sent_value_bytes)(step, tensor)
        size = math.prod(map(int, tensor.shape)) * element_bytes
        return Sent(size, ACTIVATION_DIGITS, 0, step.routing(tensor))

    def _through_edge(
        self, earlier: _Message, read: Input, layouts: Indices, gradients: Indices
    ) -> Times:
        """An earlier branch and the way from it, by the reader's strategy."""
        tensor = self._step.kinds.tensors[read.kind]
        if not (len(earlier.layouts) and len(layouts)):
            return np.full((len(layouts), 1, 1, 1), np.inf, dtype=np.float32)
        if tensor.stays:
            same = earlier.layouts[:, np.newaxis] == layouts
            way_ns = np.where(same, np.float32(0), np.inf)[..., np.newaxis, np.newaxis]
        else:
            way_ns = self._way_ns(earlier, read, layouts, gradients).transpose(1, 2, 0, 3)
        least: Times = minimum_of_sum([earlier.ns[:, np.newaxis], way_ns[:, :, np.newaxis]])
        if any(read.held_bytes) and not tensor.stays:
            return least + self._keeping_ns(read, layouts)
        return least

    def _way_ns(
        self, earlier: _Message, read: Input, layouts: Indices, gradients: Indices
    ) -> Times:
        """By mode, the strategies at its two ends and mesh. Copies on the way are only detours."""
        step, meshes, tensor = self._step, self._meshes, self._step.kinds.tensors[read.kind]
        made = earlier.layouts[:, np.newaxis]
        forward_ns = meshes.path_ns(self._sent(read.kind), made, layouts)
        ns = forward_ns * step.forward_passes
        if read.port.gradient:
            back = gradients, earlier.gradients[:, np.newaxis]
            ends = (made, layouts) if step.engine.mirrors_forward else back
            ns += meshes.path_ns(self._sent(read.kind, gradient=True), *ends)
        if read.port.kept and self._keeps_smallest:
            ways = meshes.ways_of(ACTIVATION_DIGITS)[earlier.layouts]
            is_as_small = meshes.ways[:, np.newaxis, np.newaxis] >= ways[:, np.newaxis]
            again_ns = self._again_ns(read.kind, layouts)[:, np.newaxis]
            ns += np.where(is_as_small, again_ns, np.inf).min(axis=0)
        reruns = ~0 if read.port.kept and not self._keeps_smallest else read.port.reruns
        reruns &= tensor.dropped if "held" in tensor.copies else ~0  # else it starts on the way
        ns = ns + _in_modes(reruns)[..., None, None] * forward_ns if reruns else ns[np.newaxis]
        if self._overlap.least_share(read.kind) == 1:
            return ns
        edges = [edge for to in (*tensor.copies, read.port) for edge in tensor.edges_to[to]]
        return self._overlap.of_activation(read.kind, edges, ns.astype(float)).astype(np.float32)

    @property
    def _keeps_smallest(self) -> bool:
        """Whether a recipe has activations wait in the smallest layout that it gives them."""
        step = self._step
        is_plain = step.engine.gathers_again and not step.request.allow_uneven
        return self._is_recipe and is_plain and not step.profile.keeps_gathered

    def _again_ns(self, kind: int, layouts: Indices) -> Times:
        """To each layout from one that some axes split: by those axes, the layout and mesh."""
        held = _finished_by_mask(self._meshes.axes)[..., np.newaxis]
        return np.asarray(self._meshes.path_ns(self._sent(kind), held, layouts).min(axis=0))

    def _keeping_ns(self, read: Input, layouts: Indices) -> Times:
        """It waits for the backward pass in few shards, or is gathered again from many."""
        prices = np.array([each.ns_per_byte for each in self._objectives])
        if not prices.any() or self._keeps_smallest:
            return np.zeros((), dtype=np.float32)
        held_bytes = np.multiply(read.held_bytes, self._in_flight / self._step.micro_batches)
        beyond_even = 1 / self._meshes.ways - 1 / self._meshes.devices
        worth_ns = np.outer(prices, held_bytes)[..., None] * beyond_even[:, None, None, None]
        again_ns = self._again_ns(read.kind, layouts) * self._overlap.least_share(read.kind)
        return minimum_of_sum([again_ns[:, :, None, None], worth_ns.astype(np.float32)])

    def _adding_up_ns(self, read: Input, gradients: Indices) -> Times:
        """A reader's gradient goes to the others' and is added there, wherever that is."""
        step, meshes, sent = self._step, self._meshes, self._sent(read.kind, gradient=True)
        shard_bytes = sent.whole_bytes / meshes.ways_of(ACTIVATION_DIGITS)
        tensor, places = step.kinds.tensors[read.kind], np.arange(len(shard_bytes))[:, np.newaxis]
        adding_ns = sum_of_gradients_ns(meshes.cluster.device, tensor, shard_bytes[places])
        share = 0 if step.engine.mirrors_forward else self._overlap.least_share(read.kind)
        going_ns = share * meshes.path_ns(sent, gradients, places)
        return np.asarray((going_ns + (read.share_of_sum * adding_ns).astype(np.float32)).min(0))

    def _finishing_ns(self, kind: int, layouts: Indices) -> Times:
        """A later block must finish any sum. Between two stages, that may overlap compute."""
        step, meshes = self._step, self._meshes
        may_hide = step.profile.overlaps_stages and meshes.devices < meshes.cluster.devices
        share = 0 if may_hide else self._overlap.least_share(kind)
        finished = _finished_by_mask(meshes.axes).reshape(-1, 1)
        return np.asarray(share * meshes.path_ns(self._sent(kind), layouts, finished).min(axis=0))


def _layouts(merged: Merged, position: int) -> tuple[Indices, Indices]:
    """Those of an activation and of its gradient, by strategy."""
    digits = merged.values[position], merged.gradients[position]
    return number_of(digits[0], ACTIVATION_DIGITS), number_of(digits[1], ACTIVATION_DIGITS)
