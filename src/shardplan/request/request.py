"""What a user asked for, checked and in the form that a plan file keeps."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from shardplan.errors import ShardplanError, warn
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.device import Device
from shardplan.hardware.mesh import Mesh
from shardplan.request.backend import Backend
from shardplan.request.constraints import Constraints
from shardplan.request.engine import NO_ENGINE, Engine
from shardplan.request.offload import Offload
from shardplan.request.pins import DeviceOrders, Pins, WrittenPins, name_of
from shardplan.request.precision import Precision
from shardplan.request.profiles import COMPILED, PROFILES, SERVING, Profile, checked_framework
from shardplan.request.quantization import Quantization
from shardplan.request.recipe import Recipe, spelled
from shardplan.sizes import without_numpy
from shardplan.units import parse_bytes, parse_seconds, show_bytes

# 70e9 means bytes, but 70.0 has lost its unit.
_LEAST_PLAIN_BYTES = 10**6
Objective = Literal["sft", "dpo"]
SWITCHES = ("tp_overlap", "dp_overlap", "compile")


@dataclass(frozen=True)
class Serving:
    """The tokens in each sequence's cache, and the lengths of a request if they are known."""

    context: int
    cache: str | None = None  # its type; by default that of the keys
    prompt_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Request:
    """Everything but the graph and the cluster. Its fields are also those of a plan's file."""

    mesh: Mesh | None
    memory_limit_bytes: int
    pins: WrittenPins
    gap: float
    time_limit_seconds: float | None
    optimizer: str | None  # None for inference
    optimizer_for: dict[str, str]  # by glob, for the parameters that have another
    precision: Precision
    freeze: tuple[str, ...]
    zero: int | None
    allow_uneven: bool
    target: Engine | None = None
    constraints: Constraints = field(default_factory=Constraints)
    constraints_without_target: Constraints | None = None
    framework: str | Profile | None = None  # prices to use in place of the engine's own
    adapters: Adapters | None = None
    quantization: Quantization | None = None
    fp8_matmuls: bool = False  # those of linear layers, whatever their weights are stored in
    serving: Serving | None = None
    tf32: bool = False  # for its float32 matmuls
    matmul_format: str | None = None  # if the precision names one; `fp8_matmuls` is then set too
    tp_overlap: bool | None = None  # None for the engine's usual setting
    dp_overlap: bool | None = None
    compile: bool | None = None
    device_orders: DeviceOrders = field(default_factory=dict)
    objective: Objective = "sft"
    offload: Offload = field(default_factory=Offload)
    host_limit_bytes: int | None = None  # for each node; None for all that the cluster has
    backend: Backend | None = None
    fused_loss: bool = False
    # Whether `offload` and the `backend`'s name are only the search's choices, and so are open.
    searches_offload: bool = False
    searches_backend: bool = False

    @property
    def engine(self) -> Engine:
        """The target, or else an engine that can run anything."""
        engine = self.target or NO_ENGINE
        engine = engine.with_backend(self.backend) if self.backend else engine
        return engine if self.constraints.pp == 1 else engine.with_stages()

    @property
    def profile(self) -> Profile:
        """The prices: the given framework's, or the engine's, or the default ones for the job."""
        given = checked_framework(self.framework)
        profile = PROFILES[given] if isinstance(given, str) else given or self.engine.profile
        profile = profile or (SERVING if self.serving else COMPILED)
        narrow = (self.matmul_format or "fp8") if self.fp8_matmuls and self.optimizer else None
        profile = replace(profile, tf32=self.tf32, matmul_format=narrow)
        if self.fused_loss:
            profile = replace(profile, logit_copies=0.0, chunks_loss=True)
        if self.adapters and self.adapters.has_dropout:  # each keeps its own result, and a mask
            profile = replace(profile, adapter_input_bytes=3)
        overlaps = {key: is_on for key, is_on in self.switches.items() if key != "compile"}
        if not self.engine.can_overlap_gradients:
            overlaps["dp_overlap"] = False
        return replace(profile, **overlaps)  # type: ignore[arg-type]

    @property
    def fuses_operators(self) -> bool:
        """Whether chains of elementwise operators, norms and losses each run as one kernel."""
        compiles = self.engine.compiles if self.compile is None else self.compile
        return compiles or self.engine.has_fused_kernels

    def switches_lacking(self, offered: Collection[str], compiles: bool) -> list[str]:
        """As flags: those that an engine has no setting for, and that differ from how it runs."""
        usual = {"tp_overlap": False, "dp_overlap": True, "compile": compiles}
        return [
            spelled(keyword if is_on else f"no_{keyword}")
            for keyword, is_on in self.switches.items()
            if keyword not in offered and is_on != usual[keyword]
        ]

    @property
    def switches(self) -> dict[str, bool]:
        """The engine's settings that were given, by their keywords."""
        given = {keyword: getattr(self, keyword) for keyword in SWITCHES}
        return {keyword: is_on for keyword, is_on in given.items() if is_on is not None}

    @property
    def switch_flags(self) -> str:
        """The same, as the command line has them, with all else that goes with a recipe."""
        flags = [f"--backend {self.backend.name}"] if self.backend else []
        flags += [f"--offload {self.offload}"] if self.offload else []
        flags += ["--fused-loss"] if self.fused_loss else []
        flags += [spelled(k if is_on else f"no_{k}") for k, is_on in self.switches.items()]
        return " ".join(flags)

    def flags_of(self, recipe: Recipe) -> str:
        """A recipe with those settings, as a summary or an export states it."""
        return f"{recipe} {self.switch_flags}".strip() or "one device"

    def host_limit_on(self, cluster: Cluster) -> int:
        """The bytes of main memory that each node may take."""
        return self.host_limit_bytes or cluster.host.memory_bytes * cluster.in_a_node

    def deadline(self, started: float) -> float:
        """When a search that started then must stop."""
        return math.inf if self.time_limit_seconds is None else started + self.time_limit_seconds


def pins_of(request: Request, graph: Graph, devices: int) -> Pins:
    """A request's pins on the operators and tensors that they name."""
    orders, mesh = request.device_orders, request.mesh
    return Pins.on(graph, request.pins, orders, devices, mesh, request.allow_uneven)


def memory_limit(memory: str | float | None, cluster: Cluster) -> int:
    """By default the device's memory, less its reserve."""
    if memory is None:
        return cluster.device.usable_bytes
    limit = parse_memory(memory)
    warn_of_a_what_if(limit, cluster.device)
    return limit


def parse_memory(memory: str | float, what: str = "memory") -> int:
    """A limit, as a size with its unit or a number of bytes."""
    memory = without_numpy(memory)
    if isinstance(memory, float) and _LEAST_PLAIN_BYTES < memory < math.inf:
        memory = int(memory)
    limit = parse_bytes(memory, what)
    if not 0 < limit < 2**62:
        raise ShardplanError(f"{what} {memory!r} is out of range; give a size such as 70GiB")
    return limit


def warn_of_a_what_if(limit_bytes: int, device: Device) -> None:
    """Warn if a limit allows plans that the real device has no room for."""
    if limit_bytes > device.usable_bytes:
        warn(
            f"the limit of {show_bytes(limit_bytes)} is a what-if: one {device.name} has only"
            f" {show_bytes(device.usable_bytes)} free ({show_bytes(device.memory_bytes)} less a"
            f" {show_bytes(device.reserve_bytes)} reserve), so a plan that takes more won't run;"
            " leave out --memory to stay within that"
        )


def parse_gap(gap: str | float) -> float:
    """`1%`, or the fraction 0.01."""
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e-\d+)?)\s*(%?)\s*", str(gap).lower())
    if not match or float(match[1]) >= (1e6 if match[2] else 1):
        raise ShardplanError(f"gap {gap!r} is unclear; write a percentage, like 1%, or 0.01")
    return float(match[1]) / (100 if match[2] else 1)


def checked_time_limit(limit: str | float | None) -> float | None:
    """Seconds, or a time such as `30s` or `2m`. None for no limit."""
    if limit is None:
        return None
    if isinstance(limit, str):
        with suppress(ValueError):
            limit = float(limit)
    seconds = parse_seconds(without_numpy(limit), "time limit", "30s or 2m")
    return None if seconds == math.inf else seconds


def checked_progress(progress: Callable[[int, int], None] | None) -> Callable[[int, int], None]:
    """With none, one that does nothing."""
    if not (progress is None or callable(progress)):
        raise ShardplanError(f"progress is {progress!r}; give a function of (done, total), or None")
    return progress or (lambda done, total: None)


def checked_globs(globs: object) -> tuple[str, ...]:
    """One or several names, globs or tensors."""
    globs = without_numpy(globs)
    listed = [globs] if isinstance(globs, str | Tensor) else globs or []
    if not isinstance(listed, Iterable):
        raise ShardplanError(f"freeze is {globs!r}; give names or globs, like 'model.layers.0.*'")
    return tuple(map(name_of, listed))


def checked_zero(stage: int | None) -> int | None:
    """None leaves each parameter's sharding to the search."""
    if isinstance(stage, bool) or stage not in (None, 0, 1, 2, 3):
        raise ShardplanError(f"ZeRO stage {stage!r} doesn't exist; use 0, 1, 2 or 3")
    return None if stage is None else int(stage)
