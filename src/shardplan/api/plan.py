"""The plan that users hold: its record, and the questions that it can answer.

Reports and sweeps are imported when they are asked for, since most runs need few of them.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from shardplan import files
from shardplan.api.exporting import checked_format, exported, save
from shardplan.engines.registry import find_engine
from shardplan.graph.parts import Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import MeshLike
from shardplan.operators.strategy import Strategy
from shardplan.planner.replan import Changes, replan
from shardplan.render.canvas import Picture
from shardplan.render.tables import Page, Table
from shardplan.request.pins import name_of
from shardplan.result.plan_file import plan_json, read_plan
from shardplan.result.record import PlanRecord
from shardplan.result.saved_strategies import chosen_strategy
from shardplan.search.warm_start import WarmStart

if TYPE_CHECKING:
    from shardplan.analysis.rows import Sweep


class Plan(PlanRecord, frozen=True):
    """A layout for every operator and tensor. The attributes are the keys of the plan's JSON."""

    @classmethod
    def _of(cls, record: PlanRecord, warm_start: WarmStart | None = None) -> "Plan":
        plan = cls(**msgspec.structs.asdict(record))
        vars(plan)["_kept_warm_start"] = warm_start
        return plan

    @property
    def _warm_start(self) -> WarmStart | None:
        """What its search left for a later one. A plan that was loaded has none."""
        return vars(self).get("_kept_warm_start")

    def __str__(self) -> str:
        from shardplan.report.summary import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from shardplan.report.summary import summary_html

        return summary_html(self)

    def table(self, name: str) -> Table:
        """Its `operators`, `collectives`, `baselines` or `stages`."""
        from shardplan.report.plan_tables import plan_table

        return plan_table(self, name)

    def picture(self, kind: str, name: str | Tensor | None = None) -> Picture:
        """Its `time`, `baselines`, `memory` or `schedule`, an operator's `shards`, or a `layer`."""
        from shardplan.report.pictures.of_plan import Pictures

        return Pictures(self).drawn(kind, None if name is None else name_of(name))

    def strategy(self, name: str | Tensor) -> Strategy:
        """The strategy that an operator was given, with its forward time alone."""
        return chosen_strategy(self, name_of(name))

    def explain(self, name: str | Tensor | None = None) -> Page:
        """What limits the plan; or what an operator or a tensor chose, and what else it could."""
        from shardplan.report.explanation import explanation

        return explanation(self, name)

    def diff(self, other: "Plan") -> Page:
        """What changes from this plan to another, and what that costs."""
        from shardplan.report.difference import difference

        return difference(self, other)

    def replan(
        self,
        *,
        pins: Mapping[Any, Sequence[Any] | Strategy | None] | None = None,
        memory: str | float | None = None,
        batch: int | str | None = None,
        cluster: Cluster | None = None,
        mesh: MeshLike | None = None,
        gap: str | float | None = None,
        time_limit: str | float | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> "Plan":
        """The plan of the same request with these changes. It reuses the work that still holds.

        `pins` join the plan's own, and a pin of None removes one. `mesh="auto"` searches the mesh.
        """
        changes = Changes(pins, memory, batch, cluster, mesh, gap, time_limit)
        return Plan._of(*replan(self, self._warm_start, changes, progress))

    def sweep(
        self,
        *,
        memory: Iterable[str | float] | str | float | None = None,
        device: Iterable[str] | str | None = None,
        devices: Iterable[int] | int | str | None = None,
        batch: Iterable[int] | int | str | None = None,
        scale_batch: bool = False,
        tokens: float | str | None = None,
        price: float | Mapping[str, float] | None = None,
        latency: str | float | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> "Sweep":
        """A row for each combination of these values. The arguments are `shardplan sweep`'s.

        `devices="fewest"` and `batch="largest"` look for the edge of what fits. For a decoding
        step, `latency` is the most time per token, such as `"50ms"`, and marks the best row.
        """
        from shardplan.analysis.budget import Budget
        from shardplan.analysis.sweep import Ranges, sweep

        ranges = Ranges(memory, device, devices, batch, scale_batch)
        return sweep(self, self._warm_start, ranges, Budget(self, tokens, price), latency, progress)

    def export(
        self, to: str, path: files.PathLike | None = None, *, overwrite: bool = False
    ) -> str:
        """The text that `shardplan export --to` writes. With a `path`, it is saved there too.

        DeepSpeed's JSON can have no comments, so its verdict goes to standard error.
        """
        text, verdict = exported(self, to)
        if path is not None:
            save(path, text, to, overwrite)
        if checked_format(to) == "deepspeed":
            print(verdict, file=sys.stderr)
        return text

    def to_json(self) -> str:
        """The text that `save` writes: a line for each operator, tensor and collective."""
        return plan_json(self)

    def save(self, path: files.PathLike) -> None:
        """Write the plan as JSON. If that fails, a file already at `path` stays as it was."""
        files.write(path, self.to_json().encode())

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Open a saved plan."""
        return read_plan(path, cls, find_engine)
