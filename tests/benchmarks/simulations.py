"""Priced times against the tests' simulations, of overlap and of pipelines.

python -m tests.benchmarks.simulations
"""

import random
import tempfile
import warnings
from pathlib import Path

from shardplan.request.recipe import even_layer_counts
from shardplan.step.pipeline.schedule import Schedule
from tests.cost.test_two_streams import random_plan
from tests.cost.two_streams import simulated_seconds
from tests.step.test_schedules import events_time, priced_time

PLANS, AIM = 200, 0.03
CHUNKS = {"1f1b": [1], "interleaved": [2, 4], "zero-bubble": [1, 2, 4], "dualpipe-v": [2]}


def random_chunks(rng, count):
    return [rng.uniform(1e9, 1.5e9) for _ in range(count)]


def a_models_chunks(rng, count):
    """Up to four are a layer short, and the last has an output head."""
    layers = count * rng.randint(2, 5) - rng.randint(0, min(4, count - 1))
    times = [1e9 * each for each in even_layer_counts(layers, count)]
    times[-1] += 1e9 * rng.uniform(0.3, 2.5)
    return times


def worst_error(rng, name, groups, make_chunks):
    errors = []
    for stages in [2, 4, 8] * 50:
        schedule = Schedule(stages, groups * stages, rng.choice(CHUNKS[name]), name)
        times = make_chunks(rng, stages * schedule.virtual_stages)
        errors.append(priced_time(schedule, times) / events_time(schedule, times) - 1)
    return max(errors, key=abs)


if __name__ == "__main__":
    rng = random.Random(0)
    print("| Schedule | Micro-batches a stage | Random chunks | A model's |\n|---|---|---|---|")
    for name in CHUNKS:
        for groups in (2, 8) if name == "dualpipe-v" else (1, 2, 8):
            worst = (worst_error(rng, name, groups, f) for f in (random_chunks, a_models_chunks))
            print(f"| {name} | {groups} |", *(f"{each:+.1%} |" for each in worst), flush=True)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for seed in range(PLANS):
            plan = random_plan(seed, Path(folder))
            if abs(error := plan.step_seconds / simulated_seconds(plan) - 1) > AIM:
                print(f"{'Recipe' if plan.recipe else 'Solved plan'} {seed}: {error:+.1%}")
    print(f"The others of the {PLANS} are within {AIM:.0%}.")
