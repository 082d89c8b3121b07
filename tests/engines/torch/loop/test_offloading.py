"""Plans that offload: their numbers on four gloo ranks, and their memory on a fake GPU."""

import pytest

import shardplan as sp
from shardplan.hardware.hosts import transfer_seconds
from tests.engines.plans import random_plan
from tests.engines.torch.loop.test_saving import planned
from tests.engines.torch.loop.test_steps import graph_of
from tests.engines.torch.test_experts import TYPES
from tests.engines.torch.test_measured import LLAMA, language_model
from tests.engines.torch.test_training import TOLERANCES, traced
from tests.models import h100

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("test_steps")]

ALL = "optimizer,parameters,activations"
STAGES = {"offload": ALL, "pp": 2, "micro_batch": 2}
SHARDS = {"offload": ALL, "target": "torch"}
WITH_A_MASTER_COPY = dict.fromkeys(TYPES, "float32") | {"optimizer_state": "float64"}


@pytest.mark.parametrize(
    "recipe",
    [
        STAGES | WITH_A_MASTER_COPY,
        SHARDS | {"tp": 2},
        {"offload": "optimizer", "zero": 1, "micro_batch": 1} | WITH_A_MASTER_COPY,
        {"offload": "optimizer", "zero": 2, "micro_batch": 1},
        {"offload": "optimizer", "zero": 0},
        {"offload": "optimizer", "zero": 1, "micro_batch": 1, "target": "torch"},
        {"offload": "optimizer,parameters", "zero": 1, "micro_batch": 1},
        {"offload": "activations", "cp": 2},
        {"offload": "parameters", "lora": 2},
        {"offload": ALL, "lora": 2, "micro_batch": 1},
        STAGES | {"zero": 1, "schedule": "zero-bubble"},
        STAGES | {"micro_batch": 1, "schedule": "dualpipe-v"},
    ],
    ids=str,
)
@pytest.mark.sample(0)
def test_three_steps_give_one_devices_weights(job, engine, tmp_path, recipe):
    engine("peft")
    plan = sp.estimate(graph_of(tmp_path, "llama"), h100(4), **TYPES | recipe)
    job.run("offloading.compare", plan, recipe.get("lora", 0))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample()
def test_a_random_plan_of_experts(job, tmp_path, seed):
    asked = {"pp": 1 + seed % 2, "mesh": (2,) * (2 - seed % 2), "schedules": True, **TYPES}
    graph = graph_of(tmp_path, "qwen3_moe")
    plan = random_plan(graph, h100(4), seed, offload=ALL, recompute="full", **asked)
    job.run("steps.compare", "qwen3_moe", plan)


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
@pytest.mark.sample()
def test_an_ordinary_loop(job, name):
    plan = random_plan(traced(name), h100(4), 0, recompute="full", **SHARDS)
    job.run("training.compare", name, plan, TOLERANCES[name])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("recipe", [SHARDS, STAGES], ids=str)
@pytest.mark.sample()
def test_a_compiled_module(job, tmp_path, recipe, backend):
    job.run("steps.compare_compiled", "llama", planned(tmp_path, recipe), backend)


@pytest.mark.sample()
def test_weights_load_save_and_resume(job, tmp_path):
    plans = [planned(tmp_path, each) for each in (STAGES, {"zero": 1}, SHARDS)]
    job.run("saving.load_and_save", "llama", plans[0], tmp_path)
    job.run("saving.resume", plans, tmp_path)


@pytest.mark.sample()
def test_trainer_gives_one_devices_model(job, tmp_path):
    plans = [planned(tmp_path, each) for each in (STAGES, SHARDS)]
    job.run("saving.compare_trainer", plans, False, tmp_path)


@pytest.mark.parametrize(
    ("recipe", "in_a_loop"),
    [
        ({"offload": ALL, "micro_batch": 2}, False),
        ({"offload": "optimizer", "zero": 1, "micro_batch": 1}, False),
        ({"offload": "optimizer", "zero": 2, "micro_batch": 1}, False),
        ({"offload": "parameters,activations", "lora": 8, "target": "torch"}, False),
        (STAGES, False),
        (SHARDS | {"micro_batch": 2}, True),
        ({"offload": "optimizer", "zero": 1, "micro_batch": 1, "target": "torch"}, True),
        ({"offload": "optimizer,parameters", "zero": 1, "micro_batch": 1}, False),
    ],
    ids=str,
)
@pytest.mark.sample(0)
def test_each_memory_and_the_link_hold_what_is_priced(
    fake_ranks, engine, tmp_path, recipe, in_a_loop
):
    from tests.engines.torch.jobs.offloading import measured, with_adapters

    engine("peft")
    config = LLAMA | {"num_hidden_layers": 2 * recipe.get("pp", 1), "vocab_size": 4000}
    module, graph = language_model(tmp_path, config, 16, 1024)
    module = with_adapters(module, r=recipe["lora"]) if "lora" in recipe else module
    plan = sp.estimate(graph, h100(4), **recipe)
    fake_ranks(4)
    device_bytes, host_bytes, copied_bytes = measured(plan, module, 16, 1024, in_a_loop)
    assert 0.8 < device_bytes / plan.peak_memory_bytes < 1.1
    assert 0.8 < 4 * host_bytes / plan.host_memory_bytes < 1.1
    seconds = transfer_seconds(h100(4), copied_bytes)
    assert seconds == pytest.approx(plan.seconds_by_kind["offloading"], rel=0.03)


@pytest.mark.sample()
def test_a_compiler_keeps_what_is_offloaded_in_main_memory(fake_ranks, tmp_path):
    from tests.engines.torch.jobs.offloading import kept_by_a_compiler

    module, graph = language_model(tmp_path, LLAMA | {"vocab_size": 16}, 16, 1024)
    plan = sp.estimate(graph, h100(4), compile=True, **SHARDS)
    fake_ranks(4)
    kept, input_bytes = kept_by_a_compiler(plan, module, 16, 1024), 4 * 1024 * 2048 * 2
    assert sum(x.is_cpu and x.nbytes == input_bytes for x in kept) == len(plan.recomputed) == 2
    # The last norm's input and the head's.
    assert sum(x.nbytes for x in kept if not x.is_cpu) < 2.1 * input_bytes


def test_a_cast_on_the_way_to_main_memory_goes_in_pieces(engine, monkeypatch):
    torch = engine("torch")
    from shardplan.engines.torch.shards import host

    elsewhere = torch.device("cpu", 0)  # which no tensor says that it is on
    monkeypatch.setattr(host, "HOST", elsewhere)
    monkeypatch.setattr(host, "this_device", lambda: elsewhere)
    monkeypatch.setattr(host, "PIECE_ELEMENTS", 4)
    x = torch.randn(3, 5).bfloat16()
    assert torch.equal(host.to_host(x, torch.float32), x.float())
