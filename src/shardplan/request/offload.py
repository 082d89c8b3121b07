"""Offloading: what a training step keeps in its node's main memory, and not on the device."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from shardplan.errors import ShardplanError, unknown

_PARTS = ("optimizer", "parameters", "activations")
_SPELLINGS = {"optimiser": "optimizer", "params": "parameters", "weights": "parameters"}


@dataclass(frozen=True)
class Offload:
    """With `optimizer`, the state and the finished gradients lie there, and the CPUs update them.

    `parameters` are the weights, which come to the device for each pass. Without `optimizer`, that
    is only the frozen ones. `activations` are the inputs of the layers that are fully recomputed.
    """

    optimizer: bool = False
    parameters: bool = False
    activations: bool = False

    def __bool__(self) -> bool:
        return any(asdict(self).values())

    def __str__(self) -> str:
        """As `--offload` takes it."""
        return ",".join(part for part, is_on in asdict(self).items() if is_on) or "none"


# With the least first.
EVERY_OFFLOAD = sorted(
    itertools.starmap(Offload, itertools.product((False, True), repeat=len(_PARTS))),
    key=lambda each: (each.parameters, each.optimizer, each.activations),
)


def checked_offload(asked: str | Iterable[str] | None) -> Offload | None:
    """None for `auto`."""
    listed = asked.split(",") if isinstance(asked, str) else asked or ()
    if not isinstance(listed, Iterable):
        raise ShardplanError(f"offload is {asked!r}; give words, like 'optimizer,parameters'")
    words = {_SPELLINGS.get(word, word) for word in (str(x).strip().lower() for x in listed)} - {""}
    if strange := sorted(words - {*_PARTS, "none", "auto"}):
        raise unknown("offload", strange[0], ["none", "auto", *_PARTS])
    if len(words) > 1 and (alone := words & {"none", "auto"}):
        raise ShardplanError(f"--offload {min(alone)} stands alone; leave out the other words")
    return None if "auto" in words else Offload(*(part in words for part in _PARTS))
