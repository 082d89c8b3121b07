"""What-ifs against the first plan's time, in one process, and the size of a large report.

python -m tests.benchmarks.exploring

Exits with status 1 if a target is missed. It needs an otherwise idle machine.
"""

import sys
import time
from functools import partial

import shardplan as sp
from shardplan.report.page import written

PIN = {"model.layers.0.mlp.down_proj": [[8, 1, 8], [1, 8]]}
# The plan still fits in the first limit, and must change for the second.
SHARES_OF_ITS_PEAK = (1.05, 0.8)
# The first ends at the device's default limit. The second goes down to where little else fits.
RANGES_IN_GIB = (range(18, 76, 3), range(4, 81, 4))


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def row(label, figure, unit, most):
    print(f"| {label} | {most:.2g}{unit} | {figure:.2f}{unit}{' MISSED' * (figure > most)} |")
    return figure <= most


def what_ifs():
    graph, cluster = sp.load("llama3-8b", batch=64, seq=8192), sp.Cluster.preset("h100", 64)
    plan, first = timed(lambda: sp.plan(graph, cluster))
    print(f"| Llama-8B on 64 H100s, 64 x 8,192 tokens: the first plan | - | {first:.2f} s |")
    for share in SHARES_OF_ITS_PEAK:
        _, again = timed(partial(plan.replan, memory=int(share * plan.peak_memory_bytes)))
        yield row(f"replanning in {share} times the memory that it takes", again / first, "x", 0.1)
    _, pinned = timed(lambda: plan.replan(pins=PIN))
    yield row("replanning with one new pin", pinned / first, "x", 1 / 3)
    for limits in RANGES_IN_GIB:
        _, swept = timed(partial(plan.sweep, memory=[f"{each}GiB" for each in limits]))
        label = f"{len(limits)} memory limits, from {limits[0]} to {limits[-1]} GiB"
        yield row(label, swept / first, "x", 2)


if __name__ == "__main__":
    print("| Work | Target | Measured |\n|---|---|---|")
    met = [*what_ifs()]
    graph = sp.load("llama3-405b", batch=2048, seq=8192)
    page = written(sp.plan(graph, sp.Cluster.preset("h100", 16384)))
    met.append(
        row("the report of Llama-405B on 16,384 devices", len(page.encode()) / 1e6, " MB", 2)
    )
    sys.exit(not all(met))
