"""A plan as one web page, which needs no other file and no network."""

from shardplan.render.folding import fold
from shardplan.render.html import rendered, stacked
from shardplan.render.text import compact
from shardplan.report import plan_tables, summary
from shardplan.report.asked import asked
from shardplan.report.explanation import explanations
from shardplan.report.pictures.of_plan import KINDS, Pictures
from shardplan.result.record import PlanRecord

_MAX_EXPLAINED = 12


def written(plan: PlanRecord) -> str:
    """The answer, the pictures, the reasons, and then every operator."""
    tables = [part for pair in summary.tables(plan) for part in pair]
    matmuls = _costliest_matmuls(plan)
    why, each_why = explanations(plan, matmuls.values())
    kinds = [kind for kind in KINDS if kind != "schedule" or plan.stages > 1]
    return rendered(
        "report.html",
        model=plan._context.graph["name"],
        cluster=plan._context.cluster,
        answer=stacked(summary.answer(plan)),
        request=stacked(asked(plan)),
        pictures=stacked(*map(Pictures(plan).drawn, kinds)),
        tables=stacked(*tables, plan.pipeline and plan_tables.stages(plan)),
        why=stacked(why),
        matmuls=dict(zip(matmuls, map(stacked, each_why), strict=True)),
        operators=plan_tables.operators(plan),
    )


def _costliest_matmuls(plan: PlanRecord) -> dict[str, str]:
    """For each matmul that repeats alike over layers, its label and its first one's name."""
    matmuls = {name: op for name, op in plan.operators.items() if plan_tables.is_matmul(op["type"])}
    groups = fold({name: compact(operator["splits"]) for name, operator in matmuls.items()})
    groups.sort(key=lambda group: -sum(matmuls[name]["seconds"] for name in group[1]))
    return {label: names[0] for label, names, _ in groups[:_MAX_EXPLAINED]}
