"""Min-plus sums and shortest paths, in numpy and compiled, against their definitions."""

import numpy as np
import pytest
from scipy.sparse import csgraph

from shardplan.solver import minplus
from shardplan.solver.shortest_paths import ShortestPaths


@pytest.fixture(params=["numpy", "compiled"])
def loops(request, monkeypatch):
    monkeypatch.setattr(
        minplus, "_BYTES_BEFORE_COMPILING", np.inf if request.param == "numpy" else 0
    )


def whole_numbers(rng, shape, forbidden):
    return np.where(rng.random(shape) < forbidden, np.inf, rng.integers(1, 1000, shape))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_eliminating_an_axis(loops, dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        sizes = rng.choice([1, 3, 8, 16, 17, 35], 4)
        spans = [[True, *(rng.random(3) < 0.5)] for _ in range(rng.integers(1, 5))]
        tables = [whole_numbers(rng, np.where(s, sizes, 1), 0.2).astype(dtype) for s in spans]
        np.testing.assert_array_equal(minplus.minimum_of_sum(tables), sum(tables).min(axis=0))


def test_shortest_paths_in_any_order_of_questions(loops):
    rng = np.random.default_rng(0)
    lengths = whole_numbers(rng, (3, 70, 70), 0.96)
    lengths[:, range(70), range(70)] = 0
    expected, every = np.array(list(map(csgraph.dijkstra, lengths))), np.arange(70)
    paths = ShortestPaths(lengths[0].copy())
    for sources in ([5], [5, 60, 2], every):
        found = paths.between(np.array(sources)[:, None], every)
        np.testing.assert_array_equal(found, expected[0, sources])
        np.testing.assert_array_equal(paths.to(len(sources) - 1), expected[0, :, len(sources) - 1])
    minplus.shorten(lengths)
    np.testing.assert_array_equal(lengths, expected)
