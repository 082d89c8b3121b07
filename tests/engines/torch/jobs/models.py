"""Small seeded modules, each with the keyword arguments of a call."""

from typing import NamedTuple

import torch
import transformers
from torch import nn

LLAMA = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 24, "n_head": 4, "vocab_size": 37}
GPT2 |= {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CONFIGS = {
    "llama": LLAMA,
    "gpt2": GPT2 | NO_DROPOUT,
    "deep": LLAMA | {"num_hidden_layers": 3},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": False, "pad_token_id": 3},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 4},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 3},
    "gemma2": LLAMA | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 3},
}


class SelfAttention(nn.Module):
    """Written as BatchMatMul, Softmax and BatchMatMul, with one fused projection."""

    def __init__(self, width=16, heads=4):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("visible", torch.ones(8, 8).tril().bool())

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        query, key, value = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        scores = (query @ key.mT / 2).masked_fill(~self.visible, -torch.inf)
        return x + self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


def mlp(width=12, hidden=20, outputs=6, activation=nn.GELU):
    return nn.Sequential(nn.Linear(width, hidden), activation(), nn.Linear(hidden, outputs))


def language_model(config):
    config = transformers.AutoConfig.for_model(**config, use_cache=False, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_hub_kernels(module):
    """As `from_pretrained` leaves a Llama on a GPU. Like real ones, these run nowhere else."""
    import kernels

    class Norm(nn.Module):
        def forward(self, x):
            raise RuntimeError("a hub kernel ran")

    class Rotary(nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            raise RuntimeError("a hub kernel ran")

    class Repository(NamedTuple):
        layer: type

        def load(self):
            return self.layer

    layers = {"RMSNorm": Norm, "SiLU": Norm, "rotary_pos_emb": Rotary}
    mapping = {name: {"cpu": Repository(layer)} for name, layer in layers.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(module, mode=kernels.Mode.TRAINING, device="cpu")


def tokens(vocabulary, batch=4, seq=8):
    ids = torch.randint(vocabulary, (batch, seq))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)}


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 6}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def build(name, dtype=torch.float64):
    torch.manual_seed(0)
    if name in CONFIGS:
        module, inputs = language_model(CONFIGS[name]), tokens(CONFIGS[name]["vocab_size"])
    elif name == "padded":
        lengths = torch.tensor([[8], [5], [2], [7]])
        module = language_model(LLAMA)
        inputs = tokens(50) | {"attention_mask": (torch.arange(8) < lengths).long()}
    elif name == "resnet":
        module = resnet()
        inputs = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(6, (4,))}
    elif name == "attention":
        module, inputs = SelfAttention(), {"x": torch.randn(4, 8, 16)}
    else:
        module, inputs = mlp(), {"input": torch.randn(8, 12)}
    inputs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in inputs.items()}
    return module.to(dtype).train(), inputs
