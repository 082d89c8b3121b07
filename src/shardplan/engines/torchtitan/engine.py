"""torchtitan's rules, and a Python function that changes one of its configs.

The names and rules are those of torchtitan/config and torchtitan/distributed.
"""

import itertools
import textwrap
from collections.abc import Sequence

import numpy as np

from shardplan.engines.launch.trainers import TrainingEngine
from shardplan.engines.literals import quoted, when
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount
from shardplan.layout.storage import Stored
from shardplan.request.measured import TORCHTITAN_RUNS
from shardplan.request.precision import Storage
from shardplan.request.profiles import CURRENT_TORCHTITAN
from shardplan.request.recipe import Method, usual_schedule
from shardplan.request.recipe_engine import Fit, Run, broken
from shardplan.request.workload import Workload

_TYPES = {"bfloat16", "float32"}
# By `model_type`, the language models in torchtitan/models. Its DeepSeek has V2's sizes too.
_MODEL_TYPES = (
    "deepseek_v2 deepseek_v3 deepseek_v4 gpt_oss kimi_k2 llama qwen3 qwen3_moe qwen3_5_text"
    " qwen3_5_moe_text"
).split()
# What takes the place of plain attention, and of latent attention around it.
_ATTENTIONS: dict[Method, tuple[str, str]] = {
    "gathered": ("AllGatherKVFlexInnerAttention", "AllGatherKVMLAFlexAttention"),
    "all-to-all": ("UlyssesFlexInnerAttention", "UlyssesMLAAttention"),
}
# As `torch.distributed.pipelining` calls them.
_SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zero-bubble": "InterleavedZeroBubble",
    "dualpipe-v": "DualPipeV",
}
# Its models mark matmuls and attention as regions, and what lies between them runs again.
# `w13` is an MLP's gate and up projections, as one matmul.
_RECOMPUTATIONS = {
    "none": "None",
    "selective": (
        'activation_remat.ActivationRematConfig(save_regions=["*"], recompute_regions=["*w13.*"])'
    ),
    "full": "activation_remat.FullActivationRematConfig()",
}
# The linear layers of attention and of MLPs. A router and the output head stay in 16 bits.
_NARROW_LINEARS = 'fqns=["attention", "feed_forward", "shared_experts"]'
# Its fused collectives can't add a weight's gradient in place, and it must be told so.
_OVERLAPPED = "enable_sequence_parallel=True, disable_inplace_wgrad_accum=True"
_FUNCTION = '''\
from dataclasses import replace

{imports}


def planned(config, build_model_config, flavor):
    """In a recipe of yours: `return planned(llama3_8b(), build_model_config, "8B")`."""
{body}
'''


class Torchtitan(TrainingEngine):
    """Every ZeRO stage is FSDP2, told what to keep between passes."""

    name, title = "torchtitan", "torchtitan 0.4"
    profile, measured = CURRENT_TORCHTITAN, TORCHTITAN_RUNS
    switches = ("tp_overlap", "compile")
    families = ("AMD GPUs",)
    counted = "Memory counts FSDP2's own shards beside any whole weights and gradients."

    def gradient_buffer_bytes(
        self, storage: Storage, options: Sequence[Stored], stages: int
    ) -> Amount:
        """FSDP2 has a shard of the weights and of the gradient in the master type, all step long.

        Where the plan's own weights or gradients are such shards, it has no others, so their bytes
        are taken off. Whole ones are further copies, and a pipeline always keeps whole ones.
        """
        master_bytes = element_bytes(storage.master_weights)
        shard_bytes = (
            master_bytes if storage.master else 2 * master_bytes
        )  # state has a master copy
        if stages > 1:
            return shard_bytes
        counted_bytes = [
            storage.weight_bytes * (weights == state) + storage.gradient_bytes * (gradient == state)
            for weights, gradient, state in options
        ]
        return np.array([max(0, shard_bytes - counted) for counted in counted_bytes])

    def fit(self, run: Run) -> Fit:
        """Its fused collectives keep room for two shards in symmetric memory."""
        (needed, room, _), workload = super().fit(run), run.workload
        if workload.request.tp_overlap and run.is_sequence_parallel:
            shard_elements = run.tokens // run.recipe.tp * workload.hidden
            needed += 2 * shard_elements * element_bytes(workload.compute)
        return Fit(needed, room)

    def has_model(self, model_type: str) -> bool:
        return model_type in _MODEL_TYPES

    def refusals(self, workload: Workload) -> list[str]:
        return super().refusals(workload) or [
            "trains in bfloat16 or float32; plan again with --precision bf16-mixed, and no other"
            " flag for types"
            for own in workload.storages
            if {workload.compute, own.weights, own.gradients, own.optimizer_state} - _TYPES
        ]

    def unsupported(self, workload: Workload) -> list[str]:
        request = workload.request
        return super().unsupported(workload) + broken(
            {
                "gets no settings for heads that predict further tokens; plan again with --target"
                " megatron": workload.further_tokens,
                "has no schedule that overlaps experts' traffic; plan again without --tp-overlap": (
                    request.tp_overlap and workload.has_experts
                ),
                f"overlaps no {request.matmul_format} matmul; plan again without --tp-overlap": (
                    request.tp_overlap and request.matmul_format in ("mxfp8", "nvfp4")
                ),
            }
        )

    def needs_earlier_release(self, workload: Workload) -> str | None:
        if workload.request.profile.matmul_format != "fp8":
            return None
        return (
            "has FP8 only up to release 0.3, for which there are estimates and no settings; plan"
            " again with --precision bf16-mixed, mxfp8 or nvfp4, or with --target megatron"
        )

    def faults(self, run: Run) -> list[str]:
        recipe, workload = run.recipe, run.workload
        tokens = run.micro_batch * workload.sequence
        return super().faults(run) + broken(
            {
                f"needs --tp to divide the {workload.kv_heads} KV heads": (
                    workload.kv_heads % recipe.tp
                ),
                f"needs --tp to divide the vocabulary of {workload.vocabulary}": (
                    workload.vocabulary % recipe.tp
                ),
                "never splits an expert, as --tp does without --ep and --expert-tp 1": (
                    workload.has_experts and recipe.expert_slices > 1
                ),
                "can't tie the output head to the embedding across stages": (
                    workload.is_tied and recipe.pp > 1
                ),
                "needs at least as many micro-batches as stages": run.micro_batches < recipe.pp,
                "always shards over --cp and --ep, so they need --zero 1 or more": (
                    run.zero == 0 and min(recipe.cp * recipe.ep, recipe.cp * recipe.dp) > 1
                ),
                "keeps whole weights and gradients in a pipeline, as ZeRO-1 does": (
                    run.zero > 1 and recipe.pp > 1
                ),
                "gathers weights for each micro-batch if it shards gradients, unlike ZeRO-2": (
                    run.zero == 2 and recipe.pp == 1 and run.micro_batches > 1
                ),
                f"needs 2 x --cp to divide the sequence of {workload.sequence}": (
                    recipe.cp > 1 and workload.sequence % (2 * recipe.cp)
                ),
                "needs --tp x --cp to divide a micro-batch's tokens, to split them": (
                    run.is_sequence_parallel and tokens % (recipe.tp * recipe.cp)
                ),
            }
        )

    def remarks(self, run: Run) -> list[str]:
        return broken(
            {
                "Selective recomputation was priced as every second matmul. This release reruns an"
                " MLP's first two together, which keeps less and takes a few percent longer.": (
                    run.recipe.recompute == "selective"
                ),
                "Install torchao, for the narrow matmuls.": run.workload.request.fp8_matmuls,
            }
        )

    def methods(self, run: Run) -> list[Method]:
        return [m for m in _ATTENTIONS if m != "all-to-all" or run.has_heads_for_all_to_all]

    def settings(self, run: Run, method: Method | None) -> str:
        imports = {"config.parallelism": "ParallelismConfig", "components.loss": "CrossEntropyLoss"}
        imports["models.common.config_utils"] = "decoder_vocab_size"
        if run.recipe.recompute != "none":
            imports["distributed"] = "activation_remat"
        model = ["flavor", "parallelism=config.parallelism", f"seq_len={run.workload.sequence}"]
        parallelism, ending, transforms = _parallelism(run), [], {}
        if run.is_sequence_parallel and run.workload.request.tp_overlap:
            transforms["AsyncTensorParallelTransform"] = _OVERLAPPED
        if method:
            transforms["ContextParallelTransform"] = "inner_attention_map=split"
            imports["models.common"] = "attention"
            latent = ", cp_mla" if run.workload.has_latent_attention else ""
            imports["models.common.attention"] = f"cp_attention{latent}"
            model.append('attn_backend="flex"')
            ending.append(_attention_split(run, method))
        if converters := _converters(run.workload):
            made = [f"{name}.Config({given})" for name, given in converters.items()]
            model.append(_listed("converters=[", made, "]"))
        if names := [*converters, *transforms, *when(transforms, "apply_transforms")]:
            imports["config.transform"] = ", ".join(names)
        if run.workload.request.compile is False:
            ending.insert(0, "config.model.local_compile_regions = []")
        if transforms:
            made = [f"{name}({given})" for name, given in transforms.items()]
            ending.append(_listed("config = apply_transforms(config, [", made, "])"))
        if method == "gathered":
            imports["distributed.context_parallel"] = "HeadTailCPLoadBalancer"
            parallelism.append("context_parallel_load_balancer=HeadTailCPLoadBalancer.Config()")
        body = [
            _listed("config.parallelism = ParallelismConfig(", parallelism, ")"),
            _listed("config.model = build_model_config(", model, ")"),
            _listed("config.training = replace(", ["config.training", *_training(run)], ")"),
            f"config.activation_remat = {_RECOMPUTATIONS[run.recipe.recompute]}",
            "# The loss was priced whole. Inside a ChunkedLossWrapper, it takes less memory.",
            "classes = decoder_vocab_size(config.model)",
            "config.loss = CrossEntropyLoss.Config(global_vocab_size=classes)",
            *ending,
            "return config",
        ]
        return _FUNCTION.format(
            imports="\n".join(f"from torchtitan.{m} import {imports[m]}" for m in sorted(imports)),
            body=textwrap.indent("\n".join(body), "    "),
        )


def _listed(opening: str, items: list[str], closing: str) -> str:
    lines = textwrap.indent("".join(f"{item},\n" for item in items), "    ")
    return f"{opening}\n{lines}{closing}"


def _converters(workload: Workload) -> dict[str, str]:
    """The classes that make matmuls narrow, with their configs' arguments."""
    if not (narrow := workload.request.profile.matmul_format):
        return {}
    converters = {f"{narrow.upper()}LinearConverter": _NARROW_LINEARS}
    if workload.has_experts:  # Blackwell's kernels need each expert's rows in blocks of this many
        converters[f"{narrow.upper()}GroupedLinearConverter"] = "pad_multiple=128"
    return converters


def _parallelism(run: Run) -> list[str]:
    recipe = run.recipe
    shards = recipe.dp if run.zero else 1
    options = [
        f"data_parallel_replicate_degree={recipe.dp // shards}",
        f"data_parallel_shard_degree={shards}",
        f'fsdp_reshard_after_forward="{"never" if run.zero in (1, 2) else "always"}"',
        f"fsdp_defer_gradient_reduction={run.zero == 1}",
        f"tensor_parallel_degree={recipe.tp}",
        f"enable_sequence_parallel={recipe.sequence_parallel}",
        f"context_parallel_degree={recipe.cp}",
        f"expert_parallel_degree={recipe.ep}",
        f"pipeline_parallel_degree={recipe.pp}",
    ]
    if recipe.pp == 1:
        return options
    ends = itertools.pairwise([0, *itertools.accumulate(run.layer_counts)])
    parts = [when(a < b, f'*(f"layers.{{n}}" for n in range({a}, {b}))') for a, b in ends]
    parts[0].insert(0, '"tok_embeddings"')
    parts[-1] += ['"norm"', '"lm_head"']
    schedule = recipe.schedule or usual_schedule(recipe.virtual_stages)
    chunks = [f"[{', '.join(part)}]" for part in parts]
    return [
        *options,
        f'pipeline_parallel_schedule="{_SCHEDULES[schedule]}"',
        f"num_pp_microbatches={run.micro_batches}",
        _listed("pipeline_parallel_module_fqns_per_model_part=[", chunks, "]"),
    ]


def _training(run: Run) -> list[str]:
    workload, own = run.workload, run.workload.storages[0]
    return [
        f"max_context_length={workload.sequence}",
        f"num_tokens_per_microbatch_per_dp_rank={run.micro_batch * workload.sequence}",
        f"num_tokens_per_train_step={workload.batch * workload.sequence}",
        f"dtype={quoted(own.master_weights)}",
        f"mixed_precision_param={quoted(workload.compute)}",
        f"mixed_precision_reduce={quoted(own.gradients or own.weights)}",
        # An all-to-all between experts waits for the host, and unsplit ones are priced alike.
        *when(workload.has_experts, "disable_cuda_graphs=True"),
    ]


def _attention_split(run: Run, method: Method) -> str:
    plain, latent = _ATTENTIONS[method]
    pairs = [f"attention.FlexInnerAttention: cp_attention.{plain}"]
    pairs += when(run.workload.has_latent_attention, f"attention.MLAAttention: cp_mla.{latent}")
    return _listed("split = {", pairs, "}")


ENGINE = Torchtitan()
