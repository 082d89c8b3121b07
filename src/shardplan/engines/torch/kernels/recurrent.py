"""The recurrences and their convolution, run by the module's own functions on a device's heads."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import Kernel, Local, wide
from shardplan.importers.torch.kernels.opaque import opaque


def _run(local: Local, **operands: Tensor | None) -> Tensor:
    exact: Any = local.call.exact
    return opaque(local.info.type, exact["function"], operands, **exact["settings"])


def _by_head(local: Local, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    widths = (*[local.info.size_of("width")] * 2, local.info.size_of("value_width"))
    return [x.unflatten(2, (-1, n)) for x, n in zip((query, key, value), widths, strict=True)]


def _convolution(local: Local, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    return _run(
        local, x=x, weight=weight.squeeze(1).to(x.dtype), bias=bias[0].to(x.dtype) if bias else None
    )


def _delta_rule(local: Local, *inputs: Tensor) -> Tensor:
    (query, key, value), (decay, rate, *speeds) = _by_head(local, *inputs[:3]), inputs[3:]
    if speeds:
        log, bias = (each.to(wide(each)) for each in speeds)
        decay = -log.exp() * functional.softplus(decay + bias)
    return _run(local, value=value, query=query, key=key, g=decay, beta=rate).flatten(2)


def _scan(local: Local, *inputs: Tensor) -> Tensor:
    (query, key, value), (step, log, bias, skip) = _by_head(local, *inputs[:3]), inputs[3:]
    speeds = -log.to(wide(log)).exp()
    return _run(local, x=value, dt=step, A=speeds, B=key, C=query, D=skip, dt_bias=bias).flatten(2)


KERNELS: dict[str, Kernel] = {
    "CausalConv": _convolution,
    "GatedDeltaRule": _delta_rule,
    "Mamba2": _scan,
}
