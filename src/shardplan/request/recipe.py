"""A recipe: one number for each kind of parallelism, as Megatron-LM and its peers take them."""

from dataclasses import asdict, dataclass
from typing import Literal, get_args

from shardplan.graph.recomputation import Mode

# In a decoding step, `ep` deals out the experts and `tp` slices each. If they are `whole`, both
# deal them out; if they are `sliced`, both slice them.
ExpertLayout = Literal["whole", "sliced"] | None
# How attention copes with a split sequence.
Method = Literal["all-to-all", "gathered", "ring"]
ScheduleName = Literal["1f1b", "interleaved", "zero-bubble", "dualpipe-v"]
SCHEDULES: tuple[ScheduleName, ...] = get_args(ScheduleName)
SCHEDULE_TITLES = dict(
    zip(SCHEDULES, ("1F1B", "interleaved", "zero-bubble", "DualPipeV"), strict=True)
)
# These run the gradients of a chunk's inputs and of its weights as two passes.
SPLIT_BACKWARD: tuple[ScheduleName, ...] = ("zero-bubble", "dualpipe-v")


@dataclass(frozen=True)
class Recipe:
    """The arguments of `estimate`. `micro_batch` is None for a replica's whole share."""

    dp: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1
    virtual_stages: int = 1
    micro_batch: int | None = None
    zero: int = 0
    recompute: Mode = "none"
    sequence_parallel: bool = True
    schedule: ScheduleName | None = None  # None for the one that `virtual_stages` implies
    expert_tp: int | None = None  # None for what `ep` and `dp` imply

    @property
    def expert_slices(self) -> int:
        """How many ways training splits each expert. `ep` past `dp` takes the devices of `tp`."""
        return self.expert_tp or (1 if self.dp % self.ep else self.tp)

    @property
    def attention_ranks(self) -> int:
        """How many of `dp`'s replicas share one set of experts."""
        return max(1, self.ep // (self.tp * self.cp)) if self.dp % self.ep else self.ep

    def __str__(self) -> str:
        """As flags, less those that change nothing."""
        plain = asdict(Recipe(sequence_parallel=self.sequence_parallel))
        flags = [f"{spelled(key)} {n}" for key, n in asdict(self).items() if n != plain[key]]
        if self.tp > 1 and not self.sequence_parallel:
            flags.append("--no-sequence-parallel")
        return " ".join(flags)


def usual_schedule(virtual_stages: int) -> ScheduleName:
    """The one that a number of chunks implies."""
    return "interleaved" if virtual_stages > 1 else "1f1b"


def spelled(keyword: str) -> str:
    """A Python keyword as the command line's flag."""
    return "--" + keyword.replace("_", "-")


def even_layer_counts(layers: int, chunks: int) -> list[int]:
    """How a recipe deals layers out to the chunks of a pipeline.

    Chunks are a layer short from the ends inwards, the last first, since it also has the head.
    """
    counts = [-(-layers // chunks)] * chunks
    for turn in range(-layers % chunks):
        counts[turn // 2 if turn % 2 else -1 - turn // 2] -= 1
    return counts
