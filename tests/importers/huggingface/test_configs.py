"""Hugging Face configs and built-in names."""

import math
import warnings

import numpy as np
import pytest

import shardplan as sp
from tests.models import LLAMA, h100, llama, saved

# The counts are those of the models that transformers builds.
PUBLISHED = [
    ("gpt2", "gpt2", 124_439_808, 8, None),
    ("smollm2-135m", "smollm2-135m", 134_515_008, 6, None),
    ("llama-3.1-8b", "llama3-8b", 8_030_261_248, 8, None),
    ("qwen3-8b", "qwen3-8b", 8_190_735_360, 8, None),
    ("llama-3.1-405b", "llama3-405b", 405_853_388_800, 512, "64x8"),
    ("mixtral-8x7b", "mixtral-8x7b", 46_702_792_704, 64, "8x8"),
    ("qwen3-30b-a3b", "qwen3-30b-a3b", 30_532_122_624, 64, "8x8"),
    ("deepseek-v3", "deepseek-v3", 671_026_404_352, 512, "64x8"),
]


@pytest.mark.parametrize(("folder", "name", "count", "devices", "mesh"), PUBLISHED)
@pytest.mark.sample(1, 5)
def test_a_published_config_plans_within_memory_and_its_gap(
    data, folder, name, count, devices, mesh
):
    graph = sp.load(data / "configs" / folder, batch=min(devices, 64))
    assert graph.tensors == sp.load(name, batch=min(devices, 64)).tensors
    plan = sp.plan(graph, h100(devices), mesh=mesh)
    assert plan.parameter_count == plan.trained_parameter_count == count
    assert plan.peak_memory_bytes <= plan.memory_limit_bytes < 80 * 2**30
    assert plan.step_seconds <= 1.01 * plan.lower_bound_seconds


@pytest.mark.parametrize("name", ["llama3-8b", "Llama-3.1-8B", "LLAMA3_8B"])
def test_a_built_in_name_in_any_spelling(name):
    parameters = [each.shape for each in sp.load(name).tensors.values() if each.parameter]
    assert sum(map(math.prod, parameters)) == 8_030_261_248


def test_training_ends_in_a_loss_and_inference_in_the_logits(tmp_path):
    graph = sp.load(saved(tmp_path, LLAMA, "config.json").parent, batch=2, seq=16)
    assert graph.nodes[-1].info.type == "CrossEntropy" and graph.tensors["loss"].shape == ()
    assert list(sp.plan(graph, h100(1), inference=True).operators)[-1] == "lm_head"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10_001}, "10,001 layers is past the limit of 10,000"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"num_key_value_heads": 3}, "8.*3"),
        ({"hidden_act": "sillu"}, "did you mean silu"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "mixtral", "expert_imbalance": 0.5}, "expert_imbalance"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(sp.ShardplanError, match=rf"model\.json: .*{message}"):
        sp.load(saved(tmp_path, LLAMA | change))


@pytest.mark.parametrize(
    ("broken", "message", "mended"),
    [
        ({"layer_types": ["full_attention"]}, "a type for each", {"num_hidden_layers": 1}),
        (
            {"layer_types": ["full_attention", "linear_attention"]},
            "'linear_attention'.*use full_attention or",
            {"layer_types": ["full_attention"] * 2},
        ),
        ({"hidden_size": 4}, "set head_dim", {"head_dim": 8}),
        (
            {"model_type": "gpt2", "add_cross_attention": True},
            "set it to false",
            {"add_cross_attention": False},
        ),
        ({"model_type": "gpt2", "n_positions": 64}, "raise n_positions", {"n_positions": 128}),
        (
            {"model_type": "gpt2", "max_position_embeddings": 64},
            "raise max_position_embeddings",
            {"max_position_embeddings": 128},
        ),
    ],
)
def test_a_refused_config_loads_once_its_advice_is_followed(tmp_path, broken, message, mended):
    with pytest.raises(sp.ShardplanError, match=message):
        llama(tmp_path, **broken)
    assert llama(tmp_path, **broken | mended).tokens == 8 * 128


def test_a_mistral_with_every_fourth_layer_full_holds_their_whole_cache(tmp_path):
    sizes = {"num_hidden_layers": 36, "num_key_value_heads": 8, "head_dim": 128}
    kinds = ["full_attention", *["sliding_attention"] * 3] * 9
    graph = llama(
        tmp_path, 1, model_type="mistral", sliding_window=32768, layer_types=kinds, **sizes
    )
    plan = sp.estimate(graph, h100(1), decode=True, context=131_072)
    assert plan.memory_bytes_by_kind["kv_cache"] == 7.875 * 2**30


@pytest.mark.parametrize(
    "model_type",
    "llama mistral qwen2 qwen3 gpt2 mixtral qwen3_moe deepseek_v3 gpt_oss gemma2 olmo3".split(),
)
def test_layer_types_decide_each_layers_cache_and_work(tmp_path, model_type):
    config = {"model_type": model_type, "max_position_embeddings": 8192, "sliding_window": 512}
    config |= {"layer_types": ["sliding_attention", "full_attention"]}
    config |= {"use_sliding_window": model_type.startswith("qwen")}
    graph = llama(tmp_path, seq=8192, **config)
    decoded = sp.estimate(graph, h100(1), decode=True, context=4096)
    lengths = [own["shape"][-2] for name, own in decoded.tensors.items() if name.endswith("_cache")]
    assert list(dict.fromkeys(lengths)) == [512, 4096]
    operators = sp.estimate(graph, h100(1), inference=True).operators.values()
    sliding, full = (own["seconds"] for own in operators if own["type"] == "Attention")
    assert sliding / full == pytest.approx((8192 * 512 - 512**2 / 2) / (8192**2 / 2), rel=0.25)


@pytest.mark.parametrize("job", [{}, {"inference": True}, {"lora": 4}], ids=str)
def test_a_sequence_past_the_models_own_gets_a_warning(tmp_path, job):
    with pytest.warns(UserWarning, match="sequence of 129 tokens is longer than model's own 128"):
        sp.estimate(llama(tmp_path, seq=129, max_position_embeddings=128), h100(1), **job)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sp.estimate(llama(tmp_path, seq=128, max_position_embeddings=128), h100(1), **job)


def test_numpys_integers_give_the_same_plan_file(tmp_path):
    graphs = llama(tmp_path, np.int16(256), np.array(128, np.uint8)), llama(tmp_path, 256, 128)
    ours, plain = (sp.estimate(graph, h100(1)).to_json() for graph in graphs)
    assert ours == plain
