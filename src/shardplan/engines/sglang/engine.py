"""SGLang's rules, and its arguments as a bash array.

The names and rules are those of sglang/srt/arg_groups and sglang/srt/models.
"""

from shardplan.engines.launch.load import Load
from shardplan.engines.launch.servers import Replica, ServingEngine
from shardplan.engines.literals import when
from shardplan.engines.sglang import memory as sglang_memory
from shardplan.hardware.makers import family_of
from shardplan.request.profiles import SGLANG
from shardplan.request.recipe_engine import Fit, Run, StageMemory, broken
from shardplan.request.workload import Workload

# By `model_type`, what its own models lack.
_IN_ONE_STAGE = ("gpt2", "gemma2", "gemma3_text")
_WITHOUT_DATA_PARALLEL_ATTENTION = ("mixtral",)
_WITH_AN_EXPERT_FOR_EACH_DEVICE = ("deepseek_v2", "deepseek_v3", "qwen2_moe", "qwen3_moe")
# By `quant_method`, what `rocm_supported_quantization` in its model_config.py leaves out.
_NOT_ON_AMD_GPUS = ("bitsandbytes", "modelopt")


class Sglang(ServingEngine):
    """Its `--tp-size` is all of a stage's devices, which its other sizes divide."""

    name, title = "sglang", "SGLang 1.0"
    profile = SGLANG
    command = "sglang serve --model-path MODEL"
    joining = "--node-rank and --dist-init-addr"
    layers_variable = "SGLANG_PP_LAYER_PARTITION"
    length_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    online_fp8 = "fp8"
    pads_experts = ("mxfp4", "nvfp4")  # its fp8.py refuses a slice that cuts a block
    families = ("AMD GPUs", "Ascend NPUs")
    counted = (
        "Memory counts the weights and the cache, in what SGLang's own rule leaves for them, or at"
        " start-up the weights before they are quantised."
    )
    missing_models = (
        "bamba bart big_bird bigbird_pegasus biogpt blenderbot blenderbot-small bloom blt cpmant"
        " falcon git gpt_neo gpt_neox_japanese jamba marian mbart megatron-bert mpt mvp olmo_hybrid"
        " openai-gpt pegasus plbart prophetnet reformer rembert roformer rwkv trocr xglm xlm xlnet"
        " xlstm zamba2"
    ).split()

    def unsupported(self, workload: Workload) -> list[str]:
        asked = workload.request.quantization
        method = asked.method if asked else None
        reason = f"has no {method} on AMD GPUs; plan a checkpoint in another format"
        is_amd = family_of(workload.cluster.device) == "AMD GPUs"
        return super().unsupported(workload) + broken(
            {reason: is_amd and method in _NOT_ON_AMD_GPUS}
        )

    def faults(self, run: Run) -> list[str]:
        recipe, workload = run.recipe, run.workload
        model = workload.model_type
        return super().faults(run) + broken(
            {
                "splits a cache by --cp only for latent attention, on its default kernels": (
                    recipe.cp > 1 and not workload.has_latent_attention
                ),
                f"has no pipeline for {model}": recipe.pp > 1 and model in _IN_ONE_STAGE,
                f"has no data-parallel attention for {model}, which --ep needs": (
                    recipe.attention_ranks > 1 and model in _WITHOUT_DATA_PARALLEL_ATTENTION
                ),
                f"needs a stage to have no more devices than the {workload.experts} experts": (
                    0 < workload.experts < recipe.attention_ranks * recipe.tp * recipe.cp
                    and model in _WITH_AN_EXPERT_FOR_EACH_DEVICE
                ),
            }
        )

    def stage_fit(self, run: Run, stage: StageMemory, load: Load) -> Fit:
        serving, loading = (
            sglang_memory.stage_fit(run, stage, load),
            sglang_memory.loading_fit(run, stage),
        )
        return loading if loading.spare_bytes < 0 <= serving.spare_bytes else serving

    def remedies(self, run: Run) -> list[str]:
        if self.fit(run).is_at_start_up:
            return ["the config of an FP8 checkpoint, since SGLang quantises only after loading"]
        return super().remedies(run)

    def mlp_slices(self, replica: Replica) -> int:
        return 1 if replica.tensor_ways == 1 else replica.tensor_ways * replica.batch_ways

    def variables(self, run: Run) -> list[str]:
        shared = f"SGLANG_SHARED_EXPERT_TP1={int(_repeats_mlps(run))}"
        return super().variables(run) + when(run.workload.has_latent_attention, shared)

    def holds_replicas(self, run: Run) -> bool:
        return run.recipe.attention_ranks == 1

    def arguments(self, run: Run, replicas: int) -> list[str]:
        recipe, workload, replica = run.recipe, run.workload, Replica.of(run)
        load = Load.of(run)
        return [
            f"--tp-size {replica.tensor_ways * replica.batch_ways}",
            *when(recipe.cp > 1, f"--dcp-size {recipe.cp}"),
            f"--pp-size {recipe.pp}",
            *when(recipe.pp > 1, f"--pp-max-micro-batch-size {run.micro_batch}"),
            f"--dp-size {replicas}",
            *when(
                recipe.attention_ranks > 1,
                f"--attn-dp-size {recipe.attention_ranks}",
                "--enable-dp-lm-head",
            ),
            *when(_repeats_mlps(run), "--moe-dense-tp-size 1"),
            *when(workload.has_experts, f"--ep-size {replica.expert_ways}"),
            f"--max-running-requests {load.sequences * recipe.attention_ranks}",
            f"--context-length {load.longest}",
            f"--mem-fraction-static {sglang_memory.static_fraction(run, load)}",
        ]


def _repeats_mlps(run: Run) -> bool:
    """Beside data-parallel attention, a dense MLP is whole, or else split over the whole stage."""
    return run.recipe.attention_ranks > 1 and run.recipe.tp * run.recipe.cp == 1


ENGINE = Sglang()
