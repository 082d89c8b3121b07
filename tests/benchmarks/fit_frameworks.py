"""Fit the frameworks' profiles, and measure `estimate` on the models that a fit left out.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.fit_frameworks [PLOT.svg]
"""

import os
import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from shardplan.calibration.profile_fit import FITTED, ProfileFit
from shardplan.calibration.published_runs import TrainingRun
from shardplan.request.profiles import PROFILES
from shardplan.result.restore import under_profiles
from shardplan.units import GIB, NS_PER_SECOND
from tests.benchmarks.accuracy_plot import Panel, plot

MOST_FITTED_ROWS = 200  # of one set, so that the largest neither decides alone nor takes long
ERROR_LIMITS = {
    "llm-foundry": 0.05,
    "vtrain-single": 0.08,
    "vtrain-multi": 0.10,
    "korthikanti22": 0.05,
}
REGRET_LIMIT, MEMORY_LIMIT = 0.05, 0.10
WORKLOAD = ("set", "layers", "hidden", "seq", "global_batch", "gpu", "gpus")


class Run:
    """One measured row. It is judged by its step time or, if it has none, by its memory."""

    def __init__(self, published):
        self.published, self.profile = published, published.profile_name
        self.row = defaultdict(str, published.row.cells)
        self.set, self.model = self.row["set"], (self.row["layers"], self.row["hidden"])
        self.timed = bool(self.row["step_s"])
        self.measured = float(self.row["step_s"] or self.row["peak_mem"])

    def predict(self, profile=None):
        """Seconds or GiB, with the shipped constants or with these."""
        plan = self.published.estimate(profile)
        return plan.step_seconds if self.timed else plan.peak_memory_bytes / GIB

    def ratios(self, profiles):
        """Predicted over measured under each of some profiles, with its layouts found only once."""
        return [
            (each.step_ns / NS_PER_SECOND if self.timed else each.peak_bytes / GIB) / self.measured
            for each in under_profiles(self.published.estimate(), profiles)
        ]

    def __str__(self):
        row = self.row
        recipe = ", ".join(f"{name} {row[name]}" for name in ("dp", "tp", "pp", "micro_batch"))
        return f"{row['layers']} x {row['hidden']}, seq {row['seq']}, {row['gpu']}, {recipe}"


def grouped(runs, key):
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def sample(runs, most):
    """At most so many of each set, and the same ones each time."""
    sets = grouped(runs, lambda run: run.set).values()
    return [run for own in sets for run in random.Random(0).sample(own, min(most, len(own)))]


def held_out_predictions(runs):
    """Each run, priced with the constants of a fit that saw no run of its model."""
    predicted = {}
    for name, own in grouped(runs, lambda run: run.profile).items():
        if name not in FITTED:
            predicted |= {run: run.predict() for run in own}
            continue
        seen = sample(own, MOST_FITTED_ROWS)
        fit = ProfileFit(PROFILES[name], FITTED[name], [run.ratios for run in seen])
        whole = fit.profile()
        print(name, {field: getattr(whole, field) for field in FITTED[name]}, flush=True)
        for model, left_out in grouped(own, lambda run: run.model).items():
            profile = fit.profile([run.model != model for run in seen])
            predicted |= {run: run.predict(profile) for run in left_out}
    return predicted


def relative_errors(runs, predicted):
    return np.array([abs(predicted[run] / run.measured - 1) for run in runs])


def regrets(runs, predicted, fewest_layouts=2):
    """For each workload, how much slower than its fastest layout is the one ranked first."""
    workloads = grouped(runs, lambda run: tuple(run.row[name] for name in WORKLOAD)).values()
    return np.array(
        [
            min(own, key=predicted.get).measured / min(run.measured for run in own) - 1
            for own in workloads
            if len(own) >= fewest_layouts
        ]
    )


def report(runs, predicted):
    """Print the tables, and say whether every limit is kept."""
    sets, kept = grouped(runs, lambda run: run.set), []
    print("\n| Set | Runs | Models | Mean error | Median | 90th percentile |" + "\n" + "|---" * 6)
    for name, own in sets.items():
        error, models = relative_errors(own, predicted), len({run.model for run in own})
        figures = (error.mean(), np.median(error), np.quantile(error, 0.9))
        print(f"| {name} | {len(own)} | {models} |", *(f"{each:.1%} |" for each in figures))
        kept.append(error.mean() <= ERROR_LIMITS.get(name, np.inf))
    kept.append(np.median(relative_errors(sets["ultrascale"], predicted)) <= MEMORY_LIMIT)

    print("\n| Workloads | Count | First is fastest | Mean regret | Worst |" + "\n" + "|---" * 5)
    single, multi = sets["vtrain-single"], sets["vtrain-multi"]
    for label, regret in {
        "all": regrets(single + multi, predicted),
        "vtrain-single": regrets(single, predicted),
        "vtrain-multi": regrets(multi, predicted),
        "10 layouts or more": regrets(single + multi, predicted, 10),
    }.items():
        figures = f"{np.sum(regret == 0)} | {regret.mean():.1%} | {regret.max():.1%}"
        print(f"| {label} | {len(regret)} | {figures} |")
    kept.append(regrets(single + multi, predicted).mean() <= REGRET_LIMIT)

    print("\n| Set | Worst runs | Predicted | Measured |" + "\n" + "|---" * 4)
    for name, own in sets.items():
        for index in np.argsort(-relative_errors(own, predicted))[:4]:
            run = own[index]
            print(f"| {name} | {run} | {predicted[run]:.3g} | {run.measured:.3g} |")
    return all(kept)


def panels(runs, predicted):
    for name, own in grouped(runs, lambda run: run.set).items():
        error = relative_errors(own, predicted)
        yield Panel(
            name,
            f"{len(own):,} runs, mean error {error.mean():.1%}",
            "step time, s" if own[0].timed else "peak memory, GiB",
            [(run.measured, predicted[run]) for run in own],
        )


if __name__ == "__main__":
    folder = os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: SHARDPLAN_DATA is not set.")
    runs = list(map(Run, TrainingRun.read(Path(folder, "measurements", "training-runs.csv"))))
    predicted = held_out_predictions(runs)
    within_limits = report(runs, predicted)
    for path in sys.argv[1:]:
        Path(path).write_text(plot(list(panels(runs, predicted))))
    sys.exit(0 if within_limits else "An error is past its limit.")
