"""MiniMax-M2, Phi and OLMo, which need nothing that Llama's relatives don't have."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from shardplan.importers.huggingface.models.description import (
    MLP,
    FeedForward,
    Layer,
    Mixer,
    Model,
    Norm,
)
from shardplan.importers.huggingface.types.keys import Size
from shardplan.importers.huggingface.types.llama import Llama, Mixture


class MiniMaxM2(Mixture):
    """`model_type: minimax_m2`."""

    usual_experts: ClassVar[int] = 256
    fixed: ClassVar[dict[str, Any]] = {"use_qk_norm": True, "qk_norm_type": "per_layer"}
    ignored: ClassVar[list[str]] = ["use_routing_bias", "mlp_intermediate_size", "shared_moe_mode"]

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 196_608
    rotary_dim: Size | None = None
    attn_type_list: list[Literal[1]] | None = None  # MiniMax's older models have linear layers

    def mixer(self, layer: int) -> Mixer:
        own = replace(self.attention(layer), bias=False, output_bias=False)
        rotated = self.rotated((self.rotary_dim or own.width) / own.width)
        return replace(own, qk_norm=self.norm(), norm_spans_heads=True, rotated=rotated)

    def feed_forward(self, layer: int) -> FeedForward:
        return self.experts(self.intermediate_size, scoring="sigmoid")


class Phi(Llama):
    """`model_type: phi`, which Phi-1.5 and Phi-2 have. Its two blocks run side by side."""

    hidden_act: str = "gelu_new"
    layer_norm_eps: float = 1e-5
    qk_layernorm: bool = False

    def describe(self) -> Model:
        return replace(super().describe(), last_norm="final_layernorm", head_bias=True)

    def norm(self) -> Norm:
        return Norm(self.layer_norm_eps, "LayerNorm")

    def layer(self, number: int) -> Layer:
        return replace(super().layer(number), parallel=True)

    def mixer(self, layer: int) -> Mixer:
        own = replace(self.attention(layer), bias=True, output_bias=True, output="dense")
        norm, names = self.norm() if self.qk_layernorm else None, ("q_layernorm", "k_layernorm")
        return replace(own, rotated=self.rotated(0.5), qk_norm=norm, norm_names=names)

    def feed_forward(self, layer: int) -> FeedForward:
        return replace(self.mlp(self.intermediate_size), bias=True, gate=None, up="fc1", down="fc2")


class Phi3(Llama):
    """`model_type: phi3`, which Phi-4 has too."""

    full_every: ClassVar[int | None] = None
    fixed: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "mlp_bias": False,
        "full_attn_mod": 1,
    }

    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), fused="qkv_proj", rotated=self.rotated(1))

    def mlp(self, width: int) -> MLP:
        return replace(super().mlp(width), gate="gate_up_proj", up="gate_up_proj")


class Olmo(Llama):
    """`model_type: olmo`."""

    clip_qkv: float | None = None

    def norm(self) -> Norm:
        return Norm(1e-5, "LayerNorm", has_weight=False)

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), clip=self.clip_qkv)


class Olmo2(Llama):
    """`model_type: olmo2`. Its norms come after the blocks."""

    rms_norm_eps: float = 1e-5

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        mixer = replace(mixer, before=None, after="post_attention_layernorm")
        return Layer((mixer, replace(mlp, before=None, after="post_feedforward_layernorm")))

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), qk_norm=self.norm(), norm_spans_heads=True)


class Olmo3(Olmo2):
    """`model_type: olmo3`."""

    full_every: ClassVar[int | None] = 4

    sliding_window: Size | None = 4096


class OlmoE(Mixture):
    """`model_type: olmoe`."""

    usual_experts: ClassVar[int] = 64

    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    norm_topk_prob: bool | None = False
    clip_qkv: float | None = None

    def mixer(self, layer: int) -> Mixer:
        own = self.attention(layer)
        return replace(own, qk_norm=self.norm(), norm_spans_heads=True, clip=self.clip_qkv)

    def feed_forward(self, layer: int) -> FeedForward:
        return self.experts(self.intermediate_size)
