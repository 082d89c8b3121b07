"""How SGLang budgets a device's memory.

`--mem-fraction-static` is the share of the free memory that the weights and the KV cache get.
Prompts and CUDA graphs live in the rest, and SGLang measures neither: it has a rule for how much
they need. A larger share would start, and run out of memory later, so the rule is the most that
is written. It is `handle_mem_fraction_static` in sglang/srt/arg_groups/memory_hook.py, from which
every figure here comes.
"""

import math

from shardplan.engines.launch.load import Load
from shardplan.engines.launch.servers import (
    CONTEXT_BYTES,
    Replica,
    memory_share,
    quantises_as_it_loads,
)
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.makers import family_of
from shardplan.request.profiles import SGLANG
from shardplan.request.recipe_engine import Fit, Run, StageMemory
from shardplan.units import GIB

_MIB = GIB // 1024
# By the tokens in a chunk of prompts: the graphs that are captured for them.
_PROMPT_GRAPHS = {2048: 42, 4096: 50, 8192: 58, 16384: 74}
# On AMD's GPUs, its default attention scales the share down for requests past this length.
_AMD_LONG_TOKENS, _AMD_LONG_SHARE = 8192, 0.85


def static_fraction(run: Run, load: Load) -> float:
    """The plan's limit, or what SGLang's own rule leaves if that is less."""
    workload = run.workload
    left_bytes = workload.cluster.device.memory_bytes - _reserved_bytes(run, load)
    return memory_share(workload, min(workload.request.memory_limit_bytes, left_bytes))


def stage_fit(run: Run, stage: StageMemory, load: Load) -> Fit:
    """The weights and the cache, and their share of a device.

    A sliding window is counted at the whole context. SGLang frees the rest only in a model that
    also has full layers, and sizes even that pool by the full layers' tokens.
    """
    device, fraction = run.workload.cluster.device, static_fraction(run, load)
    if family_of(device) == "AMD GPUs" and load.longest > _AMD_LONG_TOKENS:
        fraction *= _AMD_LONG_SHARE
    tokens = max(load.sequences * load.context, load.longest)
    needed = stage.weight_bytes + tokens * sum(each.token_bytes for each in stage.caches)
    needed += load.sequences * sum(each.state_bytes for each in stage.caches)
    return Fit(math.ceil(needed), math.floor(fraction * (device.memory_bytes - CONTEXT_BYTES)))


def loading_fit(run: Run, stage: StageMemory) -> Fit:
    """At start-up. It quantises only once it has loaded every weight: see its loader.py."""
    workload, needed = run.workload, stage.weight_bytes
    if quantises_as_it_loads(workload):
        needed = stage.weight_elements * element_bytes(workload.compute)
    return Fit(needed, workload.cluster.device.memory_bytes - CONTEXT_BYTES, is_at_start_up=True)


def _reserved_bytes(run: Run, load: Load) -> float:
    memory_bytes, replica = run.workload.cluster.device.memory_bytes, Replica.of(run)
    chunk_tokens = SGLANG.step_tokens_on(run.workload.cluster.device)
    metadata_mib, activations_mib = 512, 1.5 * chunk_tokens
    communication_mib = 128 * replica.devices
    is_latent = run.workload.has_latent_attention
    graphs_mib: float = 1536 if is_latent else 8 * _PROMPT_GRAPHS[chunk_tokens]
    graphs_mib += 2 * load.sequences  # it captures every batch up to the largest
    if replica.batch_ways > 1:  # data-parallel attention pads them
        graphs_mib += load.sequences * replica.batch_ways * (4.5 if load.sequences > 300 else 3)
    reserved = (metadata_mib + activations_mib + communication_mib + graphs_mib) * _MIB
    return max(reserved, 10 * GIB) if memory_bytes > 60 * GIB else reserved
