"""The collectives and the memory of an applied plan, on fake ranks, against the plan's figures."""

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.engines.plans import random_plan, tight_plan
from tests.models import h100, saved

pytestmark = pytest.mark.engine

LLAMA = BUILT_IN["llama3-8b"] | {"num_hidden_layers": 2, "hidden_size": 2048, "vocab_size": 32000}
LLAMA |= {"intermediate_size": 5632}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
PLANNERS = {
    "solved": sp.plan,
    "tight": tight_plan,
    "random": lambda graph, cluster, **request: random_plan(graph, cluster, 0, **request),
    "zero-3": lambda graph, cluster, **request: sp.plan(graph, cluster, zero=3, **request),
}


def language_model(folder, config, batch, seq):
    from tests.engines.torch.jobs.measuring import on_meta

    return on_meta(config), sp.load(saved(folder, config), batch=batch, seq=seq)


@pytest.mark.sample()
def test_llama_8b_on_256_ranks_issues_the_plans_collectives(fake_ranks, tmp_path):
    from tests.engines.torch.jobs.measuring import listed, measured

    module, graph = language_model(tmp_path, BUILT_IN["llama3-8b"], 64, 8192)
    plan = sp.plan(graph, h100(256), mesh="dp=32,tp=8", target="torch")
    fake_ranks(256, rank=255)
    collectives, peak_bytes = measured(plan, module)
    assert collectives == listed(plan) and collectives.total() > 500
    assert plan.peak_memory_bytes == pytest.approx(peak_bytes, rel=0.1)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mlp", "resnet"])
@pytest.mark.sample(0, 4, 8, 9, 10, 11)
def test_collectives_and_peak_memory(fake_ranks, tmp_path, name, planner):
    from tests.engines.torch.jobs.measuring import listed, measured, traced_on_meta

    if config := {"llama": LLAMA, "gpt2": GPT2}.get(name):
        module, graph = language_model(tmp_path, config, 8, 1024)
    else:
        module, graph = traced_on_meta(name)
    plan = PLANNERS[planner](graph, h100(8), mesh=(2, 4), target="torch")
    fake_ranks(8)  # the first has the largest of uneven shards
    collectives, peak_bytes = measured(plan, module)
    extra = collectives - listed(plan)
    assert not listed(plan) - collectives
    if name == "resnet":  # the running statistics of split channels
        assert all(kind == "all_gather" and size <= 4 * 2048 for kind, _, size in extra)
    else:
        assert not extra
    if planner != "random":  # whose long paths have buffers on the way that no plan counts
        assert plan.peak_memory_bytes == pytest.approx(peak_bytes, rel=0.1)
