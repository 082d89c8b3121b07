"""The time of one kernel: a roofline with a launch cost."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardplan.hardware.device import Device

# One figure, or one for each of many strategies.
Amount = float | NDArray[np.float64]

# Rates relative to bfloat16. NVIDIA's and AMD's figures put TF32 at half of it, and A100 and H100
# run float64 at about a sixteenth. Integers are assumed to run like bfloat16.
_TF32_SHARE, _FLOAT64_SHARE = 1 / 2, 1 / 16
# Of an H100's peak, which needs `wgmma`, what `mma` reaches (Luo et al., arXiv 2402.13499).
_OLDER_INSTRUCTION_SHARE = 0.629


@dataclass(frozen=True)
class Matmul:
    """`count` matmuls of `rows` x `depth` by `depth` x `columns`."""

    count: Amount
    rows: Amount
    depth: Amount
    columns: Amount
    dtype: str
    tiled: bool = True  # a kernel that is written for thin matrices doesn't pad them

    @property
    def flops(self) -> Amount:
        """The useful arithmetic."""
        return 2 * self.count * self.rows * self.depth * self.columns


@dataclass(frozen=True)
class Kernel:
    """Work that one launch does. Arithmetic outside matmuls hides behind memory traffic."""

    moved_bytes: Amount
    matmul: Matmul | None = None
    launches: Amount = 1


def peak_flops_per_second(device: Device, dtype: str) -> float:
    """The device's nominal rate for matmuls of this type."""
    shares = {"fp8": device.fp8_gain, "mxfp8": device.fp8_gain, "nvfp4": device.fp4_gain}
    shares |= {"float32": device.float32_share, "float64": _FLOAT64_SHARE}
    return device.flops_per_second * shares.get(dtype, 1.0)


def with_tf32(device: Device) -> Device:
    """The device as it runs for a program that lets float32 matmuls round their inputs."""
    return replace(device, float32_share=max(device.float32_share, _TF32_SHARE))


def widening_weights(device: Device) -> Device:
    """The device in a kernel that unpacks 4-bit weights in its registers, as Marlin does.

    That takes an older instruction, which is slower on the chips whose power is known: Hopper and
    Blackwell.
    """
    if not device.watts:
        return device
    efficiency = device.fit.compute_efficiency * _OLDER_INSTRUCTION_SHARE
    return replace(device, fit=replace(device.fit, compute_efficiency=efficiency))


def within_power_limit(device: Device, flops_per_joule: float) -> Device:
    """The device in a long job: it lowers its clock until its matmuls draw no more than its limit.

    `flops_per_joule` is the nominal rate of bfloat16 over the power that it takes. A lower clock
    needs a lower voltage, so power is taken to fall with the square of the clock. Narrower types
    draw the same power. float32 leaves the tensor cores idle, and is taken to stay under the limit.
    """
    clock_share = math.sqrt(device.watts * flops_per_joule / device.flops_per_second)
    if not 0 < clock_share < 1:
        return device
    fit = replace(device.fit, compute_efficiency=device.fit.compute_efficiency * clock_share)
    return replace(device, fit=fit, float32_share=device.float32_share / clock_share)


def kernel_seconds(device: Device, kernel: Kernel) -> Amount:
    """The launch, then the slower of arithmetic and memory traffic."""
    fit, matmul = device.fit, kernel.matmul
    seconds = kernel.moved_bytes / (device.memory_bytes_per_second * fit.memory_efficiency)
    if matmul is not None:
        padded_flops = (
            2
            * matmul.count
            * (matmul.rows + fit.edge_elements)
            * (matmul.columns + fit.edge_elements)
            * (matmul.depth + fit.depth_elements)
        )
        rate = peak_flops_per_second(device, matmul.dtype) * fit.compute_efficiency
        seconds = np.maximum(seconds, (padded_flops if matmul.tiled else matmul.flops) / rate)
    return kernel.launches * fit.launch_seconds + seconds
