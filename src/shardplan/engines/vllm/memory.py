"""How vLLM budgets a device's memory.

`--gpu-memory-utilization` is a share of the whole device. vLLM loads the weights, profiles one step
of `--max-num-batched-tokens`, captures its CUDA graphs, and gives what is left of the share to the
KV cache. It won't start unless one sequence of `--max-model-len` fits there, and it queues the
sequences that don't. The source is vllm/v1/worker: gpu_worker.py and extensible_kv_cache.py.
"""

import math

from shardplan.engines.launch.load import Load
from shardplan.engines.launch.servers import CONTEXT_BYTES, Replica, memory_share
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.makers import family_of
from shardplan.request.profiles import VLLM
from shardplan.request.recipe_engine import Fit, Run, StageMemory
from shardplan.request.workload import Workload
from shardplan.units import GIB

_LEAST_PROMPT_TOKENS = 2048  # that a step has room for, beside a large batch
_BLOCK_TOKENS = 64  # `DEFAULT_BLOCK_SIZE` in vllm/config/cache.py
# Assumed: CUDA graphs and kernels' workspaces. vLLM has put its graphs at 1 to 3 GiB.
_GRAPH_BYTES = 2 * GIB
# It leaves free the larger of a floor and a share of the profiled peak: `KV_CACHE_MARGIN_*`.
_MARGIN_BYTES, _AMD_MARGIN_BYTES, _MARGIN_SHARE = GIB, 3 * GIB, 0.75
# Assumed, from its sampler: 16-bit logits as computed and as gathered, and three float32 copies.
_BYTES_PER_LOGIT = 2 * 2 + 3 * 4
# `determine_chunked_prefill_workspace_size` in its mla_attention.py
_MOST_EXPANDED_TOKENS = 64 * 1024


def step_tokens(workload: Workload, load: Load) -> int:
    """For `--max-num-batched-tokens`, which must be no fewer than the sequences."""
    usual = VLLM.step_tokens_on(workload.cluster.device)
    return max(usual, load.sequences + _LEAST_PROMPT_TOKENS if load.sequences > usual else 0)


def utilization(workload: Workload) -> float:
    """The plan's limit, or what is free at the start if that is less."""
    free_bytes = workload.cluster.device.memory_bytes - CONTEXT_BYTES
    return memory_share(workload, min(workload.request.memory_limit_bytes, free_bytes))


def stage_fit(run: Run, stage: StageMemory, load: Load) -> Fit:
    """All that its share of a device must cover, and that share."""
    workload, device = run.workload, run.workload.cluster.device
    tokens = step_tokens(workload, load)
    layer_bytes = tokens * stage.token_bytes + _expanded_bytes(run, load)
    logits = load.sequences * workload.vocabulary if stage.has_head else 0
    profiled_bytes = max(layer_bytes, logits * _BYTES_PER_LOGIT)
    needed = stage.weight_bytes + _cache_bytes(run, stage, load, tokens)
    needed += profiled_bytes + _expert_bytes(run, tokens) + _GRAPH_BYTES
    floor = _AMD_MARGIN_BYTES if family_of(device) == "AMD GPUs" else _MARGIN_BYTES
    usable = device.memory_bytes - CONTEXT_BYTES - max(floor, _MARGIN_SHARE * profiled_bytes)
    room = min(utilization(workload) * device.memory_bytes, max(0, usable))
    return Fit(math.ceil(needed), math.floor(room))


def _cache_bytes(run: Run, stage: StageMemory, load: Load, tokens: int) -> float:
    """For the batch or for one longest request, in whole blocks, with the block it never uses."""
    block = _BLOCK_TOKENS * run.recipe.cp
    # A sliding window also holds the steps in flight: one for each stage, and one being scheduled.
    in_flight = (run.recipe.pp + 1) * tokens
    batch_bytes = request_bytes = 0.0
    for token_bytes, window, state_bytes in stage.caches:
        batch_bytes += state_bytes * (load.sequences + 1)
        context, longest = load.context, load.longest
        if window:
            context, longest = min(context, window + block), min(longest, window + in_flight)
        batch_bytes += token_bytes * block * (load.sequences * math.ceil(context / block) + 1)
        request_bytes += token_bytes * block * (math.ceil(longest / block) + 1)
    return max(batch_bytes, request_bytes)


def _expert_bytes(run: Run, tokens: int) -> int:
    """Its fused experts' two workspaces, for all ranks' tokens: see their `workspace_shapes`."""
    if not (sizes := run.workload.expert_sizes):
        return 0
    replica = Replica.of(run)
    features = sizes.features // replica.expert_slices
    widths = max(features, sizes.hidden) + max(2 * features, sizes.hidden)
    rows = tokens * replica.batch_ways * sizes.choices
    return rows * widths * element_bytes(run.workload.compute)


def _expanded_bytes(run: Run, load: Load) -> int:
    """Under latent attention, a prompt expands its cache into keys and values a chunk at a time."""
    wanted = max(8 * load.longest, 4 * load.sequences * _BLOCK_TOKENS)
    width = run.workload.expanded_width // Replica.of(run).tensor_ways
    return min(wanted, _MOST_EXPANDED_TOKENS) * width * element_bytes(run.workload.compute)
