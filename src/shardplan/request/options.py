"""The options of `plan` and `estimate`, each declared once.

A field is a Python keyword with its type, and its `Flag` is the same option on the command line.
An option that is left out, or None, takes its default.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

from shardplan.files import PathLike
from shardplan.graph.parts import Tensor
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.hardware.mesh import MeshLike
from shardplan.operators.strategy import Strategy
from shardplan.request.backend import BACKENDS, Backend
from shardplan.request.precision import DEFAULT_OPTIMIZER, OPTIMIZERS, PRECISIONS
from shardplan.request.profiles import PROFILES, Profile
from shardplan.request.recipe import SCHEDULES

DEFAULT_GAP = "1%"
# A whole number, text such as `8k`, or for `plan`'s recipe flags `auto`.
Count = int | str | None


class Flag(NamedTuple):
    """How an option is typed. In `help`, `{targets}` stands for the engines' names."""

    metavar: str
    help: str
    typed_as: Any = str  # or `int`, `bool` for a switch, or `list[str]` if it can be repeated
    name: str | None = None  # by default the keyword, with hyphens


_MEMORY = "Limit per device, like 70GiB. Default: the device's, less its reserve."
_SEARCHED = " By default, plan searches it for a config, and for any other model only with auto."
_REPLICAS = "Replicas, which split the batch. For estimate, the default is the devices left."
_MICRO_BATCH = (
    f"Sequences that a replica takes at a time.{_SEARCHED} For estimate, the default is its whole"
    " share, or 1 in a pipeline."
)
_CHUNKS = "Chunks of layers in each stage; more than 1 interleaves them."
_SCHEDULE = f"{', '.join(SCHEDULES)}. By default, plan searches those of the engine."
_RECOMPUTE = "none, selective or full, in every layer. By default, plan chooses for each layer."
_TARGET = "{targets}: only what that engine can run, at its prices."
_FRAMEWORK = f"{', '.join(PROFILES)}: price the step as that framework runs it, under any target."
_TP_OVERLAP = "Whether tensor-parallel and expert traffic overlaps compute. Default: no."
_DP_OVERLAP = "Whether parameters' traffic overlaps the passes. Default: yes."
_COMPILE = "Whether the engine compiles the model. Default: as that engine does."
_EXPERT_TP = "Ways to split each expert: --tp, or 1 to give those devices to --ep."
_UNEVEN = "Let operators take splits that don't divide."
_OPTIMIZER = (
    f"{', '.join(OPTIMIZERS)}. For some parameters only: 'table*=lazy_adam'. Repeatable."
    f" Default: {DEFAULT_OPTIMIZER}."
)
_PRECISION = f"{', '.join(PRECISIONS)}. Default: the model's own types; for a config, bf16-mixed."
_WEIGHTS = (
    "Override the weights' type; fp8, int8, int4, nf4, mxfp4 or nvfp4 quantises linear layers."
)
_COMPUTE = "Override the activations' type; fp8 and tf32 apply to matmuls."
_FREEZE = "Don't train these. Repeatable."
_LORA = "Train only low-rank adapters. Default: on every linear layer but the output head."
_OBJECTIVE = "sft, the default, or dpo, under which --batch and --micro-batch count pairs."
_OFFLOAD = (
    "What to keep in main memory: any of optimizer, parameters and activations, with commas; or"
    " auto, for plan to choose. Default: none."
)
_HOST_MEMORY = "A node's main memory, like 512GiB. Default: the cluster's."
_BACKEND = (
    f"{', '.join(BACKENDS)}: what shards the model under --target transformers. By default plan"
    " chooses, and estimate takes deepspeed for --zero 1 or more."
)
_FUSED_LOSS = "Under --target transformers, a kernel such as Liger's that never holds all logits."
_CONTEXT = "Tokens in each sequence's cache. Default: the prompt and half of the output."
_OUTPUT_TOKENS = "Also give the time per token when new prompts share the steps."
_MESH = "One stage's devices, like 32x8 or dp=32,tp=8, slowest links first. Default: searched."
_PIN = (
    "Fix an operator's splits, 'up=[[2,1],[4,1]]', or a tensor's, 'w=[2,1]'. An axis name may"
    " stand for a count, and NAME may be a glob. Repeatable. Or MindSpore's operator strategy"
    " file, FILE.json."
)
_GAP = f"Stop once proven this close to the best. Default: {DEFAULT_GAP}."
_TIME_LIMIT = "Like 30s or 2m. Then return the best plan so far, or else the first that fits."
_SETTINGS = (
    "Price an accelerate, DeepSpeed or axolotl file, under --target transformers, and say what to"
    " change. Flags override it. Repeatable."
)
_SEQUENCE = "Whether --tp also splits the sequence, between attention and the MLP. Default: yes."


class StepOptions(TypedDict, total=False):
    """What `plan` and `estimate` both take. `plan` searches the recipe flags that are left out."""

    memory: Annotated[str | float | None, Flag("SIZE", _MEMORY)]

    dp: Annotated[Count, Flag("N", _REPLICAS)]
    tp: Annotated[Count, Flag("N", "Ways to split heads, features and the vocabulary.")]
    cp: Annotated[Count, Flag("N", "Ways to split the sequence.")]
    ep: Annotated[Count, Flag("N", "Ways to split experts, among the replicas.")]
    expert_tp: Annotated[Count, Flag("N", _EXPERT_TP)]
    pp: Annotated[Count, Flag("N", f"Pipeline stages.{_SEARCHED}")]
    virtual_stages: Annotated[Count, Flag("N", _CHUNKS)]
    schedule: Annotated[str | None, Flag("NAME", _SCHEDULE)]
    micro_batch: Annotated[Count, Flag("N", _MICRO_BATCH)]
    zero: Annotated[int | None, Flag("STAGE", "Hold parameters to ZeRO 0, 1, 2 or 3.", int)]
    recompute: Annotated[str | None, Flag("MODE", _RECOMPUTE)]

    target: Annotated[str | None, Flag("ENGINE", _TARGET)]
    framework: Annotated[str | Profile | None, Flag("NAME", _FRAMEWORK)]
    backend: Annotated[str | Backend | None, Flag("NAME", _BACKEND)]
    fused_loss: Annotated[bool | None, Flag("", _FUSED_LOSS, bool, "--fused-loss/--no-fused-loss")]
    tp_overlap: Annotated[bool | None, Flag("", _TP_OVERLAP, bool, "--tp-overlap/--no-tp-overlap")]
    dp_overlap: Annotated[bool | None, Flag("", _DP_OVERLAP, bool, "--dp-overlap/--no-dp-overlap")]
    compile: Annotated[bool | None, Flag("", _COMPILE, bool, "--compile/--no-compile")]
    allow_uneven: Annotated[bool, Flag("", _UNEVEN, bool)]

    inference: Annotated[bool, Flag("", "One forward pass; no KV cache.", bool)]
    optimizer: Annotated[str | Mapping[str, str], Flag("[GLOB=]NAME", _OPTIMIZER, list[str])]
    precision: Annotated[str | None, Flag("NAME", _PRECISION)]
    weights: Annotated[str | None, Flag("TYPE", _WEIGHTS)]
    compute: Annotated[str | None, Flag("TYPE", _COMPUTE)]
    gradients: Annotated[str | None, Flag("TYPE", "Override the gradients' type.")]
    optimizer_state: Annotated[str | None, Flag("TYPE", "Override the state's type.")]
    freeze: Annotated[str | Tensor | Sequence[str | Tensor], Flag("GLOB", _FREEZE, list[str])]
    lora: Annotated[int | str | Adapters | None, Flag("RANK[:GLOB]", _LORA)]
    objective: Annotated[str | None, Flag("NAME", _OBJECTIVE)]
    offload: Annotated[str | Sequence[str] | None, Flag("WHAT", _OFFLOAD)]
    host_memory: Annotated[str | float | None, Flag("SIZE", _HOST_MEMORY)]

    decode: Annotated[bool, Flag("", "One new token for each sequence, from its cache.", bool)]
    context: Annotated[Count, Flag("N", _CONTEXT)]
    kv_cache: Annotated[str | None, Flag("TYPE", "The cache's type, such as fp8.")]
    prompt_tokens: Annotated[Count, Flag("N", "Also give the time to a prompt's first token.")]
    output_tokens: Annotated[Count, Flag("N", _OUTPUT_TOKENS)]


class PlanOptions(StepOptions, total=False):
    """The keywords of `plan`."""

    mesh: Annotated[MeshLike | None, Flag("SIZES", _MESH)]
    pins: Annotated[
        Mapping[Any, Sequence[Any] | Strategy] | PathLike | None,
        Flag("NAME=SPLITS", _PIN, list[str], "--pin"),
    ]
    gap: Annotated[str | float, Flag("SHARE", _GAP)]
    time_limit: Annotated[str | float | None, Flag("TIME", _TIME_LIMIT)]


class EstimateOptions(StepOptions, total=False):
    """The keywords of `estimate`."""

    settings: Annotated[PathLike | Sequence[PathLike] | None, Flag("FILE", _SETTINGS, list[str])]
    sequence_parallel: Annotated[
        bool, Flag("", _SEQUENCE, bool, "--sequence-parallel/--no-sequence-parallel")
    ]
