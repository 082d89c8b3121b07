"""The rows that `shardplan measure` writes: a saved plan, and the time that it took.

A row's plan keeps its layouts, and is priced again for each cluster that a fit tries.
"""

import csv
import hashlib
import io
import os
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from shardplan import files
from shardplan.api.plan import Plan
from shardplan.calibration.measurements import Vector
from shardplan.calibration.table import Row
from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.names import preset_key, sibling_preset
from shardplan.result.record import PlanRecord
from shardplan.result.restore import restored
from shardplan.result.stage_readout import StageReadout

# `stage` is filled in if one rank of that stage ran alone.
PLAN_COLUMNS = ("plan", "plan_hash", "stage", "device")
_HEADER = ["model", *PLAN_COLUMNS, "step_seconds"]


def predicted(plan: PlanRecord, stage: int | None) -> tuple[float, int]:
    """Return a step's seconds and peak bytes. One rank of a stage, alone, waits for no other."""
    solution, stages = restored(plan)
    if stage is None:
        return solution.step_ns / 1e9, solution.peak_bytes
    ns = StageReadout(solution, stages, stage).ns_by_kind()
    return (sum(ns.values()) - ns["communication"]) / 1e9, solution.points[stage].peak


@dataclass(frozen=True, eq=False)
class PlanTime:
    """One step of a saved plan."""

    plan: PlanRecord
    stage: int | None
    seconds: Vector

    def predicted_seconds(self, cluster: Cluster) -> Vector:
        """What its layouts take on as many of these devices."""
        context = self.plan._context
        context = msgspec.structs.replace(
            context, cluster=replace(cluster, devices=context.cluster.devices)
        )
        return np.array(
            [predicted(msgspec.structs.replace(self.plan, _context=context), self.stage)[0]]
        )


def plan_time(row: Row, folder: Path, cluster: Cluster) -> PlanTime:
    """Read a row whose plan's path starts from a folder."""
    device, wanted = row.cells.get("device"), preset_key(cluster.device.name)
    if device and wanted and wanted not in (preset_key(device), sibling_preset(device)):
        raise ShardplanError(
            f"it was measured on {device}, and not on {cluster.device.name}; give --cluster that"
            " device, or remove this row"
        )
    plan = Plan.load(path := folder / row.cells["plan"])
    if row.cells.get("plan_hash", "").lower() not in ("", _hash_of(plan)):
        raise ShardplanError(
            f"{path} is no longer the plan that was measured; restore it, or remove this row"
        )
    stage = row.count("stage", least=0) if "stage" in row.cells else None
    if stage and stage >= plan.stages:
        raise ShardplanError(f"stage is {stage}, but {path} has stages 0 to {plan.stages - 1}")
    return PlanTime(plan, stage, np.array([row.number("step_seconds")]))


def earlier_rows(path: Path) -> list[list[str]]:
    """Return what is in a file to be added to. Any other file than one of these is refused."""
    text = files.read(path, str) if path.is_file() else ""
    rows = [row for row in csv.reader(io.StringIO(text)) if any(row)] or [_HEADER]
    if [cell.strip().lower() for cell in rows[0]] != _HEADER:
        raise ShardplanError(
            f"{path} doesn't start with {','.join(_HEADER)}, so it takes no row; name a new file"
        )
    return rows


def add_row(path: Path, plan_path: Path, time: PlanTime, device: str) -> None:
    """Write one more row. Each path starts with a dot, so no spreadsheet takes it for a formula."""
    relative = os.path.relpath(plan_path.resolve(), path.resolve().parent)
    assert time.plan._context.config
    model, stage = time.plan._context.config["model_type"], "" if time.stage is None else time.stage
    row = [model, f"./{relative}", _hash_of(time.plan), stage, device, f"{time.seconds[0]:.6e}"]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([*earlier_rows(path), row])
    files.write(path, text.getvalue().encode())


def _hash_of(plan: PlanRecord) -> str:
    """It starts with a letter, so no spreadsheet takes it for a number."""
    context = plan._context
    choices = context.graph, context.stages, plan.mesh, plan.micro_batches, plan.recomputed
    text = msgspec.json.encode((*choices, plan.schedule, plan.tensors, plan.target), order="sorted")
    return f"h{hashlib.sha256(text).hexdigest()[:12]}"
