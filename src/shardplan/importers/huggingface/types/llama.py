"""Llama, whose mapping the others change, and its nearest relatives."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec

from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.models.description import (
    MLP,
    Block,
    Experts,
    FeedForward,
    Layer,
    Mixer,
    Model,
    Norm,
    SelfAttention,
)
from shardplan.importers.huggingface.types.keys import Config, Count, Size, kind_of, layer_numbers
from shardplan.operators.families.grouped_matmul import IMBALANCE

MAX_FURTHER_TOKENS = 8
SLIDES = {"full_attention": False, "sliding_attention": True}


class Llama(Config, kw_only=True):
    """`model_type: llama`. Each method describes one part, and is there to be overridden."""

    # In a config with no `layer_types`, every so many layers see all keys, and the others slide.
    full_every: ClassVar[int | None] = 1
    usual_rope: ClassVar[str] = "default"

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    partial_rotary_factor: float | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its older name
    # Megatron-LM's key. transformers trains no such head, whatever `num_nextn_predict_layers` says.
    mtp_num_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_FURTHER_TOKENS)] | None = 0

    def describe(self) -> Model:
        return Model(
            vocabulary=self.vocab_size,
            hidden=self.hidden_size,
            layers=tuple(map(self.layer, layer_numbers(self.num_hidden_layers))),
            norm=self.norm(),
            positions=self.max_position_embeddings,
            tied=self.tie_word_embeddings,
            further_tokens=self.mtp_num_layers or 0,
        )

    def norm(self) -> Norm:
        """The one around its blocks."""
        return Norm(self.rms_norm_eps)

    def layer(self, number: int) -> Layer:
        """A mixer and a feed-forward block, each after a norm."""
        mixer = Block("self_attn", self.mixer(number), "add_attention", "input_layernorm")
        mlp = Block("mlp", self.feed_forward(number), "add_mlp", "post_attention_layernorm")
        return Layer((mixer, mlp))

    def mixer(self, layer: int) -> Mixer:
        """What passes between a layer's tokens."""
        return self.attention(layer)

    def attention(self, layer: int) -> SelfAttention:
        """A layer's plain attention."""
        rope = self.rope_parameters or self.rope_scaling or {"type": self.usual_rope}
        return SelfAttention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            width=self.head_width(),
            window=self.sliding_window if self.slides(layer) else None,
            yarn=rope.get("rope_type", rope.get("type")) == "yarn",
            bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def head_width(self) -> int:
        """The width of one head of attention."""
        if not self.head_dim and self.hidden_size < (heads := self.num_attention_heads):
            raise ShardplanError(
                f"hidden_size {self.hidden_size} can't hold {heads} heads; set head_dim"
            )
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def rotated(self, usual_share: float) -> int:
        """How much of a head gets positions, for the types that may leave some of it plain."""
        key = "partial_rotary_factor"
        share = (self.rope_parameters or {}).get(key) or self.partial_rotary_factor or usual_share
        return int(self.head_width() * msgspec.convert(share, float))

    def slides(self, layer: int) -> bool:
        """Whether a layer has the sliding window."""
        if self.layer_types:
            return kind_of(layer, "layer_types", self.layer_types, SLIDES)
        return not self.full_every or (layer + 1) % self.full_every > 0

    def feed_forward(self, layer: int) -> FeedForward:
        """What a layer does to each token alone."""
        return replace(self.mlp(self.intermediate_size), bias=self.mlp_bias)

    def mlp(self, width: int) -> MLP:
        """A gated MLP of this inner width."""
        return MLP(width=width, activation=self.hidden_act)


class Mistral(Llama):
    """`model_type: mistral`."""

    full_every: ClassVar[int | None] = None

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096

    def __post_init__(self) -> None:
        self.attention_bias = self.mlp_bias = False


class Mixture(Llama):
    """transformers reads the number of experts from either key. `expert_imbalance` is ours."""

    usual_experts: ClassVar[int]

    num_experts: Count | None = None
    num_local_experts: Count | None = None
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool | None = True
    expert_imbalance: Annotated[float, msgspec.Meta(ge=1)] = IMBALANCE

    def expert_count(self) -> int:
        """How many routed experts a layer has."""
        given = (self.num_local_experts, self.num_experts, self.usual_experts)
        return next(each for each in given if each is not None)

    def experts(self, width: int, **changes: Any) -> Experts:
        """Routed experts of this inner width."""
        usual = Experts(
            count=self.expert_count(),
            choices=self.num_experts_per_tok,
            expert=self.mlp(width),
            imbalance=self.expert_imbalance,
            normalize=bool(self.norm_topk_prob),
        )
        return replace(usual, **changes)


class Mixtral(Mixture):
    """`model_type: mixtral`."""

    full_every: ClassVar[int | None] = None
    usual_experts: ClassVar[int] = 8

    num_key_value_heads: Size | None = 8
    num_experts_per_tok: Size = 2
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        self.attention_bias = False

    def feed_forward(self, layer: int) -> FeedForward:
        return self.experts(self.intermediate_size)


class Llama4Text(Mixture):
    """`model_type: llama4_text`. Layers with positions see only their own chunk."""

    usual_experts: ClassVar[int] = 16

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    num_experts_per_tok: Size = 1
    intermediate_size_mlp: Size = 16384
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Size = 1
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None  # a layer with 1 here does have positions
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    attn_temperature_tuning: bool | int = True

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        return Layer((mixer, replace(mlp, name="feed_forward")))

    def mixer(self, layer: int) -> Mixer:
        is_rotated = is_chunked = (layer + 1) % self.no_rope_layer_interval > 0
        if self.no_rope_layers:
            kinds = {0: False, 1: True}
            is_rotated = is_chunked = kind_of(layer, "no_rope_layers", self.no_rope_layers, kinds)
        if self.layer_types:
            types = {"full_attention": False, "chunked_attention": True}
            is_chunked = kind_of(layer, "layer_types", self.layer_types, types)
        chunk = self.attention_chunk_size if is_chunked else None
        norm = replace(self.norm(), has_weight=False) if self.use_qk_norm else None
        own = replace(self.attention(layer), window=chunk, chunked=bool(chunk))
        if is_rotated:
            return replace(own, rotated=None, qk_norm=norm, norm_follows_rotation=True)
        return replace(own, rotated=0, tempered=bool(self.attn_temperature_tuning))

    def slides(self, layer: int) -> bool:
        return False

    def feed_forward(self, layer: int) -> FeedForward:
        is_sparse = (layer + 1) % self.interleave_moe_layer_step == 0
        if not (is_sparse if self.moe_layers is None else layer in self.moe_layers):
            return self.mlp(self.intermediate_size_mlp)
        return self.experts(
            self.intermediate_size,
            scoring="sigmoid",
            normalize=False,
            router="router",
            inputs_first=True,
            shared=self.mlp(self.intermediate_size),
            shared_name="shared_expert",
        )
