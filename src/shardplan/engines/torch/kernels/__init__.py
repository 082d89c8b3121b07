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
    shapes,
    softmax,
)
from shardplan.engines.torch.shards.local import Kernel

KERNELS: dict[str, Kernel] = attention.KERNELS | elementwise.KERNELS | experts.KERNELS
KERNELS |= indexing.KERNELS | matmuls.KERNELS | norms.KERNELS | reductions.KERNELS
KERNELS |= recurrent.KERNELS | shapes.KERNELS | softmax.KERNELS
