"""The pictures of a plan, by name."""

from functools import cached_property

from shardplan.errors import ShardplanError, unknown
from shardplan.layout import pictures as shards
from shardplan.layout.layout import Layout
from shardplan.render.canvas import Picture
from shardplan.render.folding import fold
from shardplan.render.text import compact
from shardplan.report.pictures import bars, layer, memory, schedule
from shardplan.report.plan_tables import is_matmul
from shardplan.result.record import PlanRecord
from shardplan.result.restore import restored
from shardplan.result.saved_strategies import operator_layouts
from shardplan.result.stage_readout import StageReadout
from shardplan.search.solution import Solution
from shardplan.step.pipeline.stages import Stages

KINDS = ("time", "baselines", "memory", "shards", "layer", "schedule")


class Pictures:
    """Draws a plan's pictures, which share one reading of its choices."""

    def __init__(self, plan: PlanRecord) -> None:
        self._plan = plan

    def drawn(self, kind: str, name: str | None = None) -> Picture:
        """What `Plan.picture` gives."""
        plan = self._plan
        if kind not in KINDS:
            raise unknown("picture", kind, KINDS)
        if kind == "shards":
            return self._shards(name)
        if kind == "layer":
            step = self._restored[0].pricing.step
            return layer.layer(plan, step.graph, step.blocks, name)
        if name is not None:
            raise ShardplanError(f"the {kind} picture is of the whole plan; leave out {name!r}")
        if kind == "schedule":
            return schedule.schedule(self._restored[0])
        if kind == "memory":
            peaks = [point.peak for point in self._restored[0].points]
            fullest = peaks.index(max(peaks))
            return memory.memory(plan, StageReadout(*self._restored, fullest), fullest)
        return bars.time(plan) if kind == "time" else bars.baselines(plan)

    @cached_property
    def _restored(self) -> tuple[Solution, Stages]:
        return restored(self._plan)

    def _shards(self, name: str | None) -> Picture:
        plan = self._plan
        nodes = {node["name"]: node for node in plan._context.graph["nodes"]}
        name = self._slowest_matmul() if name is None else name
        if name not in nodes:
            raise unknown("operator", name, nodes)
        stage, chosen = operator_layouts(plan)[name]
        results = [name, *(f"{name}:{at}" for at in range(1, len(chosen["outputs"])))]
        inputs, sources = nodes[name]["inputs"], plan._context.graph["tensors"]
        labels = ["Weight" if sources.get(n, {}).get("parameter") else "Input" for n in inputs]
        labels += ["Result"] * len(results)
        tensors, layouts = [*inputs, *results], [*chosen["inputs"], *chosen["outputs"]]
        operands = [
            shards.Operand(label, tuple(plan.tensors[tensor]["shape"]), Layout.parse(layout))
            for label, tensor, layout in zip(labels, tensors, layouts, strict=True)
        ]
        operator = plan.operators[name]
        title = f"{name}: {operator['type']}, split {compact(operator['splits'])}"
        first = stage * (plan._context.cluster.devices // plan.stages)
        return shards.shards(title, operands, plan.mesh, first)

    def _slowest_matmul(self) -> str:
        """The matmul, or else the operator, that takes longest over all the layers that have it."""
        operators = self._plan.operators

        def rank(group: tuple[str, list[str], str]) -> tuple[bool, float]:
            _, names, type = group
            seconds = sum(operators[name]["seconds"] for name in names)
            return is_matmul(type) and not type.endswith("Attention"), seconds

        return max(fold({name: operators[name]["type"] for name in operators}), key=rank)[1][0]
