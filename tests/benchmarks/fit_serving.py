"""Fit the serving profile, and measure it on the models and devices that a fit left out.

SHARDPLAN_DATA=FOLDER python -m tests.benchmarks.fit_serving
"""

import os
import sys
from pathlib import Path

import numpy as np

from shardplan.calibration.profile_fit import FITTED, ProfileFit, with_constants
from shardplan.calibration.published_runs import ServingRun
from shardplan.request.measured import SERVING_RUNS
from shardplan.request.profiles import SERVING
from tests.benchmarks.fit_frameworks import grouped, relative_errors

LEFT_OUT = ("model", "gpu")
ERROR_LIMIT = 0.12
SERIES = ("model", "engine", "gpu")
LOAD = ("tp", "concurrency", "prompt_tokens", "output_tokens")


class Run:
    """One measured row."""

    def __init__(self, published):
        self.published, self.row = published, published.row.cells
        self.measured = float(self.row["token_ms"])
        self.series = ", ".join(self.row[name] for name in SERIES)

    def predict(self, profile):
        own = with_constants(self.published.profile, profile, FITTED["serving"])
        return 1000 * self.published.token_seconds(own)

    def ratios(self, profiles):
        return [self.predict(profile) / self.measured for profile in profiles]

    def __str__(self):
        return ", ".join([self.series, *(f"{name} {self.row[name]}" for name in LOAD)])


def held_out_predictions(runs, column, fit):
    """Each run, priced with the constants of a fit that saw no run with its value in a column."""
    predicted = {}
    for value, left_out in grouped(runs, lambda run: run.row[column]).items():
        profile = fit.profile([run.row[column] != value for run in runs])
        print(f"without {value}", constants(profile), flush=True)
        predicted |= {run: run.predict(profile) for run in left_out}
    return predicted


def constants(profile):
    return {field: float(f"{getattr(profile, field):.3g}") for field in FITTED["serving"]}


def print_errors(title, groups, predicted):
    print(f"\n| {title} | Runs | Mean error | Median | 90th percentile |" + "\n" + "|---" * 5)
    for name, own in groups.items():
        error = relative_errors(own, predicted)
        figures = (error.mean(), np.median(error), np.quantile(error, 0.9))
        print(f"| {name} | {len(own)} |", *(f"{each:.1%} |" for each in figures))


def report(runs, column, predicted):
    """Print the tables, and say whether the mean over all the runs keeps the limit."""
    groups = grouped(runs, lambda run: run.row[column]) | {f"each {column} in turn": runs}
    series = grouped(runs, lambda run: run.series)
    print_errors("Left out", groups, predicted)
    print_errors(f"Series, with its {column} left out", series, predicted)
    ratios = np.array([run.measured / predicted[run] for run in runs])
    low, high = SERVING_RUNS[0].over_predicted
    print("\n8 in 10 took {:.2f} to {:.2f} times as long".format(*np.quantile(ratios, [0.1, 0.9])))
    print(f"The shipped range holds {np.mean((low <= ratios) & (ratios <= high)):.0%}")
    print("\n| Worst run of each series | Predicted, ms | Measured, ms |" + "\n" + "|---" * 3)
    for own in series.values():
        run = own[relative_errors(own, predicted).argmax()]
        print(f"| {run} | {predicted[run]:.3g} | {run.measured:.3g} |")
    return relative_errors(runs, predicted).mean() <= ERROR_LIMIT


def main(folder):
    runs = list(map(Run, ServingRun.read(Path(folder, "measurements", "serving-runs.csv"))))
    fit = ProfileFit(SERVING, FITTED["serving"], [run.ratios for run in runs])
    print(f"The shipped constants have a mean error of {np.abs(fit.ratios - 1).mean():.1%}.")
    print("with every run", constants(fit.profile()), flush=True)
    kept = [report(runs, each, held_out_predictions(runs, each, fit)) for each in LEFT_OUT]
    return 0 if all(kept) else "An error is past its limit."


if __name__ == "__main__":
    folder = os.environ.get("SHARDPLAN_DATA") or sys.exit("Skipped: SHARDPLAN_DATA is not set.")
    sys.exit(main(folder))
