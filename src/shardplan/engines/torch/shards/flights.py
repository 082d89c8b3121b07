"""Transfers under way. Those that travel together share each collective, as a bucket does."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardplan.engines.torch.shards.ranks import Ranks

K = TypeVar("K", bound=Hashable)

_COLLECTIVES = torch.ops._c10d_functional


class Collective(NamedTuple):
    """What a transfer asks for. `splits` are an all-to-all's: what arrives, then what leaves."""

    kind: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    axes: tuple[int, ...]
    x: Tensor
    splits: Sequence[Sequence[int]] = ()
    reduction: str = "sum"


# It yields each collective that it needs, is sent the result, and returns the tensor that arrives.
Transfer = Generator[Collective, Tensor, Tensor]
_Result = Callable[[], Tensor]  # it waits


class InFlight(Generic[K]):
    """Their first collectives start now, and run beside whatever comes before `advance`."""

    def __init__(self, ranks: Ranks, transfers: Mapping[K, Transfer]) -> None:
        self._ranks, self._transfers = ranks, transfers
        self.arrived: dict[K, Tensor] = {}
        self._started: dict[K, Callable[[], Tensor | None]] = dict.fromkeys(transfers, lambda: None)
        self.advance()

    @property
    def is_under_way(self) -> bool:
        """Whether any has yet to arrive."""
        return bool(self._started)

    def advance(self) -> None:
        """Wait for the collectives that are under way, and start the next ones."""
        alike: dict[Hashable, dict[K, Collective]] = defaultdict(dict)
        for key, result in self._started.items():
            try:
                asked = self._transfers[key].send(result())  # type: ignore[arg-type]
            except StopIteration as end:
                self.arrived[key] = end.value
                continue
            alone = (key,) if asked.kind == "all_to_all" else ()
            alike[asked.kind, asked.axes, asked.x.dtype, asked.reduction, alone][key] = asked
        self._started, start = {}, _started_on_gloo if self._ranks.is_gloo else _started
        for together in alike.values():
            results = start(self._ranks, list(together.values()))
            self._started.update(zip(together, results, strict=True))

    def results(self) -> dict[K, Tensor]:
        """Wait for them all."""
        while self.is_under_way:
            self.advance()
        return self.arrived


def awaited(ranks: Ranks, transfer: Transfer) -> Tensor:
    """Run one transfer to its end."""
    return InFlight(ranks, {0: transfer}).results()[0]


def _started(ranks: Ranks, together: Sequence[Collective]) -> list[_Result]:
    """A coalesced collective is one launch, and needs no copies into a bucket and out of it."""
    (kind, axes, first, splits, reduction), tensors = together[0], [each.x for each in together]
    group, count = ranks.group(axes), len(ranks.peers(axes))
    name, arguments = {
        "all_reduce": ("all_reduce", (reduction, group)),
        "all_gather": ("all_gather_into_tensor", (count, group)),
        "reduce_scatter": ("reduce_scatter_tensor", (reduction, count, group)),
        "all_to_all": ("all_to_all_single", (*splits, group)),
    }[kind]
    if len(tensors) == 1:
        started = [getattr(_COLLECTIVES, name)(first, *arguments)]
    else:
        started = getattr(_COLLECTIVES, f"{name}_coalesced")(tensors, *arguments)
    return [cache(partial(_COLLECTIVES.wait_tensor, each)) for each in started]


def _started_on_gloo(ranks: Ranks, together: Sequence[Collective]) -> list[_Result]:
    """gloo would send a coalesced collective's tensors one by one, so they are copied into one."""
    bucket, count = together[0], len(ranks.peers(together[0].axes))
    rows_before = count if bucket.kind == "reduce_scatter" else 1
    rows_after = count if bucket.kind == "all_gather" else 1
    sizes = [each.x.numel() // rows_before for each in together]
    if together[1:]:
        parts = [each.x.reshape(rows_before, n) for each, n in zip(together, sizes, strict=True)]
        bucket = bucket._replace(x=torch.cat(parts, 1).flatten())
    (whole,) = _started(ranks, [bucket])
    if bucket.kind == "all_gather":  # in torch 2.13, two under way in a group can corrupt the heap
        whole()

    def result(number: int) -> Tensor:
        x = together[number].x
        shape = x.shape and (len(x) * rows_after // rows_before, *x.shape[1:])
        part = whole().view(rows_after, sum(sizes)).narrow(1, sum(sizes[:number]), sizes[number])
        return part.contiguous().view(shape)

    return [partial(result, n) for n in range(len(together))] if together[1:] else [whole]
