"""A device, a model or a type that a framework lacks is refused, with advice that works."""

from dataclasses import replace

import pytest

import shardplan as sp
from tests.models import LLAMA, h100, llama, saved

DECODE = {"decode": True, "context": 64}
JOBS = {"megatron": {}, "torchtitan": {}, "vllm": DECODE, "sglang": DECODE}
RUNS_ON = {
    "tpu-v5p": (),
    "ascend-910b": ("sglang",),
    "mi300x": ("torchtitan", "vllm", "sglang"),
    "a100": tuple(JOBS),
}


def refusal(export, plan, framework):
    return " ".join(export(plan, framework, 2).split())


@pytest.mark.parametrize("framework", JOBS)
@pytest.mark.parametrize("device", RUNS_ON)
def test_a_device_that_it_lacks_is_named(export, tmp_path, framework, device):
    cluster = sp.Cluster.preset(device, 1)
    priced = sp.estimate(llama(tmp_path), cluster, **JOBS[framework])
    if framework not in RUNS_ON[device]:
        error = refusal(export, priced, framework)
        assert repr(cluster.device.name) in error and "--cluster h100:1" in error
        priced = sp.estimate(llama(tmp_path), h100(1), **JOBS[framework])
    assert "Recipe: one device" in export(priced, framework)[1]


@pytest.mark.parametrize("name", ["custom device", "H100 of our own", "Output unit 3"])
def test_a_device_of_unknown_make_is_not_refused(export, tmp_path, name):
    """A cluster file that gives no FP8 rate doesn't say that there is none."""
    cluster = replace(h100(1), device=replace(h100(1).device, name=name, fp8_gain=1.0))
    export(sp.estimate(llama(tmp_path), cluster), "megatron")
    priced = sp.estimate(llama(tmp_path), cluster, weights="fp8", **DECODE)
    assert export(priced, "vllm")[0].options.quantization


def test_an_a100_stores_fp8_but_vllm_cant_quantise_for_it(export, tmp_path):
    def on_a100(model=(), **flags):
        graph = llama(tmp_path, **dict(model))
        return sp.estimate(graph, sp.Cluster.preset("a100", 1), **DECODE, **flags)

    assert "with --weights int8" in refusal(export, on_a100(weights="fp8"), "vllm")
    export(on_a100(weights="int8"), "vllm")
    export(on_a100(weights="fp8"), "sglang")
    export(on_a100({"quantization_config": {"quant_method": "fp8"}}), "vllm")


def test_sglang_lacks_a_format_on_amd(export, tmp_path):
    def stored(config):
        graph = llama(tmp_path, quantization_config=config)
        return sp.estimate(graph, sp.Cluster.preset("mi300x", 1), **DECODE)

    error = refusal(export, stored({"load_in_4bit": True}), "sglang")
    assert "no bitsandbytes on AMD GPUs; plan a checkpoint in another format" in error
    export(stored({"quant_method": "awq"}), "sglang")


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_a_model_that_torchtitan_lacks_goes_to_torch(export, command, tmp_path, model_type):
    graph = llama(tmp_path, model_type=model_type)
    error = refusal(export, sp.estimate(graph, h100(1)), "torchtitan")
    assert f"no model of type {model_type!r}" in error and "--target torch" in error
    sp.estimate(graph, h100(1), target="torch").save(tmp_path / "plan.json")
    assert command("export", tmp_path / "plan.json", "--to", "torch")[0] == 0


@pytest.mark.parametrize(
    ("framework", "model_type"), [("megatron", "gemma"), ("vllm", "gpt_neo"), ("sglang", "falcon")]
)
def test_a_model_that_it_lacks_is_named(export, tmp_path, framework, model_type):
    graph = llama(tmp_path)
    graph._config["model_type"] = model_type
    priced = sp.estimate(graph, h100(1), **JOBS[framework])
    assert f"no model of type {model_type!r}" in refusal(export, priced, framework)


@pytest.mark.engine
def test_a_classifier_is_no_language_model(export, engine, tmp_path):
    engine("transformers")
    graph = llama(tmp_path, batch=1, architectures=["LlamaForTokenClassification"])
    assert "runs causal language" in refusal(export, sp.estimate(graph, h100(1)), "megatron")


@pytest.mark.parametrize("framework", JOBS)
def test_a_graph_that_is_from_no_config_is_refused(export, tmp_path, framework):
    graph = llama(tmp_path)
    graph._config = None
    priced = sp.estimate(graph, h100(1), **JOBS[framework])
    assert "not from a config" in refusal(export, priced, framework)


SERVED = "--decode --context 64"


@pytest.mark.parametrize(
    ("framework", "flags", "advice", "followed"),
    [
        ("megatron", "--inference", "without --inference", ""),
        ("megatron", "--lora 8", "without --lora", ""),
        ("megatron", "--weights fp8", "without --weights", "--precision bf16-mixed"),
        ("megatron", "--optimizer sgd", "with --optimizer adamw", "--optimizer adamw"),
        ("megatron", "--freeze lm_head.*", "without --freeze", "--precision bf16-mixed"),
        ("megatron", "--optimizer-state bfloat16", "no other flag", "--precision fp16-mixed"),
        ("megatron", "--allow-uneven", "without --allow-uneven", ""),
        ("torchtitan", "--precision fp16", "--precision bf16-mixed", "--precision bf16-mixed"),
        ("vllm", "", "with --decode", SERVED),
        ("vllm", f"{SERVED} --weights float32", "no other", f"{SERVED} --precision bf16-mixed"),
        (
            "vllm",
            f"{SERVED} --compute fp8",
            "--weights fp8",
            f"{SERVED} --compute fp8 --weights fp8",
        ),
        ("sglang", f"{SERVED} --kv-cache float32", "in fp8 or", f"{SERVED} --kv-cache fp8"),
        (
            "sglang",
            f"{SERVED} --cluster a100:1 --weights fp8 --compute fp8",
            "without --compute fp8",
            f"{SERVED} --cluster a100:1 --weights fp8",
        ),
        (
            "sglang",
            f"{SERVED} --cluster 910b:1 --kv-cache fp8",
            "without --weights or --kv-cache",
            f"{SERVED} --cluster 910b:1 --precision bf16-mixed",
        ),
    ],
)
def test_a_refusals_advice_works(command, tmp_path, framework, flags, advice, followed):
    model, path = saved(tmp_path, LLAMA), tmp_path / "plan.json"

    def exported(words):
        cluster = [] if "--cluster" in words else ["--cluster", "h100:1"]
        assert command("estimate", model, *cluster, *words.split(), "--output", path)[0] == 0
        return command("export", path, "--to", framework)

    status, _, error = exported(flags)
    assert status == 2 and advice in " ".join(error.split())
    assert exported(followed)[0] == 0
