"""What the graphs of decoder-only language models have in common."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import msgspec

from shardplan.errors import ShardplanError, either, unknown
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor

MAX_LAYERS = 10_000
DEFAULT_SEQUENCE = 2048

Size = Annotated[int, msgspec.Meta(gt=0)]

_LAYER_TYPES = ("full_attention", "sliding_attention")
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "SiLU"),
    **{type.lower(): type for type in ("ReLU", "Tanh", "Sigmoid")},
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "GeLU"),
    "quick_gelu": "FastGeLU",
}


class DecoderConfig(msgspec.Struct):
    """The keys of a config that decide its graph. Those left out take transformers' defaults."""

    all_layers_slide: ClassVar[bool] = False

    layer_types: list[str] | None = None
    sliding_window: Size | None = None

    @property
    @abstractmethod
    def positions(self) -> int:
        """The longest sequence that the model was made for."""

    @abstractmethod
    def build(self, graph: Graph, input_ids: Tensor) -> Tensor:
        """Add everything up to the logits."""

    def add_further_tokens(self, graph: Graph, loss: Tensor) -> None:
        """Add any heads that predict further tokens, and add their losses to the next token's."""

    def slides(self, layer: int) -> bool:
        """Say whether a layer has the sliding window, in a config with no `layer_types`."""
        return self.all_layers_slide

    def window(self, layer: int) -> int | None:
        """Return how many keys a layer's query sees, if not all of them."""
        if not self.layer_types:
            return self.sliding_window if self.slides(layer) else None
        if layer >= len(self.layer_types):
            raise ShardplanError(
                f"layer_types lists {len(self.layer_types)} layers, and the model has more; give"
                " a type for each layer"
            )
        if (kind := self.layer_types[layer]) not in _LAYER_TYPES:
            raise ShardplanError(
                f"layer_types has {kind!r}, which this model_type can't price; use"
                f" {either(_LAYER_TYPES)}"
            )
        return self.sliding_window if kind == "sliding_attention" else None


def layer_numbers(count: int) -> range:
    """Number the layers, and refuse more than the limit."""
    if count > MAX_LAYERS:
        raise ShardplanError(f"{count:,} layers is past the limit of {MAX_LAYERS:,}; plan fewer")
    return range(count)


def activation(name: str) -> str:
    """Return the operator for one of transformers' activation names."""
    if name.lower() not in _ACTIVATIONS:
        raise unknown("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name.lower()]


def linear(
    graph: Graph, name: str, x: Tensor, width: int, *, bias: bool = False, transposed: bool = True
) -> Any:
    """Add `nn.Linear`, or with `transposed` off GPT-2's `Conv1D`, whose weight is (in, out)."""
    shape = (width, x.shape[-1]) if transposed else (x.shape[-1], width)
    weight = graph.parameter(f"{name}.weight", shape)
    x = graph.op("MatMul", x, weight, name=name, transpose_b=transposed)
    if not bias:
        return x
    vector = graph.parameter(f"{name}.bias", (width,))
    return graph.op("BiasAdd", x, vector, name=f"{name}.add_bias")


def embedding(graph: Graph, name: str, ids: Tensor, rows: int, width: int) -> Any:
    """Add an `nn.Embedding`."""
    return graph.op("Embedding", graph.parameter(f"{name}.weight", (rows, width)), ids, name=name)


def output_head(graph: Graph, x: Tensor, table: str, *, tied: bool) -> Any:
    """Add the matmul that gives the logits. A tied head reads the embedding's own table."""
    if tied:
        return graph.op("MatMul", x, table, name="lm_head", transpose_b=True)
    return linear(graph, "lm_head", x, graph.tensors[table].shape[0])
