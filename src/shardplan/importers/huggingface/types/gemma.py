"""Gemma 2, 3 and 4. Each block has a norm after it too, and the embedding is scaled."""

from dataclasses import replace
from typing import Any, ClassVar

from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.models.description import (
    MLP,
    Block,
    ExpertsBesideMLP,
    FeedForward,
    Layer,
    LayerInput,
    Mixer,
    Model,
)
from shardplan.importers.huggingface.types.keys import Count, Keys, Size
from shardplan.importers.huggingface.types.llama import Mixture


class Gemma2(Mixture):
    """`model_type: gemma2`. Published configs leave out many sizes."""

    full_every: ClassVar[int | None] = 2
    usual_experts: ClassVar[int] = 0
    fixed: ClassVar[dict[str, Any]] = {"num_experts": 0, "num_local_experts": 0}
    ignored: ClassVar[list[str]] = ["sliding_window_size"]

    vocab_size: Size = 256_000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 4096
    final_logit_softcapping: float | None = 30.0
    attn_logit_softcapping: float | None = 50.0

    def describe(self) -> Model:
        cap = self.final_logit_softcapping
        return replace(super().describe(), scaled_embedding=True, logit_cap=cap)

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        mlp = replace(mlp, before="pre_feedforward_layernorm", after="post_feedforward_layernorm")
        return Layer((replace(mixer, after="post_attention_layernorm"), mlp))

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), softcap=self.attn_logit_softcapping)

    def feed_forward(self, layer: int) -> FeedForward:
        return self.mlp(self.intermediate_size)

    def mlp(self, width: int) -> MLP:
        return MLP(width=width, activation=self.hidden_activation)


class Gemma3Text(Gemma2):
    """`model_type: gemma3_text`."""

    ignored: ClassVar[list[str]] = ["_sliding_window_pattern"]

    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    final_logit_softcapping: float | None = None
    sliding_window_pattern: Size = 6

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), qk_norm=self.norm())

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return super().slides(layer)
        return (layer + 1) % self.sliding_window_pattern > 0


class _Heads(Keys):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Text(Gemma3Text):
    """`model_type: gemma4_text`. Its last layers may read earlier ones' keys and values."""

    fixed: ClassVar[dict[str, Any]] = {"use_bidirectional_attention": "vision"}

    vocab_size: Size = 262_144
    num_hidden_layers: Size = 30
    sliding_window: Size | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, _Heads] | None = None  # transformers saves the two above as this
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262_144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def describe(self) -> Model:
        shape = self.vocab_size_per_layer_input, self.hidden_size_per_layer_input
        return replace(super().describe(), layer_inputs=shape if shape[1] else ())

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        blocks = [mixer, replace(mlp, name="", before=None) if self.enable_moe_block else mlp]
        if self.hidden_size_per_layer_input:
            own = LayerInput(self.hidden_activation)
            blocks.append(Block("", own, "add_input", after="post_per_layer_input_norm"))
        return Layer(tuple(blocks), scaled=True)

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def mixer(self, layer: int) -> Mixer:
        own, is_full, heads = self.attention(layer), not self.slides(layer), _Heads()
        if self.per_layer_config is not None:
            heads = self.per_layer_config.get(layer, heads)
        elif is_full:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = _Heads(self.global_head_dim, count)
        return replace(
            own,
            width=heads.head_dim or own.width,
            kv_heads=heads.num_key_value_heads or own.kv_heads,
            qk_norm=self.norm(),
            value_norm=replace(self.norm(), has_weight=False),
            keys_are_values=self.attention_k_eq_v and is_full,
            keys_from=self._keys_from(layer),
        )

    def _keys_from(self, layer: int) -> int | None:
        """The last layer of its type that has keys of its own, if it has none."""
        with_keys = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if layer in with_keys:
            return None
        for earlier in reversed(with_keys):
            if self.slides(earlier) == self.slides(layer):
                return earlier
        raise ShardplanError(
            f"layer {layer} has no earlier layer of its type to share keys with; lower"
            " num_kv_shared_layers"
        )

    def feed_forward(self, layer: int) -> FeedForward:
        is_double = self.use_double_wide_mlp and self._keys_from(layer) is not None
        mlp = self.mlp(self.intermediate_size * (2 if is_double else 1))
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ShardplanError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        experts = self.experts(self.moe_intermediate_size, choices=self.top_k_experts)
        return ExpertsBesideMLP(mlp, experts, self.norm())
