"""A plan, and its file."""

import math
from numbers import Integral
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np

from shardplan import files
from shardplan.errors import ShardplanError, unknown
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.units import show_bytes, show_seconds
from shardplan.layout.layout import Layout
from shardplan.layout.shares import as_slice, share
from shardplan.planner.precision import Storage
from shardplan.planner.request import Request

FORMAT = 1
# A plan this close to its bound is called optimal.
OPTIMAL_GAP = 1e-4

Phase = Literal["forward", "backward", "update"]


def spelled(key: str) -> str:
    """A kind of time or memory, as prose has it."""
    return key.replace("optimizer", "optimiser")


class OperatorRecord(TypedDict):
    """`roles` says what each mesh axis splits."""

    type: str
    splits: list[list[int]]
    roles: list[str | None]
    seconds: float


class TensorRecord(TypedDict):
    """As it is stored, arrives or is produced. `pending` lists the axes with a pending sum."""

    shape: list[int]
    dtype: str
    axes: list[list[int]]
    pending: list[int]


class CollectiveRecord(TypedDict):
    """`bytes` and `seconds` are for one run of it, hidden or not."""

    kind: CollectiveKind
    phase: Phase
    tensor: str
    group_size: int
    bytes: int
    count: int
    seconds: float
    axes: list[int]


class BaselineRecord(TypedDict):
    """The figures are None where the recipe can't apply."""

    step_seconds: float | None
    fits: bool
    peak_memory_bytes: int | None
    tensor_parallel: int | None


class OperatorLayouts(TypedDict):
    """Layouts as `Layout` prints them."""

    inputs: list[str]
    outputs: list[str]


class StageLayouts(TypedDict):
    """Every choice of one stage. Each tensor has a layout for each of its stops."""

    operators: dict[str, OperatorLayouts]
    tensors: dict[str, dict[str, str]]


class Searched(msgspec.Struct, frozen=True):
    """How much of the space the search covered."""

    meshes: int
    solved: int
    too_large: int


class Context(msgspec.Struct, frozen=True):
    """What reports, exporters and solving again need. Its form is not a public interface."""

    request: Request
    cluster: Cluster
    graph: dict[str, Any]
    storages: list[Storage]
    searched: Searched
    stages: list[StageLayouts]
    fallback_seconds: float  # what running the operators with no rule unsplit costs


class Plan(msgspec.Struct, frozen=True, kw_only=True, rename={"_context": "private"}):
    """A layout for every operator and tensor. The attributes are the keys of the plan's JSON."""

    format: int
    status: Literal["optimal", "feasible"]
    stopped_early: bool
    step_seconds: float
    smallest_step_seconds: float | None
    lower_bound_seconds: float
    target: str | None = None
    unrestricted_step_seconds: float | None = None
    peak_memory_bytes: int
    memory_limit_bytes: int
    parameter_count: int
    trained_parameter_count: int
    tokens_per_second: float | None
    utilization: float
    seconds_by_kind: dict[str, float]
    memory_bytes_by_kind: dict[str, int]
    mesh: list[int]
    mesh_axes: list[str]
    micro_batches: int
    stages: int
    baselines: dict[str, BaselineRecord]
    fallbacks: list[str]
    operators: dict[str, OperatorRecord]
    tensors: dict[str, TensorRecord]
    collectives: list[CollectiveRecord]
    _context: Context

    def __repr__(self) -> str:
        return (
            f"Plan({show_seconds(self.step_seconds)} a step, within {self.gap:.2%} of the best,"
            f" {show_bytes(self.peak_memory_bytes)} a device, mesh {'x'.join(map(str, self.mesh))})"
        )

    def __str__(self) -> str:
        from shardplan.report.summary import summary  # a plan shows itself; report sits above it

        return summary(self)

    @property
    def gap(self) -> float:
        """How much slower than the best plan in the searched space this one can be, as a share."""
        if self.step_seconds == self.lower_bound_seconds:
            return 0.0
        return self.step_seconds / max(self.lower_bound_seconds, 1e-9) - 1

    def share(self, tensor: str, rank: int) -> tuple[slice | list[int], ...]:
        """The part of an input or a parameter that a rank holds, as an index for each dimension.

        An index is a slice, or a list of positions where the part has gaps.
        """
        layouts, devices = self._context.stages[0]["tensors"], math.prod(self.mesh)
        if tensor not in self.tensors:
            raise unknown("tensor", tensor, self.tensors)
        if not isinstance(rank, Integral) or not 0 <= int(rank) < devices:
            raise ShardplanError(f"rank {rank!r} is not among the plan's; use 0 to {devices - 1}")
        device = tuple(map(int, np.unravel_index(rank, self.mesh)))
        layout, shape = Layout.parse(layouts[tensor]["source"]), self.tensors[tensor]["shape"]
        own = share(tuple(shape), layout, self.mesh, device)
        return tuple(as_slice(each) or each.tolist() for each in own)

    def to_json(self) -> str:
        """The text that `save` writes: a line for each operator, tensor and collective."""
        return files.outlined(msgspec.to_builtins(self), _OPENED)

    def save(self, path: files.PathLike) -> None:
        """Write the plan as JSON. If that fails, a file already at `path` stays as it was."""
        files.write(path, self.to_json().encode())

    @classmethod
    def load(cls, path: files.PathLike) -> "Plan":
        """Open a saved plan."""
        content = files.read_json_object(path)
        version = content.get("format")
        with files.naming(path):
            if not isinstance(version, int):
                raise ShardplanError("not a plan: it has no format number; save one with --output")
            if version > FORMAT:
                raise ShardplanError(
                    f"the plan has format {version}, and this shardplan reads up to {FORMAT};"
                    " upgrade shardplan"
                )
            try:
                return msgspec.convert(content, cls)
            except msgspec.ValidationError as error:
                raise ShardplanError(f"the plan is damaged: {error}; plan it again") from None


# The objects and lists that get a line for each entry, so that two plans diff well.
_LISTS: dict[str, Any] = {name: {} for name in ("baselines", "operators", "tensors", "nodes")}
_OPENED = _LISTS | {"collectives": {}, "private": {"graph": _LISTS, "stages": {"*": _LISTS}}}
