"""What each backend can run, which one a plan takes, and runs that people have reported."""

import pytest

import shardplan as sp
from shardplan.request.backend import Backend
from tests.models import LLAMA, h100, llama


def estimated(graph, cluster, **asked):
    return sp.estimate(graph, cluster, target="transformers", **asked)


def test_a_70b_adapter_at_32k_tokens_runs_out_of_memory_on_16_a100s():
    graph, cluster = sp.load("llama3-70b", batch=16, seq=32768), sp.Cluster.preset("a100-80gb:16")
    plan = estimated(graph, cluster, zero=3, lora=16, recompute="full")
    inputs_and_logits = 32768 * (80 * 8192 * 2 + 3 * 128256 * 4)
    assert not plan.fits and plan.peak_memory_bytes > inputs_and_logits


def test_an_8b_model_fits_8_rtx_3090s_only_with_offloading():
    graph, cluster = sp.load("llama3-8b", batch=8, seq=1024), sp.Cluster.preset("rtx3090:8")
    assert not any(estimated(graph, cluster, zero=3, recompute=r).fits for r in ("none", "full"))
    offloaded = estimated(graph, cluster, zero=3, offload="optimizer,parameters")
    assert offloaded.fits and offloaded.peak_memory_bytes == pytest.approx(13e9, rel=0.15)


def test_a_plan_is_the_quickest_of_every_backend_and_stage(tmp_path):
    graph = llama(tmp_path, batch=2, seq=64, num_hidden_layers=4)
    stages = [("ddp", 0), ("fsdp2", 3), *(("deepspeed", zero) for zero in range(4))]
    every = [
        estimated(graph, h100(2), backend=name, zero=zero, recompute=mode)
        for name, zero in stages
        for mode in ("none", "full")
    ]
    for limit in (10**9, min(each.peak_memory_bytes for each in every)):
        plan = sp.plan(graph, h100(2), target="transformers", memory=limit)
        quickest = min(each.step_seconds for each in every if each.peak_memory_bytes <= limit)
        assert plan.lower_bound_seconds <= quickest == pytest.approx(plan.step_seconds, rel=0.003)


def test_the_baselines_have_every_stage_whichever_wins(tmp_path):
    graph = llama(tmp_path, batch=2, seq=64, num_hidden_layers=4)
    plan = sp.plan(graph, h100(2), target="transformers", backend="deepspeed")
    for zero, name in enumerate(["data parallel", "ZeRO-1", "ZeRO-2", "ZeRO-3"]):
        alone = estimated(graph, h100(2), backend="deepspeed", zero=zero)
        assert plan.baselines[name]["step_seconds"] == pytest.approx(alone.step_seconds)


def test_deepspeeds_stage_0_has_no_overlap_and_no_buckets(tmp_path):
    graph, buckets = llama(tmp_path, batch=2), Backend("deepspeed", reduce_bucket_size=10**9)
    usual = estimated(graph, h100(2), backend="deepspeed", zero=0)
    for overlaps in (True, False):
        other = estimated(graph, h100(2), backend=buckets, zero=0, dp_overlap=overlaps)
        assert other.step_seconds == usual.step_seconds
        assert other.peak_memory_bytes == usual.peak_memory_bytes


def test_a_fused_loss_spares_the_float32_logits(tmp_path):
    graph = llama(tmp_path, batch=1, seq=2048, vocab_size=32768)
    whole, fused = (estimated(graph, h100(1), fused_loss=each) for each in (False, True))
    saved_bytes = whole.peak_memory_bytes - fused.peak_memory_bytes
    assert saved_bytes / (2048 * 32768) == pytest.approx(12 - 4 / 8, rel=0.05)


def test_a_quantised_model_is_loaded_whole_on_every_device(tmp_path):
    graph = llama(tmp_path, seq=8, num_hidden_layers=32)
    asked = {"backend": "fsdp2", "lora": 1, "weights": "nf4", "recompute": "full"}
    sharded = estimated(graph, h100(8), **asked)
    layers = sharded.parameter_count - 2 * LLAMA["vocab_size"] * LLAMA["hidden_size"]
    assert sharded.peak_memory_bytes < layers / 2
    tight = estimated(graph, h100(8), memory=layers // 2, **asked)
    assert not tight.fits and "at start-up" in " ".join(str(tight).split())


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"tp": 2}, "has no setting for --tp"),
        ({"recompute": "selective"}, "whole layers or nothing"),
        ({"backend": "ddp", "zero": 2}, "give --backend deepspeed"),
        ({"backend": "FSDP", "zero": 2}, "give --zero 3"),
        ({"backend": "fsdp2", "offload": "optimizer"}, "optimizer,parameters"),
        ({"zero": 2, "offload": "optimizer,parameters"}, "raise --zero"),
        ({"precision": "bf16-mixed"}, "no master weights under DDP"),
        ({"zero": 2, "precision": "bf16-pure"}, "float32 master weights"),
        ({"zero": 2, "optimizer": "adafactor"}, "whole matrices"),
        ({"offload": "optimizer", "optimizer": "adamw_8bit"}, "float32 moments"),
        ({"lora": 8, "weights": "int4"}, "nf4 or int8"),
        ({"lora": 8, "weights": "int8", "zero": 3}, "give --weights nf4, or --zero 2"),
        ({"backend": "deepsped"}, "did you mean deepspeed"),
    ],
)
def test_what_it_cannot_run_is_refused_with_a_remedy(tmp_path, asked, words):
    with pytest.raises(sp.ShardplanError, match=words):
        estimated(llama(tmp_path), h100(2), **asked)


@pytest.mark.parametrize(("micro_batch", "working"), [(None, "2 or 4"), (3, "6")])
def test_a_batch_that_does_not_divide_is_named(tmp_path, micro_batch, working):
    asked = {"micro_batch": micro_batch} if micro_batch else {}
    with pytest.raises(sp.ShardplanError, match=f"of 3 .* 2 devices.*; give --batch {working}$"):
        sp.plan(llama(tmp_path, batch=3), h100(2), target="transformers", **asked)


def test_the_summary_and_the_difference_call_things_by_their_names(tmp_path):
    graph = llama(tmp_path)
    adapted = estimated(graph, h100(2), lora=4)
    narrow = estimated(graph, h100(2), zero=2, optimizer="adamw_8bit", fused_loss=True)
    assert "bfloat16 weights and compute; float32 adapters," in " ".join(str(adapted).split())
    assert "float32 master weights and moments of any embeddings" in " ".join(str(narrow).split())
    changed = str(adapted.diff(narrow))
    assert "backend: ddp -> deepspeed" in changed and "fused loss: none -> asked for" in changed
    assert "overlap" not in changed
