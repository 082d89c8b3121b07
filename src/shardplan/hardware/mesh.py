"""Devices arranged along axes, and the groups that the axes form."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from numbers import Integral
from typing import NamedTuple

import numpy as np

from shardplan.counts import read_count
from shardplan.errors import ShardplanError, either
from shardplan.sizes import without_numpy

MeshLike = str | int | Sequence[int] | Mapping[str, int]

MAX_SEARCHED_AXES = 3


class Group(NamedTuple):
    """The devices of one collective. Where groups lie differently on nodes, the worst placed."""

    size: int
    nodes: int
    fewest_in_a_node: int


@dataclass(frozen=True)
class Mesh:
    """Axis sizes, slowest links first. Ranks are laid out row-major."""

    sizes: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def unnamed(cls, sizes: Sequence[int]) -> "Mesh":
        """A mesh whose axes take the default names x, y, z, axis3, ..."""
        names = ("xyz"[axis] if axis < 3 else f"axis{axis}" for axis in range(len(sizes)))
        return cls(tuple(sizes), tuple(names))

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in zip(self.names, self.sizes, strict=True))

    @property
    def devices(self) -> int:
        """How many devices the mesh holds."""
        return math.prod(self.sizes)

    def devices_along(self, axes: Iterable[int]) -> int:
        """The size of the groups that these axes form."""
        return math.prod(self.sizes[axis] for axis in axes)

    def group(self, axes: Sequence[int], per_node: int) -> Group:
        """The devices that differ only along `axes`."""
        return _group(self.sizes, tuple(sorted(axes)), per_node)


@lru_cache(maxsize=4096)
def _group(sizes: tuple[int, ...], axes: tuple[int, ...], per_node: int) -> Group:
    size = math.prod(sizes[axis] for axis in axes)
    spans = [math.prod(sizes[axis:]) for axis in range(len(sizes) + 1)]
    if all(span % per_node == 0 or per_node % span == 0 for span in spans):  # all lie alike
        members = math.prod(min(spans[a], per_node) // min(spans[a + 1], per_node) for a in axes)
        return Group(size, size // members, members)
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    ranks = np.arange(math.prod(sizes)).reshape(sizes).transpose([*others, *axes])
    nodes = ranks.reshape(-1, size) // per_node
    enters_node = np.diff(nodes, axis=1, prepend=-1) != 0
    counts = enters_node.sum(axis=1)
    if counts.max() == 1:
        return Group(size, 1, size)
    crossing = enters_node[counts > 1].ravel()
    in_a_node = np.diff(np.flatnonzero(crossing), append=crossing.size)
    return Group(size, int(counts.max()), int(in_a_node.min()))


@lru_cache(maxsize=4096)
def groups_by_mask(sizes: tuple[int, ...], devices: int, per_node: int) -> tuple[Group, ...]:
    """For each set of axes, as a bit mask. Copies of the mesh lie end to end on the devices."""
    in_stages = (devices // math.prod(sizes), *sizes)
    return tuple(
        _group(in_stages, tuple(a + 1 for a in range(len(sizes)) if mask >> a & 1), per_node)
        for mask in range(1 << len(sizes))
    )


@lru_cache(maxsize=4096)
def alike_mesh(mesh: Mesh, devices: int, per_node: int) -> tuple[int, ...]:
    """The sizes of the first mesh that has this one's groups, with its axes in some order."""
    groups = groups_by_mask(mesh.sizes, devices, per_node)
    for sizes, order in sorted(
        (tuple(mesh.sizes[axis] for axis in order), order)
        for order in permutations(range(len(mesh.sizes)))
    ):
        masks = [0]  # of this mesh's axes, for each set of the other's
        for axis in order:
            masks += [mask | 1 << axis for mask in masks]
        if groups_by_mask(sizes, devices, per_node) == tuple(groups[mask] for mask in masks):
            return sizes
    return mesh.sizes


def divisors(number: int, at_most: int) -> list[int]:
    """List a number's divisors up to a limit, in increasing order."""
    return [count for count in range(1, min(number, at_most) + 1) if number % count == 0]


def factorisations(devices: int) -> list[Mesh]:
    """The meshes that a search tries: fewest axes first."""
    return list(map(Mesh.unnamed, sorted(_ordered_factors(devices, MAX_SEARCHED_AXES), key=len)))


def _ordered_factors(number: int, most: int) -> Iterator[tuple[int, ...]]:
    yield (number,)
    if most > 1:
        for last in divisors(number, number // 2)[1:]:
            yield from ((*rest, last) for rest in _ordered_factors(number // last, most - 1))


def read_mesh(mesh: MeshLike) -> Mesh:
    """`32x8`, `dp=32,tp=8`, a sequence of sizes or a mapping from names to sizes."""
    names, sizes = _names_and_sizes(without_numpy(mesh))
    if not sizes or not all(isinstance(size, Integral) and size > 0 for size in sizes):
        raise ShardplanError(
            f"mesh {mesh!r} is not a list of positive sizes; write it like 32x8 or dp=32,tp=8"
        )
    parsed = Mesh.unnamed([int(size) for size in sizes])
    if names:
        if len({name.lower() for name in names if name.isidentifier()}) != len(sizes):
            raise ShardplanError(f"mesh {mesh!r} needs a different name for each axis, or none")
        parsed = Mesh(parsed.sizes, tuple(names))
    return parsed


def parse_mesh(mesh: MeshLike, devices: int, hint: str = "") -> Mesh:
    """A mesh of just these devices. `hint` ends the error for any other."""
    if (parsed := read_mesh(mesh)).devices != devices:
        examples = ("x".join(map(str, each.sizes)) for each in factorisations(devices)[:4])
        raise ShardplanError(
            f"mesh {'x'.join(map(str, parsed.sizes))} holds {parsed.devices} devices but the"
            f" cluster has {devices}; use sizes that multiply to {devices}, such as"
            f" {either(examples)}{hint}"
        )
    return parsed


def _names_and_sizes(mesh: MeshLike) -> tuple[list[str], list[int]]:
    if isinstance(mesh, Mapping):
        return list(map(str, mesh)), list(mesh.values())
    if not isinstance(mesh, str):
        return [], [*mesh] if isinstance(mesh, Sequence) else [mesh]
    parts = mesh.split(",") if "=" in mesh else re.split("[xX,\N{MULTIPLICATION SIGN}]", mesh)
    pairs = [part.rpartition("=") for part in parts]
    names = [name.strip() for name, _, _ in pairs] if "=" in mesh else []
    return names, [read_count(size) or 0 for *_, size in pairs]
