"""Which mapping reads a config."""

import re
from typing import Any

from shardplan.importers.huggingface.types import (
    deepseek,
    gemma,
    gpt,
    idle_towers,
    llama,
    nemotron,
    others,
    qwen,
    qwen_vision,
)
from shardplan.importers.huggingface.types.keys import Config

MODEL_TYPES: dict[str, type[Config]] = {
    "deepseek_v3": deepseek.DeepSeekV3,
    "deepseek_v32": deepseek.DeepSeekV32,
    "deepseek_v4": deepseek.DeepSeekV4,
    "gemma2": gemma.Gemma2,
    "gemma3": idle_towers.Gemma3,
    "gemma3_text": gemma.Gemma3Text,
    "gemma4": idle_towers.Gemma4,
    "gemma4_text": gemma.Gemma4Text,
    "glm4_moe": deepseek.Glm4MoE,
    "glm_moe_dsa": deepseek.Glm5,
    "gpt2": gpt.GPT2,
    "gpt_oss": gpt.GptOss,
    "kimi_k2": deepseek.DeepSeekV3,
    "kimi_k25": idle_towers.KimiK25,
    "llama": llama.Llama,
    "llama4": idle_towers.Llama4,
    "llama4_text": llama.Llama4Text,
    "minimax_m2": others.MiniMaxM2,
    "mistral": llama.Mistral,
    "mixtral": llama.Mixtral,
    "nemotron_h": nemotron.NemotronH,
    "olmo": others.Olmo,
    "olmo2": others.Olmo2,
    "olmo3": others.Olmo3,
    "olmoe": others.OlmoE,
    "phi": others.Phi,
    "phi3": others.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_5_vl": qwen_vision.Qwen25VL,
    "qwen3": qwen.Qwen3,
    "qwen3_5": qwen_vision.Qwen35,
    "qwen3_5_moe": qwen_vision.Qwen35MoE,
    "qwen3_5_moe_text": qwen.Qwen35MoEText,
    "qwen3_5_text": qwen.Qwen35Text,
    "qwen3_moe": qwen.Qwen3MoE,
    "qwen3_next": qwen.Qwen3Next,
    "qwen3_vl": qwen_vision.Qwen3VL,
    "qwen3_vl_moe": qwen_vision.Qwen3VLMoE,
}
_LANGUAGE_HEAD = re.compile(r"(\w*?)(ForCausalLM|ForConditionalGeneration|LMHeadModel)")


def has_language_head(content: dict[str, Any]) -> bool:
    """Say whether a config's model scores a vocabulary, as it does if the config names no head."""
    listed = content.get("architectures")
    return not listed or bool(_LANGUAGE_HEAD.search(str(listed)))


def described_type(content: dict[str, Any]) -> str | None:
    """The type whose mapping reads a config, by its `model_type` or else its `architectures`."""
    if not has_language_head(content):
        return None
    if (stated := str(content.get("model_type")).lower()) in MODEL_TYPES:
        return stated
    return type_by_architecture(content)


def type_by_architecture(content: dict[str, Any]) -> str | None:
    """The described type that a config's `architectures` name, if they name one."""
    head = _LANGUAGE_HEAD.search(str(content.get("architectures")))
    stem = head[1].lower().replace("_", "") if head else ""
    by_letters = {name.replace("_", ""): name for name in MODEL_TYPES}
    alone = None if "text_config" in content else by_letters.get(f"{stem}text")
    return alone or by_letters.get(stem)
