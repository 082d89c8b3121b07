"""Llama 4's rotation and experts, as operators.

transformers rotates with complex numbers, and runs every expert on every token, most of them at a
weight of zero. A mixture whose experts or router a user has hooked or replaced stays as it is.
"""

from typing import Any

import torch
from torch import Tensor

from shardplan.importers.torch.kernels.stated import stated
from shardplan.importers.torch.kernels.stock import is_stock


def _rotation(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, ...]:
    """Rotate queries and keys, which are (batch, length, heads, width)."""
    cos, sin = torch.view_as_real(freqs_cis)[:, None].repeat_interleave(2, 3).unbind(-1)

    def rotated(x: Tensor) -> Tensor:
        operands = x.flatten(2), cos, sin
        (y,) = stated("RotaryEmbedding", operands, {"in_pairs": True}, heads=x.shape[2])
        return y.view(x.shape)

    return rotated(xq), rotated(xk)


def _mixture(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
    """Run each token's own experts. Its weight scales an expert's input, and not its result."""
    if not (is_stock(self.experts, "Llama4TextExperts") and is_stock(self.router, "Llama4Router")):
        return None
    x, experts, weighing = hidden_states, self.experts, {"weighs_inputs": True}
    _, logits = self.router(x.flatten(0, -2))
    rules = {"k": self.top_k, "scoring": "sigmoid", "normalize": False}
    weights, choices = stated("Router", [logits.view(*x.shape[:-1], -1)], **rules)

    def matmul(rows: Tensor, weight: Tensor, parts: int) -> list[Tensor]:
        form = {"output_num": parts, "transpose_b": False}
        return stated("GroupedMatMul", [rows, weight.to(rows.dtype)], {"choices": choices}, **form)

    rows, *routes = stated("Dispatch", [x, weights, choices], weighing, experts=self.num_experts)
    gate, up = matmul(rows, experts.gate_up_proj, 2)
    (rows,) = matmul(experts.act_fn(gate) * up, experts.down_proj, 1)
    (routed,) = stated("Combine", [rows, *routes], weighing, k=self.top_k)
    return (routed + self.shared_expert(x)).flatten(0, -2), logits


RESTATED = {"llama4": {"apply_rotary_emb": _rotation, "Llama4TextMoe.forward": _mixture}}
