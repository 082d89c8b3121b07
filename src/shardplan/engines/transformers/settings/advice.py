"""Which few settings to change so that a run fits, or is quicker, and what each change gains.

Every figure is a real estimate's. Single changes are tried first. If none is enough, changes are
added one at a time, each against whichever of the activations and the model's state is in the way,
and one that doesn't help is passed over. Once the run fits, those that it no longer needs are taken
out. That takes about a dozen estimates, so it is a short list of good ways and not a search; `plan`
searches.
"""

import itertools
import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shardplan.engines.launch.export import run_of
from shardplan.engines.transformers.settings import changes
from shardplan.engines.transformers.settings.axolotl import AXOLOTL
from shardplan.engines.transformers.settings.changes import Change
from shardplan.engines.transformers.settings.reading import Settings
from shardplan.engines.transformers.settings.setup import Setup, as_flags
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.record import AdviceRecord, ChangeRecord, PlanRecord

_MOST_WAYS, _MOST_ESTIMATES = 3, 16
_MOST_TO_PRUNE = 8  # further estimates, for taking changes out of a way
# A change must save this share of the step, or of the device's memory, to be worth making.
LEAST_TIME_SAVED, _LEAST_MEMORY_SAVED = 0.05, 0.01
# The activations never shrink to nothing, so the model's state must leave them this share.
_ROOM_FOR_ACTIVATIONS = 0.15
_NO_MASTERS = "the weights are updated in 16 bits, with no float32 masters"
_BATCHES = ("batch", "micro_batch")
_STATE = ("weights", "gradients", "optimizer")

Changes = Callable[[Setup], Iterable[Change]]


class Way(NamedTuple):
    """Some changes, and the run that they lead to."""

    flags: dict[str, Any]
    steps: list[ChangeRecord]
    plan: PlanRecord
    setup: Setup
    changes: tuple[Change, ...] = ()

    @property
    def needed_bytes(self) -> int:
        """On a device, in a step or while loading."""
        fit = self.plan._context.fit
        return max(self.plan.peak_memory_bytes, fit.needed_bytes if fit else 0)

    @property
    def is_at_start_up(self) -> bool:
        """Whether loading takes more than a step."""
        fit = self.plan._context.fit
        return bool(fit and fit.is_at_start_up)

    @property
    def state_bytes(self) -> int:
        """What stays however few the activations are."""
        if self.is_at_start_up:
            return self.needed_bytes
        return sum(self.plan.memory_bytes_by_kind[kind] for kind in _STATE)

    @property
    def host_excess_bytes(self) -> int:
        """Past a node's main memory."""
        return max(0, self.plan.host_memory_bytes - self.plan._host_limit_bytes)

    @property
    def alters_maths(self) -> bool:
        """Whether it trains to other weights."""
        return any(step["alters"] for step in self.steps)


class Adviser:
    """`priced` gives the estimate with some more flags, and `plan` is the one with none."""

    def __init__(
        self,
        settings: Settings,
        graph: Graph,
        plan: PlanRecord,
        priced: Callable[[Mapping[str, Any]], PlanRecord],
    ) -> None:
        self._settings, self._graph, self._priced = settings, graph, priced
        self._start = Way({}, [], plan, self._setup_of(plan))
        self._known: dict[frozenset[tuple[str, Any]], tuple[PlanRecord, Setup] | None] = {}
        self._most_estimates = _MOST_ESTIMATES

    def advice(self) -> list[AdviceRecord]:
        """The best few ways. Those that keep the maths come first, and the quickest of them."""
        with warnings.catch_warnings(action="ignore"):  # the estimate itself gave them
            ways = self._ways_to_speed_up() if self._start.plan.fits else self._ways_to_fit()
        ways = [*{frozenset(way.flags.items()): way for way in ways if way.steps}.values()]
        ways.sort(key=lambda way: (way.alters_maths, way.plan.step_seconds))
        if fitting := [way for way in ways if way.plan.fits]:
            best = fitting[:_MOST_WAYS]
            if not best[-1].alters_maths and fitting[-1].alters_maths:
                best[-1] = next(way for way in fitting if way.alters_maths)
        else:
            best = sorted(ways, key=lambda way: way.needed_bytes + way.host_excess_bytes)[:1]
        return [{"flags": self._typed(way.flags), "changes": way.steps} for way in best]

    def _typed(self, flags: dict[str, Any]) -> str:
        """Where no file gives the batch, it follows the micro-batch unless it is typed too."""
        if "micro_batch" in flags and self._settings.values.keys().isdisjoint(_BATCHES):
            flags = flags | {"batch": self._start.setup.batch}
        typed = {name: flags[name] for name in flags if name not in changes.WITHOUT_FLAGS}
        return shlex.join(as_flags(typed))

    def _ways_to_fit(self) -> list[Way]:
        start, room = self._start, self._start.plan.memory_limit_bytes
        kinds: list[Changes] = [changes.less_offloading] if start.host_excess_bytes else []
        if start.is_at_start_up:
            kinds.append(self._less_loading)
        if start.state_bytes < room:
            kinds.append(changes.fewer_activations)
        if start.needed_bytes - start.state_bytes < room:
            kinds += [changes.other_sharding, changes.less_state, changes.narrower_optimizer]
        ways = [way for way in self._each_alone(kinds) if way.plan.fits]
        if not any(_is_plain(way) for way in ways):
            ways.append(self._combined([changes.less_state]))
        if not any(_is_plain(way) for way in ways):
            ways.append(self._combined([changes.less_training, changes.less_state]))
            if start.state_bytes - start.plan.memory_bytes_by_kind["optimizer"] < room:
                ways.append(self._combined([changes.narrower_optimizer]))
        return ways

    def _less_loading(self, setup: Setup) -> Iterable[Change]:
        return changes.less_loading(self._settings, setup)

    def _combined(self, against_state: list[Changes]) -> Way:
        """Add changes until the run fits, or none is left that helps."""
        way, tried = self._start, []
        most_state = (1 - _ROOM_FOR_ACTIVATIONS) * way.plan.memory_limit_bytes
        while not way.plan.fits:
            kinds = [changes.fewer_activations, *against_state]
            if way.state_bytes > most_state or way.host_excess_bytes:
                kinds = [*against_state, changes.fewer_activations]
            if way.is_at_start_up:
                kinds.insert(0, self._less_loading)
            offered = [change for kind in kinds for change in kind(way.setup)]
            if "weights" in way.flags:  # a second change of their type would undo the first
                offered = [change for change in offered if "weights" not in change.flags]
            offered.sort(key=lambda change: "activations" in change.flags.get("offload", ""))
            if not (change := next((each for each in offered if each not in tried), None)):
                break
            tried.append(change)
            if (longer := self._extended(way, change)) and _saves_memory(longer, way):
                way = longer
        return self._pruned(way) if way.plan.fits else way

    def _pruned(self, way: Way) -> Way:
        """Without each change that later ones have made needless. The last made it fit."""
        estimates_left = self._most_estimates - len(self._known)
        self._most_estimates = _MOST_ESTIMATES + _MOST_TO_PRUNE
        for change in reversed(way.changes[:-1]):
            others = [each for each in way.changes if each != change]
            found = self._found({name: each.flags[name] for each in others for name in each.flags})
            # Another change may imply it, as offloading activations does recomputing them.
            if found and found[0].fits and found[1] != way.setup:
                way = self._made(others) or way
        self._most_estimates = min(self._most_estimates, len(self._known) + estimates_left)
        return way

    def _made(self, wanted: list[Change]) -> Way | None:
        """The changes in turn, until the run fits."""
        way: Way | None = self._start
        for change in wanted:
            if way and not way.plan.fits:
                way = self._extended(way, change)
        return way

    def _ways_to_speed_up(self) -> list[Way]:
        """The quickest single change is then joined by the others, and by one that makes room."""
        quicker = [w for w in self._each_alone([changes.quicker]) if _saves_time(w, self._start)]
        quicker.sort(key=lambda way: way.plan.step_seconds)
        ways = [way for way in quicker if way.plan.fits]
        if too_large := next((w for w in quicker if not (w.plan.fits or w.alters_maths)), None):
            ways += self._with_room_made(too_large)
        if way := min((w for w in ways if not w.alters_maths), key=_seconds, default=None):
            helpful = [each.flags.keys() for each in ways if not each.alters_maths]
            for keywords in helpful:
                offered = (c for c in changes.quicker(way.setup) if c.flags.keys() == keywords)
                longer = (change := next(offered, None)) and self._extended(way, change)
                if longer and longer.plan.fits and _saves_time(longer, way):
                    way = longer
            ways.append(way)
        return ways

    def _with_room_made(self, way: Way) -> list[Way]:
        for change in itertools.islice(changes.fewer_activations(way.setup), 2):
            if change.flags.keys().isdisjoint(way.flags) and not way.plan.fits:
                way = self._extended(way, change) or way
        return [way] if way.plan.fits and _saves_time(way, self._start) else []

    def _each_alone(self, kinds: Iterable[Changes]) -> list[Way]:
        offered = (change for kind in kinds for change in kind(self._start.setup))
        return [way for change in offered if (way := self._extended(self._start, change))]

    def _extended(self, way: Way, change: Change) -> Way | None:
        """None if the change can't be priced, or the user's tools have no key for it."""
        flags = way.flags | change.flags
        if not (found := self._found(flags)):
            return None
        longer = Way(flags, way.steps, *found)
        if not (edits := changes.edits(self._settings, change, way.setup, longer.setup)):
            return None
        loses_masters = _has_masters(way.plan) and not _has_masters(longer.plan)
        step: ChangeRecord = {
            "settings": edits,
            "flags": self._typed(change.flags),
            "alters": change.alters or (_NO_MASTERS if loses_masters else None),
            "step_seconds": longer.plan.step_seconds,
            "memory_bytes": longer.needed_bytes,
            "at_start_up": longer.is_at_start_up,
            "host_memory_bytes": longer.plan.host_memory_bytes,
            "fits": longer.plan.fits,
        }
        return longer._replace(steps=[*way.steps, step], changes=(*way.changes, change))

    def _found(self, flags: dict[str, Any]) -> tuple[PlanRecord, Setup] | None:
        """Each set of flags is estimated once, and none after the most that may be."""
        known = frozenset(flags.items())
        if known not in self._known and len(self._known) < self._most_estimates:
            self._known[known] = self._estimated(flags)
        return self._known.get(known)

    def _estimated(self, flags: dict[str, Any]) -> tuple[PlanRecord, Setup] | None:
        if "fused_loss" in flags and self._settings.get("has_no_fused_loss"):
            return None
        try:
            setup = self._setup_of(plan := self._priced(flags))
            if self._settings.file_of("axolotl") and (
                AXOLOTL.nearest(setup)[0].backend.name != setup.backend.name
            ):
                return None
        except ShardplanError:
            return None
        asked = flags.get("optimizer", self._start.setup.optimizer)
        return (plan, setup) if setup.optimizer == asked else None

    def _setup_of(self, plan: PlanRecord) -> Setup:
        engine = plan._context.request.target
        assert isinstance(engine, RecipeEngine)
        return Setup.of(run_of(engine, self._graph, plan))


def _seconds(way: Way) -> float:
    return way.plan.step_seconds


def _has_masters(plan: PlanRecord) -> bool:
    return all(own.master_weights == "float32" for own in plan._context.storages if own.gradients)


def _is_plain(way: Way) -> bool:
    """Whether it fits with the same maths, and without the cost of offloading the model's state."""
    offload = way.setup.offload
    return way.plan.fits and not (way.alters_maths or offload.optimizer or offload.parameters)


def _saves_time(way: Way, earlier: Way) -> bool:
    return _seconds(way) <= (1 - LEAST_TIME_SAVED) * _seconds(earlier)


def _saves_memory(way: Way, earlier: Way) -> bool:
    if way.plan.fits or way.host_excess_bytes != earlier.host_excess_bytes:
        return way.plan.fits or way.host_excess_bytes < earlier.host_excess_bytes
    least_bytes = _LEAST_MEMORY_SAVED * way.plan.memory_limit_bytes
    return earlier.needed_bytes - way.needed_bytes > least_bytes
