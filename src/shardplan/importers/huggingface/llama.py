"""The graphs of Llama and its relatives: Mistral, Qwen2 and Qwen3."""

import string
from typing import Annotated, Any, ClassVar

import msgspec

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.decoder import (
    DecoderConfig,
    Size,
    activation,
    embedding,
    layer_numbers,
    linear,
    output_head,
)

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MAX_FURTHER_TOKENS = 8


class Llama(DecoderConfig, kw_only=True):
    """`model_type: llama`."""

    has_qk_norm: ClassVar[bool] = False  # whether query and key heads have an RMSNorm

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
    # Megatron-LM's key. transformers trains no such head, whatever `num_nextn_predict_layers` says.
    mtp_num_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_FURTHER_TOKENS)] | None = 0

    @property
    def positions(self) -> int:
        return self.max_position_embeddings

    def has_bias(self, projection: str) -> bool:
        """Say whether a linear layer, such as `q_proj`, has one."""
        return self.attention_bias if projection in ATTENTION_PROJECTIONS else self.mlp_bias

    def build(self, graph: Graph, input_ids: Tensor) -> Any:
        layers = layer_numbers(self.num_hidden_layers)
        x = embedding(graph, "model.embed_tokens", input_ids, self.vocab_size, self.hidden_size)
        for layer in layers:
            x = self.layer(graph, f"model.layers.{layer}", x, layer)
        x = self.norm(graph, "model.norm", x)
        return output_head(graph, x, "model.embed_tokens.weight", tied=self.tie_word_embeddings)

    def layer(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        """Add attention and a feed-forward block, each with its norm and its residual sum."""
        normed = self.norm(graph, f"{name}.input_layernorm", x)
        attended = self.attention(graph, f"{name}.self_attn", normed, layer)
        x = graph.op("Add", x, attended, name=f"{name}.add_attention")
        normed = self.norm(graph, f"{name}.post_attention_layernorm", x)
        fed = self.feed_forward(graph, f"{name}.mlp", normed, layer)
        return graph.op("Add", x, fed, name=f"{name}.add_mlp")

    def add_further_tokens(self, graph: Graph, loss: Any) -> None:
        """As DeepSeek-V3 does: each head is one more layer, between the model's own two tables.

        It reads the last hidden state and the next token's embedding. Its names have no number, so
        it stays with the output head, as it does in Megatron-LM.
        """
        table, ids = "model.embed_tokens.weight", graph.tensors["input_ids"]
        head = table if self.tie_word_embeddings else "lm_head.weight"
        x: Any = graph.tensors["model.norm"]
        for letter in string.ascii_lowercase[: self.mtp_num_layers or 0]:
            name = f"mtp.{letter}"
            shifted = graph.input(f"{name}.input_ids", ids.shape, ids.dtype)
            embedded: Any = graph.op("Embedding", table, shifted, name=f"{name}.embed_tokens")
            both = self.norm(graph, f"{name}.enorm", embedded), self.norm(graph, f"{name}.hnorm", x)
            x = graph.op("Concat", *both, name=f"{name}.concat", axis=2)
            x = linear(graph, f"{name}.eh_proj", x, self.hidden_size)
            x = self.layer(graph, name, x, self.num_hidden_layers - 1)
            x = self.norm(graph, f"{name}.norm", x)
            logits = graph.op("MatMul", x, head, name=f"{name}.lm_head", transpose_b=True)
            labels = graph.input(f"{name}.labels", ids.shape, ids.dtype)
            own = graph.op("CrossEntropy", logits, labels, name=f"{name}.loss", training_only=True)
            loss = graph.op("Add", loss, own, name=f"{name}.add_loss")

    def norm(self, graph: Graph, name: str, x: Tensor, heads: int = 1) -> Any:
        """Add an RMSNorm of each head."""
        weight = graph.parameter(f"{name}.weight", (x.shape[-1] // heads,))
        return graph.op("RMSNorm", x, weight, name=name, heads=heads, epsilon=self.rms_norm_eps)

    def _linear(self, graph: Graph, block: str, projection: str, x: Tensor, width: int) -> Any:
        return linear(graph, f"{block}.{projection}", x, width, bias=self.has_bias(projection))

    def attention(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        """Add a layer's attention block."""
        heads = self.num_attention_heads
        if not self.head_dim and self.hidden_size < heads:
            raise ShardplanError(
                f"hidden_size {self.hidden_size} can't hold {heads} heads; set head_dim"
            )
        kv_heads = self.num_key_value_heads or heads
        width = self.head_dim or self.hidden_size // heads
        operands = []
        for letter, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            operand = self._linear(graph, name, f"{letter}_proj", x, count * width)
            if letter != "v":
                if self.has_qk_norm:
                    operand = self.norm(graph, f"{name}.{letter}_norm", operand, count)
                operand = graph.op(
                    "RotaryEmbedding", operand, name=f"{name}.{letter}_rotary", heads=count
                )
            operands.append(operand)
        x = graph.op(
            "Attention", *operands, name=name, heads=heads, causal=True, window=self.window(layer)
        )
        return self._linear(graph, name, "o_proj", x, self.hidden_size)

    def feed_forward(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        """Add a layer's feed-forward block."""
        return self.mlp(graph, name, x, self.intermediate_size)

    def mlp(self, graph: Graph, name: str, x: Tensor, width: int) -> Any:
        """Add a gated MLP of this inner width."""
        gate = self._linear(graph, name, "gate_proj", x, width)
        up = self._linear(graph, name, "up_proj", x, width)
        gate = graph.op(activation(self.hidden_act), gate, name=f"{name}.act_fn")
        gated = graph.op("Mul", gate, up, name=f"{name}.mul")
        return self._linear(graph, name, "down_proj", gated, self.hidden_size)


class Mistral(Llama):
    """`model_type: mistral`."""

    all_layers_slide: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096

    def has_bias(self, projection: str) -> bool:
        return False


class Qwen2(Llama):
    """`model_type: qwen2`."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def has_bias(self, projection: str) -> bool:
        return projection in ("q_proj", "k_proj", "v_proj")

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen3(Qwen2):
    """`model_type: qwen3`."""

    has_qk_norm: ClassVar[bool] = True

    head_dim: Size | None = 128

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS
