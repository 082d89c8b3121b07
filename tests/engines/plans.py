"""Plans that reach what the solver seldom picks."""

import itertools
from unittest import mock

import numpy as np
from msgspec import structs

import shardplan as sp
from shardplan.cost.pricing import Cost, Pricing
from shardplan.planner import solving
from shardplan.request.engine import NO_ENGINE


def solved(graph, cluster, **request):
    """Without the second search, which only says what the target cost."""
    with mock.patch.object(solving, "_seconds_without_target", return_value=()):
        return sp.plan(graph, cluster, **request)


def random_plan(graph, cluster, seed, schedules=False, **request):
    """The solver's answer when every option that is allowed has a random price.

    Unless it `schedules`, it has no stages, rings or chunks, even with no target.
    """
    rng, priced = np.random.default_rng(seed), Pricing._cost

    def random_cost(pricing, key):
        table = priced(pricing, key).per_micro_batch_ns
        return Cost(np.where(np.isinf(table), np.inf, rng.integers(1, 10**6, table.shape)))

    unscheduled = mock.patch.object(NO_ENGINE, "schedules", schedules)
    with mock.patch.object(Pricing, "_cost", random_cost), unscheduled:
        return solved(graph, cluster, gap="50%", **request)


def tight_plan(graph, cluster, **request):
    """Under a memory limit 2% above the least that any plan needs."""
    try:
        solved(graph, cluster, memory=1, **request)
    except sp.NoPlanFitsError as error:
        return solved(graph, cluster, memory=int(error.least_memory_bytes * 1.02), **request)
    raise AssertionError("a plan fits in one byte")


def recomputing(graph, cluster, mode, seed, **request):
    """A random plan with one mode in every layer, or if `mixed`, with the modes in turn."""
    plan = random_plan(graph, cluster, seed, recompute=mode.replace("mixed", "full"), **request)
    assert plan.recomputed
    if mode != "mixed":
        return plan
    modes = zip(plan.recomputed, itertools.cycle(["full", "selective", "none"]))
    return structs.replace(plan, recomputed={name: own for name, own in modes if own != "none"})


def partly_recomputed(graph, cluster, **request):
    """Under a memory limit that some layers meet by running again, and the others needn't."""
    peaks = [
        solved(graph, cluster, recompute=mode, **request).peak_memory_bytes
        for mode in ("selective", "full")
    ]
    return solved(graph, cluster, memory=sum(peaks) // 2, **request)
