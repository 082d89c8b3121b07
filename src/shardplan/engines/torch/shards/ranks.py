"""This process's place on a plan's mesh, and the groups that it belongs to."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, placement_types
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.engines.torch.shards.placements import placement_calls
from shardplan.errors import ShardplanError
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout, Shape
from shardplan.layout.shares import Coordinate, Positions, as_slice, share

# A device's positions along each dimension of a tensor.
Share = list[Positions]

# Making a process group is slow and never undone, so plans on one mesh share them.
_KNOWN: WeakKeyDictionary[Any, dict[tuple[Mesh, int], "Ranks"]] = WeakKeyDictionary()
_KEPT_TABLES = 4096


def this_device() -> torch.device:
    """Return the current accelerator, unless there is none or the process group can't reach it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def choose_device() -> None:
    """Make this process's accelerator the current one, if its program has left that at the first.

    Otherwise all of a host's processes would share one, which NCCL refuses or hangs on.
    """
    if this_device().index == 0:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())


@contextmanager
def unobserved() -> Iterator[None]:
    """Leave the caller's dispatch modes, which count, fake or change the operators that run."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        yield


def check_world(devices: int) -> None:
    """Refuse a job of another size."""
    if not dist.is_initialized():
        raise ShardplanError(
            "to_torch needs a process group; call torch.distributed.init_process_group first, and"
            f" start {devices} processes with torchrun"
        )
    if (ranks := dist.get_world_size()) != devices:
        raise ShardplanError(
            f"the plan is for {devices} devices, but this job has {ranks}; plan for {ranks},"
            f" or start {devices} processes"
        )


def number_for(*parts: object) -> int:
    """Hash some values to 62 bits, alike in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2


def agreed_seed(fingerprint: object) -> int:
    """Take a seed from the first rank's generator, and check that all ranks hold one plan."""
    plan_hash = number_for(fingerprint)
    seed = number_for(plan_hash, torch.get_rng_state().tolist()) if dist.get_rank() == 0 else 0
    ends = torch.tensor([plan_hash, -plan_hash, seed], device=this_device())
    dist.all_reduce(ends, dist.ReduceOp.MAX)
    highest, lowest, seed = ends.tolist()
    if highest != -lowest:
        raise ShardplanError(
            f"the ranks hold different plans: rank {dist.get_rank()}'s has hash {plan_hash:x}, and"
            f" another's {-lowest if plan_hash == highest else highest:x}; plan once, save the"
            " plan, and load it on every rank"
        )
    return int(seed)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Random numbers come from this seed, and the caller's generators are left as they were."""
    module = torch.get_device_module(device.type)
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (module if accelerators else torch.default_generator).manual_seed(seed)
        yield


class Ranks:
    """This process's place on a mesh. Get one from `Ranks.on`."""

    def __init__(self, mesh: Mesh, stages: int) -> None:
        self.sizes, self.device = mesh.sizes, this_device()
        self.stage, *place = map(int, np.unravel_index(dist.get_rank(), (stages, *self.sizes)))
        self.coordinate: Coordinate = tuple(place)
        self.is_gloo = self.device.type == "cpu" and "gloo" in dist.get_backend_config()
        sizes, names = (stages, *mesh.sizes), ("_".join([*mesh.names, "stages"]), *mesh.names)
        if stages == 1:
            self.device_mesh = init_device_mesh(
                self.device.type, sizes[1:], mesh_dim_names=names[1:]
            )
            self.stage_group = None
        else:
            world = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)
            self.device_mesh, self.stage_group = world[mesh.names], world.get_group(0)
        self.replicated = Layout.replicated(len(self.sizes))
        self.group, self.share = cache(self._group), cache(self._share)
        self.across = cache(self._across)
        # All ranks must make a group together, and stages differ in those that they will need.
        for count in range(2, len(self.sizes) + 1) if stages > 1 else ():
            for axes in itertools.combinations(range(len(self.sizes)), count):
                self.group(axes)

    @classmethod
    def on(cls, mesh: Mesh, stages: int) -> "Ranks":
        """Return the shared instance for a mesh. All ranks must ask together."""
        known = _KNOWN.setdefault(dist.group.WORLD, {})
        return known.get((mesh, stages)) or known.setdefault((mesh, stages), cls(mesh, stages))

    def _group(self, axes: tuple[int, ...]) -> str:
        """Return the name of the process group along some axes."""
        if len(axes) == 1:
            return str(self.device_mesh.get_group(axes[0]).group_name)
        others = [axis for axis in range(len(self.sizes)) if axis not in axes]
        order = [0, *(1 + axis for axis in (*others, *axes))]
        ranks = np.arange(dist.get_world_size()).reshape(-1, *self.sizes).transpose(order)
        rows = ranks.reshape(-1, len(self.peers(axes))).tolist()
        with unobserved():
            return str(dist.new_subgroups_by_enumeration(rows)[0].group_name)

    def _across(self, stages: tuple[int, ...]) -> Any:
        """Return the group of this device's counterparts in some stages. All ranks must ask."""
        ranks = np.arange(dist.get_world_size()).reshape(-1, int(np.prod(self.sizes)))
        with unobserved():
            return dist.new_subgroups_by_enumeration(ranks[list(stages)].T.tolist())[0]

    def peers(self, axes: tuple[int, ...]) -> list[Coordinate]:
        """The devices that differ from this one only along these axes, the last axis fastest."""
        peers = np.tile(self.coordinate, (int(np.prod([self.sizes[a] for a in axes])), 1))
        peers[:, axes] = list(np.ndindex(*(self.sizes[axis] for axis in axes)))
        return list(map(tuple, peers.tolist()))

    def _share(self, shape: Shape, layout: Layout) -> Share:
        return share(shape, layout, self.sizes, self.coordinate)

    def shard_number(self, layout: Layout) -> tuple[int, ...]:
        """Return a key that is equal on the devices that hold the same elements."""
        return tuple(at for at, (dim, _) in zip(self.coordinate, layout, strict=True) if dim >= 0)

    def placements(self, layout: Layout) -> tuple[Any, ...]:
        """Return DTensor's placements for a layout."""
        words = placement_calls(layout, self.sizes)
        return tuple(getattr(placement_types, name)(**given) for name, given in words)

    def dtensor(self, shard: Tensor, shape: Shape, layout: Layout) -> DTensor:
        """Wrap this device's shard as a DTensor of this whole shape."""
        strides = tuple(int(np.prod(shape[at + 1 :])) for at in range(len(shape)))
        placements, size = self.placements(layout), torch.Size(shape)
        return DTensor.from_local(shard, self.device_mesh, placements, shape=size, stride=strides)


def lengths(part: Share) -> tuple[int, ...]:
    """Return the shape of a share."""
    return tuple(map(len, part))


def on_device(table: np.ndarray, device: torch.device) -> Tensor:
    """Copy a table to a device once. A copy at each step would make the host wait for it."""
    return _on_device(table.tobytes(), table.shape, table.dtype, device)


@lru_cache(maxsize=_KEPT_TABLES)
def _on_device(content: bytes, shape: Shape, dtype: Any, device: torch.device) -> Tensor:
    with unobserved():
        return torch.tensor(np.frombuffer(content, dtype).reshape(shape), device=device)


def taken(x: Tensor, part: Share) -> Tensor:
    """Take the elements at these positions. The result is a view if they have no gaps."""
    for dimension, positions in enumerate(part):
        if (span := as_slice(positions)) is None:
            x = x.index_select(dimension, on_device(positions, x.device))
        elif len(positions) < x.shape[dimension]:
            x = x.narrow(dimension, span.start, len(positions))
    return x
