"""Refusals that all ranks must make, or some would wait for the others for ever."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import keystr, tree_leaves_with_path

from shardplan.engines.batches import digest
from shardplan.engines.torch.shards.ranks import unobserved
from shardplan.errors import ShardplanError

_MEETINGS: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


@contextmanager
def refusing_together() -> Iterator[None]:
    """An error inside, on any rank, is raised on all. They meet at the job's store, so a rank that
    refuses sends no collective, and waits for no other.
    """
    if dist.get_backend() == "fake":  # there are no others
        yield
        return
    number = next(_MEETINGS.setdefault(dist.group.WORLD, itertools.count()))
    store = torch._C._distributed_c10d.PrefixStore(
        f"shardplan/{number}", dist.distributed_c10d._get_default_store()
    )
    try:
        yield
    except ShardplanError as error:
        store.set("error", f"rank {dist.get_rank()} refused: {error}")
        raise
    finally:
        if store.add("ready", 1) == dist.get_world_size():
            store.set("all", "")
    store.wait(["all"])
    if store.check(["error"]):
        raise ShardplanError(store.get("error").decode())


class _Passed(NamedTuple):
    """What one rank passed. `part` is None for a whole tensor or a number."""

    part: Hashable
    content: Hashable


def share_advice(name: str) -> str:
    """Describe the two ways to pass only a rank's own data."""
    return (
        f"to load only a rank's part of a batch, pass model.from_share({name!r},"
        f" batch[plan.share({name!r}, rank)]); or where each rank has rows of its own, as from a"
        " DistributedSampler, load the plan's batch size divided by the ranks, and pass each tensor"
        " as DTensor.from_local(rows, model.device_mesh, [Shard(0)] * model.device_mesh.ndim)"
    )


def check_ranks_agree(arguments: Mapping[str, Any], planned: Sequence[str]) -> None:
    """Every rank must call this, and all raise the same error. `planned` are the plan's inputs."""
    leaves = {
        name + keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in tree_leaves_with_path(argument)
        if isinstance(leaf, Tensor | int | float | str)
    }
    has_no_values = (isinstance(x, Tensor) and (x.is_meta or is_fake(x)) for x in leaves.values())
    if dist.get_backend() == "fake" or any(has_no_values):
        return
    by_rank: list[Any] = [None] * dist.get_world_size()
    with unobserved():
        dist.all_gather_object(by_rank, {name: _passed(leaf) for name, leaf in leaves.items()})
    for name in dict.fromkeys(name for passed in by_rank for name in passed):
        _check_input(name, [passed.get(name) for passed in by_rank], planned)


def _passed(leaf: object) -> _Passed:
    if not isinstance(leaf, Tensor):
        return _Passed(None, repr(leaf))
    part, tensor = None, leaf.detach()
    if isinstance(tensor, DTensor):
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        part = tuple(at for at, placement in places if placement != Replicate())
        tensor = tensor.to_local()
    flat = tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return _Passed(part, (tuple(leaf.shape), digest(flat.view(torch.uint8).numpy())))


def _check_input(name: str, by_rank: Sequence[_Passed | None], planned: Sequence[str]) -> None:
    first_with: dict[Hashable, int] = {}
    for rank, held in enumerate(by_rank):
        if held is None:
            raise ShardplanError(
                f"rank {rank} passed no {name}, but another rank did; pass the same arguments on"
                " every rank"
            )
        other = first_with.setdefault(held.part, rank)
        if held == by_rank[other]:
            continue
        difference = f"ranks {other} and {rank} passed different values of {name}"
        if isinstance(held.content, str):
            raise ShardplanError(f"{difference}; pass the same on every rank")
        if held.part is not None:
            raise ShardplanError(
                f"{difference}, though they hold the same part of it; load each rank's part of one"
                " batch by plan.share, which gives such ranks the same rows"
            )
        raise ShardplanError(
            f"{difference}. A plain tensor is taken for the whole batch, of which each rank reads"
            " only its part, so the rest would be lost. Pass the same batch on every rank; or"
            f" {share_advice(name if name in planned or not planned else planned[0])}"
        )
