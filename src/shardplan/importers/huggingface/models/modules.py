"""torch's small modules as operators, with their parameters under transformers' names."""

from dataclasses import dataclass, field
from typing import Any

from shardplan.errors import unknown
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import Norm

# By transformers' name, the operators of an activation.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ("SiLU",)),
    **{type.lower(): (type,) for type in ("ReLU", "Tanh", "Sigmoid")},
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), ("GeLU",)),
    "quick_gelu": ("FastGeLU",),
    "relu2": ("ReLU", "Square"),
}


@dataclass
class Modules:
    """They are added to `graph`. With `inputs_first`, a linear layer's weight is (in, out)."""

    graph: Graph
    inputs_first: bool = False
    layer: int = 0  # the number of the one that is being added
    # By layer: what its attention leaves for later ones, and its own embedding.
    shared: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    layer_inputs: dict[int, Tensor] = field(default_factory=dict)

    def op(self, type: str, name: str, *inputs: Tensor | str, **attributes: Any) -> Any:
        """Add an operator."""
        return self.graph.op(type, *inputs, name=name, **attributes)

    def parameter(self, name: str, *shape: int) -> Tensor:
        """Add a weight."""
        return self.graph.parameter(name, shape)

    def linear(self, name: str, x: Tensor, width: int, bias: bool = False) -> Any:
        """Add an `nn.Linear`."""
        shape = (x.shape[-1], width) if self.inputs_first else (width, x.shape[-1])
        weight = self.parameter(f"{name}.weight", *shape)
        x = self.op("MatMul", name, x, weight, transpose_b=not self.inputs_first)
        return self.biased(name, x) if bias else x

    def biased(self, name: str, x: Tensor) -> Any:
        """Add a module's bias to its result."""
        bias = self.parameter(f"{name}.bias", x.shape[-1])
        return self.op("BiasAdd", f"{name}.add_bias", x, bias)

    def embedding(self, name: str, ids: Tensor, rows: int, width: int) -> Any:
        """Add an `nn.Embedding`."""
        return self.op("Embedding", name, self.parameter(f"{name}.weight", rows, width), ids)

    def norm(self, name: str, x: Tensor, norm: Norm, heads: int = 1) -> Any:
        """Add a norm of each head."""
        parts = ("weight", "bias") if norm.type == "LayerNorm" else ("weight",)
        width = x.shape[-1] // heads
        vectors = [self.parameter(f"{name}.{part}", width) for part in parts if norm.has_weight]
        return self.op(norm.type, name, x, *vectors, heads=heads, epsilon=norm.epsilon)

    def activation(self, name: str, x: Tensor, activation: str) -> Any:
        """Add the operators for one of transformers' activation names."""
        if activation.lower() not in _ACTIVATIONS:
            raise unknown("activation", activation, _ACTIVATIONS)
        for number, type in enumerate(_ACTIVATIONS[activation.lower()]):
            x = self.op(type, f"{name}.{type.lower()}" if number else name, x)
        return x

    def scaled(self, name: str, x: Tensor, factor: float) -> Any:
        """Add a product with a number."""
        return self.op("Mul", name, x, scalars=(None, factor))

    def split(self, name: str, x: Tensor, *widths: int, groups: int = 1) -> Any:
        """Cut the last dimension, in which each of `groups` runs has a share of every part."""
        parts = {"sizes": widths} if len(set(widths)) > 1 else {"output_num": len(widths)}
        return self.op("Split", name, x, axis=2, groups=groups, **parts)
