"""Transfers under way. Those that travel together share each collective, as a bucket does."""

from collections import defaultdict
from collections.abc import Generator, Hashable, Mapping, Sequence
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


class InFlight(Generic[K]):
    """Their first collectives start now, and run beside whatever comes before `advance`."""

    def __init__(self, ranks: Ranks, transfers: Mapping[K, Transfer]) -> None:
        self._ranks, self._transfers = ranks, transfers
        self.arrived: dict[K, Tensor] = {}
        self._started: dict[K, Tensor | None] = dict.fromkeys(transfers)
        self._are_awaited: set[K] = set(transfers)
        self.advance()

    @property
    def is_under_way(self) -> bool:
        """Whether any has yet to arrive."""
        return bool(self._started)

    def advance(self) -> None:
        """Wait for the collectives that are under way, and start the next ones."""
        alike: dict[Hashable, dict[K, Collective]] = defaultdict(dict)
        for key, started in self._started.items():
            result = started if key in self._are_awaited else _COLLECTIVES.wait_tensor(started)
            try:
                asked = self._transfers[key].send(result)  # type: ignore[arg-type]
            except StopIteration as end:
                self.arrived[key] = end.value
                continue
            alone = (key,) if asked.kind == "all_to_all" else ()
            alike[asked.kind, asked.axes, asked.x.dtype, asked.reduction, alone][key] = asked
        self._started, self._are_awaited = {}, set()
        for together in alike.values():
            results = _started(self._ranks, list(together.values()))
            # In torch 2.13, two all-gathers under way in one gloo group can corrupt the heap.
            if self._ranks.is_gloo and next(iter(together.values())).kind == "all_gather":
                results = list(map(_COLLECTIVES.wait_tensor, results))
                self._are_awaited.update(together)
            self._started.update(zip(together, results, strict=True))

    def results(self) -> dict[K, Tensor]:
        """Wait for them all."""
        while self.is_under_way:
            self.advance()
        return self.arrived


def awaited(ranks: Ranks, transfer: Transfer) -> Tensor:
    """Run one transfer to its end."""
    return InFlight(ranks, {0: transfer}).results()[0]


def _started(ranks: Ranks, together: Sequence[Collective]) -> list[Tensor]:
    """A coalesced collective is one launch, and needs no copies into a bucket and out of it."""
    (kind, axes, first, splits, reduction), tensors = together[0], [each.x for each in together]
    group, count = ranks.group(axes), len(ranks.peers(axes))
    if kind == "all_to_all":
        return [_COLLECTIVES.all_to_all_single(first, *splits, group)]
    name, arguments = {
        "all_reduce": ("all_reduce", (reduction, group)),
        "all_gather": ("all_gather_into_tensor", (count, group)),
        "reduce_scatter": ("reduce_scatter_tensor", (reduction, count, group)),
    }[kind]
    if len(tensors) == 1:
        return [getattr(_COLLECTIVES, name)(first, *arguments)]
    return list(getattr(_COLLECTIVES, f"{name}_coalesced")(tensors, *arguments))
