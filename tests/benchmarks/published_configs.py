"""Plan training and decoding for each published config, with no framework to import.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.published_configs [NAME ...]
"""

import math
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import shardplan as sp

MOST_GAP = 0.01
# Enough H200s for each job to be well inside their memory.
PARAMETERS_ON_A_DEVICE = {"training": 4e9, "decoding": 6e10}


def planned(path, job):
    """Print a row, and return the gap."""
    sys.modules.update(dict.fromkeys(("torch", "transformers", "jax")))
    warnings.simplefilter("ignore")
    count = sum(math.prod(x.shape) for x in sp.load(path).tensors.values() if x.parameter)
    devices = 2 ** math.ceil(math.log2(max(2, count / PARAMETERS_ON_A_DEVICE[job])))
    cluster, start = sp.Cluster.preset("h200", devices), time.perf_counter()
    if job == "training":
        plan = sp.plan(sp.load(path, batch=devices), cluster)
    else:
        plan = sp.plan(sp.load(path, batch=32), cluster, decode=True, context=1024)
    cells = path.name, job, devices, f"{plan.step_seconds:.3g}", f"{plan.gap:.2%}"
    print("|", *(f"{each} |" for each in cells), f"{time.perf_counter() - start:.0f} |", flush=True)
    return plan.gap


if __name__ == "__main__":
    folder = os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: SHARDPLAN_DATA is not set.")
    paths = sorted(Path(folder, "configs").iterdir())
    jobs = [
        (p, job)
        for job in PARAMETERS_ON_A_DEVICE
        for p in paths
        if p.name in (sys.argv[1:] or [p.name])
    ]
    print("| Config | Job | Devices | Step, s | Gap | Planning, s |\n" + "|---" * 6 + "|")
    with ProcessPoolExecutor(2) as pool:
        gaps = list(pool.map(planned, *zip(*jobs, strict=True)))
    sys.exit(0 if max(gaps) <= MOST_GAP else "A gap is past its limit.")
