"""A command gives the same answer however its values are spelled, and its advice works."""

import json
import os
import re
import shlex

import pytest

import shardplan as sp
from shardplan.cli.arguments import parse_dims, parse_shape
from tests.models import LLAMA, MLP, h100, saved


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, MLP | {"tokens": 4096}, "mlp.json")
    saved(tmp_path, LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 8192}, "llama.json")
    sp.plan(sp.load("mlp.json"), h100(2)).save("plan.json")
    (tmp_path / "2xH100").mkdir()  # a folder of results is no cluster file
    return lambda words: command(*shlex.split(words))


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (
            "plan mlp.json --cluster 2xH100 --memory 80G --time-limit 2m --json",
            "plan mlp.json --cluster h100:2 --memory 80GB --time-limit 120 --json",
        ),
        (
            "estimate llama.json --cluster 2x2xH100 --network 100G --seq 8k --batch 1,024 --json",
            "estimate llama.json --cluster h100:4 --per-node 2 --network 100Gb/s --seq 8192"
            " --batch 1024 --json",
        ),
        (
            "estimate llama.json --cluster 'NVIDIA H100 80GB HBM3:1' --decode --context 8,192"
            " --prompt-tokens 4k --output-tokens 1K",
            "estimate llama.json --cluster h100:1 --decode --context 8192 --prompt-tokens 4096"
            " --output-tokens 1024",
        ),
        (
            "strategies MatMul 8kx4k 4,096x1,024 --cluster h100-sxm:2",
            "strategies MatMul 8192x4096 4096x1024 --cluster h100:2",
        ),
        (
            "sweep plan.json --batch 1k,2k --memory 40G,60G --device 'NVIDIA L40S'"
            " --tokens 1,000,000 --price L40S=2 --csv",
            "sweep plan.json --batch 1024,2048 --memory 40GB,60GB --device l40s --tokens 1M"
            " --price 2 --csv",
        ),
    ],
    ids=lambda words: words.split()[0],
)
def test_ordinary_spellings_give_the_plain_ones_answer(run, typed, plain):
    status, output, errors = run(typed)
    assert status == 0 and (status, output, errors) == run(plain)


def test_python_takes_the_same_spellings(run):
    cluster = sp.Cluster.preset("2x1xH100", network="100G")
    plan = sp.plan(sp.load("mlp.json"), cluster, memory="60G", time_limit="30s")
    request = json.loads(plan.replan(time_limit="2m").to_json())["private"]["request"]
    assert (request["time_limit_seconds"], request["memory_limit_bytes"]) == (120, 60e9)
    assert plan.replan(batch="8,192").tensors["x"]["shape"] == [8192, 1024]


def test_sizes_in_shapes_and_dimensions():
    assert [parse_shape(text) for text in ("[8,192]", "8, 192", "8,64")] == [[8, 192]] * 2 + [
        [8, 64]
    ]
    dims = parse_dims(["seq=8k", "batch=1,024", "rows=[8,192,8]"])
    assert dims == {"seq": 8192, "batch": 1024, "rows": [8, 192, 8]}


PLAN = "plan mlp.json --cluster h100:2"


@pytest.mark.parametrize(
    ("words", "bad", "advice"),
    [
        ("plan mlp.json --cluster {}", "'NVIDIA H200'", r"like (\S+)"),
        ("plan mlp.json --cluster {}", "8xH1000", r"did you mean (\w+)"),
        (PLAN + " --memory {}", "70", r"as in (\S+)"),
        (PLAN + " --memory {}", "7,5GiB", r"without one, as in (\S+)"),
        (PLAN + " --network {}", "400GB", r"bits or bytes; write it like (\S+)"),
        (PLAN + " --time-limit {}", "soon", r"such as (\S+)"),
        (PLAN + " --time-limit {}", "-1", r"such as \S+ or (\S+)"),
        (PLAN + " --gap {}", "5", r"like (\S+),"),
        (PLAN + " --mesh {}", "4", r"such as (\d+)"),
        ("estimate llama.json --cluster h100:1 --seq {}", "8.192", r"or (\S+)"),
        ("strategies ReLU {} --cluster h100:2", "8,192", r"write (\d+) for one"),
        ("strategies ReLU {} --cluster h100:2", "big", r"like (\S+),"),
        ("sweep plan.json --batch {}", "8,192", r"or ('.*') for two"),
        ("sweep plan.json --price 2 {}", "", r"like (.*)"),
        ("sweep plan.json --tokens {}", "many", r"like (\S+),"),
        ("sweep plan.json --tokens 1T --price {}", "2,5", r"like (\S+);"),
    ],
)
def test_the_value_that_a_refusal_offers_works(run, words, bad, advice):
    status, _, errors = run(words.format(bad))
    assert status == 2
    offered = re.search(advice, errors)[1]
    if "did you mean" in advice:
        offered = f"2x{offered}"
    assert run(words.format(offered))[0] == 0


@pytest.mark.parametrize("words", [PLAN + " --output", "sweep plan.json --plot"])
def test_a_read_only_folder_is_refused_before_the_work(run, tmp_path, monkeypatch, words):
    (locked := tmp_path / "locked").mkdir()
    access = os.access  # root may write anywhere, so permissions can't stand for it
    monkeypatch.setattr(os, "access", lambda path, mode: path != locked and access(path, mode))
    status, output, errors = run(f"{words} locked/out")
    assert (status, output) == (2, "") and f"give {words.split()[-1]} a file in another" in errors
    assert run(f"{words} out")[0] == 0 and (tmp_path / "out").exists()
