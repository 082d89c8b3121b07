"""Mixtures of experts on four gloo ranks, against one device's loop over its experts."""

from functools import cache

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.engines.plans import random_plan, solved
from tests.models import h100, saved

pytestmark = pytest.mark.engine

MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3"]
TYPES = dict.fromkeys(("weights", "compute", "gradients"), "float64")
REQUEST = {"mesh": (2, 2), "recompute": "none", **TYPES}


@cache
def traced(name, dtype="bfloat16"):
    from tests.engines.torch.jobs.mixtures import build

    return sp.from_torch(*build(name, dtype))


def from_config(folder, name):
    from tests.engines.torch.jobs.mixtures import CONFIGS

    return sp.load(saved(folder, CONFIGS[name]), batch=4, seq=8)


@pytest.mark.parametrize("target", ["torch", None])
@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.sample()
def test_a_random_plan_of_a_trace(job, name, target):
    plan = random_plan(traced(name), h100(4), 0, target=target, allow_uneven=True, **REQUEST)
    assert not plan.fallbacks
    job.run("mixtures.compare", name, plan)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3, plain", "granitemoe"])
@pytest.mark.sample()
def test_a_float32_module(job, name):
    """Granite's router is of another kind, and stays as it was written."""
    plan = random_plan(traced(name, "float32"), h100(4), 2, target="torch", **REQUEST)
    assert not plan.fallbacks
    job.run("mixtures.compare", name, plan, "float32")


@pytest.mark.sample()
def test_traced_experts_with_biases_split(job):
    plan = random_plan(traced("gpt_oss", "float32"), h100(4), 0, target="torch", **REQUEST)
    assert not plan.fallbacks
    job.run("mixtures.compare", "gpt_oss", plan, "float32")


@pytest.mark.sample()
def test_a_balancing_loss_counts_choices_unsplit(job):
    with pytest.warns(UserWarning, match="histc"):
        plan = random_plan(traced("balanced", "float32"), h100(4), 3, target="torch", **REQUEST)
    assert plan.fallbacks == ["histc", "histc_1"]
    job.run("mixtures.compare_gradients", "balanced", plan, "float32")


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.sample()
def test_a_plan_from_a_config(job, name, tmp_path):
    plan = random_plan(from_config(tmp_path, name), h100(4), 1, target="torch", **REQUEST)
    job.run("mixtures.compare", name, plan)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.sample(0)
def test_split_experts(job, name, tmp_path):
    plan = solved(from_config(tmp_path, name), h100(4), target="torch", ep=2, tp=2, **TYPES)
    assert plan.operators["model.layers.1.mlp.experts.down"]["splits"][1][0] == 2
    job.run("mixtures.compare", name, plan)


def test_only_the_choices_travel_unpriced_and_the_peak_is_the_plans(fake_ranks, tmp_path):
    from tests.engines.torch.jobs.measuring import listed, measured, on_meta

    config = BUILT_IN["mixtral-8x7b"] | {"num_hidden_layers": 2, "hidden_size": 1024}
    config |= {"intermediate_size": 2048}
    graph = sp.load(saved(tmp_path, config), batch=8, seq=4096)
    plan = sp.plan(graph, h100(8), mesh=(2, 4), target="torch")
    fake_ranks(8)
    collectives, peak_bytes = measured(plan, on_meta(config).bfloat16())
    assert not listed(plan) - collectives
    for kind, _, size in collectives - listed(plan):
        assert kind == "all_gather" and size <= 8 * 4096 * 2 * 8
    assert plan.peak_memory_bytes == pytest.approx(peak_bytes, rel=0.1)
