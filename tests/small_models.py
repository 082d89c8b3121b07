"""Seeded small configs of every described type. Each seed gives other sizes and other options."""

import random

VOCABULARY, IMAGE_TOKEN = 64, 63


def small_config(model_type, seed=0):
    """Seed 0 is the one that runs on four ranks."""
    rng = random.Random(f"{model_type} {seed}")

    def any_of(*choices):
        return rng.choice(choices) if seed else choices[0]

    config = _SMALL[model_type](any_of) | {"model_type": model_type}
    return config | {"tie_word_embeddings": any_of(False, True)}


def _text(any_of, layers=2):
    kv_heads = any_of(2, 1, 4)
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": any_of(32, 48, 96),
        "intermediate_size": any_of(48, 80),
        "num_hidden_layers": layers + any_of(0, 1, 3),
        "num_attention_heads": kv_heads * 2,
        "num_key_value_heads": kv_heads,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    }


def _heads(any_of, layers=2):
    return _text(any_of, layers) | {"head_dim": any_of(8, 16)}


def _biased(any_of, layers=2):
    return _heads(any_of, layers) | {"attention_bias": any_of(False, True)}


def _experts(any_of, key="num_experts"):
    return {key: any_of(4, 8), "num_experts_per_tok": any_of(2, 1, 3)}


def _narrow_experts(any_of, key="num_experts"):
    return _experts(any_of, key) | {"moe_intermediate_size": any_of(16, 8)}


def _shared_experts(any_of):
    own = {"n_shared_experts": any_of(1, 2), "first_k_dense_replace": any_of(1, 0, 2)}
    return _narrow_experts(any_of, "n_routed_experts") | own | {"n_group": 2, "topk_group": 2}


def _latent(any_of):
    text = _text(any_of) | _shared_experts(any_of)
    ranks = {"q_lora_rank": any_of(12, 20), "kv_lora_rank": any_of(8, 24)}
    widths = {"qk_nope_head_dim": any_of(6, 12), "qk_rope_head_dim": 4, "v_head_dim": any_of(8, 10)}
    return text | ranks | widths | {"num_key_value_heads": text["num_attention_heads"]}


def _indexer(any_of):
    # With 16 heads, ReLU hardly ever zeroes all of a key's scores, so no two keys tie for a pick.
    return {"index_n_heads": any_of(16, 4), "index_head_dim": any_of(8, 16), "index_topk": 4}


def _compressed(any_of):
    text = _text(any_of, 3) | _narrow_experts(any_of, "n_routed_experts") | _indexer(any_of)
    del text["intermediate_size"]
    own = {"num_key_value_heads": 1, "head_dim": any_of(16, 32), "qk_rope_head_dim": 4}
    own |= {"q_lora_rank": 12, "o_groups": any_of(2, 1), "o_lora_rank": 8, "hc_mult": any_of(4, 2)}
    own |= {"compress_ratios": [0, 4, 128] * 2, "compress_rate_hca": 8, "sliding_window": 6}
    return text | own | {"num_hash_layers": 1}


def _delta(any_of):
    key_heads = any_of(2, 1, 4)
    return _biased(any_of) | {
        "full_attention_interval": 2,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * any_of(2, 1),
        "linear_key_head_dim": any_of(4, 8),
        "linear_value_head_dim": any_of(6, 8),
        "linear_conv_kernel_dim": any_of(4, 2),
    }


def _delta_experts(any_of):
    shared = {"shared_expert_intermediate_size": any_of(24, 8)}
    return _delta(any_of) | _narrow_experts(any_of) | shared


def _gemma(any_of, layers=2):
    return _heads(any_of, layers) | {"sliding_window": any_of(6, 100)}


def _gemma4(any_of):
    text = _gemma(any_of, 4)
    types = ["sliding_attention", "full_attention"] * 4
    own = {"layer_types": [*types[: text["num_hidden_layers"] - 1], "full_attention"]}
    own |= {"global_head_dim": 16, "num_global_key_value_heads": any_of(1, 2)}
    own |= {"attention_k_eq_v": any_of(True, False), "final_logit_softcapping": any_of(3.0, None)}
    own |= {"num_kv_shared_layers": any_of(2, 0), "use_double_wide_mlp": any_of(True, False)}
    own |= {"hidden_size_per_layer_input": any_of(4, 0), "vocab_size_per_layer_input": VOCABULARY}
    own |= {"enable_moe_block": any_of(True, False), "num_experts": 4, "top_k_experts": 2}
    return text | own | {"moe_intermediate_size": 8}


def _llama4(any_of):
    own = {"intermediate_size_mlp": 56, "interleave_moe_layer_step": any_of(2, 1)}
    own |= {
        "attention_chunk_size": 8,
        "no_rope_layer_interval": 2,
        "use_qk_norm": any_of(True, False),
    }
    return _heads(any_of) | _experts(any_of, "num_local_experts") | own


def _nemotron(any_of):
    text = _heads(any_of) | _narrow_experts(any_of, "n_routed_experts")
    del text["num_hidden_layers"]
    own = {"hybrid_override_pattern": any_of("ME*-", "M*EM", "MM-*E"), "chunk_size": any_of(8, 4)}
    own |= {"mamba_num_heads": 4, "mamba_head_dim": any_of(6, 8), "ssm_state_size": any_of(4, 8)}
    own |= {"n_groups": any_of(2, 1, 4), "moe_latent_size": any_of(16, None)}
    own |= {"use_bias": any_of(False, True), "mlp_bias": any_of(False, True)}
    return text | own | {"moe_shared_expert_intermediate_size": 24}


def _with_qwens_tower(text, **tower):
    def config(any_of):
        own = text(any_of)
        width = own.get("head_dim") or own["hidden_size"] // own["num_attention_heads"]
        turning = width // (8 if "linear_num_key_heads" in own else 2)
        sections = [turning - 2 * (turning // 3), turning // 3, turning // 3]
        own["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": sections,
        }
        vision = {"depth": any_of(2, 3), "hidden_size": any_of(16, 32), "num_heads": 2}
        vision |= {"intermediate_size": 24, "patch_size": 2, "out_hidden_size": own["hidden_size"]}
        return {"text_config": own, "vision_config": vision | tower, "image_token_id": IMAGE_TOKEN}

    return config


def _with_idle_tower(text, **others):
    def config(any_of):
        vision = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": any_of(24, 40)}
        return {
            "text_config": text(any_of),
            "vision_config": vision | {"num_hidden_layers": any_of(1, 2)},
        } | others

    return config


_TABLE = {"num_position_embeddings": 16}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "subsampling_conv_channels": [8, 4]}
_SMALL = {
    "deepseek_v3": _latent,
    "deepseek_v32": lambda any_of: _latent(any_of) | _indexer(any_of),
    "deepseek_v4": _compressed,
    "gemma2": _gemma,
    "gemma3": _with_idle_tower(lambda any_of: _gemma(any_of) | {"sliding_window_pattern": 2}),
    "gemma3_text": lambda any_of: _gemma(any_of) | {"sliding_window_pattern": any_of(2, 3)},
    "gemma4": _with_idle_tower(_gemma4, audio_config=_AUDIO),
    "gemma4_text": _gemma4,
    "glm4_moe": lambda any_of: (
        _biased(any_of) | _shared_experts(any_of) | {"use_qk_norm": any_of(True, False)}
    ),
    "glm_moe_dsa": lambda any_of: (
        _latent(any_of)
        | _indexer(any_of)
        | {"index_topk_freq": any_of(2, 1), "index_skip_topk_offset": 1}
    ),
    "gpt2": lambda any_of: {
        "vocab_size": VOCABULARY,
        "n_layer": 2,
        "n_head": 4,
        "n_embd": any_of(32, 48),
    },
    "gpt_oss": lambda any_of: (
        _gemma(any_of) | _experts(any_of, "num_local_experts") | {"swiglu_limit": 1.0}
    ),
    "kimi_k25": _with_idle_tower(_latent),
    "llama": lambda any_of: _biased(any_of) | {"mlp_bias": any_of(False, True)},
    "llama4": _with_idle_tower(_llama4),
    "llama4_text": _llama4,
    "minimax_m2": lambda any_of: (
        _heads(any_of) | _experts(any_of, "num_local_experts") | {"rotary_dim": any_of(4, 8)}
    ),
    "mistral": _gemma,
    "mixtral": lambda any_of: _text(any_of) | _experts(any_of, "num_local_experts"),
    "nemotron_h": _nemotron,
    "olmo": lambda any_of: _text(any_of) | {"clip_qkv": any_of(1.0, None)},
    "olmo2": _biased,
    "olmo3": lambda any_of: _gemma(any_of, 4),
    "olmoe": lambda any_of: _text(any_of) | _experts(any_of) | {"clip_qkv": any_of(1.0, None)},
    "phi": lambda any_of: _text(any_of) | {"hidden_size": 64, "qk_layernorm": any_of(True, False)},
    "phi3": lambda any_of: (
        _text(any_of) | {"hidden_size": 64, "partial_rotary_factor": any_of(0.5, 1.0)}
    ),
    "qwen2": _text,
    "qwen2_5_vl": _with_qwens_tower(_text, window_size=8, fullatt_block_indexes=[1]),
    "qwen3": _biased,
    "qwen3_5": _with_qwens_tower(_delta, **_TABLE),
    "qwen3_5_moe": _with_qwens_tower(_delta_experts, **_TABLE),
    "qwen3_5_moe_text": _delta_experts,
    "qwen3_5_text": _delta,
    "qwen3_moe": lambda any_of: _biased(any_of) | _narrow_experts(any_of),
    "qwen3_next": lambda any_of: _delta_experts(any_of) | {"mlp_only_layers": any_of([], [1])},
    "qwen3_vl": _with_qwens_tower(_biased, **_TABLE, deepstack_visual_indexes=[0]),
    "qwen3_vl_moe": _with_qwens_tower(
        lambda any_of: _heads(any_of) | _narrow_experts(any_of),
        **_TABLE,
        deepstack_visual_indexes=[0, 1],
    ),
}
SMALL_TYPES = list(_SMALL)
