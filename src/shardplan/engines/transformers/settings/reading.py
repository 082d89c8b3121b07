"""One or more settings files, told apart by their content, as one set of values."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardplan import files
from shardplan.engines.transformers.settings import accelerate, axolotl, deepspeed
from shardplan.engines.transformers.settings.section import Section, Stated
from shardplan.errors import ShardplanError
from shardplan.render.text import counted

# Where two files disagree, the later of these kinds wins, as it does when they run.
_KINDS = {"accelerate": accelerate, "axolotl": axolotl, "deepspeed": deepspeed}
_NAMING_KEYS = {"accelerate": accelerate.DEEPSPEED_FILE, "axolotl": axolotl.DEEPSPEED_FILE}
_BATCH_PARTS = ("micro_batch", "accumulation_steps")
_STARTS_AS_JSON = re.compile(r"(?:\s|#[^\n]*\n)*+[{/]")


@dataclass(frozen=True)
class Settings:
    """What some files state. `kinds` has the tool of each, by the file's name."""

    kinds: dict[str, str]
    values: dict[str, Stated]
    unmodelled: tuple[str, ...]
    disagreements: tuple[str, ...]
    contents: dict[str, Mapping[Any, Any]]  # of each file, as it is written
    not_found: str | None = None  # a sentence on a DeepSpeed file that is named and absent

    def get(self, name: str, default: Any = None) -> Any:
        """One of the `values`."""
        return self.values[name].value if name in self.values else default

    def file_of(self, kind: str) -> str | None:
        """The last of a tool's files."""
        return next((name for name in reversed(self.kinds) if self.kinds[name] == kind), None)

    def batch_on(self, devices: int, micro_batch: int | None = None) -> int:
        """In one step. Another `micro_batch` keeps the files' batch, if it divides that."""
        own, steps = self.get("micro_batch"), self.get("accumulation_steps", 1)
        if not micro_batch:
            self._check_batch(devices)
        batch: int = self.get("batch") or (own or micro_batch or 1) * steps * devices
        if micro_batch and batch % (micro_batch * devices):
            return int(micro_batch * steps * devices)
        return batch

    def _check_batch(self, devices: int) -> None:
        """DeepSpeed refuses a batch that is not the product of its parts and the devices."""
        batch = self.values.get("batch")
        parts = [self.values[name] for name in _BATCH_PARTS if name in self.values]
        if not (batch and batch.key and parts):
            return
        product = devices * math.prod(part.value for part in parts)
        is_fixed = len(parts) == len(_BATCH_PARTS)  # or else DeepSpeed works out the other
        if batch.value % product or (is_fixed and batch.value != product):
            factors = " x ".join(f"{part.key or part.file} {part.value}" for part in parts)
            raise ShardplanError(
                f"{batch} is {batch.value}, but {factors} x {counted(devices, 'device')} makes"
                f" {product}, so DeepSpeed would refuse it; set it to {product} or to auto, or"
                " give --micro-batch"
            )

    def overridden(self, **values: object) -> "Settings":
        """With the values that flags give, other than None, in place of the files'."""
        given = {name: value for name, value in values.items() if value is not None}
        flags = {name: Stated(value, "a flag", None) for name, value in given.items()}
        return replace(self, values=self.values | flags)


def read_settings(paths: "Settings | files.PathLike | Iterable[files.PathLike]") -> Settings:
    """A DeepSpeed file that another names is read too, unless one is among those given."""
    if isinstance(paths, Settings):
        return paths
    is_one = isinstance(paths, str | os.PathLike | Mapping) or not isinstance(paths, Iterable)
    listed: list[Any] = [paths] if is_one else list(paths)  # type: ignore[arg-type]
    if not listed:
        raise ShardplanError("settings is empty; give a file, or leave it out")
    found, not_found = [_read(path) for path in listed], None
    if all(kind != "deepspeed" for kind, _ in found):
        named = [_named_by(kind, file) for kind, file in found]
        found += [_read(path, "deepspeed") for path in named if isinstance(path, Path)][-1:]
        not_found = next((text for text in named if isinstance(text, str)), None)
    found.sort(key=lambda each: list(_KINDS).index(each[0]))
    values, disagreements = _merged(found)
    unmodelled = [text for _, file in found for text in file.findings.unmodelled]
    kinds = {file.file: kind for kind, file in found}
    contents = {file.file: file.content for _, file in found}
    named_once = tuple(dict.fromkeys(unmodelled))
    return Settings(kinds, values, named_once, disagreements, contents, not_found)


def _read(path: files.PathLike, kind: str | None = None) -> tuple[str, Section]:
    content = files.read(path, _parse)
    if isinstance(content, Mapping):
        kind = kind or next((name for name in _KINDS if _KINDS[name].recognizes(content)), None)
    if not (kind and isinstance(content, Mapping)):
        raise ShardplanError(
            f"{path} is not a settings file; give accelerate's, which has distributed_type,"
            " DeepSpeed's, which has zero_optimization, or axolotl's, which has base_model"
        )
    _KINDS[kind].read(file := Section(content, str(path)))
    if kind == "axolotl" and (embedded := file.get(axolotl.DEEPSPEED_FILE)):
        if file.findings.values.get("backend"):
            raise ShardplanError(f"{path} sets up both FSDP and DeepSpeed; remove one")
        file.state("backend", "deepspeed", axolotl.DEEPSPEED_FILE)
        if not isinstance(embedded, str):
            deepspeed.read(file.within(axolotl.DEEPSPEED_FILE))
    return kind, file


def _parse(text: str) -> object:
    return _parse_json(text) if _STARTS_AS_JSON.match(text) else _parse_yaml(text)


def _parse_json(text: str) -> object:
    """DeepSpeed reads its JSON as Hjson, which allows comments and commas at the end."""
    import hjson

    try:
        return hjson.loads(text)
    except IndexError:  # as it fails on a comment that never ends
        raise ValueError("it ends too soon") from None


def _parse_yaml(text: str) -> object:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"line {mark.line + 1}: " if mark else ""
        raise ValueError(place + (problem or str(error).splitlines()[0])) from None


def _named_by(kind: str, file: Section) -> Path | str | None:
    """The DeepSpeed file that this one names, or else a sentence that says it is absent.

    The tools look in the working folder. People also keep the two files side by side.
    """
    backend, key = file.findings.values.get("backend"), _NAMING_KEYS[kind]
    if not (backend and backend.value == "deepspeed" and isinstance(file.get(key), str)):
        return None
    if file.word(key) == "none":
        return None
    named, folder = Path(file.get(key)), Path(file.file).parent
    places = (named, folder / named, folder / named.name)
    absent = f"{key} in {file.file} names {str(named)!r}, which is not here"
    return next((place for place in places if os.path.isfile(place)), absent)  # noqa: PTH113


def _merged(found: list[tuple[str, Section]]) -> tuple[dict[str, Stated], tuple[str, ...]]:
    """A default gives way to a key, but DeepSpeed's file replaces all others' settings for it."""
    values, disagreements = dict[str, Stated](), []
    for kind, file in found:
        for name, later in file.findings.values.items():
            earlier = values.setdefault(name, later)
            if earlier.value != later.value and name == "backend":
                raise ShardplanError(
                    f"{earlier.file} sets up {earlier.value}, and {later.file} {later.value}; give"
                    " only one of the two"
                )
            if later.key or not earlier.key or kind == "deepspeed":
                values[name] = later
                if earlier.key and earlier.value != later.value:
                    disagreements.append(f"{later} overrides {earlier}")
    return values, (*dict.fromkeys(disagreements),)
