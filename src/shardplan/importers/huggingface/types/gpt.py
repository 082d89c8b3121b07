"""OpenAI's models: GPT-2 and gpt-oss."""

from dataclasses import replace
from typing import Any, ClassVar

from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.models.description import (
    MLP,
    Block,
    FeedForward,
    Layer,
    Mixer,
    Model,
    Norm,
    SelfAttention,
)
from shardplan.importers.huggingface.models.feed_forward import OPEN_AI_GATE
from shardplan.importers.huggingface.types.keys import Config, Size, kind_of, layer_numbers
from shardplan.importers.huggingface.types.llama import SLIDES, Mixture


class GPT2(Config):
    """`model_type: gpt2`."""

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    add_cross_attention: bool = False
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    # transformers takes these in place of the four `n_` keys above.
    max_position_embeddings: Size | None = None
    hidden_size: Size | None = None
    num_hidden_layers: Size | None = None
    num_attention_heads: Size | None = None

    def __post_init__(self) -> None:
        self.n_positions = self.max_position_embeddings or self.n_positions
        self.n_embd = self.hidden_size or self.n_embd
        self.n_layer = self.num_hidden_layers or self.n_layer
        self.n_head = self.num_attention_heads or self.n_head

    def describe(self) -> Model:
        if self.add_cross_attention:
            raise ShardplanError(
                "add_cross_attention needs an encoder's states; set it to false, or build the"
                " model and use from_torch"
            )
        return Model(
            vocabulary=self.vocab_size,
            hidden=self.n_embd,
            layers=tuple(map(self._layer, layer_numbers(self.n_layer))),
            norm=Norm(self.layer_norm_epsilon, "LayerNorm"),
            positions=self.n_positions,
            tied=self.tie_word_embeddings,
            name="transformer",
            embedding="wte",
            position_embedding="wpe",
            layers_name="h",
            last_norm="ln_f",
            inputs_first=True,
        )

    def check_sequence(self, length: int) -> None:
        if length > self.n_positions:
            key = "max_position_embeddings" if self.max_position_embeddings else "n_positions"
            raise ShardplanError(
                f"the model has learned {self.n_positions} positions, not {length}; use a sequence"
                f" of at most {self.n_positions}, or raise {key}"
            )

    def _layer(self, number: int) -> Layer:
        if self.n_embd % self.n_head:
            raise ShardplanError(f"n_head {self.n_head} must divide n_embd {self.n_embd}")
        slides = self.layer_types and kind_of(number, "layer_types", self.layer_types, SLIDES)
        attention = SelfAttention(
            heads=self.n_head,
            kv_heads=self.n_head,
            width=self.n_embd // self.n_head,
            window=self.sliding_window if slides else None,
            rotated=0,
            fused="c_attn",
            output="c_proj",
            bias=True,
            output_bias=True,
        )
        mlp = MLP(
            width=self.n_inner or 4 * self.n_embd, activation=self.activation_function, bias=True
        )
        mlp = replace(mlp, gate=None, up="c_fc", down="c_proj", activation_name="act")
        return Layer(
            (
                Block("attn", attention, "add_attention", "ln_1"),
                Block("mlp", mlp, "add_mlp", "ln_2"),
            )
        )


class GptOss(Mixture):
    """`model_type: gpt_oss`."""

    full_every: ClassVar[int | None] = 2
    usual_experts: ClassVar[int] = 128
    usual_rope: ClassVar[str] = "yarn"
    fixed: ClassVar[dict[str, Any]] = {"swiglu_alpha": 1.702}
    ignored: ClassVar[list[str]] = ["experts_per_token"]

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: float = 7.0

    def mixer(self, layer: int) -> Mixer:
        return replace(self.attention(layer), sinks=True)

    def mlp(self, width: int) -> MLP:
        return MLP(width=width, activation=OPEN_AI_GATE, bias=True, limit=self.swiglu_limit)

    def feed_forward(self, layer: int) -> FeedForward:
        form = {"router": "router", "router_bias": True, "inputs_first": True, "interleaved": True}
        return self.experts(self.intermediate_size, normalize=True, **form)
