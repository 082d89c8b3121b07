"""Hugging Face configs and built-in names."""

import math

import pytest

import shardplan as sp
from tests.models import LLAMA, h100, saved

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
