"""A pipeline's priced time and memory, against a simulation of its schedule."""

import itertools
import random
from functools import cache

import numpy as np
import pytest

import shardplan as sp
from shardplan.hardware.collectives import Group, collective_cost
from shardplan.request.recipe import usual_schedule
from shardplan.step.pipeline.cuts import best_cuts
from shardplan.step.pipeline.schedule import Schedule
from tests.models import LENGTH, WIDTH, h100, mlps
from tests.step.pipeline_events import Chunk, simulate

HIDDEN = 4096


@cache
def alone(hidden):
    """One layer on one device, with no pipeline: its passes, and its optimiser's time."""
    forward = sp.estimate(mlps([hidden], 1), h100(1), inference=True).step_seconds
    both = sp.estimate(mlps([hidden], 2), h100(1), micro_batch=1).seconds_by_kind
    kept = 2 * LENGTH * (WIDTH + 2 * hidden)  # the input of each operator
    return Chunk(forward, both["compute"] / 2 - forward, kept), both["optimizer"]


def simulated(chunks, stages, micro_batches):
    """The step's time, and each stage's bytes of parameters and activations."""
    hop = collective_cost(h100(stages), "permute", Group(2, 1, 2)).seconds(2 * LENGTH * WIDTH)
    passes = []
    for number, layers in enumerate(chunks):
        forward, backward, kept = map(sum, zip(*(alone(each)[0] for each in layers), strict=True))
        is_first, is_last = number == 0, number == len(chunks) - 1
        passes.append(Chunk(forward + hop * (not is_first), backward + hop * (not is_last), kept))
    ends, activations = simulate(passes, stages, micro_batches)
    owned = [list(itertools.chain(*chunks[stage::stages])) for stage in range(stages)]
    seconds = max(end + sum(alone(h)[1] for h in own) for end, own in zip(ends, owned, strict=True))
    pairs = zip(owned, activations, strict=True)
    return seconds, [16 * 2 * WIDTH * sum(own) + waiting for own, waiting in pairs]


def passing(stages):
    """What the simulation leaves out, in layers' activations: one operator's gradients."""
    sizes = [HIDDEN] * (stages - 1) + [HIDDEN + WIDTH]
    return [size / (WIDTH + 2 * HIDDEN) for size in sizes]


def compared(counts, stages, micro_batches):
    """Priced less simulated: time as a share, and each stage's memory in layers' activations."""
    chunks = [[HIDDEN] * count for count in counts]
    graph = mlps([HIDDEN] * sum(counts), micro_batches)
    plan = sp.estimate(graph, h100(stages), pp=stages, virtual_stages=len(counts) // stages)
    seconds, stage_bytes = simulated(chunks, stages, micro_batches)
    layers = [sum(counts[stage::stages]) for stage in range(stages)]
    assert [len(stage["layers"]) for stage in plan.pipeline] == layers
    assert plan.peak_memory_bytes == max(stage["peak_memory_bytes"] for stage in plan.pipeline)
    pairs = zip(plan.pipeline, stage_bytes, strict=True)
    excess = [(own["peak_memory_bytes"] - size) / alone(HIDDEN)[0].kept for own, size in pairs]
    return plan.step_seconds / seconds - 1, excess


@pytest.mark.parametrize(
    ("counts", "stages", "micro_batches", "tolerance"),
    [
        ([2, 2], 2, 2, 0.0001),
        ([2] * 4, 4, 2, 0.01),  # the stages at the ends have one transfer fewer
        ([2] * 4, 4, 32, 0.002),
        ([1, 2, 2, 1], 4, 2, 0.12),
        ([1, 2, 2, 1], 4, 8, 0.05),
        ([1, 2, 2, 1], 4, 32, 0.015),
        ([1] * 4, 2, 2, 0.01),
        ([1] * 8, 4, 4, 0.04),
        ([1] * 8, 4, 32, 0.015),
        ([2] * 12, 4, 8, 0.015),
    ],
)
def test_memory_is_exact_and_time_is_never_under(counts, stages, micro_batches, tolerance):
    error, excess = compared(counts, stages, micro_batches)
    assert -1e-5 < error < tolerance
    assert excess == pytest.approx(passing(stages), abs=1e-5)


@pytest.mark.parametrize(
    ("counts", "stages", "micro_batches", "tolerance", "layers"),
    [
        ([2, 2, 2, 1], 2, 2, 0.125, 0),
        ([2, 2, 2, 1], 2, 16, 0.025, 1),
        ([1, *[2] * 6, 1], 4, 8, 0.065, 1.5),
        ([1, 1, *[2] * 4, 1, 1], 4, 32, 0.01, 3.5),
    ],
)
def test_chunks_that_are_a_layer_short(counts, stages, micro_batches, tolerance, layers):
    """Memory counts a stage's chunks alike, but its first has more in flight than its last."""
    error, excess = compared(counts, stages, micro_batches)
    assert abs(error) < tolerance
    assert excess == pytest.approx(passing(stages), abs=layers + 1e-5)
    assert excess[0] >= passing(stages)[0]


def test_the_searched_cuts_are_the_best_that_a_simulation_finds():
    hidden_sizes = [8192, 8192, 1024, 1024, 1024, 1024, 2048, 4096]
    graph = mlps(hidden_sizes, 32)
    plan = sp.plan(graph, h100(3), pp=3, virtual_stages=1, micro_batch=1, recompute="none", gap=0)
    runs = {
        (i, j - i, 8 - j): simulated(
            [hidden_sizes[:i], hidden_sizes[i:j], hidden_sizes[j:]], 3, plan.micro_batches
        )[0]
        for i, j in itertools.combinations(range(1, 8), 2)
    }
    chosen = tuple(len(stage["layers"]) for stage in plan.pipeline)
    assert chosen == min(runs, key=runs.get)
    assert 0 <= plan.step_seconds / runs[chosen] - 1 < 0.01


def formula_error(times, stages, micro_batches):
    """For chunks whose backward pass takes twice as long as their forward pass."""
    schedule = Schedule(
        stages, micro_batches, chunks := len(times) // stages, usual_schedule(chunks)
    )
    ends, _ = simulate([Chunk(t / 3, 2 * t / 3, 0) for t in times], stages, micro_batches)
    costs = [sum(times[stage::stages]) * schedule.passes for stage in range(stages)]
    return schedule.step_ns(costs) / max(ends) - 1


@pytest.mark.parametrize("stages", [2, 3, 8])
@pytest.mark.parametrize("chunks", [1, 2, 4])
def test_the_formula_is_exact_if_only_the_last_chunk_is_slower(stages, chunks):
    for micro_batches in (stages, 2 * stages, 5 * stages, *[1, stages + 1] * (chunks == 1)):
        for last in (1e9, 1.7e9):
            times = [1e9] * (stages * chunks - 1) + [last]
            assert formula_error(times, stages, micro_batches) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("chunks", "groups", "least", "most"),
    [
        (1, 1, -1e-8, 0.06),
        (1, 2, -1e-8, 1e-8),
        (1, 8, -1e-8, 1e-8),
        (2, 1, -0.096, 0.05),
        (4, 8, -0.056, 0.01),
    ],
)
def test_the_formulas_error_with_chunks_up_to_half_as_slow_again(chunks, groups, least, most):
    rng = random.Random(chunks)
    for stages in [2, 4, 8] * 5:
        times = [rng.uniform(1e9, 1.5e9) for _ in range(stages * chunks)]
        assert least < formula_error(times, stages, groups * stages) < most


@pytest.mark.parametrize("seed", range(40))
def test_the_best_cuts_are_those_of_trying_all(seed):
    rng = np.random.default_rng(seed)
    stages, blocks = int(rng.integers(2, 5)), 9
    schedule = Schedule(stages, int(rng.choice([1, 2, 5, 16])))
    ends = np.arange(blocks)[:, None] + np.arange(1, blocks + 1)
    costs = np.floor(rng.uniform(1, 3, (stages, blocks, blocks)) * np.arange(1, blocks + 1) * 1e6)
    costs[(rng.random(costs.shape) < 0.15) | (ends > blocks)] = np.inf

    def step_ns(firsts):
        runs = enumerate(itertools.pairwise([*firsts, blocks]))
        return schedule.step_ns([costs[stage, a, b - a - 1] for stage, (a, b) in runs])

    every = [step_ns([0, *cuts]) for cuts in itertools.combinations(range(1, blocks), stages - 1)]
    best_ns, cuts = best_cuts(costs, schedule)
    assert best_ns == min(every) == step_ns([run.start for (run,) in cuts])
