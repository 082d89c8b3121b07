"""A call that a trace sees as one node, and that keeps only its operands for its backward pass.

It runs transformers' own function, which is a published kernel where one is installed, and else is
written in torch. Either way the result is the module's own.
"""

import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def _delta_rule(function: Any, query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Any:
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    return function(query, key, value, **others, use_qk_l2norm_in_kernel=True)[0]


def _attention(function: Any, query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Any:
    groups, mask = query.shape[1] // key.shape[1], others.pop("mask", None)
    module = SimpleNamespace(num_key_value_groups=groups, sinks=others.get("sinks"), training=False)
    return function(module, query, key, value, mask, **others)[0].transpose(1, 2)


def place_images(x: Tensor, images: Tensor, places: Tensor, *, add: bool) -> Tensor:
    """Do as the operator PlaceImages does."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    placed = images[rows, places.clamp(min=0)].to(x.dtype)
    return torch.where(places[..., None] >= 0, x + placed if add else placed, x)


# By the operator that it becomes, how to call the function.
_CALLS: dict[str, Callable[..., Tensor]] = {
    "CausalConv": lambda f, x, weight, bias=None: f(x.mT, weight, bias, activation="silu").mT,
    "GatedDeltaRule": _delta_rule,
    "Mamba2": lambda f, x, dt, **others: f(x, dt, **others, dt_softplus=True),
    "Attention": _attention,
    "PlaceImages": lambda _, **operands: place_images(**operands),
}


def opaque(
    type: str, function: str, operands: Mapping[str, Tensor | None], /, **settings: Any
) -> Tensor:
    """Call `function`, a name like `module:name`. The result has the first operand's form."""
    given = {name: x for name, x in operands.items() if x is not None}
    call = {"type": type, "function": function, "names": list(given), "settings": settings}
    result: Tensor = _forward(list(given.values()), json.dumps(call))
    return result


def _run(operands: Sequence[Tensor], text: str) -> Tensor:
    call = json.loads(text)
    module, _, name = call["function"].partition(":")
    function = getattr(importlib.import_module(module), name) if module else None
    named = dict(zip(call["names"], operands, strict=True))
    return _CALLS[call["type"]](function, **named, **call["settings"]).to(operands[0].dtype)


@torch.library.custom_op("shardplan::opaque", mutates_args=())
def _forward(operands: list[Tensor], call: str) -> Tensor:
    return _run(operands, call).clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("shardplan::opaque_backward", mutates_args=())
def _backward(gradient: Tensor, operands: list[Tensor], call: str) -> list[Tensor]:
    """It runs the function again. A custom operator starts with autograd switched off."""
    key = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(key.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(key.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
        floats = [x for x in leaves if x.requires_grad]
        made = torch.autograd.grad(_run(leaves, call), floats, gradient, materialize_grads=True)
    return [x.clone(memory_format=torch.contiguous_format) for x in made]


@_forward.register_fake
def _(operands: list[Tensor], call: str) -> Tensor:
    return operands[0].new_empty(operands[0].shape)


@_backward.register_fake
def _(gradient: Tensor, operands: list[Tensor], call: str) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands if x.is_floating_point()]


def _keep(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.call = inputs[1]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[list[Tensor | None], None]:
    operands = list(ctx.saved_tensors)
    made = iter(_backward(gradient, operands, ctx.call))
    return [next(made) if x.is_floating_point() else None for x in operands], None


_forward.register_autograd(_gradients, setup_context=_keep)
