"""What each tool that takes settings must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardplan.engines.transformers.settings.setup import Setup

# Values by their dotted keys. A key whose value is None is left out of a file.
Keys = dict[str, Any]
# The same, grouped by the keyword of `estimate` that they stand for. `activations` is that part of
# `offload`, and `other` has the keys that no option changes.
Groups = dict[str, Keys]


class Tool(ABC):
    """Its `title` has the version that its keys were checked against."""

    name: str
    title: str
    has_comments = True
    configures_trainer = False  # its file has all that a run needs, and not only the backend

    @abstractmethod
    def keys(self, setup: Setup) -> Groups:
        """All that its file states of a setup."""

    @abstractmethod
    def text(self, setup: Setup) -> str:
        """Its file."""

    @abstractmethod
    def launch(self, setup: Setup) -> str:
        """The command that starts the run, where FILE is its file."""

    def nearest(self, setup: Setup) -> tuple[Setup, list[str]]:
        """The nearest setup that it runs, with the reason for each difference."""
        if setup.dp_overlap or setup.backend.name == "deepspeed":
            return setup, []
        return replace(setup, dp_overlap=True), ["only DeepSpeed can turn the overlap off"]

    def remarks(self, setup: Setup) -> list[str]:
        """Sentences on what its file leaves to the user."""
        return []


def flat(groups: Groups) -> Keys:
    """The keys of all the groups."""
    return {key: value for keys in groups.values() for key, value in keys.items()}


def nested(keys: Keys) -> dict[str, Any]:
    """As a file holds them: `a.b` is `b` under `a`."""
    content: dict[str, Any] = {}
    for key, value in keys.items():
        if value is not None:
            *parents, last = key.split(".")
            inner = content
            for parent in parents:
                inner = inner.setdefault(parent, {})
            inner[last] = value
    return content


def under(parent: str, groups: Groups) -> Groups:
    """The same keys, within another."""
    return {
        group: {f"{parent}.{key}": value for key, value in keys.items()}
        for group, keys in groups.items()
    }


def joined(*parts: Groups) -> Groups:
    """Each group, with its keys from all the parts."""
    groups: Groups = {}
    for part in parts:
        for group, keys in part.items():
            groups[group] = groups.get(group, {}) | keys
    return groups


def as_yaml(content: Mapping[str, Any]) -> str:
    """Text that looks like a number, a switch or YAML's own syntax is quoted."""
    import yaml

    return str(yaml.safe_dump(dict(content), sort_keys=False))


def torchrun(setup: Setup) -> str:
    """The start of the command that runs a script on every device."""
    words = f"torchrun --nproc-per-node {setup.devices // setup.nodes}"
    if setup.nodes > 1:
        words += f" --nnodes {setup.nodes} --node-rank RANK --master-addr HOST"
    return words
