"""Measured training steps: their CSV file, and a fit that prices each only a few times."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardplan import files
from shardplan.api.planning import estimate
from shardplan.calibration.constants import Constant, with_values
from shardplan.calibration.fitting import Fit
from shardplan.calibration.measured_plans import PLAN_COLUMNS, plan_time
from shardplan.calibration.measurements import Series, Vector
from shardplan.calibration.table import Row, read_rows
from shardplan.errors import ShardplanError, unknown
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster
from shardplan.importers.load import load

MAX_ROWS = 100

_COUNTS = ("dp", "tp", "cp", "ep", "pp", "micro_batch", "virtual_stages", "expert_tp")
_WORDS = ("recompute", "precision", "optimizer", "framework", "schedule")
_MEASUREMENT = ("model", "batch", "seq", "step_seconds", "devices", "notes")
_COLUMNS = (*_MEASUREMENT, *_COUNTS, "zero", "sequence_parallel", *_WORDS, *PLAN_COLUMNS)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# A whole step's price errs by about this much for reasons that no hardware constant explains.
_STEP_NOISE = 0.08
# In each round, a slope is taken between an efficiency and one that is this much slower. The first
# is wide, since a network that hides behind the links, or behind compute, has no slope nearby.
_SLOWER = (2.0, 1.1, 1.1, 1.1, 1.1)
_CLOSE_ENOUGH = 0.002


@dataclass(frozen=True, eq=False)
class StepTime:
    """One step of one model under one recipe."""

    place: str
    graph: Graph
    devices: int
    recipe: dict[str, Any]
    seconds: Vector
    _known: dict[Cluster, float] = field(default_factory=dict)

    def predicted_seconds(self, cluster: Cluster) -> Vector:
        """What `estimate` gives."""
        if cluster not in self._known:
            with files.naming(self.place):
                plan = estimate(self.graph, replace(cluster, devices=self.devices), **self.recipe)
            self._known[cluster] = plan.step_seconds
        return np.array([self._known[cluster]])


def read_step_table(path: files.PathLike, cluster: Cluster) -> list[Series]:
    """A column that isn't known is refused, since it may be a recipe's flag under another name."""
    steps: list[Series] = []
    for row in read_rows(path, ["model", "step_seconds"], MAX_ROWS):
        with files.naming(place := f"{path}: line {row.line}"):
            if strange := [name for name in row.cells if name not in _COLUMNS]:
                refusal = unknown("column", strange[0], _COLUMNS)
                raise ShardplanError(f"{refusal} (to leave it unread, name it notes)")
            if "plan" in row.cells:
                steps.append(plan_time(row, Path(path).parent, cluster))
                continue
            recipe, seconds = _recipe(row), np.array([row.number("step_seconds")])
            devices = _devices(row, recipe, cluster)
            steps.append(StepTime(place, _graph(row, Path(path).parent), devices, recipe, seconds))
    return steps


def _graph(row: Row, folder: Path) -> Graph:
    if not (model := row.cells.get("model")):
        raise ShardplanError("model is empty; write a name such as llama3-8b, or a file's")
    sizes: dict[str, Any] = {key: row.count(key) for key in ("batch", "seq") if key in row.cells}
    graph = load(folder / model if os.access(folder / model, os.F_OK) else model, **sizes)
    if graph._config and len(sizes) < 2:
        raise ShardplanError(f"{model} needs its batch and its seq; fill in both columns")
    return graph


def _recipe(row: Row) -> dict[str, Any]:
    recipe: dict[str, Any] = {key: row.count(key) for key in _COUNTS if key in row.cells}
    recipe |= {key: row.cells[key].lower() for key in _WORDS if key in row.cells}
    if "zero" in row.cells:
        recipe["zero"] = row.count("zero", least=0)
    if written := row.cells.get("sequence_parallel"):
        if written.lower() not in _TRUTH:
            raise ShardplanError(f"sequence_parallel is {written!r}; write true or false")
        recipe["sequence_parallel"] = _TRUTH[written.lower()]
    return recipe


def _devices(row: Row, recipe: dict[str, Any], cluster: Cluster) -> int:
    if "devices" in row.cells:
        return row.count("devices")
    if "dp" in recipe:
        return int(recipe["dp"] * recipe.get("cp", 1) * recipe.get("tp", 1) * recipe.get("pp", 1))
    return cluster.devices


def _slowness(constant: Constant, cluster: Cluster) -> float:
    value = constant.of(cluster)
    return 1 / value if constant.is_a_rate else value


@dataclass(frozen=True, eq=False)
class _Tangent:
    """Steps' times near one cluster. They are almost linear in launches and 1 / efficiencies."""

    near: Cluster
    near_seconds: Vector
    slopes: dict[Constant, Vector]
    seconds: Vector

    def predicted_seconds(self, cluster: Cluster) -> Vector:
        seconds = self.near_seconds
        for constant, slope in self.slopes.items():
            change = _slowness(constant, cluster) - _slowness(constant, self.near)
            seconds = seconds + slope * change
        return np.maximum(seconds, self.near_seconds / 1000)


def _priced(steps: Sequence[Series], cluster: Cluster) -> Vector:
    return np.concatenate([step.predicted_seconds(cluster) for step in steps])


def _in_turn(fit: Fit, candidates: Sequence[Constant]) -> dict[Constant, float]:
    """Few rows leave many answers, so a later constant is freed only if that determines more."""
    firsts = (candidates[: count + 1] for count in range(len(candidates)))
    return max(map(fit.determined_values, firsts), key=len)


def values_from_steps(
    cluster: Cluster, steps: Sequence[Series], candidates: Sequence[Constant]
) -> dict[Constant, float]:
    """Fit a tangent, then move to its answer, until the tangent is right there."""
    measured = np.concatenate([step.seconds for step in steps])
    near, near_seconds = cluster, _priced(steps, cluster)
    values: dict[Constant, float] = {}
    for factor in _SLOWER:
        slopes = {}
        for constant in candidates:
            value = constant.of(near)
            slower = value / factor if constant.is_a_rate else value + constant.small
            moved = with_values(near, {constant: slower})
            change = _slowness(constant, moved) - _slowness(constant, near)
            slopes[constant] = (_priced(steps, moved) - near_seconds) / change
        tangent = _Tangent(near, near_seconds, slopes, measured)
        values = _in_turn(Fit(cluster, [tangent], _STEP_NOISE), candidates)
        near = with_values(cluster, values)
        near_seconds, expected = _priced(steps, near), tangent.predicted_seconds(near)
        candidates = list(values)
        if not values or np.allclose(near_seconds, expected, _CLOSE_ENOUGH, 0):
            break
    return values
