"""Heads that predict further tokens, against counts by hand."""

import pytest

import shardplan as sp
from tests.models import h100, llama

WIDTH, VOCABULARY, TOKENS = 256, 512, 8 * 128
LAYER = WIDTH * (3 * 768 + 2 * WIDTH + 2 * 64) + 2 * WIDTH


@pytest.mark.parametrize("heads", [1, 2])
def test_a_head_is_a_layer_and_a_second_pass_through_both_tables(tmp_path, heads):
    plain, deeper, plan = (
        sp.estimate(llama(tmp_path, **config), h100(2), tp=2)
        for config in ({}, {"num_hidden_layers": 2 + heads}, {"mtp_num_layers": heads})
    )
    joining = 2 * WIDTH**2 + 3 * WIDTH
    assert plan.parameter_count - plain.parameter_count == heads * (LAYER + joining)
    more_flops = heads * 6 * TOKENS * (2 * WIDTH**2 + WIDTH * VOCABULARY)
    flops = [each.utilization * each.step_seconds * 2 * 989e12 for each in (deeper, plan)]
    assert flops[1] - flops[0] == pytest.approx(more_flops)


@pytest.mark.parametrize("job", [{"inference": True}, {"decode": True, "context": 64}])
def test_only_training_has_them(tmp_path, job):
    plain, plan = (sp.plan(llama(tmp_path, mtp_num_layers=n), h100(2), **job) for n in (0, 2))
    assert (plan.tensors, plan.step_seconds) == (plain.tensors, plain.step_seconds)


def test_megatron_keeps_them_in_the_last_stage(export, tmp_path):
    graph = llama(tmp_path, mtp_num_layers=1, num_hidden_layers=3)
    plan = sp.estimate(graph, h100(2), pp=2, target="megatron")
    settings, _ = export(plan, "megatron", layers=3)
    assert settings.chunks == [len(stage["layers"]) for stage in plan.pipeline] == [2, 1]
    assert settings.options.pipeline_model_parallel_layout.endswith("|tmL")
    assert "--mtp-num-layers 1" in plan.export("megatron")
    shared = {each["tensor"] for each in plan.collectives if each["kind"] == "all_reduce"}
    assert shared == {"model.embed_tokens.weight"}
    assert "further tokens" in " ".join(export(plan, "torchtitan", 2).split())


def test_a_search_with_them_is_no_slower_than_its_recipes(tmp_path):
    plan = sp.plan(llama(tmp_path, mtp_num_layers=1), h100(4))
    assert plan.lower_bound_seconds <= plan.step_seconds
    assert plan.step_seconds <= plan.baselines["best recipe"]["step_seconds"]
