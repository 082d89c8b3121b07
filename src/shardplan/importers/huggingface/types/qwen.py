"""Qwen's language models."""

from dataclasses import replace
from typing import Any, ClassVar

from shardplan.importers.huggingface.models.description import (
    FeedForward,
    GatedDelta,
    Layer,
    Mixer,
    SelfAttention,
)
from shardplan.importers.huggingface.types.keys import Size, kind_of
from shardplan.importers.huggingface.types.llama import Llama, Mixture


class Qwen2(Llama):
    """`model_type: qwen2`."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool | None = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28

    def __post_init__(self) -> None:
        self.mlp_bias = False
        if not self.use_sliding_window:
            self.sliding_window = None

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), bias=True, output_bias=False)

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else layer >= self.max_window_layers


class Qwen3(Qwen2):
    """`model_type: qwen3`."""

    fixed: ClassVar[dict[str, Any]] = {"use_qk_norm": True}

    head_dim: Size | None = 128

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), qk_norm=self.norm())


class Qwen3MoE(Mixture):
    """`model_type: qwen3_moe`."""

    full_every: ClassVar[int | None] = None
    usual_experts: ClassVar[int] = 128
    fixed: ClassVar[dict[str, Any]] = Qwen3.fixed

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def attention(self, layer: int) -> SelfAttention:
        return replace(super().attention(layer), qk_norm=self.norm())

    def feed_forward(self, layer: int) -> FeedForward:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.expert_count():
            return self.mlp(self.intermediate_size)
        return self.experts(self.moe_intermediate_size, **self.shared())

    def shared(self) -> dict[str, Any]:
        """What it has beside the routed experts."""
        return {}


class Qwen3Next(Qwen3MoE):
    """`model_type: qwen3_next`. Most layers have the gated delta rule, and the others a gate."""

    usual_experts: ClassVar[int] = 512
    fixed: ClassVar[dict[str, Any]] = Qwen3.fixed | {"attn_output_gate": True, "hidden_act": "silu"}
    fuses_projections: ClassVar[bool] = True

    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 256
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool | None = True
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        is_linear = isinstance(mixer.part, GatedDelta)
        return Layer((replace(mixer, name="linear_attn") if is_linear else mixer, mlp))

    def mixer(self, layer: int) -> Mixer:
        is_full = (layer + 1) % self.full_attention_interval == 0
        if self.layer_types:
            kinds = {"full_attention": True, "linear_attention": False}
            is_full = kind_of(layer, "layer_types", self.layer_types, kinds)
        if is_full:
            return replace(self.attention(layer), gated=True, rotated=self.rotated(0.25))
        return GatedDelta(
            key_heads=self.linear_num_key_heads,
            key_width=self.linear_key_head_dim,
            heads=self.linear_num_value_heads,
            width=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            norm=self.norm(),
            fused=self.fuses_projections,
        )

    def slides(self, layer: int) -> bool:
        return False

    def shared(self) -> dict[str, Any]:
        expert = self.mlp(self.shared_expert_intermediate_size)
        return {"shared": expert, "shared_name": "shared_expert", "shared_gate": True}


class Qwen35MoEText(Qwen3Next):
    """`model_type: qwen3_5_moe_text`, which Qwen3.6 has too."""

    usual_experts: ClassVar[int] = 256
    fixed: ClassVar[dict[str, Any]] = Qwen3Next.fixed | {
        "mlp_only_layers": [],
        "decoder_sparse_step": 1,
    }
    fuses_projections: ClassVar[bool] = False

    num_experts_per_tok: Size = 8


class Qwen35Text(Qwen35MoEText):
    """`model_type: qwen3_5_text`."""

    fixed: ClassVar[dict[str, Any]] = Qwen3Next.fixed | {"num_experts": 0, "num_local_experts": 0}

    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4

    def feed_forward(self, layer: int) -> FeedForward:
        return self.mlp(self.intermediate_size)
