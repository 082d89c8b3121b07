"""What engines hold outside a step's tensors, and their hosts' time, against sums done by hand."""

from dataclasses import replace

import pytest

import shardplan as sp
from shardplan.request.profiles import CURRENT_TORCHTITAN
from tests.engines.launch.test_memory import MIXTURE, WIDE
from tests.models import h100, llama

TOKENS, HIDDEN = 8 * 128, WIDE["hidden_size"]


def beyond_the_step(plan):
    return plan._context.fit.needed_bytes - plan.peak_memory_bytes


@pytest.mark.parametrize(
    ("target", "flags", "bytes_per_element"),
    [
        ("megatron", {}, 0),
        ("megatron", {"tp_overlap": True}, 12 * 2),
        ("megatron", {"tp_overlap": True, "precision": "fp8"}, 8 + 4 * 2),
        ("torchtitan", {"tp_overlap": True}, 2 * 2 / 2),
    ],
)
def test_overlapped_tensor_parallelism_has_buffers(tmp_path, target, flags, bytes_per_element):
    plan = sp.estimate(llama(tmp_path, **WIDE), h100(2), tp=2, target=target, **flags)
    assert beyond_the_step(plan) == TOKENS * HIDDEN * bytes_per_element


@pytest.mark.parametrize(("device", "rows"), [("h100", 10 * 8 * 288), ("gb200", TOKENS)])
def test_a_dispatcher_has_buffers(tmp_path, device, rows):
    graph, cluster = llama(tmp_path, **WIDE, **MIXTURE), sp.Cluster.preset(device, 8)
    plan = sp.estimate(graph, cluster, ep=8, tp_overlap=True, target="megatron")
    assert beyond_the_step(plan) == rows * HIDDEN * 2


def test_megatrons_distributed_optimiser_peaks_at_start_up(tmp_path):
    """Over 64 replicas the state is small, and the weights are held twice beside the gradients."""
    graph = llama(tmp_path, batch=64, seq=8, **WIDE)
    plan = sp.estimate(graph, h100(64), zero=1, target="megatron")
    assert plan._context.fit.needed_bytes == 3 * 2 * plan.parameter_count
    tight = int(5 * plan.parameter_count)
    assert plan.peak_memory_bytes < tight
    assert not sp.estimate(graph, h100(64), zero=1, target="megatron", memory=tight).fits


def test_sglang_loads_wide_weights_before_it_quantises_them():
    graph = sp.load("llama3-70b", batch=1)
    asked = {"decode": True, "context": 128, "weights": "fp8"}
    cluster = sp.Cluster.preset("rtx-pro-6000", 1)
    assert sp.estimate(graph, cluster, target="vllm", **asked).fits
    plan = sp.estimate(graph, cluster, target="sglang", **asked)
    assert not plan.fits and plan._context.fit.needed_bytes == 2 * plan.parameter_count
    with pytest.raises(sp.NoPlanFitsError, match=r"at start-up.*the config of an FP8 checkpoint"):
        sp.plan(graph, cluster, target="sglang", **asked)


def test_sglangs_prompts_have_steps_of_their_own(tmp_path):
    """Each of the other requests' prompts then holds a request up for all of its own time."""
    asked = {"decode": True, "prompt_tokens": 8192, "output_tokens": 64}
    graph = llama(tmp_path, batch=16, max_position_embeddings=2**14, **WIDE)
    own, mixed = (
        sp.estimate(graph, h100(1), target=t, **asked).serving for t in ("sglang", "vllm")
    )
    waiting = (16 - 2) * own["first_token_seconds"] / 64
    assert own["shared_token_seconds"] == pytest.approx(own["token_seconds"] + waiting)
    assert mixed["shared_token_seconds"] < own["shared_token_seconds"]


@pytest.mark.parametrize(
    ("device", "model", "waits"),
    [("h100", {}, False), ("h100", MIXTURE, True), ("mi300x", {}, True)],
)
def test_torchtitan_waits_for_its_host_only_without_cuda_graphs(tmp_path, device, model, waits):
    graph, cluster = llama(tmp_path, **model), sp.Cluster.preset(device, 1)
    quick_host = replace(CURRENT_TORCHTITAN, host_seconds=0.0)
    own, quick = (
        sp.estimate(graph, cluster, target="torchtitan", framework=each).step_seconds
        for each in (None, quick_host)
    )
    matmuls = 3 * 2 * 7  # three kernels for each of two layers' seven, at least
    assert own > matmuls * CURRENT_TORCHTITAN.host_seconds > quick if waits else own == quick


def test_mxfp8_weights_need_no_buffer_of_their_own_at_start_up():
    graph, asked = (
        sp.load("llama3-70b", batch=512, seq=4096),
        {"tp": 2, "zero": 1, "micro_batch": 1},
    )
    asked |= {"recompute": "full", "target": "megatron"}
    narrow, wide = (
        sp.estimate(graph, sp.Cluster.preset("b200:128"), precision=each, **asked)
        for each in ("mxfp8", "bf16-mixed")
    )
    assert narrow.fits and not wide.fits and "at start-up." in " ".join(str(wide).split())


def test_sglang_blames_loading_only_if_that_is_all_that_fails(tmp_path):
    with pytest.raises(sp.NoPlanFitsError) as refusal:
        sp.plan(llama(tmp_path), h100(1), decode=True, context=64, memory="1MiB", target="sglang")
    assert "FP8 checkpoint" not in str(refusal.value)


def test_experts_take_the_devices_of_a_split_sequence_whatever_the_replicas():
    """Both jobs give a device the same work, and engines keep their experts within a node."""
    asked = {"cp": 8, "ep": 8, "zero": 1, "micro_batch": 1, "target": "megatron"}
    graphs = {n: sp.load("qwen3-30b-a3b", batch=n // 4, seq=32768) for n in (64, 96)}
    dividing, other = (
        sp.estimate(graph, h100(n), **asked).step_seconds for n, graph in graphs.items()
    )
    assert dividing == pytest.approx(other, rel=0.03)
