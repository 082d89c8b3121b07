"""Well-known models by name. The sizes are those of each one's published config."""

import re
from typing import Any


def _sized(
    model_type: str, vocabulary: int, positions: int, *sizes: int, **others: Any
) -> dict[str, Any]:
    keys = ["model_type", "vocab_size", "max_position_embeddings", "num_hidden_layers"]
    keys += ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    return dict(zip(keys, (model_type, vocabulary, positions, *sizes), strict=True)) | others


def _llama3(*sizes: int, **others: Any) -> dict[str, Any]:
    return _sized("llama", 128_256, 131_072, *sizes, rms_norm_eps=1e-5, **others)


def _gpt2(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads}


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    own = {"num_local_experts": experts, "quantization_config": mxfp4}
    return _sized("gpt_oss", 201_088, 131_072, layers, 2880, 2880, 64, 8, **own)


def _glm4(*sizes: int, **others: Any) -> dict[str, Any]:
    return _sized("glm4_moe", 151_552, 131_072, *sizes, head_dim=128, attention_bias=True, **others)


def _seeing(model_type: str, text: dict[str, Any], **tower: Any) -> dict[str, Any]:
    return {"model_type": model_type, "text_config": text, "vision_config": tower}


_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["lm_head", "re:.*(self_attn|shared_experts|mlp\\.(gate|up|down)_proj).*"],
}
_DEEPSEEK_V3 = _sized("deepseek_v3", 129_280, 163_840, 61, 7168, 18432, 128, 128)
_KIMI_K2 = _sized("deepseek_v3", 163_840, 131_072, 61, 7168, 18432, 64, 64)
_KIMI_K2 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_DEEPSEEK_V4 = _sized("deepseek_v4", 129_280, 1_048_576, 43, 4096, 2048, 64, 1)
_DEEPSEEK_V4 |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4], "expert_dtype": "fp4"}
_GEMMA4 = _sized("gemma4_text", 262_144, 262_144, 30, 2816, 2112, 16, 8, sliding_window=1024)
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
_GEMMA4 |= {"moe_intermediate_size": 704}
_SIGLIP = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304}
_SIGLIP |= {"num_attention_heads": 16}
_NEMOTRON = _sized("nemotron_h", 131_072, 262_144, 52, 2688, 1856, 32, 2, mamba_num_heads=64)
_NEMOTRON |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
_NEMOTRON |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712}

# Layers, hidden size, MLP size, heads, KV heads.
BUILT_IN = {
    "llama3-1b": _llama3(16, 2048, 8192, 32, 8, tie_word_embeddings=True),
    "llama3-3b": _llama3(28, 3072, 8192, 24, 8, tie_word_embeddings=True),
    "llama3-8b": _llama3(32, 4096, 14336, 32, 8),
    "llama3-70b": _llama3(80, 8192, 28672, 64, 8),
    "llama3-405b": _llama3(126, 16384, 53248, 128, 8),
    "llama2-7b": _sized("llama", 32000, 4096, 32, 4096, 11008, 32, 32),
    "llama2-13b": _sized("llama", 32000, 4096, 40, 5120, 13824, 40, 40),
    "llama2-70b": _sized("llama", 32000, 4096, 80, 8192, 28672, 64, 8),
    "mistral-7b": _sized("mistral", 32000, 32768, 32, 4096, 14336, 32, 8),
    "qwen2.5-7b": _sized("qwen2", 152_064, 32768, 28, 3584, 18944, 28, 4),
    "qwen2.5-72b": _sized("qwen2", 152_064, 32768, 80, 8192, 29568, 64, 8),
    "qwen3-8b": _sized("qwen3", 151_936, 40960, 36, 4096, 12288, 32, 8),
    "qwen3-32b": _sized("qwen3", 151_936, 40960, 64, 5120, 25600, 64, 8),
    "smollm2-135m": _sized("llama", 49152, 8192, 30, 576, 1536, 9, 3, tie_word_embeddings=True)
    | {"rms_norm_eps": 1e-5},
    # What the others leave out, such as their experts' number and width, is transformers' default.
    "mixtral-8x7b": _sized("mixtral", 32000, 32768, 32, 4096, 14336, 32, 8),
    "qwen3-30b-a3b": _sized(
        "qwen3_moe", 151_936, 40960, 48, 2048, 6144, 32, 4, head_dim=128, norm_topk_prob=True
    ),
    "qwen3-next-80b-a3b": _sized("qwen3_next", 151_936, 262_144, 48, 2048, 5120, 16, 2),
    "qwen3.5-35b-a3b": _seeing(
        "qwen3_5_moe",
        _sized("qwen3_5_moe_text", 248_320, 262_144, 40, 2048, 512, 16, 2),
        out_hidden_size=2048,
    ),
    "qwen2.5-vl-7b": _seeing(
        "qwen2_5_vl",
        _sized("qwen2_5_vl_text", 152_064, 128_000, 28, 3584, 18944, 28, 4),
        hidden_size=1280,
    ),
    "qwen3-vl-8b": _seeing(
        "qwen3_vl",
        _sized("qwen3_vl_text", 151_936, 262_144, 36, 4096, 12288, 32, 8),
        out_hidden_size=4096,
    ),
    "deepseek-v3": _DEEPSEEK_V3 | _FP8,
    "deepseek-v3.2": _DEEPSEEK_V3 | _FP8 | {"model_type": "deepseek_v32"},
    "deepseek-v4-flash": _DEEPSEEK_V4 | _FP8,
    "kimi-k2": _KIMI_K2 | _FP8,
    "kimi-k2.5": _seeing(
        "kimi_k25",
        _KIMI_K2
        | {"max_position_embeddings": 262_144, "rms_norm_eps": 1e-5}
        | {"quantization_config": _INT4_EXPERTS},
    )
    | {"tie_word_embeddings": False},
    "glm-4.5": _glm4(92, 5120, 12288, 96, 8, n_routed_experts=160, moe_intermediate_size=1536)
    | {"first_k_dense_replace": 3, "use_qk_norm": True},
    "glm-4.5-air": _glm4(46, 4096, 10944, 96, 8),
    "glm-5": _sized("glm_moe_dsa", 154_880, 202_752, 78, 6144, 12288, 64, 64),
    "minimax-m2": _sized("minimax_m2", 200_064, 196_608, 62, 3072, 1536, 48, 8, rotary_dim=64)
    | _FP8,
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "llama4-scout": _seeing(
        "llama4",
        _sized("llama4_text", 202_048, 10_485_760, 48, 5120, 8192, 40, 8),
        hidden_size=1408,
        image_size=336,
        vision_output_dim=4096,
    ),
    "gemma2-9b": _sized("gemma2", 256_000, 8192, 42, 3584, 14336, 16, 8),
    "gemma2-27b": _sized("gemma2", 256_000, 8192, 46, 4608, 36864, 32, 16, head_dim=128),
    "gemma3-27b": _seeing(
        "gemma3",
        _sized("gemma3_text", 262_208, 131_072, 62, 5376, 21504, 32, 16, head_dim=128)
        | {"sliding_window": 1024},
        **_SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    ),
    "gemma4-26b-a4b": _seeing("gemma4", _GEMMA4, **_SIGLIP, num_key_value_heads=16, head_dim=72),
    "nemotron-3-nano-30b-a3b": _NEMOTRON,
    "phi-4": _sized("phi3", 100_352, 16384, 40, 5120, 17920, 40, 10, pad_token_id=100_349),
    "olmo2-7b": _sized("olmo2", 100_352, 4096, 32, 4096, 11008, 32, 32),
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
}

# A regex for some ids on the Hugging Face Hub, the built-in model that has their sizes and format,
# and their longest sequence where that differs.
_PUBLISHED: list[tuple[str, str, int | None]] = [
    (r"meta-llama/Llama-3\.2-1B(-Instruct)?", "llama3-1b", None),
    (r"meta-llama/Llama-3\.2-3B(-Instruct)?", "llama3-3b", None),
    (r"meta-llama/(Meta-)?Llama-3\.1-8B(-Instruct)?", "llama3-8b", None),
    (r"meta-llama/(Meta-)?Llama-3\.1-70B(-Instruct)?", "llama3-70b", None),
    (r"meta-llama/(Meta-)?Llama-3\.1-405B(-Instruct)?", "llama3-405b", None),
    (r"meta-llama/Llama-3\.3-70B-Instruct", "llama3-70b", None),
    (r"meta-llama/Meta-Llama-3-8B(-Instruct)?", "llama3-8b", 8192),
    (r"meta-llama/Meta-Llama-3-70B(-Instruct)?", "llama3-70b", 8192),
    (r"meta-llama/Llama-2-7b(-chat)?-hf", "llama2-7b", None),
    (r"meta-llama/Llama-2-13b(-chat)?-hf", "llama2-13b", None),
    (r"meta-llama/Llama-2-70b(-chat)?-hf", "llama2-70b", None),
    (r"mistralai/Mistral-7B(-Instruct)?-v0\.1", "mistral-7b", None),
    (r"mistralai/Mixtral-8x7B(-Instruct)?-v0\.1", "mixtral-8x7b", None),
    (r"Qwen/Qwen2\.5-7B", "qwen2.5-7b", 131_072),
    (r"Qwen/Qwen2\.5-7B-Instruct", "qwen2.5-7b", None),
    (r"Qwen/Qwen2\.5-72B", "qwen2.5-72b", 131_072),
    (r"Qwen/Qwen2\.5-72B-Instruct", "qwen2.5-72b", None),
    (r"Qwen/Qwen3-8B", "qwen3-8b", None),
    (r"Qwen/Qwen3-32B", "qwen3-32b", None),
    (r"Qwen/Qwen3-30B-A3B", "qwen3-30b-a3b", None),
    (r"Qwen/Qwen3-30B-A3B-Instruct-2507", "qwen3-30b-a3b", 262_144),
    (r"deepseek-ai/DeepSeek-V3(-Base|-0324)?", "deepseek-v3", None),
    (r"deepseek-ai/DeepSeek-V3\.2(-Exp)?", "deepseek-v3.2", None),
    (r"deepseek-ai/DeepSeek-V4-Flash", "deepseek-v4-flash", None),
    (r"moonshotai/Kimi-K2\.5", "kimi-k2.5", None),
    (r"MiniMaxAI/MiniMax-M2(\.[15])?", "minimax-m2", None),
    (r"openai/gpt-oss-20b", "gpt-oss-20b", None),
    (r"openai/gpt-oss-120b", "gpt-oss-120b", None),
    (r"Qwen/Qwen3-Next-80B-A3B-(Instruct|Thinking)", "qwen3-next-80b-a3b", None),
    (r"Qwen/Qwen3\.[56]-35B-A3B", "qwen3.5-35b-a3b", None),
    (r"Qwen/Qwen2\.5-VL-7B-Instruct", "qwen2.5-vl-7b", None),
    (r"Qwen/Qwen3-VL-8B-(Instruct|Thinking)", "qwen3-vl-8b", None),
    (r"meta-llama/Llama-4-Scout-17B-16E-Instruct", "llama4-scout", None),
    (r"google/gemma-2-9b(-it)?", "gemma2-9b", None),
    (r"google/gemma-2-27b(-it)?", "gemma2-27b", None),
    (r"google/gemma-3-27b-(it|pt)", "gemma3-27b", None),
    (r"google/gemma-4-26B-A4B(-it)?", "gemma4-26b-a4b", None),
    (r"nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-3-nano-30b-a3b", None),
    (r"HuggingFaceTB/SmolLM2-135M(-Instruct)?", "smollm2-135m", None),
    *((f"openai-community/{name}", name, None) for name in BUILT_IN if name.startswith("gpt2")),
]


def published_config(model_id: str) -> dict[str, Any] | None:
    """Return the config of a built-in model's own id. A name that only resembles it has none."""
    for ids, name, positions in _PUBLISHED:
        if re.fullmatch(ids, model_id, re.IGNORECASE):
            return BUILT_IN[name] | ({"max_position_embeddings": positions} if positions else {})
    return None


def published_id(name: str) -> str | None:
    """Return the plainest of a built-in model's own ids, if it has any."""
    for ids, built_in, _ in _PUBLISHED:
        if built_in == name:
            required = re.sub(r"\([^()]*\)\?|\\", "", ids)
            return re.sub(r"\((\w+)[^()]*\)|\[(\w)\w*\]", r"\1\2", required)
    return None


def built_in_name(name: str) -> str | None:
    """`Llama-3.1-8B` is `llama3-8b`: case, separators and Llama's minor version don't matter."""

    def bare(text: str) -> str:
        text = re.sub(r"(llama[\s_-]?3)\.[123](?=[\s_-])", r"\1", text.lower())
        return re.sub(r"[\s_-]", "", text)

    return next((known for known in BUILT_IN if bare(known) == bare(name)), None)
