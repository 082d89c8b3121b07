"""The part of a step's structure that some blocks own: a pipeline stage, or one block alone.

A block is a layer, or what comes before or after the layers. A stage takes the rows of the step's
`Places` that its blocks own, adds what crosses its boundaries, and numbers its nodes afresh.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.solver.problem import Indices, Sites, Structure, Table, UseSites
from shardplan.step.classify import numbered
from shardplan.step.keys import (
    Blocking,
    Boundary,
    CostKey,
    OnTensor,
    Overlapped,
    T,
    UseKey,
    memory_kind,
)
from shardplan.step.kinds import Edge
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.step import Step

# The blocks of a stage, as a run for each of its virtual stages.
Chunks = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """`nodes` are the step's numbers of the structure's nodes, among them a neighbour's producer.

    The last `waiting` memory tables hold the activations of the other micro-batches in flight.
    """

    nodes: Indices
    structure: Structure
    cost_keys: list[CostKey]
    use_keys: list[UseKey]
    waiting: int = 0
    turn: int = 0  # the structure's moment at which the outputs are taken

    @cached_property
    def sites(self) -> dict[CostKey, Sites]:
        """The places of each cost table."""
        return dict(zip(self.cost_keys, self.structure.costs, strict=True))

    def with_waiting(self, uses: list[Table], in_flight: float) -> list[Table]:
        """Its memory tables, given those for one micro-batch."""
        first = len(uses) - self.waiting
        return [*uses[:first], *(np.ceil(each * (in_flight - 1)) for each in uses[first:])]


class Runs(NamedTuple):
    """The runs of blocks that a stage can be, by first block and number of blocks less one."""

    stops: Indices
    counts: Indices  # of each kind of block
    kinds: Indices  # equal for equal signatures; negative if it can't be a stage
    numbers: dict[Hashable, int]  # each signature's kind


def longest_stage(blocks: int, stages: int) -> int:
    """The most blocks that the search puts in one stage: twice its even share, and two."""
    return min(blocks - stages + 1, 2 * -(-blocks // stages) + 2)


class Stages:
    """Cuts stages from a step. Stages of the same kinds of blocks are one structure."""

    def __init__(self, step: Step) -> None:
        self.step, self.blocks, self.count = step, step.blocks, len(step.blocks)
        self._kinds = np.array(step.nodes.kinds)
        self._switches = frozenset(
            k for k, key in enumerate(step.nodes.keys) if isinstance(key, str)
        )
        self._stages: dict[Hashable, Stage] = {}
        self._nodes: dict[Chunks, Indices] = {}
        self._runs: dict[int, Runs] = {}

    @cached_property
    def block_kinds(self) -> list[int]:
        """Blocks of one kind have the same tables, over nodes in the same order."""
        step = self.step
        parts: list[list[object]] = [[] for _ in step.blocks]
        for kind, block in zip(step.nodes.kinds, step.nodes.block_of, strict=True):
            parts[block].append(kind)
        for placed in step.nodes.of_tensor.values():
            first, *others = placed.blocks
            for block in (first, *others):
                parts[block].append((placed.kind, block == first))
        return numbered(map(tuple, parts))[1]

    @cached_property
    def first_of_each_kind(self) -> list[int]:
        """A block that stands for each kind."""
        return [self.block_kinds.index(kind) for kind in range(max(self.block_kinds) + 1)]

    @cached_property
    def running_counts(self) -> Indices:
        """Before each block, and after the last: how many there are of each kind."""
        kinds = np.array([-1, *self.block_kinds])
        return np.cumsum(kinds[:, np.newaxis] == np.arange(kinds.max() + 1), axis=0)

    @cached_property
    def entry_kinds(self) -> tuple[list[int], Indices]:
        """The kinds of tensor that enter blocks, and each block's among them, counted from 1."""
        kind_of = self.step.kinds.of_tensor
        distinct, numbers = numbered(kind_of[block.entry] for block in self.blocks if block.entry)
        return distinct, np.array([-1, *numbers, -1]) + 1

    def runs(self, stages: int) -> Runs:
        """Those of a pipeline with this many stages."""
        if stages not in self._runs:
            starts = np.arange(self.count)[:, np.newaxis]
            stops = starts + np.arange(1, longest_stage(self.count, stages) + 1)
            kinds, numbers = np.full(stops.shape, -1), dict[Hashable, int]()
            is_cut = np.array([*(not block.is_joined for block in self.blocks), True])
            are_cut = is_cut[starts] & is_cut[np.minimum(stops, self.count)]
            for start, length in np.argwhere((stops <= self.count) & are_cut).tolist():
                signature = self.signature((range(start, start + length + 1),))
                kinds[start, length] = numbers.setdefault(signature, len(numbers))
            stops = np.minimum(stops, self.count)
            counts = self.running_counts[stops] - self.running_counts[starts]
            self._runs[stages] = Runs(stops, counts, kinds, numbers)
        return self._runs[stages]

    def signature(self, chunks: Chunks) -> Hashable:
        """Equal for stages that can share a solution."""
        if len(chunks[0]) == self.count:
            return None
        kinds = tuple([tuple(self.block_kinds[each.start : each.stop]) for each in chunks])
        meet = len(chunks) > 1 and chunks[0].stop == chunks[1].start
        return kinds, chunks[0].start == 0, chunks[-1].stop == self.count, meet

    def stage(self, chunks: Chunks, schedule: Schedule) -> Stage:
        """The first that was asked for with this signature."""
        holds_one = chunks[-1].stop == self.count and not schedule.holds_last_chunk
        if (key := (self.signature(chunks), holds_one)) not in self._stages:
            self._stages[key] = self._cut(chunks, holds_one)
            self._nodes[chunks] = self._stages[key].nodes
        return self._stages[key]

    def nodes(self, chunks: Chunks) -> Indices:
        """The nodes of these very blocks, in the order of those of `stage(chunks)`."""
        if chunks not in self._nodes:
            blocks, step = [block for chunk in chunks for block in chunk], self.step
            shared = [
                step.nodes.of_tensor[name].copies["source"] for name in self.boundaries(chunks)
            ]
            needed = [*(self._nodes_by_block[block] for block in blocks), np.array(shared, np.intp)]
            is_whole = len(blocks) == self.count
            self._nodes[chunks] = np.arange(len(self._kinds)) if is_whole else _distinct(needed)
        return self._nodes[chunks]

    @cached_property
    def _nodes_by_block(self) -> list[Indices]:
        """Those in any place that a block owns, some of them several times."""
        places, none = self.step.places, np.zeros(0, dtype=np.intp)
        tables = [(rows, 1) for rows in places.costs.values()]
        tables += [(rows, 3) for rows in places.uses.values()]
        owners = np.concatenate([rows[:, 0].repeat(rows.shape[1] - at) for rows, at in tables])
        nodes = np.concatenate([rows[:, at:].ravel() for rows, at in tables])
        ends = np.bincount(owners, minlength=len(places.owners)).cumsum()
        by_block = [none] * self.count
        for blocks, own in zip(
            places.owners, np.split(nodes[owners.argsort()], ends), strict=False
        ):
            for block in blocks:
                by_block[block] = np.concatenate([by_block[block], own])
        return by_block

    @cached_property
    def _tensors(self) -> list[list[tuple[int, str]]]:
        step = self.step
        collected: list[list[tuple[int, str]]] = [[] for _ in step.blocks]
        for number, (name, placed) in enumerate(step.nodes.of_tensor.items()):
            for block in {step.nodes.block_of[placed.copies["source"]], *placed.blocks}:
                collected[block].append((number, name))
        return collected

    def tensors(self, blocks: Sequence[int]) -> list[str]:
        """Those that some blocks make or read, in the step's order."""
        if len(blocks) == self.count:
            return list(self.step.nodes.of_tensor)
        return [name for _, name in sorted({t for block in blocks for t in self._tensors[block]})]

    def _cut(self, chunks: Chunks, holds_one: bool = False) -> Stage:
        """With `holds_one`, no other micro-batch waits in its last chunk."""
        step, blocks = self.step, {block for chunk in chunks for block in chunk}
        if len(blocks) == self.count:
            return self._built(
                step.places.costs, list(step.places.uses.items()), moments=step.clock.moments
            )
        owned = np.array([not blocks.isdisjoint(each) for each in step.places.owners])
        costs = self._rows(step.places.costs, owned) | self._boundary_rows(chunks)
        if len(chunks) == 1 and step.profile.tp_overlap:
            costs = {self._in_one_chunk(key): rows for key, rows in costs.items()}
        uses = self._rows(step.places.uses, owned)
        if holds_one:
            earlier = blocks.difference(chunks[-1])
            owned = np.array([not earlier.isdisjoint(each) for each in step.places.owners])
        waiting = []
        for key, rows in self._rows(uses, owned).items():
            rows = rows[(rows[:, 1] <= step.clock.turn) & (step.clock.turn < rows[:, 2])]
            if len(rows) and memory_kind(key) == "activations":
                rows[:, 1:3] = 0, step.clock.backward(0) + 1
                waiting.append((key, rows))
        return self._built(costs, [*uses.items(), *waiting], len(waiting))

    def _in_one_chunk(self, key: CostKey) -> CostKey:
        """Plain 1F1B never runs one micro-batch's forward pass beside another's backward pass."""
        if not (isinstance(key, OnTensor) and isinstance(edge := key.part, Edge)):
            return key
        is_routed = self.step.routing(self.step.kinds.tensors[key.tensor])
        return OnTensor(key.tensor, Blocking(edge)) if is_routed else key

    @cached_property
    def one_of_each_kind(self) -> tuple[Stage, Indices]:
        """One block of each kind, side by side, and the kind that each node belongs to.

        A block's neighbours' choices are left free, and memory is that as the backward pass starts.
        So its least cost is a bound on what any block of its kind adds to a stage.
        """
        step, apart = self.step, len(self._kinds)
        moment = step.clock.turn + step.clock.training
        firsts = {block: kind for kind, block in enumerate(self.first_of_each_kind)}
        kinds = np.array([firsts.get(each[0], -1) for each in step.places.owners])
        costs, uses = self._rows(step.places.costs, kinds >= 0), []
        for rows in costs.values():
            rows[:, 1:] += apart * kinds[rows[:, :1]]
        for key, rows in self._rows(step.places.uses, kinds >= 0).items():
            if len(rows := rows[(rows[:, 1] <= moment) & (moment < rows[:, 2])]):
                rows[:, 1:3] = 0, 1
                rows[:, 3:] += apart * kinds[rows[:, :1]]
                uses.append((key, rows))
        built = self._built(costs, uses, moments=1)
        return built, built.nodes // apart

    @staticmethod
    def _rows(tables: dict[T, Indices], owned: NDArray[np.bool_]) -> dict[T, Indices]:
        collected = ((key, rows[owned[rows[:, 0]]]) for key, rows in tables.items())
        return {key: rows for key, rows in collected if len(rows)}

    def boundaries(self, chunks: Chunks) -> dict[str, list[Boundary]]:
        """The tensors that a stage shares with others, and how."""
        blocks = {block for chunk in chunks for block in chunk}
        collected: dict[str, list[Boundary]] = defaultdict(list)
        for chunk in chunks if len(blocks) < self.count else ():
            ends: dict[Boundary, int] = {"received": chunk.start, "sent": chunk.stop}
            for side, block in ends.items():
                is_inside = blocks.issuperset([block - 1, block])
                if (
                    block < self.count
                    and not is_inside
                    and (entry := self.step.blocks[block].entry)
                ):
                    collected[entry].append(side)
        for name, readers in self.tied.items() if len(blocks) < self.count else ():
            if not (blocks.isdisjoint(readers) or blocks.issuperset(readers)):
                collected[name].append("tied")
        return collected

    def boundary_key(self, tensor_kind: int, side: Boundary, virtual_stages: int) -> CostKey:
        """What prices a shared tensor. A stage of one chunk has nothing to do while it waits."""
        overlaps = self.step.profile.overlaps_stages and virtual_stages > 1 and side != "tied"
        return OnTensor(tensor_kind, Overlapped(side) if overlaps else side)

    def _boundary_rows(self, chunks: Chunks) -> dict[CostKey, Indices]:
        collected: dict[CostKey, list[tuple[int, int]]] = defaultdict(list)
        for name, sides in self.boundaries(chunks).items():
            placed = self.step.nodes.of_tensor[name]
            for side in sides:
                key = self.boundary_key(placed.kind, side, len(chunks))
                collected[key].append((0, placed.copies["source"]))
        return {key: np.array(rows) for key, rows in collected.items()}

    @cached_property
    def tied(self) -> dict[str, tuple[int, ...]]:
        """The trained parameters that several blocks read, with those blocks."""
        step = self.step
        collected = (
            (name, step.nodes.of_tensor[name].blocks)
            for name in step.graph.tensors
            if step.kind_of(name).is_trained
        )
        return {name: readers for name, readers in collected if len(readers) > 1}

    def _built(
        self,
        costs: dict[CostKey, Indices],
        uses: Sequence[tuple[UseKey, Indices]],
        waiting: int = 0,
        moments: int | None = None,
    ) -> Stage:
        """Without `moments`, only those at which the stage's memory changes are kept."""
        nodes = [rows[:, 1:] for rows in costs.values()] + [rows[:, 3:] for _, rows in uses]
        kept = _distinct(nodes)
        if moments == self.step.clock.moments:  # also a constant that no table mentions
            kept = np.arange(len(self._kinds))
        times = np.arange((moments or 0) + 1)
        if moments is None:
            times = _distinct([np.arange(2), *(rows[:, 1:3] for _, rows in uses)])
        structure = Structure(
            self._kinds[kept % len(self._kinds)],  # blocks side by side number past the end
            [Sites(kept.searchsorted(rows[:, 1:])) for rows in costs.values()],
            [
                UseSites(kept.searchsorted(rows[:, 3:]), *times.searchsorted(rows[:, 1:3].T))
                for _, rows in uses
            ],
            len(times) - 1,
            self._switches,
        )
        turn = int(times.searchsorted(self.step.clock.turn, "right")) - 1
        return Stage(kept, structure, list(costs), [key for key, _ in uses], waiting, turn)


def _distinct(arrays: Sequence[Indices]) -> Indices:
    """All the numbers in some arrays, in rising order."""
    return np.flatnonzero(np.bincount(np.concatenate(arrays, axis=None)))
