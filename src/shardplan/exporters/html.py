"""A plan as one web page, which needs no other file and no network."""

from shardplan.planner.plan import Plan
from shardplan.report import plan_tables, summary
from shardplan.report.html import rendered, stacked
from shardplan.report.pictures.of_plan import KINDS, Pictures


def written(plan: Plan) -> str:
    """The answer, the pictures, the reasons, and then every operator."""
    pictures, (answer, request) = Pictures(plan), summary.facts(plan)
    tables = [part for pair in summary.tables(plan) for part in pair]
    return rendered(
        "report.html",
        model=plan._context.graph["name"],
        cluster=plan._context.cluster,
        answer=stacked(answer),
        request=stacked(request),
        pictures=stacked(*map(pictures.drawn, KINDS)),
        tables=stacked(*tables, plan.pipeline and plan_tables.stages(plan)),
        operators=plan_tables.operators(plan),
    )
