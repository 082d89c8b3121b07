"""A tensor's copies under autograd: how they go forward, come again, and send gradients back.

A value and its place in autograd's graph are held apart. An anchor has the value's shape and no
memory, so a copy can be freed as soon as the plan says, while gradients still find their way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan.exporters.torch.moves import Flight, Travel


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, value: list[Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return value[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def linked(anchor: Tensor | None, value: Tensor, back: Callable[[Tensor], Tensor]) -> Tensor:
    """`value`, whose gradient reaches the anchor through `back`."""
    if anchor is None:
        return value
    found: Tensor = _Link.apply(anchor, [value], back)
    return found


def hollow(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor of this shape that takes no memory."""
    return (
        like.new_zeros((), dtype=dtype).expand(*shape) if shape else like.new_zeros((), dtype=dtype)
    )


def anchor_of(x: Tensor) -> Tensor | None:
    """None if it needs no gradient."""
    if not x.requires_grad:
        return None
    return linked(x, hollow(x, x.shape, x.dtype), lambda gradient: gradient)


class Again:
    """A copy that is dropped after the forward pass, and made again for the backward pass.

    It lasts as long as something refers to it, which autograd does until its last use.
    """

    def __init__(self, origin: "Again | Tensor", path: Callable[[Tensor], Travel]) -> None:
        self._origin: Again | Tensor | None = origin
        self._path = path
        self._flight: Flight | None = None

    def start(self) -> Flight:
        """Nothing happens a second time."""
        if self._flight is None:
            origin, self._origin = self._origin, None
            assert origin is not None
            value = origin.start().result() if isinstance(origin, Again) else origin
            self._flight = Flight(self._path(value))
        return self._flight


class _Dropped(NamedTuple):
    again: Again
    view: tuple[Sequence[int], Sequence[int], int]


@contextmanager
def dropping(copies: Sequence[tuple[Tensor, Again]]) -> Iterator[None]:
    """Whatever autograd saves of these copies is replaced by the way to make them again."""
    by_storage = {id(x.untyped_storage()): (x.storage_offset(), again) for x, again in copies}

    def pack(saved: Tensor) -> Tensor | _Dropped:
        if (found := by_storage.get(id(saved.untyped_storage()))) is None:
            return saved.detach()
        offset = int(saved.storage_offset() - found[0])
        return _Dropped(found[1], (saved.shape, saved.stride(), offset))

    def unpack(saved: Tensor | _Dropped) -> Tensor:
        if not isinstance(saved, _Dropped):
            return saved
        copy, (shape, strides, offset) = saved.again.start().result(), saved.view
        return copy.as_strided(shape, strides, copy.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    by_storage.clear()  # autograd keeps `pack`


def before_backward(results: Sequence[Tensor], copies: list[Again]) -> None:
    """Start these when an operator's backward pass does, whatever its kernel saved on this rank."""

    def start(_: object) -> None:
        while copies:
            copies.pop(0).start()

    for result in results:
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(start)
