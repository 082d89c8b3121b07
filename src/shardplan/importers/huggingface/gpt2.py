"""The graph of GPT-2."""

from typing import Any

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


class GPT2(DecoderConfig):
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

    @property
    def positions(self) -> int:
        return self.n_positions

    def build(self, graph: Graph, input_ids: Tensor) -> Any:
        layers, length = layer_numbers(self.n_layer), input_ids.shape[1]
        if self.add_cross_attention:
            raise ShardplanError(
                "add_cross_attention needs an encoder's states; set it to false, or build the"
                " model and use from_torch"
            )
        if length > self.n_positions:
            key = "max_position_embeddings" if self.max_position_embeddings else "n_positions"
            raise ShardplanError(
                f"the model has learned {self.n_positions} positions, not {length}; use a sequence"
                f" of at most {self.n_positions}, or raise {key}"
            )
        x = embedding(graph, "transformer.wte", input_ids, self.vocab_size, self.n_embd)
        position_ids = graph.constant("position_ids", (1, length), "int64")
        positions = embedding(graph, "transformer.wpe", position_ids, self.n_positions, self.n_embd)
        x = graph.op("Add", x, positions, name="transformer.add_positions")
        for layer in layers:
            name = f"transformer.h.{layer}"
            normed = self._norm(graph, f"{name}.ln_1", x)
            attended = self._attention(graph, f"{name}.attn", normed, layer)
            x = graph.op("Add", x, attended, name=f"{name}.add_attention")
            mixed = self._mlp(graph, f"{name}.mlp", self._norm(graph, f"{name}.ln_2", x))
            x = graph.op("Add", x, mixed, name=f"{name}.add_mlp")
        x = self._norm(graph, "transformer.ln_f", x)
        return output_head(graph, x, "transformer.wte.weight", tied=self.tie_word_embeddings)

    def _norm(self, graph: Graph, name: str, x: Tensor) -> Any:
        vectors = [graph.parameter(f"{name}.{part}", (self.n_embd,)) for part in ("weight", "bias")]
        return graph.op("LayerNorm", x, *vectors, name=name, epsilon=self.layer_norm_epsilon)

    def _attention(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        x = linear(graph, f"{name}.c_attn", x, 3 * self.n_embd, bias=True, transposed=False)
        operands = graph.op("Split", x, name=f"{name}.split", axis=2, output_num=3)
        mask = {"causal": True, "window": self.window(layer)}
        x = graph.op("Attention", *operands, name=name, heads=self.n_head, **mask)
        return linear(graph, f"{name}.c_proj", x, self.n_embd, bias=True, transposed=False)

    def _mlp(self, graph: Graph, name: str, x: Tensor) -> Any:
        width = self.n_inner or 4 * self.n_embd
        x = linear(graph, f"{name}.c_fc", x, width, bias=True, transposed=False)
        x = graph.op(activation(self.activation_function), x, name=f"{name}.act")
        return linear(graph, f"{name}.c_proj", x, self.n_embd, bias=True, transposed=False)
