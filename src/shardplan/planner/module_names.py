"""Matching a layer against the lists of modules in a checkpoint's quantisation config.

Those lists use the names in the checkpoint's files, and transformers renames some modules as it
loads them (see its `conversion_mapping.py`). So a layer is matched under each name it may have had.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import combinations

from shardplan.errors import ShardplanError

# What comes before `layers.0`, in a language model alone or in one with a vision tower.
_ROOTS = ("model.language_model.", "language_model.model.", "model.", "backbone.")
_HEADS = ("lm_head", "language_model.lm_head")
# Checkpoints have a module for each expert, where transformers stacks them. The first expert
# stands for all.
_EXPERT_MODULES = {
    "gate_up_proj": ("0.gate_proj", "0.up_proj", "0.w1", "0.w3"),
    "up_proj": ("0.up_proj",),
    "down_proj": ("0.down_proj", "0.w2"),
}


def checkpoint_names(module: str) -> list[str]:
    """The names that a module of transformers may have in a checkpoint, its own among them."""
    if module in _HEADS:
        return list(_HEADS)
    names = [module]
    parent, _, last = module.rpartition(".")
    if parent.endswith(".experts"):
        names += [f"{parent}.{each}" for each in _EXPERT_MODULES.get(last, ())]
        names += [name.replace(".mlp.", ".block_sparse_moe.") for name in names]
    if own := next((root for root in _ROOTS if module.startswith(root)), None):
        names = [root + name.removeprefix(own) for name in names for root in _ROOTS]
    return names


class ModuleList:
    """Each entry is some whole parts of a name, a glob of those, or `re:` and a regex."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain: set[str] = set()  # there may be thousands
        self._globs: list[str] = []
        self._regexes: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._regexes.append(_compiled(entry))
            elif set(entry) & set("*?["):
                self._globs.append(f"*.{entry}.*")
            else:
                self._plain.add(entry.strip(".").removesuffix(".weight"))

    def has_by_name(self, names: Collection[str]) -> bool:
        """Whether a plain entry is one of a module's names, or some whole parts of one."""
        return bool(self._plain) and any(not self._plain.isdisjoint(_runs(name)) for name in names)

    def has(self, names: Collection[str]) -> bool:
        """Whether any entry matches one of a module's names."""
        return (
            self.has_by_name(names)
            or any(fnmatchcase(f".{name}.", glob) for glob in self._globs for name in names)
            or any(regex.match(name) for regex in self._regexes for name in names)
        )


def _runs(name: str) -> Iterator[str]:
    """`a`, `a.b` and `b`, for `a.b`."""
    parts = name.split(".")
    for start, end in combinations(range(len(parts) + 1), 2):
        yield ".".join(parts[start:end])


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:"))
    except re.error as error:
        raise ShardplanError(
            f"quantization_config names {entry!r}: {error}; correct that regular expression"
        ) from None
