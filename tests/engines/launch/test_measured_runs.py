"""Published runs of current engines, and what their settings must say."""

import pytest

import shardplan as sp
from shardplan.units import GIB
from tests.models import h100, llama

MIXTURE = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4}
MIXTURE |= {"hidden_size": 2048, "moe_intermediate_size": 1024, "seq": 2048, "batch": 64}


@pytest.mark.parametrize(
    ("batch", "recipe", "measured_seconds"),
    [(128, {"pp": 2, "ep": 8}, 10.4), (256, {"pp": 4, "ep": 4}, 21.0)],
)
def test_qwen3_30b_on_16_h800s(batch, recipe, measured_seconds):
    graph, cluster = sp.load("qwen3-30b-a3b", batch=batch, seq=8192), sp.Cluster.preset("h800", 16)
    plan = sp.estimate(graph, cluster, target="megatron", zero=1, **recipe)
    assert plan.fits and plan.step_seconds == pytest.approx(measured_seconds, rel=0.2)


def test_qwen3_32b_on_8_h100s_at_500_watts(tmp_path):
    device = 'memory = "96 GiB"\nmemory_bandwidth = "2.4 TB/s"\npower = "500 W"'
    (tmp_path / "cluster.toml").write_text(f'preset = "h100"\ndevices = 8\n[device]\n{device}')
    graph, cluster = (
        sp.load("qwen3-32b", batch=16, seq=4096),
        sp.Cluster.load(tmp_path / "cluster.toml"),
    )
    plan = sp.estimate(graph, cluster, target="torchtitan", compile=True, zero=3, recompute="full")
    assert plan.step_seconds == pytest.approx(16 * 4096 / 8 / 1874, rel=0.2)
    assert plan.peak_memory_bytes == pytest.approx(81.9 * GIB, rel=0.15)


@pytest.mark.parametrize("zero", [1, 3])
def test_with_no_target_a_recipe_costs_what_it_does_on_compiled_torchtitan(zero):
    graph = sp.load("llama3-8b", batch=64)
    compiled = sp.estimate(graph, h100(64), zero=zero, target="torchtitan", compile=True)
    free = sp.estimate(graph, h100(64), zero=zero)
    assert free.step_seconds == pytest.approx(compiled.step_seconds, rel=0.05)


def test_an_eager_step_is_slower_and_its_settings_compile_nothing(export, tmp_path):
    compiled, eager = (
        sp.estimate(llama(tmp_path), h100(2), target="torchtitan", compile=c) for c in (None, False)
    )
    assert compiled.step_seconds < eager.step_seconds
    assert export(eager, "torchtitan")[0].options.model.local_compile_regions == []
    assert not hasattr(export(compiled, "torchtitan")[0].options.model, "local_compile_regions")


@pytest.mark.parametrize(
    ("recipe", "overlaps"),
    [
        ({"micro_batch": 1}, True),
        ({}, False),
        ({"pp": 2}, False),
        ({"pp": 2, "virtual_stages": 2}, True),
    ],
)
def test_experts_traffic_hides_only_where_megatron_overlaps_it(export, tmp_path, recipe, overlaps):
    graph = llama(tmp_path, num_hidden_layers=4, **MIXTURE)
    flags = {"target": "megatron", "tp_overlap": True, "dp_overlap": False, "ep": 4} | recipe
    plan = sp.estimate(graph, h100(8), **flags)
    given = export(plan, "megatron", layers=4)[0].options
    assert (given.moe_token_dispatcher_type, given.moe_flex_dispatcher_backend) == (
        "flex",
        "deepep",
    )
    assert given.overlap_moe_expert_parallel_comm == overlaps
    routed = [each for each in plan.collectives if each["kind"] == "all_to_all"]
    seconds = sum(each["seconds"] * each["count"] for each in routed) / plan.stages
    assert (plan.seconds_by_kind["hidden_communication"] > 0.5 * seconds) == overlaps


def test_a_token_crosses_to_another_node_once(tmp_path):
    """Of 2 nodes, 4 choices reach the other in 15 of 16 cases, and twice on average."""
    graph = llama(tmp_path, **MIXTURE)
    cluster = sp.Cluster.preset("h100", 16, network="10Gb/s")

    def dispatch_seconds(is_on):
        plan = sp.estimate(graph, cluster, ep=16, target="megatron", tp_overlap=is_on)
        return max(each["seconds"] for each in plan.collectives if each["kind"] == "all_to_all")

    assert dispatch_seconds(True) / dispatch_seconds(False) == pytest.approx(15 / 16 / 2, rel=0.02)


def test_a_second_micro_batch_is_found_where_it_hides_the_experts_traffic(tmp_path):
    graph, cluster = llama(tmp_path, **MIXTURE), sp.Cluster.preset("h100", 4, per_node=1)
    flags = {"target": "megatron", "tp_overlap": True, "dp": 4, "ep": 4, "zero": 1}
    seconds = [sp.estimate(graph, cluster, micro_batch=n, **flags).step_seconds for n in (16, 8, 4)]
    assert sp.plan(graph, cluster, gap=0, **flags).step_seconds <= min(seconds) < seconds[0]


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_torchtitan_converts_its_linear_layers(export, tmp_path, name):
    cluster = sp.Cluster.preset("b200", 2)
    for model, count in (({}, 1), (MIXTURE, 2)):
        plan = sp.estimate(llama(tmp_path, **model), cluster, target="torchtitan", precision=name)
        assert len(export(plan, "torchtitan")[0].options.model.converters) == count
        assert f"{name.upper()}LinearConverter.Config(fqns=" in plan.export("torchtitan")


def test_torchtitans_fp8_is_estimated_but_neither_planned_nor_exported(export, tmp_path):
    graph, asked = llama(tmp_path), {"target": "torchtitan", "precision": "fp8"}
    plan = sp.estimate(graph, h100(2), **asked)
    assert "up to release 0.3" in " ".join(str(plan).split()) and "export" not in str(plan)
    assert "up to release 0.3" in " ".join(export(plan, "torchtitan", 2).split())
    with pytest.raises(sp.ShardplanError, match="or with --target megatron"):
        sp.plan(graph, h100(2), **asked)


def test_a_layers_weights_are_gathered_while_the_layer_before_runs(tmp_path):
    """So the peak has two layers' whole weights, and some whole gradients."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 6, "seq": 8}
    plan = sp.estimate(llama(tmp_path, **sizes), h100(8), zero=3)
    layer_bytes = 2 * 4096 * (3 * 16384 + 2 * 4096 + 2 * 1024)
    assert 2 * layer_bytes <= plan.memory_bytes_by_kind["temporaries"] <= 3.5 * layer_bytes
