"""Record an operator at once if one like it has been traced before, as in all later layers.

torch's tracer takes over a millisecond to work out a result's shape and to describe its node. A
model's layers repeat, so nearly every call has the same operator and shapes as an earlier one.
"""

import contextlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_slot, set_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout)
_MOST_KNOWN = 100_000


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class _NotPlainError(Exception):
    """An argument is a real tensor, or has a size that depends on data."""


# By an operator and its arguments' forms: the form of its result, or of each in a list of them.
_KNOWN: dict[Hashable, Any] = {}


class Repeats(TorchDispatchMode):
    """It stands above the tracer, and leaves it all that is new."""

    def __init__(self, tracer: Any, fake_mode: Any) -> None:
        super().__init__()
        self._tracer, self._fake_mode = tracer, fake_mode

    def __torch_dispatch__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        if function is torch.ops.prim.device.default and isinstance(given[0], FakeTensor):
            return given[0].fake_device
        try:
            key = function, _form_of(given), tuple(named), _form_of([*named.values()])
            if key in _KNOWN:
                return self._repeated(function, given, named, _KNOWN[key])
        except _NotPlainError:
            return function(*given, **named)
        made = function(*given, **named)
        self._learn(key, function, given, made)
        return made

    def _learn(self, key: Hashable, function: Any, given: Any, made: Any) -> None:
        """Only from a call that became one node of its own, and made plain tensors."""
        tensors = made if isinstance(made, list | tuple) else [made]
        if not (tensors and all(isinstance(x, FakeTensor) for x in tensors)):
            return
        slot = get_proxy_slot(tensors[0], self._tracer, None)
        node: Any = slot and slot.proxy.node
        node = node.args[0] if node and node.target is operator.getitem else node
        is_in_place = function._schema.is_mutable
        if node and node.target is function and not (is_in_place and made is not given[0]):
            if len(_KNOWN) >= _MOST_KNOWN:
                _KNOWN.clear()
            with contextlib.suppress(_NotPlainError):
                _KNOWN[key] = None if is_in_place else (type(made), _form_of(tensors))

    def _repeated(self, function: Any, given: Any, named: Any, known: Any) -> Any:
        def node_of(x: Any) -> Any:
            return get_proxy_slot(x, self._tracer).proxy.node if isinstance(x, Tensor) else x

        graph, arguments = self._tracer.graph, fx.node.map_aggregate((given, named), node_of)
        node = graph.call_function(function, *arguments)
        if known is None:
            return self._as_result_of(node, given[0])
        kind, forms = known
        if kind is FakeTensor:
            return self._as_result_of(node, self._fake(forms[0]))
        items = (graph.call_function(operator.getitem, (node, at)) for at in range(len(forms)))
        return kind(map(self._as_result_of, items, map(self._fake, forms)))

    def _as_result_of(self, node: fx.Node, x: Tensor) -> Tensor:
        set_proxy_slot(x, self._tracer, _ProxyTensor(fx.Proxy(node, self._tracer), None))
        node.meta["val"] = x
        return x

    def _fake(self, form: _Form) -> Tensor:
        shape, strides, offset, dtype, device = form
        extent = offset + 1 + sum(map(operator.mul, shape, strides))
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            empty = torch.empty(extent, dtype=dtype, device="meta").as_strided(
                shape, strides, offset
            )
            return FakeTensor(self._fake_mode, empty, device)


def _form_of(x: Any) -> Any:
    if isinstance(x, FakeTensor) and not x._has_symbolic_sizes_strides:
        return _Form(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.fake_device)
    if isinstance(x, list | tuple):
        return tuple(map(_form_of, x))
    if isinstance(x, _PLAIN):
        return type(x), x
    raise _NotPlainError
