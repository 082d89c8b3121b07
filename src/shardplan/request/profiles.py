"""How engines' prices depart from a short benchmark's: the one home of those constants.

The constants that `shardplan.calibration` lists as fitted come from published runs. The others are
assumed, from how the framework works. `docs/results.md` gives the errors.
"""

from dataclasses import dataclass, replace

from shardplan.errors import unknown
from shardplan.hardware.device import Device
from shardplan.units import GIB


@dataclass(frozen=True)
class Profile:
    """One framework's constants in the cost model. The defaults add no overhead."""

    title: str = "no framework"

    # A matmul's time over that of the benchmarks that the device's figures were fitted to.
    matmul_time: float = 1.0
    # Whether float32 matmuls run as TF32. A program must turn that on, so the request says.
    tf32: bool = False
    # The type that training casts the operands of linear layers' matmuls to. The request says.
    matmul_format: str | None = None
    # What matmuls get from a device's power. With 0, they run as in a short benchmark.
    flops_per_joule: float = 0.0
    # The same for Blackwell, which is to say any device with FP4 matmuls.
    blackwell_flops_per_joule: float = 0.0
    # The memory traffic of the other kernels, over that of fused ones.
    elementwise_traffic: float = 1.0
    # Attention that isn't fused writes its scores out, and passes over them this often each way.
    score_passes: float = 0.0
    # Fused attention's rate over that of large matmuls; without one, it is priced as its matmuls.
    attention_efficiency: float | None = None
    # A kernel that was written for an older device gains only so much from a newer one.
    most_attention_flops_per_second: float | None = None
    # The time for each FLOP in its backward pass, over that in its forward pass.
    attention_backward_time: float = 1.0
    # With no sparse kernel, attention scores every earlier key, and masks those not picked.
    masks_unpicked_keys: bool = False

    # The host's time from launching one matmul to the next. The device waits out the difference.
    host_seconds: float = 0.0
    # Whether a training step is replayed as a CUDA graph, which needs no host. One with experts
    # isn't, since the host reads the sizes of any all-to-all.
    replays_steps: bool = False
    # What each transfer between two stages adds, by draining the device's queue.
    handover_seconds: float = 0.0
    # What the training loop does between steps: loading, metrics and logging.
    loop_seconds: float = 0.0

    # The share of overlapped traffic that never hides, since it takes the compute's memory
    # bandwidth and cores. The default is assumed.
    exposed_share: float = 0.1
    # Whether parameters' traffic overlaps compute, and whether tensor parallelism's does. An engine
    # has settings for these, so the request says.
    dp_overlap: bool = True
    tp_overlap: bool = False
    # Whether an interleaved pipeline sends one chunk's activations while the next chunk computes.
    overlaps_stages: bool = False
    # Whether a sequence is dealt out in zigzag order as it loads, to even out a causal ring's work.
    # Otherwise the ring itself swaps half of each device's tokens, and swaps the results back.
    loads_zigzag: bool = True
    # Parameters share collectives of up to this size, and travel a layer ahead.
    bucket_bytes: float = 0.0

    # Full recomputation doesn't stop at the last result that the backward pass needs.
    reruns_whole_layers: bool = False
    # Selective recomputation also runs every second matmul of a layer again.
    reruns_alternate_matmuls: bool = False
    # An FP8 or FP4 matmul keeps its input as it was cast, and not in 16 bits.
    keeps_narrow_inputs: bool = False
    # Rows are weighted inside the experts' activation, so the experts' results are not kept.
    weighs_rows_early: bool = False
    # If it has no fused kernel for experts' biases and clamps, or for YaRN: the traffic of the
    # eager operators that it runs for them, over that of ideal ones.
    eager_traffic: float = 0.0
    # Norms and rotary embedding run as transformers writes them: see `step/written_out.py`.
    is_written_out: bool = False
    # For each element of an adapter's input, the bytes of its own copy; 0 if it keeps the layer's.
    adapter_input_bytes: int = 0
    # The output head and the loss always run a few rows at a time.
    chunks_loss: bool = False
    # float32 copies of the logits that the loss makes and keeps.
    logit_copies: float = 0.0
    # Under a recipe, a value waits for the backward pass as it was gathered, and not in shards.
    keeps_gathered: bool = False
    # For each element of a gradient, a wider buffer that it is added to.
    accumulator_bytes: int = 0

    # The share of a kernel's launch that is left when kernels are merged and replayed as a graph.
    launch_share: float = 1.0
    # The share of the memory's nominal rate at which attention reads a cache. A long, even stream
    # gets more of it than a matmul does. Without one, it gets what a matmul does.
    cache_efficiency: float | None = None
    # Whether weights in FP8 or FP4 come with a cache in FP8, unless the request says otherwise.
    quantizes_cache: bool = False
    # With an all-reduce of its own over NVLink: the latency for each doubling of the group.
    doubling_seconds: float = 0.0
    # The host's time for each sequence in a decoding step: scheduling, sampling and streaming.
    sequence_seconds: float = 0.0
    # The host's time to launch one layer, in a step that has a prompt.
    prompt_layer_seconds: float = 0.0
    # One step takes prompts of this many tokens in all, which then don't wait for each other.
    step_tokens: int = 0
    # The same for devices with less memory than so many GiB, smallest first.
    step_tokens_under: tuple[tuple[int, int], ...] = ()
    # Whether a step with prompts also decodes, so that both share one reading of the weights.
    mixes_prompts: bool = True

    def exposed_on(self, device: Device) -> float:
        """The share of overlapped traffic that never hides on this device."""
        return max(self.exposed_share, device.exposed_share)

    def step_tokens_on(self, device: Device) -> int:
        """The tokens of prompts that one step takes on this device."""
        smaller = (n for size, n in self.step_tokens_under if device.memory_bytes < size * GIB)
        return next(smaller, self.step_tokens)


# What training frameworks share. The largest bucket is assumed: about one layer of a model of a few
# billion parameters.
BUCKETED = Profile(bucket_bytes=2e8, reruns_whole_layers=True)
# Two constants that older runs determine, and that current engines inherit with those runs' code.
_PYTORCH_HOST_SECONDS = 1.08e-4  # from Megatron-DeepSpeed
_PYTORCH_ELEMENTWISE_TRAFFIC = 1.65  # from LLM Foundry
# FlashAttention-2 reaches 35% of an H100's nominal rate, where its matmuls reach 78.3%. Kernels
# that are written for that chip are 1.5 to 2 times as quick (Shah et al., 2024).
_FLASH_ATTENTION_2 = 0.35 / 0.783
_NATIVE_ATTENTION = 1.75 * _FLASH_ATTENTION_2

# The prices with no target. The two energies are fitted to Megatron-LM and torchtitan together.
COMPILED = replace(
    BUCKETED,
    title="a compiled PyTorch step",
    flops_per_joule=1.05e12,
    blackwell_flops_per_joule=0.917e12,
    elementwise_traffic=_PYTORCH_ELEMENTWISE_TRAFFIC,
    attention_efficiency=_FLASH_ATTENTION_2,
    masks_unpicked_keys=True,
    reruns_whole_layers=False,
    loads_zigzag=False,
)
CURRENT_MEGATRON = replace(
    COMPILED,
    title="Megatron-LM",
    elementwise_traffic=1.0,
    attention_efficiency=_NATIVE_ATTENTION,
    masks_unpicked_keys=False,
    host_seconds=_PYTORCH_HOST_SECONDS,
    overlaps_stages=True,
    loads_zigzag=True,
    reruns_whole_layers=True,
    keeps_narrow_inputs=True,
    weighs_rows_early=True,
    eager_traffic=_PYTORCH_ELEMENTWISE_TRAFFIC,
)
# As its published runs had it. Their loss holds the log-softmax, and the gradient on each side.
CURRENT_TORCHTITAN = replace(
    COMPILED,
    title="torchtitan",
    host_seconds=_PYTORCH_HOST_SECONDS,
    replays_steps=True,
    loads_zigzag=True,
    reruns_alternate_matmuls=True,
    logit_copies=3,
    keeps_gathered=True,
)
# No measured run checks its times. Its loss holds the log-softmax and two gradients in float32.
TRANSFORMERS = replace(
    COMPILED,
    title="transformers",
    host_seconds=_PYTORCH_HOST_SECONDS,
    is_written_out=True,
    logit_copies=2,
)
# Serving engines share their fitted constants, and differ in how they schedule prompts.
SERVING = replace(
    COMPILED,
    elementwise_traffic=1.0,
    attention_efficiency=_NATIVE_ATTENTION,
    masks_unpicked_keys=False,
    bucket_bytes=0,
    title="a serving engine",
    launch_share=0.775,
    cache_efficiency=1.0,
    doubling_seconds=1.84e-6,
    sequence_seconds=8.87e-6,
    prompt_layer_seconds=6.25e-4,
    step_tokens=8192,  # assumed: a usual budget for chunked prefill
)
# Exports set the step's size. Its own default is larger from 160 GiB and smaller on an A100: see
# `get_batch_defaults` in vllm/engine/arg_utils.py.
VLLM = replace(SERVING, title="vLLM", step_tokens_under=((70, 2048),))
# See sglang/srt/arg_groups: `enable_mixed_chunk`, and `chunked_prefill_size` in memory_hook.py.
SGLANG = replace(
    SERVING,
    title="SGLang",
    step_tokens=16384,
    step_tokens_under=((20, 2048), (60, 4096), (160, 8192)),
    mixes_prompts=False,
)

# Its loss keeps the widened logits and their exponentials.
_MEGATRON = replace(BUCKETED, logit_copies=2)

PROFILES = {
    "megatron-2022": replace(
        _MEGATRON,
        title="Megatron-LM of 2022",
        exposed_share=1.0,
        matmul_time=0.916,
        score_passes=5.88,
    ),
    "megatron-deepspeed": replace(
        _MEGATRON,
        title="Megatron-DeepSpeed",
        exposed_share=0.5,  # assumed: the measured runs hardly tell it from any other share
        score_passes=4.6,
        host_seconds=_PYTORCH_HOST_SECONDS,
        handover_seconds=6.79e-4,
    ),
    "llm-foundry": replace(
        BUCKETED,
        title="LLM Foundry",
        elementwise_traffic=_PYTORCH_ELEMENTWISE_TRAFFIC,
        attention_efficiency=0.653,
        most_attention_flops_per_second=2.79e14,
        attention_backward_time=2.11,
        loop_seconds=0.055,
        exposed_share=0.864,
    ),
    # The measured memory is that of `tp_recompute_allgather` off, which is not its default.
    "nanotron": replace(
        BUCKETED, title="Nanotron", accumulator_bytes=4, keeps_gathered=True, logit_copies=3.09
    ),
    "torchtitan": CURRENT_TORCHTITAN,
    "tensorrt-llm": replace(SERVING, title="TensorRT-LLM", quantizes_cache=True),
}


def checked_framework(framework: str | Profile | None) -> str | Profile | None:
    """A name in its usual spelling. A profile of the caller's own stays as it is."""
    if framework is None or isinstance(framework, Profile):
        return framework
    name = "-".join(str(framework).lower().replace("_", " ").split())
    if name not in PROFILES:
        raise unknown("framework", framework, PROFILES)
    return name
