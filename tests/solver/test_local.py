"""The parts for wide graphs, against brute force."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from shardplan.solver.exact import relaxation
from shardplan.solver.local.presolve import InfeasibleError
from shardplan.solver.local.solver import LocalSolver
from shardplan.solver.pairwise import Pairwise, Use, as_problem, pairwise
from shardplan.solver.problem import Problem, Sites, Structure, UseSites
from shardplan.solver.search import Search
from tests.solver.test_search import optimum, plain_answer, random_problem, solve


def with_a_triple(problem, seed):
    """One more cost table and one more memory table, each over three nodes."""
    rng, old = np.random.default_rng(seed), problem.structure
    if len(old.kinds) < 3:
        return problem
    nodes = rng.permutation(len(old.kinds))[np.newaxis, :3]
    shape = [problem.sizes[kind] for kind in old.kinds[nodes[0]]]
    held = UseSites(nodes, np.array([1]), np.array([3]))
    structure = Structure(old.kinds, [*old.costs, Sites(nodes)], [*old.uses, held], old.moments)
    costs, uses = (rng.integers(0, most, shape).astype(float) for most in (50, 4))
    return replace(
        problem, structure=structure, costs=[*problem.costs, costs], uses=[*problem.uses, uses]
    )


def plain_cost(reduced, choices):
    held = np.zeros(len(reduced.room))
    for node, start, end, amounts in reduced.uses:
        held[start:end] += amounts[choices[node]]
    cost = sum(own[k] for own, k in zip(reduced.costs, choices, strict=True))
    cost += sum(table[choices[a], choices[b]] for a, b, table in reduced.edges)
    return cost if (held <= reduced.room).all() else math.inf


def dense(seed, count=7, size=3):
    """Every pair of nodes has a table, and memory binds."""
    rng, nodes = np.random.default_rng(seed), np.arange(count)
    pairs = [Sites(np.array([pair])) for pair in itertools.combinations(nodes, 2)]
    starts = rng.integers(0, 3, count)
    uses = [UseSites(np.array([[n]]), starts[[n]], starts[[n]] + 2) for n in nodes]
    costs = [rng.integers(0, 100, (size, size)).astype(float) for _ in pairs]
    held = [rng.permutation(size) * 10.0 for _ in nodes]
    return Problem(Structure(nodes, pairs, uses, 4), [size] * count, costs, held, 4.0 * count)


@pytest.mark.parametrize("seed", range(60))
def test_presolve_keeps_the_optimum(seed):
    problem = with_a_triple(random_problem(seed), seed)
    try:
        local = LocalSolver(pairwise(problem))
    except InfeasibleError:
        assert optimum(problem) == math.inf
        return
    if best := solve(as_problem(local.reduced)).best:
        local.incumbent.offer(best.choices[:-1], plain_cost(local.reduced, best.choices[:-1]))
    assert local.cost == optimum(problem)
    if local.choices() is not None:
        cost, peak = plain_answer(problem, local.choices())
        assert cost == local.cost and peak <= problem.limit


@pytest.mark.engine
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("budget", [20, 10**5])
@pytest.mark.sample(*range(16))
def test_a_part_is_solved_exactly_within_its_budget_and_never_made_worse(seed, budget):
    from shardplan.solver.local.elimination import solve_part, work_for
    from shardplan.solver.local.packed import Packed

    whole, rng = pairwise(dense(seed)), np.random.default_rng(seed)
    packed = Packed(reduced := Pairwise(whole.costs, whole.edges, [], np.zeros(0)))
    start, nodes, costs = rng.integers(0, 3, 7), rng.permutation(7)[:5], packed.graph.costs
    found, ranked = start.copy(), packed.ranked(costs)
    solve_part(packed.graph, work_for(packed), nodes, costs, ranked, 3, budget, start, found)
    options = [range(3) if node in nodes else [start[node]] for node in range(7)]
    best = min(plain_cost(reduced, each) for each in itertools.product(*options))
    assert plain_cost(reduced, found) <= (best if budget > 3**5 else plain_cost(reduced, start))


@pytest.mark.engine
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sample(0, 1, 7)
def test_local_search_finds_the_optimum_and_bounds_it(seed):
    local, best = LocalSolver(pairwise(problem := dense(seed))), optimum(dense(seed))
    for _ in itertools.islice(local.workers(2)[seed % 2], 3_000):
        pass
    cost, peak = plain_answer(problem, local.choices())
    assert 0 < local.bound <= best == cost == local.cost and peak <= problem.limit


@pytest.mark.engine
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sample(0, 1, 2)
def test_a_search_that_goes_local_ends_at_the_optimum(monkeypatch, seed):
    monkeypatch.setattr(relaxation, "_MAX_WIDTH", 2)
    search = Search(problem := with_a_triple(dense(seed), seed), gap=0)
    search.price()
    search.close()
    assert search.bound == search.best.cost == optimum(problem)


@pytest.mark.engine
def test_the_bound_holds_where_one_price_dwarfs_another():
    from shardplan.solver.local.dual_ascent import DualAscent
    from shardplan.solver.local.packed import Packed

    first, second, room = 1_253_228_484, 1_325_890_608, np.array([1, 1e12])
    costs = [np.array([cost, 0.0]) for cost in (first, 9 * first, second, 9 * second)]
    uses = [Use(n, n // 2, n // 2 + 1, np.array([0, room[n // 2]])) for n in range(4)]
    ascent = DualAscent(Packed(Pairwise(costs, [], uses, room)))
    for _ in range(80):
        ascent.step()
    assert 0.9 * (first + second) < ascent.bound <= first + second
