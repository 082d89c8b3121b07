"""`shardplan solve`, against brute force under the contest's own rules."""

import codecs
import csv
import gzip
import itertools
import json
import random
import signal
import subprocess
import sys

import pytest

import shardplan as sp
from tests.models import h100, mlps
from tests.solver.contest import FORBIDDEN, cost_of, read


def random_problem(seed, count=6, density=0.5, scale=1):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 3) for _ in range(count)]

    def costs(length):
        own = (rng.randrange(100) * scale + rng.randrange(3) for _ in range(length))
        return [FORBIDDEN if length > 1 and rng.random() < 0.1 else each for each in own]

    pairs = [p for p in itertools.product(range(count), repeat=2) if rng.random() < density / 2]
    nodes = {
        "intervals": [sorted(rng.randrange(5) * 10**12 for _ in "ab") for _ in sizes],
        "costs": list(map(costs, sizes)),
        "usages": [[rng.randrange(30) for _ in range(size)] for size in sizes],
    }
    edges = {"nodes": pairs, "costs": [costs(sizes[a] * sizes[b]) for a, b in pairs]}
    return {"nodes": nodes, "edges": edges, "usage_limit": rng.randrange(4, 10) * count}


def optimum(problem):
    every = itertools.product(*(range(len(own)) for own in problem["nodes"]["costs"]))
    return min((c for each in every if (c := cost_of(problem, each)) is not None), default=None)


@pytest.fixture
def solve(command, tmp_path):
    def run(problem, *words, encode=bytes):
        (path := tmp_path / "problem").write_bytes(
            encode(json.dumps({"problem": problem}).encode())
        )
        status, output, error = command("solve", path, "--json", *words)
        return status, output and json.loads(output), error

    return run


@pytest.mark.parametrize("seed", range(40))
def test_equals_brute_force(solve, seed):
    status, answer, error = solve(problem := random_problem(seed))
    if (best := optimum(problem)) is None:
        assert (status, answer) == (3, "") and "no feasible answer" in error
    else:
        assert (
            answer["cost"] == answer["lower_bound"] == cost_of(problem, answer["choices"]) == best
        )


def test_a_total_past_64_bits_is_exact(solve):
    nodes = {"intervals": [[0, 1]] * 30, "costs": [[FORBIDDEN - 1]] * 30, "usages": [[1]] * 30}
    _, answer, _ = solve({"nodes": nodes, "edges": {"nodes": [], "costs": []}})
    assert 0.999 * answer["cost"] < answer["lower_bound"] <= answer["cost"] == 30 * (FORBIDDEN - 1)


def test_a_node_may_have_very_many_options(solve):
    costs = list(range(30_000))
    nodes = {"intervals": [[0, 1]], "costs": [costs], "usages": [costs[::-1]]}
    assert solve({"nodes": nodes, "usage_limit": 9})[1]["cost"] == 29_990


@pytest.mark.parametrize("encode", [gzip.compress, codecs.BOM_UTF8.__add__])
def test_a_file_may_be_gzipped_or_marked(solve, encode):
    problem = random_problem(1) | {"usage_limit": None}
    assert solve(problem, encode=encode)[1]["cost"] == optimum(problem)


def two_nodes(**changes):
    nodes = {"intervals": [[0, 1], [0, 1]], "costs": [[1, 2], [3]], "usages": [[1, 1], [1]]}
    edges = {"nodes": changes.pop("pairs", [[0, 1]]), "costs": changes.pop("tables", [[5, 6]])}
    return {"nodes": nodes | changes, "edges": edges, "usage_limit": 9}


@pytest.mark.parametrize(
    ("problem", "encode", "message"),
    [
        (two_nodes(tables=[[5]]), bytes, "edge 0 has 1 costs, but nodes 0 and 1 have 2 x 1"),
        (two_nodes(pairs=[[0, 2]]), bytes, "edge 0 goes to node 2, which is missing"),
        (two_nodes(usages=[[1, 1], [-1]]), bytes, "node 1 has a negative usage"),
        (two_nodes(usages=[[1], [1]]), bytes, "node 0 has 2 costs and 1 usages"),
        (two_nodes(costs=[[1, 2], [0.5]]), bytes, "node 1's costs are not a list of whole"),
        (two_nodes(intervals=[[0, 1]]), bytes, "nodes has 1 intervals, 2 costs"),
        (two_nodes(intervals=[[0, 1], [3, 2]]), bytes, "node 1's interval"),
        (two_nodes() | {"usage_limt": 1}, bytes, "usage_limt"),
        (two_nodes() | {"edges": {"node": [[0, 1]]}}, bytes, "unknown field node"),
        (two_nodes(), lambda text: text[:-9], "whole JSON file"),
        (two_nodes(), lambda text: gzip.compress(text)[:-9], "cut short"),
    ],
)
def test_bad_input_exits_2(solve, problem, encode, message):
    status, answer, error = solve(problem, encode=encode)
    assert (status, answer) == (2, "") and message in error


def test_a_file_past_the_limit_is_refused(solve, monkeypatch):
    monkeypatch.setattr("shardplan.importers.iopddl.MAX_BYTES", 10_000)
    status, _, error = solve(two_nodes(), encode=lambda text: gzip.compress(text + b" " * 10_000))
    assert status == 2 and "past the limit" in error


def test_running_out_of_time_is_not_infeasibility(solve):
    status, answer, error = solve(random_problem(0, 200, 0.1), "--time-limit", 0)
    assert (status, answer) == (1, "") and "ran out of time" in error


@pytest.mark.parametrize("share", [1, 0.8])
def test_a_plans_own_problem_has_the_plans_optimum(command, tmp_path, share):
    graph, request = mlps([8192] * 2, 2), {"mesh": "4", "gap": 0}
    memory = int(share * sp.plan(graph, h100(4), **request).peak_memory_bytes)
    (plan := sp.plan(graph, h100(4), memory=memory, **request)).save(tmp_path / "plan.json")
    command(
        "export", tmp_path / "plan.json", "--to=iopddl", "--output", path := tmp_path / "p.json"
    )
    answer = json.loads(command("solve", path, "--json")[1])
    assert (
        answer["cost"] == cost_of(read(path), answer["choices"]) == round(plan.step_seconds * 1e9)
    )


@pytest.mark.engine
def test_ctrl_c_gives_the_best_answer_to_a_contest_problem(data):
    path = data / "iopddl/G.json.gz"
    records = csv.DictReader((data / "iopddl/records.csv").read_text().splitlines())
    best = next(int(row["best_known"]) for row in records if row["instance"] == "G")
    words = [sys.executable, "-m", "shardplan", "solve", path, "--json", "--time-limit", "600"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if f"cost {best}," in line)
        run.send_signal(signal.SIGINT)
        answer = json.loads(run.communicate()[0])
    assert answer["lower_bound"] <= answer["cost"] == cost_of(read(path), answer["choices"]) == best
