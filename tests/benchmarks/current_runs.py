"""Fit the default prices to modern-runs.csv, and measure `estimate` on the models left out.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.current_runs
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardplan.calibration.profile_fit import FITTED, ProfileFit, with_constants
from shardplan.calibration.published_runs import CurrentRun
from shardplan.engines.registry import find_engine
from shardplan.request.profiles import COMPILED
from shardplan.result.restore import under_profiles
from shardplan.units import GIB, NS_PER_SECOND
from tests.benchmarks.fit_frameworks import grouped

CONSTANTS = FITTED["compiled"]
# The most mean error of time, and of memory.
LIMITS = {
    "dgxc": (0.05, None),
    "bridge": (0.08, None),
    "bridge, experts": (0.15, None),
    "bridge, gpt-oss": (0.15, None),
    "simumax": (0.06, 0.03),
    "torchtitan": (0.10, 0.10),
}
LEAST_FITTING, COVERAGE = 0.95, (0.7, 0.9)


class Compared(NamedTuple):
    """`time` and `memory` are predicted over measured."""

    time: float
    memory: float
    fits: bool
    is_in_range: bool | None


def estimate(run, profile=None):
    return run.estimate(Path(os.environ["SHARDPLAN_DATA"], "configs"), profile)


def is_dense(run):
    return run.text("model").startswith("llama")


def set_of(run):
    if run.text("set") != "bridge" or is_dense(run):
        return run.text("set")
    return "bridge, gpt-oss" if run.text("model").startswith("gpt-oss") else "bridge, experts"


def engines_profile(run, fitted):
    return with_constants(find_engine(run.text("engine")).profile, fitted, CONSTANTS)


def time_ratios(run):
    def ratios(profiles):
        solutions = under_profiles(estimate(run), [engines_profile(run, p) for p in profiles])
        return [each.step_ns / NS_PER_SECOND / float(run.text("step_s")) for each in solutions]

    return ratios


def compare(run, fitted):
    """The range is the shipped one, around the prediction with these constants."""
    plan, shipped = estimate(run, engines_profile(run, fitted)), estimate(run)
    time = plan.step_seconds / float(run.text("step_s"))
    memory = plan.peak_memory_bytes / GIB / float(run.text("peak_gib") or "nan")
    ends = shipped.step_seconds_range
    is_in_range = ends and ends[0] <= shipped.step_seconds / time <= ends[1]
    return Compared(time, memory, plan.fits, is_in_range)


def fits_without_own_model(runs):
    """For each run, the constants of a fit that saw no run of its model, on any engine."""
    fit = ProfileFit(COMPILED, CONSTANTS, list(map(time_ratios, runs)))
    print({name: f"{getattr(fit.profile(), name):.3g}" for name in CONSTANTS})
    print(f"The shipped constants' mean error: {mean_error(fit.ratios):.1%}", flush=True)
    models = {run.text("model") for run in runs}
    without = {m: fit.profile([run.text("model") != m for run in runs]) for m in models}
    return [without[run.text("model")] for run in runs]


def mean_error(ratios):
    known = np.array(ratios)[~np.isnan(ratios)]
    return np.abs(known - 1).mean() if len(known) else None


def report_errors(compared):
    """Print the table, and say whether every limit is kept."""
    kept = [np.mean([each.fits for each in compared.values()]) >= LEAST_FITTING]
    print("| Set | Runs | Said to fit | Time | Memory |\n" + "|---" * 5 + "|")
    for name, own in grouped(compared, set_of).items():
        times, memories, fits, _ = zip(*map(compared.get, own), strict=True)
        errors = mean_error(times), mean_error(memories)
        shown = ("" if error is None else f"{error:.1%}" for error in errors)
        print("|", " | ".join([name, str(len(own)), str(sum(fits)), *shown]), "|")
        kept += [error <= most for error, most in zip(errors, LIMITS[name], strict=True) if most]
    return all(kept)


def report_ranges(compared):
    """Print the table, and say whether each range holds its share of the runs."""
    print("\n| Runs | Count | Error | 8 in 10 took | With a range | Inside |\n" + "|---" * 6 + "|")
    kinds = grouped(compared, lambda run: run.text("engine") + ", experts" * (not is_dense(run)))
    kinds = {name: list(map(compared.get, own)) for name, own in kinds.items()}
    shares = []
    for name, own in kinds.items():
        times = np.array([each.time for each in own])
        ends = "{:.3f} to {:.3f}".format(*np.quantile(1 / times, [0.1, 0.9]))
        inside = [each.is_in_range for each in own if each.is_in_range is not None]
        shares.append(np.mean(inside or [0]))
        cells = name, len(own), f"{mean_error(times):.1%}", ends, len(inside), f"{shares[-1]:.0%}"
        print("|", " | ".join(map(str, cells)), "|")
    return COVERAGE[0] <= min(shares) and max(shares) <= COVERAGE[1]


if __name__ == "__main__":
    folder = os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: SHARDPLAN_DATA is not set.")
    runs = CurrentRun.read(Path(folder, "measurements", "modern-runs.csv"))
    fits = fits_without_own_model(runs)
    with ProcessPoolExecutor(2) as pool:
        compared = dict(zip(runs, pool.map(compare, runs, fits), strict=True))
    kept = report_errors(compared), report_ranges(compared)
    sys.exit(0 if all(kept) else "An error is past its limit.")
