"""Launch settings, read back, are the recipe whose price they state."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest

import shardplan as sp
from shardplan.engines.registry import find_engine
from shardplan.units import show_seconds
from tests.models import chain, h100, llama

FRAMEWORKS = ("megatron", "torchtitan")
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        ({}, {"dp": 4, "zero": 0, "micro_batch": 1}),
        ({}, {"dp": 2, "tp": 2, "zero": 3, "recompute": "full", "sequence_parallel": False}),
        ({}, {"dp": 2, "cp": 2, "zero": 2, "recompute": "selective"}),
        (MIXTURE, {"dp": 4, "ep": 2, "zero": 1}),
    ],
)
def test_an_estimate_gives_its_own_recipe(export, tmp_path, model, recipe):
    graph = llama(tmp_path, **model)
    priced = sp.estimate(graph, h100(4), **recipe)
    whole = priced.recipe | {"micro_batch": recipe.get("micro_batch", 8 // recipe["dp"])}
    for framework in FRAMEWORKS:
        settings, verdict = export(priced, framework)
        assert (settings.recipe, settings.batch, settings.seq) == (whole, 8, 128)
        at_its_prices = sp.estimate(graph, h100(4), target=framework, **recipe)
        assert show_seconds(at_its_prices.step_seconds) in verdict
        assert "at this engine's prices" in verdict
        is_loose = framework == "megatron" and whole["recompute"] == "selective"
        assert ("keeps more than was priced" in verdict) == is_loose


@pytest.mark.parametrize(("layers", "pp", "chunks"), [(4, 2, 2), (5, 2, 1), (13, 4, 2), (2, 4, 1)])
def test_each_stage_gets_the_layers_that_it_was_priced_with(export, tmp_path, layers, pp, chunks):
    graph = llama(tmp_path, num_hidden_layers=layers)
    priced = sp.estimate(graph, h100(pp), pp=pp, virtual_stages=chunks)
    for framework in FRAMEWORKS:
        settings, _ = export(priced, framework, layers=layers)
        owners = [at % pp for at, count in enumerate(settings.chunks) for _ in range(count)]
        stages = [[n for n in range(layers) if owners[n] == stage] for stage in range(pp)]
        names = [[f"model.layers.{n}" for n in stage] for stage in stages]
        assert names == [stage["layers"] for stage in priced.pipeline]
        assert settings.recipe == priced.recipe


def test_a_plan_gives_the_quickest_recipe_that_a_framework_has(export, tmp_path):
    """Wide layers and few tokens favour --tp, which one KV head rules out for torchtitan."""
    wide = {"hidden_size": 8192, "intermediate_size": 32768, "num_key_value_heads": 1}
    graph, cluster = llama(tmp_path, batch=2, seq=256, **wide), h100(2)
    plan = sp.plan(graph, cluster, recompute="none", gap=0)
    recipes = [{axis: 2, "zero": zero} for axis in ("dp", "cp") for zero in range(4)]
    recipes += [{"pp": 2, "virtual_stages": chunks} for chunks in (1, 2)]
    recipes += [{"pp": 2, "virtual_stages": chunks, "schedule": "zero-bubble"} for chunks in (1, 2)]
    recipes += [{"tp": 2}, {"tp": 2, "sequence_parallel": False}]
    for framework in FRAMEWORKS:
        price = partial(sp.estimate, graph, cluster, framework=find_engine(framework).profile)
        seconds = [price(**each).step_seconds for each in recipes]
        assert min(seconds[-2:]) < 0.95 * min(seconds[:-2])
        best = min(seconds if framework == "megatron" else seconds[:-2])
        settings, verdict = export(plan, framework)
        assert price(**settings.recipe).step_seconds == pytest.approx(best)
        slower = best / plan.step_seconds - 1
        assert f"{show_seconds(best)}, {slower:.1%} slower than the free plan's" in verdict


def test_settings_stay_within_the_plans_memory_or_there_are_none(export, tmp_path):
    graph, cluster = llama(tmp_path, seq=2048), h100(2)
    fixed = {"dp": 2, "micro_batch": 4, "zero": 3}
    modes = ("selective", "full")
    peaks = {m: sp.estimate(graph, cluster, recompute=m, **fixed).peak_memory_bytes for m in modes}
    plan = sp.plan(graph, cluster, memory=peaks["selective"], **fixed)
    assert export(plan, "torchtitan")[0].recipe["recompute"] == "selective"
    assert export(plan, "megatron")[0].recipe["recompute"] == "full"


def test_no_recipe_that_fits_is_status_3(export, tmp_path):
    """A free plan takes the loss in chunks, which no recipe does."""
    graph, cluster = llama(tmp_path, batch=1, seq=8192, vocab_size=65536), h100(1)
    least = sp.estimate(graph, cluster, recompute="full").peak_memory_bytes
    plan = sp.plan(graph, cluster, memory=least // 2)
    for framework in FRAMEWORKS:
        assert re.search(r"no recipe that .* can express fits in", export(plan, framework, 3))


def test_a_request_that_allows_no_recipe_says_why(export, tmp_path):
    graph = llama(tmp_path, num_key_value_heads=1)
    error = export(sp.plan(graph, h100(2), tp=2, recompute="none"), "torchtitan", 3)
    assert "needs --tp to divide the 1 KV heads" in error and "fewer pins or flags" in error
    export(sp.plan(graph, h100(2), recompute="none"), "torchtitan")


@pytest.mark.parametrize(
    ("framework", "model", "arguments", "reason"),
    [
        ("megatron", {}, {"pp": 2, "zero": 3}, "Megatron-FSDP"),
        ("megatron", {"seq": 6}, {"cp": 2}, "2 x --cp to divide the sequence of 6"),
        ("megatron", MIXTURE, {"tp": 2, "sequence_parallel": False}, "needs sequence parallelism"),
        ("megatron", {}, {"precision": "bf16-pure"}, "--precision bf16-mixed"),
        ("megatron", {}, {"inference": True}, "without --inference"),
        ("megatron", {}, {"freeze": "lm_head.*"}, "train every parameter"),
        ("megatron", {}, {"decode": True, "context": 8}, "export it to vllm or sglang"),
        ("megatron", {}, {"lora": 8}, "no settings for adapters"),
        ("torchtitan", {}, {"compute": "fp8"}, "FP8 only up to release 0.3"),
        ("torchtitan", {}, {"weights": "fp8"}, "no settings for quantised types"),
        ("megatron", {}, {"allow_uneven": True}, "without --allow-uneven"),
        ("torchtitan", {}, {"tp": 4}, "divide the 2 KV heads"),
        ("torchtitan", {"vocab_size": 511}, {"tp": 2}, "the vocabulary of 511"),
        ("torchtitan", MIXTURE, {"tp": 2}, "never splits an expert"),
        ("torchtitan", {"tie_word_embeddings": True}, {"pp": 2}, "can't tie"),
        ("torchtitan", {}, {"pp": 2, "micro_batch": 4}, "as many micro-batches as stages"),
        ("torchtitan", {}, {"pp": 2, "zero": 3}, "as ZeRO-1 does"),
        ("torchtitan", {}, {"zero": 2, "micro_batch": 1}, "unlike ZeRO-2"),
        ("torchtitan", {}, {"cp": 2}, "need --zero 1 or more"),
        ("torchtitan", {}, {"precision": "fp16"}, "bfloat16 or float32"),
        ("torchtitan", {}, {"optimizer": "sgd"}, "Adam and AdamW"),
    ],
)
def test_an_estimate_that_it_lacks_is_refused(
    export, tmp_path, framework, model, arguments, reason
):
    priced = sp.estimate(llama(tmp_path, **model), h100(4), **arguments)
    assert reason in export(priced, framework, 2)


def test_the_types_are_the_plans(export, tmp_path):
    priced = sp.estimate(llama(tmp_path), h100(2), zero=3, gradients="float32")
    given = export(priced, "megatron")[0].options
    assert given.bf16 and not given.grad_reduce_in_bf16
    assert given.megatron_fsdp_main_grads_dtype == "fp32"
    given = export(priced, "torchtitan")[0].options.training
    types = (given.dtype, given.mixed_precision_param, given.mixed_precision_reduce)
    assert types == ("float32", "bfloat16", "float32")


def test_a_method_of_attention_that_it_lacks_is_named(export, tmp_path):
    graph = llama(tmp_path, batch=1, seq=65536, num_key_value_heads=1, num_attention_heads=1)
    priced = sp.estimate(graph, h100(2), cp=2, zero=1)
    assert priced.operators["model.layers.0.self_attn"]["context_parallel"] == ["ring"]
    settings, verdict = export(priced, "megatron")
    assert settings.options.cp_comm_type == "p2p" and "lacks" not in verdict
    assert "priced as ring, which torchtitan" in export(priced, "torchtitan")[1]


def test_an_estimate_that_does_not_fit_says_so(export, tmp_path):
    priced = sp.estimate(llama(tmp_path), h100(1), memory="1MiB")
    assert "doesn't fit" in export(priced, "megatron")[1]


def test_other_graphs_and_damaged_recipes_are_refused(export, tmp_path):
    assert "for a language model" in export(sp.plan(chain(2), h100(1)), "megatron", 2)
    priced = sp.estimate(llama(tmp_path), h100(2))
    priced.recipe["dp"] = 0
    assert "damaged" in export(priced, "megatron", 2)


def test_names_stay_text(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "coding: rot13\necho a > made\rraise SystemExit $(echo a > made) '''\\"
    graph, cluster = llama(tmp_path), h100(1)
    graph.name = name
    priced = sp.estimate(graph, replace(cluster, device=replace(cluster.device, name=name)))
    for framework in FRAMEWORKS:
        export(priced, framework)
        assert (tmp_path / framework).read_text().count(json.dumps(name)) == 2
    assert not (tmp_path / "made").exists()
