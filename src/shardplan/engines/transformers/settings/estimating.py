"""The estimate for some settings files, with what was read and the advice."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from shardplan.engines.transformers.settings.advice import Adviser
from shardplan.engines.transformers.settings.changes import WITHOUT_FLAGS, backend_tool
from shardplan.engines.transformers.settings.choosing import Choice
from shardplan.engines.transformers.settings.reading import Settings
from shardplan.errors import warn
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster
from shardplan.result.record import PlanRecord, SettingsRecord


def with_settings(
    settings: Settings,
    flags: Mapping[str, Any],
    graph: Graph,
    cluster: Cluster,
    estimate: Callable[[Any], PlanRecord],
) -> PlanRecord:
    """`estimate` prices a whole set of options. The `flags` override the files."""
    choice = Choice(settings, flags, graph, cluster)
    for text in choice.warnings:
        warn(text)
    for text in choice.unmodelled:
        warn(f"not modelled: {text}")
    plan = estimate(choice.options)

    def priced(more: Mapping[str, Any]) -> PlanRecord:
        edited = settings.overridden(**{name: more.get(name) for name in WITHOUT_FLAGS})
        typed = {keyword: more[keyword] for keyword in more if keyword not in WITHOUT_FLAGS}
        return estimate(Choice(edited, {**flags, **typed}, graph, cluster).options)

    record: SettingsRecord = {
        "files": list(settings.kinds),
        "tool": "axolotl" if settings.file_of("axolotl") else backend_tool(settings).name,
        "assumed": choice.assumed,
        "unmodelled": choice.unmodelled,
        "advice": Adviser(settings, graph, plan, priced).advice(),
    }
    return structs.replace(plan, settings=record)
