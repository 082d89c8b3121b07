"""A plan, and its file."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

import msgspec
import numpy as np

from shardplan import files
from shardplan.errors import ShardplanError, unknown
from shardplan.graph.graph import Tensor
from shardplan.graph.recomputation import Mode
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.mesh import MeshLike
from shardplan.hardware.units import show_bytes, show_seconds
from shardplan.layout.layout import Layout
from shardplan.layout.shares import as_slice, share
from shardplan.operators.strategy import Strategy
from shardplan.planner.integrity import check_parts
from shardplan.planner.pins import name_of
from shardplan.planner.precision import Storage
from shardplan.planner.request import Request
from shardplan.planner.rings import Method
from shardplan.planner.saved_strategies import chosen_strategy

if TYPE_CHECKING:
    from shardplan.exploring.rows import Sweep
    from shardplan.report.pictures import Picture
    from shardplan.report.tables import Page, Table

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


class BaselineRecord(TypedDict):
    """The figures are None where the recipe can't apply."""

    step_seconds: float | None
    fits: bool
    peak_memory_bytes: int | None
    tensor_parallel: int | None
    recipe: NotRequired[RecipeRecord | None]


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


class OperatorLayouts(TypedDict):
    """Layouts as `Layout` prints them."""

    inputs: list[str]
    outputs: list[str]


class StageLayouts(TypedDict):
    """Every choice of one stage. Each tensor has a layout for each of its stops."""

    operators: dict[str, OperatorLayouts]
    tensors: dict[str, dict[str, str]]
    blocks: NotRequired[list[tuple[int, int]]]  # the ends of each run of them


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


class Plan(msgspec.Struct, frozen=True, kw_only=True, dict=True, rename={"_context": "private"}):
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
    virtual_stages: int = 1
    pipeline: list[StageRecord] = []
    recomputed: dict[str, Mode] = {}
    loss_chunks: int = 1
    recipe: RecipeRecord | None = None
    serving: ServingRecord | None = None
    baselines: dict[str, BaselineRecord]
    fallbacks: list[str]
    operators: dict[str, OperatorRecord]
    tensors: dict[str, TensorRecord]
    collectives: list[CollectiveRecord]
    _context: Context

    def __repr__(self) -> str:
        stages = f", {self.stages} stages" * (self.stages > 1)
        return (
            f"Plan({show_seconds(self.step_seconds)} a step, within {self.gap:.2%} of the best,"
            f" {show_bytes(self.peak_memory_bytes)} a device{', too much' * (not self.fits)},"
            f" mesh {'x'.join(map(str, self.mesh))}{stages})"
        )

    def __str__(self) -> str:
        from shardplan.report.summary import summary  # a plan shows itself; report sits above it

        return summary(self)

    def _repr_html_(self) -> str:
        from shardplan.report.summary import summary_html

        return summary_html(self)

    def table(self, name: str) -> "Table":
        """Its `operators`, `collectives`, `baselines` or `stages`."""
        from shardplan.report.plan_tables import plan_table

        return plan_table(self, name)

    def picture(self, kind: str, name: str | Tensor | None = None) -> "Picture":
        """Its `time`, `baselines` or `memory`, an operator's `shards`, or a `layer`."""
        from shardplan.report.pictures.of_plan import Pictures

        return Pictures(self).drawn(kind, None if name is None else name_of(name))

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
        return self.peak_memory_bytes <= self.memory_limit_bytes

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

    def strategy(self, name: str | Tensor) -> Strategy:
        """The strategy that an operator was given, with its forward time alone."""
        return chosen_strategy(self, name_of(name))

    def explain(self, name: str | Tensor | None = None) -> "Page":
        """What limits the plan; or what an operator or a tensor chose, and what else it could."""
        from shardplan.report.explanation import explanation

        return explanation(self, name)

    def diff(self, other: "Plan") -> "Page":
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
        from shardplan.exploring.replan import Changes, replan

        changes = Changes(pins, memory, batch, cluster, mesh, gap, time_limit)
        return replan(self, changes, progress)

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
        from shardplan.exploring.budget import Budget
        from shardplan.exploring.sweep import Ranges, sweep

        ranges = Ranges(memory, device, devices, batch, scale_batch)
        return sweep(self, ranges, Budget(self, tokens, price), latency, progress)

    def to_json(self) -> str:
        """The text that `save` writes: a line for each operator, tensor and collective."""
        return files.outlined(self, _OPENED)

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
                check_parts(plan := msgspec.convert(content, cls))
            except (msgspec.ValidationError, ValueError) as error:
                raise ShardplanError(f"the plan is damaged: {error}; plan it again") from None
        return plan


# The objects and lists that get a line for each entry, so that two plans diff well.
_LISTS: dict[str, Any] = {name: {} for name in ("baselines", "operators", "tensors", "nodes")}
_OPENED: dict[str, Any] = _LISTS | {name: {} for name in ("pipeline", "collectives")}
_OPENED |= {"private": {"graph": _LISTS, "source": _LISTS, "stages": {"*": _LISTS}}}
