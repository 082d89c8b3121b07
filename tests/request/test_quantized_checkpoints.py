"""Each way to state a quantisation, against sums from the shapes of small models."""

import re

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.models import LLAMA, h100, llama, saved

# The elements of `LLAMA`'s two layers' attention and MLPs, its head, and all of it.
ATTENTION, MLP, HEAD = 2 * 640 * 256, 2 * 3 * 768 * 256, 512 * 256
ALL = ATTENTION + MLP + 2 * HEAD + 5 * 256
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}
ROUTERS = 2 * 4 * 256
NVFP4, MXFP4 = 1 / 2 + 1 / 16, 1 / 2 + 1 / 32  # bytes for each element
GPTQ4, GPTQ8 = 1 / 2 + 2.5 / 128, 1 + 3 / 128
GPTQ = {"quant_method": "gptq"}
MLX = {"bits": 4, "group_size": 64}
FP8 = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{f"model.layers.{n}.self_attn": {"quant_algo": "FP8"} for n in (0, 1)},
        "model.layers.1.mlp": {"quant_algo": "NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}


def held(graph, **request):
    return sp.estimate(graph, h100(1), **{"inference": True} | request).memory_bytes_by_kind


def with_file(folder, content, config=LLAMA):
    saved(folder, content, "hf_quant_config.json")
    return saved(folder, config, "config.json")


def group(targets, bits, type="float", **weights):
    return {"targets": targets, "weights": {"num_bits": bits, "type": type} | weights}


def experts_of(count):
    """Their modules in one block, as Mixtral's files name them."""
    return [f"block_sparse_moe.experts.{n}.w{w}" for n in range(count) for w in (1, 2, 3)]


def compressed(*groups, **others):
    named = {f"group_{number}": each for number, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named} | others


@pytest.mark.parametrize(
    ("stated", "narrow"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {1: ATTENTION + MLP}),
        (
            {"quant_algo": "nvfp4", "group_size": 16, "ignore": ["model.layers.*.self_attn*"]},
            {NVFP4: MLP},
        ),
        (
            {"quant_method": "modelopt_fp4", "quantization": MIXED},
            {1: ATTENTION, NVFP4: MLP / 2 + HEAD},
        ),
        (
            compressed(group(["Linear"], 4, group_size=16), group(["re:.*attn"], 8, group_size=32)),
            {NVFP4: MLP, 1 + 1 / 32: ATTENTION},
        ),
        (
            compressed(
                group(["re:.*mlp"], 4, group_size=32),
                group(["model.layers.0.mlp"], 8, strategy="tensor"),
            ),
            {MXFP4: MLP / 2, 1: MLP / 2},
        ),
        (compressed(kv_cache_scheme={"num_bits": 8, "type": "float"}), {}),
        (
            {"quant_method": "gptq", "dynamic": {"-:.*attn": {}, r"+:.*\.1\.": {"bits": 8}}},
            {GPTQ4: MLP / 2, GPTQ8: MLP / 2},
        ),
        (
            GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["o_proj"]]},
            {GPTQ4: 2 / 3 * MLP + 2 * 256 * 256},
        ),
        (
            GPTQ
            | {"modules_in_block_to_quantize": ["mlp.down_proj"], "lm_head": True}
            | {"dynamic": {r".*\.1\.": {"bits": 8}}},
            {GPTQ4: MLP / 6 + HEAD, GPTQ8: MLP / 6},
        ),
        (GPTQ | {"block_name_to_quantize": "model.layers.1"}, {GPTQ4: (ATTENTION + MLP) / 2}),
        (
            GPTQ | {"lm_head": True, "dynamic": {"lm_head": {"bits": 8}}},
            {GPTQ4: ATTENTION + MLP, GPTQ8: HEAD},
        ),
        (GPTQ | {"dynamic": {".*": {"bits": 8}}}, {GPTQ8: ATTENTION + MLP}),
        ({"quant_method": "awq", "w_bit": 8, "q_group_size": 32}, {1 + 3 / 32: ATTENTION + MLP}),
        ({"_load_in_4bit": True}, {1 / 2 + 4 / 64: ATTENTION + MLP}),
        (
            {"load_in_4bit": True, "llm_int8_skip_modules": ["mlp"]},
            {1 / 2 + 4 / 64: ATTENTION + HEAD},
        ),
        (
            compressed(group(["Linear"], 4, group_size=16), ignore=["re:.*attn"]),
            {NVFP4: MLP + HEAD},
        ),
        (
            compressed(
                group(["Linear"], 4, group_size=16),
                ignore=["lm_head"],
                format="nvfp4-pack-quantized",
                sparsity_config={"format": "dense"},
                dequantize=False,
            ),
            {NVFP4: ATTENTION + MLP},
        ),
        (
            {
                "quant_method": "fp8",
                "modules_to_not_convert": ["model.layers.0.", r".*\.self_attn"],
            },
            {1: MLP / 2},
        ),
    ],
)
def test_each_layer_takes_its_own_format(tmp_path, stated, narrow):
    """`narrow` gives the elements at each width. Up to 14 matrices have one scale of 4 bytes."""
    expected = 2 * ALL + sum((width - 2) * elements for width, elements in narrow.items())
    assert 0 <= held(llama(tmp_path, quantization_config=stated))["weights"] - expected <= 14 * 5


@pytest.mark.parametrize(
    ("changes", "attention", "experts"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, 1 / 2 + 4 / 64, 2),
        ({"quantization_config": {"quant_method": "mxfp4"}}, 2, MXFP4),
        ({"quantization_config": {"quant_method": "mxfp8"}}, 1 + 1 / 32, 1 + 1 / 32),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}, 1, MXFP4),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, 1, MXFP4),
        ({"expert_dtype": "bfloat16"}, 2, 2),
        ({"quantization": {"quant_algo": "NVFP4"}}, NVFP4, NVFP4),
        (
            {"quantization_config": GPTQ | {"modules_in_block_to_quantize": [experts_of(4)]}},
            2,
            GPTQ4,
        ),
        (
            {
                "compression_config": compressed(
                    group([r"re:.*moe\.experts\.\d+\.w"], 4, group_size=16)
                )
            },
            2,
            NVFP4,
        ),
    ],
)
@pytest.mark.parametrize("job", [{}, {"decode": True, "context": 8}], ids=["inference", "decoding"])
def test_stacked_experts_take_the_checkpoints_format(tmp_path, changes, attention, experts, job):
    expected = 2 * (ALL - ATTENTION - MLP + ROUTERS) + attention * ATTENTION + experts * 4 * MLP
    assert 0 <= held(llama(tmp_path, **MIXTRAL | changes), **job)["weights"] - expected <= 8 * 5


def test_bitsandbytes_leaves_most_of_qwen3_30b_in_bfloat16(tmp_path):
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    graph = sp.load(saved(tmp_path, BUILT_IN["qwen3-30b-a3b"] | {"quantization_config": stated}))
    attention = 48 * 2048 * 128 * (2 * 32 + 2 * 4)
    assert held(graph)["weights"] == 2 * 30_532_122_624 - attention * (2 - 1 / 2 - 4 / 64)


def test_gptq_of_attention_alone_leaves_most_of_llama_8b_in_bfloat16(tmp_path):
    rounds = [["self_attn.k_proj", "self_attn.v_proj", "self_attn.q_proj"], ["self_attn.o_proj"]]
    stated = GPTQ | {"modules_in_block_to_quantize": rounds}
    graph = sp.load(saved(tmp_path, BUILT_IN["llama3-8b"] | {"quantization_config": stated}))
    attention = 32 * 4096 * 128 * (2 * 32 + 2 * 8)
    assert held(graph)["weights"] == 2 * 8_030_261_248 - attention * (2 - GPTQ4)


def test_a_layer_whose_experts_are_all_exempt_one_by_one_is_wide(tmp_path):
    exempt = ["lm_head", *(f"model.layers.1.{name}" for name in experts_of(4))]
    stated = compressed(group(["Linear"], 4, group_size=16), ignore=exempt)
    expected = 2 * (ALL + 3 * MLP + ROUTERS) - (2 - NVFP4) * (ATTENTION + 4 * MLP / 2)
    assert held(llama(tmp_path, **MIXTRAL, quantization_config=stated))["weights"] == expected


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (compressed(group(["Linear"], 8), ignore=experts_of(1)), r"0\.gate_proj unquantised but"),
        (
            compressed(group(["Linear"], 8), ignore=["model.layers.1.mlp.experts.7.down_proj"]),
            r"but model\.layers\.1\.mlp\.experts\.7\.down_proj unquantised",
        ),
        (compressed(group([r"re:.*experts\.\d\."], 8)), r"10\.gate_proj unquantised"),
        (compressed(group(["Linear"], 8), ignore=["*.w3"]), r"0\.up_proj unquantised"),
        (
            GPTQ | {"dynamic": {r".*s\.[3-5]\.w2": {"bits": 8}}},
            r"int4.* but .*3\.down_proj in int8",
        ),
        (GPTQ | {"modules_in_block_to_quantize": [experts_of(11)]}, r"11\.gate_proj unquantised"),
    ],
)
def test_a_stack_of_experts_in_two_formats_is_refused(tmp_path, stated, message):
    graph = llama(tmp_path, **MIXTRAL | {"num_local_experts": 12}, quantization_config=stated)
    with pytest.raises(sp.ShardplanError, match=f"{message}.*one stack of experts.*--weights"):
        held(graph)
    assert held(graph, weights="bfloat16")["weights"] == 2 * (ALL + 11 * MLP + 3 * ROUTERS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": MLX}, "MLX's, with 4 bits"),
        ({"quantization": MLX | {"bits": 8}, "quantization_config": MLX}, "MLX's, with 8 bits"),
        ({"expert_dtype": "fp4"}, "'fp4', but no quantization_config.*add one.*remove expert_d"),
        ({"expert_dtype": "fp8"}, "'fp8', but no quantization_config"),
    ],
)
def test_a_format_beside_quantization_config_stops_only_what_holds_it(tmp_path, changes, message):
    graph, wide = llama(tmp_path, **MIXTRAL | changes), 2 * (ALL + 3 * MLP + ROUTERS)
    with pytest.raises(sp.ShardplanError, match=f"{message}.*--weights"):
        held(graph)
    assert held(graph, inference=False)["weights"] == wide
    assert held(graph, weights="int4")["weights"] == wide - (2 - GPTQ4) * (ATTENTION + 4 * MLP)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("deepseek-v3", {}),
        ("deepseek-ai/DeepSeek-V3-0324", {"inference": False, "decode": True, "context": 64}),
    ],
)
def test_the_built_in_deepseek_v3_is_served_in_fp8(name, job):
    wide = 2 * 129_280 * 7168 + 58 * 256 * 7168  # the embedding, the head and the routers
    expected = 671_026_404_352 * (1 + 4 / 128**2) + wide
    assert held(sp.load(name), **job)["weights"] == pytest.approx(expected, rel=1e-4)


def test_modelopts_file_counts_beside_a_config_and_in_its_folder(tmp_path):
    wide = held(llama(tmp_path, batch=1), decode=True, context=64)
    path = with_file(tmp_path, FP8)
    for model in (path, tmp_path):
        own = held(sp.load(model), decode=True, context=64)
        assert own["weights"] == pytest.approx(2 * ALL - ATTENTION - MLP, abs=14 * 5)
        assert 2 * own["kv_cache"] == wide["kv_cache"]
    assert held(llama(tmp_path))["weights"] == 2 * ALL  # another config in the same folder


def test_the_file_is_found_beside_a_link_as_in_the_hubs_cache(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "config.json").symlink_to(saved(tmp_path, LLAMA, "blob"))
    saved(snapshot, FP8, "hf_quant_config.json")
    assert held(sp.load(snapshot))["weights"] < 1.2 * ALL


def test_a_saved_plan_keeps_its_formats_and_its_summary_tells_them(tmp_path):
    path = with_file(tmp_path, {"quantization": MIXED | {"kv_cache_quant_algo": "FP8"}})
    request = {"decode": True, "context": 64, "mesh": "2", "gap": 0}
    plan = sp.plan(sp.load(path, batch=2), h100(2), **request)
    fresh = sp.plan(sp.load(path, batch=4), h100(2), **request)
    plan.save(tmp_path / "plan.json")
    (tmp_path / "hf_quant_config.json").unlink()
    opened = sp.Plan.load(tmp_path / "plan.json")
    again = opened.replan(batch=4)
    assert opened == plan and again.step_seconds == fresh.step_seconds
    assert again.memory_bytes_by_kind == fresh.memory_bytes_by_kind
    text = " ".join(str(opened).split())
    assert f"{ATTENTION / ALL:.1%} of the parameters in fp8, with a scale for each matrix" in text
    share = (MLP / 2 + HEAD) / ALL
    assert f"{share:.1%} of the parameters in nvfp4, with a scale for each group of 16" in text
    assert "fp8 KV cache" in text


def test_only_the_layers_in_fp8_multiply_at_its_rate(tmp_path):
    sizes = {"batch": 64, "seq": 512, "hidden_size": 4096, "intermediate_size": 4096}
    wide, mixed = (
        sp.estimate(llama(tmp_path, **sizes, quantization_config=own), h100(1), inference=True)
        for own in (None, MIXED)
    )
    # An H100 widens 4-bit weights, with an instruction that has 62.9% of its rate.
    for layer, gain in (("self_attn.q_proj", 2), ("mlp.up_proj", 0.629)):
        before, after = (p.operators[f"model.layers.1.{layer}"]["seconds"] for p in (wide, mixed))
        assert before / after == pytest.approx(gain, rel=0.05)


def test_the_summary_says_when_a_quantisation_covers_nothing(tmp_path):
    graph = llama(tmp_path, quantization_config=compressed(group(["decoder.blocks"], 8)))
    assert "covers none of these weights" in str(sp.estimate(graph, h100(1), inference=True))


@pytest.mark.parametrize(
    ("stated", "flags", "message", "followed"),
    [
        (
            {"quant_algo": "IQ1_S"},
            "--inference",
            "'IQ1_S', and not FP8.*--weights",
            "--weights int4",
        ),
        (
            {"quant_algo": "MIXED_PRECISION"},
            "--lora 4",
            "lists no layer.*--weights",
            "--weights fp8",
        ),
        ({"quant_method": "hqq"}, "--inference", "method 'hqq'.*--weights", "--weights bfloat16"),
        ({"bits": 4}, "--inference", "no quant_method.*--weights", "--weights int8"),
        (
            {"quant_method": "fp8", "expert_dtype": "fp6"},
            "--inference",
            "expert_dtype is 'fp6'.*--weights",
            "--weights fp8",
        ),
        (
            {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"},
            "--decode --context 64",
            "KV cache is NVFP4.*--kv-cache fp8",
            "--kv-cache fp8",
        ),
        *(
            (stated, "--inference", f"{message}.*--weights", "--weights bfloat16")
            for stated, message in [
                ({"quant_method": "mxfp4", "dequantize": True}, "dequantize is true"),
                ({"quant_method": "fp8", "modules_to_convert": ["ngram"]}, "modules_to_convert"),
                ({"load_in_8bit": True, "llm_int8_has_fp16_weight": True}, "has_fp16_weight"),
                (compressed(group(["Linear"], 8), run_compressed=False), "run_compressed"),
                (compressed(group(["Linear"], 8), format="dense"), "format is 'dense'"),
                (
                    compressed(group(["Linear"], 8), sparsity_config={"format": "sparse-bitmask"}),
                    "'sparse-bitmask'",
                ),
                (compressed(group(["Linear", "Embedding"], 8)), "'Embedding' quantises"),
                (compressed(group(["re:.*embed_tokens"], 8)), "embed_tokens' quantises"),
                (compressed(["Linear"]), "preset 'group_0'"),
            ]
        ),
        (None, "--weights int4", "add --lora", "--lora 4"),
        (None, "--weights int4", "--freeze", "--freeze *.mlp"),
        (None, "--context 64", "add --decode", "--decode"),
        (None, "--decode", "give --context", "--context 64"),
        (None, "--decode --output-tokens 8", "give both", "--prompt-tokens 8"),
    ],
)
def test_a_refusals_advice_works(command, tmp_path, stated, flags, message, followed):
    words = [
        "estimate",
        saved(tmp_path, LLAMA | {"quantization_config": stated}),
        "--cluster=h100:1",
    ]
    status, _, error = command(*words, *flags.split())
    assert status == 2 and re.search(message, " ".join(error.split())), error
    assert command(*words, *flags.split(), *followed.split())[0] == 0


def test_a_modelopt_file_with_no_algorithm_is_refused_until_it_is_removed(tmp_path):
    path = with_file(tmp_path, {"producer": {"name": "modelopt"}})
    with pytest.raises(sp.ShardplanError, match=r"hf_quant_config\.json: .*quant_algo.*remove the"):
        sp.load(path)
    (tmp_path / "hf_quant_config.json").unlink()
    assert held(sp.load(path))["weights"] == 2 * ALL


def test_a_bad_value_in_modelopts_file_names_that_file(tmp_path):
    with pytest.raises(sp.ShardplanError, match=r"hf_quant_config\.json: group_size: expected int"):
        sp.load(with_file(tmp_path, {"quantization": {"quant_algo": "NVFP4", "group_size": "N/A"}}))
