"""The time of one kernel: a roofline with a launch cost."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.hardware.device import Device

# One figure, or one for each of many strategies.
Amount = float | NDArray[np.float64]

# Rates relative to bfloat16. float32 products run as TF32, which NVIDIA's figures put at half the
# rate; A100 and H100 run float64 at about a sixteenth. Integers are assumed to run like bfloat16.
_RELATIVE_RATE = {"float32": 0.5, "float64": 1 / 16}


@dataclass(frozen=True)
class Product:
    """`count` matrix products of `rows` x `depth` by `depth` x `columns`."""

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
    """Work that one launch does. Arithmetic outside matrix products hides behind memory traffic."""

    moved_bytes: Amount
    product: Product | None = None
    launches: int = 1


def peak_flops_per_second(device: Device, dtype: str) -> float:
    """The device's nominal rate for products of this type."""
    gain = device.fp8_gain if dtype == "fp8" else _RELATIVE_RATE.get(dtype, 1.0)
    return device.flops_per_second * gain


def kernel_seconds(device: Device, kernel: Kernel) -> Amount:
    """The launch, then the slower of arithmetic and memory traffic."""
    fit, product = device.fit, kernel.product
    seconds = kernel.moved_bytes / (device.memory_bytes_per_second * fit.memory_efficiency)
    if product is not None:
        padded_flops = (
            2
            * product.count
            * (product.rows + fit.edge_elements)
            * (product.columns + fit.edge_elements)
            * (product.depth + fit.depth_elements)
        )
        rate = peak_flops_per_second(device, product.dtype) * fit.compute_efficiency
        seconds = np.maximum(seconds, (padded_flops if product.tiled else product.flops) / rate)
    return kernel.launches * fit.launch_seconds + seconds
