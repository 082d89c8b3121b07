"""Words of a command line as the values that the library takes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.presets import find_preset
from shardplan.planner.pins import typed_value

ClusterOption = Annotated[
    str, typer.Option(metavar="DEVICE:COUNT|FILE", help="A preset, like h100:64, or a TOML file.")
]
PerNodeOption = Annotated[int | None, typer.Option(metavar="N", help="Devices in one node.")]
NetworkOption = Annotated[
    str | None, typer.Option(metavar="RATE", help="Between nodes, per device, like 400Gb/s.")
]
UnevenOption = Annotated[
    bool, typer.Option("--allow-uneven", help="Let operators take splits that don't divide.")
]


def parse_cluster(text: str, per_node: int | None, network: str | None) -> Cluster:
    """`h100:64`, or a TOML file."""
    if match := re.fullmatch(r"([^:/\\]+):\s*(-?\d{1,18})\s*", text):
        return Cluster.preset(match[1], int(match[2]), per_node=per_node, network=network)
    device = text.partition(":")[0]
    if text.lower().endswith(".toml") or os.sep in text or os.access(text, os.F_OK):
        return Cluster.load(text, per_node=per_node, network=network)
    find_preset(device)
    raise ShardplanError(f"cluster {text!r} has no device count; write it like {device}:8")


def parse_shape(text: str) -> list[int]:
    """`8192x4096`, or `scalar`."""
    bare = text.strip("()[], ").lower()
    sizes = [] if bare in ("", "scalar") else re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*", bare)
    if not all(re.fullmatch(r"\d{1,18}", size) for size in sizes):
        raise ShardplanError(f"shape {text!r} is unclear; write it like 8192x4096, or scalar")
    return list(map(int, sizes))


def parse_assignments(texts: Sequence[str] | None, option: str, example: str) -> dict[str, Any]:
    """`NAME=VALUE` words. A value is a number, a word, or a list of those in either bracket."""
    values: dict[str, Any] = {}
    for text in texts or ():
        name, _, written = (part.strip() for part in text.rpartition("="))
        try:
            value = typed_value(written if name else "")
        except ValueError:
            raise ShardplanError(f"{option} {text!r} is unclear; write it like {example}") from None
        if values.setdefault(name, value) != value:
            raise ShardplanError(f"{option} gives {name} two values; remove one")
    return values


def parse_pins(texts: Sequence[str] | None) -> dict[str, Any] | str:
    """`NAME=SPLITS` words, or the name of one strategy file."""
    if not (paths := [text for text in texts or () if text.lower().endswith(".json")]):
        return parse_assignments(texts, "--pin", "'up=[[2,1],[4,1]]' or 'w=[2,1]'")
    if len(texts or ()) > 1:
        raise ShardplanError(f"--pin {paths[0]} is a whole strategy; give no other --pin with it")
    return paths[0]


def parse_optimizers(texts: Sequence[str] | None) -> dict[str, str]:
    """`GLOB=NAME` words. A name alone is for `*`."""
    names: dict[str, str] = {}
    for text in texts or ():
        pattern, _, name = (part.strip() for part in text.rpartition("="))
        if names.setdefault(pattern or "*", name) != name:
            raise ShardplanError(f"--optimizer gives {pattern or '*'} two values; remove one")
    return names


def check_output(output: Path, inputs: list[Path]) -> None:
    """Refuse now what would fail, or do harm, after the work."""
    with files.naming(output):
        if output.is_dir() or not output.parent.is_dir():
            raise ShardplanError("--output needs a file's name, in a folder that exists")
        if output.exists() and any(each.exists() and each.samefile(output) for each in inputs):
            raise ShardplanError("--output would replace an input; give another name")
