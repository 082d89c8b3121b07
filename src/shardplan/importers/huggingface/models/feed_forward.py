"""The graphs of feed-forward blocks: MLPs, and mixtures of experts."""

from dataclasses import replace
from typing import Any

from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import (
    MLP,
    Experts,
    ExpertsBesideMLP,
    LayerInput,
)
from shardplan.importers.huggingface.models.modules import Modules

OPEN_AI_GATE = "swiglu_oai"  # quick_gelu of the gate, times one more than the other half


def mlp(part: MLP, add: Modules, name: str, x: Tensor, outputs: int | None = None) -> Any:
    """Add one that has so many `outputs`, or else as many as inputs."""
    if part.gate == part.up:
        both = add.linear(f"{name}.{part.up}", x, 2 * part.width, part.bias)
        halves = add.split(f"{name}.split", both, part.width, part.width)
    else:
        words = filter(None, (part.gate, part.up))
        halves = [add.linear(f"{name}.{word}", x, part.width, part.bias) for word in words]
    y = _activated(part, add, name, *halves)
    return add.linear(f"{name}.{part.down}", y, outputs or x.shape[-1], part.bias)


def _activated(part: MLP, add: Modules, name: str, gate: Tensor, up: Tensor | None = None) -> Any:
    activation = part.activation
    if up and part.limit is not None:
        gate = add.op("Clip", f"{name}.clip_gate", gate, max=part.limit)
        up = add.op("Clip", f"{name}.clip_up", up, min=-part.limit, max=part.limit)
    if up and activation == OPEN_AI_GATE:
        activation, up = "quick_gelu", add.op("Add", f"{name}.add_one", up, scalars=(None, 1))
    gate = add.activation(f"{name}.{part.activation_name}", gate, activation)
    return add.op("Mul", f"{name}.mul", gate, up) if up else gate


def experts(part: Experts, add: Modules, name: str, x: Tensor) -> Any:
    """Add a router, the routed experts, and any shared one."""
    chosen, y = _chosen(part, add, name, x), x
    if part.latent:
        y = add.linear(f"{name}.fc1_latent_proj", y, part.latent, part.latent_bias)
    y = _routed(part, add, f"{name}.experts", y, *chosen)
    if part.latent:
        y = add.linear(f"{name}.fc2_latent_proj", y, x.shape[-1], part.latent_bias)
    if not part.shared:
        return y
    path = f"{name}.{part.shared_name}"
    shared = mlp(part.shared, add, path, x)
    if part.shared_gate:
        gate = add.op("Sigmoid", f"{name}.sigmoid", add.linear(f"{path}_gate", x, 1))
        shared = add.op("Mul", f"{name}.mul", gate, shared)
    return add.op("Add", f"{name}.add", y, shared)


def _chosen(part: Experts, add: Modules, block: str, x: Tensor) -> Any:
    """Add the router, which gives each token's weights and choices."""
    name = f"{block}.{part.router}"
    logits = add.linear(name, x, part.count, part.router_bias)
    rules = {"k": part.choices, "scoring": part.scoring, "normalize": part.normalize}
    return add.op("Router", f"{name}.router", logits, **rules)


def _routed(part: Experts, add: Modules, name: str, x: Tensor, *chosen: Tensor) -> Any:
    def matmul(word: str, rows: Tensor, width: int, parts: int) -> Any:
        sizes = parts * width, rows.shape[-1]
        shape = sizes[::-1] if part.inputs_first else sizes
        operands = [rows, add.parameter(f"{name}.{word}_proj", part.count, *shape)]
        if part.expert.bias:
            operands.append(add.parameter(f"{name}.{word}_proj_bias", part.count, sizes[0]))
        form = {"transpose_b": not part.inputs_first, "interleaved": part.interleaved and parts > 1}
        attributes = {"output_num": parts, "imbalance": part.imbalance, **form}
        return add.op("GroupedMatMul", f"{name}.{word}", *operands, **attributes)

    rows, *routes = add.op("Dispatch", f"{name}.dispatch", x, *chosen, experts=part.count)
    width = part.expert.width
    halves = (
        matmul("gate_up", rows, width, 2) if part.expert.gate else [matmul("up", rows, width, 1)]
    )
    rows = matmul("down", _activated(part.expert, add, name, *halves), x.shape[-1], 1)
    return add.op("Combine", f"{name}.combine", rows, *routes, k=part.choices)


def experts_beside_mlp(part: ExpertsBesideMLP, add: Modules, layer: str, x: Tensor) -> Any:
    """Its router has a scale for each input and for each expert. All are modules of the layer."""
    before, after = f"{layer}.pre_feedforward_layernorm", f"{layer}.post_feedforward_layernorm"
    dense = mlp(part.mlp, add, f"{layer}.mlp", add.norm(before, x, part.norm))
    dense = add.norm(f"{after}_1", dense, part.norm)
    router, hidden = f"{layer}.router", x.shape[-1]
    scale = add.parameter(f"{router}.scale", hidden)
    y = add.op("RMSNorm", f"{router}.norm", x, scale, epsilon=part.norm.epsilon)
    y = add.scaled(f"{router}.mul", y, hidden**-0.5)
    weights, choices = _chosen(replace(part.experts, router="proj"), add, router, y)
    scales = add.parameter(f"{router}.per_expert_scale", part.experts.count)
    scales = add.op("Gather", f"{router}.gather", scales, choices)
    weights = add.op("Mul", f"{router}.weigh", weights, scales)
    y = add.norm(f"{before}_2", x, part.norm)
    y = _routed(part.experts, add, f"{layer}.experts", y, weights, choices)
    return add.op("Add", f"{layer}.add_experts", dense, add.norm(f"{after}_2", y, part.norm))


def layer_input(part: LayerInput, add: Modules, layer: str, x: Tensor) -> Any:
    """Add a gate on this layer's own embedding, and the projection of that."""
    own = add.layer_inputs[add.layer]
    gate = add.linear(f"{layer}.per_layer_input_gate", x, own.shape[-1])
    y = add.op("Mul", f"{layer}.mul", add.activation(f"{layer}.act_fn", gate, part.activation), own)
    return add.linear(f"{layer}.per_layer_projection", y, x.shape[-1])
