"""Logs in the three forms that nccl-tests has printed, with the times of a known cluster."""

import numpy as np

from shardplan.hardware.collectives import collective_cost
from shardplan.hardware.mesh import Group

KINDS = {"all_reduce": "all_reduce", "all_gather": "all_gather", "reduce_scatter": "reduce_scatter"}
KINDS |= {"alltoall": "all_to_all", "sendrecv": "permute"}
GENERATIONS = ("2020", "2023", "2025")
SIZES = [2**power for power in range(10, 34)]


def log(cluster, program, nodes, per_node, generation="2025", *, sizes=SIZES, check=True, noise=0):
    ranks, old = nodes * per_node, generation == "2020"
    lines = []
    if generation == "2025":
        lines += ["# nccl-tests version 2.17.8", f"# Collective test starting: {program}_perf"]
    lines += [f"# nThread 1 nGpus 1 minBytes {sizes[0]} validation: {check:d}", "# Using devices"]
    lines += [
        f"#  Rank {rank:2}{'' if old else ' Group  0'} Pid 7 on host{rank // per_node} device"
        f" {rank % per_node} [0x10] NVIDIA {cluster.device.name}"
        for rank in range(ranks)
    ]
    redop = "" if old and program == "all_gather" else "redop"
    figures = f"time algbw busbw {'error' if old else '#wrong'}"
    lines.append(f"#   size  count  type {redop} {'' if old else 'root'}  {figures}  {figures}")

    cost = collective_cost(cluster, KINDS.get(program, "permute"), Group(ranks, nodes, per_node))
    in_parts = program in ("all_gather", "reduce_scatter", "alltoall")
    bus = {"all_reduce": 2 - 2 / ranks}.get(program, 1 - 1 / ranks if in_parts else 1)
    operation = ("" if old else "none") if program in ("all_gather", "alltoall") else "sum"
    root = 0 if program == "reduce" else "" if old else -1
    right = ("1e-07" if old else "0") if check else "N/A"
    in_place = "N/A" if program in ("alltoall", "sendrecv") else right
    random = np.random.default_rng([ranks, len(program)])
    for size in sizes:
        count = size // 4 // (ranks if in_parts else 1)
        size = count * 4 * (ranks if in_parts else 1)
        time = max(cost.seconds(size), 1e-6) * 1e6 * np.exp(noise * random.normal())
        rates = f"{size / time / 1e3:6.2f} {bus * size / time / 1e3:6.2f}"
        lines.append(
            f"{size:12} {count:12} float {operation:>6} {root:>6}"
            f" {time:.2f} {rates} {right} {time * 2:.2f} {rates} {in_place}"
        )
    lines += ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 11.2432", "#"]
    return "".join(f"{'[1,0]<stdout>:' * old}{line}\n" for line in lines)
