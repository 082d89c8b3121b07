"""What each kind of block costs at least, on all the meshes of some stages and micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from shardplan.cost.coarse.meshes import Meshes
from shardplan.cost.coarse.parameters import Objective
from shardplan.cost.coarse.sums import BlockSums, block_sums
from shardplan.cost.coarse.trees import Trees
from shardplan.cost.masks import Mask
from shardplan.cost.operator_prices import floors_ns
from shardplan.cost.overlap import Overlap
from shardplan.cost.pricing import handover_ns
from shardplan.cost.tensor_options import sent_value_bytes
from shardplan.graph.recomputation import MODES
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import Mesh, alike_mesh
from shardplan.layout.resharding import CollectiveCosts
from shardplan.search.candidates import Candidate
from shardplan.solver.problem import Table
from shardplan.step.classify import numbered
from shardplan.step.keys import Boundary
from shardplan.step.lifetimes import only_in
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND

# The prices of memory at which blocks are solved, in units of `CoarseBlocks.unit_price`.
SOLVED_PRICES = np.array([0, 0.01, 0.03, 0.09, 0.27, 0.81])
NEVER = 1e30  # stands for infinity, where 0 may multiply it
_ROUNDED_DOWN = 1 - 1e-5  # sums are in single precision
_SIDES: tuple[Boundary, ...] = ("received", "sent")


@dataclass(frozen=True, eq=False)
class CoarseBlocks:
    """Arrays are by kind of block, case, mode of recomputation and column, or broadcast to that.

    A case is a ZeRO stage under a recipe, and otherwise one of `SOLVED_PRICES`. Candidates whose
    meshes are alike share a column.
    """

    columns: dict[Candidate, int]
    passes: float
    ns: Table  # for so many passes, with the worth of any memory beyond an even share
    each_pass_ns: Table  # what every further pass adds
    unit_price: float  # in nanoseconds for each byte
    in_flight: int  # how many micro-batches' activations that price is for
    fixed_bytes: Table  # the even share of all but activations, and the least beyond it
    extra_bytes: Table
    activation_bytes: Table  # the even share of one micro-batch's
    # What a cut before each block costs a micro-batch: by side, as it blocks and as it overlaps.
    crossing_ns: tuple[Table, Table]


class BlockPricer:
    """For some stages and micro-batches. `step` is over one, and `passes` are the fewest."""

    def __init__(
        self,
        step: Step,
        cluster: Cluster,
        trees: Trees,
        mask: Mask,
        stages: int,
        passes: float,
        known: list[CoarseBlocks],
    ) -> None:
        """It adds to what is `known` from earlier searches."""
        self._step, self._cluster, self._trees, self._mask = step, cluster, trees, mask
        self._devices, self._passes = cluster.devices // stages, passes
        self._in_flight = min(stages, step.micro_batches)
        # By kind of block and of operator.
        self._counts = np.array(
            [
                np.bincount(step.kinds.of_operator[start:end], minlength=len(step.kinds.operators))
                for start, end, *_ in map(step.blocks.__getitem__, trees.stages.first_of_each_kind)
            ]
        )
        self._floors_ns = self._counts @ floors_ns(step, cluster.device, self._devices)
        stage_ns = passes * trees.stages.running_counts[-1] @ self._floors_ns / stages
        memory_bytes = min(step.request.memory_limit_bytes, cluster.device.usable_bytes)
        self._unit_price = float(stage_ns) / max(1, memory_bytes)
        if mask.is_recipe:
            self._cases = [Objective(1 / passes, 0.0, zero) for zero in zero_stages(mask)]
        else:
            prices = (SOLVED_PRICES * self._unit_price / passes).tolist()
            self._cases = [Objective(1 / passes, price, mask.zero) for price in prices]
        # A schedule with more passes adds at least the least time of a micro-batch for each.
        unpriced = [each for each in self._cases if stages > 1 and not each.ns_per_byte]
        self._objectives = self._cases + [each._replace(per_step=0.0) for each in unpriced]
        self._on_meshes = known

    @cached_property
    def on_any_mesh(self) -> CoarseBlocks:
        """In one column: each kernel's launch, and an even share of the work and the memory."""
        step, shape = self._step, (len(self._counts), len(self._objectives), len(MODES), 1)
        forward_ns = floors_ns(step, self._cluster.device, self._devices, forward=True)
        reruns = [only_in(operator.reruns) for operator in step.kinds.operators]
        ns = self._floors_ns[:, np.newaxis] + self._counts * forward_ns @ np.array(reruns)
        by_objective = np.zeros(shape) + ns[:, np.newaxis, :, np.newaxis]
        return self._blocks({}, BlockSums(by_objective, np.zeros((*shape[:2], 1))))

    def on_meshes(self, candidates: Sequence[Candidate]) -> list[CoarseBlocks]:
        """Blocks that have a column for each of these candidates between them."""
        known = self._on_meshes
        if lacking := [c for c in candidates if not any(c in each.columns for each in known)]:
            known.append(self._of_candidates(lacking))
        return [each for each in known if not each.columns.keys().isdisjoint(candidates)]

    def _of_candidates(self, candidates: Sequence[Candidate]) -> CoarseBlocks:
        step, cluster = self._step, self._cluster
        alike = partial(alike_mesh, devices=cluster.devices, per_node=cluster.per_node)
        columns, numbers = numbered(
            (mesh.sizes if purposes else alike(mesh), purposes) for mesh, *_, purposes in candidates
        )
        meshes = Meshes(cluster, [sizes for sizes, _ in columns], step.profile.doubling_seconds)
        splittings = {own: self._mask.on(own).splitting for own in {own for _, own in columns}}
        recipes = [recipe for _, purposes in columns if (recipe := splittings[purposes])]
        sums = block_sums(step, self._trees, meshes, recipes, self._objectives, self._in_flight)
        return self._blocks(dict(zip(candidates, numbers, strict=True)), sums)

    def _blocks(self, columns: dict[Candidate, int], sums: BlockSums) -> CoarseBlocks:
        step, trees, cases = self._step, self._trees, len(self._cases)
        ns = _ROUNDED_DOWN * np.minimum(sums.ns, NEVER)
        *others, last = trees.stages.block_kinds
        if last not in others:  # the training loop's own time falls to the last block
            ns[last, :cases] += (
                _ROUNDED_DOWN * step.profile.loop_seconds * NS_PER_SECOND / self._passes
            )
        whole, share = trees.whole, _ROUNDED_DOWN / self._devices
        fixed_bytes = whole.resident + whole.temporaries / step.micro_batches
        fixed_bytes = share * fixed_bytes[:, np.newaxis, :, np.newaxis]
        activation_bytes = share / step.micro_batches * whole.activations[:, None, :, None]
        if whole.loss_block is not None and self._mask.fixes_loss:
            for by_mode in (ns, fixed_bytes, activation_bytes):
                of_loss = by_mode[trees.stages.block_kinds[whole.loss_block]]
                of_loss[:] = of_loss[:, [int(step.profile.chunks_loss)]]
        return CoarseBlocks(
            columns,
            self._passes,
            self._passes * ns[:, :cases],
            ns[:, cases:],
            self._unit_price,
            self._in_flight,
            fixed_bytes,
            _ROUNDED_DOWN * sums.extra_bytes[:, :cases, np.newaxis],
            activation_bytes,
            self._crossing_ns,
        )

    @cached_property
    def _crossing_ns(self) -> tuple[Table, Table]:
        """Each device sends at least an even share of an activation, and of its gradient."""
        step, (kinds, by_block) = self._step, self._trees.stages.entry_kinds
        costs = CollectiveCosts(self._cluster, Mesh.unnamed([self._devices]))
        ns = np.zeros((len(_SIDES), 1 + len(kinds)))
        for number, tensor in enumerate((step.kinds.tensors[kind] for kind in kinds), 1):
            size = math.prod(map(int, tensor.shape)) * sent_value_bytes(step, tensor)
            sending_ns = costs.between_stages("permute", size / self._devices)
            ns[:, number] = sending_ns * np.array([1, tensor.gradient])
            ns[:, number] += [handover_ns(step, tensor, side) for side in _SIDES]
        ns, overlap = ns[:, by_block], Overlap(step, self._cluster, self._devices)
        return ns, overlap.between_chunks(ns) if step.profile.overlaps_stages else ns


def zero_stages(mask: Mask) -> list[int]:
    """Those that a recipe's mask leaves open."""
    return list(range(4)) if mask.zero is None else [mask.zero]
