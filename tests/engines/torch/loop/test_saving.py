"""Weights from and to safetensors, checkpoints that change plans, and `Trainer`."""

import pytest

import shardplan as sp
from tests.engines.torch.loop.test_steps import graph_of
from tests.engines.torch.test_experts import TYPES
from tests.models import h100

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("test_steps")]

STAGES, SHARDS = {"pp": 2, "micro_batch": 2, "zero": 1}, {"tp": 2, "zero": 3}


def planned(folder, recipe, name="llama"):
    return sp.estimate(graph_of(folder, name), h100(4), **recipe, **TYPES)


@pytest.mark.parametrize(("name", "recipe"), [("qwen3_moe", STAGES | {"ep": 2}), ("llama", SHARDS)])
@pytest.mark.sample(0)
def test_weights_load_into_shards_and_save_whole(job, tmp_path, name, recipe):
    job.run("saving.load_and_save", name, planned(tmp_path, recipe, name), tmp_path)


@pytest.mark.sample()
def test_a_checkpoint_resumes_under_other_stages(job, tmp_path):
    recipes = STAGES, SHARDS, {"pp": 4, "micro_batch": 2}
    job.run("saving.resume", [planned(tmp_path, each) for each in recipes], tmp_path)


@pytest.mark.parametrize("kind", ["own plan, then stages", "adapters", "stages, then shards"])
@pytest.mark.sample(1)
def test_trainer_gives_one_devices_model(job, engine, tmp_path, kind):
    engine("peft")
    recipes = {"own plan, then stages": (None, STAGES), "stages, then shards": (STAGES, SHARDS)}
    plans = [each and planned(tmp_path, each) for each in recipes.get(kind, (None, None))]
    job.run("saving.compare_trainer", plans, kind == "adapters", tmp_path)
