"""Launch settings read back as their frameworks read them, into the arguments of `estimate`."""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from types import SimpleNamespace
from unittest import mock


@dataclass
class Settings:
    """`chunks` has each chunk's count of layers. `options` is all that the framework got."""

    recipe: dict
    batch: int
    seq: int
    chunks: list[int]
    options: SimpleNamespace = field(repr=False)


def bash_words(path, expression="${SHARDPLAN_ARGS[@]}"):
    script = f'set -eu; source "$1"; printf "%s\\n" "{expression}"'
    done = subprocess.run(["bash", "-c", script, "bash", path], capture_output=True, check=True)
    assert not done.stderr
    return done.stdout.decode().splitlines()


def megatron_parser():
    """The options' names, types and defaults in megatron-core 0.21.0."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in (
        "tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size"
        " expert-model-parallel-size expert-tensor-parallel-size seq-length global-batch-size"
        " micro-batch-size num-virtual-stages-per-pipeline-rank recompute-num-layers"
        " mtp-num-layers"
    ).split():
        parser.add_argument(f"--{name}", type=int, default=1)
    for name in (
        "sequence-parallel use-distributed-optimizer use-megatron-fsdp overlap-grad-reduce bf16"
        " overlap-param-gather fp16 grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32"
        " moe-grouped-gemm init-model-with-meta-device tp-comm-overlap fp8-param-gather"
        " fp4-param-gather overlap-moe-expert-parallel-comm"
    ).split():
        parser.add_argument(f"--{name}", action="store_true")
    for name, choices in {
        "cp-comm-type": "p2p all_gather a2a",
        "ckpt-format": "torch_dist fsdp_dtensor",
        "data-parallel-sharding-strategy": "no_shard optim optim_grads optim_grads_params",
        "fp8-format": "e4m3 hybrid",
        "fp8-recipe": "tensorwise delayed mxfp8 blockwise",
        "fp4-format": "e2m1",
        "fp4-recipe": "nvfp4 custom",
        "megatron-fsdp-main-grads-dtype": "auto fp32",
        "moe-flex-dispatcher-backend": "deepep deepepv2 hybridep ncclep",
        "moe-router-dtype": "fp32 fp64",
        "moe-token-dispatcher-type": "allgather alltoall flex",
        "recompute-granularity": "full selective",
        "recompute-method": "uniform block",
    }.items():
        parser.add_argument(f"--{name}", choices=choices.split())
    parser.add_argument("--recompute-modules", nargs="+")
    parser.add_argument("--pipeline-model-parallel-layout")
    return parser


def megatron(path, devices, layers):
    given = megatron_parser().parse_args(bash_words(path))
    tp, cp = given.tensor_model_parallel_size, given.context_parallel_size
    pp = given.pipeline_model_parallel_size
    dp, rest = divmod(devices, tp * cp * pp)
    assert not rest and given.global_batch_size % (dp * given.micro_batch_size) == 0
    if layout := given.pipeline_model_parallel_layout:
        for repeated in (r"\((.+?)\)\*(\d+)", r"(t)\*(\d+)"):
            layout = re.sub(repeated, lambda match: match[1] * int(match[2]), layout)
        assert re.fullmatch(r"E[t|]*m*L", layout)
        chunks = [each.count("t") for each in layout.split("|")]
    else:
        count = pp * given.num_virtual_stages_per_pipeline_rank
        chunks = [layers // count] * count
    assert sum(chunks) == layers and len(chunks) % pp == 0
    zero = int(given.use_distributed_optimizer)
    assert given.init_model_with_meta_device == given.use_megatron_fsdp
    if given.use_megatron_fsdp:
        assert given.ckpt_format == "fsdp_dtensor" and pp == 1
        zero = {"optim_grads": 2, "optim_grads_params": 3}[given.data_parallel_sharding_strategy]
    recipe = {"dp": dp, "tp": tp, "cp": cp, "pp": pp, "ep": given.expert_model_parallel_size}
    recipe |= {"virtual_stages": len(chunks) // pp, "micro_batch": given.micro_batch_size}
    recipe |= {"zero": zero, "recompute": given.recompute_granularity or "none"}
    recipe["sequence_parallel"] = given.sequence_parallel or tp == 1
    return Settings(recipe, given.global_batch_size, given.seq_length, chunks, given)


def _config(name, fields):
    return make_dataclass(name, [(each, object, None) for each in fields.split()], slots=True)


# The fields' names in torchtitan 0.4.0.
Parallelism = _config(
    "ParallelismConfig",
    "data_parallel_replicate_degree data_parallel_shard_degree fsdp_reshard_after_forward"
    " fsdp_defer_gradient_reduction tensor_parallel_degree enable_sequence_parallel"
    " pipeline_parallel_degree pipeline_parallel_module_fqns_per_model_part num_pp_microbatches"
    " pipeline_parallel_schedule context_parallel_degree context_parallel_load_balancer"
    " expert_parallel_degree",
)
Training = _config(
    "TrainingConfig",
    "num_tokens_per_microbatch_per_dp_rank num_tokens_per_train_step max_context_length dtype"
    " mixed_precision_param mixed_precision_reduce disable_cuda_graphs",
)


def torchtitan_config(path):
    """What the written function makes of a config, with a mock in the framework's place."""
    package = mock.Mock(ParallelismConfig=Parallelism, apply_transforms=lambda config, _: config)
    package.activation_remat.ActivationRematConfig = lambda save_regions, recompute_regions: (
        "selective"
    )
    package.CrossEntropyLoss.Config = lambda global_vocab_size: "whole"
    package.activation_remat.FullActivationRematConfig = lambda: "full"
    modules = "config.parallelism config.transform distributed distributed.context_parallel"
    modules += " components.loss models.common models.common.attention models.common.config_utils"
    names = {}
    with mock.patch.dict(sys.modules, {f"torchtitan.{each}": package for each in modules.split()}):
        exec(compile(path.read_bytes(), path, "exec"), names)
    config = SimpleNamespace(training=Training())
    return names["planned"](config, lambda _, **given: SimpleNamespace(**given), "8B")


def torchtitan(path, devices, layers):
    config = torchtitan_config(path)
    given, seq = config.parallelism, config.training.max_context_length
    assert config.model.seq_len == seq and config.model.parallelism is given
    assert config.loss == "whole"
    dp = given.data_parallel_replicate_degree * given.data_parallel_shard_degree
    tp, cp = given.tensor_parallel_degree, given.context_parallel_degree
    pp, ep = given.pipeline_parallel_degree, given.expert_parallel_degree
    assert dp * tp * cp * pp == devices and given.data_parallel_shard_degree * cp * tp % ep == 0
    batch = config.training.num_tokens_per_train_step // seq
    micro_batch = config.training.num_tokens_per_microbatch_per_dp_rank // seq
    chunks, schedule = [layers], None
    if pp > 1:
        parts = given.pipeline_parallel_module_fqns_per_model_part
        modules = ["tok_embeddings", *(f"layers.{n}" for n in range(layers)), "norm", "lm_head"]
        assert [name for part in parts for name in part] == modules and all(parts)
        assert given.num_pp_microbatches * micro_batch * dp == batch
        usual = "Interleaved" * (len(parts) > pp) + "1F1B"
        schedules = {usual: None, "InterleavedZeroBubble": "zero-bubble", "DualPipeV": "dualpipe-v"}
        schedule = schedules[given.pipeline_parallel_schedule]
        chunks = [sum(name.startswith("layers") for name in part) for part in parts]
    zero = 0
    if given.data_parallel_shard_degree * cp > 1:
        keeps = (given.fsdp_reshard_after_forward, given.fsdp_defer_gradient_reduction)
        zero = {("never", True): 1, ("never", False): 2, ("always", False): 3}[keeps]
    recipe = {"dp": dp, "tp": tp, "cp": cp, "pp": pp, "ep": ep, "micro_batch": micro_batch}
    recipe |= {"virtual_stages": len(chunks) // pp, "zero": zero}
    recipe["recompute"] = config.activation_remat or "none"
    recipe["sequence_parallel"] = given.enable_sequence_parallel
    recipe |= {"schedule": schedule} if schedule else {}
    return Settings(recipe, batch, seq, chunks, config)


@dataclass
class Server:
    """`attention` is its ways by batch, heads and context, and `experts` by expert and features."""

    devices: int
    sequences: int
    attention: tuple[int, int, int]
    experts: tuple[int, int]
    chunks: list[int]
    options: SimpleNamespace = field(repr=False)


def _served(path, counts, switches, fraction, fp8, variable, layers):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in [*counts.split(), "nnodes"]:
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument(f"--{switches}", action="store_true")
    parser.add_argument(f"--{fraction}", type=float, dest="fraction")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--kv-cache-dtype", choices=["fp8_e4m3"])
    parser.add_argument("--quantization", choices=[fp8])
    (counts,) = bash_words(path, f"${{{variable}:-{layers}}}")
    return parser.parse_args(bash_words(path)), [int(each) for each in counts.split(",")]


def vllm(path, devices, layers):
    """The options' names and meanings in vllm 0.35.0."""
    counts = "tensor-parallel-size decode-context-parallel-size pipeline-parallel-size"
    counts += " data-parallel-size max-num-seqs max-num-batched-tokens max-model-len"
    others = "enable-expert-parallel", "gpu-memory-utilization", "fp8_per_channel"
    given, chunks = _served(path, counts, *others, "VLLM_PP_LAYER_PARTITION", layers)
    dp, tp = given.data_parallel_size, given.tensor_parallel_size
    cp, pp = given.decode_context_parallel_size, given.pipeline_parallel_size
    assert tp % cp == devices % (dp * tp * pp) == dp * tp * pp % given.nnodes == 0
    assert (len(chunks), sum(chunks)) == (pp, layers)
    given.length = given.max_model_len
    experts = (dp * tp, 1) if given.enable_expert_parallel else (1, dp * tp)
    return Server(dp * tp * pp, dp * given.max_num_seqs, (dp, tp // cp, cp), experts, chunks, given)


def sglang(path, devices, layers):
    """The options' names and meanings in sglang 1.0.1."""
    counts = "tp-size dcp-size pp-size dp-size attn-dp-size ep-size moe-dense-tp-size"
    counts += " pp-max-micro-batch-size max-running-requests context-length"
    others = "enable-dp-lm-head", "mem-fraction-static", "fp8"
    given, chunks = _served(path, counts, *others, "SGLANG_PP_LAYER_PARTITION", layers)
    dp, tp, pp, cp = given.dp_size, given.tp_size, given.pp_size, given.dcp_size
    within, ep = given.attn_dp_size, given.ep_size
    assert tp % (within * cp) == tp % ep == devices % (dp * tp * pp) == tp * pp % given.nnodes == 0
    assert dp == 1 or within == given.nnodes == 1
    assert (len(chunks), sum(chunks), given.enable_dp_lm_head) == (pp, layers, within > 1)
    given.length = given.context_length
    attention, sequences = (dp * within, tp // (within * cp), cp), dp * given.max_running_requests
    return Server(dp * tp * pp, sequences, attention, (ep, tp // ep), chunks, given)
