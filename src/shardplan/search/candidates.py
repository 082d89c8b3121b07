"""What the outer search runs over: a mesh, a number of stages and a number of micro-batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardplan.cost.operator_prices import pass_shares
from shardplan.cost.recipes import FOLDED, PURPOSES, Purpose, outside_experts
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import MAX_SEARCHED_AXES, Mesh, divisors, factorisations
from shardplan.request.constraints import DEGREES, Constraints, takes_chunks
from shardplan.request.recipe import ScheduleName, usual_schedule
from shardplan.search.model_sizes import ModelSizes
from shardplan.step.pipeline.schedule import PassShares, Schedule
from shardplan.step.step import Step

# Unless a count is given, the search interleaves up to this many virtual stages, and only where
# at most this many of the chunks are a layer short.
MAX_VIRTUAL_STAGES, _MOST_SHORT = 8, 4


class Candidate(NamedTuple):
    """The mesh is one stage's devices. Under a recipe, each of its axes has a purpose."""

    mesh: Mesh
    stages: int
    micro_batches: int
    purposes: tuple[Purpose, ...] | None = None

    @property
    def is_folded(self) -> bool:
        """Whether the experts are dealt out over the devices of `tp` or `cp`."""
        return any(purpose in FOLDED.values() for purpose in self.purposes or ())

    @property
    def has_whole_experts(self) -> bool:
        """Whether they are dealt out over the devices of `tp`, which would otherwise slice them."""
        return FOLDED["tp"] in (self.purposes or ())

    def degrees(self) -> dict[str, int]:
        """Under a recipe: dp, tp, cp and ep."""
        sizes, purposes, folded = dict.fromkeys(DEGREES, 1), self.purposes or (), 1
        axes = zip(purposes, outside_experts(purposes), self.mesh.sizes, strict=True)
        for purpose, outside, size in axes:
            sizes[outside] *= size
            folded *= 1 if purpose == outside else size
        return sizes | {"dp": sizes["dp"] * sizes["ep"], "ep": sizes["ep"] * folded}


class Space:
    """The candidates of one step on some devices."""

    def __init__(self, step: Step, cluster: Cluster) -> None:
        self.request, self.sizes = step.request, ModelSizes.of(step)
        self._step, self._device = step, cluster.device
        self.devices, self._per_node = cluster.devices, cluster.per_node
        self.mesh = step.request.mesh or step.pins.fine_mesh  # the only one, if there is no choice
        self._recipes: dict[Constraints, list[Candidate]] = {}  # replanning asks for them again

    def free(self) -> list[Candidate]:
        """Those of the request itself. If it fixes a recipe's flag, their axes have purposes."""
        asked = self.request.constraints
        if asked.shapes_matmuls:
            return self.recipes(asked)
        on_any_mesh = [
            Candidate(mesh, stages, count)
            for stages in self._stage_counts(asked)
            for count in self._micro_batch_counts(asked, stages, 1)
            for mesh in ([self.mesh] if self.mesh else factorisations(self.devices // stages))
        ]
        return on_any_mesh or self.recipes(asked)

    def recipes(self, asked: Constraints) -> list[Candidate]:
        """Those that a recipe can take. Four axes are tried only where nothing else is allowed."""
        if asked not in self._recipes:
            self._recipes[asked] = self._listed_recipes(asked)
        return list(self._recipes[asked])

    def _listed_recipes(self, asked: Constraints) -> list[Candidate]:
        fixed, every = asked.fixed, []
        for stages in self._stage_counts(asked):
            for candidate in self._with_folded(self._recipe_meshes(stages), asked):
                degrees = candidate.degrees()
                if all(degrees[flag] == fixed.get(flag, degrees[flag]) for flag in DEGREES):
                    counts = self._micro_batch_counts(asked, stages, degrees["dp"])
                    every += [candidate._replace(micro_batches=count) for count in counts]
        return [each for each in every if len(each.mesh.sizes) <= MAX_SEARCHED_AXES] or every

    def schedules(self, asked: Constraints, stages: int, micro_batches: int) -> list[Schedule]:
        """Those that the request and its engine allow, with the fewest chunks first."""
        if self.sizes.decodes and stages == 1 and micro_batches > 1 and asked.micro_batch == "auto":
            return []  # they would read the weights again, and have no bubble to fill
        if stages == 1:
            is_allowed = asked.virtual_stages in ("auto", 1)
            is_allowed &= asked.schedule in (None, "auto", "1f1b")
            return [Schedule(1, micro_batches)] if is_allowed else []
        interleaved = range(2, MAX_VIRTUAL_STAGES + 1)
        counts = [1, *(v for v in interleaved if -self.sizes.layers % (stages * v) <= _MOST_SHORT)]
        if asked.schedule == "dualpipe-v":
            counts = [2]
        return [
            Schedule(stages, micro_batches, count, name, self._shares)
            for count in (counts if asked.virtual_stages == "auto" else [asked.virtual_stages])
            if self.sizes.has_chunks(stages * count)
            for name in self._schedule_names(asked, count)
            if takes_chunks(name, count) and takes_micro_batches(name, stages, micro_batches)
        ]

    @cached_property
    def _shares(self) -> PassShares:
        return pass_shares(self._step, self._device)

    def _schedule_names(self, asked: Constraints, chunks: int) -> Sequence[ScheduleName]:
        if asked.schedule == "auto":
            return self.request.engine.schedule_names
        return [asked.schedule or usual_schedule(chunks)]

    def micro_batch(self, candidate: Candidate) -> int | None:
        """The sequences in one, on each replica of a recipe."""
        batch = self.sizes.batch
        return batch and -(-batch // (candidate.degrees()["dp"] * candidate.micro_batches))

    def _stage_counts(self, asked: Constraints) -> list[int]:
        """Stages with no layer, at the two ends, are tried only if their number is given."""
        most = max(1, self.sizes.layers) + (0 if asked.pp == "auto" else 2)
        counts = [count for count in divisors(self.devices, most) if asked.pp in ("auto", count)]
        return [n for n in counts if not self.mesh or n * self.mesh.devices == self.devices]

    def _micro_batch_counts(self, asked: Constraints, stages: int, dp: int) -> list[int]:
        """Those that divide a replica's share of the batch, and that some schedule takes."""
        batch, size = self.sizes.batch, asked.micro_batch
        if size is None or batch is None or batch % dp:
            counts = [] if isinstance(size, int) else [1]
        else:
            share, least = batch // dp, self.request.engine.least_micro_batch
            if size == "auto":
                small = divisors(share, math.isqrt(share))
                counts = sorted({*small, *(share // count for count in small)})
            else:
                counts = [] if share % size else [share // size]
            counts = [count for count in counts if count == 1 or batch // count >= least]
        return [count for count in counts if self.schedules(asked, stages, count)]

    def _recipe_meshes(self, stages: int) -> Iterator[Candidate]:
        """One for each choice of degrees that suits the model, with one micro-batch for now."""
        sizes, devices = self.sizes, self.devices // stages
        if mesh := self.mesh:
            every = (Candidate(mesh, stages, 1, purposes) for purposes in _purposes(mesh))
            yield from (each for each in every if not sizes.faults(**each.degrees()))
            return
        for tp in divisors(devices, devices):
            for cp in divisors(devices // tp, devices):
                dp = devices // (tp * cp)
                for ep in divisors(dp, max(1, sizes.experts)):
                    if not sizes.faults(dp, tp, cp, ep):
                        across = math.gcd(tp, sizes.kv_heads)  # then within each KV head's group
                        yield from self._laid_out(stages, dp // ep, ep, cp, across, tp // across)

    def _with_folded(self, plain: Iterable[Candidate], asked: Constraints) -> Iterator[Candidate]:
        """Each as it is, and with its experts dealt out over `tp`'s and `cp`'s devices too."""
        for candidate in plain:
            degrees = candidate.degrees()
            if asked.expert_tp in (None, "auto", degrees["tp"]):
                yield from self._over_sequence(candidate)
            widest = degrees["ep"] * degrees["tp"] * degrees["cp"]
            ep = asked.fixed.get("ep", 1 if self.sizes.decodes else widest)
            if not self.sizes.experts or ep == 1 or asked.expert_tp not in (None, "auto", 1):
                continue
            is_chosen = asked.expert_tp is not None and degrees["tp"] > 1
            if (is_chosen or degrees["dp"] % ep) and (folded := self._folded(candidate, ep)):
                yield folded

    def _over_sequence(self, candidate: Candidate) -> Iterator[Candidate]:
        """In training, an `ep` that can take all the devices of `cp` does, as in engines."""
        degrees = candidate.degrees()
        may_fold = self.sizes.experts and not self.sizes.decodes and degrees["cp"] > 1
        if not may_fold or degrees["ep"] % degrees["cp"] or self.mesh:
            yield candidate
        purposes = tuple(FOLDED[p] if p == "cp" else p for p in candidate.purposes or ())
        degrees = (folded := candidate._replace(purposes=purposes)).degrees()
        if may_fold and degrees["dp"] % degrees["ep"] == 0 and not self.sizes.faults(**degrees):
            yield folded

    def _folded(self, candidate: Candidate, ep: int) -> Candidate | None:
        """With the axes of `tp` and `cp` given to the experts, if that makes `ep` ways."""
        degrees = candidate.degrees()
        over = self.sizes.folded_over(degrees["dp"], degrees["tp"], degrees["cp"], ep)
        purposes = tuple(FOLDED[p] if p in over else p for p in candidate.purposes or ())
        folded = candidate._replace(purposes=purposes)
        if over == ("tp",) and ep < degrees["tp"] and not self.mesh:
            folded = _over_a_part(candidate, ep)
        is_as_asked = folded.is_folded and folded.degrees()["ep"] == ep
        return folded if is_as_asked and not self.sizes.faults(**folded.degrees()) else None

    def _laid_out(self, stages: int, replicas: int, *inner: int) -> Iterator[Candidate]:
        """The replicas on one axis, and on two: across nodes, and within one."""
        in_node = math.gcd(replicas, max(1, self._per_node // math.prod(inner)))
        for within in (1, in_node) if 1 < in_node < replicas else (1,):
            axes = zip((replicas // within, within, *inner), ("dp", *PURPOSES, "tp"), strict=True)
            kept = [axis for axis in axes if axis[0] > 1] or [(1, "dp")]
            if self.sizes.decodes:  # the devices that share a KV head split its context
                kept.sort(key=lambda axis: axis[1] == "cp")
            sizes, purposes = zip(*kept, strict=True)
            yield Candidate(Mesh.unnamed(sizes), stages, 1, purposes)


def _over_a_part(candidate: Candidate, ep: int) -> Candidate:
    """With the experts dealt out over the outer `ep` of the devices of `tp`."""
    axes: list[tuple[int, Purpose]] = []
    for size, purpose in zip(candidate.mesh.sizes, candidate.purposes or (), strict=True):
        dealt = math.gcd(ep, size) if purpose == "tp" else 1
        axes += [(dealt, FOLDED["tp"]), (size // dealt, purpose)]
        ep //= dealt
    sizes, purposes = zip(*(axis for axis in axes if axis[0] > 1), strict=True)
    return candidate._replace(mesh=Mesh.unnamed(sizes), purposes=purposes)


def takes_micro_batches(schedule: ScheduleName, stages: int, micro_batches: int) -> bool:
    """All but 1F1B and DualPipeV take them in groups, with one for each stage."""
    if schedule == "dualpipe-v":
        return micro_batches >= 2 * stages
    return schedule == "1f1b" or micro_batches % stages == 0


def _purposes(mesh: Mesh) -> Iterator[tuple[Purpose, ...]]:
    """An axis that is named for a purpose has it. The others take them in their usual order."""
    named = {a: p for a, name in enumerate(mesh.names) for p in PURPOSES if p == name.lower()}
    others = [axis for axis, size in enumerate(mesh.sizes) if size > 1 and axis not in named]
    left = [purpose for purpose in PURPOSES if purpose == "dp" or purpose not in named.values()]
    for chosen in itertools.combinations_with_replacement(left, len(others)):
        by_axis = named | dict(zip(others, chosen, strict=True))
        yield tuple(by_axis.get(axis, "dp") for axis in range(len(mesh.sizes)))
