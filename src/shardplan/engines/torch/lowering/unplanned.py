"""The tensors that a plan doesn't move: masks, tables and whatever else it left out.

A device computes only the positions that it needs, by asking each operator's inputs for theirs.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from shardplan.engines.torch.kernels import KERNELS
from shardplan.engines.torch.kernels.substitutes import SUBSTITUTES
from shardplan.engines.torch.lowering.recording import Recording, is_random
from shardplan.engines.torch.shards.local import Context, Local
from shardplan.engines.torch.shards.moves import moved, unpriced
from shardplan.engines.torch.shards.ranks import (
    Ranks,
    Share,
    number_for,
    on_device,
    taken,
    unobserved,
)
from shardplan.engines.torch.shards.rows import Mixture
from shardplan.engines.torch.shards.weights import torch_dtype, typed
from shardplan.importers.torch.program import Original
from shardplan.importers.tracing.values import Call, Value
from shardplan.layout.layout import PARTIAL, Layout, Shape
from shardplan.layout.moves import StepKind
from shardplan.layout.shares import Positions
from shardplan.operators.rule import Operand

# A part of these is not made from a part of their inputs.
_WHOLE = ("Dropout", "Tile", "Unknown")


def run(local: Local, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return a call's results. An operator with no kernel here runs torch's own."""
    if original := local.call.exact.get("original"):
        known = dict(zip(local.call.inputs, operands, strict=True))
        with local.random() if is_random(original.function) else nullcontext():
            made = _as_written(original, known, local.context)
    else:
        made = KERNELS[local.call.info.type](local, *operands)
    return [each for each in tree_leaves(made) if isinstance(each, Tensor)]


def _as_written(original: Original, known: Mapping[Value, Tensor], context: Any) -> Any:
    mutates = getattr(getattr(original.function, "_schema", None), "is_mutable", False)

    def argument(given: Any) -> Any:
        if isinstance(given, torch.device):
            return context.ranks.device
        if not isinstance(given, Value):
            return given
        tensor = known[given] if given in known else context.part(given)
        return tensor.clone(memory_format=torch.contiguous_format) if mutates else tensor

    arguments, keywords = tree_map(argument, (list(original.arguments), dict(original.keywords)))
    return SUBSTITUTES.get(original.function, original.function)(*arguments, **keywords)


class Shard(NamedTuple):
    """This device's part of a tensor. A whole one is replicated."""

    x: Tensor
    layout: Layout


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Any) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def redistributed(ranks: Ranks, shape: Shape, shard: Shard, target: Layout) -> Tensor:
    """Under autograd, go from whole to split or back, or between two splits on the same axes."""

    def steps(source: Layout, target: Layout) -> Callable[[Tensor], Tensor]:
        kind: StepKind = "all_to_all"
        if ranks.replicated in (source, target):
            kind = "slice" if source == ranks.replicated else "all_gather"
        start = source if PARTIAL in target else source.finished()
        moves = (*unpriced("all_reduce", source, start), *unpriced(kind, start, target))
        return partial(moved, ranks, shape, moves)

    if shard.layout == target:
        return shard.x
    back = steps(target.finished(), shard.layout.finished())
    result: Tensor = _Redistribute.apply(shard.x, steps(shard.layout, target), back)
    return result


class Unplanned:
    """A kernel's `Context`. `shared` are the values that several others read.

    With no `recording` it computes at once, from real tensors, and keeps nothing.
    """

    def __init__(
        self,
        ranks: Ranks,
        source_of: Callable[[Value], Shard | None],
        shared: Iterable[Value],
        recording: Recording | None = None,
        at_once: "Unplanned | None" = None,
        salt: int = 0,
    ) -> None:
        """`at_once` has the module's real buffers, unless they are fake."""
        self.ranks, self._source_of, self._shared = ranks, source_of, set(shared)
        self._recording, self._at_once, self._salt = recording, at_once, salt
        self.is_fake, self.is_rerun = bool(recording and not at_once), False
        self.mixtures: dict[Value, Mixture] = {}
        self._numbers: dict[Call | Value, int] = {}
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def holds_now(self, key: Hashable, test: Callable[[Context], bool]) -> bool:
        with unobserved(), torch.no_grad():
            return self.is_fake or bool(self.once(key, lambda: test(self._at_once or self)))

    def random(self, origin: Call | Value, shard: Hashable = ()) -> AbstractContextManager[None]:
        number = self._numbers.setdefault(origin, len(self._numbers))
        salt = number_for(self._salt, number, shard)
        return self._recording.random(salt) if self._recording else nullcontext()

    def part(self, value: Value, share: Share | None = None) -> Tensor:
        share = self.ranks.share(value.shape, self.ranks.replicated) if share is None else share
        with torch.set_grad_enabled(self._recording is not None):
            return self._part(value, share, self._known if self._recording else {})

    def _part(self, value: Value, share: Share, known: dict[Hashable, Tensor]) -> Tensor:
        key = (value, *(each.tobytes() for each in share))
        if key in known:
            return known[key]
        if self._source_of(value) or value.call is None:
            return taken(self._whole(value), share).to(self.ranks.device)
        if value.same_as:
            return self._part(value.same_as, share, known)
        part = self._computed(value, value.call, share, known)
        return known.setdefault(key, part) if value in self._shared else part

    def _whole(self, value: Value) -> Tensor:
        ranks, dtype, source = self.ranks, torch_dtype(value.dtype), self._source_of(value)
        whole: Tensor
        if source:
            whole = self.once(
                value, lambda: redistributed(ranks, value.shape, source, ranks.replicated)
            )
            whole = typed(whole, value.dtype) if value.call or value.parameter else whole
        elif value.maker:
            with self.random(value) if is_random(value.maker.function) else nullcontext():
                made = tree_leaves(_as_written(value.maker, {}, self))
            whole = made[value.maker.result]
        else:
            elements = np.asarray(value.elements, dtype=float if dtype.is_floating_point else int)
            whole = on_device(elements, ranks.device).to(dtype)
        return whole.expand(value.shape) if whole.shape != value.shape else whole

    def _computed(
        self, value: Value, call: Call, wanted: Share, known: dict[Hashable, Tensor]
    ) -> Tensor:
        rule, passed = call.info.rule, _passed_on(call, value.index, wanted)

        def share(operand: Operand) -> Share:
            sizes = zip(operand, rule.shape(operand), strict=True)
            return [passed.get(factors, np.arange(size)) for factors, size in sizes]

        inputs, outputs = list(map(share, rule.inputs)), list(map(share, rule.outputs))
        operands = [self._part(x, at, known) for x, at in zip(call.inputs, inputs, strict=True)]
        made = run(Local(call, self.ranks.replicated, inputs, outputs, self), operands)
        left = zip(rule.outputs[value.index], wanted, strict=True)
        rest = [np.arange(len(at)) if factors in passed else at for factors, at in left]
        return taken(typed(made[value.index], value.dtype), rest)


def _passed_on(call: Call, result: int, share: Share) -> dict[tuple[int, ...], Positions]:
    """Return the positions wanted of a result, along each free factor that shares no dimension."""
    rule = call.info.rule
    if call.info.type in _WHOLE or "original" in call.exact:
        return {}
    dimensions = [factors for operand in (*rule.inputs, *rule.outputs) for factors in operand]
    joined = {factor for factors in dimensions if len(factors) > 1 for factor in factors}
    return {
        factors: positions
        for factors, positions in zip(rule.outputs[result], share, strict=True)
        if factors and factors[0] not in joined and rule.factors[factors[0]].kind == "free"
    }
