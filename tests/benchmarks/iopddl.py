"""The contest's instances, each within the contest's own time limit.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.iopddl [INSTANCE...]

Exits with status 1 if a target is missed. It needs an otherwise idle machine.
"""

import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.solver.contest import cost_of, read

WITHIN, MOST_BYTES, LEAST_BEATEN = 0.01, 8e9, 3


def solved(path, seconds):
    """Its answer, its lines of progress, its time and its peak memory."""
    words = [sys.executable, "-m", "shardplan", "solve", path, "--json", "--time-limit", seconds]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as progress:
        started = time.perf_counter()
        _, _, usage = os.wait4(subprocess.Popen(words, stdout=output, stderr=progress).pid, 0)
        spent = time.perf_counter() - started
        output.seek(0), progress.seek(0)
        return json.load(output), progress.read(), spent, usage.ru_maxrss * 1024


def row(folder, record):
    """Whether it meets its targets, and whether it beats the contest's best."""
    path, best = folder / f"{record['instance']}.json.gz", int(record["contest_best"])
    answer, progress, spent, peak = solved(path, record["contest_seconds"])
    cost, bound = answer["cost"], answer["lower_bound"]
    assert cost == cost_of(read(path), answer["choices"]) and bound <= int(record["best_known"])
    found = [(float(t), int(c)) for t, c in re.findall(r"([\d.]+) s  cost (\d+)", progress)]
    near = next((t for t, own in found if own <= best * (1 + WITHIN)), None)
    meets = bool(near) and spent <= float(record["contest_seconds"]) and peak < MOST_BYTES
    cells = [record["instance"], record["contest_seconds"], f"{cost:,}", f"{cost / best - 1:+.2%}"]
    cells += [f"{cost / int(record['best_known']) - 1:+.2%}", f"{bound:,}", f"{found[0][0]:.0f}"]
    cells += [f"{near:.0f}" if near else "-", f"{peak / 1e9:.1f}"]
    cells.append(f"{int(record['xla']):,}" if record["xla"] else "none")
    print("|", " | ".join(cells), "|" + " MISSED" * (not meets), flush=True)
    return meets, cost < best


if __name__ == "__main__":
    folder = Path(os.environ["SHARDPLAN_DATA"]) / "iopddl"
    records = csv.DictReader((folder / "records.csv").read_text().splitlines())
    print(
        "| Instance | Limit, s | Cost | Against the contest's best | Against the best known | Bound"
        " | First answer, s | Within 1%, s | GB | XLA's cost |\n" + "|---" * 10 + "|"
    )
    rows = [
        row(folder, own) for own in records if own["instance"] in (sys.argv[1:] or own.values())
    ]
    met, beaten = zip(*rows, strict=True)
    sys.exit(not all(met) or (not sys.argv[1:] and sum(beaten) < LEAST_BEATEN))
