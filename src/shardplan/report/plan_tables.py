"""A plan's operators, matmuls, collectives, baselines and stages, as tables."""

from collections.abc import Sequence

from shardplan.errors import unknown
from shardplan.graph.precision_classes import FUSED_MATMULS
from shardplan.layout.layout import PARTIAL, Layout
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.info import FAMILIES
from shardplan.render.folding import fold
from shardplan.render.tables import Column, Table, by_keys, count_column, seconds_column
from shardplan.render.text import by, compact
from shardplan.request.recipe import Recipe
from shardplan.result.record import BaselineRecord, PlanRecord
from shardplan.result.saved_strategies import operator_layouts
from shardplan.search.baselines import BEST_RECIPE
from shardplan.units import show_bytes

_MAX_MATMUL_ROWS = 16


def plan_table(plan: PlanRecord, name: str) -> Table:
    """What `Plan.table` gives."""
    tables = {each.__name__: each for each in (operators, collectives, baselines, stages)}
    if str(name) not in tables:
        raise unknown("table", name, tables)
    return tables[name](plan)


def is_matmul(type: str) -> bool:
    """Whether operators of this type are contractions, or hold some as attention does."""
    return type in FUSED_MATMULS or issubclass(FAMILIES.get(type, object), Contraction)


def axis_names(plan: PlanRecord, axes: Sequence[int]) -> str:
    """Name some mesh axes, like `dp+tp`."""
    return "+".join(plan.mesh_axes[axis] for axis in axes)


def divided(plan: PlanRecord, tensor: str, layout: Layout) -> str:
    """A tensor's shape with the axes that divide each size, like `4096/dp x 1024`."""
    shape = plan.tensors[tensor]["shape"]
    sizes = (
        "/".join([str(size), *(plan.mesh_axes[axis] for axis in axes if plan.mesh[axis] > 1)])
        for size, axes in zip(shape, layout.axes(len(shape)), strict=True)
    )
    return by(sizes) + partial_sum(plan, layout)


def partial_sum(plan: PlanRecord, layout: Layout) -> str:
    """The words that follow a layout if it is partial."""
    axes = axis_names(plan, layout.axes_with(PARTIAL))
    return f", to be summed over {axes}" if axes else ""


def role_columns(plan: PlanRecord) -> dict[int, Column]:
    """For each mesh axis of several devices, a column that says what it splits."""
    axes = (axis for axis, size in enumerate(plan.mesh) if size > 1)
    return {axis: Column(f"{plan.mesh_axes[axis]}_role", plan.mesh_axes[axis]) for axis in axes}


def per_stage(plan: PlanRecord, title: str) -> str:
    """The title of a column whose times are a mean over any stages."""
    return f"{title} / stages" if plan.stages > 1 else title


def operators(plan: PlanRecord) -> Table:
    """The operators in running order. `seconds` is a device's time in one, in a whole step."""
    roles, layouts, rows = role_columns(plan), operator_layouts(plan), []
    for name, operator in plan.operators.items():
        stage, chosen = layouts[name]
        row = {"name": name, "type": operator["type"], "stage": stage}
        row |= {column.key: operator["roles"][axis] for axis, column in roles.items()}
        row["splits"] = compact(operator["splits"])
        row["result"] = divided(plan, name, Layout.parse(chosen["outputs"][0]))
        rows.append(row | {"seconds": operator["seconds"] * plan.micro_batches})
    columns = [Column("name", "Operator"), Column("type", "Type"), Column("splits", "Splits")]
    columns += [*roles.values(), Column("result", "Result")]
    if plan.stages > 1:
        columns.append(count_column("stage", "Stage"))
    return by_keys([*columns, seconds_column("seconds", "Compute")], rows)


def matmuls(plan: PlanRecord) -> tuple[Table, str]:
    """The slowest matmuls, with repeated layers folded, and a sentence on those left out."""
    graph, axes = plan._context.graph, role_columns(plan)

    def stored(weight: str) -> str:
        return compact([axis_names(plan, each) or 1 for each in plan.tensors[weight]["axes"]])

    def describe(name: str, inputs: list[str]) -> tuple[str, ...]:
        weights = (each for each in inputs if graph["tensors"].get(each, {}).get("parameter"))
        operator = plan.operators[name]
        roles = [operator["roles"][axis] or "-" for axis in axes]
        return compact(operator["splits"]), *roles, " ".join(map(stored, weights)) or "-"

    nodes = (node for node in graph["nodes"] if is_matmul(node["op"]))
    groups = fold({node["name"]: describe(node["name"], node["inputs"]) for node in nodes})
    seconds = [
        sum(plan.operators[name]["seconds"] for name in names) * plan.micro_batches / plan.stages
        for _, names, _ in groups
    ]
    ranked = sorted(range(len(groups)), key=lambda at: -seconds[at])
    rows = [[groups[i][0], *groups[i][2], seconds[i]] for i in sorted(ranked[:_MAX_MATMUL_ROWS])]
    columns = [Column("name", "Matmul"), Column("splits", "Splits"), *axes.values()]
    columns += [Column("stored", "Stored"), seconds_column("seconds", per_stage(plan, "Compute"))]
    left = sum(len(groups[at][1]) for at in ranked[_MAX_MATMUL_ROWS:])
    note = f"... and {left:,} more, which the plan's JSON lists" if left else ""
    return Table(columns, rows), note


def collectives(plan: PlanRecord) -> Table:
    """The collectives, costliest first. `total_seconds` is for all its runs, hidden or not."""
    columns = [Column(key, key.title()) for key in ("tensor", "kind", "phase", "axes")]
    columns += [count_column("group_size", "Devices"), Column("bytes", "Size", show_bytes)]
    columns += [count_column("count", "Runs"), seconds_column("seconds", "Each")]
    rows = []
    for record in sorted(plan.collectives, key=lambda each: -each["count"] * each["seconds"]):
        axes = axis_names(plan, record["axes"]) or "between stages"
        rows.append({**record, "axes": axes, "total_seconds": record["count"] * record["seconds"]})
    return by_keys([*columns, seconds_column("total_seconds", "In a step")], rows)


def baselines(plan: PlanRecord) -> Table:
    """The usual recipes beside the plan. One that can't apply has no figures."""

    def row(name: str, baseline: BaselineRecord) -> list[object]:
        if (seconds := baseline["step_seconds"]) is None:
            why = "not tried" if plan.stopped_early else "can't apply"
            return [name, None, None, None, None, why]
        degree, recipe = baseline["tensor_parallel"] or 1, baseline.get("recipe")
        is_split = degree > 1 and name != BEST_RECIPE
        return [
            name.replace("parallel", f"parallel, {degree} ways", 1) if is_split else name,
            seconds,
            seconds / plan.step_seconds - 1 if plan.step_seconds else None,
            baseline["peak_memory_bytes"],
            baseline["fits"],
            _tuned(Recipe(**recipe)) if recipe and name != BEST_RECIPE else "",
        ]

    rows = [row(*each) for each in plan.baselines.items()]
    columns = [
        Column("name", "Baseline"),
        seconds_column("step_seconds", "Step time"),
        Column("against_plan", "Against plan", "{:+.2%}".format),
        Column("peak_memory_bytes", "Memory", show_bytes),
        Column("fits", "Fits"),
        Column("note", "Note" if any(each[-1] for each in rows) else ""),
    ]
    return Table(columns, rows)


def _tuned(recipe: Recipe) -> str:
    parts = [f"micro-batch {recipe.micro_batch}"] if recipe.micro_batch else []
    if recipe.schedule:
        parts.append(recipe.schedule)
    if recipe.virtual_stages > 1:
        parts.append(f"{recipe.virtual_stages} virtual stages")
    if recipe.recompute != "none":
        parts.append(f"recompute {recipe.recompute}")
    return ", ".join(parts)


def stages(plan: PlanRecord) -> Table:
    """The stages, and for how many `seconds` each is busy. A plan with no pipeline has one."""
    rows = []
    for number, stage in enumerate(plan.pipeline):
        layers = ", ".join(label for label, *_ in fold(dict.fromkeys(stage["layers"])))
        figures = stage["seconds"], stage["peak_memory_bytes"], stage["micro_batches_in_flight"]
        rows.append([number, layers, len(stage["layers"]), *figures])
    columns = [
        count_column("stage", "Stage"),
        Column("layers", "Layers"),
        count_column("layer_count", "How many"),
        seconds_column("seconds", "Busy"),
        Column("peak_memory_bytes", "Memory", show_bytes),
        Column("micro_batches_in_flight", "Micro-batches held", "{:.4g}".format),
    ]
    return Table(columns, rows or [[0, "all", None, plan.step_seconds, plan.peak_memory_bytes, 1]])
