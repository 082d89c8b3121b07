"""The bound holds for the whole space: no plan on a given mesh is quicker than a free search's."""

import math
import random
from unittest import mock

import pytest

import shardplan as sp
from shardplan.hardware.mesh import factorisations
from shardplan.layout import resharding
from shardplan.search import workers
from tests.models import chain, llama, mlps

TIED = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "vocab_size": 32000,
    "tie_word_embeddings": True,
}
EVERY_FLAG = {"pp": "auto", "micro_batch": "auto"}


@pytest.mark.sample()
def test_a_fine_mesh_that_looks_unpromising_is_still_bounded(tmp_path):
    graph, cluster = llama(tmp_path, 32, 1024, **TIED), sp.Cluster.preset("rtx4090", 128)
    free, given = sp.plan(graph, cluster), sp.plan(graph, cluster, mesh="2x32x2")
    assert free.lower_bound_seconds <= given.step_seconds
    assert free.step_seconds <= 1.01 * free.lower_bound_seconds


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_large_request_gives_one_plan_on_any_number_of_cores(monkeypatch):
    graph, cluster = mlps([2048, 8192], 8), sp.Cluster.preset("rtx4090", 64)
    monkeypatch.setattr("shardplan.planner.free_plan._LARGE_REQUEST", 1)
    monkeypatch.setattr("shardplan.search.search._FEWEST_AT_ONCE", 2)
    plans, forks = [], []
    for cores in (1, 3):
        with (
            mock.patch.object(workers, "cores", return_value=cores),
            mock.patch.object(workers, "forked", wraps=workers.forked) as forked,
        ):
            plans.append(sp.plan(graph, cluster, gap=0, **EVERY_FLAG))
        forks.append(forked.call_count)
    assert forks[0] == 0 and forks[1] > 1  # for the baselines, and for some candidates
    assert plans[0].to_json() == plans[1].to_json() and plans[0].status == "optimal"


def test_meshes_with_too_many_layouts_hold_the_bound_down(monkeypatch):
    graph, cluster = chain(2, rows=512, width=8192), sp.Cluster.preset("rtx4090", 64)
    best = sp.plan(graph, cluster, gap=0)
    monkeypatch.setattr(resharding, "MAX_LAYOUTS", 10)  # one axis alone
    coarse = sp.plan(graph, cluster, gap=0)
    assert coarse.lower_bound_seconds <= best.step_seconds < coarse.step_seconds
    assert coarse.status == "feasible"


def random_request(rng, folder):
    cluster = sp.Cluster.preset(
        rng.choice(["rtx4090", "h100", "a100-40gb", "tpu-v5e"]), rng.choice([64, 96, 128, 256])
    )
    batch = rng.choice([8, 24, 32, 128])
    kind = rng.choice(["mlp", "training", "decoding"])
    if kind == "mlp":
        hidden = [rng.choice([512, 3072, 16384]) for _ in range(rng.randint(1, 4))]
        return mlps(hidden, batch), cluster, EVERY_FLAG
    sizes = {"hidden_size": rng.choice([256, 2048]), "tie_word_embeddings": rng.random() < 0.5}
    if kind == "training":
        return llama(folder, batch, rng.choice([256, 2048]), **sizes), cluster, EVERY_FLAG
    options = {"decode": True, "context": rng.choice([256, 2048])}
    return llama(folder, batch, **sizes), cluster, EVERY_FLAG | options


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sample(0)
def test_no_plan_on_a_given_mesh_beats_the_bound_of_the_free_search(tmp_path, seed):
    rng = random.Random(seed)
    graph, cluster, options = random_request(rng, tmp_path)
    free = sp.plan(graph, cluster, **options)
    layers = len({name.split("layers.")[1][0] for name in graph.tensors if "layers." in name})
    stage_sizes = [cluster.devices // stages for stages in (1, 2) if stages <= layers]
    meshes = [mesh.sizes for devices in stage_sizes for mesh in factorisations(devices)]
    for mesh in rng.sample(meshes, 6):
        given = sp.plan(graph, cluster, mesh=mesh, **options)
        assert given.stages * math.prod(mesh) == cluster.devices
        assert given.step_seconds >= free.lower_bound_seconds
        assert free.status != "optimal" or given.step_seconds >= free.step_seconds * 0.9999


@pytest.mark.parametrize(("model", "device"), [("llama3-70b", "h100"), ("qwen3-32b", "a100-40gb")])
def test_decoding_takes_stages_where_one_cannot_use_every_device(model, device):
    cluster = sp.Cluster.preset(device, 3)
    graph, request = sp.load(model, batch=12), {"decode": True, "context": 4096}
    free = sp.plan(graph, cluster, **request)
    staged = sp.plan(graph, cluster, pp=3, **request)
    one_stage = sp.plan(graph, cluster, pp=1, **request)
    assert free.step_seconds <= staged.step_seconds < one_stage.step_seconds
    assert free.lower_bound_seconds <= staged.step_seconds and one_stage.micro_batches == 1
