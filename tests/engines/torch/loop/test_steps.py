"""`forward_backward` on four gloo ranks, under all that the default search may choose."""

import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.engines.torch.test_experts import TYPES
from tests.engines.torch.test_training import slow_devices
from tests.models import h100, saved

pytestmark = pytest.mark.engine

MODELS = ["llama", "qwen3_moe", "deepseek_v3"]


def graph_of(folder, name):
    from tests.engines.torch.jobs.steps import BATCH, CONFIGS, SEQ

    return sp.load(saved(folder, CONFIGS[name]), batch=BATCH, seq=SEQ)


def methods(plan):
    return {m for each in plan.operators.values() for m in each.get("context_parallel", ())}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(1)
def test_a_default_plan(job, tmp_path, name):
    job.run("steps.compare", name, sp.plan(graph_of(tmp_path, name), slow_devices(), **TYPES))


@pytest.mark.parametrize(
    "recipe",
    [
        {"pp": 2, "micro_batch": 1, "zero": 1},
        {"pp": 4, "micro_batch": 4},  # fewer micro-batches than stages
        {"pp": 2, "micro_batch": 1, "schedule": "interleaved", "zero": 3},
        {"pp": 2, "micro_batch": 2, "schedule": "zero-bubble", "tp": 2, "recompute": "full"},
        {"pp": 2, "micro_batch": 1, "schedule": "dualpipe-v", "zero": 2},
        {"pp": 2, "micro_batch": 2, "target": "torch"},
        {"micro_batch": 1, "zero": 1, "target": "torch"},
    ],
    ids=str,
)
@pytest.mark.sample(2, 3, 4)
def test_each_schedule_with_a_tied_head(job, tmp_path, recipe):
    plan = sp.estimate(graph_of(tmp_path, "llama"), h100(4), **recipe, **TYPES)
    job.run("steps.compare", "llama", plan)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(20)
def test_a_random_plan(job, tmp_path, name, seed):
    stages = 1 + (seed % 4 < 3)
    asked = {"pp": stages, "mesh": (2,) * (3 - stages), "schedules": True}
    if seed % 4 == 2:
        asked = {"pp": 2, "cp": 2, "ep": 1 if name == "llama" else 2, "schedules": True}
    plan = random_plan(graph_of(tmp_path, name), h100(4), seed, **asked, **TYPES)
    job.run("steps.compare", name, plan)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("llama", {"pp": 2, "cp": 2, "micro_batch": 2}),
        ("balanced", {"ep": 4, "tp": 2, "target": "torch"}),
        ("mistral", {"cp": 4}),
        ("llama", {"micro_batch": 1, "zero": 3}),
        ("qwen3_moe", {"pp": 2, "ep": 2, "micro_batch": 2}),
    ],
    ids=str,
)
@pytest.mark.sample(0)
def test_short_padded_and_packed_batches(job, tmp_path, name, recipe):
    plan = sp.estimate(graph_of(tmp_path, name), h100(4), **recipe, **TYPES)
    job.run("steps.compare_odd_batches", name, plan)


def test_a_loss_of_the_callers_own(job, tmp_path):
    plan = sp.estimate(graph_of(tmp_path, "llama"), h100(4), pp=2, micro_batch=1, **TYPES)
    job.run("steps.compare_own_loss", plan)


@pytest.mark.sample()
def test_a_count_of_items_divides_only_the_cross_entropy(job, tmp_path):
    plan = sp.estimate(graph_of(tmp_path, "balanced"), h100(4), micro_batch=1, **TYPES)
    job.run("steps.compare_counted_items", plan)


@pytest.mark.parametrize(
    ("name", "recipe", "backend"),
    [
        ("llama", {"tp": 2, "zero": 3, "target": "torch"}, "aot_eager"),
        ("llama", {"pp": 2, "micro_batch": 2, "zero": 1}, "aot_eager"),
        ("llama", {"cp": 4, "recompute": "full"}, "aot_eager"),
        ("qwen3_moe", {"ep": 4}, "aot_eager"),
        ("qwen3_moe", {"ep": 4, "micro_batch": 1}, "aot_eager"),
        ("qwen3_moe", {"ep": 4}, "inductor"),
        ("llama", {"tp": 2, "zero": 3, "target": "torch"}, "inductor"),
        ("llama", {"pp": 2, "micro_batch": 2, "zero": 1}, "inductor"),
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_a_compiled_module(job, tmp_path, name, recipe, backend):
    plan = sp.estimate(graph_of(tmp_path, name), h100(4), **recipe, **TYPES)
    job.run("steps.compare_compiled", name, plan, backend)


@pytest.mark.parametrize(("fault", "named"), [("module", "model.norm"), ("batch", "input_ids")])
def test_one_ranks_fault_is_refused_on_all(job, tmp_path, fault, named):
    plan = sp.estimate(graph_of(tmp_path, "llama"), h100(4), pp=2, micro_batch=2, **TYPES)
    assert all(named in error for error in job.run("steps.refusal", plan, fault))
