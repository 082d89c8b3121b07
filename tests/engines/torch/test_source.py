"""The module that `export --to torch` writes."""

import itertools

import numpy as np
import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.models import h100, llama

NAME = 'w"""\\\' + {__import__("os")} # \N{SNOWMAN}1'


def test_repeated_layers_take_one_line(command, tmp_path):
    graph = llama(tmp_path, num_hidden_layers=32)
    sp.plan(graph, h100(2), zero=3, target="torch").save(tmp_path / "plan.json")
    status, source, _ = command("export", tmp_path / "plan.json", "--to", "PyTorch")
    assert status == 0 and "shardplan" not in source and len(source.splitlines()) < 70


def test_bad_input_exits_2(command, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text("{}")
    assert "did you mean torch?" in command("export", path, "--to", "torhc")[2]
    assert "would replace an input" in command("export", path, "--to", "torch", "--output", path)[2]
    assert command("export", path, "--to", "torch")[0] == 2


@pytest.mark.engine
@pytest.mark.parametrize("seed", range(4))
def test_its_placements_give_each_rank_the_plans_share(command, tmp_path, fake_ranks, engine, seed):
    graph = sp.Graph(NAME)
    x = graph.op("MatMul", graph.input("x", (8, 8)), graph.parameter(NAME, (8, 24)))
    x = graph.op("AddN", *graph.op("Split", x, axis=1, output_num=3))
    for layer in range(3):
        x = graph.op("MatMul", x, graph.parameter(f"{NAME}.{layer}", (8, 8)))
    plan = random_plan(graph, h100(4), seed, mesh=(2, 2))
    plan.save(tmp_path / "plan.json")
    command("export", tmp_path / "plan.json", "--to", "torch", "--output", tmp_path / "layout.py")
    written, torch = {}, engine("torch")
    exec((tmp_path / "layout.py").read_text(), written)
    assert written["MODEL"] == NAME and len(written["PARAMETERS"]) == 4
    fake_ranks(4, rank=seed)
    mesh, tables = (
        written["device_mesh"]("cpu"),
        (written[k].items() for k in ("PARAMETERS", "INPUTS")),
    )
    for name, placements in itertools.chain(*tables):
        whole = torch.rand(plan.tensors[name]["shape"])
        own = torch.distributed.tensor.distribute_tensor(
            whole, mesh, placements, src_data_rank=None
        )
        np.testing.assert_array_equal(own.to_local(), whole[plan.share(name, seed)])
