"""Plans that reach what the solver seldom picks."""

from unittest import mock

import numpy as np

import shardplan as sp
from shardplan.planner.pricing import Cost, Pricing


def random_plan(graph, cluster, seed, **request):
    """The solver's answer when every option that is allowed has a random price."""
    rng, priced = np.random.default_rng(seed), Pricing._cost

    def random_cost(pricing, key):
        table = priced(pricing, key).each
        return Cost(np.where(np.isinf(table), np.inf, rng.integers(1, 10**6, table.shape)))

    with mock.patch.object(Pricing, "_cost", random_cost):
        return sp.plan(graph, cluster, gap="50%", **request)


def tight_plan(graph, cluster, **request):
    """Under a memory limit 2% above the least that any plan needs."""
    try:
        sp.plan(graph, cluster, memory=1, **request)
    except sp.NoPlanFitsError as error:
        return sp.plan(graph, cluster, memory=int(error.least_memory_bytes * 1.02), **request)
    raise AssertionError("a plan fits in one byte")
