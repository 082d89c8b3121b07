"""vLLM's rules, and its arguments as a bash array.

The names and rules are those of vllm/engine/arg_utils.py, vllm/config and, for experts,
vllm/model_executor/layers/fused_moe/config.py.
"""

from shardplan.engines.launch.load import Load
from shardplan.engines.launch.servers import Replica, ServingEngine, quantises_as_it_loads
from shardplan.engines.literals import when
from shardplan.engines.vllm import memory as vllm_memory
from shardplan.hardware.makers import lacks_fp8
from shardplan.request.precision import PADDED_FORMATS
from shardplan.request.profiles import VLLM
from shardplan.request.recipe_engine import Fit, Run, StageMemory, broken
from shardplan.request.workload import Workload


class Vllm(ServingEngine):
    """A server's data-parallel ranks share the experts, and are independent without any."""

    name, title = "vllm", "vLLM 0.35"
    profile = VLLM
    command = "vllm serve MODEL"
    joining = "--node-rank and --master-addr; on all but the first, also --headless"
    layers_variable = "VLLM_PP_LAYER_PARTITION"
    length_variable = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    online_fp8 = "fp8_per_channel"
    pads_experts = PADDED_FORMATS
    families = ("AMD GPUs",)
    counted = "Memory counts the weights, the cache, a step of prompts and CUDA graphs."
    missing_models = (
        "big_bird cpmant gpt_neo gpt_neox_japanese megatron-bert mpt mvp openai-gpt prophetnet"
        " reformer rembert roformer rwkv trocr xglm xlm xlnet"
    ).split()

    def refusals(self, workload: Workload) -> list[str]:
        asked = workload.request.quantization
        reason = "has no bitsandbytes method of its own; plan a checkpoint in another format"
        return super().refusals(workload) + broken(
            {reason: asked and asked.method == "bitsandbytes"}
        )

    def unsupported(self, workload: Workload) -> list[str]:
        device = workload.cluster.device
        reason = (
            "quantises weights to FP8 only for a device that multiplies in it, unlike"
            f" {device.name!r}; plan again without --weights, or with --weights int8"
        )
        return super().unsupported(workload) + broken(
            {reason: lacks_fp8(device) and quantises_as_it_loads(workload)}
        )

    def stage_fit(self, run: Run, stage: StageMemory, load: Load) -> Fit:
        return vllm_memory.stage_fit(run, stage, load)

    def faults(self, run: Run) -> list[str]:
        recipe, workload, replica = run.recipe, run.workload, Replica.of(run)
        return super().faults(run) + broken(
            {
                "either keeps experts whole or slices them all, not both as --ep with --tp or"
                " --cp does": min(replica.expert_ways, replica.expert_slices) > 1,
                f"splits a cache by --cp only once --tp has split the {workload.kv_heads} KV"
                " heads": (
                    recipe.cp > 1
                    and recipe.tp < workload.kv_heads
                    and not workload.has_latent_attention
                ),
                "can't split a sliding window's cache by --cp": (
                    recipe.cp > 1 and workload.has_window
                ),
            }
        )

    def cautions(self, run: Run) -> list[str]:
        replica = Replica.of(run)
        spans = replica.devices > run.workload.cluster.per_node
        reason = "keeps each pipeline together, so experts cross more nodes than was priced"
        return super().cautions(run) + broken(
            {reason: spans and min(replica.stages, replica.batch_ways) > 1}
        )

    def holds_replicas(self, run: Run) -> bool:
        return not run.workload.has_experts

    def arguments(self, run: Run, replicas: int) -> list[str]:
        recipe, workload, replica = run.recipe, run.workload, Replica.of(run)
        load = Load.of(run)
        return [
            f"--tensor-parallel-size {replica.tensor_ways}",
            *when(recipe.cp > 1, f"--decode-context-parallel-size {recipe.cp}"),
            f"--pipeline-parallel-size {recipe.pp}",
            f"--data-parallel-size {replicas * replica.batch_ways}",
            *when(replica.expert_ways > 1, "--enable-expert-parallel"),
            f"--max-num-seqs {load.sequences}",
            f"--max-num-batched-tokens {vllm_memory.step_tokens(workload, load)}",
            f"--max-model-len {load.longest}",
            f"--gpu-memory-utilization {vllm_memory.utilization(workload)}",
        ]


ENGINE = Vllm()
