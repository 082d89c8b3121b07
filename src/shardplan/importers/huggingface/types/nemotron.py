"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Any, ClassVar

from shardplan.importers.huggingface.models.description import (
    MLP,
    Block,
    FeedForward,
    Layer,
    Mamba2,
    Mixer,
    Model,
    Norm,
)
from shardplan.importers.huggingface.types.keys import Size, kind_of
from shardplan.importers.huggingface.types.llama import Mixture

_KINDS = {"M": "M", "*": "*", "-": "-", "E": "E", "mamba": "M", "linear_attention": "M"}
_KINDS |= {"attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


class NemotronH(Mixture):
    """`model_type: nemotron_h`. Its list of the layers' types says how many there are."""

    fixed: ClassVar[dict[str, Any]] = {"mamba_hidden_act": "silu", "attention_bias": False}
    ignored: ClassVar[list[str]] = [
        *("n_shared_experts", "moe_shared_expert_overlap", "mamba_proj_bias", "mamba_expand"),
        *("attention_head_dim", "mamba_state_dim", "mamba_num_groups", "mamba_dt_min"),
        *("mamba_dt_max", "mamba_dt_limit"),
    ]

    num_hidden_layers: Size = 4
    intermediate_size: Size = 21504
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str = "ME*-"
    layer_norm_epsilon: float = 1e-5
    mlp_hidden_act: str = "relu2"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    ssm_state_size: Size = 128
    n_groups: Size = 8
    conv_kernel: Size = 4
    chunk_size: Size = 128
    use_bias: bool = False
    use_conv_bias: bool = True
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    # transformers takes these in place of the keys above.
    mamba_n_groups: Size | None = None
    mamba_d_conv: Size | None = None
    mamba_chunk_size: Size | None = None
    mamba_conv_bias: bool | None = None

    def __post_init__(self) -> None:
        listed = self.layers_block_type or self.layer_types or self.hybrid_override_pattern
        self.layers_block_type, self.num_hidden_layers = list(listed), len(listed)

    def describe(self) -> Model:
        """transformers ties no head of this type, whatever the config says."""
        return replace(super().describe(), embedding="embeddings", last_norm="norm_f", tied=False)

    def norm(self) -> Norm:
        return Norm(self.layer_norm_epsilon)

    def layer(self, number: int) -> Layer:
        kind = kind_of(number, "the layers' pattern", self.layers_block_type or (), _KINDS)
        parts = {"M": self._mamba, "*": self.mixer, "-": self._dense, "E": self.feed_forward}
        return Layer((Block("mixer", parts[kind](number), "add", "norm"),))

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), rotated=0)

    def slides(self, layer: int) -> bool:
        return False

    def _mamba(self, layer: int) -> Mixer:
        return Mamba2(
            key_heads=self.mamba_n_groups or self.n_groups,
            key_width=self.ssm_state_size,
            heads=self.mamba_num_heads,
            width=self.mamba_head_dim,
            taps=self.mamba_d_conv or self.conv_kernel,
            chunk=self.mamba_chunk_size or self.chunk_size,
            norm=self.norm(),
            bias=self.use_bias,
            convolution_bias=self.use_conv_bias
            if self.mamba_conv_bias is None
            else self.mamba_conv_bias,
        )

    def mlp(self, width: int) -> MLP:
        return MLP(width=width, activation=self.mlp_hidden_act, gate=None)

    def _dense(self, layer: int) -> FeedForward:
        return replace(self.mlp(self.intermediate_size), bias=self.mlp_bias)

    def expert_count(self) -> int:
        return self.num_local_experts or self.n_routed_experts

    def feed_forward(self, layer: int) -> FeedForward:
        shared = replace(self.mlp(self.moe_shared_expert_intermediate_size), bias=self.mlp_bias)
        latent = {"latent": self.moe_latent_size, "latent_bias": self.mlp_bias}
        return self.experts(self.moe_intermediate_size, scoring="sigmoid", shared=shared, **latent)
