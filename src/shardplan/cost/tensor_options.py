"""The layouts that each copy of a tensor can take, and the redistributions between them.

`step/kinds.py` defines copies and edges. A reader's or a producer's copy has one option for each of
that operator's strategies. The others choose among the layouts that those operators use: any other
layout would only be a detour.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.cost.operator_options import OperatorOptions
from shardplan.hardware.dtypes import element_bytes
from shardplan.layout.arrangements import arrangements, plain_slots
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout
from shardplan.layout.resharding import CollectiveCosts, Indices, Move, Resharding, Table
from shardplan.layout.storage import Stored, storage_options
from shardplan.request.precision import MATMUL_FORMATS, Storage
from shardplan.step.kinds import Copy, Edge, RedistributionKind, TensorKind
from shardplan.step.step import Step


class CopyOptions(NamedTuple):
    """For each option of a copy: how the value lies there, and how its gradient does.

    For a parameter's source, the gradient ends as the optimiser's state lies.
    """

    values: list[Layout]
    gradients: list[Layout]


@dataclass(frozen=True)
class Redistribution:
    """Where one starts and ends, under each pair of options of an edge's two copies.

    `sources` and `targets` are numbers of layouts in `paths`. They broadcast to a table of the
    earlier copy's options by the later one's.
    """

    paths: Resharding
    sources: Indices
    targets: Indices
    joining: bool = False  # the value becomes one term of a sum at the target
    mirrored: bool = False  # it runs from the target to the source, with each step's transpose
    then: "Redistribution | None" = None

    def ns(self) -> Table:
        """The time under each pair of options."""
        if self.joining:
            return self.paths.joining_ns(self.sources.ravel(), self.targets.ravel()).T
        table = self.paths.ns(self.sources, self.targets)
        return table + self.then.ns() if self.then else table

    def moves(self, earlier: int, later: int) -> list[Move]:
        """The steps under one pair of options."""
        source, target = (
            int(ends[earlier % len(ends), later % ends.shape[1]])
            for ends in (self.sources, self.targets)
        )
        path = self.paths.path(source, target, joining=self.joining)
        path = [move.mirrored() for move in reversed(path)] if self.mirrored else path
        return path + self.then.moves(earlier, later) if self.then else path


class TensorOptions:
    """`copies` has the options of each copy, and `stored` those of a parameter's source in full."""

    def __init__(
        self,
        kind: TensorKind,
        operators: list[OperatorOptions],
        collective_costs: CollectiveCosts,
        step: Step,
        confined: bool,
    ) -> None:
        """`confined` limits its paths, as in `CollectiveCosts.resharding`."""
        bucket_bytes = step.pools.bucket_bytes if kind.storage else 0.0
        collective_costs = collective_costs.sending(bucket_bytes, step.routing(kind))
        self.kind, self._step, self._confined = kind, step, confined
        self._collective_costs, self._mesh_sizes = collective_costs, collective_costs.mesh.sizes
        producer = kind.producer and step.kinds.operators[kind.producer.operator].info
        self._steps = step.engine.resharding_steps(kind.shape, producer or None, self._mesh_sizes)
        self._numbers: dict[tuple[Copy, bool], Indices] = {}
        self._accumulators: dict[Copy, Indices] = {}

        self.copies: dict[Copy, CopyOptions] = {}
        for port in kind.readers:
            reader = operators[port.operator]
            gradients = reader.gradients.get(port.position, [])
            self.copies[port] = CopyOptions(reader.inputs[port.position], gradients)
        produced: list[Layout] = []
        if kind.producer:
            produced = operators[kind.producer.operator].outputs[kind.producer.position]
        self._operators = operators
        self._used = self._layouts_at_ends(lambda options: options)
        # A recipe's paths may pass through the same places as any other's.
        every = self._layouts_at_ends(lambda own: own.without_recipe if own.splits_inside else own)
        self._slots = collective_costs.slots(kind.shape, every)
        self.stored = self._storage_options(kind.storage) if kind.storage else []
        self.copies["source"] = self._source_options(produced)
        if "held" in kind.copies:
            self.copies["held"] = CopyOptions(self.resting, self.resting)
        if "shared" in kind.copies:
            self.copies["shared"] = self._shared_options()

    def _layouts_at_ends(self, of: Callable[[OperatorOptions], OperatorOptions]) -> list[Layout]:
        """Those that its readers and its producer use, among these options of theirs."""
        ends = [of(self._operators[p.operator]).inputs[p.position] for p in self.kind.readers]
        if port := self.kind.producer:
            ends.append(of(self._operators[port.operator]).outputs[port.position])
        return list(dict.fromkeys(itertools.chain(*ends)))

    def _storage_options(self, storage: Storage) -> list[Stored]:
        shape, sizes = self.kind.shape, self._mesh_sizes
        if self.kind.looked_up:  # a sparse table never moves
            options = [Stored(layout, layout, layout) for layout in self._used]
        else:
            readers = [self._operators[port.operator].is_a_recipes for port in self.kind.readers]
            options = storage_options(
                shape,
                self._used,
                self.values,
                sizes,
                self.kind.gradient,
                as_read=any(readers) and all(readers),
            )
        options = [way for way in options if storage.keeps_groups(shape, way.weights, sizes)]
        if self._step.decodes:  # a tie goes to the first, and the caches can use what that frees
            options.sort(key=lambda way: way.weights.count(REPLICATED))
        return options

    def _source_options(self, produced: list[Layout]) -> CopyOptions:
        kind = self.kind
        if kind.storage:
            return CopyOptions([s.weights for s in self.stored], [s.state for s in self.stored])
        if kind.producer:
            return CopyOptions(produced, [layout.finished() for layout in produced])
        if kind.cache or self._confined:
            arrivals = self.resting
        elif kind.held_whole:
            arrivals = [Layout.replicated(len(self._mesh_sizes))]
        else:  # the caller can pass an input in any layout
            slots = plain_slots(kind.shape, self._step.request.allow_uneven)
            every = arrangements(kind.shape, slots, self._mesh_sizes)
            arrivals = list(dict.fromkeys([*self.resting, *every]))
        return CopyOptions(arrivals, arrivals)

    def _shared_options(self) -> CopyOptions:
        """Gradients may also be added as a reader leaves them, so that one reduction serves all.

        Under a recipe, that is as any strategy leaves them that reads one of the recipe's layouts.
        """
        pairs, used = dict.fromkeys(zip(self.resting, self.resting, strict=True)), set(self._used)
        used.update(self.resting)
        for port in () if self._step.engine.mirrors_forward else self.kind.readers:
            reader = self._operators[port.operator].without_recipe
            ends = reader.inputs[port.position], reader.gradients.get(port.position, [])
            pairs.update((pair, None) for pair in zip(*ends, strict=False) if pair[0] in used)
        return CopyOptions(*map(list, zip(*pairs, strict=True)))

    @cached_property
    def resting(self) -> list[Layout]:
        """The layouts that its producer or a reader uses, with no partial sum, most split first."""
        return self._at_rest(self._used)

    @cached_property
    def crossing(self) -> Indices:
        """Those in which it may cross between stages: the same, but whatever the recipe."""
        every = self._layouts_at_ends(lambda options: options.without_recipe)
        return self.values.numbers(self._at_rest(every))

    def _at_rest(self, used: list[Layout]) -> list[Layout]:
        layouts = list(dict.fromkeys(map(Layout.finished, used)))
        pieces = self.values.pieces[self.values.numbers(layouts)].prod(axis=1)
        return [layouts[index] for index in (-pieces).argsort(kind="stable").tolist()]

    def _paths(self, element_size: float) -> Resharding:
        kind = self.kind
        uneven = self._step.request.allow_uneven or kind.storage is not None or kind.cache
        return self._collective_costs.resharding(
            kind.shape, self._used, element_size, uneven, self._steps, self._confined, self._slots
        )

    @cached_property
    def values(self) -> Resharding:
        """The paths of the tensor's values."""
        return self._paths(sent_value_bytes(self._step, self.kind))

    @cached_property
    def gradients(self) -> Resharding:
        """The paths of its gradient."""
        return self._paths(sent_gradient_bytes(self._step, self.kind))

    def numbers(self, copy: Copy, *, gradient: bool = False) -> Indices:
        """The number of each option's layout. A tensor's paths all number its layouts alike."""
        if (copy, gradient) not in self._numbers:
            options = self.copies[copy]
            layouts = options.gradients if gradient else options.values
            self._numbers[copy, gradient] = self.values.numbers(layouts)
        return self._numbers[copy, gradient]

    def elements(self, copy: Copy, *, gradient: bool = False) -> Table:
        """How many one device holds of a copy, or of its gradient, under each option."""
        return self.values.shard_elements[self.numbers(copy, gradient=gradient)]

    def gradient_bytes(self, copy: Copy) -> Table:
        """One device's shard of a copy's gradient, under each option."""
        return self.gradients.shard_bytes[self.numbers(copy, gradient=True)]

    def gradient_buffers(self, copy: Copy) -> Indices:
        """The layout of the buffer that holds a copy's gradient, partial or not."""
        if copy == "source" and self.stored:
            return self.values.numbers(option.gradient for option in self.stored)
        return self.values.numbers(layout.finished() for layout in self.copies[copy].gradients)

    def redistributions(self, edge: Edge) -> dict[RedistributionKind, Redistribution]:
        """Those that run along an edge in this step."""
        kinds = self._step.redistributions(self.kind, edge)
        return {kind: self.redistribution(kind, edge.earlier, edge.later) for kind in kinds}

    def redistribution(
        self, kind: RedistributionKind, earlier: Copy, later: Copy
    ) -> Redistribution:
        """One of those between two copies."""
        if kind in ("forward", "again"):
            sources, targets = self.numbers(earlier), self.numbers(later)
            return Redistribution(self.values, sources[:, None], targets[None])
        targets = self.numbers(earlier, gradient=True)[:, None]
        if kind == "update":
            assert self.kind.storage
            paths = self._paths(self.kind.storage.weight_bytes)
            return Redistribution(paths, targets, self.numbers(earlier)[:, None])
        if kind == "gradient" and self._step.engine.mirrors_forward:
            return self._mirrored(earlier, later)
        sources = self.numbers(later, gradient=True)[None]
        if not (self._step.reduces_once and self.stored and earlier == "source"):
            return Redistribution(self.gradients, sources, targets, joining=earlier == "shared")
        if kind == "reduce":
            return Redistribution(self.gradients, self._accumulator(later), targets)
        return Redistribution(self.gradients, sources, self._accumulator(later))

    def _accumulator(self, later: Copy) -> Indices:
        """Where a parameter's gradient waits between micro-batches, for each pair of options.

        It lies as its buffer does, and stays a partial sum on the axes where that is replicated.
        """
        if later not in self._accumulators:
            partial_axes = [layout.axes_with(PARTIAL) for layout in self.copies[later].gradients]
            buffers: dict[Layout, int] = {}
            rows = [buffers.setdefault(option.gradient, len(buffers)) for option in self.stored]
            columns = {
                axes: self.values.numbers(_left_partial(buffer, axes) for buffer in buffers)
                for axes in set(partial_axes)
            }
            table = np.stack([columns[axes] for axes in partial_axes], axis=1)
            self._accumulators[later] = table.take(rows, axis=0)
        return self._accumulators[later]

    def _mirrored(self, earlier: Copy, later: Copy) -> Redistribution:
        """Back along the value's own path. A parameter's replicas then add up their gradients."""
        paths, values, then = self.gradients, self.numbers(earlier)[:, None], None
        if earlier == "source" and self.stored:
            states, axes = (
                self.numbers(earlier, gradient=True)[:, None],
                self._collective_costs.active,
            )
            terms = paths.numbers(_left_partial(option.state, axes) for option in self.stored)
            summed = Redistribution(paths, terms[:, None], states)
            then = Redistribution(paths, states, values, mirrored=True, then=summed)
        return Redistribution(paths, values, self.numbers(later)[None], mirrored=True, then=then)


def sent_value_bytes(step: Step, tensor: TensorKind) -> float:
    """For each element. A value is cast to any narrower type before it travels."""
    element_size: float = element_bytes(tensor.dtype)
    is_cast = {step.kinds.operators[reader.operator].fp8 for reader in tensor.readers} == {True}
    if is_cast and (narrow := step.profile.matmul_format) and not step.routing(tensor):
        element_size = MATMUL_FORMATS[narrow]
    return min(element_size, tensor.storage.weight_bytes) if tensor.storage else element_size


def sent_gradient_bytes(step: Step, tensor: TensorKind) -> float:
    """For each element."""
    if tensor.storage and tensor.storage.gradients and not step.engine.sends_narrow_gradients:
        return element_bytes(tensor.storage.gradients)
    return element_bytes(tensor.dtype)


def _left_partial(layout: Layout, axes: tuple[int, ...]) -> Layout:
    return layout.with_axes([axis for axis in axes if layout[axis] == REPLICATED], PARTIAL)
