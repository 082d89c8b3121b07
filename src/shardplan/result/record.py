"""A finished plan as plain values. They are the keys of its file."""

import math
from numbers import Integral
from typing import Any, Literal, NotRequired, TypedDict

import msgspec
import numpy as np

from shardplan.errors import ShardplanError, unknown
from shardplan.graph.recomputation import Mode
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveKind
from shardplan.layout.layout import Layout
from shardplan.layout.shares import as_slice, share
from shardplan.request.precision import Storage
from shardplan.request.recipe import ExpertLayout, Method, ScheduleName
from shardplan.request.recipe_engine import Fit
from shardplan.request.request import Request
from shardplan.units import show_bytes, show_seconds

FORMAT = 1
# A plan this close to its bound is called optimal.
OPTIMAL_GAP = 1e-4

Phase = Literal["forward", "backward", "update"]


def spelled(key: str) -> str:
    """A kind of time or memory, as prose has it."""
    return key.replace("optimizer", "optimiser").replace("kv_cache", "KV cache")


class OperatorRecord(TypedDict):
    """`roles` says what each mesh axis splits."""

    type: str
    splits: list[list[int]]
    roles: list[str | None]
    seconds: float
    context_parallel: NotRequired[list[Method]]


class TensorRecord(TypedDict):
    """As it is stored, arrives or is produced. `pending` lists the axes with a partial sum."""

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


class StageRecord(TypedDict):
    """`seconds` is how long the stage is busy in a step."""

    layers: list[str]
    seconds: float
    peak_memory_bytes: int
    micro_batches_in_flight: float


class RecipeRecord(TypedDict):
    """The arguments of `estimate`."""

    dp: int
    tp: int
    cp: int
    ep: int
    pp: int
    virtual_stages: int
    micro_batch: int | None
    zero: int
    recompute: Mode
    sequence_parallel: bool
    schedule: NotRequired[ScheduleName]  # unless it is the one that `virtual_stages` implies
    expert_tp: NotRequired[int]  # unless it is what `ep` and `dp` imply


class BaselineRecord(TypedDict):
    """The figures are None where the recipe can't apply."""

    step_seconds: float | None
    fits: bool
    peak_memory_bytes: int | None
    tensor_parallel: int | None
    recipe: NotRequired[RecipeRecord | None]
    seconds_by_kind: NotRequired[dict[str, float]]  # of the best recipe alone


class ServingRecord(TypedDict):
    """Of a decoding step. The times with prompts are None unless their lengths were given."""

    context: int
    token_seconds: float
    first_token_seconds: float | None
    shared_token_seconds: float | None
    tokens_per_second_per_device: float
    largest_batch: int


def time_per_token(serving: ServingRecord) -> float:
    """With the prompts that share a step, if their lengths are known."""
    return serving["shared_token_seconds"] or serving["token_seconds"]


class ChangeRecord(TypedDict):
    """The figures are those after it and the changes before it. `memory_bytes` counts loading."""

    settings: dict[str, dict[str, Any]]  # by file, the keys to set; None for one to remove
    flags: str  # empty if only a file can state it
    alters: str | None  # how it changes the training's maths, if it does
    step_seconds: float
    memory_bytes: int
    at_start_up: bool  # whether those bytes are taken while loading, and not in a step
    host_memory_bytes: int
    fits: bool


class AdviceRecord(TypedDict):
    """One way to make a run fit, or make it quicker. `flags` are those of all its changes."""

    flags: str
    changes: list[ChangeRecord]


class SettingsRecord(TypedDict):
    """What an estimate read from settings files. `tool` is the format to export it to."""

    files: list[str]
    tool: str
    assumed: list[str]
    unmodelled: list[str]
    advice: list[AdviceRecord]


class OperatorLayouts(TypedDict):
    """Layouts as `Layout` prints them."""

    inputs: list[str]
    outputs: list[str]


class StageLayouts(TypedDict):
    """Every choice of one stage. Each tensor has a layout for each of its copies."""

    operators: dict[str, OperatorLayouts]
    tensors: dict[str, dict[str, str]]
    blocks: NotRequired[list[tuple[int, int]]]  # in a pipeline, the ends of each run of them


class Searched(msgspec.Struct, frozen=True):
    """How much of the space the search covered."""

    meshes: int
    solved: int
    too_large: int
    most_stages: int = 1
    most_micro_batches: int = 1
    left_out: int = 0  # candidates that were neither tried nor ruled out
    # None where the plan's own bound is this one, and so says nothing of those left out.
    bound_without_left_out_seconds: float | None = None


class Context(msgspec.Struct, frozen=True):
    """What reports, exporters and solving again need. Its form is not a public interface."""

    request: Request
    cluster: Cluster
    graph: dict[str, Any]
    storages: list[Storage]
    searched: Searched
    stages: list[StageLayouts]
    fallback_seconds: float  # what running the operators with no rule unsplit costs
    config: dict[str, Any] | None = None
    source: dict[str, Any] | None = None  # the graph before adapters or caches were added
    # For a target that is launched with a recipe: how it lays experts out, and its own budget.
    experts: ExpertLayout = None
    fit: Fit | None = None


class PlanRecord(
    msgspec.Struct, frozen=True, kw_only=True, dict=True, rename={"_context": "private"}
):
    """Every figure and layout of a plan. `shardplan.Plan` adds what can be asked of it."""

    format: int
    status: Literal["optimal", "feasible"]
    stopped_early: bool
    step_seconds: float
    step_seconds_range: list[float] | None = None
    smallest_step_seconds: float | None
    lower_bound_seconds: float
    target: str | None = None
    unrestricted_step_seconds: float | None = None
    peak_memory_bytes: int
    memory_limit_bytes: int
    host_memory_bytes: int = 0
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
    virtual_stages: int = 1
    schedule: ScheduleName | None = None  # of a training pipeline
    pipeline: list[StageRecord] = []
    recomputed: dict[str, Mode] = {}
    loss_chunks: int = 1
    recipe: RecipeRecord | None = None
    serving: ServingRecord | None = None
    settings: SettingsRecord | None = None
    baselines: dict[str, BaselineRecord]
    fallbacks: list[str]
    operators: dict[str, OperatorRecord]
    tensors: dict[str, TensorRecord]
    collectives: list[CollectiveRecord]
    _context: Context

    def __repr__(self) -> str:
        stages = f", {self.stages} stages" if self.stages > 1 else ""
        return (
            f"Plan({show_seconds(self.step_seconds)} a step, within {self.gap:.2%} of the best,"
            f" {show_bytes(self.peak_memory_bytes)} a device{'' if self.fits else ', too much'},"
            f" mesh {'x'.join(map(str, self.mesh))}{stages})"
        )

    @property
    def gap(self) -> float:
        """How much slower than the best plan in the searched space this one can be, as a share."""
        return self._gap_to(self.lower_bound_seconds)

    @property
    def _gap_without_left_out(self) -> float:
        """The same among the candidates that were tried or ruled out."""
        bound = self._context.searched.bound_without_left_out_seconds
        return self.gap if bound is None else self._gap_to(bound)

    def _gap_to(self, bound_seconds: float) -> float:
        if self.step_seconds == bound_seconds:
            return 0.0
        return self.step_seconds / max(bound_seconds, 1e-9) - 1

    @property
    def fits(self) -> bool:
        """Whether it is within the memory limit. Only an estimate may not be."""
        engine_holds_it = self._context.fit is None or self._context.fit.spare_bytes >= 0
        fits_host = self.host_memory_bytes <= self._host_limit_bytes
        return engine_holds_it and fits_host and self.peak_memory_bytes <= self.memory_limit_bytes

    @property
    def _host_limit_bytes(self) -> int:
        return self._context.request.host_limit_on(self._context.cluster)

    @property
    def _is_estimate(self) -> bool:
        """Whether its recipe was given, and not searched."""
        return self.recipe is not None and not self.baselines

    def share(self, tensor: str, rank: int) -> tuple[slice | list[int], ...]:
        """The part of an input or a parameter that a rank holds, as an index for each dimension.

        An index is a slice, or a list of positions where the part has gaps. An input is one
        micro-batch. Ranks go stage by stage, and hold nothing of another stage's tensors.
        """
        devices = math.prod(self.mesh) * self.stages
        if tensor not in self.tensors:
            raise unknown("tensor", tensor, self.tensors)
        if not isinstance(rank, Integral) or not 0 <= int(rank) < devices:
            raise ShardplanError(f"rank {rank!r} is not among the plan's; use 0 to {devices - 1}")
        stage, *device = map(int, np.unravel_index(rank, [self.stages, *self.mesh]))
        if tensor not in (layouts := self._context.stages[stage]["tensors"]):
            return tuple(slice(0, 0) for _ in self.tensors[tensor]["shape"])
        layout, shape = Layout.parse(layouts[tensor]["source"]), self.tensors[tensor]["shape"]
        own = share(tuple(shape), layout, self.mesh, tuple(device))
        return tuple(as_slice(each) or each.tolist() for each in own)
