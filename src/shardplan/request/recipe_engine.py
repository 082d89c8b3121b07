"""An engine that is launched with a recipe, and so can't run a layout for each operator.

A plan for it is the quickest recipe that its rules allow. Each reason that a rule gives reads on
from "it", as in "it needs a layer in every stage".
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.makers import Family, family_of
from shardplan.request.engine import Engine
from shardplan.request.precision import Storage
from shardplan.request.recipe import ExpertLayout, Method, Recipe, even_layer_counts
from shardplan.request.request import Request
from shardplan.request.workload import Workload


class LayerCache(NamedTuple):
    """One of a layer's caches, on one device."""

    token_bytes: float  # for each token of each sequence that the device's rank serves
    window: int | None
    state_bytes: float = 0.0  # for each sequence, however long


@dataclass(frozen=True)
class StageMemory:
    """What one device of a pipeline stage holds."""

    weight_bytes: int
    weight_elements: int
    caches: tuple[LayerCache, ...]
    token_bytes: float  # the layers' activations at their peak, for each token in a step
    has_head: bool


class ParameterMemory(NamedTuple):
    """What one device of a pipeline stage holds of its parameters, besides the optimiser's part."""

    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True)
class Run:
    """A workload under a recipe."""

    workload: Workload
    recipe: Recipe
    experts: ExpertLayout = None
    # Once it has been priced: its peak, and the parts of each stage's memory.
    peak_bytes: int = 0
    stages: tuple[StageMemory, ...] = ()  # if it decodes
    parameters: tuple[ParameterMemory, ...] = ()  # if it trains

    @property
    def micro_batch(self) -> int:
        """The sequences in one, on each replica."""
        return self.recipe.micro_batch or self.workload.batch // self.recipe.dp

    @property
    def micro_batches(self) -> int:
        """In one step."""
        return self.workload.batch // (self.recipe.dp * self.micro_batch)

    @property
    def tokens(self) -> int:
        """Of one micro-batch, on the devices of one tensor-parallel group."""
        return self.micro_batch * self.workload.sequence // self.recipe.cp

    @property
    def zero(self) -> int:
        """0 where there is nothing to shard over."""
        return self.recipe.zero if self.recipe.dp * self.recipe.cp > 1 else 0

    @property
    def is_sequence_parallel(self) -> bool:
        """Whether `tp` really splits the sequence."""
        return self.recipe.sequence_parallel and self.recipe.tp > 1

    @property
    def layer_counts(self) -> list[int]:
        """Of each chunk, in the model's order."""
        return even_layer_counts(self.workload.layers, self.recipe.pp * self.recipe.virtual_stages)

    @property
    def has_heads_for_all_to_all(self) -> bool:
        """Whether each device would get whole KV heads of its own."""
        return self.workload.kv_heads % (self.recipe.tp * self.recipe.cp) == 0


class Fit(NamedTuple):
    """What an engine needs on its fullest device, and what it has there."""

    needed_bytes: int
    room_bytes: int
    is_at_start_up: bool = False  # if that takes more than a step

    @property
    def spare_bytes(self) -> int:
        """Negative if it doesn't fit."""
        return self.room_bytes - self.needed_bytes

    @property
    def when(self) -> str:
        """Words to follow the bytes that it needs."""
        return " at start-up" if self.is_at_start_up else ""


class RecipeEngine(Engine, ABC):
    """Its `title` has the version that its rules were checked against."""

    serves = False  # it decodes, and doesn't train
    offloads = has_reference_model = False
    expert_layouts: tuple[ExpertLayout, ...] = (None,)
    families: tuple[Family, ...] = ()  # what it runs on besides NVIDIA's GPUs, with no plugin
    counted = "Memory counts the plan's tensors."  # a sentence on what its `fit` counts
    for_other_models = "plan a model that it has, such as llama3-8b"

    def variants(self, request: Request) -> list[Request]:
        """The request under each of its backends that it leaves open, with the simplest first."""
        return [request]

    def workload(
        self, graph: Graph, request: Request, cluster: Cluster, storages: Sequence[Storage]
    ) -> Workload:
        """A request in the terms of its rules, or an error if no recipe would suit it."""
        if (workload := Workload.of(graph, request, cluster, tuple(storages))) is None:
            raise ShardplanError(
                "launch settings are for a language model: ids of a fixed batch and sequence, an"
                f" embedding, and one attention in each layer. {graph.name!r} is not one; plan a"
                f" language model's config, or {self.for_other_models}"
            )
        if refusals := self.refusals(workload) or self.unsupported(workload):
            raise ShardplanError(f"{self.title} can't take this plan: it {refusals[0]}")
        return workload

    @abstractmethod
    def refusals(self, workload: Workload) -> list[str]:
        """Why no recipe would do for this kind of step, on any device."""

    @abstractmethod
    def has_model(self, model_type: str) -> bool:
        """Whether it can build a model of this type, as a Hugging Face config names it."""

    def unsupported(self, workload: Workload) -> list[str]:
        """Why it can't run this model, on this device or with these options."""
        device, devices = workload.cluster.device, workload.cluster.devices
        family, model_type = family_of(device), workload.model_type
        elsewhere, request = self.for_other_models, workload.request
        return broken(
            {
                "serves a model; plan again with --decode": self.serves and not request.serving,
                "trains a model; plan again without --decode or --inference": (
                    not (self.serves or request.optimizer)
                ),
                f"doesn't run on {family}, such as {device.name!r}; plan again for NVIDIA GPUs,"
                f" as with --cluster h100:{devices}": family and family not in self.families,
                f"builds its own models, and {workload.graph.name!r} is not from a config; plan"
                " the model's config.json": not model_type,
                f"has no model of type {model_type!r}; {elsewhere}": not self.has_model(model_type),
                f"runs causal language models, and {workload.graph.name!r} is not one;"
                f" {elsewhere}": not workload.is_causal_language_model,
                "has settings that don't turn TF32 on; plan again with --precision fp32 or"
                " bf16-mixed, and no --compute": request.tf32,
                "gets no settings for offloading; plan again without --offload": (
                    request.offload and not self.offloads
                ),
                "gets no settings for DPO; plan again with --target transformers": (
                    request.objective == "dpo" and not self.has_reference_model
                ),
                "takes only splits that divide; plan or estimate without --allow-uneven": (
                    request.allow_uneven
                ),
            }
        )

    def fit(self, run: Run) -> Fit:
        """Of a run that has been priced."""
        return Fit(run.peak_bytes, run.workload.request.memory_limit_bytes)

    def needs_earlier_release(self, workload: Workload) -> str | None:
        """Why only a release that gets no settings runs this. It can still be estimated."""
        return None

    def check_release(self, workload: Workload) -> None:
        """Refuse to plan or to export what only an earlier release runs."""
        if reason := self.needs_earlier_release(workload):
            raise ShardplanError(f"{self.title} can't take this plan: it {reason}")

    def largest_batch(self, run: Run) -> int | None:
        """The most sequences that it serves under a priced run's recipe, if it knows."""
        return None

    def remedies(self, run: Run) -> list[str]:
        """Flags, any of which would make a priced run fit."""
        return []

    def other_devices(self, run: Run) -> str:
        """Those on which a priced run might fit."""
        return "more devices"

    def faults(self, run: Run) -> list[str]:
        """Why it can't express this recipe."""
        reason = "would cut between layers that share keys or inputs, which can't be priced"
        return broken({reason: run.recipe.pp > 1 and run.workload.has_joined_layers})

    def cautions(self, run: Run) -> list[str]:
        """How it would do worse than was priced. The search avoids such a recipe."""
        return []

    def remarks(self, run: Run) -> list[str]:
        """Sentences on what the settings leave to the user."""
        return []

    def methods(self, run: Run) -> list[Method]:
        """Its settings for a split sequence, if it has any. The first stands in for others."""
        return []

    @abstractmethod
    def settings(self, run: Run, method: Method | None) -> str:
        """The text of a file in which `#` starts a comment."""


def broken(rules: dict[str, object]) -> list[str]:
    """The reasons whose conditions hold."""
    return [reason for reason, holds in rules.items() if holds]
