"""The built-in devices, and the one home of every fitted hardware constant.

`tests/benchmarks/fit_hardware.py` makes the fits, and `docs/reference/hardware.md` names the source
of each nominal figure. A device with no measurements borrows the fit of the nearest that has them.
"""

from dataclasses import dataclass, replace

from shardplan.hardware.device import Device, Host, KernelFit, Link, LinkFit, Topology
from shardplan.units import GIB

# Assumed: the runtime's context, communication buffers and fragmentation.
RESERVE_SHARE = 0.05

A100_KERNELS = KernelFit(4.52e-06, 0.843, 0.708, 119.0, 147.0)
H100_KERNELS = KernelFit(3.48e-06, 0.783, 0.796, 23.2, 133.0)
NVLINK_3 = LinkFit(8.89e-06, 7.75e-07, 0.82, 1.45, 1.1, 0.351)
NVLINK_4 = LinkFit(4.87e-06, 7.27e-07, 0.877, 1.14, 1.19, 0.466)
NVLINK_5 = LinkFit(7.74e-06, 1.15e-06, 0.837, 1.12, 1.18, 0.518)
# The hop is not fitted: it is that of a ring with the LL128 protocol, in NCCL's graph/tuning.cc.
NETWORK = LinkFit(3e-05, 4e-06, 1.0, 0.996)
# Assumed, for want of measurements: devices that share a PCIe switch get half of its rate.
PCIE = LinkFit(10e-6, 2e-6, 0.5)
# Assumed: a direct link, with no switch to add in.
DIRECT = LinkFit(5e-6, 1e-6, 0.8)


@dataclass(frozen=True)
class Preset:
    """A device, and how it is usually put into nodes."""

    device: Device
    per_node: int
    link: Link
    network: Link
    host: Host


def _link(name: str, gb_per_second: float, fit: LinkFit, topology: Topology = "switch") -> Link:
    return Link(name, gb_per_second * 1e9, fit, topology)


def _torus_2d(gb_per_second_per_link: float) -> Link:
    return Link("2D torus", 4 * gb_per_second_per_link * 1e9, DIRECT, "torus_2d", "sides_of_16")


def _torus_3d(gb_per_second_per_link: float) -> Link:
    return Link("3D torus", 6 * gb_per_second_per_link * 1e9, DIRECT, "torus_3d", "whole_cubes")


_NVLINK_3, _NVLINK_4 = _link("NVLink", 300, NVLINK_3), _link("NVLink", 450, NVLINK_4)
_NVLINK_5, _NVLINK_H800 = _link("NVLink", 900, NVLINK_5), _link("NVLink", 200, NVLINK_4)
_PCIE_4, _PCIE_5 = _link("PCIe", 32, PCIE), _link("PCIe", 64, PCIE)
_FABRIC_MI300 = _link("Infinity Fabric", 448, DIRECT, "full_mesh")
_FABRIC_MI355 = _link("Infinity Fabric", 537.6, DIRECT, "full_mesh")
# A 4x4 torus. Assumed: the 1,024 GB/s that AWS states counts both directions.
_NEURONLINK = _link("NeuronLink", 512, DIRECT, "torus_2d")
_HCCS = _link("HCCS", 196, DIRECT, "full_mesh")

# Rates are dense and accumulate in float32, which halves a GeForce card's listed rate. On a TPU, a
# float32 matmul takes six bfloat16 passes, as under JAX's highest precision.
# An NVIDIA device has the memory that CUDA reports, which is less than its name says.
# A "node" is all that the link joins: a GB200's or GB300's NVLink domain, or a TPU's pod.
_FIGURES = {
    #                              bfloat16   FP8   float32  memory         per             network
    #                name           TFLOP/s  gain   TFLOP/s     GiB  GB/s  node  link          Gb/s
    "a100-40gb":    ("A100 40GB",      312,    1,     19.5,   39.5, 1555,    8, _NVLINK_3,     200),
    "a100-80gb":    ("A100 80GB",      312,    1,     19.5,  79.25, 2039,    8, _NVLINK_3,     200),
    "h100":         ("H100",           989,    2,       67,   79.1, 3350,    8, _NVLINK_4,     400),
    "h200":         ("H200",           989,    2,       67,  139.8, 4800,    8, _NVLINK_4,     400),
    "h800":         ("H800",           989,    2,       67,   79.1, 3350,    8, _NVLINK_H800,  400),
    "b200":         ("B200",          2250,    2,       75, 178.35, 7700,    8, _NVLINK_5,     400),
    "b300":         ("B300",          2250,    2,       80, 267.69, 7750,    8, _NVLINK_5,     800),
    "gb200":        ("GB200",         2500,    2,       80, 184.31, 8000,   72, _NVLINK_5,     400),
    "gb300":        ("GB300",         2500,    2,       80,  276.5, 8000,   72, _NVLINK_5,     800),
    "h20":          ("H20",            148,    2,       40,     95, 4000,    8, _NVLINK_4,     400),
    "h100-pcie":    ("H100 PCIe",      756,    2,       51,   79.1, 2000,    8, _PCIE_5,       100),
    "rtx-pro-6000": ("RTX PRO 6000",   468,    2,      120,  94.97, 1597,    8, _PCIE_5,       100),
    "l40s":         ("L40S",           362,    2,     91.6,   44.4,  864,    8, _PCIE_4,       100),
    "l4":           ("L4",             121,    2,     30.3,  22.03,  300,    8, _PCIE_4,        25),
    "a10g":         ("A10G",            70,    1,       35,  21.99,  600,    8, _PCIE_4,        25),
    "rtx3090":      ("RTX 3090",        71,    1,     35.6,  23.68,  936,    8, _PCIE_4,        25),
    "rtx4090":      ("RTX 4090",       165,    2,     82.5,  23.64, 1008,    8, _PCIE_4,        25),
    "rtx5090":      ("RTX 5090",     209.5,    2,    104.8,  31.34, 1792,    8, _PCIE_5,        25),
    "mi300x":       ("MI300X",        1307,    2,    163.4,    192, 5300,    8, _FABRIC_MI300, 400),
    "mi325x":       ("MI325X",        1307,    2,    163.4,    256, 6000,    8, _FABRIC_MI300, 400),
    "mi355x":       ("MI355X",        2500,    2,    157.3,    288, 8000,    8, _FABRIC_MI355, 400),
    "tpu-v4":       ("TPU v4",         275,    1,  275 / 6,     32, 1200, 4096, _torus_3d(45),  50),
    "tpu-v5e":      ("TPU v5e",        197,    1,  197 / 6,     16,  810,  256, _torus_2d(45),  25),
    "tpu-v5p":      ("TPU v5p",        459,    1,  459 / 6,     96, 2800, 8960, _torus_3d(90),  50),
    "tpu-v6e":      ("TPU v6e",        920,    1,  920 / 6,     32, 1600,  256, _torus_2d(90),  25),
    "tpu-v7":       ("TPU v7",        2307,    2, 2307 / 6,    192, 7380, 9216, _torus_3d(90), 100),
    "trainium2":    ("Trainium2",      667, 1.95,      181,     96, 2900,   16, _NEURONLINK,   200),
    "ascend-910b":  ("Ascend 910B",    354,    1,  354 / 4,     64, 1600,    8, _HCCS,         400),
}  # fmt: skip

# Every other preset is approximate. An H800 is an H100 with fewer links.
_FITTED = {"a100-40gb", "a100-80gb", "h100", "h200", "h800", "b200"}
# The best MI300X matmul that ml-engineering measured reaches 668 of 1,307 TFLOP/s.
_MI300X_KERNELS = replace(H100_KERNELS, compute_efficiency=0.51)
# Every other preset has the H100's kernels.
_KERNELS = dict.fromkeys(["a100-40gb", "a100-80gb", "a10g", "rtx3090"], A100_KERNELS)
_KERNELS |= dict.fromkeys(["mi300x", "mi325x", "mi355x"], _MI300X_KERNELS)
_FP4_GAINS = {"b200": 4.0, "gb200": 4.0, "b300": 14_000 / 2250, "gb300": 6.0}
# Hopper's and Blackwell's. Measured runs say what those chips get from a joule.
_WATTS = dict.fromkeys(["h100", "h200", "h800"], 700.0) | {"h100-pcie": 350.0}
_WATTS |= {"b200": 1000.0, "b300": 1100.0, "gb200": 1200.0, "gb300": 1400.0}


# Assumed, from usual servers and workstations: main memory for each device, in GiB.
_HOST_GIB = dict.fromkeys(["rtx3090", "rtx4090", "rtx5090"], 32)
_HOST_GIB |= dict.fromkeys(["l4", "a10g", "tpu-v5e"], 48) | {"gb200": 240, "gb300": 240}
_HOST_GIB |= dict.fromkeys(["a100-40gb", "l40s", "h100-pcie", "rtx-pro-6000", "trainium2"], 128)
# Others have PCIe 5, unless their devices are joined by PCIe 4. A Grace CPU's link serves two GPUs.
_HOST_GBS = dict.fromkeys(["a100-40gb", "a100-80gb"], 32) | {"gb200": 225, "gb300": 225}


def _preset(key: str) -> Preset:
    name, tflops, fp8_gain, float32_tflops, gib, memory_gbs, per_node, link, gbits = _FIGURES[key]
    memory_bytes = round(gib * GIB)
    device = Device(
        name,
        flops_per_second=tflops * 1e12,
        memory_bytes=memory_bytes,
        reserve_bytes=round(memory_bytes * RESERVE_SHARE),
        memory_bytes_per_second=memory_gbs * 1e9,
        fit=_KERNELS.get(key, H100_KERNELS),
        approximate=key not in _FITTED,
        fp8_gain=float(fp8_gain),
        float32_share=float32_tflops / tflops,
        fp4_gain=_FP4_GAINS.get(key, 0.0),
        watts=_WATTS.get(key, 0.0),
    )
    host_gbs = _HOST_GBS.get(key, 32 if link == _PCIE_4 else 64)
    host = Host(_HOST_GIB.get(key, 256) * GIB, host_gbs * 1e9)
    return Preset(device, per_node, link, _link("network", gbits / 8, NETWORK), host)


PRESETS = {key: _preset(key) for key in _FIGURES}
