"""The graph of a layer: its blocks, with their norms and their residual sums."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models import attention, description, feed_forward, recurrent
from shardplan.importers.huggingface.models.description import Block, Layer, Norm
from shardplan.importers.huggingface.models.modules import Modules

# Each takes its part, the modules, a name and the input.
_PARTS: dict[type, Callable[..., Any]] = {
    description.SelfAttention: attention.self_attention,
    description.LatentAttention: attention.latent_attention,
    description.CompressedAttention: attention.compressed_attention,
    description.GatedDelta: recurrent.gated_delta,
    description.Mamba2: recurrent.mamba2,
    description.MLP: feed_forward.mlp,
    description.Experts: feed_forward.experts,
    description.ExpertsBesideMLP: feed_forward.experts_beside_mlp,
    description.LayerInput: feed_forward.layer_input,
}


def add_layer(
    layer: Layer, add: Modules, name: str, x: Tensor, norm: Norm, streams: int = 1
) -> Any:
    """`x` is the residual stream, or so many of them side by side."""

    def normed(module: str | None, y: Tensor) -> Any:
        return add.norm(f"{name}.{module}", y, norm) if module else y

    def result(block: Block, y: Tensor) -> Any:
        module = f"{name}.{block.name}" if block.name else name
        return normed(block.after, _PARTS[type(block.part)](block.part, add, module, y))

    if layer.parallel:
        first, second = layer.blocks
        y = normed(first.before, x)
        y = add.op("Add", f"{name}.{first.sum}", result(first, y), result(second, y))
        return add.op("Add", f"{name}.{second.sum}", y, x)
    for block in layer.blocks:
        if block.streams:
            y, weights = read_streams(add, f"{name}.{block.streams}", x, norm, streams)
            y = result(block, normed(block.before, y))
            x = add.op("WriteStreams", f"{name}.{block.sum}", x, y, weights, streams=streams)
        else:
            x = add.op("Add", f"{name}.{block.sum}", x, result(block, normed(block.before, x)))
    if not layer.scaled:
        return x
    return add.op("Mul", f"{name}.scale", x, add.graph.constant(f"{name}.layer_scalar", (1,)))


def read_streams(
    add: Modules, name: str, x: Tensor, norm: Norm, streams: int, *, is_last: bool = False
) -> Any:
    """Add the sum of the streams. Unless it `is_last`, also give the weights for writing back."""
    prefix, logits, scales = ("hc_", streams, 1) if is_last else ("", streams * (streams + 2), 3)
    normed = add.norm(f"{name}.input_norm", x, replace(norm, has_weight=False))
    weight = add.parameter(f"{name}.{prefix}fn", logits, x.shape[-1])
    y = add.op("MatMul", name, normed, weight, transpose_b=True)
    vectors = (
        add.parameter(f"{name}.{prefix}base", logits),
        add.parameter(f"{name}.{prefix}scale", scales),
    )
    return add.op("ReadStreams", f"{name}.read", x, y, *vectors, streams=streams)
