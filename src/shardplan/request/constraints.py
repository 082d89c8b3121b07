"""The recipe flags as constraints on a search: each is fixed, or left open."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Literal

from shardplan.counts import read_count
from shardplan.errors import ShardplanError, unknown
from shardplan.graph.graph import Graph
from shardplan.graph.recomputation import MODES, Mode
from shardplan.request.engine import Engine
from shardplan.request.recipe import SCHEDULES, ScheduleName, spelled, usual_schedule

Auto = Literal["auto"]

DEGREES = ("dp", "tp", "cp", "ep")
_STAGING = ("pp", "virtual_stages")
# Unlike a degree of 1, a size of 1 differs from leaving its flag out.
_SIZES = ("micro_batch", "expert_tp")
COUNTS = (*DEGREES, *_STAGING, *_SIZES)


@dataclass(frozen=True)
class Constraints:
    """What a request fixes; `auto` is searched. The defaults are a plain step, as traced."""

    dp: int | Auto = "auto"
    tp: int | Auto = "auto"
    cp: int | Auto = "auto"
    ep: int | Auto = "auto"
    pp: int | Auto = 1
    virtual_stages: int | Auto = "auto"
    micro_batch: int | Auto | None = None  # None for the whole batch at once
    recompute: Mode | Auto = "none"
    schedule: ScheduleName | Auto | None = None  # None for the one that `virtual_stages` implies
    expert_tp: int | Auto | None = None  # None for `tp`, unless `ep` needs those devices

    @property
    def fixed(self) -> dict[str, int]:
        """The counts that are not searched."""
        return {flag: value for flag, value in asdict(self).items() if isinstance(value, int)}

    @property
    def flags(self) -> str:
        """The fixed counts as they are typed, less those that a plain step has."""
        counts = self.fixed.items()
        flags = [f"{spelled(f)} {n}" for f, n in counts if n > 1 or f in _SIZES]
        if self.schedule in SCHEDULES:
            flags.append(f"--schedule {self.schedule}")
        return " ".join(flags)

    @property
    def shapes_matmuls(self) -> bool:
        """Whether matmuls must split as a recipe does."""
        return not self.fixed.keys().isdisjoint([*DEGREES, *_SIZES])


def checked_constraints(graph: Graph, engine: Engine, options: Mapping[str, object]) -> Constraints:
    """Decoding and a config's training leave all flags open. Other steps keep the caller's loop."""
    given = {key: _count(key, options[key]) for key in COUNTS if options.get(key) is not None}
    for flag, count in engine.fixed_flags.items():
        if given.get(flag, "auto") not in ("auto", count):
            raise ShardplanError(
                f"{engine.title} has no setting for {spelled(flag)}; leave that out, or --target"
            )
        given[flag] = count
    training = not (options.get("inference") or options.get("decode"))
    if not options.get("decode"):
        given.setdefault("expert_tp", "auto")
    elif "expert_tp" in given:
        raise ShardplanError("in decoding, --ep says how experts are split; leave out --expert-tp")
    schedule = _schedule(options.get("schedule"), engine, training, given)
    if engine.schedules:
        is_open = options.get("decode") or (graph._config and training and engine.searches_stages)
        is_staged = "virtual_stages" in given or schedule is not None
        stages = given.setdefault("pp", "auto" if is_open or is_staged else 1)
        if training and stages != 1:
            schedule = schedule or "auto"
        if is_open or stages != 1:
            given.setdefault("micro_batch", "auto")
    else:
        given = _in_one_stage(engine, given)
    recompute = options.get("recompute")
    mode = "auto" if recompute is None else str(recompute).strip().lower()
    if mode not in (*MODES, "auto"):
        raise unknown("recompute", recompute, [*MODES, "auto"])
    if training and engine.recomputes:
        return Constraints(**given, recompute=mode, schedule=schedule)  # type: ignore[arg-type]
    if mode not in ("none", "auto"):
        reason = f"a plan for {engine.title} can't" if training else "inference has nothing to"
        raise ShardplanError(f"{reason} recompute; leave out --recompute {mode}")
    return Constraints(**given)  # type: ignore[arg-type]


def _schedule(
    value: object, engine: Engine, training: bool, given: Mapping[str, int | Auto]
) -> ScheduleName | Auto | None:
    """`ZeroBubble` and `dualpipe_v` are read too."""
    if value is None:
        return None
    names: dict[str, ScheduleName | Auto] = {name.replace("-", ""): name for name in SCHEDULES}
    names["auto"] = "auto"
    if (name := names.get(re.sub(r"[\s_-]", "", str(value).lower()))) is None:
        raise unknown("schedule", value, [*SCHEDULES, "auto"])
    if name == "auto":
        return "auto" if training and engine.schedules else None
    if not training:
        raise ShardplanError(f"inference has no backward pass; leave out --schedule {name}")
    if not engine.schedules:
        raise ShardplanError(
            f"a plan for {engine.title} is one stage; leave out --schedule, or --target"
        )
    if name != "1f1b" and given.get("pp") == 1:
        raise ShardplanError(f"--schedule {name} is for a pipeline; give --pp 2 or more")
    chunks = given.get("virtual_stages", "auto")
    if chunks != "auto" and not takes_chunks(name, chunks):
        needed = {"1f1b": "1", "interleaved": "2 or more", "dualpipe-v": "2"}[name]
        raise ShardplanError(f"--schedule {name} needs --virtual-stages {needed}, not {chunks}")
    return name


def takes_chunks(schedule: ScheduleName, virtual_stages: int) -> bool:
    """Whether a schedule can have so many chunks in each stage."""
    if schedule == "dualpipe-v":
        return virtual_stages == 2
    return schedule in ("zero-bubble", usual_schedule(virtual_stages))


def with_a_micro_batch(constraints: Constraints) -> Constraints:
    """Where none is given, an estimate takes a replica's whole share, or 1 in a pipeline."""
    if constraints.micro_batch != "auto":
        return constraints
    return replace(constraints, micro_batch=None if constraints.pp == 1 else 1)


def with_a_schedule(constraints: Constraints) -> Constraints:
    """An estimate has the usual schedule, and the fewest chunks, unless it is given others."""
    schedule = None if constraints.schedule == "auto" else constraints.schedule
    chunks = constraints.virtual_stages
    if chunks == "auto":
        chunks = 1 if schedule is None or takes_chunks(schedule, 1) else 2
    return replace(constraints, schedule=schedule, virtual_stages=chunks)


def _in_one_stage(engine: Engine, given: dict[str, int | Auto]) -> dict[str, int | Auto]:
    """`auto` searches only what the engine has."""
    if staged := [flag for flag in _STAGING if given.get(flag, 1) not in (1, "auto")]:
        raise ShardplanError(
            f"a plan for {engine.title} is one stage; leave out {spelled(staged[0])}, or --target"
        )
    if not engine.accumulates and given.get("micro_batch", "auto") != "auto":
        raise ShardplanError(
            f"a plan for {engine.title} is over one batch; leave out --micro-batch and plan for"
            " the micro-batch's size, or leave out --target"
        )
    lacked = _STAGING if engine.accumulates else (*_STAGING, "micro_batch")
    return {flag: value for flag, value in given.items() if flag not in lacked}


def _count(flag: str, value: object) -> int | Auto:
    if str(value).strip().lower() == "auto":
        return "auto"
    return checked_count(spelled(flag), value, "or auto to search it")


def checked_count(what: str, value: object, otherwise: str) -> int:
    """A whole number, or text such as `8,192` or `8k`. `otherwise` ends the error."""
    if not (count := read_count(value)):
        shown = repr(value) if count is None else count
        raise ShardplanError(f"{what} is {shown}; use a whole number, 1 or more, {otherwise}")
    return count
