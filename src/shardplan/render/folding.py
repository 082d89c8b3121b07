"""One name for the same operator in many layers."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

_MAX_RUNS = 3


def fold(descriptions: Mapping[str, T]) -> list[tuple[str, list[str], T]]:
    """Group equally described names that differ in their first number, as `layers.{0-31}.up`."""
    groups: dict[tuple[tuple[str, ...], T], dict[str, str]] = defaultdict(dict)
    for name, description in descriptions.items():
        parts = re.split(r"(\d{1,9})", name, maxsplit=1)
        groups[tuple(parts[::2]), description][name] = "".join(parts[1::2])
    folded = []
    for (around, description), numbers in groups.items():
        names = list(numbers)
        label = f"{{{_runs(numbers.values())}}}".join(around) if len(names) > 1 else names[0]
        folded.append((label, names, description))
    return folded


def _runs(numbers: Iterable[str]) -> str:
    """`0-3,7`."""
    ordered = enumerate(sorted(set(map(int, numbers))))
    runs = [[n for _, n in run] for _, run in itertools.groupby(ordered, lambda p: p[1] - p[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(words if len(words) <= _MAX_RUNS else [*words[:2], "...", words[-1]])
