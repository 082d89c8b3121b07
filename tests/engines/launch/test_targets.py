"""An engine that is launched with a recipe, as the target of a plan or an estimate."""

import json
import pickle
import re

import pytest

import shardplan as sp
from shardplan.units import show_bytes, show_seconds
from tests.models import chain, h100, llama

WIDE = {"hidden_size": 4096, "intermediate_size": 16384, "num_key_value_heads": 1}
WIDER = WIDE | {"hidden_size": 8192, "intermediate_size": 32768}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
JOBS = {"megatron": {}, "torchtitan": {}}
JOBS |= {name: {"decode": True, "context": 512} for name in ("vllm", "sglang")}


@pytest.mark.parametrize("target", ["megatron", "torchtitan"])
def test_its_plan_is_the_quickest_recipe_that_it_accepts(tmp_path, target):
    graph, cluster = llama(tmp_path, batch=2, **WIDE), h100(2)
    recipes = [{axis: 2, "zero": zero} for axis in ("dp", "cp") for zero in range(4)]
    recipes += [{"pp": 2, "virtual_stages": chunks} for chunks in (1, 2)]
    recipes += [{"pp": 2, "virtual_stages": chunks, "schedule": "zero-bubble"} for chunks in (1, 2)]
    recipes += [{"pp": 2, "micro_batch": 2}, {"tp": 2}, {"tp": 2, "sequence_parallel": False}]
    accepted, refused = [], []
    for recipe in recipes:
        try:
            accepted.append(sp.estimate(graph, cluster, target=target, **recipe).step_seconds)
        except sp.ShardplanError as error:
            assert "can't express" in str(error) or "no zero-bubble schedule" in str(error)
            refused.append(recipe)
    assert ({"tp": 2} in refused) == (target == "torchtitan")  # it has one KV head
    plan = sp.plan(graph, cluster, target=target, gap=0)
    assert plan.step_seconds == pytest.approx(min(accepted))
    assert plan.unrestricted_step_seconds <= plan.lower_bound_seconds <= plan.step_seconds
    fitting = [each["step_seconds"] for each in plan.baselines.values() if each["fits"]]
    assert min(fitting) == plan.step_seconds


@pytest.mark.parametrize("model", [{}, MIXTURE], ids=["dense", "experts"])
@pytest.mark.parametrize("target", JOBS)
@pytest.mark.sample(0, 3, 4, 7)
def test_an_export_writes_the_plan_with_its_own_figures(export, tmp_path, target, model):
    plan = sp.plan(llama(tmp_path, **model), h100(4), target=target.upper(), **JOBS[target])
    _, verdict = export(plan, target)
    seconds = plan.serving["token_seconds"] if plan.serving else plan.step_seconds
    assert plan.target == target and f"{show_seconds(seconds)}. This is the plan's own" in verdict
    if plan.serving:
        assert f"under this recipe is {plan.serving['largest_batch']:,}." in verdict
    else:
        assert f"memory: {show_bytes(plan.peak_memory_bytes)} of" in verdict
    assert sp.Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    assert "no plan searched can beat" in str(plan) and "Ruled out" in str(plan.explain("lm_head"))


@pytest.mark.parametrize("target", JOBS)
def test_any_plan_is_exported_as_its_targets_plan(tmp_path, target):
    graph = llama(tmp_path)
    free, held = (sp.plan(graph, h100(2), target=each, **JOBS[target]) for each in (None, target))
    assert free.export(target).partition("\n\n")[2] == held.export(target).partition("\n\n")[2]


def test_a_recipe_is_found_that_is_quickest_without_sequence_parallelism(tmp_path):
    graph = llama(tmp_path, batch=2, seq=1024, **WIDER)
    plan = sp.plan(graph, h100(2), target="megatron", gap=0)
    whole = sp.estimate(graph, h100(2), target="megatron", tp=2, sequence_parallel=False)
    assert plan.recipe == whole.recipe and plan.step_seconds == whole.step_seconds


def test_a_plan_for_one_engine_is_searched_again_for_another(export, tmp_path):
    plan = sp.plan(llama(tmp_path, batch=2, seq=256, **WIDER), h100(2), target="megatron")
    assert (plan.recipe["tp"], export(plan, "torchtitan")[0].recipe["tp"]) == (2, 1)


@pytest.mark.parametrize("target", ["megatron", "torch", "jax"])
def test_a_framework_gives_the_prices_under_any_target(tmp_path, target):
    """LLM Foundry's loop alone takes 55 ms a step."""
    graph = llama(tmp_path)
    own, other = (
        sp.estimate(graph, h100(2), target=target, framework=name) for name in (None, "llm-foundry")
    )
    assert own.step_seconds < 0.01 < 0.055 < other.step_seconds and other.target == target
    assert "LLM Foundry" in str(other)


def test_what_ifs_keep_to_its_recipes(tmp_path):
    graph = llama(tmp_path, seq=2048)
    plan = sp.plan(graph, h100(2), target="megatron")
    limit = int(plan.peak_memory_bytes * 0.8)
    fresh = sp.plan(graph, h100(2), target="megatron", memory=limit)
    assert plan.replan(memory=limit).recipe == fresh.recipe != plan.recipe
    rows = list(plan.sweep(memory=[limit, 1000]))
    assert rows[0]["step_seconds"] == fresh.step_seconds and "doesn't fit" in rows[1]["note"]


def test_a_refusal_gives_about_the_least_memory_that_would_do(tmp_path):
    graph = llama(tmp_path)
    with pytest.raises(sp.NoPlanFitsError, match="doesn't fit Megatron") as refusal:
        sp.plan(graph, h100(2), target="megatron", memory="5MiB")
    least = refusal.value.least_memory_bytes
    assert sp.plan(graph, h100(2), target="megatron", memory=least).fits
    with pytest.raises(sp.NoPlanFitsError):
        sp.plan(graph, h100(2), target="megatron", memory=int(least * 0.97))


def test_an_estimate_fits_only_if_the_engine_holds_it():
    """Its tensors fit on one H100, but vLLM also needs room for a step of prompts."""
    asked = {"decode": True, "context": 2048, "weights": "fp8"}
    graph = sp.load("llama3-70b", batch=8)
    assert sp.estimate(graph, h100(1), **asked).fits
    held = sp.estimate(graph, h100(1), target="vllm", **asked)
    assert not held.fits and "Doesn't fit: by its own budget" in str(held)


def test_ctrl_c_returns_a_recipe_that_it_holds(tmp_path):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    graph = llama(tmp_path)
    stopped = sp.plan(graph, h100(4), target="torchtitan", progress=interrupt)
    best = sp.plan(graph, h100(4), target="torchtitan")
    assert stopped.stopped_early and stopped.fits and "planned(" in stopped.export("torchtitan")
    assert stopped.lower_bound_seconds <= best.step_seconds <= stopped.step_seconds


@pytest.mark.parametrize("call", [sp.plan, sp.estimate])
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("vllm", {}, "plan again with --decode, or export to megatron or torchtitan"),
        ("megatron", {"decode": True, "context": 64}, "vllm or sglang"),
        ("torchtitan", {"lora": 4}, "without --lora"),
        ("megatron", {"allow_uneven": True}, "without --allow-uneven"),
        ("megatorn", {}, "did you mean megatron"),
    ],
)
def test_a_job_that_it_lacks_is_refused(tmp_path, call, target, options, message):
    with pytest.raises(sp.ShardplanError, match=re.escape(message)):
        call(llama(tmp_path), h100(2), target=target, **options)


def test_a_graph_that_is_no_language_model_is_refused():
    with pytest.raises(sp.ShardplanError, match=r"for a language model.*--target torch"):
        sp.plan(chain(2), h100(2), target="megatron")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "doesn't divide the 4 devices; the nearest that work"),
        ({"ep": 2}, "no experts to split"),
        ({"recompute": "selective"}, "can't recompute a dense MLP"),
        ({"pins": {"model.layers.0.mlp.up_proj": [[1, 1, 4], [1, 4]]}}, "pins and flags"),
    ],
)
def test_flags_that_allow_no_recipe_are_bad_input_and_not_a_lack_of_memory(
    tmp_path, options, message
):
    with pytest.raises(sp.ShardplanError, match=message) as refusal:
        sp.plan(llama(tmp_path), h100(4), target="megatron", **options)
    assert not isinstance(refusal.value, sp.NoPlanFitsError)


def test_a_pin_added_or_removed_searches_the_mesh_again(tmp_path):
    graph, pins = llama(tmp_path), {"model.layers.*.mlp.up_proj": [[2, 1, 1], [2, 1]]}
    plain, pinned = (sp.plan(graph, h100(4), target="megatron", pins=p) for p in ({}, pins))
    assert plain.replan(pins=pins).recipe == pinned.recipe != plain.recipe
    assert pinned.replan(pins=dict.fromkeys(pins)).recipe == plain.recipe


@pytest.mark.parametrize("edit", [{"zero": 7}, {"recompute": "full"}, {"dp": 1, "tp": 4}, "vllm"])
def test_an_edited_recipe_or_target_is_refused(tmp_path, edit):
    content = json.loads(sp.plan(llama(tmp_path), h100(4), target="megatron", pp=1).to_json())
    if edit == "vllm":
        content["private"]["request"]["target"] = edit
    else:
        content["recipe"] |= edit
    (tmp_path / "plan.json").write_text(json.dumps(content))
    with pytest.raises(sp.ShardplanError, match="damaged"):
        sp.Plan.load(tmp_path / "plan.json")


def test_ctrl_c_keeps_the_plan_of_fewer_replicas(tmp_path):
    searches = []

    def interrupt(done, total):
        searches.extend([total] if done == 0 else [])
        if len(searches) == 2:
            raise KeyboardInterrupt

    asked = {"target": "vllm", "decode": True, "prompt_tokens": 64, "output_tokens": 16}
    stopped = sp.plan(llama(tmp_path), h100(4), progress=interrupt, **asked)
    best = sp.plan(llama(tmp_path), h100(4), target="vllm", decode=True, context=72)
    assert stopped.stopped_early and stopped.recipe["dp"] == 1
    assert stopped.lower_bound_seconds <= best.step_seconds


def test_ctrl_c_among_the_baselines_leaves_them_untried(tmp_path, monkeypatch):
    def interrupt(family, request):
        raise KeyboardInterrupt

    best = sp.plan(llama(tmp_path), h100(2), target="megatron")
    monkeypatch.setattr("shardplan.search.baselines.Baseline.suits", interrupt)
    stopped = sp.plan(llama(tmp_path), h100(2), target="megatron")
    assert (stopped.recipe, stopped.gap, stopped.stopped_early) == (best.recipe, best.gap, True)
    assert "not tried" in str(stopped) and stopped.unrestricted_step_seconds is None


@pytest.mark.parametrize("model", [{}, MIXTURE], ids=["dense", "experts"])
def test_an_explanation_offers_only_what_the_recipe_allows(tmp_path, model):
    plan = sp.plan(llama(tmp_path, **model), h100(4), target="vllm", tp=2, **JOBS["vllm"])
    for name in plan.operators:
        assert "quicker" not in str(plan.explain(name))
