"""Why a plan is as it is: what limits it, and what one operator or tensor could have done."""

import itertools
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shardplan.analysis.alternatives import Alternatives, Option, Reason
from shardplan.cost.overlap import may_hide
from shardplan.cost.recipes import role_of
from shardplan.errors import either, first_few, unknown
from shardplan.graph.parts import Tensor
from shardplan.render.folding import fold
from shardplan.render.tables import Column, Page, Table, count_column, seconds_column, signed
from shardplan.render.text import by, compact, counted, listed
from shardplan.report.plan_tables import axis_names, partial_sum, per_stage, role_columns
from shardplan.request.pins import name_of, show_pins
from shardplan.request.recipe import Recipe
from shardplan.result.record import PlanRecord, spelled
from shardplan.result.restore import mesh_of
from shardplan.result.stage_readout import Collective
from shardplan.sizes import multiple
from shardplan.units import GIB, NS_PER_SECOND, show_bytes, show_seconds

_MAX_COLLECTIVES, _MAX_OPTIONS = 8, 6
_ADVICE = {
    "compute": "Only more or quicker devices would help much.",
    "communication": "Quicker links, or more work for each device, would help.",
    "optimizer": "A larger batch, or more memory bandwidth, would help.",
    "bubble": "More micro-batches, or fewer stages, would help.",
    "recomputation": "More memory would help.",
    "offloading": "More memory, or a larger micro-batch, would help.",
}
# Compute is what limits a step only if nothing else takes this share of it.
_WORTH_NAMING = 0.15


def explanation(plan: PlanRecord, name: str | Tensor | None) -> Page:
    """Explain the whole plan, or one operator or tensor."""
    if name is None:
        return _whole(plan, Alternatives(plan))
    name = _known(name_of(name), plan.tensors)
    return _one(plan, Alternatives(plan), name)


def explanations(plan: PlanRecord, names: Iterable[str]) -> tuple[Page, list[Page]]:
    """Explain the whole plan and some operators, from one reading of it."""
    opened = Alternatives(plan)
    return _whole(plan, opened), [_one(plan, opened, name) for name in names]


def _known(name: str, names: Collection[str]) -> str:
    """Letter case matters only where two names differ in it."""
    alike = [name] if name in names else [n for n in names if n.lower() == name.strip().lower()]
    if len(alike) != 1:
        raise unknown("operator or tensor", name, names)
    return alike[0]


def _whole(plan: PlanRecord, opened: Alternatives) -> Page:
    facts = [("Limit", [*_limit(plan)]), ("Memory", [*_memory(plan, opened)])]
    if plan.stages > 1:
        busy = [stage["seconds"] for stage in plan.pipeline]
        most, least = show_seconds(max(busy)), show_seconds(min(busy))
        pace = f"Stage {busy.index(max(busy))} sets the pace: it is busy for {most} a step"
        facts.append(("Stages", [f"{pace}, and the quickest for {least}."]))
    return Page(facts, {"collectives": _collectives(plan, opened, None, "Costliest collectives")})


def _waiting_for_the_slowest(plan: PlanRecord) -> float:
    busy_seconds = [stage["seconds"] for stage in plan.pipeline]
    return max(busy_seconds) - sum(busy_seconds) / plan.stages


def _limit(plan: PlanRecord) -> Iterator[str]:
    parts = {kind: time for kind, time in plan.seconds_by_kind.items() if kind in _ADVICE and time}
    if not parts:
        yield "The step does no work."
        return
    ranked = sorted(parts, key=lambda kind: -parts[kind])
    large = [k for k in ranked if k != "compute" and parts[k] >= _WORTH_NAMING * plan.step_seconds]
    shares = (f"{spelled(kind)} {parts[kind] / plan.step_seconds:.1%}" for kind in ranked)
    yield f"Of the step's {show_seconds(plan.step_seconds)}: {listed(shares)}."
    limit, mode = (large or ranked)[0], plan._context.request.constraints.recompute
    if limit == "recomputation" and mode != "auto":
        yield f"--recompute {mode} asks for that; less would be quicker, if it fits."
    elif limit == "bubble" and _waiting_for_the_slowest(plan) > parts["bubble"] / 2:
        yield "Most of the bubble is a wait for the slowest stage. Only 1F1B plans move the cuts."
    elif limit == "compute" and plan.serving:
        yield "Reading the weights and the cache counts as compute, so narrower ones would help."
    else:
        yield _ADVICE[limit]


def _memory(plan: PlanRecord, opened: Alternatives) -> Iterator[str]:
    kinds, peaks = plan.memory_bytes_by_kind, [each.peak for each in opened.solution.points]
    largest, stage = max(kinds, key=kinds.__getitem__), peaks.index(max(peaks))
    peak = f"{show_bytes(plan.peak_memory_bytes)} of {show_bytes(plan.memory_limit_bytes)}"
    where = f", in stage {stage}" if plan.stages > 1 else ""
    part = f"the {spelled(largest)}, at {show_bytes(kinds[largest])}"
    yield f"The peak is {peak}{where}. Its largest part is {part}."
    price = sum(opened.prices(stage).values()) / NS_PER_SECOND
    if not plan.fits:
        yield "That doesn't fit."
    elif price and plan.stages == 1:
        size = min(GIB, 2 ** int(math.log2(max(1, plan.memory_limit_bytes / 16))))
        saving = show_seconds(price * size)
        yield f"Memory binds: another {show_bytes(size)} would save up to about {saving} a step."
    elif price:
        yield "Memory binds there: more of it would make that stage quicker."
    elif plan.recipe and not plan._is_estimate:
        yield "Memory doesn't bind this recipe, but more of it may allow a quicker one."
    elif plan.micro_batches > 1:
        yield "Memory doesn't bind these layouts, but more of it may allow larger micro-batches."
    else:
        yield "Memory doesn't bind on this mesh: more of it would save nothing here."


def _collectives(
    plan: PlanRecord, opened: Alternatives, tensors: Collection[str] | None, title: str
) -> Table:
    """The collectives, with repeated layers folded. A time is a device's mean over the stages."""
    by_form: dict[Collective, dict[str, int]] = defaultdict(Counter)
    for stage in opened.readout.stages:
        for run, count in stage.runs.items():
            if tensors is None or run.tensor in tensors:
                by_form[run._replace(tensor="")][run.tensor] += count
    rows: list[list[Any]] = []
    chunks = plan.virtual_stages if plan.stages > 1 else None
    for run, counts in by_form.items():
        kind, over = run.kind.replace("_", "-"), axis_names(plan, run.axes) or "stages"
        neighbour = "the next" if run.phase == "forward" else "the one before"
        inside = ["inside the operator", None] if run.axes else ["one stage", neighbour]
        is_ring = run.kind == "permute" and not run.ends
        for label, names, rank in fold({n: len(plan.tensors[n]["shape"]) for n in counts}):
            count = sum(counts[name] for name in names)
            seconds = count * run.ns / NS_PER_SECOND / plan.stages
            if run.axes:
                hides = is_ring or may_hide(opened.step, names[0], run.kind, chunks)
            else:  # between stages
                is_interleaved = run.kind == "permute" and plan.virtual_stages > 1
                hides = is_interleaved and opened.step.profile.overlaps_stages
            ends = [compact(opened.pin(end, rank)) + partial_sum(plan, end) for end in run.ends]
            figures = seconds, hides, count, run.buffer_bytes
            rows.append([label, *figures, kind, run.phase, over, *(ends or inside)])
    columns = [
        Column("tensor", "Tensor"),
        seconds_column("seconds", per_stage(plan, "Time")),
        Column("can_hide", "Can hide"),
        count_column("count", "Runs"),
        Column("bytes", "Size", show_bytes),
        *(Column(key, key.title()) for key in ("kind", "phase", "over", "from", "to")),
    ]
    rows.sort(key=lambda row: -row[1])
    if len(rows) > _MAX_COLLECTIVES:
        rest, rows = rows[_MAX_COLLECTIVES:], rows[:_MAX_COLLECTIVES]
        seconds, count = (sum(row[at] for row in rest) for at in (1, 3))
        rows.append([counted(len(rest), "other"), seconds, None, count, *[None] * 6])
    return Table(columns, rows, f"{title}. A layout lists the axes that split each dimension.")


def _one(plan: PlanRecord, opened: Alternatives, name: str) -> Page:
    graph, options = opened.step.graph, opened.options(name)
    node = next((each for each in graph.nodes if name in each.results), None)
    (chosen,) = (each for each in options if each.is_chosen)
    others = [each for each in options if not (each.is_chosen or each.reason)][:_MAX_OPTIONS]
    exact = [opened.is_exact(name, each) for each in others]
    shape = by(graph.tensors[name].shape)
    what = "A parameter" if graph.tensors[name].parameter else "An input"
    what = "A cache" if opened.step.kind_of(name).cache else what
    facts = [
        ("Operator" if node else "Tensor", [name, repr(node.info) if node else f"{what}: {shape}"]),
        ("Chose", [*_choice(plan, opened, name, chosen)]),
        ("Next best", [*_next_best(plan, node.name if node else name, others, all(exact))]),
        ("Ruled out", [*_sizes(plan, opened, name), *_reasons(plan, options)] or ["Nothing."]),
    ]
    axes = role_columns(plan) if node else {}
    columns = [
        Column("pin", "Pin"),
        *(each._replace(title=f"{each.title} splits") for each in axes.values()),
        seconds_column("step_seconds", "Step time"),
        Column("slower_by", "Against plan", signed("{:.2%}".format)),
        Column("exact", "Exact"),
    ]
    rows = []
    for option, is_exact in zip(others, exact, strict=True):
        roles, seconds = (option.roles[axis] for axis in axes), option.step_seconds
        slower_by = seconds / plan.step_seconds - 1 if plan.step_seconds else 0
        rows.append([compact(option.pin), *roles, seconds, slower_by, is_exact])
    touched = {name, *(node.inputs if node else ())}
    title = "Traffic of its inputs and result" if node else "Its traffic"
    traffic = _collectives(plan, opened, touched, title)
    return Page(facts, {"options": Table(columns, rows, "Other options"), "collectives": traffic})


def _choice(plan: PlanRecord, opened: Alternatives, name: str, chosen: Option) -> Iterator[str]:
    stage = opened.stage_of(name)
    where = f", in stage {stage}" if plan.stages > 1 else ""
    axes = zip(plan.mesh_axes, plan.mesh, chosen.roles, strict=False)
    roles = [f"{axis}={size} splits {role or 'nothing'}" for axis, size, role in axes if size > 1]
    yield f"{compact(chosen.pin)}{where}{f': {listed(roles)}' if roles else ''}."
    if name in plan.operators:
        seconds = plan.operators[name]["seconds"] * plan.micro_batches
        yield f"It computes for {show_seconds(seconds)} a step."
    copies, rank = opened.readout.stages[stage].copies(name), len(plan.tensors[name]["shape"])
    if "state" in copies:
        gradient, state = (compact(opened.pin(copies[c], rank)) for c in ("gradient", "state"))
        yield f"Its gradient lies as {gradient}, and its optimiser state as {state}."


def _next_best(plan: PlanRecord, name: str, others: list[Option], are_exact: bool) -> Iterator[str]:
    if not others:
        yield "There is no other option."
        return
    best = others[0]
    change = best.step_seconds - plan.step_seconds
    verdict = f"{show_seconds(change)} slower" if change > 0 else "no slower"
    if change < 0:
        verdict = f"{show_seconds(-change)} quicker, which is within the plan's gap"
    yield f"{compact(best.pin)}. The step would be {verdict}, once the rest of the plan adapts."
    if not are_exact:
        yield "Times that are not exact are estimates, at the solver's price of memory."
    if not plan.recipe:
        stages = ["--pp", str(plan.stages)] if plan.stages > 1 else []
        flags = ["--mesh", str(mesh_of(plan)), *stages, "--pin", f"{name}={compact(best.pin)}"]
        yield f"To try it, plan again with {shlex.join(flags)}"


def _sizes(plan: PlanRecord, opened: Alternatives, name: str) -> Iterator[str]:
    if name in plan.fallbacks:
        yield "Every split: it has no rule. Declare one as a subclass of shardplan.OperatorInfo."
        return
    subsets = itertools.product(*((1, size) for size in plan.mesh))
    counts = sorted(set(map(math.prod, subsets)) - {1})
    tensor_kind = opened.step.kind_of(name)
    sizes = [(f"dimension {at}", size) for at, size in enumerate(tensor_kind.shape)]
    storages = [tensor_kind.storage]
    if tensor_kind.producer:
        operator = opened.step.kinds.operators[tensor_kind.producer.operator]
        storages = [storage for _, storage in operator.quantized]
        sizes, whole = [], []
        for at, factor in enumerate(operator.info.rule.factors):
            if factor.size > 1 and factor.kind == "whole":
                whole.append(factor.name)
            elif factor.size > 1:
                role = factor.name[-1].isdigit() and role_of(operator, (at, 1))
                sizes.append((role or factor.name, factor.size))
        if counts and whole:
            yield f"By its rule: {listed(whole)} can't be split."
    uneven = plan._context.request.allow_uneven
    misfits = [
        f"{what} ({size}) {either(ways)} ways"
        for what, size in ([] if opened.step.graph.tensors[name].parameter else sizes)
        if (ways := [n for n in counts if (n > size if uneven else multiple(size) % n)])
    ]
    if misfits:
        yield f"By size: splitting {'; '.join(misfits)}."
    for groups in (storage.groups for storage in storages if storage and storage.groups):
        yield f"By quantisation: any split that cuts one of the weight's groups of {by(groups)}."


def _reasons(plan: PlanRecord, options: list[Option]) -> Iterator[str]:
    request = plan._context.request
    flags = request.constraints.flags + ("" if request.zero is None else f" --zero {request.zero}")
    recipe = Recipe(**plan.recipe) if plan.recipe else ""
    causes: dict[Reason, str] = {
        "memory": f"memory, since no plan with them fits in {show_bytes(plan.memory_limit_bytes)}",
        "pin": f"the pins {show_pins(request.pins)}",
        "target": f"the target, since {request.engine.title} can't run them",
        "flags": f"the flags {flags.strip()}" if flags else f"the recipe {recipe}",
        "neighbours": "what its neighbours must do, under their own pins, target or flags",
    }
    for reason, cause in causes.items():
        if pins := [compact(each.pin) for each in options if each.reason == reason]:
            yield f"By {cause}: {counted(len(pins), 'option')}, {first_few(pins)}."
