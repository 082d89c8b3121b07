"""What the planner knows of an engine: what it can run, what that costs, and what it keeps.

Each folder of `shardplan.engines` subclasses `Engine`, and overrides what differs. The planner
asks only the questions here, and never which engine it has. The answers take options away from
the search or change their prices, so a plan for an engine is one that the engine can run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardplan.graph.graph import Graph
from shardplan.hardware.kernels import Amount
from shardplan.layout.layout import Layout, Shape
from shardplan.layout.resharding import StepFilter
from shardplan.layout.storage import Stored
from shardplan.operators.info import OperatorInfo
from shardplan.request.backend import Backend
from shardplan.request.measured import MeasuredRuns
from shardplan.request.precision import Precision, Storage
from shardplan.request.profiles import Profile
from shardplan.request.recipe import SCHEDULES

MeshSizes = tuple[int, ...]


class Buffers(NamedTuple):
    """The bytes that an engine holds for itself, besides any tensor's."""

    step: float = 0  # all step long
    layers: float = 0  # until the output head has run forward
    forward: float = 0  # until the backward pass has begun
    head: float = 0  # while the output head runs backward
    backward: float = 0  # from then until the update
    update: float = 0  # while the optimiser runs


class Engine:
    """The defaults describe a plan with no target: everything runs, at the default prices."""

    name = ""  # as `--target` takes it, and as its folder is called
    title = "no engine"
    call = ""  # the Python call that runs a plan on it, if it has one

    # What it can run.
    schedules = True  # a step's whole loop: pipeline stages, ring attention and a loss in chunks
    searches_stages = True  # and micro-batches, for a config's step, without being asked to
    chunks_loss = True
    schedule_names = SCHEDULES  # of a training pipeline
    accumulates = True  # micro-batches; if it doesn't schedule, the caller gives it one at a time
    least_micro_batch = 1  # sequences, over all the replicas
    recomputes = True
    decodes = True  # from a KV cache
    quantizes = True  # quantised weights and FP8 matmuls
    offloads = True  # to main memory
    has_reference_model = True  # as DPO needs
    has_backends = False  # a choice of libraries that shard its models
    fixed_flags: Mapping[str, int] = {}  # a recipe's counts that it has no setting for
    has_sparse_gradients = True
    splits_factored_state = True  # Adafactor's, with its parameter
    uneven_shards: Literal["any", "not empty", "none"] = "any"  # under `--allow-uneven`
    returns_whole_outputs = False  # those that need no gradient
    # Its backward pass is the transpose of each forward collective, and has no paths of its own.
    # Partial sums of gradients then stay partial until they reach a parameter.
    mirrors_forward = False
    # Whether it can keep a tensor in shards, and gather it again for the backward pass.
    gathers_again = True
    # It merges equal collectives, so of a tensor's readers only one can redistribute it further.
    merges_collectives = False

    switches: tuple[str, ...] = ()  # the keywords of the settings that a request may change

    # What things cost on it. With no profile, the prices are the default ones for the job.
    profile: Profile | None = None
    compiles = True  # by default. That fuses chains of elementwise operators, norms and losses.
    has_fused_kernels = False  # which do the same without a compiler
    sends_narrow_gradients = False  # in the operators' type, whatever they are stored in
    can_overlap_gradients = True  # their reduction with the backward pass, under any setting
    shares_gathers = True  # one gather of a weight serves recomputation and the backward pass
    # Which of a parameter's redistributions happen once, however many micro-batches there are.
    once_a_step: tuple[str, ...] = ("reduce", "update")

    measured: tuple[MeasuredRuns, ...] = ()  # how wrong those prices have been

    # What it keeps in memory. An optimiser that `updates_one_tensor` sees each parameter only in
    # its state's layout and type. Gradients are then copied there, instead of added in place.
    updates_one_tensor = False
    widens_gradients = False  # its update copies 16-bit gradients to the master weights' type
    has_update_buffers = False  # or takes other memory of its own
    allocates_gradients_late = False  # as autograd makes them, unless micro-batches accumulate

    def precision_of(self, asked: Precision, dtype: str, *, is_adapter: bool) -> Precision:
        """The types of a parameter that it trains. `dtype` is the one that operators read."""
        return asked

    def buffers(self, graph: Graph, storages: Mapping[str, Storage], devices: int) -> Buffers:
        """On each device. `storages` are by the names of the graph's parameters."""
        return Buffers()

    def gradient_buffer_bytes(
        self, storage: Storage, options: Sequence[Stored], stages: int
    ) -> Amount:
        """What it holds besides the gradient itself, for each element that a device updates.

        The answer is one number, or one for each of the ways to store the parameter.
        """
        return 0

    def with_backend(self, backend: Backend) -> "Engine":
        """What it is like under one of its backends."""
        return self

    def with_stages(self) -> "Engine":
        """What it is like for a request that allows a pipeline."""
        return self

    def check(self, graph: Graph, devices: int) -> None:
        """Raise `ShardplanError` for a graph or a number of devices that no mesh would suit."""

    def check_model(self, config: Mapping[str, Any], *, trains: bool) -> None:
        """Raise `ShardplanError` for a config whose model it runs as other operators."""

    def runs(
        self, info: OperatorInfo, strategies: Sequence[Layout], mesh_sizes: MeshSizes
    ) -> Sequence[bool]:
        """Whether it can run an operator under each strategy, a layout of the rule's factors."""
        return [True] * len(strategies)

    def holds_input(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Whether an input of the graph can arrive in this layout."""
        return True

    def holds_parameter(
        self, shape: Shape, stored: Stored, is_trained: bool, mesh_sizes: MeshSizes
    ) -> bool:
        """Whether a parameter can be stored so. By default, it is passed in as its state lies."""
        return self.holds_input(shape, stored.state, mesh_sizes)

    def holds_between_operators(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Whether a tensor can wait in this layout for its readers, or for the backward pass."""
        return True

    def resharding_steps(
        self, shape: Shape, producer: OperatorInfo | None, mesh_sizes: MeshSizes
    ) -> StepFilter | None:
        """The single steps that it redistributes a tensor by. None allows all of them."""
        return None

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))


NO_ENGINE = Engine()
