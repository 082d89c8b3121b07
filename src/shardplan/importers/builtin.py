"""Well-known models by name. The sizes are those of each one's published config."""

import re
from typing import Any


def _sized(
    model_type: str, vocabulary: int, positions: int, *sizes: int, **others: Any
) -> dict[str, Any]:
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    known = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    }
    return known | dict(zip(keys, sizes, strict=True)) | others


def _llama3(*sizes: int, **others: Any) -> dict[str, Any]:
    return _sized("llama", 128_256, 131_072, *sizes, rms_norm_eps=1e-5, **others)


def _gpt2(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads}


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
    "smollm2-135m": _sized("llama", 49152, 8192, 30, 576, 1536, 9, 3, tie_word_embeddings=True),
    # What these three leave out, such as their experts' number and width, is transformers' default.
    "mixtral-8x7b": _sized("mixtral", 32000, 32768, 32, 4096, 14336, 32, 8),
    "qwen3-30b-a3b": _sized(
        "qwen3_moe", 151_936, 40960, 48, 2048, 6144, 32, 4, head_dim=128, norm_topk_prob=True
    ),
    "deepseek-v3": _sized("deepseek_v3", 129_280, 163_840, 61, 7168, 18432, 128, 128),
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
}


def built_in_name(name: str) -> str | None:
    """`Llama-3.1-8B` is `llama3-8b`: case, separators and Llama's minor version don't matter."""

    def bare(text: str) -> str:
        return re.sub(r"[\s_-]", "", re.sub(r"(?<=3)\.[123](?=[\s_-])", "", text.lower()))

    return next((known for known in BUILT_IN if bare(known) == bare(name)), None)
