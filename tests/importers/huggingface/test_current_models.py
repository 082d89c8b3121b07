"""What people ask about today's models, answered from their configs with no framework."""

import math
import sys

import pytest

import shardplan as sp
from shardplan.units import GIB
from tests.benchmarks import expert_serving
from tests.models import LLAMA, h100, llama, saved
from tests.small_models import SMALL_TYPES, small_config


@pytest.fixture(autouse=True)
def no_framework(monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("model_type", SMALL_TYPES)
@pytest.mark.parametrize("job", [{}, {"lora": 4}, {"decode": True, "context": 64}], ids=str)
@pytest.mark.sample(*range(0, 3 * len(SMALL_TYPES), 8))
def test_every_type_plans_within_its_gap(tmp_path, model_type, job):
    graph = sp.load(saved(tmp_path, small_config(model_type)), batch=4, seq=16)
    plan = sp.plan(graph, h100(2), **job)
    assert plan.fits and not plan.fallbacks and plan.gap <= 0.01


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt-oss-20b", 20.91),
        ("qwen3-next-80b-a3b", 80),
        ("qwen2.5-vl-7b", 8.29),
        ("llama4-scout", 109),
        ("gemma2-27b", 27.2),
        ("gemma3-27b", 27.4),
        ("glm-4.5", 355),
        ("glm-4.5-air", 106),
        ("glm-5", 744),
        ("kimi-k2", 1026),
        ("phi-4", 14.7),
    ],
)
def test_a_built_in_model_has_the_size_that_its_publisher_states(name, billions):
    shapes = (each.shape for each in sp.load(name).tensors.values() if each.parameter)
    assert sum(map(math.prod, shapes)) / 1e9 == pytest.approx(billions, rel=0.01)


def test_vllm_serves_gpt_oss_120b_on_one_h100():
    plan = sp.plan(
        sp.load("gpt-oss-120b", batch=8), h100(1), decode=True, context=8192, target="vllm"
    )
    assert plan.fits and "--max-model-len" in plan.export("vllm")
    assert plan.memory_bytes_by_kind["weights"] / GIB == pytest.approx(64.4, rel=0.1)  # its log's


def test_llama_4_reads_one_expert_and_keeps_a_chunk_in_most_layers():
    plan = sp.estimate(sp.load("llama4-scout"), h100(1), decode=True, context=32768)
    assert plan.memory_bytes_by_kind["kv_cache"] == (12 * 32768 + 36 * 8192) * 2 * 8 * 128 * 2
    seconds = plan.operators["language_model.model.layers.0.feed_forward.experts"]["seconds"]
    assert 1 < seconds / (3 * 5120 * 8192 * 2 / 3.35e12) < 1.5


def test_a_towers_memory_grows_with_the_pixels_unless_it_is_frozen():
    def activations(image_tokens, **options):
        graph = sp.load("qwen2.5-vl-7b", seq=8192, image_tokens=image_tokens)
        return sp.estimate(graph, h100(1), **options).memory_bytes_by_kind["activations"]

    few, more, most = map(activations, (1024, 2048, 4096))
    assert most - more == pytest.approx(2 * (more - few), rel=0.02)
    # In each of 32 layers, 4 patches a token keep at least the inputs of its matmuls.
    assert more - few > 1024 * 4 * 32 * (3 * 1280 + 3420) * 2
    frozen = [activations(n, freeze="model.visual") for n in (1024, 2048)]
    assert frozen[1] - frozen[0] < (more - few) / 20


def test_a_recurrent_state_has_one_size_at_any_context():
    short, long = (
        sp.estimate(sp.load("nemotron-3-nano-30b-a3b"), h100(1), decode=True, context=context)
        for context in (1000, 2000)
    )
    growth = long.memory_bytes_by_kind["kv_cache"] - short.memory_bytes_by_kind["kv_cache"]
    assert growth == 1000 * 6 * 2 * 2 * 128 * 2  # six layers have attention
    assert short.step_seconds_range is None  # no measured run has a recurrence


@pytest.mark.parametrize(
    "key", ["num_loops", "qk_rope_head_dim", "parallel_attn", "num_aux_experts"]
)
def test_an_unknown_key_that_may_change_the_architecture_is_refused_by_name(tmp_path, key):
    with pytest.raises(sp.ShardplanError, match=f"{key} may change the architecture"):
        llama(tmp_path, **{key: 1})
    assert llama(tmp_path, **{key: None}, unsloth_version="2026.1").nodes == llama(tmp_path).nodes


def test_architectures_or_a_text_config_identify_a_model(tmp_path):
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"}
    for config in (sizes | {"architectures": ["LlamaForCausalLM"]}, {"text_config": LLAMA}):
        assert sp.load(saved(tmp_path, config), batch=8, seq=128).nodes == llama(tmp_path).nodes


def test_a_server_reduces_routed_and_shared_experts_as_one(tmp_path):
    graph = sp.load(saved(tmp_path, small_config("deepseek_v3") | {"hidden_size": 4096}), batch=4)
    plan = sp.estimate(graph, h100(2), decode=True, context=64, tp=2)
    assert sum("layers.1.mlp" in each["tensor"] for each in plan.collectives) == 1


def test_a_sample_of_measured_runs_with_experts(data):
    runs = [run for run in expert_serving.read(data) if run.text("engine") != "trtllm"][::70]
    errors = [abs(ratio - 1) for run in runs for ratio in expert_serving.ratios_of([run]).values()]
    assert len(errors) > 10 and sum(errors) / len(errors) < expert_serving.ERROR_LIMIT


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False}),  # Qwen3-Coder
        ("phi3", {"full_attn_mod": 1, "lm_head_bias": False}),  # Phi-4-mini
        ("minimax_m2", {"shared_moe_mode": "sigmoid"}),
        ("deepseek_v32", {"layer_types": ["deepseek_sparse_attention"] * 2}),
        ("glm_moe_dsa", {"indexer_rope_interleave": True}),
    ],
)
def test_a_published_key_that_changes_nothing_is_read(tmp_path, model_type, keys):
    plain, own = (sp.load(saved(tmp_path, small_config(model_type) | x), seq=8) for x in ({}, keys))
    assert own.nodes == plain.nodes


def test_an_idle_tower_is_no_frozen_weight_and_images_are_refused_by_name(tmp_path):
    path = saved(tmp_path, small_config("qwen3_5_moe"))
    assert sp.estimate(sp.load(path, batch=2, seq=16), h100(2), zero=3, target="torchtitan").fits
    seeing = sp.load(path, batch=2, seq=16, image_tokens=8)
    with pytest.raises(sp.ShardplanError, match="without --image-tokens"):
        sp.estimate(seeing, h100(2), zero=3, target="torchtitan")
    with pytest.raises(sp.ShardplanError, match="--prompt-tokens 4 includes any images"):
        sp.estimate(seeing, h100(1), decode=True, prompt_tokens=4, output_tokens=100)


def test_megatron_splits_a_sequence_with_sinks_only_by_heads(tmp_path):
    graph = sp.load(saved(tmp_path, small_config("gpt_oss")), batch=4, seq=64)
    assert "--cp-comm-type a2a" in sp.estimate(graph, h100(2), cp=2, target="megatron").export(
        "megatron"
    )
    with pytest.raises(sp.ShardplanError, match="KV heads of attention with sinks"):
        sp.estimate(graph, h100(4), cp=4, target="megatron")
