"""A decoding step, against transformers' caches, sums done by hand, and other plans."""

import json
import math
import random
import re

import pytest

import shardplan as sp
from shardplan.request.profiles import Profile
from tests import models
from tests.models import MLP, config_with, h100, saved

LLAMA = models.LLAMA | {"max_position_embeddings": 2**20}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"model_type": "deepseek_v3", "n_routed_experts": 8, "first_k_dense_replace": 1}
LATENT |= {"num_key_value_heads": 8, "n_group": 1, "topk_group": 1, **EXPERTS}


def llama(folder, **changes):
    return models.llama(folder, **{"max_position_embeddings": 2**20} | changes)


def decoded(graph, devices=1, context=4096, **flags):
    return sp.estimate(graph, h100(devices), decode=True, context=context, **flags)


def cache_bytes(plan):
    return plan.memory_bytes_by_kind["kv_cache"]


@pytest.mark.engine
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model_type": "gpt2"},
        {"model_type": "qwen3"},
        {"model_type": "mistral", "sliding_window": 16},
        {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 24},
        {"model_type": "mixtral", "num_local_experts": 4},
    ],
    ids=lambda each: each.get("model_type", "llama"),
)
def test_the_cache_is_as_large_as_transformers_allocates(engine, tmp_path, changes):
    torch, transformers = engine("torch"), engine("transformers")
    config = transformers.AutoConfig.for_model(**config_with(**changes))
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    cache = transformers.StaticCache(config=config, max_cache_len=40)
    with torch.no_grad():
        model(torch.zeros(3, 4, dtype=torch.long), past_key_values=cache)
    allocated = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert cache_bytes(decoded(llama(tmp_path, batch=3, seq=8, **changes), context=40)) == allocated


@pytest.mark.parametrize(
    ("devices", "flags", "share"),
    [
        (2, {"tp": 2}, 1 / 2),
        (8, {"tp": 8}, 1 / 2),  # repeated, where the 2 KV heads run out
        (8, {"tp": 2, "cp": 4}, 1 / 8),
        (8, {"dp": 8}, 1 / 8),
        (2, {"pp": 2, "micro_batch": 2}, 1 / 2),
        (1, {"kv_cache": "FP8"}, 1 / 2),
    ],
)
def test_a_device_holds_its_share_of_the_cache(tmp_path, devices, flags, share):
    whole = 8 * 4096 * 2 * 2 * 2 * 32 * 2  # sequences, context, layers, heads, two, width, bytes
    assert cache_bytes(decoded(llama(tmp_path), devices, **flags)) == whole * share


def test_latent_attentions_cache_is_compressed(tmp_path):
    assert cache_bytes(decoded(llama(tmp_path, **LATENT))) == 8 * 4096 * 2 * (512 + 64) * 2


def test_a_cache_that_no_other_split_fits_is_split_by_sequence(tmp_path):
    graph = llama(tmp_path, batch=1, num_key_value_heads=1)
    plan = sp.plan(graph, h100(4), decode=True, context=1_000_001, memory="70MB")
    assert plan.tensors["model.layers.0.self_attn.key_cache"]["shape"] == [1, 1, 1_000_001, 32]
    assert cache_bytes(plan) == 250_001 * 2 * 2 * 32 * 2 and "4 ways by sequence" in str(plan)


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_a_batch_reads_only_the_experts_that_it_chooses(tokens):
    rng, choices = random.Random(0), (tokens, 4)
    draws = (len({e for _ in range(tokens) for e in rng.sample(range(64), 4)}) for _ in range(300))
    seconds = []
    for experts in (4, 64):  # every token chooses all of 4, so that time is for reading 4
        shapes = [(tokens, 8192), choices, choices, (experts, 65536, 8192), (experts, 8192, 32768)]
        info = sp.operator_info("Experts", shapes)
        seconds.append(info.strategies(h100(1))[0].seconds)
    assert seconds[1] / seconds[0] == pytest.approx(sum(draws) / 300 / 4, rel=0.03)


@pytest.mark.parametrize(
    "flags", [{"dp": 4}, {"tp": 4}, {"tp": 2, "dp": 2}, {"tp": 4, "compute": "float16"}]
)
def test_the_largest_batch_fits_and_the_next_does_not(tmp_path, flags):
    def at(batch):
        return decoded(llama(tmp_path, batch=batch), 4, memory="100MiB", **flags)

    largest = at(8).serving["largest_batch"]
    assert at(largest).fits and not at(largest + flags.get("dp", 1)).fits


@pytest.mark.parametrize("flags", [{"micro_batch": 7}, {"pp": 2, "micro_batch": 7}])
def test_the_largest_batch_is_whole_micro_batches(tmp_path, flags):
    def at(batch):
        return decoded(llama(tmp_path, batch=batch), 2, memory="100MiB", **flags)

    assert at(at(28).serving["largest_batch"]).fits


def test_the_first_token_takes_a_forward_pass_over_the_prompt(tmp_path):
    """The vocabulary is small, since only the last token goes through the head."""
    sizes = {"hidden_size": 8192, "intermediate_size": 32768, "vocab_size": 8}
    plan = decoded(llama(tmp_path, **sizes), 4, 8192, tp=2, prompt_tokens=8192, output_tokens=100)
    prompts = llama(tmp_path, batch=2, seq=8192, **sizes)
    forward = sp.estimate(prompts, h100(4), tp=2, inference=True).step_seconds
    own = plan.serving
    assert own["first_token_seconds"] == pytest.approx(forward, rel=0.25)
    # Each of two replicas takes 4 prompts in 100 steps, which read the weights in any case.
    added = (own["first_token_seconds"] - plan.step_seconds) / 100
    # A request doesn't wait for its own, nor for the step of 8,192 tokens that is taken with it.
    assert own["shared_token_seconds"] - own["token_seconds"] == pytest.approx(2 * added, rel=0.01)
    speed = 8 / (own["token_seconds"] + 4 * added) / 4
    assert own["tokens_per_second_per_device"] == pytest.approx(speed, rel=0.01)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe"])
def test_ranks_that_share_experts_wait_for_each_others_prompts(tmp_path, model_type):
    """Each of 4 ranks has 8 sequences, and one step takes 8 prompts in all."""
    own_keys = LATENT if model_type == "deepseek_v3" else {"moe_intermediate_size": 64}
    graph = llama(tmp_path, batch=32, **own_keys | {"model_type": model_type, "num_experts": 8})
    lengths = {"prompt_tokens": 1024, "output_tokens": 16, "framework": Profile(step_tokens=8192)}
    own = decoded(graph, 4, None, ep=4, **lengths).serving
    all_prompts = 32 / 4 / own["tokens_per_second_per_device"] - own["token_seconds"]
    waited = own["shared_token_seconds"] - own["token_seconds"]
    assert all_prompts > 0 and waited == pytest.approx(all_prompts * (32 - 1 - 8) / 32)
    apart = decoded(graph, 4, None, dp=4, **lengths).serving
    assert apart["shared_token_seconds"] == apart["token_seconds"]


def test_a_lone_request_waits_for_no_prompt(tmp_path):
    own = decoded(llama(tmp_path, batch=1), 1, None, prompt_tokens=30_000, output_tokens=2).serving
    assert own["shared_token_seconds"] == own["token_seconds"]
    assert own["tokens_per_second_per_device"] < 1 / own["token_seconds"]


@pytest.fixture
def under(tmp_path):
    """Decodes at the plain prices, but for some constants."""

    def plan(constants, cluster, **flags):
        flags |= {"framework": Profile(**constants)}
        return sp.estimate(llama(tmp_path), cluster, decode=True, prompt_tokens=64, **flags)

    return plan


def test_the_host_takes_its_time_for_each_sequence_of_a_replica(under):
    plan = under({"sequence_seconds": 1e-3}, h100(2), dp=2)
    assert plan.serving["token_seconds"] - plan.step_seconds == pytest.approx(4e-3)


@pytest.mark.parametrize(("output_tokens", "share"), [(70, 7 / 70), (4, 1)])
def test_a_step_with_a_prompt_waits_for_the_host(under, output_tokens, share):
    """The 7 other requests each bring one prompt, and the model has 2 layers."""
    constants = {"prompt_layer_seconds": 0.01, "step_tokens": 8192}
    own = under(constants, h100(1), output_tokens=output_tokens).serving
    mixed = share * 0.02 + (1 - share) * own["token_seconds"]
    assert own["shared_token_seconds"] == pytest.approx(mixed)
    assert own["first_token_seconds"] == 0.02


def test_only_tensorrt_llm_gives_fp8_weights_an_fp8_cache(tmp_path):
    job = {"decode": True, "context": 512, "weights": "fp8"}
    caches = [
        sp.estimate(llama(tmp_path), h100(1), **job, **engine).memory_bytes_by_kind["kv_cache"]
        for engine in ({"framework": "TensorRT-LLM"}, {"target": "vllm"}, {})
    ]
    elements = 8 * 512 * 2 * 2 * (2 * 32)  # sequences, tokens, layers, keys and values, heads
    assert caches == [elements, 2 * elements, 2 * elements]


def test_launches_shrink_in_a_step_and_in_a_prompt(under):
    whole, none = (under({"launch_share": share}, h100(1)).serving for share in (1, 0))
    # A layer has 7 products, 2 each of norms, rotations and sums, a gate and attention's 2.
    launches = 2 * (7 + 6 + 1 + 2) + 3
    saved_seconds = launches * h100(1).device.fit.launch_seconds
    assert whole["token_seconds"] - none["token_seconds"] == pytest.approx(saved_seconds, rel=1e-3)
    assert none["first_token_seconds"] < whole["first_token_seconds"] - saved_seconds / 2


@pytest.mark.parametrize(("device", "doublings"), [("h100", 2), ("l40s", 0)])
def test_an_engines_all_reduce_needs_nvlink(under, device, doublings):
    cluster = sp.Cluster.preset(device, devices=4)
    quick, slow = (under({"doubling_seconds": each}, cluster, tp=4) for each in (2e-6, 3e-6))
    added = slow.collectives[0]["seconds"] - quick.collectives[0]["seconds"]
    assert added == pytest.approx(doublings * 1e-6, rel=0.1)


@pytest.mark.parametrize("changes", [{}, LATENT], ids=["dense", "latent"])
@pytest.mark.sample(0)
def test_a_saved_plan_is_explained_drawn_and_replanned(command, tmp_path, changes):
    path, flags = tmp_path / "plan.json", "--decode --prompt-tokens 900 --output-tokens 200"
    model = saved(tmp_path, LLAMA | changes)
    words = "plan", model, "--cluster=h100:2", "--gap=0", *flags.split()
    assert "when new prompts share" in command(*words, "--batch=8", "--output", path)[1]
    plan = sp.Plan.load(path)
    assert plan.serving["context"] == 1000
    assert plan.step_seconds <= min(own["step_seconds"] for own in plan.baselines.values())
    assert math.fsum(plan.memory_bytes_by_kind.values()) == plan.peak_memory_bytes
    assert "KV cache" in command("export", path, "--to", "html")[1]
    assert "Next best" in str(plan.explain("model.layers.1.self_attn"))
    assert plan.replan(batch=2).serving == json.loads(command(*words, "--json")[1])["serving"]


def test_a_pipeline_has_one_micro_batch_for_each_stage(tmp_path):
    assert decoded(llama(tmp_path, batch=64), 4, dp=2, pp=2).micro_batches == 2


def test_a_device_stores_only_the_weights_that_it_reads(tmp_path):
    graph = llama(tmp_path, hidden_size=4096, intermediate_size=8192)
    free = sp.plan(graph, h100(2), mesh="2", decode=True, context=8192)
    assert free.memory_bytes_by_kind["weights"] < 1.1 * free.parameter_count


def test_a_checkpoint_may_narrow_some_layers_and_the_cache(tmp_path):
    scheme = {"weights": {"num_bits": 4, "group_size": 128}, "targets": ["re:.*mlp.*"]}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    graph = llama(tmp_path, quantization_config=config | {"kv_cache_scheme": {"type": "float"}})
    plan = decoded(graph)
    narrow = {name.split(".")[3] for name, own in plan.tensors.items() if own["dtype"] == "int4"}
    assert narrow == {"mlp"} and 2 * cache_bytes(plan) == cache_bytes(decoded(llama(tmp_path)))
    with pytest.warns(UserWarning, match="--tp 4 would cut quantisation groups"):
        decoded(graph, 4, tp=4)


def test_a_context_past_the_models_own_gets_a_warning():
    with pytest.warns(UserWarning, match="1,025 tokens is longer than gpt2's own 1,024"):
        decoded(sp.load("gpt2"), context=1025)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (MLP, "--decode --context 8", "no attention cache"),
        (LLAMA, "--decode", "give --context"),
        (LLAMA, "--context 8", "add --decode"),
        (LLAMA, "--decode --context 8 --prompt-tokens 9", "can't hold a prompt"),
        (LLAMA, "--decode --context 0", "--context is 0"),
        (LLAMA, f"--decode --context {2**40}", "past the limit"),
        (LLAMA, "--decode --context 8 --seq 8", "not --seq"),
        (LLAMA, "--decode --context 8 --lora 8", "--decode trains nothing"),
        (LLAMA, "--decode --context 8 --kv-cache int4", "can't be int4"),
        (LLAMA, "--decode --context 8 --output-tokens 8", "needs --prompt-tokens"),
        (LLAMA, "--decode --context 8 --target jax", "JAX can't have --decode"),
    ],
)
def test_bad_input_exits_2(command, tmp_path, model, flags, message):
    status, output, error = command(
        "plan", saved(tmp_path, model), "--cluster=h100:2", *flags.split()
    )
    assert (status, output) == (2, "") and re.search(message, error), error


def test_a_head_whose_vocabulary_doesnt_divide_stays_whole(tmp_path):
    graph = llama(tmp_path, hidden_size=192, num_attention_heads=6, num_key_value_heads=3)
    plan = sp.estimate(graph, h100(3), tp=3, decode=True, context=64)
    assert plan.operators["lm_head"]["splits"][1] == [1, 1]
