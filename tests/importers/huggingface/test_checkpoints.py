"""Published checkpoints: their bytes against a count from transformers' shapes, and refusals."""

import json
import math
import re
import shutil
import warnings

import pytest

import shardplan as sp
from shardplan.request.profiles import CURRENT_MEGATRON
from tests.models import LLAMA, h100, saved
from tests.small_models import small_config

pytestmark = [
    pytest.mark.engine,
    pytest.mark.filterwarnings("ignore:no gradient|.* on text alone|.* run unsplit"),
]


def blocks(shape, scale_bytes=4):
    """FP8, with a scale for each block of 128 x 128."""
    *stack, rows, columns = shape
    scales = math.prod(stack) * math.ceil(rows / 128) * math.ceil(columns / 128)
    return math.prod(shape) + scale_bytes * scales


def nibbles(group, scale_bytes):
    """Two elements in a byte, with a scale for each group of them."""
    return lambda shape: math.prod(shape) // 2 + scale_bytes * math.prod(shape) // group


def one_scale(shape):
    return math.prod(shape) + 4


EXPERTS = r"\.experts\.\w+_proj$"
# For each folder, the layers to keep, and the bytes of the first tensors that each regex finds.
# The rest are bfloat16.
QUANTISED = {
    "llama-3.1-70b-fp8": (80, {r"_proj\.weight": one_scale}),
    "deepseek-v3": (4, {"_proj": blocks}),
    "gpt-oss-120b": (2, {EXPERTS: nibbles(32, 1)}),
    "kimi-k2.5": (2, {EXPERTS: nibbles(32, 2)}),
    "qwen3.6-35b-a3b-nvfp4": (
        1,
        {
            rf"{EXPERTS}|shared_expert\.|lm_head": nibbles(16, 1),
            r"language_model.*(_proj|_qkv|_z)\.weight": one_scale,
        },
    ),
    "minimax-m2.5": (1, {"_proj": blocks}),
    "deepseek-v3.2": (4, {r"(?<!weights)_proj|\.wk\.|\.wq_b\.": blocks}),
    "deepseek-v4-flash": (
        1,
        {EXPERTS: nibbles(32, 1), r"(q_a|q_b|attn\.kv|o_a|o_b|experts\.\w+)_proj": blocks},
    ),
}


def shortened(data, tmp_path, name, layers):
    """A folder like the published one, with its first layers alone."""
    folder = shutil.copytree(
        data / "configs" / name, tmp_path / name, copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key in {"layer_types", "compress_ratios", "attn_type_list"} & text.keys():
        text[key] = text[key][:layers]
    text["num_hidden_layers"] = layers
    return saved(folder, config, "config.json").parent


@pytest.fixture
def build(engine):
    torch, transformers = engine("torch"), engine("transformers")

    def on_the_meta_device(path):
        content = json.loads(path.read_text())
        config = transformers.AutoConfig.for_model(**content)
        config.get_text_config().use_cache = False
        maker = transformers.AutoModelForCausalLM
        if "text_config" in content:
            maker = transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            return maker.from_config(config, dtype=torch.bfloat16)

    return on_the_meta_device


def counted_bytes(model, formats):
    total = 0
    for name, tensor in model.named_parameters():
        found = [size for regex, size in formats.items() if re.search(regex, name)]
        total += found[0](tensor.shape) if found and tensor.ndim > 1 else 2 * tensor.numel()
    return total


def test_every_quantised_config_is_counted(data):
    folders = [each for each in (data / "configs").iterdir() if each.is_dir()]
    texts = {each.name: "".join(file.read_text() for file in each.iterdir()) for each in folders}
    assert {name for name, text in texts.items() if '"quantization' in text} == QUANTISED.keys()


@pytest.mark.parametrize("name", QUANTISED)
def test_weights_take_the_bytes_of_the_checkpoints_tensors(build, data, tmp_path, name):
    layers, formats = QUANTISED[name]
    folder = shortened(data, tmp_path, name, layers)
    plan = sp.estimate(sp.load(folder, seq=8), h100(1), inference=True)
    model = build(folder / "config.json")
    assert plan.parameter_count == sum(each.numel() for each in model.parameters())
    # DeepSeek-V4 reads one projection through a reshape, which is counted in bfloat16.
    error = 0.02 if name == "deepseek-v4-flash" else 0.001
    expected = counted_bytes(model, formats)
    assert plan.memory_bytes_by_kind["weights"] == pytest.approx(expected, rel=error)


TINY = LLAMA | {"num_hidden_layers": 1, "head_dim": 32}
GPT_OSS = TINY | {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2}
LLAMA4 = TINY | {"model_type": "llama4_text", "num_local_experts": 4, "intermediate_size_mlp": 64}
TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
LLAVA = {"model_type": "llava", "text_config": TINY, "vision_config": TOWER, "image_token_index": 1}


def test_mxfp4_takes_the_experts_alone_and_their_products_are_priced(build, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 4096}
    path = saved(tmp_path, GPT_OSS | sizes | {"quantization_config": {"quant_method": "mxfp4"}})
    plan = sp.estimate(sp.load(path, batch=64, seq=512), h100(1), inference=True)
    expected = counted_bytes(build(path), {EXPERTS: nibbles(32, 1)})
    assert plan.memory_bytes_by_kind["weights"] == expected
    matmuls = [
        own["seconds"] for name, own in plan.operators.items() if own["type"] == "GroupedMatMul"
    ]
    at_the_peak = 64 * 512 * 2 * 2 * 3 * 4096**2 / 989e12
    assert at_the_peak < sum(matmuls) < 3 * at_the_peak


def test_a_wrapper_under_its_publishers_name_keeps_its_head_and_says_that_it_is_text_alone(
    build, tmp_path
):
    """Its quantisation is in `text_config`, and names modules as the checkpoint's files do."""
    stated = {
        "quant_method": "awq",
        "modules_to_not_convert": ["language_model.model.layers.0.mlp"],
    }
    named = {"architectures": ["MyLlavaForConditionalGeneration"]}
    path = saved(tmp_path, LLAVA | named | {"text_config": TINY | {"quantization_config": stated}})
    model = build(path)
    idle = sum(p.numel() for name, p in model.named_parameters() if re.search("vision|modal", name))
    with pytest.warns(UserWarning, match=f"text alone. {idle:,} parameters, of model.vision_t"):
        graph = sp.load(path, batch=2, seq=16)
    plan = sp.estimate(graph, h100(1))
    assert "lm_head" in plan.operators and "loss" in plan.operators
    assert plan.trained_parameter_count == plan.parameter_count - idle
    served = sp.estimate(graph, h100(1), decode=True, context=64)
    expected = counted_bytes(model, {"language_model.*attn": nibbles(128, 2.5)})
    assert served.memory_bytes_by_kind["weights"] == expected


def test_a_published_vision_model_says_when_it_is_planned_on_text(data, tmp_path):
    folder = shortened(data, tmp_path, "qwen3-vl-8b", 4)
    for images, is_said in ((None, True), (4, False)):
        summary = str(sp.estimate(sp.load(folder, seq=8, image_tokens=images), h100(1)))
        assert ("planned on text alone" in " ".join(summary.split())) == is_said


def test_a_head_that_transformers_lacks_is_refused_with_those_that_it_has(engine, tmp_path):
    engine("transformers")
    with pytest.raises(sp.ShardplanError, match=r"no OlmoForRanking.*OlmoForCausalLM") as error:
        sp.load(saved(tmp_path, TINY | {"model_type": "olmo", "architectures": ["OlmoForRanking"]}))
    advised = re.search(r"set architectures to .*?(OlmoFor\w+)", str(error.value))[1]
    path = saved(tmp_path, TINY | {"model_type": "olmo", "architectures": [advised]})
    assert sp.load(path, seq=8).nodes[-1].info.type == "CrossEntropy"


@pytest.mark.parametrize(
    "model_type", ["llama4_text", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"]
)
@pytest.mark.sample(0)
def test_a_trace_finds_the_sparse_operators_of_its_config(build, engine, tmp_path, model_type):
    def sparse_parts(graph):
        infos = [node.info for node in graph.nodes]
        masks = [
            (x.causal, x.window, x.chunked, x.selected) for x in infos if x.type == "Attention"
        ]
        kinds = ("Indexer", "CompressedAttention", "GroupedMatMul", "WriteStreams")
        return masks, [(x.type, x.inputs) for x in infos if x.type in kinds]

    torch, path = engine("torch"), saved(tmp_path, small_config(model_type))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no gradient reaches .*indexer")
        traced = sp.from_torch(build(path), (torch.zeros(2, 32, dtype=torch.long, device="meta"),))
    assert sparse_parts(traced) == sparse_parts(sp.load(path, batch=2, seq=32))


def test_pytorch_is_priced_for_the_keys_that_it_masks(tmp_path):
    def attention_seconds(model_type, **asked):
        config = small_config("deepseek_v32") | {"model_type": model_type, "v_head_dim": 128}
        config = {key: x for key, x in config.items() if "32" in model_type or "index" not in key}
        graph = sp.load(saved(tmp_path, config), seq=4096, batch=64)
        return sp.estimate(graph, h100(1), **asked).operators["model.layers.0.self_attn"]["seconds"]

    dense = attention_seconds("deepseek_v3", target="torch")
    assert attention_seconds("deepseek_v32", target="torch") == pytest.approx(dense, rel=0.01)
    assert attention_seconds("deepseek_v32", framework=CURRENT_MEGATRON) < dense / 2


def test_a_cache_holds_a_chunk_where_attention_is_chunked(engine, tmp_path):
    engine("transformers")
    kinds = {"num_hidden_layers": 2, "layer_types": ["chunked_attention", "full_attention"]}
    path = saved(tmp_path, LLAMA4 | kinds | {"moe_layers": [], "attention_chunk_size": 64})
    plan = sp.estimate(sp.load(path, seq=8), h100(1), decode=True, context=1000)
    assert plan.memory_bytes_by_kind["kv_cache"] == (64 + 1000) * 2 * 2 * 32 * 2


def test_layers_that_share_keys_and_values_share_a_cache(engine, tmp_path):
    engine("transformers")
    config = TINY | {"model_type": "gemma4_text", "global_head_dim": 32, "num_hidden_layers": 2}
    config |= {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    plan = sp.estimate(sp.load(saved(tmp_path, config), seq=8), h100(1), decode=True, context=100)
    assert plan.memory_bytes_by_kind["kv_cache"] == 100 * 2 * 2 * 32 * 2


def test_a_traced_mistral_has_windows_only_where_its_layer_types_say(engine, tmp_path):
    engine("transformers")
    config = LLAMA | {"model_type": "mistral", "architectures": ["MistralModel"]}
    config |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    nodes = sp.load(saved(tmp_path, config), seq=16).nodes
    assert [node.info.window for node in nodes if node.info.type == "Attention"] == [8, None]


def test_a_recurrent_state_is_refused_by_name_and_inference_plans(engine, tmp_path):
    engine("transformers")
    kinds = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    graph = sp.load(saved(tmp_path, TINY | kinds | {"model_type": "lfm2"}), seq=8)
    with pytest.raises(sp.ShardplanError, match=r"convolution state, at .*layers\.0.*--inference"):
        sp.estimate(graph, h100(1), decode=True, context=64)
    assert sp.estimate(graph, h100(1), inference=True).fits


def test_a_traced_config_has_tokens_per_second_and_its_own_longest_sequence(engine, tmp_path):
    longest = engine("transformers").GraniteConfig().max_position_embeddings
    graph = sp.load(saved(tmp_path, TINY | {"model_type": "granite"}), batch=2, seq=2 * longest)
    with pytest.warns(UserWarning, match=f"longer than model's own {longest:,}"):
        plan = sp.plan(graph, h100(1))
    assert plan.tokens_per_second == pytest.approx(4 * longest / plan.step_seconds)
    assert plan.replan(batch=3).tensors["input_ids"]["shape"] == [3, 2 * longest]
