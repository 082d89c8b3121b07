"""Measure the time per token of serving-expert-runs.csv. No constant was fitted to these models.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.expert_serving
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardplan.calibration.published_runs import ExpertServingRun
from tests.benchmarks.fit_frameworks import grouped

ERROR_LIMIT = 0.15
SETTINGS = "model engine gpu tp ep weights concurrency prompt_tokens output_tokens".split()


def read(folder):
    runs = ExpertServingRun.read(Path(folder, "measurements", "serving-expert-runs.csv"))
    return [replace(run, configs=Path(folder, "configs")) for run in runs]


def ratios_of(repeats):
    """Predicted over measured, for runs that have the same settings."""
    milliseconds = 1000 * repeats[0].token_seconds()
    return {run: milliseconds / float(run.text("token_ms")) for run in repeats}


def main(folder):
    repeats = grouped(read(folder), lambda run: tuple(map(run.text, SETTINGS))).values()
    with ProcessPoolExecutor(2) as pool:
        ratios = {
            run: x for own in pool.map(ratios_of, repeats, chunksize=8) for run, x in own.items()
        }
    groups = grouped(ratios, lambda run: run.text("model"))
    groups |= grouped(ratios, lambda run: run.text("engine")) | {"all": list(ratios)}
    print("| Runs | Count | Mean error | Median | 8 in 10 took |\n" + "|---" * 5 + "|")
    for name, runs in groups.items():
        own = np.array([ratios[run] for run in runs])
        errors, ends = np.abs(own - 1), "{:.2f} to {:.2f}".format(*np.quantile(1 / own, [0.1, 0.9]))
        print(f"| {name} | {len(own)} | {errors.mean():.2%} | {np.median(errors):.1%} | {ends} |")
    return 0 if errors.mean() <= ERROR_LIMIT else "The error is past its limit."


if __name__ == "__main__":
    sys.exit(main(os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: no SHARDPLAN_DATA.")))
