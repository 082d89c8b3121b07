"""One request's step on a cluster, priced for each candidate when that is first needed."""

import copy
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from shardplan.cost.coarse.trees import Trees
from shardplan.cost.masks import Mask, Masked, Masks
from shardplan.cost.operator_prices import floors_ns
from shardplan.cost.options import Options
from shardplan.cost.pricing import Pricing
from shardplan.cost.recipes import Splitting
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.mesh import Mesh
from shardplan.layout.resharding import CollectiveCosts, TooManyLayoutsError
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.request.request import Request
from shardplan.search.candidates import Candidate, Space
from shardplan.search.coarse_blocks import BlockPricer, CoarseBlocks
from shardplan.search.solution import Solution
from shardplan.solver.exact.relaxation import Prices
from shardplan.step.micro_batches import MicroBatches
from shardplan.step.pipeline.stages import Stage, Stages
from shardplan.step.step import Step

# How many tables' entries are kept for later searches. Lists of options count as some more.
_KEPT_ENTRIES, _ENTRIES_IN_OPTIONS = 15_000_000, 250_000
# The same for a run of searches that come back to the same candidates.
_ENTRIES_FOR_MANY_SEARCHES = 120_000_000


class Tables:
    """The baselines and the free search read the same ones. The latest meshes' are kept."""

    def __init__(self, step: Step, cluster: Cluster) -> None:
        self.step, self.cluster = step, cluster
        self.stages, self.space = Stages(step), Space(step, cluster)
        self.too_large: set[Mesh] = set()
        self._steps = MicroBatches(step, self.stages)
        self._kept: dict[tuple[Mesh, int, Splitting | None], Masks] = {}
        self._room = _KEPT_ENTRIES
        self.coarse: dict[Hashable, list[CoarseBlocks]] = {}
        self._least_ns: dict[tuple[int, int], int] = {}
        self.memory_prices: dict[Stage, Prices] = {}  # each stage's last ones in a free search
        self._borrowed: dict[Mesh, CollectiveCosts] = {}

    def under(self, request: Request) -> "Tables":
        """The same tables, for a request that differs only in its limits."""
        other = copy.copy(self)
        other.step = replace(self.step, request=request)
        return other

    def repriced(self, request: Request) -> "Tables":
        """New tables, for a request whose step has this one's structure."""
        other = Tables(replace(self.step, request=request), self.cluster)
        other.stages = self.stages
        other.borrow_paths(self)
        return other

    def for_many_searches(self) -> "Tables":
        """A copy that keeps more, and frees it when it goes."""
        other = copy.copy(self)
        other._kept, other._room = dict(self._kept), _ENTRIES_FOR_MANY_SEARCHES
        return other

    def borrow_paths(self, other: "Tables") -> None:
        """Paths between layouts depend only on the collectives' prices and on a tensor's shape."""
        prices = self.cluster, self.step.profile.doubling_seconds
        if (other.cluster, other.step.profile.doubling_seconds) == prices:
            self._borrowed = other._collective_costs()

    @cached_property
    def trees(self) -> Trees:
        """Its blocks, as coarse bounds see them."""
        return Trees(self.step, self.stages, self.cluster)

    def block_pricer(self, candidate: Candidate, mask: Mask, passes: float) -> BlockPricer:
        """For all that have its stages and micro-batches. `passes` are their fewest."""
        if mask.splitting and mask.is_recipe:  # all families of recipes share their blocks
            mask = Mask(replace(mask.splitting, sequence_parallel=None), self.step.request.zero)
        _, stages, micro_batches, _ = candidate
        known = self.coarse.setdefault((mask, stages, micro_batches, passes), [])
        step = self._steps[micro_batches]
        return BlockPricer(step, self.cluster, self.trees, mask, stages, passes, known)

    def least_ns(self, micro_batches: int, stages: int) -> int:
        """What no mesh beats for one micro-batch, as a mean over the stages."""
        if (key := (micro_batches, stages)) not in self._least_ns:
            step, cluster = self._steps[micro_batches], self.cluster
            floors = floors_ns(step, cluster.device, cluster.devices // stages)
            self._least_ns[key] = sum(floors[kind] for kind in step.kinds.of_operator) // stages
        return self._least_ns[key]

    @cached_property
    def least_bytes(self) -> int:
        """An even share of the weights, their state and the caches."""
        total = 0.0
        for tensor in map(self.step.kind_of, self.step.nodes.of_tensor):
            if storage := tensor.storage:
                total += math.prod(tensor.shape) * storage.device_bytes
            elif tensor.cache:
                total += math.prod(tensor.shape) * element_bytes(tensor.dtype)
        return int(total // self.cluster.devices)

    def host_bytes(self, solution: Solution) -> int:
        """What a plan keeps in each node's main memory, at worst."""
        if not solution.pricing.step.request.offload:
            return 0
        peaks = []
        for number, (chunks, point) in enumerate(zip(solution.cuts, solution.points, strict=True)):
            stage = self.stages.stage(chunks, solution.schedule)
            uses = list(map(solution.pricing.host_use, stage.use_keys))
            uses = stage.with_waiting(uses, solution.schedule.in_flight(number))
            pairs = zip(stage.structure.uses, uses, strict=True)
            held = [sites.entries(table, point.choices) for sites, table in pairs]
            peaks.append(int(stage.structure.profile(held).max()))
        return max(peaks) * self.cluster.in_a_node

    def fits_host(self, solution: Solution) -> bool:
        """Whether main memory has room for what a plan offloads."""
        return self.host_bytes(solution) <= self.step.request.host_limit_on(self.cluster)

    def masked(self, candidate: Candidate, mask: Mask) -> Masked | None:
        """None if the mask leaves some node no option, or the mesh has too many layouts."""
        if (mesh := candidate.mesh) in self.too_large:
            return None
        try:
            masked = self._masks(candidate, mask).masked(mask)
        except TooManyLayoutsError:
            if self.space.mesh:
                raise
            self.too_large.add(mesh)
            return None
        while len(self._kept) > 1 and self._kept_entries() > self._room:
            del self._kept[next(iter(self._kept))]
        return masked

    def pricing(self, candidate: Candidate, mask: Mask) -> Pricing:
        """That of the solutions that are found under a mask."""
        return self._masks(candidate, mask).pricing

    def forget(self, mesh: Mesh) -> None:
        """Free a mesh's tables, but for recipes' small ones."""
        for key in [key for key in self._kept if key[0] == mesh and key[2] is None]:
            del self._kept[key]

    def _masks(self, candidate: Candidate, mask: Mask) -> Masks:
        """The last used are kept the longest."""
        key = candidate.mesh, candidate.micro_batches, self._kept_to(mask)
        self._kept[key] = self._kept.pop(key) if key in self._kept else self._priced(*key)
        return self._kept[key]

    def _kept_to(self, mask: Mask) -> Splitting | None:
        """The recipe whose few options will do. Pins or a runtime's limits may call for others."""
        request = self.step.request
        is_plain = not request.pins and isinstance(request.target, RecipeEngine | None)
        if not (mask.splitting and mask.is_recipe and is_plain):
            return None
        return replace(mask.splitting, sequence_parallel=None)

    def _collective_costs(self) -> dict[Mesh, CollectiveCosts]:
        """Those of the kept meshes. Each serves any number of micro-batches."""
        return {mesh: m.pricing.options.collective_costs for (mesh, *_), m in self._kept.items()}

    def _kept_entries(self) -> int:
        priced = (2 * masks.pricing.entries + _ENTRIES_IN_OPTIONS for masks in self._kept.values())
        return sum(costs.entries for costs in self._collective_costs().values()) + sum(priced)

    def _priced(self, mesh: Mesh, micro_batches: int, recipe: Splitting | None) -> Masks:
        costs = self._collective_costs().get(mesh) or self._borrowed.pop(mesh, None)
        costs = costs or CollectiveCosts(self.cluster, mesh, self.step.profile.doubling_seconds)
        return Masks(Pricing(Options(self._steps[micro_batches], costs, recipe)))
