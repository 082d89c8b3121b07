"""Fit the kernel and collective models, and measure the presets' error on rows the fit left out.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.fit_hardware
"""

import csv
import os
import sys
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from shardplan.calibration.constants import KERNELS, LINK, NETWORK, with_values
from shardplan.calibration.fitting import Fit
from shardplan.calibration.measurements import CollectiveTimes, MatmulTimes, ratios
from shardplan.calibration.nccl_log import PROGRAMS
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import Group

# The series that each link's constants come from. The fit sees half of their buffer sizes.
FITTED_SERIES = {
    "NVLINK_3": ["aic-a100"],
    "NVLINK_4": ["aic-h100"],
    "NVLINK_5": ["aic-b200"],
    "NETWORK": ["h100-N10_G1", "h100-N10_G2", "h100-N10_G4", "h100-N10_G8"],
}


def read(folder, name):
    with (Path(folder) / "measurements" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def cluster_of(row):
    device = next(name for name in ("A100", "H100", "H200", "B200") if name in row["hardware"])
    devices, nodes = int(row.get("gpus", 1)), int(row.get("nodes", 1))
    network = "50Gb/s" if "4x100 Gb/s/node" in row.get("fabric", "") else None
    return Cluster.preset(device, devices, per_node=devices // nodes, network=network)


def gemm_is_fitted(row):
    """Whole weight shapes are left out, so that no neighbouring row gives an answer away."""
    return zlib.crc32(f"{row['n']}x{row['k']}".encode()) % 2 == 0


def collective_is_fitted(row):
    in_series = any(row["series"] in series for series in FITTED_SERIES.values())
    return in_series and round(np.log2(int(row["bytes"]))) % 2 == 1


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def gemm_times(rows):
    sizes = (column(rows, size) for size in "mnk")
    return MatmulTimes("bfloat16", *sizes, column(rows, "microseconds") * 1e-6)


def collective_times(row):
    devices, nodes = int(row["gpus"]), int(row["nodes"])
    return CollectiveTimes(
        PROGRAMS[row["collective"]],
        Group(devices, nodes, devices // nodes),
        column([row], "bytes"),
        column([row], "microseconds") * 1e-6,
    )


def fitted(cluster, measured, start):
    """The constants in the order of their class's fields, from a start that knows no preset."""
    values = Fit(cluster, measured).values(start)
    fit = getattr(with_values(cluster, values), next(iter(start)).table).fit
    names = {constant.field for constant in values}
    return ", ".join(f"{value:.3g}" for name, value in asdict(fit).items() if name in names)


def print_fits(gemms, collectives):
    for device in ("A100", "H100"):
        rows = [row for row in gemms if device in row["hardware"] and gemm_is_fitted(row)]
        start = dict(zip(KERNELS, [0.8, 4e-6, 0.8, 100, 200], strict=True))
        values = fitted(Cluster.preset(device, 1), [gemm_times(rows)], start)
        print(f"{device}_KERNELS = KernelFit({values})")
    for name, series in FITTED_SERIES.items():
        rows = [row for row in collectives if row["series"] in series and collective_is_fitted(row)]
        start = dict(zip(LINK, [0.8, 8e-6, 1e-6, 0.5, 1.1, 0.3], strict=True))
        if name == "NETWORK":
            # These series start at 32 MiB, and all have ten nodes. That says nothing of a hop, so
            # it stays as it is, and little of the launch, which is held to 1 to 3 times a node's.
            efficiency, launch, _, ramp = NETWORK
            launch = replace(launch, least=1e-5, most=3e-5)
            start = {efficiency: 0.8, launch: 2e-5, ramp: 0.5}
        values = fitted(cluster_of(rows[-1]), list(map(collective_times, rows)), start)
        print(f"{name} = LinkFit({values})")


def held_out_errors(gemms, collectives):
    """Relative errors of the shipped presets, by set of rows that no fit saw."""
    errors = {}
    for device in ("A100", "H100"):
        rows = [row for row in gemms if device in row["hardware"] and not gemm_is_fitted(row)]
        errors[f"kernels, {device}"] = abs(ratios([gemm_times(rows)], cluster_of(rows[0])) - 1)
    unseen = [row for row in collectives if not collective_is_fitted(row)]
    fitted = {name for series in FITTED_SERIES.values() for name in series}
    for label, belongs in {
        "all": lambda row: True,
        "within a node": lambda row: row["nodes"] == "1",
        "across nodes": lambda row: row["nodes"] != "1",
        "series left out whole": lambda row: row["series"] not in fitted,
        "A100 on EFA": lambda row: row["series"] == "aws-p4d",
    }.items():
        each = [ratios([collective_times(row)], cluster_of(row)) for row in filter(belongs, unseen)]
        errors[f"collectives, {label}"] = abs(np.concatenate(each) - 1)
    return errors


if __name__ == "__main__":
    folder = os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: SHARDPLAN_DATA is not set.")
    tables = read(folder, "gemm.csv"), read(folder, "collectives.csv")
    print_fits(*tables)
    print("\n| Measurements | Rows | Median error | 90th percentile |\n|---|---|---|---|")
    for label, error in held_out_errors(*tables).items():
        print(
            f"| {label} | {len(error)} | {np.median(error):.1%} | {np.quantile(error, 0.9):.0%} |"
        )
