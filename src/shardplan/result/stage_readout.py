"""What the choices of one pipeline stage mean: its collectives, its time and its memory."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from functools import cache, cached_property
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from shardplan.cost.pricing import boundary_ns
from shardplan.cost.updates import whole_matrix_gather
from shardplan.graph.recomputation import MODES, Mode, Modes
from shardplan.hardware.collectives import CollectiveKind
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import Move
from shardplan.result.record import OperatorLayouts, Phase, StageLayouts
from shardplan.search.solution import Solution
from shardplan.solver.problem import Table
from shardplan.step.keys import Boundary, CostKey, Extra, OnTensor, memory_kind
from shardplan.step.kinds import Edge, RedistributionKind
from shardplan.step.lifetimes import MemoryKind
from shardplan.step.nodes import PlacedEdge
from shardplan.step.pipeline.stages import Stages

EdgeMoves = dict[RedistributionKind, tuple[Move, ...]]
TimeKind = Literal["compute", "recomputation", "communication", "optimizer", "offloading"]

_COLLECTIVES = get_args(CollectiveKind)
_PHASES: dict[RedistributionKind, Phase] = {
    "forward": "forward",
    "again": "backward",
    "gradient": "backward",
    "reduce": "backward",
    "update": "update",
}


class Collective(NamedTuple):
    """One run of it. One with no axes is between two stages."""

    phase: Phase
    tensor: str
    kind: CollectiveKind
    axes: tuple[int, ...]
    buffer_bytes: int
    ns: int
    ends: tuple[Layout, ...] = ()  # the two layouts, if it is a step between them


class StageReadout:
    """Reads one stage's choices out of the tables that priced them.

    `choices` is by the step's numbers of nodes, and means nothing for those of other stages.
    """

    def __init__(self, solution: Solution, stages: Stages, number: int) -> None:
        self._pricing, self._step = solution.pricing, solution.pricing.step
        self._options, self._stages = solution.pricing.options, stages
        self.chunks, self._point = solution.cuts[number], solution.points[number]
        self._micro_batches = solution.schedule.micro_batches
        self.in_flight = solution.schedule.in_flight(number)
        # Its solution may be that of one like it.
        self._stage = stages.stage(self.chunks, solution.schedule)
        self.blocks = [block for chunk in self.chunks for block in chunk]
        self._blocks = set(self.blocks)
        choices = np.zeros(len(self._step.nodes.kinds), dtype=np.intp)
        choices[stages.nodes(self.chunks)] = self._point.choices
        self.choices: list[int] = choices.tolist()
        self._moves: dict[tuple[int, Edge, int, int], EdgeMoves] = {}

    def input_bytes(self, kind: int, choice: int, position: int) -> float:
        """A device's part of one input of an operator, for one micro-batch."""
        shard = self._options.operators[kind].shards.shard
        return float(np.asarray(shard.input_bytes[position])[choice])

    @cached_property
    def tensors(self) -> list[str]:
        """Those that it makes or reads, in the step's order."""
        return self._stages.tensors(self.blocks)

    def operators(self) -> Iterator[tuple[int, str, int, int]]:
        """Each one's block, name, kind and strategy."""
        step = self._step
        for block in self.blocks:
            for index in range(step.blocks[block].start, step.blocks[block].end):
                choice = self.choices[step.nodes.of_operator[index]]
                yield block, step.graph.nodes[index].name, step.kinds.of_operator[index], choice

    def mode(self, block: int) -> Mode:
        """How much of a block is recomputed."""
        switch = self._step.nodes.layer_switches.get(block)
        return "none" if switch is None else MODES[self.choices[switch]]

    def is_in(self, modes: Modes, block: int) -> bool:
        """Whether a block's mode is one of these."""
        return bool(modes and modes >> MODES.index(self.mode(block)) & 1)

    @property
    def chunks_loss(self) -> bool:
        """Whether it has the loss, and computes it in chunks."""
        switch = self._step.nodes.loss_switch
        return switch is not None and self.owns(switch) and bool(self.choices[switch])

    def owns(self, node: int) -> bool:
        """Whether a decision is this stage's."""
        return self._step.nodes.block_of[node] in self._blocks

    def _reads(self, name: str) -> bool:
        return not self._blocks.isdisjoint(self._step.nodes.of_tensor[name].blocks)

    def layouts(self) -> StageLayouts:
        """Every choice, as a plan file keeps it."""
        text = cache(Layout.__str__)
        operators = {
            name: OperatorLayouts(
                inputs=[text(each[choice]) for each in self._options.operators[kind].inputs],
                outputs=[text(each[choice]) for each in self._options.operators[kind].outputs],
            )
            for _, name, kind, choice in self.operators()
        }
        tensors = {
            name: {copy: text(each) for copy, each in self.copies(name).items()}
            for name in self.tensors
        }
        blocks = [(chunk.start, chunk.stop) for chunk in self.chunks]
        return StageLayouts(operators=operators, tensors=tensors, blocks=blocks)

    def source(self, name: str) -> Layout:
        """How a tensor is stored, arrives or is produced."""
        placed = self._step.nodes.of_tensor[name]
        tensor = self._options.tensors[placed.kind]
        return tensor.copies["source"].values[self.choices[placed.copies["source"]]]

    def copies(self, name: str) -> dict[str, Layout]:
        """A tensor's layout at each copy, and its gradient's where that is a choice."""
        if len(self.blocks) < self._stages.count and not self._reads(name):
            return {"source": self.source(name)}
        placed = self._step.nodes.of_tensor[name]
        tensor, choices = self._options.tensors[placed.kind], self.choices
        layouts = {
            str(copy): tensor.copies[copy].values[choices[node]]
            for copy, node in placed.copies.items()
        }
        if tensor.kind.gradient and "shared" in layouts:
            shared = choices[placed.copies["shared"]]
            layouts["shared_gradient"] = tensor.copies["shared"].gradients[shared]
        if tensor.kind.gradient and tensor.stored:
            _, layouts["gradient"], layouts["state"] = tensor.stored[
                choices[placed.copies["source"]]
            ]
        for port, node in placed.readers[-1:]:
            if self._step.kinds.operators[port.operator].ends_graph and self.owns(node):
                layouts["output"] = tensor.copies[port].values[choices[node]]
        return layouts

    def edges(self, name: str) -> list[PlacedEdge]:
        """Those of a tensor that lead to this stage's readers."""
        is_read = len(self.blocks) == self._stages.count or self._reads(name)
        every = self._step.nodes.of_tensor[name].edges if is_read else ()
        return [each for each in every if isinstance(each.edge.later, str) or self.owns(each.later)]

    def moves(self, kind: int, placed: PlacedEdge) -> EdgeMoves:
        """The steps of each redistribution along an edge of a kind of tensor."""
        ends = self.choices[placed.earlier], self.choices[placed.later]
        if (key := (kind, placed.edge, *ends)) not in self._moves:
            along = self._options.tensors[kind].redistributions(placed.edge)
            self._moves[key] = {name: tuple(along[name].moves(*ends)) for name in along}
        return self._moves[key]

    @cached_property
    def runs(self) -> Counter[Collective]:
        """How often each collective runs in a step, in the order of the tensors."""
        inside = {name: rest for _, name, *rest in self.operators()}
        blocks = {name: block for block, name, *_ in self.operators()}
        sides = self._stages.boundaries(self.chunks)
        runs: Counter[Collective] = Counter()
        for name in self.tensors:
            within = [*self._exchanges(name, blocks[name], *inside[name])] if name in inside else []
            for side in sides.get(name, ()):
                within += self._crossing(name, side)
            for run, count in (*within, *self._redistributions(name), *self._for_update(name)):
                runs[run] += count
        return runs

    def _redistributions(self, name: str) -> Iterator[tuple[Collective, int]]:
        step, placed = self._step, self._step.nodes.of_tensor[name]
        for placed_edge in self.edges(name):
            edge, moves = placed_edge.edge, self.moves(placed.kind, placed_edge)
            for kind in moves:
                count = 1 if kind in step.engine.once_a_step else self._micro_batches
                count *= step.forward_passes if kind == "forward" else 1
                yield from ((run, count) for run in _runs(_PHASES[kind], name, moves[kind]))
            block = step.nodes.recomputed_with(placed, placed_edge) if edge.reruns else 0
            if self.is_in(step.modes_that_repeat(step.kind_of(name), edge), block):
                again = _runs("backward", name, moves["forward"])
                yield from ((run, self._micro_batches) for run in again)

    def _for_update(self, name: str) -> Iterator[tuple[Collective, int]]:
        placed, storage = self._step.nodes.of_tensor[name], self._step.kind_of(name).storage
        if storage and storage.updates_whole:
            each = whole_matrix_gather(self._options, self._options.tensors[placed.kind])
            if each.runs[at := self.choices[placed.copies["source"]]]:
                size, ns = int(each.buffer_bytes[at]), int(each.ns[at])
                axes = self._options.collective_costs.axes_of(int(each.axes[at]))
                yield Collective("update", name, each.kind, axes, size, ns), 1

    def _exchanges(
        self, name: str, block: int, kind: int, at: int
    ) -> Iterator[tuple[Collective, int]]:
        """The collectives inside an operator, under the name of its result."""
        for each in self._pricing.operators[kind].exchanges:
            if count := int(each.runs[at]) * self._micro_batches:
                size, ns = int(each.buffer_bytes[at]), int(each.ns[at])
                axes = self._options.collective_costs.axes_of(int(each.axes[at]))
                run = Collective("backward", name, each.kind, axes, size, ns)
                if not each.backward:
                    yield run._replace(phase="forward"), count
                if each.backward or self.is_in(self._step.kinds.operators[kind].reruns, block):
                    yield run, count

    def _crossing(self, name: str, side: Boundary) -> Iterator[tuple[Collective, int]]:
        """A stage lists what it receives from another, and its own steps to and from that."""
        placed, collective_costs = self._step.nodes.of_tensor[name], self._options.collective_costs
        tensor = self._options.tensors[placed.kind]
        choice = self.choices[placed.copies["source"]]
        made, back = (
            int(tensor.numbers("source", gradient=each)[choice]) for each in (False, True)
        )
        if side == "tied":
            size = tensor.gradients.shard_bytes[back]
            ns = collective_costs.between_stages("all_reduce", size)
            yield Collective("backward", name, "all_reduce", (), int(size), int(ns)), 1
            return
        cheapest = boundary_ns(tensor, collective_costs, side)[choice].argmin()
        between = int(tensor.crossing[cheapest])
        size = tensor.values.shard_bytes[between]
        ns = collective_costs.between_stages("permute", size)
        crossing = Collective("forward", name, "permute", (), int(size), int(ns))
        if side == "sent":
            forward = _runs("forward", name, tensor.values.path(made, between))
            returning = _runs("backward", name, tensor.gradients.path(between, back))
            backward = [crossing._replace(phase="backward"), *returning]
        else:
            forward = [crossing, *_runs("forward", name, tensor.values.path(between, back))]
            backward = _runs("backward", name, tensor.gradients.path(back, between))
        for run in forward + backward * tensor.kind.gradient:
            yield run, self._micro_batches

    def totals(self) -> Iterator[tuple[CostKey, int, int]]:
        """For each table, its nanoseconds in all the micro-batches, and those once a step."""
        for key in self._stage.cost_keys:
            repeated, once = self._pricing.cost(key)
            once = self._total(key, np.broadcast_to(once, repeated.shape)) if np.any(once) else 0
            yield key, self._total(key, repeated) * self._micro_batches, once

    def _total(self, key: CostKey, table: Table) -> int:
        return int(self._stage.sites[key].entries(table, self._point.choices).sum())

    def ns_by_kind(self) -> dict[TimeKind, int]:
        """The time that it is busy in a step."""
        ns: dict[TimeKind, int] = dict.fromkeys(get_args(TimeKind), 0)
        for key, repeated_ns, once_ns in self.totals():
            work_ns = 0  # all of a table's time that isn't communication
            if isinstance(key, int):  # what comes once a step is the training loop's
                table = self._pricing.operators[key].compute_ns
                ns["compute"] += (work_ns := self._total(key, table) * self._micro_batches)
                ns["optimizer" if self._step.clock.training else "compute"] += once_ns
                work_ns += once_ns
            elif isinstance(key, Extra):
                table = self._pricing.operators[key.operator].extra_compute_ns
                work_ns = self._total(key, table) * self._micro_batches
                reruns = self._step.kinds.operators[key.operator].reruns
                ns["recomputation" if reruns else "compute"] += work_ns
            elif key.part == "host":
                ns["offloading"] += (work_ns := repeated_ns + once_ns)
            elif key.part in ("source", "shared"):
                work_ns = repeated_ns + once_ns
                ns["compute"] += repeated_ns
                ns["optimizer"] += once_ns
            ns["communication"] += repeated_ns + once_ns - work_ns
        return ns

    def memory_profile(self) -> dict[str, Table]:
        """The bytes of each kind, at every moment."""
        kinds = list(map(memory_kind, self._stage.use_keys))
        return {
            kind: self._profile([own == kind for own in kinds])
            for kind in get_args(MemoryKind)
            if kind != "kv_cache" or self._step.decodes
        }

    def parameter_profile(self) -> Table:
        """The same for all that parameters hold, gathered and cast copies too."""
        tensors, keys = self._step.kinds.tensors, self._stage.use_keys
        return self._profile(
            [isinstance(k, OnTensor) and bool(tensors[k.tensor].storage) for k in keys]
        )

    def parameter_elements(self) -> int:
        """How many weights a device stores, whatever their type."""
        stored = (name for name in self.tensors if self._step.kind_of(name).storage)
        sizes = self._options.mesh.sizes
        return sum(
            math.prod(self.source(name).shard_shape(self._step.kind_of(name).shape, sizes))
            for name in stored
        )

    def activation_profile(self, without: Container[int]) -> Table:
        """The same for the tensors that are neither parameters nor caches, less some tensors."""
        tensors, keys = self._step.kinds.tensors, self._stage.use_keys
        passing = {
            number
            for number, kind in enumerate(tensors)
            if not (kind.storage or kind.cache or number in without)
        }
        return self._profile([isinstance(k, OnTensor) and k.tensor in passing for k in keys])

    def _profile(self, counted: list[bool]) -> Table:
        lengths = list(map(len, self._held))
        held = np.concatenate([np.zeros(0), *self._held]) * np.repeat(counted, lengths)
        return self._stage.structure.profile([held])

    @cached_property
    def _held(self) -> list[Table]:
        stage = self._stage
        tables = stage.with_waiting(list(map(self._pricing.use, stage.use_keys)), self.in_flight)
        pairs = zip(stage.structure.uses, tables, strict=True)
        return [sites.entries(table, self._point.choices) for sites, table in pairs]

    @property
    def turn(self) -> int | None:
        """The moment of the profile between the two passes, if there is a backward one."""
        return self._stage.turn if self._step.clock.training else None

    def memory_bytes_by_kind(self) -> dict[str, int]:
        """At the worst moment."""
        moment = self._point.profile.argmax()
        return {kind: int(own[moment]) for kind, own in self.memory_profile().items()}


def _runs(phase: Phase, name: str, moves: tuple[Move, ...] | list[Move]) -> list[Collective]:
    return [
        Collective(
            phase,
            name,
            cast(CollectiveKind, move.kind),
            move.axes,
            move.buffer_bytes,
            move.ns,
            (move.source, move.target),
        )
        for move in moves
        if move.kind in _COLLECTIVES
    ]
