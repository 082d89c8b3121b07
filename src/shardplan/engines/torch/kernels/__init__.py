"""Each operator, run on one device's shards."""

from shardplan.engines.torch.kernels import (
    attention,
    elementwise,
    experts,
    indexing,
    matmuls,
    norms,
    recurrent,
    reductions,
    rotary,
    shapes,
    softmax,
    sparse,
    streams,
)
from shardplan.engines.torch.shards.local import Kernel

KERNELS: dict[str, Kernel] = attention.KERNELS | elementwise.KERNELS | experts.KERNELS
KERNELS |= indexing.KERNELS | matmuls.KERNELS | norms.KERNELS | reductions.KERNELS
KERNELS |= recurrent.KERNELS | rotary.KERNELS | shapes.KERNELS | softmax.KERNELS
KERNELS |= sparse.KERNELS | streams.KERNELS
