"""Megatron-LM's rules, and its arguments as a bash array.

The names and rules are those of megatron/training/arguments.py and megatron/core/transformer.
"""

import itertools
import shlex

from shardplan.engines.launch.trainers import TrainingEngine
from shardplan.engines.literals import bash_array, when
from shardplan.engines.megatron.memory import dispatcher, fit
from shardplan.request.measured import MEGATRON_RUNS
from shardplan.request.profiles import CURRENT_MEGATRON
from shardplan.request.recipe import Method
from shardplan.request.recipe_engine import Fit, Run, broken
from shardplan.request.workload import Workload

_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_METHODS: dict[Method, str] = {"ring": "p2p", "gathered": "all_gather", "all-to-all": "a2a"}
# By the types of weights and gradients.
_PRECISIONS: dict[tuple[str, str | None], list[str]] = {
    ("bfloat16", "bfloat16"): ["--bf16", "--grad-reduce-in-bf16"],
    ("bfloat16", "float32"): ["--bf16"],
    ("float16", "float16"): ["--fp16"],
    ("float16", "float32"): ["--fp16", "--accumulate-allreduce-grads-in-fp32"],
    ("float32", "float32"): [],
}
# The last of each keeps a weight in that type and its transpose, in place of 16 bits.
_MATMUL_FORMATS = {
    None: [],
    "fp8": ["--fp8-format hybrid", "--fp8-recipe tensorwise", "--fp8-param-gather"],
    "mxfp8": ["--fp8-format e4m3", "--fp8-recipe mxfp8", "--fp8-param-gather"],
    "nvfp4": ["--fp4-format e2m1", "--fp4-recipe nvfp4", "--fp4-param-gather"],
}
# It has no list of models. These are the types whose layers the arguments of pretrain_gpt.py build.
_MODEL_TYPES = (
    "deepseek_v2 deepseek_v3 glm4_moe gpt2 gpt_bigcode gpt_oss kimi_k2 llama ministral mistral"
    " mixtral nemotron phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2"
).split()


class Megatron(TrainingEngine):
    """ZeRO-1 is its distributed optimiser, and ZeRO-2 and 3 are Megatron-FSDP."""

    name, title = "megatron", "Megatron-LM 0.21"
    profile, switches = CURRENT_MEGATRON, ("tp_overlap", "dp_overlap")
    measured = MEGATRON_RUNS
    schedule_names = ("1f1b", "interleaved")
    compiles, has_fused_kernels = False, True
    # See `_copy_model_grads_to_main_grads` in megatron/core/optimizer, and Megatron-FSDP's
    # `update_main_grads`. The next step's `zero_grad` frees the copy.
    widens_gradients = True
    counted = (
        "Memory counts the float32 copy that its update makes of any 16-bit gradients, its buffers"
        " for overlapped traffic, and its peak at start-up."
    )

    def fit(self, run: Run) -> Fit:
        return fit(run)

    def has_model(self, model_type: str) -> bool:
        return model_type in _MODEL_TYPES

    def refusals(self, workload: Workload) -> list[str]:
        return super().refusals(workload) or [
            "computes in its weights' type, with float32 optimiser state; plan again with"
            " --precision bf16-mixed, fp16-mixed or fp32, and no other flag for types"
            for own in workload.storages
            if (own.weights, own.gradients) not in _PRECISIONS
            or (own.weights, own.optimizer_state) != (workload.compute, "float32")
        ]

    def faults(self, run: Run) -> list[str]:
        recipe, sequence, request = run.recipe, run.workload.sequence, run.workload.request
        return super().faults(run) + broken(
            {
                "has ZeRO-2 and 3 only through Megatron-FSDP, whose mesh has no stages": (
                    run.zero > 1 and recipe.pp > 1
                ),
                f"needs 2 x --cp to divide the sequence of {sequence}": (
                    recipe.cp > 1 and sequence % (2 * recipe.cp)
                ),
                "needs --tp x --cp to divide the KV heads of attention with sinks": (
                    recipe.cp > 1 and not self.methods(run)
                ),
                f"needs --tp x --cp to divide the sequence of {sequence}, to split it": (
                    run.is_sequence_parallel and sequence % (recipe.tp * recipe.cp)
                ),
                "needs --zero 1 or more for FP8 or FP4, or it keeps a second copy of the weights": (
                    request.fp8_matmuls and not recipe.zero and recipe.dp * recipe.cp > 1
                ),
                "always overlaps parameters' traffic under ZeRO-2 and 3": (
                    request.dp_overlap is False and run.zero > 1
                ),
                "overlaps experts' traffic only in 16 bits": (
                    dispatcher(run) and run.workload.compute == "float32"
                ),
                "can't rerun a second head for further tokens while experts' traffic overlaps": (
                    _overlaps_experts(run)
                    and recipe.recompute == "full"
                    and run.workload.further_tokens > 1
                ),
                "needs sequence parallelism where experts meet --tp": (
                    run.workload.has_experts and recipe.tp > 1 and not recipe.sequence_parallel
                ),
            }
        )

    def cautions(self, run: Run) -> list[str]:
        recipe, workload = run.recipe, run.workload
        return broken(
            {
                "can't recompute a dense MLP's activation alone, and keeps more than was priced": (
                    recipe.recompute == "selective"
                ),
                "overlaps experts' traffic only with --ep, so it is slower than was priced": (
                    workload.has_experts
                    and workload.request.tp_overlap
                    and recipe.tp > recipe.ep == 1
                ),
            }
        )

    def remarks(self, run: Run) -> list[str]:
        return broken(
            {
                f"Install DeepEP, for the {dispatcher(run)} dispatcher.": dispatcher(run),
                "Set both dropouts to 0: it can't replay them while experts' traffic overlaps.": (
                    _overlaps_experts(run) and run.recipe.recompute == "full"
                ),
            }
        )

    def methods(self, run: Run) -> list[Method]:
        """Transformer Engine's ring has no windows, and only its all-to-all has sinks."""
        has_window, has_sinks = run.workload.has_window, run.workload.has_sinks
        works = {"ring": not (has_window or has_sinks), "gathered": not has_sinks}
        return [each for each in _METHODS if works.get(each, run.has_heads_for_all_to_all)]

    def settings(self, run: Run, method: Method | None) -> str:
        recipe, own, request = run.recipe, run.workload.storages[0], run.workload.request
        arguments = [
            f"--tensor-model-parallel-size {recipe.tp}",
            *when(run.is_sequence_parallel, "--sequence-parallel"),
            *when(run.is_sequence_parallel and request.tp_overlap, "--tp-comm-overlap"),
            f"--context-parallel-size {recipe.cp}",
            *([f"--cp-comm-type {_METHODS[method]}"] if method else []),
            f"--pipeline-model-parallel-size {recipe.pp}",
            *_stages(run),
            *when(run.workload.has_experts, *_experts(run)),
            *when(further := run.workload.further_tokens, f"--mtp-num-layers {further}"),
            f"--seq-length {run.workload.sequence}",
            f"--global-batch-size {run.workload.batch}",
            f"--micro-batch-size {run.micro_batch}",
            *_sharding(run),
            *_recomputation(run),
            *_PRECISIONS[own.weights, own.gradients],
            *_MATMUL_FORMATS[request.profile.matmul_format],
        ]
        # Before Blackwell, tp and cp insist on one connection. Megatron-FSDP refuses it.
        connections = ""
        if run.zero > 1:
            connections = "unset CUDA_DEVICE_MAX_CONNECTIONS\n"
        elif recipe.tp * recipe.cp > 1:
            connections = "export CUDA_DEVICE_MAX_CONNECTIONS=1\n"
        elif _overlaps_experts(run):  # two micro-batches need streams of their own
            connections = "export CUDA_DEVICE_MAX_CONNECTIONS=32\n"
        return (
            '# Source this file in bash, and pass "${SHARDPLAN_ARGS[@]}" to pretrain_gpt.py.\n'
            f"{connections}{bash_array(arguments)}"
        )


def _stages(run: Run) -> list[str]:
    counts, chunks = run.layer_counts, run.recipe.virtual_stages
    if len(set(counts)) == 1:
        return when(chunks > 1, f"--num-virtual-stages-per-pipeline-rank {chunks}")
    first, *middle, last = (f"t*{count}" if count > 1 else "t" * count for count in counts)
    runs = ((chunk, len(list(alike))) for chunk, alike in itertools.groupby(middle))
    between = "".join(f"({chunk}|)*{times}" if times > 1 else f"{chunk}|" for chunk, times in runs)
    layout = f"E{first}|{between}{last}{'m' * run.workload.further_tokens}L"
    return [f"--pipeline-model-parallel-layout {shlex.quote(layout)}"]


def _overlaps_experts(run: Run) -> bool:
    """It runs one micro-batch's forward pass beside another's backward pass, as 1F1B never does."""
    has_both = run.micro_batches > 1 and (run.recipe.pp == 1 or run.recipe.virtual_stages > 1)
    return has_both and dispatcher(run) is not None


def _experts(run: Run) -> list[str]:
    dispatch = ["--moe-token-dispatcher-type alltoall"]
    if dispatcher(run):
        dispatch = ["--moe-token-dispatcher-type flex", "--moe-router-dtype fp32"]
        dispatch.append(f"--moe-flex-dispatcher-backend {dispatcher(run)}")
    return [
        f"--expert-model-parallel-size {run.recipe.ep}",
        f"--expert-tensor-parallel-size {run.recipe.expert_slices}",
        *dispatch,
        *when(_overlaps_experts(run), "--overlap-moe-expert-parallel-comm"),
        "--moe-grouped-gemm",
    ]


def _sharding(run: Run) -> list[str]:
    overlaps = run.workload.request.dp_overlap is not False
    arguments = when(overlaps and run.recipe.dp * run.recipe.cp > 1, "--overlap-grad-reduce")
    if run.zero:
        arguments += ["--use-distributed-optimizer", *when(overlaps, "--overlap-param-gather")]
    elif run.workload.request.fp8_matmuls:  # FP8 weights need it, even with nothing to shard over
        arguments += ["--use-distributed-optimizer"]
    if run.zero > 1:
        arguments += ["--use-megatron-fsdp", "--ckpt-format fsdp_dtensor"]
        arguments += [f"--data-parallel-sharding-strategy {_STRATEGIES[run.zero]}"]
        # Without this, each device builds the whole model before it keeps its shard.
        arguments += ["--init-model-with-meta-device"]
        if run.workload.storages[0].gradients == "float32":
            arguments += ["--megatron-fsdp-main-grads-dtype fp32"]
    return arguments


def _recomputation(run: Run) -> list[str]:
    granularity = f"--recompute-granularity {run.recipe.recompute}"
    if run.recipe.recompute == "full":
        return [granularity, "--recompute-method uniform", "--recompute-num-layers 1"]
    modules = "layernorm moe_act" if run.workload.has_experts else "layernorm"
    return when(run.recipe.recompute == "selective", granularity, f"--recompute-modules {modules}")


ENGINE = Megatron()
