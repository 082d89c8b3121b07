"""What Megatron-LM holds besides a step's tensors: buffers for its traffic, and a peak at start-up.

The buffers are made once, outside PyTorch's allocator, and only under `--tp-overlap`.
"""

from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.makers import devices_per_host
from shardplan.request.recipe_engine import Fit, Run

# Transformer Engine's `initialize_ub` makes one for each overlapped collective of a layer, with a
# row for each token. Those that gather take FP8's width if the matmuls do.
_GATHER_BUFFERS, _SCATTER_BUFFERS = 8, 4
# DeepEP's `get_dispatch_config` and its buffers' size hints: each channel has a queue of rows for
# each device of the node, and two for each node if there are several.
_CHANNELS, _DEVICE_QUEUE_ROWS, _NODE_QUEUE_ROWS = 10, 288, 128
# The weights' flat buffer over their 16 bits, by the type that they are gathered in. MXFP8 borrows
# the gradients' buffer.
_FLAT_BUFFER_SHARES = {None: 1.0, "fp8": 0.5, "mxfp8": 0.0, "nvfp4": 0.25}


def fit(run: Run) -> Fit:
    """At the worse of its two peaks."""
    start_up_bytes, buffer_bytes = _start_up_bytes(run), _overlap_bytes(run) + _dispatch_bytes(run)
    needed = max(run.peak_bytes, start_up_bytes) + buffer_bytes
    return Fit(needed, run.workload.request.memory_limit_bytes, start_up_bytes > run.peak_bytes)


def dispatcher(run: Run) -> str | None:
    """What sends a token to each node once, if anything. Only HybridEP has NVLink between hosts."""
    if not (run.workload.request.tp_overlap and run.recipe.ep > 1):
        return None
    cluster = run.workload.cluster
    spans_hosts = devices_per_host(cluster.device, cluster.per_node) < cluster.per_node
    return "hybridep" if spans_hosts else "deepep"


def _start_up_bytes(run: Run) -> int:
    """The distributed optimiser moves each chunk's weights to a flat buffer that it makes first.

    See `_ParamAndGradBuffer` in megatron/core/distributed. Megatron-FSDP builds only shards.
    """
    if run.zero != 1:
        return 0
    share = (
        _FLAT_BUFFER_SHARES[run.workload.request.profile.matmul_format] / run.recipe.virtual_stages
    )
    return max(weights + gradients + int(weights * share) for weights, gradients in run.parameters)


def _overlap_bytes(run: Run) -> int:
    workload = run.workload
    if not (workload.request.tp_overlap and run.is_sequence_parallel):
        return 0
    wide_bytes = element_bytes(workload.compute)
    gathered_bytes = 1 if workload.request.profile.matmul_format in ("fp8", "mxfp8") else wide_bytes
    per_element = _GATHER_BUFFERS * gathered_bytes + _SCATTER_BUFFERS * wide_bytes
    return run.tokens * workload.hidden * per_element


def _dispatch_bytes(run: Run) -> int:
    """DeepEP has queues, and HybridEP room for all devices' tokens to choose this one's experts."""
    workload, ep, per_node = run.workload, run.recipe.ep, run.workload.cluster.per_node
    rows = 0
    if dispatcher(run) == "hybridep":
        rows = run.tokens // run.recipe.tp * ep
    elif dispatcher(run):
        nodes = ep // per_node if ep > per_node else 0
        rows = _CHANNELS * (min(ep, per_node) * _DEVICE_QUEUE_ROWS + 2 * nodes * _NODE_QUEUE_ROWS)
    return rows * workload.hidden * element_bytes(workload.compute)
