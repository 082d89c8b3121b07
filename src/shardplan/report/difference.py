"""What changed between two plans, and what it cost."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

from shardplan.layout.layout import Layout
from shardplan.render.folding import fold
from shardplan.render.tables import Column, Page, Table, count_column, signed
from shardplan.render.text import by, compact
from shardplan.request.pins import pin_of
from shardplan.request.recipe import Recipe
from shardplan.result.record import PlanRecord, ServingRecord, spelled, time_per_token
from shardplan.result.restore import check_plan, mesh_of
from shardplan.result.saved_strategies import operator_layouts
from shardplan.units import show_bytes, show_seconds

_MAX_LAYOUT_ROWS = 20
_SWITCHES = {"tp_overlap": "tp overlap", "dp_overlap": "dp overlap", "compile": "compilation"}
_Show = Callable[[float], str]


def difference(before: PlanRecord, after: PlanRecord) -> Page:
    """The answer, then what was asked and chosen differently, then time, memory and layouts."""
    check_plan(after)
    times = before.step_seconds, after.step_seconds
    peaks = before.peak_memory_bytes, after.peak_memory_bytes
    facts = [
        ("Step time", [_change(*times, show_seconds)]),
        ("Memory", [_change(*peaks, show_bytes)]),
    ]
    if before.serving and after.serving:
        facts.insert(1, ("Serving", [*_serving(before.serving, after.serving)]))
    elif before.tokens_per_second and after.tokens_per_second:
        speeds = before.tokens_per_second, after.tokens_per_second
        facts.insert(1, ("Speed", [_change(*speeds, "{:,.0f} tokens/s".format)]))
    facts.append(("Asked", [*_changes(_asked(before), _asked(after))] or ["The same."]))
    facts.append(("Chose", [*_changes(_chosen(before), _chosen(after))] or ["The same mesh."]))
    seconds = (
        {kind: time for kind, time in plan.seconds_by_kind.items() if not kind.startswith("hidden")}
        for plan in (before, after)
    )
    memory = before.memory_bytes_by_kind, after.memory_bytes_by_kind
    tables = {
        "time": _by_kind("Time", show_seconds, *seconds),
        "memory": _by_kind("Memory", show_bytes, *memory),
        "layouts": _layouts(before, after),
    }
    return Page(facts, tables)


def _serving(before: ServingRecord, after: ServingRecord) -> Iterator[str]:
    yield f"Time per token: {_change(time_per_token(before), time_per_token(after), show_seconds)}"
    if (old := before["first_token_seconds"]) and (new := after["first_token_seconds"]):
        yield f"First token: {_change(old, new, show_seconds)}"
    speeds = before["tokens_per_second_per_device"], after["tokens_per_second_per_device"]
    yield f"Tokens/s per device: {_change(*speeds, '{:,.0f}'.format)}"
    batches = before["largest_batch"], after["largest_batch"]
    yield f"Largest batch: {_change(*batches, '{:,.0f}'.format)}"


def _change(before: float, after: float, show: _Show) -> str:
    if before == after:
        return f"{show(before)} in both"
    share = f", {after / before - 1:+.2%}" if before else ""
    return f"{show(before)} -> {show(after)} ({signed(show)(after - before)}{share})"


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for what in dict.fromkeys([*before, *after]):
        if (before.get(what) or None) != (after.get(what) or None):
            yield f"{what}: {before.get(what) or 'none'} -> {after.get(what) or 'none'}"


def _asked(plan: PlanRecord) -> dict[str, object]:
    request, graph = plan._context.request, plan._context.graph
    inputs = (tensor for tensor in graph["tensors"].values() if not tensor.get("parameter"))
    formats = request.quantization.formats if request.quantization else ()
    types = (f"{use} {dtype}" for use, dtype in asdict(request.precision).items() if dtype)
    return {
        "model": graph["name"],
        "parameters": f"{plan.parameter_count:,}",
        "trained parameters": f"{plan.trained_parameter_count:,}",
        "input": next((by(tensor["shape"]) for tensor in inputs), None),
        "cluster": repr(plan._context.cluster),
        "memory limit": show_bytes(plan.memory_limit_bytes),
        "given mesh": request.mesh,
        **{f"pin on {name}": compact(pin) for name, pin in request.pins.items()},
        "frozen": ", ".join(request.freeze),
        "adapters": request.adapters and _fields(request.adapters),
        "quantised weights": request.quantization and " and ".join(each.dtype for each in formats),
        "FP8 matmuls": request.matmul_format or (request.fp8_matmuls and "asked for"),
        "TF32": request.tf32 and "asked for",
        "decoding": request.serving and _fields(request.serving),
        "recipe": plan.recipe and (str(Recipe(**plan.recipe)) or "one device"),
        "flags": request.constraints.flags,
        "ZeRO stage": "any" if request.zero is None else str(request.zero),
        "recompute": request.constraints.recompute,
        "target": plan.target,
        "backend": "any" if request.searches_backend else request.backend and request.backend.name,
        "offload": "auto" if request.searches_offload else request.offload and str(request.offload),
        "fused loss": request.fused_loss and "asked for",
        "objective": request.objective,
        **{_SWITCHES[key]: "on" if is_on else "off" for key, is_on in request.switches.items()},
        "framework": request.framework and request.profile.title,
        "optimiser": request.optimizer,
        **{f"optimiser of {glob}": name for glob, name in request.optimizer_for.items()},
        "precision": ", ".join(types),
        "uneven splits": request.allow_uneven and "allowed",
        "gap": f"{request.gap:.2%}",
    }


def _fields(record: Any) -> str:
    pairs = asdict(record).items()
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in pairs if value)


def _chosen(plan: PlanRecord) -> dict[str, object]:
    modes, request = list(plan.recomputed.values()), plan._context.request
    return {
        "mesh": str(mesh_of(plan)),
        "backend": request.backend and request.backend.name,
        "offload": request.offload and str(request.offload),
        "stages": plan.stages,
        "virtual stages": plan.virtual_stages,
        "schedule": plan.schedule or "none",
        "micro-batches": plan.micro_batches,
        "layers recomputed in full": modes.count("full"),
        "layers recomputed selectively": modes.count("selective"),
        "chunks of the loss": plan.loss_chunks,
    }


def _by_kind(
    title: str, show: _Show, before: Mapping[str, float], after: Mapping[str, float]
) -> Table:
    pairs = ((kind, before.get(kind, 0), after.get(kind, 0)) for kind in {**before, **after})
    rows = [[spelled(kind), old, new, new - old] for kind, old, new in pairs if old or new]
    figures = [Column(key, key.title(), show) for key in ("before", "after")]
    return Table([Column("kind", title), *figures, Column("change", "Change", signed(show))], rows)


def _layouts(before: PlanRecord, after: PlanRecord) -> Table:
    """Repeated layers are folded, and those whose compute and traffic changed most come first."""
    names = before.mesh_axes if before.mesh == after.mesh else None
    (old, old_seconds), (new, new_seconds) = _layouts_of(before, names), _layouts_of(after, names)
    pairs = {name: (old.get(name), new.get(name)) for name in {**old, **new}}
    rows: list[list[Any]] = [
        [label, len(alike), *pair, sum(new_seconds[n] - old_seconds[n] for n in alike)]
        for label, alike, pair in fold({n: pair for n, pair in pairs.items() if pair[0] != pair[1]})
    ]
    rows.sort(key=lambda row: -abs(row[-1]))
    if rest := rows[_MAX_LAYOUT_ROWS:]:
        count, seconds = (sum(row[at] for row in rest) for at in (1, -1))
        rows[_MAX_LAYOUT_ROWS:] = [["others", count, None, None, seconds]]
    columns = [Column("name", "Changed"), count_column("count", "Count")]
    columns += [Column("before", "Before"), Column("after", "After")]
    work = Column("seconds", "Compute and traffic", signed(show_seconds))
    return Table([*columns, work], rows)


def _layouts_of(
    plan: PlanRecord, axes: list[str] | None
) -> tuple[dict[str, str], dict[str, float]]:
    """Each operator's splits and each parameter's, and the time of its work, hidden or not."""

    @cache
    def shown(text: str, rank: int) -> str:
        layout = Layout.parse(text)
        return compact(pin_of(layout, rank, axes) if axes else layout.splits(rank, plan.mesh))

    layouts = {
        name: compact([*map(shown, chosen["inputs"], map(len, plan.operators[name]["splits"]))])
        for name, (_, chosen) in operator_layouts(plan).items()
    }
    copies = dict(item for stage in plan._context.stages for item in stage["tensors"].items())
    for name, tensor in plan._context.graph["tensors"].items():
        if tensor.get("parameter"):
            rank, texts = len(tensor["shape"]), copies[name]
            layouts[name] = source = shown(texts["source"], rank)
            for copy in ("gradient", "state"):
                if copy in texts and (splits := shown(texts[copy], rank)) != source:
                    layouts[name] += f", {copy} {splits}"
    seconds: dict[str, float] = defaultdict(float)
    for name, operator in plan.operators.items():
        seconds[name] += operator["seconds"] * plan.micro_batches / plan.stages
    for record in plan.collectives:
        seconds[record["tensor"]] += record["seconds"] * record["count"] / plan.stages
    return layouts, seconds
