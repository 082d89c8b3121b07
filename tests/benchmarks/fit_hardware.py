"""Fit the kernel and collective models, and measure the presets' error on rows the fit left out.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.fit_hardware
"""

import csv
import os
import sys
import zlib
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import collective_cost
from shardplan.hardware.device import KernelFit, LinkFit
from shardplan.hardware.kernels import Kernel, Product, kernel_seconds
from shardplan.hardware.mesh import Group

KINDS = {"alltoall": "all_to_all", "sendrecv": "permute"}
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


def gemm_seconds(row, cluster):
    m, n, k = (int(row[size]) for size in "mnk")
    kernel = Kernel(2 * (m * k + n * k + m * n), Product(1, m, k, n, "bfloat16"))
    return kernel_seconds(cluster.device, kernel)


def collective_seconds(row, cluster):
    group = Group(cluster.devices, cluster.devices // cluster.per_node, cluster.per_node)
    kind = KINDS.get(row["collective"], row["collective"])
    return collective_cost(cluster, kind, group).seconds(int(row["bytes"]))


def ratios(rows, predict, adjust=lambda cluster: cluster):
    return np.array(
        [predict(row, adjust(cluster_of(row))) * 1e6 / float(row["microseconds"]) for row in rows]
    )


def fit(rows, predict, with_constants, start, bounds):
    """Least squares on log ratios, with a soft loss so that a few odd rows don't steer it."""
    start = np.array(start)

    def residuals(scales):
        return np.log(ratios(rows, predict, lambda each: with_constants(each, scales * start)))

    limits = np.array(bounds).T / start
    result = least_squares(
        residuals, np.ones(len(start)), bounds=limits, loss="soft_l1", f_scale=0.1
    )
    return ", ".join(f"{value:.3g}" for value in result.x * start)


def with_kernels(cluster, constants):
    return replace(cluster, device=replace(cluster.device, fit=KernelFit(*constants)))


def with_link(cluster, constants):
    return replace(cluster, link=replace(cluster.link, fit=LinkFit(*constants)))


def with_network(cluster, constants):
    return replace(cluster, network=replace(cluster.network, fit=LinkFit(*constants)))


def print_fits(gemms, collectives):
    for device in ("A100", "H100"):
        rows = [row for row in gemms if device in row["hardware"] and gemm_is_fitted(row)]
        start = astuple(KernelFit(4e-6, 0.8, 0.8, 50, 100))
        bounds = [(0, 1), (0, 1), (0, 1), (0, 1e3), (0, 1e3)]
        print(
            f"{device}_KERNELS = KernelFit({fit(rows, gemm_seconds, with_kernels, start, bounds)})"
        )
    for name, series in FITTED_SERIES.items():
        rows = [row for row in collectives if row["series"] in series and collective_is_fitted(row)]
        start = [8e-6, 1e-6, 0.8, 0.5, 1.1, 0.3]
        bounds = [(0, 1), (0, 1), (0, 1), (0, 2), (1, 2), (0, 1)]
        adjust = with_link
        if name == "NETWORK":
            # These series start at 32 MiB, which says little about the launch. It is held between
            # one and three times a node's: left free, it takes up what the hops should explain.
            start, bounds, adjust = [2e-5, *start[1:4]], [(1e-5, 3e-5), *bounds[1:4]], with_network
        print(f"{name} = LinkFit({fit(rows, collective_seconds, adjust, start, bounds)})")


def held_out_errors(gemms, collectives):
    """Relative errors of the shipped presets, by set of rows that no fit saw."""
    errors = {}
    for device in ("A100", "H100"):
        rows = [row for row in gemms if device in row["hardware"] and not gemm_is_fitted(row)]
        errors[f"kernels, {device}"] = abs(ratios(rows, gemm_seconds) - 1)
    unseen = [row for row in collectives if not collective_is_fitted(row)]
    fitted = {name for series in FITTED_SERIES.values() for name in series}
    for label, belongs in {
        "all": lambda row: True,
        "within a node": lambda row: row["nodes"] == "1",
        "across nodes": lambda row: row["nodes"] != "1",
        "series left out whole": lambda row: row["series"] not in fitted,
        "A100 on EFA": lambda row: row["series"] == "aws-p4d",
    }.items():
        errors[f"collectives, {label}"] = abs(
            ratios(filter(belongs, unseen), collective_seconds) - 1
        )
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
