"""Whole-process planning time, in units of `python -c "import numpy"` from the same run.

python -m tests.benchmarks.speed [ROUNDS]

Exits with status 1 if a target is missed. It needs Linux or macOS, and an otherwise idle machine.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from shardplan.importers.huggingface.builtin import BUILT_IN

# Each request, the most units that it may take, and a recipe's flags for `estimate`.
REQUESTS = [
    ("llama3-8b --cluster h100:64", 15, "--zero 1"),
    ("llama3-70b --cluster h100:64 --batch 512 --seq 8192", 30, "--tp 4 --pp 4 --zero 1"),
    ("mixtral-8x7b --cluster h100:256 --batch 512 --seq 4096", 40, "--ep 8 --zero 3"),
    ("qwen3-30b-a3b --cluster h100:256 --batch 512 --seq 4096", 60, "--ep 8 --zero 3"),
    (
        "llama3-405b --cluster h100:16384 --batch 2048 --seq 8192",
        60,
        "--tp 8 --pp 16 --virtual-stages 8 --zero 2",
    ),
    (
        "deepseek-v3 --cluster h100:2048 --batch 4096 --seq 4096",
        120,
        "--pp 16 --ep 64 --zero 1 --recompute full",
    ),
]
ESTIMATE_UNITS, MAX_GAP, MAX_BYTES = 8, 0.01, 10**9
# Llama-8B's layers and devices. Each of the later two is ten times the first in one of them.
SIZES = ((32, 64), (320, 64), (32, 640))


def run(*words):
    """Seconds, the largest resident bytes of any of its processes, and output."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"{' '.join(words)} failed")
        output.seek(0)
        return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read()


def unit_seconds():
    return median(run("-c", "import numpy")[0] for _ in range(5))


def measure(words, rounds):
    """Medians of units and seconds, each run between two measurements of the unit."""
    units, times, before = [], [], unit_seconds()
    for _ in range(rounds):
        seconds, peak_bytes, _ = run("-m", "shardplan", *words)
        after = unit_seconds()
        units.append(2 * seconds / (before + after))
        times.append(seconds)
        before = after
    return median(units), median(times), peak_bytes


def plan_row(label, words, rounds, most_units, most_bytes=MAX_BYTES):
    """Gives its cells, whether it meets its targets, its units and its bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        units, seconds, peak_bytes = measure(["plan", *words, "--output", str(path)], rounds)
        plan = json.loads(path.read_text())
    assert plan["peak_memory_bytes"] <= plan["memory_limit_bytes"]
    assert not plan["private"]["searched"].get("left_out")
    gap = plan["step_seconds"] / plan["lower_bound_seconds"] - 1
    met = units <= most_units and peak_bytes < most_bytes and gap <= MAX_GAP
    figures = f"{units:.1f}{' MISSED' * (not met)}", f"{seconds:.2f}", f"{peak_bytes / 1e6:,.0f}"
    return [label, f"{most_units:,.0f}", *figures, f"{gap:.2%}"], met, units, peak_bytes


def show(cells):
    print("|", " | ".join(cells), "|", flush=True)


def requests(rounds):
    for request, most_units, recipe in REQUESTS:
        cells, met, *_ = plan_row(f"`{request}`", request.split(), rounds, most_units)
        units, _, _ = measure(["estimate", *request.split(), *recipe.split()], rounds)
        show([*cells, f"{units:.1f}{' MISSED' * (units > ESTIMATE_UNITS)}"])
        yield met and units <= ESTIMATE_UNITS


def scaling(rounds):
    """Memory grows with the layers, so that the limit binds alike."""
    allowed = []
    for layers, devices in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            config = BUILT_IN["llama3-8b"] | {"num_hidden_layers": layers}
            Path(folder, "config.json").write_text(json.dumps(config))
            cluster = Path(folder, "cluster.toml")
            memory = f'[device]\nmemory = "{layers * 2.5} GiB"'
            cluster.write_text(f'preset = "h100"\ndevices = {devices}\n{memory}')
            label, words = f"{layers} layers on {devices}", [folder, "--cluster", str(cluster)]
            cells, met, *figures = plan_row(label, words, rounds, *allowed or [math.inf])
        show([*cells, ""])
        allowed = allowed or [10 * figure for figure in figures]
        yield met


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    show(["Request", "Target", "Units", "Seconds", "MB", "Gap", "An estimate's units"])
    show(["---"] * 7)
    sys.exit(not all([*requests(rounds), *scaling(rounds)]))
