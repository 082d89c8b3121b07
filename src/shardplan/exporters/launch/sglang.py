"""SGLang's rules, and its arguments as a bash array.

The names and rules are those of sglang/srt/arg_groups and sglang/srt/models.
"""

from shardplan.exporters.launch.engine import Engine, Replica, longest, memory_share
from shardplan.exporters.launch.framework import Run, broken

# By `model_type`, what its own models lack.
_IN_ONE_STAGE = ("gpt2", "gemma2", "gemma3_text")
_WITHOUT_DATA_PARALLEL_ATTENTION = ("mixtral",)
_WITH_AN_EXPERT_FOR_EACH_DEVICE = ("deepseek_v2", "deepseek_v3", "qwen2_moe", "qwen3_moe")
# Prompts and CUDA graphs live outside its static memory. Of 80 GiB it leaves them at least 10.
_STATIC_SHARE = 7 / 8


class Sglang(Engine):
    """Its `--tp-size` is all of a stage's devices, which its other sizes divide."""

    title = "SGLang 1.0"
    command = "sglang serve --model-path MODEL"
    joining = "--node-rank and --dist-init-addr"
    layers_variable = "SGLANG_PP_LAYER_PARTITION"
    length_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    online_fp8 = "fp8"

    def faults(self, run: Run) -> list[str]:
        recipe, workload = run.recipe, run.workload
        model = str(workload.config.get("model_type")).lower()
        return super().faults(run) + broken(
            {
                "splits a cache by --cp only for latent attention, on its default kernels": (
                    recipe.cp > 1 and not workload.has_latent_attention
                ),
                f"has no pipeline for {model}": recipe.pp > 1 and model in _IN_ONE_STAGE,
                f"has no data-parallel attention for {model}, which --ep needs": (
                    recipe.ep > 1 and model in _WITHOUT_DATA_PARALLEL_ATTENTION
                ),
                f"needs a stage to have no more devices than the {workload.experts} experts": (
                    0 < workload.experts < recipe.ep * recipe.tp * recipe.cp
                    and model in _WITH_AN_EXPERT_FOR_EACH_DEVICE
                ),
            }
        )

    def remarks(self, run: Run) -> list[str]:
        remark = (
            "Weights and cache leave less room for prompts than SGLang does by default. If it runs"
            " out of memory, lower --chunked-prefill-size."
        )
        is_tight = run.peak_bytes > _STATIC_SHARE * run.workload.cluster.device.memory_bytes
        return super().remarks(run) + [remark] * is_tight

    def mlp_slices(self, replica: Replica) -> int:
        return 1 if replica.tensor_ways == 1 else replica.tensor_ways * replica.batch_ways

    def variables(self, run: Run) -> list[str]:
        shared = [f"SGLANG_SHARED_EXPERT_TP1={int(_repeats_mlps(run))}"]
        return super().variables(run) + shared * run.workload.has_latent_attention

    def holds_replicas(self, run: Run) -> bool:
        return run.recipe.ep == 1

    def arguments(self, run: Run, replicas: int) -> list[str]:
        recipe, workload, replica = run.recipe, run.workload, Replica.of(run)
        usual = _STATIC_SHARE * workload.cluster.device.memory_bytes
        limit = workload.request.memory_limit_bytes
        static = limit if run.peak_bytes > usual else min(limit, usual)
        return [
            f"--tp-size {replica.tensor_ways * replica.batch_ways}",
            *[f"--dcp-size {recipe.cp}"] * (recipe.cp > 1),
            f"--pp-size {recipe.pp}",
            *[f"--pp-max-micro-batch-size {run.micro_batch}"] * (recipe.pp > 1),
            f"--dp-size {replicas}",
            *[f"--attn-dp-size {recipe.ep}", "--enable-dp-lm-head"] * (recipe.ep > 1),
            *["--moe-dense-tp-size 1"] * _repeats_mlps(run),
            *[f"--ep-size {replica.expert_ways}"] * workload.has_experts,
            f"--max-running-requests {workload.batch // recipe.dp * recipe.ep}",
            f"--context-length {longest(workload)}",
            f"--mem-fraction-static {memory_share(workload, static)}",
        ]


def _repeats_mlps(run: Run) -> bool:
    """Beside data-parallel attention, a dense MLP is whole, or else split over the whole stage."""
    return run.recipe.ep > 1 and run.recipe.tp * run.recipe.cp == 1


FRAMEWORK = Sglang()
