"""Small models with today's mixers and with images, on four gloo ranks against one device."""

import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.engines.torch.test_experts import TYPES
from tests.models import h100, saved
from tests.small_models import small_config

pytestmark = pytest.mark.engine

SPARSE = ["llama4_text", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
FAMILIES = ["gpt_oss", "qwen3_5_moe_text", "qwen3_vl", "gemma4_text", "nemotron_h"]
FAMILIES += ["gemma2", "gemma3_text", "qwen3_next", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe"]
FAMILIES += SPARSE
FAMILIES += ["minimax_m2", "glm4_moe", "phi", "phi3", "olmo", "olmo2", "olmo3", "olmoe"]
WITH_IMAGES = ("qwen3_vl", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe")


def graph_of(folder, model_type):
    from tests.engines.torch.jobs.families import IMAGE_TOKENS
    from tests.engines.torch.jobs.steps import BATCH, SEQ

    images = IMAGE_TOKENS if model_type in WITH_IMAGES else None
    config = saved(folder, small_config(model_type))
    return sp.load(config, batch=BATCH, seq=SEQ, image_tokens=images)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.sample(0, 1, 2, 4)
def test_a_recipe_with_split_heads(job, tmp_path, model_type):
    plan = sp.estimate(graph_of(tmp_path, model_type), h100(4), tp=2, zero=3, **TYPES)
    job.run("families.compare", model_type, plan, model_type in WITH_IMAGES)


@pytest.mark.parametrize("model_type", SPARSE)
@pytest.mark.sample(3)
def test_sparse_attention_leaves_out_padding(job, tmp_path, model_type):
    plan = sp.estimate(graph_of(tmp_path, model_type), h100(4), cp=2, zero=3, **TYPES)
    job.run("families.compare_in_pieces", model_type, plan)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model_type", FAMILIES[:9] + SPARSE)
@pytest.mark.sample()
def test_a_random_plan(job, tmp_path, model_type, seed):
    asked = {"pp": 2, "mesh": (2,)} if seed == 2 else {"mesh": (2, 2)}
    plan = random_plan(graph_of(tmp_path, model_type), h100(4), seed, True, **asked, **TYPES)
    job.run("families.compare", model_type, plan, model_type in WITH_IMAGES)
