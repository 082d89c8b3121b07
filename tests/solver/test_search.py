"""The solver against brute force."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from shardplan.solver.exact.least_memory import least_memory
from shardplan.solver.exact.relaxation import Relaxation
from shardplan.solver.exact.solver import ExactSolver
from shardplan.solver.problem import Problem, Sites, Structure, UseSites
from shardplan.solver.search import Search

MOMENTS = 4


def random_problem(seed, density=0.4):
    """Few kinds of node, so that many tables apply in several places."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, size=4).tolist()
    kinds = rng.integers(0, 4, size=rng.integers(2, 8))
    places = {}
    for node in range(len(kinds)):
        places.setdefault((kinds[node],), []).append([node])
    for pair in itertools.combinations(range(len(kinds)), 2):
        for _ in range(2):
            if rng.random() < density:
                scope = rng.permutation(pair).tolist()
                places.setdefault((*kinds[scope], rng.integers(2)), []).append(scope)
    cost_sites, use_sites, costs, uses = [], [], [], []
    for scopes in places.values():
        nodes = np.array(scopes)
        shape = [sizes[kind] for kind in kinds[nodes[0]]]
        cost_sites.append(Sites(nodes))
        costs.append(np.where(rng.random(shape) < 0.06, np.inf, rng.integers(0, 100, shape)))
        if len(shape) == 1 or rng.random() < 0.3:
            start = rng.integers(0, MOMENTS, len(nodes))
            use_sites.append(UseSites(nodes, start, rng.integers(start + 1, MOMENTS + 1)))
            uses.append(rng.integers(0, 30, shape).astype(float))
    problem = Problem(Structure(kinds, cost_sites, use_sites, MOMENTS), sizes, costs, uses, 0)
    peaks = sorted(peak for _, peak in every_answer(problem).values())
    return replace(problem, limit=peaks[int(rng.random() ** 2 * len(peaks))] - (seed % 7 == 0))


def solve(problem):
    search = ExactSolver(problem, gap=0)
    search.price()
    search.branch()
    search.close()
    return search


def plain_answer(problem, choices):
    cost, memory = 0, [0] * problem.structure.moments
    for sites, table in zip(problem.structure.costs, problem.costs, strict=True):
        cost += sum(table[tuple(choices[node] for node in scope)] for scope in sites.nodes)
    for sites, table in zip(problem.structure.uses, problem.uses, strict=True):
        for scope, start, end in zip(sites.nodes, sites.start, sites.end, strict=True):
            for moment in range(start, end):
                memory[moment] += table[tuple(choices[node] for node in scope)]
    return cost, max(memory)


def every_answer(problem):
    options = (range(problem.sizes[kind]) for kind in problem.structure.kinds)
    return {choices: plain_answer(problem, choices) for choices in itertools.product(*options)}


def optimum(problem):
    fitting = (cost for cost, peak in every_answer(problem).values() if peak <= problem.limit)
    return min(fitting, default=math.inf)


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sample(*range(40))
def test_equals_brute_force(seed):
    problem = random_problem(seed)
    expected, search = optimum(problem), solve(problem)
    assert search.bound == expected
    if expected == math.inf:
        assert search.best is None
    else:
        assert plain_answer(problem, search.best.choices) == (expected, search.best.peak)
        assert search.best.cost == expected and search.best.peak <= problem.limit


@pytest.mark.parametrize("seed", range(40))
def test_equals_brute_force_on_graphs_too_wide_to_eliminate(seed, monkeypatch):
    monkeypatch.setattr("shardplan.solver.exact.relaxation._MAX_WIDTH", 2)
    problem = random_problem(seed, density=0.6)
    search = solve(problem)
    assert (search.best.cost if search.best else math.inf) == search.bound == optimum(problem)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_with_small_models_a_gap_and_a_cutoff(seed, monkeypatch):
    monkeypatch.setattr("shardplan.solver.exact.solver._MODEL_SIZES", ((2, 1.0), (8, 1.0)))
    problem = random_problem(1000 + seed)
    expected, search = optimum(problem), Search(problem, gap=0.05)
    cutoff = expected * [0.9, 1.1, math.inf][seed % 3] if expected else math.inf
    search.price(cutoff, start={(0,): 0.5, (1, 2): 0.25})
    assert search.bound <= expected
    search.branch(cutoff)
    assert search.bound <= expected
    search.close(cutoff)
    assert search.bound <= expected <= (search.best.cost if search.best else math.inf)


@pytest.mark.parametrize("seed", range(40))
def test_least_memory_brackets_the_lowest_peak(seed):
    problem = random_problem(seed)
    peaks = [peak for cost, peak in every_answer(problem).values() if cost < math.inf]
    smallest = least_memory(problem, enough=0)
    assert smallest.bound <= min(peaks, default=math.inf)
    if peaks:
        cost, peak = plain_answer(problem, smallest.point.choices)
        assert cost < math.inf and peak == smallest.point.peak


@pytest.mark.parametrize("seed", range(20))
def test_regret_never_exceeds_the_true_cost_of_an_entry(seed):
    problem = random_problem(seed)
    relaxation = Relaxation(problem, {})
    regrets, program = relaxation.regrets(), relaxation.program
    for choices, (cost, _) in every_answer(problem).items():
        for scope, given in zip(program.order.scopes, program.given_of_factor, strict=False):
            if cost < math.inf:
                assert relaxation.value + regrets[given][tuple(choices[n] for n in scope)] <= cost


def chain(layers):
    """Each layer is fast and big, or slow and small. A change between neighbours costs 1."""
    nodes = np.arange(layers)[:, np.newaxis]
    links = np.concatenate([nodes[:-1], nodes[1:]], axis=1)
    uses = UseSites(nodes, np.zeros(layers, dtype=int), np.ones(layers, dtype=int))
    structure = Structure(np.zeros(layers, dtype=int), [Sites(nodes), Sites(links)], [uses], 1)
    costs = [np.array([100.0, 150.0]), 1 - np.eye(2)]
    return Problem(structure, [2], costs, [np.array([10.0, 2.0])], 10 * layers - 8 * 70)


def test_identical_layers_are_mixed_without_the_core():
    search = Search(chain(200), gap=0.001)
    search.price()
    assert search.best.cost == 200 * 100 + 70 * 50 + 1
    assert search.settled()


def test_one_large_choice_is_branched_on_without_the_core():
    """A price would take half of the lump; a plan must take all of it, or shrink 70 layers."""
    layers = chain(200)
    lump, moment = np.array([[200]]), np.zeros(1, dtype=int)
    structure = Structure(
        np.append(layers.structure.kinds, 1),
        [*layers.structure.costs, Sites(lump)],
        [*layers.structure.uses, UseSites(lump, moment, moment + 1)],
        1,
    )
    costs, uses = [*layers.costs, np.array([0.0, 4000])], [*layers.uses, np.array([1120.0, 0])]
    search = Search(Problem(structure, [2, 2], costs, uses, layers.limit + 1120), gap=0.001)
    search.price()
    assert not search.settled()
    search.branch()
    assert search.best.cost == 200 * 100 + 70 * 50 + 1
    assert search.settled()


def test_pricing_alone_fits_many_layers_whose_own_buffers_decide():
    """Each keeps a byte until the end, so no two peaks tie, and pricing one just moves the peak."""
    layers, costs, buffers = 40, np.array([10.0, 12, 30]), np.array([900.0, 500, 100])
    nodes, start = np.arange(layers)[:, np.newaxis], 2 * np.arange(layers)
    uses = [UseSites(nodes, start, start + 1), UseSites(nodes, start, 0 * start + 2 * layers)]
    structure = Structure(np.zeros(layers, dtype=np.intp), [Sites(nodes)], uses, 2 * layers)
    search = ExactSolver(Problem(structure, [3], [costs], [buffers, np.ones(3)], 920), gap=0.01)
    search.price()
    # The first 20 have room for the quickest option, and the others for the second.
    assert search.bound <= search.best.cost == 20 * 10 + 20 * 12


def test_a_model_that_is_too_small_to_help_gives_way_to_a_larger_one(monkeypatch):
    """Each pair shares a moment, with room for one quickest option. Cheap entries fill a model."""
    monkeypatch.setattr("shardplan.solver.exact.solver._MODEL_SIZES", ((20, 1.0), (1000, 1.0)))
    monkeypatch.setattr("shardplan.solver.exact.solver._QUICK_ENTRIES", 0)
    paired, moment = np.arange(16)[:, np.newaxis], np.arange(16) // 2
    sites, uses = (
        [Sites(paired), Sites(np.array([[16, 17]]))],
        [UseSites(paired, moment, moment + 1)],
    )
    structure = Structure(np.repeat([0, 1], [16, 2]), sites, uses, 8)
    costs = [np.array([1000.0, 1900, 2000]), np.arange(144.0).reshape(12, 12)]
    search = solve(Problem(structure, [3, 12], costs, [np.array([100.0, 40, 0])], 170))
    assert search.bound == search.best.cost == 8 * (1000 + 1900)
