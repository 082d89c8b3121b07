"""A serving engine's options, read back, split a decoding step as the price that they state."""

import json
import math

import pytest

import shardplan as sp
from shardplan.units import show_seconds
from tests.models import h100, llama

ENGINES = ("vllm", "sglang")
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MIXTURE |= {"moe_intermediate_size": 256}
LATENT = MIXTURE | {"model_type": "deepseek_v3", "first_k_dense_replace": 1}
LATENT |= {"num_key_value_heads": 8}
AWQ = {"quantization_config": {"quant_method": "awq"}}
# Only the queries' latent, which engines never split, has fewer than four groups.
GROUPS = {"intermediate_size": 512, "moe_intermediate_size": 512, "q_lora_rank": 128}
ATTENTION, EXPERTS = "model.layers.1.self_attn", "model.layers.1.mlp.experts"


def decoded(folder, devices, model=(), **flags):
    flags = {"decode": True, "context": 512} | flags
    return sp.estimate(llama(folder, **dict(model)), h100(devices), **flags)


def ways(plan, operator, *roles):
    own = list(zip(plan.mesh, plan.operators[operator]["roles"], strict=True))
    return tuple(math.prod(size for size, each in own if each == role) for role in roles)


@pytest.mark.parametrize(
    ("engines", "model", "recipe", "servers"),
    [
        (ENGINES, {}, {"dp": 2, "tp": 2}, 1),
        (ENGINES, {}, {"tp": 4}, 1),  # each KV head twice
        (ENGINES, LATENT, {"tp": 2, "cp": 2}, 1),
        (ENGINES, LATENT, {"dp": 4, "ep": 2}, 2),
        (ENGINES, LATENT | AWQ | GROUPS, {"tp": 4}, 1),
        (["vllm"], {}, {"tp": 2, "cp": 2}, 1),
        (["vllm"], MIXTURE, {"dp": 2, "tp": 2}, 2),  # one server would slice experts 4 ways
        (["sglang"], MIXTURE, {"dp": 2, "tp": 2}, 1),
        (["sglang"], MIXTURE, {"dp": 2, "ep": 2, "tp": 2}, 1),
    ],
)
def test_servers_split_as_an_estimate_does(export, tmp_path, engines, model, recipe, servers):
    priced = decoded(tmp_path, 4, model, **recipe)
    for engine in engines:
        server, verdict = export(priced, engine)
        assert (server.devices * servers, server.sequences * servers) == (4, 8)
        batch, *others = server.attention
        assert (batch * servers, *others) == ways(priced, ATTENTION, "batch", "heads", "sequence")
        assert not model or server.experts == ways(priced, EXPERTS, "expert", "features")
        assert (f"Start {servers} such servers" in verdict) == (servers > 1)
        assert show_seconds(priced.serving["token_seconds"]) in verdict


@pytest.mark.parametrize("engine", ENGINES)
def test_stages_get_the_layers_that_they_were_priced_with(export, tmp_path, engine):
    priced = decoded(tmp_path, 4, {"num_hidden_layers": 6}, pp=4, micro_batch=2)
    server, verdict = export(priced, engine, layers=6)
    assert server.chunks == [len(stage["layers"]) for stage in priced.pipeline]
    assert server.sequences == 8 and "in flight" not in verdict
    finer = decoded(tmp_path, 2, pp=2, micro_batch=1)
    assert "not the 8 micro-batches" in export(finer, engine)[1]


@pytest.mark.parametrize("engine", ENGINES)
def test_only_a_replica_spans_nodes(export, tmp_path, engine):
    server, verdict = export(decoded(tmp_path, 16, tp=2), engine)
    assert (server.devices, server.options.nnodes) == (8, 1) and "Start 2 such" in verdict
    server, verdict = export(decoded(tmp_path, 16, {"num_attention_heads": 16}, tp=16), engine)
    assert (server.devices, server.options.nnodes) == (16, 2) and "--node-rank" in verdict
    rack = sp.Cluster.preset("gb200", 8)  # one NVLink domain, but two hosts
    priced = sp.estimate(llama(tmp_path), rack, tp=8, decode=True, context=64)
    assert export(priced, engine)[0].options.nnodes == 2
    odd = {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 192, "batch": 24}
    odd["vocab_size"] = 768
    assert "3 devices evenly on nodes of 8" in export(decoded(tmp_path, 24, odd, tp=3), engine, 2)


def test_a_plan_gives_the_quickest_recipe_that_an_engine_has(export, tmp_path):
    """One long sequence favours --cp, which SGLang lacks for this attention."""
    graph, cluster = llama(tmp_path, batch=1, max_position_embeddings=2**23), h100(4)
    job = {"decode": True, "context": 2**23, "pp": 1}
    plan = sp.plan(graph, cluster, gap=0, **job)
    split, repeated = (sp.estimate(graph, cluster, tp=tp, cp=4 // tp, **job) for tp in (2, 4))
    assert split.step_seconds < 0.9 * repeated.step_seconds
    for engine, best in zip(ENGINES, (split, repeated), strict=True):
        server, verdict = export(plan, engine)
        assert server.attention == (1, best.recipe["tp"], best.recipe["cp"])
        own, free = (each.serving["token_seconds"] for each in (best, plan))
        assert f"{show_seconds(own)}, {own / free - 1:.1%} slower than the free" in verdict


def test_prompts_count_in_the_choice_of_a_recipe(export, tmp_path):
    graph = llama(tmp_path, hidden_size=4096, intermediate_size=8192, max_position_embeddings=2**14)
    job = {"decode": True, "prompt_tokens": 8000, "output_tokens": 8}
    one, two = (sp.estimate(graph, h100(2), dp=dp, tp=2 // dp, **job).serving for dp in (1, 2))
    assert one["token_seconds"] < two["token_seconds"]
    assert one["shared_token_seconds"] > two["shared_token_seconds"]
    assert "Recipe: --dp 2" in export(sp.plan(graph, h100(2), **job), "vllm")[1]


@pytest.mark.parametrize("engine", ENGINES)
def test_experts_stay_whole_where_slices_would_cut_their_groups(export, tmp_path, engine):
    graph = llama(tmp_path, batch=1, **MIXTURE | AWQ | {"moe_intermediate_size": 128})
    plan = sp.plan(graph, h100(2), decode=True, context=64, pp=1)
    server, verdict = export(plan, engine)
    assert (server.attention, server.experts) == ((1, 2, 1), (2, 1)) and "expert whole" in verdict
    fixed = sp.plan(graph, h100(2), decode=True, context=64, ep=1, pp=1)
    assert "without cutting a quantisation group" in export(fixed, engine, 3)


@pytest.mark.parametrize("engine", ENGINES)
def test_experts_are_sliced_beside_attention_that_splits_the_batch(export, tmp_path, engine):
    """Two copies of the experts don't fit, and one head can't be split. Slices load evenly."""
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 2**14}
    sizes |= {"hidden_size": 2**13, "num_hidden_layers": 8, "head_dim": 128}  # 48 GiB of experts
    graph = llama(tmp_path, batch=2, expert_imbalance=2, **MIXTURE | sizes)
    job = {"decode": True, "context": 64, "memory": "40GiB", "pp": 1}
    server, verdict = export(sp.plan(graph, h100(2), **job), engine, layers=8)
    assert (server.attention, server.experts) == ((2, 1, 1), (1, 2))
    pinned = sp.plan(graph, h100(2), pins={"*.experts.down_proj": [1, 1, 2]}, gap=0, **job)
    assert ways(pinned, EXPERTS, "expert", "features") == (1, 2) and "expert sliced" in verdict
    assert pinned.step_seconds < sp.estimate(graph, h100(2), ep=2, **job).step_seconds


@pytest.mark.parametrize("engine", ENGINES)
def test_types_lengths_and_memory_are_the_plans(export, tmp_path, engine):
    flags = {"weights": "fp8", "kv_cache": "fp8", "precision": "fp16", "memory": "40GiB"}
    priced = decoded(tmp_path, 1, context=None, prompt_tokens=900, output_tokens=200, **flags)
    given = export(priced, engine)[0].options
    assert given.quantization and given.kv_cache_dtype
    assert (given.dtype, given.length, given.fraction) == ("float16", 1100, 0.505)  # of 79.1 GiB
    for model, flags in (({}, {}), (AWQ, {}), ({}, {"weights": "int4"})):
        server, verdict = export(decoded(tmp_path, 1, model, **flags), engine)
        assert not (server.options.quantization or server.options.kv_cache_dtype)
        assert ("checkpoint whose weights are stored in int4" in verdict) == bool(flags)
    with pytest.warns(UserWarning, match="longer than"):
        priced = decoded(tmp_path, 1, context=2**20)
    assert "the engine may ask for" in export(priced, engine)[1]


def test_vllm_has_a_token_in_each_step_for_each_sequence(export, tmp_path):
    given = export(decoded(tmp_path, 1, {"batch": 10_000}), "vllm")[0].options
    assert given.max_num_batched_tokens > given.max_num_seqs == 10_000


@pytest.mark.parametrize(
    ("engine", "model", "flags", "reason"),
    [
        ("vllm", {}, {"decode": False, "context": None}, "this plan trains one"),
        ("sglang", {}, {"decode": False, "context": None, "inference": True}, "with --decode"),
        ("vllm", {}, {"compute": "fp8"}, "with --weights fp8"),
        ("vllm", {}, {"weights": "float32"}, "computes in its weights' type"),
        ("sglang", {}, {"kv_cache": "float32"}, "change --kv-cache"),
        ("vllm", {}, {"zero": 3}, "never gathers weights"),
        ("vllm", {}, {"pp": 4}, "a layer in every stage"),
        ("vllm", {"num_hidden_layers": 4}, {"pp": 2, "virtual_stages": 2}, "no virtual stages"),
        ("vllm", {}, {"cp": 2}, "once --tp has split the 2 KV heads"),
        ("vllm", {"model_type": "mistral"}, {"tp": 2, "cp": 2}, "sliding window"),
        ("vllm", MIXTURE, {"ep": 2, "tp": 2}, "not both"),
        ("vllm", AWQ | {"intermediate_size": 384}, {"tp": 2}, "an MLP 2 ways without cutting"),
        ("vllm", {"quantization_config": {"load_in_4bit": True}}, {}, "no bitsandbytes"),
        ("sglang", {}, {"tp": 2, "cp": 2}, "only for latent attention"),
        ("sglang", {"model_type": "gpt2"}, {"pp": 2}, "no pipeline for gpt2"),
        ("sglang", {"model_type": "mixtral"}, {"ep": 2}, "no data-parallel attention"),
        ("sglang", MIXTURE | {"num_experts": 2}, {"tp": 4}, "than the 2 experts"),
    ],
)
def test_an_estimate_that_it_lacks_is_refused(export, tmp_path, engine, model, flags, reason):
    assert reason in " ".join(export(decoded(tmp_path, 4, model, **flags), engine, 2).split())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_models_name_stays_text(export, tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    graph = llama(tmp_path)
    graph.name = "a\necho a > made\r$(echo a > made) '\\"
    export(sp.estimate(graph, h100(1), decode=True, context=8), engine)
    assert json.dumps(graph.name) in (tmp_path / engine).read_text()
    assert not (tmp_path / "made").exists()
