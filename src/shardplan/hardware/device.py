"""The figures that describe one accelerator and the links between accelerators."""

from dataclasses import dataclass
from typing import Literal

Topology = Literal["switch", "full_mesh", "torus_2d", "torus_3d"]
# Which sides of a torus have a link from their last device back to their first; see `torus`.
Wraparound = Literal["always", "never", "sides_of_16", "whole_cubes"]


@dataclass(frozen=True)
class KernelFit:
    """How near a device's kernels come to its peak figures."""

    launch_seconds: float
    compute_efficiency: float
    memory_efficiency: float
    # A matmul runs as if its result had this many more rows and columns, and its contraction
    # were this much deeper. That is what makes thin matrices inefficient.
    edge_elements: float
    depth_elements: float


@dataclass(frozen=True)
class Device:
    """One accelerator."""

    name: str
    flops_per_second: float  # dense, in bfloat16
    memory_bytes: int
    reserve_bytes: int  # for the runtime's context, communication buffers and fragmentation
    memory_bytes_per_second: float
    fit: KernelFit
    approximate: bool = False
    fp8_gain: float = 1.0  # the rate of FP8 matmuls over bfloat16's; 1 where it has none
    float32_share: float = 1 / 16  # the rate of float32 matmuls, without TF32, over bfloat16's
    fp4_gain: float = 0.0  # the same for NVFP4; 0 where it has neither that nor MXFP8
    watts: float = 0.0  # its power limit; 0 where that is not known to slow it
    # The least share of overlapped traffic that slows its compute: 1 where the same cores do both.
    exposed_share: float = 0.0

    @property
    def usable_bytes(self) -> int:
        """The memory that a plan can have: the device's, less its reserve."""
        return self.memory_bytes - self.reserve_bytes


@dataclass(frozen=True)
class LinkFit:
    """How near collectives come to a link's bandwidth."""

    launch_seconds: float
    hop_seconds: float
    efficiency: float
    # A pipeline takes time to fill: this share of the geometric mean of latency and transfer.
    ramp: float = 0.0
    # How much faster an all-reduce moves bytes than a gather, as when the switch does the adding.
    all_reduce_gain: float = 1.0
    # What handling a device's own shard costs, against sending one. It shows in small groups.
    own_share: float = 0.0


@dataclass(frozen=True)
class Link:
    """What joins the devices of a node, or the nodes of a cluster."""

    name: str
    bytes_per_second: float  # one way, per device, over all of its ports
    fit: LinkFit
    topology: Topology = "switch"
    wraparound: Wraparound = "always"


@dataclass(frozen=True)
class Host:
    """One device's share of its node's CPUs and main memory. The defaults are an H100's."""

    memory_bytes: int = 2**38
    link_bytes_per_second: float = 64e9  # nominal and one way, between the device and main memory
    # What an optimiser's pass over main memory reaches. DeepSpeed's Adam updates a billion
    # parameters, at 30 bytes each, in 0.22 s on two Xeons (Ren et al., ZeRO-Offload, 2021),
    # which are taken to serve eight devices.
    memory_bytes_per_second: float = 17e9
