"""What each framework's module supplies: its rules, and its way to write a recipe."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from shardplan.exporters.launch.workload import Workload
from shardplan.planner.cuts import even_layer_counts
from shardplan.planner.knobs import Recipe
from shardplan.planner.recipes import ExpertLayout
from shardplan.planner.rings import Method


@dataclass(frozen=True)
class Run:
    """A workload under a recipe."""

    workload: Workload
    recipe: Recipe
    experts: ExpertLayout = None
    peak_bytes: int = 0  # once it has been priced

    @property
    def micro_batch(self) -> int:
        """The sequences in one, on each replica."""
        return self.recipe.micro_batch or self.workload.batch // self.recipe.dp

    @property
    def micro_batches(self) -> int:
        """In one step."""
        return self.workload.batch // (self.recipe.dp * self.micro_batch)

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
        """Of each chunk, in the model's order. Chunk `i` runs on stage `i % pp`."""
        return even_layer_counts(self.workload.layers, self.recipe.pp * self.recipe.virtual_stages)

    @property
    def has_heads_for_all_to_all(self) -> bool:
        """Whether each device would get whole KV heads of its own."""
        return self.workload.kv_heads % (self.recipe.tp * self.recipe.cp) == 0


class Framework(ABC):
    """Each reason that it gives reads on from "it"."""

    title: str  # with the version that the rules were checked against
    expert_layouts: tuple[ExpertLayout, ...] = (None,)

    @abstractmethod
    def refusals(self, workload: Workload) -> list[str]:
        """Why no recipe would do."""

    @abstractmethod
    def faults(self, run: Run) -> list[str]:
        """Why it can't express this recipe."""

    def cautions(self, run: Run) -> list[str]:
        """How it would do worse than was priced. The search avoids such a recipe."""
        return []

    def remarks(self, run: Run) -> list[str]:
        """Sentences on what the settings leave to the user."""
        return []

    def methods(self, run: Run) -> list[Method]:
        """Its ways to attend over a split sequence. The first stands in for any that it lacks."""
        return []

    @abstractmethod
    def settings(self, run: Run, method: Method | None) -> str:
        """The text of a file in which `#` starts a comment."""


def broken(rules: dict[str, object]) -> list[str]:
    """The reasons whose conditions hold."""
    return [reason for reason, holds in rules.items() if holds]


def bash_array(arguments: list[str]) -> str:
    """The assignment of `SHARDPLAN_ARGS`, with a line for each."""
    lines = "".join(f"  {each}\n" for each in arguments)
    return f"SHARDPLAN_ARGS=(\n{lines})\n"


def training_refusals(workload: Workload) -> list[str]:
    """Those that the settings of every training framework share."""
    request = workload.request
    if request.serving:
        return ["runs training steps, and this plan decodes; export it to vllm or sglang"]
    if None in workload.optimizers:
        return ["runs training steps; plan again without --inference"]
    return broken(
        {
            "gets no settings for adapters; export to torch, or plan again without --lora": (
                request.adapters
            ),
            "gets no settings for narrow types; plan again with --precision bf16-mixed, and"
            " without --weights or --compute": (
                request.fp8_products or any(each.groups for each in workload.storages)
            ),
            "gets settings for Adam and AdamW only; plan again with one of them": (
                workload.optimizers - {"adam", "adamw"}
            ),
            "gets settings that train every parameter, all in one type; plan again so": (
                len(workload.storages) != 1 or workload.storages[0].gradients is None
            ),
        }
    )
