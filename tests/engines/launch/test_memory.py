"""Exported settings fit as the framework itself counts memory, against sums done by hand."""

import re

import pytest

import shardplan as sp
from shardplan.request.profiles import Profile
from tests.models import h100, llama

MIB, GIB = 2**20, 2**30
ENGINES = ("vllm", "sglang")
WIDE = {"hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 32}
# Two layers with 8 KV heads of 128: a token's keys and values take 8 KiB.
LONG = WIDE | {"num_key_value_heads": 8, "max_position_embeddings": 2**26}
TOKEN_BYTES = 2 * 2 * 8 * 128 * 2
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 4, "head_dim": 128}


def needed_bytes(verdict):
    number, unit = re.search(r"Predicted memory: ([\d.]+) (MiB|GiB)", verdict).groups()
    return float(number) * {"MiB": MIB, "GiB": GIB}[unit]


def advised(flag, error):
    return int(re.search(rf"with {flag} (\d+)", " ".join(error.split()))[1])


def serving(folder, batch, context, cluster=None, model=(), verb=sp.plan, **flags):
    graph = llama(folder, batch=batch, **LONG | dict(model))
    return verb(graph, cluster or h100(1), decode=True, context=context, **flags)


@pytest.mark.parametrize(
    ("framework", "flags", "bytes_per_parameter"),
    [
        # A float32 copy of the 16-bit gradients that a device updates
        ("megatron", {"zero": 0}, 4),
        ("megatron", {"zero": 1}, 4 / 4),
        ("megatron", {"zero": 3}, 4 / 4),
        ("megatron", {"zero": 1, "precision": "fp16"}, 4 / 4),
        ("megatron", {"zero": 1, "gradients": "float32"}, 0),
        # FSDP2 has 16 bytes in a shard, and 2 for each of whole weights and whole gradients
        ("torchtitan", {"zero": 0}, 16 - 16),
        ("torchtitan", {"zero": 1}, (4 + 16 / 4) - (4 + 12 / 4)),
        ("torchtitan", {"zero": 2}, (2 + 16 / 4) - (2 + 14 / 4)),
        ("torchtitan", {"zero": 3}, 16 / 4 - 16 / 4),
        ("torchtitan", {"zero": 1, "precision": "fp32"}, (8 + 16 / 4) - (8 + 8 / 4)),
        ("torchtitan", {"zero": 0, "pp": 2}, (20 - 16) / 2),
    ],
)
def test_the_optimisers_buffers_count(export, tmp_path, framework, flags, bytes_per_parameter):
    priced = sp.estimate(llama(tmp_path, seq=8, **WIDE), h100(4), framework=Profile(), **flags)
    added = needed_bytes(export(priced, framework)[1]) - priced.peak_memory_bytes
    if framework == "megatron" and bytes_per_parameter:  # its copy is made once the passes end
        added += sum(map(priced.memory_bytes_by_kind.get, ("activations", "temporaries")))
    assert added == pytest.approx(bytes_per_parameter * priced.parameter_count, abs=6 * MIB)


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_the_search_leaves_room_for_those_buffers(export, tmp_path, framework):
    graph, fixed = llama(tmp_path, **WIDE), {"dp": 4, "micro_batch": 2, "recompute": "none"}
    peak = sp.estimate(graph, h100(4), zero=1, **fixed).peak_memory_bytes
    plan = sp.plan(graph, h100(4), memory=peak, zero=1, **fixed)
    assert "with more --memory" in " ".join(export(plan, framework, 3).split())
    limit = peak + 4 * plan.parameter_count // 4
    assert export(plan.replan(memory=limit), framework)[0].recipe["zero"] == 1
    settings, verdict = export(sp.plan(graph, h100(4), memory=peak, **fixed), framework)
    assert settings.recipe["zero"] > 1 and needed_bytes(verdict) <= peak


def test_more_devices_make_room_for_megatrons_copy(export, tmp_path):
    graph = llama(tmp_path, **WIDE)
    limit = sp.estimate(graph, h100(1)).peak_memory_bytes
    assert "on more devices" in export(sp.plan(graph, h100(1), memory=limit), "megatron", 3)
    export(sp.plan(graph, h100(2), memory=limit, gap="10%"), "megatron")


def test_a_targets_own_buffers_are_not_the_frameworks(export, tmp_path):
    plain, eager = (
        sp.estimate(llama(tmp_path), h100(2), zero=1, target=each) for each in (None, "torch")
    )
    assert needed_bytes(export(eager, "megatron")[1]) == needed_bytes(export(plain, "megatron")[1])


@pytest.mark.parametrize(
    ("model", "layers", "devices"), [("llama3-70b", 80, 16), ("mixtral-8x7b", 32, 32)]
)
def test_megatrons_fsdp_never_builds_a_model_whole(export, model, layers, devices):
    priced = sp.estimate(sp.load(model, batch=devices), h100(devices), zero=3, recompute="full")
    assert 2 * priced.parameter_count > 80 * GIB  # more than one device holds
    settings, verdict = export(priced, "megatron", layers=layers)
    assert settings.options.init_model_with_meta_device and settings.options.grad_reduce_in_bf16
    at_the_update = (16 + 4) * priced.parameter_count / devices
    assert needed_bytes(verdict) == pytest.approx(
        max(at_the_update, priced.peak_memory_bytes), 0.01
    )


def test_llama_70b_in_fp8_leaves_vllm_no_room_on_one_h100(export):
    graph, job = sp.load("llama3-70b"), {"decode": True, "weights": "fp8"}
    priced = sp.estimate(graph, h100(1), context=26_000, **job)
    assert "doesn't fit vLLM" in export(priced, "vllm", layers=80)[1]
    plan = sp.plan(graph, h100(1), context=24_000, **job)  # just under the plan's own limit
    context = advised("--context", export(plan, "vllm", 3))
    server, _ = export(sp.plan(graph, h100(1), context=context, **job), "vllm", layers=80)
    # The MLP alone holds a gate, an up and their product for each token of a step.
    prompt = server.options.max_num_batched_tokens * 3 * 28672 * 2
    held = plan.memory_bytes_by_kind["weights"] + server.options.length * 80 * 2 * 1024 * 2
    assert GIB < server.options.fraction * 79.1 * GIB - held - prompt < 3 * GIB


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("devices", "flags"), [(1, {}), (2, {"dp": 2}), (2, {"pp": 2})])
@pytest.mark.sample(0, 3, 5)
def test_an_engine_holds_what_it_advises_and_no_more(export, tmp_path, engine, devices, flags):
    def at(batch, context=2**16):
        return serving(tmp_path, batch, context, h100(devices), **flags)

    planned = at(8).serving["largest_batch"]
    error = export(at(planned), engine, 3)
    batch = advised("--batch", error)
    assert f"under this recipe is {batch}." in export(at(batch), engine)[1]
    assert "doesn't fit" in export(at(batch + devices), engine, 3)
    export(at(planned, advised("--context", error)), engine)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.sample(0)
def test_the_search_passes_over_a_recipe_that_an_engine_cant_hold(export, tmp_path, engine):
    """Across a network two replicas are quickest, but each has all the weights."""
    model = {"vocab_size": 8, "hidden_size": 2**16, "intermediate_size": 2**15, "head_dim": 128}
    job = {"cluster": sp.Cluster.preset("h100", 2, per_node=1), "model": model, "pp": 1}
    replicas = serving(tmp_path, 512, 512, verb=sp.estimate, dp=2, **job)
    assert "Recipe: --dp 2" in export(serving(tmp_path, 512, 512, **job), engine)[1]
    plan = serving(tmp_path, 512, 512, memory=replicas.peak_memory_bytes, **job)
    assert plan.baselines["best recipe"]["recipe"]["dp"] == 2
    assert "Recipe: --tp 2" in export(plan, engine)[1]


@pytest.mark.parametrize("engine", ENGINES)
def test_one_whole_request_must_fit(export, tmp_path, engine):
    """The cache is planned at half the output, and the request ends with twice as much."""
    lengths = {"prompt_tokens": 8, "output_tokens": 80 * GIB // TOKEN_BYTES}
    plan = serving(tmp_path, 1, None, **lengths)
    assert plan.peak_memory_bytes < 42 * GIB and "on more devices" in export(plan, engine, 3)
    export(serving(tmp_path, 1, None, h100(2), **lengths), engine)


def test_only_vllm_frees_what_is_outside_a_window(export, tmp_path):
    model = {"model_type": "mistral", "sliding_window": 4096}
    priced = serving(tmp_path, 64, 2**16, model=model, verb=sp.estimate)
    weights = priced.memory_bytes_by_kind["weights"]
    sglang, vllm = (needed_bytes(export(priced, each)[1]) - weights for each in ("sglang", "vllm"))
    assert sglang == pytest.approx(64 * 2**16 * TOKEN_BYTES, rel=1e-3)
    assert 64 * 4096 * TOKEN_BYTES < vllm < sglang / 4


def test_vllm_profiles_its_sampler_and_its_experts(export, tmp_path):
    def besides_the_plan(batch, model):
        priced = serving(tmp_path, batch, 64, model=model, verb=sp.estimate)
        held = sum(priced.memory_bytes_by_kind[kind] for kind in ("weights", "kv_cache"))
        return needed_bytes(export(priced, "vllm")[1]) - held

    vocabulary = {"vocab_size": 2**17}
    assert besides_the_plan(2048, vocabulary) - besides_the_plan(1, vocabulary) > 2048 * 2**17 * 4
    narrow, wide = (besides_the_plan(1, MIXTURE | {"moe_intermediate_size": n}) for n in (8, 4096))
    # For each of a token's 4 choices, one workspace grows from the hidden size to a gate and an up.
    assert wide - narrow == pytest.approx(8192 * 4 * (2 * 4096 - 4096) * 2, rel=0.05)


@pytest.mark.parametrize(
    ("device", "devices", "reserved_mib"),
    [
        # Metadata, a chunk of prompts, 128 for each device, and the graphs of steps and prompts
        ("rtx4090", 1, 512 + 1.5 * 4096 + 128 + 2 * 8 + 8 * 50),
        ("h100", 8, 512 + 1.5 * 8192 + 8 * 128 + 2 * 8 + 8 * 58),
        ("b200", 1, 512 + 1.5 * 16384 + 128 + 2 * 8 + 8 * 74),
    ],
)
def test_sglang_keeps_what_its_own_rule_does(export, tmp_path, device, devices, reserved_mib):
    cluster = sp.Cluster.preset(device, devices)
    server, _ = export(serving(tmp_path, 8, 64, cluster, verb=sp.estimate, tp=devices), "sglang")
    own = 1 - reserved_mib * MIB / cluster.device.memory_bytes
    assert own - 0.001 < server.options.fraction <= own


@pytest.mark.parametrize("flags", [{"pp": "auto"}, {"pp": 3}])
@pytest.mark.sample()
def test_llama_70b_is_served_in_three_stages(export, flags):
    plan = sp.plan(sp.load("llama3-70b", batch=12), h100(3), decode=True, context=4096, **flags)
    for engine in ENGINES:
        server, _ = export(plan, engine, layers=80)
        assert (sorted(server.chunks), server.sequences) == ([26, 27, 27], 12)
