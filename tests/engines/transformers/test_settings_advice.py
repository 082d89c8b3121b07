"""Advice is held to its word: its flags, and its keys, each give the figures that it states."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from shardplan.api import planning
from shardplan.engines.transformers.settings import advice
from shardplan.engines.transformers.settings.advice import Adviser

AXOLOTL = {"base_model": "x/y", "sequence_len": 1024, "micro_batch_size": 4}
ZERO_3 = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}


def save(content, edits=None):
    for key, value in (edits or {}).items():
        *parents, last = key.split(".")
        inner = content
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
        if value is None:
            del inner[last]
    Path("own.yml").write_text(yaml.safe_dump(content))


@pytest.fixture
def followed(estimate, monkeypatch):
    """Gives the estimate for a file, after checking each way that it advises."""

    def run(content, *words):
        save(content)
        calls, estimated = [], planning._estimated
        monkeypatch.setattr(planning, "_estimated", lambda *a: calls.append(a) or estimated(*a))
        plan, _ = estimate("--settings=own.yml", *words)
        assert len(calls) <= 25
        monkeypatch.setattr(Adviser, "advice", lambda self: [])
        for way in plan["settings"]["advice"]:
            save(edited := yaml.safe_load(yaml.safe_dump(content)))
            by_flags, _ = estimate("--settings=own.yml", *words, *shlex.split(way["flags"]))
            for change in way["changes"]:
                save(edited, change["settings"]["own.yml"])
            by_keys, _ = estimate("--settings=own.yml", *words)
            for each in (by_flags, by_keys):
                assert each["step_seconds"] == change["step_seconds"]
                assert each["peak_memory_bytes"] <= change["memory_bytes"]
        return plan

    return run


def test_one_change_is_enough_where_it_is(followed):
    ways = followed(AXOLOTL, "--memory=100MiB")["settings"]["advice"]
    assert {"--micro-batch 1", "--fused-loss"} <= {way["flags"] for way in ways}
    assert all(len(way["changes"]) == 1 and way["changes"][0]["fits"] for way in ways)


def test_changes_are_combined_where_none_is_enough(followed):
    (way, *_) = followed(AXOLOTL, "--memory=18MiB")["settings"]["advice"]
    fits = [change["fits"] for change in way["changes"]]
    sizes = [change["memory_bytes"] for change in way["changes"]]
    assert len(fits) > 1 and fits[-1] and not any(fits[:-1]) and sizes == sorted(sizes)[::-1]


def test_a_way_has_no_change_that_it_fits_without(followed, estimate):
    words = "--memory=6MiB", "--seq=64", "--cluster=h100:1"
    for way in followed(AXOLOTL, *words)["settings"]["advice"]:
        save(AXOLOTL)
        flags = [change["flags"] for change in way["changes"]]
        for left_out in flags[:-1]:
            others = " ".join(each for each in flags if each != left_out)
            plan, _ = estimate("--settings=own.yml", *words, *shlex.split(others))
            assert plan["peak_memory_bytes"] > plan["memory_limit_bytes"]


def test_a_slow_run_is_told_what_to_turn_off(followed):
    slow = {"gradient_checkpointing": True, "deepspeed": {"zero_optimization": ZERO_3}}
    plan = followed(AXOLOTL | slow)
    best = plan["settings"]["advice"][0]
    assert "--recompute none" in best["flags"]
    assert best["changes"][-1]["step_seconds"] < 0.95 * plan["step_seconds"]


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("keys", "flag"),
    [
        ({"fsdp_version": 2, "fsdp_config": {"activation_checkpointing": True}}, "--backend ddp"),
        ({"fsdp": ["offload"], "fsdp_config": {"fsdp_offload_params": True}}, "--offload none"),
        ({"fsdp": ["full_shard"], "fsdp_config": {"fsdp_use_orig_params": True}}, "--backend ddp"),
        ({"deepspeed": {"zero_optimization": {"stage": 2, "cpu_offload": True}}}, "--offload none"),
        ({"gradient_checkpointing": "unsloth"}, "--offload none"),
        ({"batch_size": 2}, "--micro-batch 2"),
    ],
)
def test_advice_leaves_no_key_that_undoes_it(followed, monkeypatch, keys, flag):
    monkeypatch.setattr(advice, "LEAST_TIME_SAVED", -1)  # so that each change is followed
    monkeypatch.setattr(advice, "_MOST_WAYS", 9)
    sizes = {"sequence_len": 64, "micro_batch_size": 1}
    ways = followed(AXOLOTL | sizes | keys)["settings"]["advice"]
    assert any(flag in way["flags"] for way in ways)


QLORA = AXOLOTL | {"adapter": "qlora", "lora_r": 1, "micro_batch_size": 1, "sequence_len": 8}
LAZY = {"zero_stage": 3, "zero3_init_flag": False}
SMALL_BUFFERS = {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 0}


@pytest.fixture
def deep(model):
    """The model, with enough layers that loading it whole takes more than a step."""
    config = json.loads(Path(model).read_text()) | {"num_hidden_layers": 6, "vocab_size": 64}
    Path(model).write_text(json.dumps(config))


@pytest.mark.sample()
@pytest.mark.usefixtures("deep")
def test_a_run_that_cannot_load_is_given_the_key_that_shards_it(followed):
    content = QLORA | {"fsdp_config": {"cpu_ram_efficient_loading": True}}
    plan = followed(content, "--cluster=h100:16", "--memory=400KiB", "--recompute=full")
    (change,) = plan["settings"]["advice"][0]["changes"]
    assert change["fits"] and change["settings"] == {
        "own.yml": {"qlora_sharded_model_loading": True}
    }


@pytest.mark.usefixtures("deep")
def test_zero_3_is_told_to_shard_as_it_loads(followed, monkeypatch):
    monkeypatch.setattr(advice, "_MOST_ESTIMATES", 1)
    Path("zero.json").write_text(json.dumps({"zero_optimization": SMALL_BUFFERS}))
    content = {"distributed_type": "DEEPSPEED", "deepspeed_config": LAZY}
    sizes = "--cluster=h100:16", "--memory=1MiB", "--seq=8", "--micro-batch=1", "--lora=1"
    plan = followed(content, "--settings=zero.json", *sizes)
    (change,) = plan["settings"]["advice"][0]["changes"]
    assert change["fits"] and change["settings"]["own.yml"] == {
        "deepspeed_config.zero3_init_flag": True
    }


@pytest.mark.usefixtures("deep")
def test_more_devices_are_no_remedy_for_loading(command, model, monkeypatch):
    limits = model, "--cluster=h100:16", "--memory=400KiB"
    save(QLORA | {"fsdp_version": 2, "fsdp_config": {"activation_checkpointing": True}})
    monkeypatch.setattr(advice, "_MOST_ESTIMATES", 1)
    _, output, _ = command("estimate", *limits, "--host-memory=1KiB", "--settings=own.yml")
    flags = "--target=transformers --backend=fsdp2 --lora=1 --weights=nf4 --batch=16 --seq=8"
    flags += " --recompute=full --offload=optimizer,parameters"
    _, _, errors = command("plan", *limits, *flags.split())
    for text in (" ".join(output.split()), " ".join(errors.split())):
        assert "devices with more memory" in text
        assert "more devices" not in text and "shorter --seq" not in text


@pytest.mark.sample()
def test_it_says_so_when_nothing_fits(command, model):
    save(AXOLOTL)
    _, output, _ = command(
        "estimate", model, "--cluster=h100:2", "--memory=1MiB", "--settings=own.yml"
    )
    assert "No change that was tried makes it fit" in output


def test_the_summary_names_keys_flags_and_changed_maths(command, model):
    Path("launch.yml").write_text("distributed_type: 'NO'\nmixed_precision: bf16\n")
    limits = "--cluster=h100:1", "--memory=4MiB", "--host-memory=1MiB", "--seq=8"
    _, output, _ = command("estimate", model, *limits, "--settings=launch.yml")
    advice = " ".join(output.split())
    assert "--lora 16" in advice and "LoraConfig.r: 16" in advice
    assert "changes the maths: only adapters are trained" in advice
