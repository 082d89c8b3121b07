"""Offloading: its bytes and times by hand, and the search among its kinds."""

import re

import pytest

import shardplan as sp
from tests.models import LLAMA, chain, h100, llama

WIDTH, LAYERS, DEVICES = 1536, 4, 4
PARAMETERS = LAYERS * WIDTH**2
STATE = ("weights", "gradients", "optimizer")
LINK, MAIN_MEMORY = 64e9 / 2, 17e9  # an H100's shares, in bytes a second


def estimated(offload, **asked):
    return sp.estimate(chain(LAYERS), h100(DEVICES), offload=offload, precision="bf16", **asked)


@pytest.mark.parametrize(
    ("offload", "zero", "on_a_device", "in_the_node"),
    [
        ("none", 3, 16 / DEVICES, 0),
        ("optimizer", 0, 2, 16 * DEVICES),
        ("optimizer", 1, 2 + 2, 16),  # a gradient stays whole until it is reduced
        ("optimizer", 2, 2, 16),
        ("optimizer", 3, 2 / DEVICES, 16),
        ("Optimiser, params", 3, 0, 18),
    ],
)
def test_where_a_parameters_bytes_lie(offload, zero, on_a_device, in_the_node):
    plan = estimated(offload, zero=zero)
    assert sum(map(plan.memory_bytes_by_kind.get, STATE)) == on_a_device * PARAMETERS
    assert plan.host_memory_bytes == in_the_node * PARAMETERS


def test_the_hosts_link_and_its_cpus_take_time():
    shard, seconds = PARAMETERS / DEVICES, estimated("optimizer", zero=2).seconds_by_kind
    assert seconds["offloading"] == pytest.approx(shard * (4 + 2) / LINK, rel=1e-3)
    passes = 2 + 3 * 4 + 2 * 12 + 2  # a gradient and its copy, the state both ways, the weights
    assert seconds["optimizer"] == pytest.approx(shard * passes / MAIN_MEMORY, rel=1e-3)
    # The first layer's weights aren't needed again, since its input has no gradient.
    fetched = 2 * (2 - 1 / LAYERS)
    offloading = estimated("optimizer,parameters").seconds_by_kind["offloading"]
    assert offloading == pytest.approx(shard * (4 + fetched) / LINK, rel=1e-3)


def test_a_recomputed_layers_input_waits_in_main_memory(tmp_path):
    graph, layers = llama(tmp_path, batch=2, seq=4096, num_hidden_layers=8), 8
    kept, moved = (
        sp.estimate(graph, h100(2), recompute="full", offload=each)
        for each in (None, "activations")
    )
    each_input = 4096 * LLAMA["hidden_size"] * 2
    assert moved.host_memory_bytes == 2 * layers * each_input
    assert kept.peak_memory_bytes - moved.peak_memory_bytes == (layers - 1) * each_input
    extra_seconds = moved.step_seconds - kept.step_seconds
    assert extra_seconds == pytest.approx(2 * layers * each_input / LINK, rel=1e-3)


def test_without_the_optimiser_only_frozen_weights_move(tmp_path):
    plan = sp.estimate(llama(tmp_path), h100(1), lora=8, offload="parameters")
    assert plan.host_memory_bytes == 2 * (plan.parameter_count - plan.trained_parameter_count)
    with pytest.raises(sp.ShardplanError, match="give --offload optimizer,parameters"):
        sp.estimate(llama(tmp_path), h100(1), offload="parameters")


def planned(**asked):
    return sp.plan(chain(LAYERS, rows=64), h100(2), precision="bf16", gap=0, **asked)


TIGHT = 6 * PARAMETERS  # under the 8 bytes that a device's half of all takes


def test_auto_is_the_quickest_of_every_kind_that_fits(tmp_path):
    each = [planned(memory=TIGHT, offload=kind) for kind in ("optimizer", "optimizer,parameters")]
    plan = planned(memory=TIGHT, offload="auto")
    assert plan.step_seconds == min(one.step_seconds for one in each)
    assert plan.lower_bound_seconds <= plan.step_seconds and plan.gap < 1e-3
    assert "Main memory holds the gradients and the optimiser" in " ".join(str(plan).split())
    plan.save(tmp_path / "plan.json")
    roomy = sp.Plan.load(tmp_path / "plan.json").replan(memory="1GiB")
    assert (roomy.host_memory_bytes, roomy.step_seconds) == (0, planned().step_seconds)


def test_a_refusal_gives_the_flag_and_the_time():
    with pytest.raises(sp.NoPlanFitsError) as error:
        planned(memory=TIGHT)
    flag, ms = re.search(
        r"fits with --offload (\S+), at (\S+) ms a step", str(error.value)
    ).groups()
    assert planned(memory=TIGHT, offload=flag).step_seconds <= float(ms) / 1e3 * 1.001


@pytest.mark.parametrize("offload", ["optimizer", "auto", None])
def test_main_memory_is_a_second_limit(offload):
    with pytest.raises(sp.NoPlanFitsError, match=r"needs 0.15 GiB of main memory.*--host-memory"):
        planned(memory=TIGHT, offload=offload, host_memory=16 * PARAMETERS - 1)
    assert planned(memory=TIGHT, offload="auto", host_memory="144 MiB").fits
    assert not estimated("optimizer", host_memory="143MiB").fits


def test_a_cluster_file_states_a_nodes_memory(tmp_path):
    text = 'preset = "h100"\ndevices = 4\n[host]\nmemory = "143MiB"\nbandwidth = "32GB/s"\n'
    (tmp_path / "cluster.toml").write_text(text)
    cluster = sp.Cluster.load(tmp_path / "cluster.toml")
    plan = sp.estimate(chain(LAYERS), cluster, offload="optimizer", precision="bf16")
    usual = estimated("optimizer").seconds_by_kind["offloading"]
    assert not plan.fits and plan.seconds_by_kind["offloading"] == pytest.approx(2 * usual, 1e-3)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"offload": "optimzer"}, "did you mean optimizer"),
        ({"offload": "none,optimizer"}, "stands alone"),
        ({"offload": "auto"}, "only plan searches"),
        ({"offload": 3}, "give words"),
        ({"offload": "optimizer", "inference": True}, "is for training"),
        ({"offload": "activations", "recompute": "none"}, "give --recompute full"),
        ({"offload": "optimizer", "optimizer": "muon"}, "need the device"),
        ({"offload": "optimizer", "target": "jax"}, "can't have --offload"),
        ({"offload": "optimizer", "host_memory": "512"}, "host memory"),
    ],
)
def test_bad_input(asked, words):
    with pytest.raises(sp.ShardplanError, match=words):
        sp.estimate(chain(2), h100(2), **asked)
