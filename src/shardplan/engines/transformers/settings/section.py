"""A settings file's values, read by dotted keys, and what the file has been found to state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardplan.counts import read_count
from shardplan.errors import ShardplanError, either
from shardplan.render.text import printable

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}
_MOST_SHOWN = 60


class Stated(NamedTuple):
    """A value, and the key that gives it. With no key, it is the tool's default."""

    value: Any
    file: str
    key: str | None

    def __str__(self) -> str:
        return f"{self.key} in {self.file}" if self.key else self.file


@dataclass
class Findings:
    """`values` are by the names of a `Setup`'s fields, and of its parts' fields."""

    values: dict[str, Stated] = field(default_factory=dict)
    unmodelled: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Section:
    """A file, or a mapping within one. A key that is null or `auto` counts as absent.

    Where a method takes several keys, they are names for one setting, and the first present counts.
    """

    content: Mapping[Any, Any]
    file: str
    findings: Findings = field(default_factory=Findings)
    prefix: str = ""

    def written(self, key: str) -> Any:
        """The value as the file has it, even if that is `auto`."""
        value: Any = self.content
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def key(self, *keys: str) -> str | None:
        """The first that is present."""
        for key in keys:
            value = self.written(key)
            is_blank = isinstance(value, str) and value.strip().lower() in ("auto", "")
            if value is not None and not is_blank:
                return key
        return None

    def get(self, *keys: str) -> Any:
        """Of any type."""
        return self.written(key) if (key := self.key(*keys)) else None

    def within(self, key: str) -> "Section":
        """The mapping under a key, which may be absent."""
        if not isinstance(content := self.get(key) or {}, Mapping):
            raise self.error(key, "give keys and values under it")
        return Section(content, self.file, self.findings, f"{self.prefix}{key}.")

    def count(self, *keys: str, least: int = 1) -> int | None:
        """A whole number, which may be written like `5e8`."""
        if (key := self.key(*keys)) is None:
            return None
        value = self.written(key)
        is_whole = isinstance(value, float) and value.is_integer()
        count = int(value) if is_whole else read_count(_shown(value))
        if count is None or count < least:
            raise self.error(key, f"use a whole number, {least} or more")
        return count

    def switch(self, *keys: str) -> bool | None:
        """True or false."""
        if (key := self.key(*keys)) is None:
            return None
        if (is_on := _SWITCHES.get(_shown(self.written(key)).strip().lower())) is None:
            raise self.error(key, "use true or false")
        return is_on

    def word(self, *keys: str, among: tuple[str, ...] = ()) -> str | None:
        """In lower case. YAML reads a bare `no` as false, so false is `no`, and true is `yes`."""
        if (key := self.key(*keys)) is None:
            return None
        word = _shown(self.written(key)).strip().lower()
        word = {"true": "yes", "false": "no"}.get(word, word)
        if among and word not in among:
            raise self.error(key, f"use {either(among)}")
        return word

    def names(self, key: str) -> list[str]:
        """A list of them, or one alone."""
        value = self.get(key) or []
        listed = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in listed):
            raise self.error(key, "give a list of names")
        return [each.strip() for each in listed]

    def state(self, name: str, value: object, *keys: str) -> None:
        """Record what some keys were found to say. None says nothing."""
        if value is not None:
            key = self.key(*keys)
            self.findings.values[name] = Stated(value, self.file, key and self.prefix + key)

    def name_unmodelled(self, key: str, instead: str = "") -> None:
        """Record a key that changes memory and can't be priced, with what is priced `instead`."""
        text = f"{self.prefix}{key}: {_shown(self.written(key))} in {self.file}"
        self.findings.unmodelled.append(printable(f"{text} ({instead})" if instead else text))

    def name_if_on(self, *keys: str) -> None:
        """The same for each of these that is present, and is not empty or false."""
        for key in keys:
            if self.get(key) and self.word(key) not in ("no", "none", "off", "0"):
                self.name_unmodelled(key)

    def name_if_split(self, *keys: str) -> None:
        """The same for each of these degrees of parallelism that is more than 1."""
        for key in keys:
            if self.word(key) != "-1" and (self.count(key, least=0) or 1) > 1:
                self.name_unmodelled(key)

    def error(self, key: str, remedy: str) -> ShardplanError:
        """The error for a key whose value can't be read."""
        value = _shown(self.written(key))
        return ShardplanError(printable(f"{self.file}: {self.prefix}{key} is {value}; {remedy}"))


def _shown(value: object) -> str:
    """Briefly. YAML's anchors can nest a list to any size, so only its top level is shown."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{...}"
    if isinstance(value, list):
        items = ("..." if isinstance(each, list | Mapping) else str(each) for each in value)
        value = f"[{', '.join(items)}]"
    text = str(value)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
