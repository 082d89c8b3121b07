"""The graphs of the blocks that have a linear recurrence in attention's place."""

from dataclasses import replace
from typing import Any

from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import GatedDelta, Mamba2, Recurrent
from shardplan.importers.huggingface.models.modules import Modules


def gated_delta(part: GatedDelta, add: Modules, name: str, x: Tensor) -> Any:
    """Add Qwen3-Next's block, or Qwen3.5's."""
    keys, values, heads = part.key_heads * part.key_width, part.heads * part.width, part.heads
    if part.fused:
        both = add.linear(f"{name}.in_proj_qkvz", x, 2 * keys + 2 * values)
        widths = keys, keys, values, values
        *mixed, gate = add.split(f"{name}.split_qkvz", both, *widths, groups=part.key_heads)
        both = add.linear(f"{name}.in_proj_ba", x, 2 * heads)
        rate, step = add.split(f"{name}.split_ba", both, heads, heads, groups=part.key_heads)
        y = add.op("Concat", f"{name}.concat", *mixed, axis=2)
    else:
        widths_by_word = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        y, gate, rate, step = (
            add.linear(f"{name}.in_proj_{word}", x, width) for word, width in widths_by_word.items()
        )
    operands = add.split(f"{name}.split", _convolved(part, add, name, y), keys, keys, values)
    rate = add.op("Sigmoid", f"{name}.sigmoid", rate)
    speeds = [add.parameter(f"{name}.{word}", heads) for word in ("A_log", "dt_bias")]
    y = add.op("GatedDeltaRule", name, *operands, step, rate, *speeds, key_heads=part.key_heads)
    y = add.norm(f"{name}.norm", y, part.norm, heads)
    y = add.op("Mul", f"{name}.norm.mul", y, add.op("SiLU", f"{name}.norm.silu", gate))
    return add.linear(f"{name}.out_proj", y, x.shape[-1])


def mamba2(part: Mamba2, add: Modules, name: str, x: Tensor) -> Any:
    """Its norm comes after the gate, and is of each group, with a weight for every channel."""
    keys, values, heads = part.key_heads * part.key_width, part.heads * part.width, part.heads
    widths = values, values + 2 * keys, heads
    y = add.linear(f"{name}.in_proj", x, sum(widths), part.bias)
    gate, y, step = add.split(f"{name}.split_gates", y, *widths)
    y = _convolved(part, add, name, y, part.convolution_bias)
    value, key, query = add.split(f"{name}.split", y, values, keys, keys)
    by_head = [add.parameter(f"{name}.{word}", heads) for word in ("A_log", "dt_bias", "D")]
    sizes = {"key_heads": part.key_heads, "chunk": part.chunk}
    y = add.op("Mamba2", name, query, key, value, step, *by_head, **sizes)
    y = add.op("Mul", f"{name}.norm.mul", y, add.op("SiLU", f"{name}.norm.silu", gate))
    if part.key_heads == 1:
        y = add.norm(f"{name}.norm", y, part.norm)
    else:
        y = add.norm(f"{name}.norm", y, replace(part.norm, has_weight=False), part.key_heads)
        y = add.op("Mul", f"{name}.norm.scale", y, add.parameter(f"{name}.norm.weight", values))
    return add.linear(f"{name}.out_proj", y, x.shape[-1], part.bias)


def _convolved(part: Recurrent, add: Modules, block: str, x: Tensor, bias: bool = False) -> Any:
    name, channels = f"{block}.conv1d", x.shape[-1]
    weights = [add.parameter(f"{name}.weight", channels, 1, part.taps)]
    if bias:
        weights.append(add.parameter(f"{name}.bias", channels))
    return add.op("CausalConv", name, x, *weights)
