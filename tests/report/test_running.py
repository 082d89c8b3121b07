"""The summary says how to run a plan, and what it gains. What it says is followed here."""

import json
import re

import pytest

import shardplan as sp
from shardplan.units import show_seconds
from tests.models import chain, h100, llama

SERVED = {"decode": True, "context": 512}
IN_FP8 = {"precision": "fp8", "pp": 2}  # which to_torch lacks
WIDE = {"hidden_size": 2048, "intermediate_size": 8192}


def line(plan, label):
    found = re.search(rf"^{label} +(.*(?:\n +.*)*)", str(plan), re.MULTILINE)
    return found and " ".join(found[1].split())


@pytest.mark.parametrize(
    ("target", "job", "how"),
    [
        ("torch", {}, "sp.to_torch("),
        ("jax", {}, "sp.to_jax("),
        ("mindspore", {}, "sp.to_mindspore("),
        ("megatron", {}, "shardplan export PLAN --to megatron"),
        ("sglang", SERVED, "shardplan export PLAN --to sglang"),
    ],
)
def test_a_targets_plan_runs_on_its_target(tmp_path, target, job, how):
    graph = chain(2) if how.startswith("sp.") else llama(tmp_path)
    plan = sp.plan(graph, h100(2), target=target, **job)
    assert line(plan, "Run").startswith(how) and how in plan._repr_html_()


def test_layouts_that_an_engine_takes_get_its_call(tmp_path):
    plan = sp.plan(llama(tmp_path), h100(2), pp=1, cp=1, micro_batch=8)
    assert line(plan, "Run") == "torch.compile(sp.to_torch(plan, module))."
    said = line(sp.plan(llama(tmp_path), h100(2), pp=2, compile=False), "Run")
    assert said == "sp.to_torch(plan, module), and sp.forward_backward for each step."
    said = line(sp.plan(llama(tmp_path), h100(2), pp=1, tp_overlap=True), "Run")
    assert said.endswith("plan with --target torch, and without any --tp-overlap.")
    assert "sp.to_jax(" in line(sp.plan(chain(2), h100(2)), "Run")


@pytest.mark.parametrize(
    ("job", "engines"), [(IN_FP8, ("megatron",)), (SERVED, ("vllm", "sglang"))]
)
def test_other_plans_get_the_quickest_recipe_of_any_engine(tmp_path, job, engines):
    graph = llama(tmp_path)
    said = line(sp.plan(graph, h100(4), **job), "Run")
    own = {name: sp.plan(graph, h100(4), target=name, **job) for name in engines}
    seconds = {
        n: p.serving["token_seconds"] if p.serving else p.step_seconds for n, p in own.items()
    }
    name = min(own, key=seconds.get)
    assert f"{line(own[name], 'Recipe')}, takes {show_seconds(seconds[name])}" in said
    assert f"--to {name}," in said


def test_an_estimate_runs_only_where_its_recipe_can(tmp_path):
    graph = llama(tmp_path, num_key_value_heads=1)  # torchtitan can't split one KV head
    seconds = show_seconds(sp.estimate(graph, h100(2), tp=2, target="megatron").step_seconds)
    said = line(sp.estimate(graph, h100(2), tp=2), "Run")
    assert said.startswith(f"This recipe takes {seconds} a step on Megatron-LM")
    assert "doesn't fit" in line(sp.estimate(graph, h100(2), memory="1MiB"), "Run")


def test_the_advice_for_a_plan_that_nothing_runs_can_be_followed(tmp_path):
    plan = sp.plan(llama(tmp_path), h100(2), lora=8, weights="int8", pp=2)
    assert "--target torch, and without any --weights" in line(plan, "Run")
    again = sp.plan(llama(tmp_path), h100(2), lora=8, target="torch")
    assert line(again, "Run") == "sp.to_torch(plan, module)"


def test_a_time_limit_is_not_spent_twice(tmp_path, monkeypatch):
    plan = sp.plan(llama(tmp_path), sp.Cluster.preset("b200", 2), precision="mxfp8", time_limit=60)
    monkeypatch.delattr("shardplan.report.running.for_engine")
    assert "--to megatron or torchtitan looks" in line(plan, "Run")
    adapted = sp.plan(llama(tmp_path), h100(2), **IN_FP8, lora=8, time_limit=60)
    assert "export" not in line(adapted, "Run")  # both engines refuse adapters


def test_advice_names_the_flags_that_were_given(tmp_path):
    assert "without any --precision fp8," in line(
        sp.plan(chain(2), h100(2), precision="fp8"), "Run"
    )
    unsharded = sp.estimate(llama(tmp_path), h100(2), precision="fp8")
    assert "With --target megatron, an error says" in line(unsharded, "Run")
    with pytest.raises(sp.ShardplanError, match="--zero 1 or more"):
        sp.estimate(llama(tmp_path), h100(2), precision="fp8", target="megatron")
    older = sp.estimate(llama(tmp_path), h100(2), framework="nanotron")
    assert "at the prices of Nanotron" in line(older, "Run")


def test_the_gain_has_the_causes_that_an_estimate_of_the_recipe_shows(tmp_path):
    graph = llama(tmp_path, **WIDE)
    plan = sp.plan(graph, h100(4))
    recipe = sp.estimate(graph, h100(4), **plan.baselines["best recipe"]["recipe"])
    saved = {kind: recipe.seconds_by_kind[kind] - s for kind, s in plan.seconds_by_kind.items()}
    kind = max(saved.keys() - {"hidden_communication"}, key=saved.get)
    gain = f"{1 - plan.step_seconds / recipe.step_seconds:.1%} less time than the best recipe"
    gain += ", at these prices"
    cause = f"{kind.replace('optimizer', 'optimiser')} {show_seconds(saved[kind])} less"
    assert line(plan, "Gain").startswith(f"{gain}: {cause}")

    content = json.loads(plan.to_json())  # an older file has no parts of the recipe's time
    del content["baselines"]["best recipe"]["seconds_by_kind"]
    (tmp_path / "plan.json").write_text(json.dumps(content))
    assert line(sp.Plan.load(tmp_path / "plan.json"), "Gain") == f"{gain}."


def test_no_gain_is_said_plainly(tmp_path):
    assert line(sp.plan(llama(tmp_path), h100(1)), "Gain").startswith("None")
    assert line(sp.estimate(llama(tmp_path), h100(2)), "Gain") is None
