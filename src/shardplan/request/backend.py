"""The library that shards a model under transformers' `Trainer`, and its settings."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from shardplan.errors import unknown

BackendName = Literal["ddp", "fsdp2", "deepspeed"]
BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
_BY_LETTERS: dict[str, BackendName] = {name: name for name in BACKENDS}
_BY_LETTERS["fsdp"] = "fsdp2"


@dataclass(frozen=True)
class Backend:
    """The defaults are those of transformers' own examples. Sizes are numbers of elements."""

    name: BackendName
    stage: int | None = None  # of ZeRO. It follows the request's, and `plan` may search it
    shards_on_load: bool = True  # under DeepSpeed's stage 3, no device ever has all the weights
    quantizes_in_turn: bool = (
        False  # under FSDP, each weight leaves the device once it is quantised
    )
    keeps_gathered: bool = False  # FSDP2 doesn't free a layer's weights between the two passes
    # DeepSpeed's. A bucket of None is transformers' "auto", which follows the hidden size.
    reduce_bucket_size: int | None = None
    prefetch_bucket_size: int | None = None
    max_live_parameters: int = 10**9
    max_reuse_distance: int = 10**9
    sub_group_size: int = 10**9


def checked_backend(backend: str | Backend | None) -> Backend | None:
    """A name stands for that library with its usual settings."""
    if backend is None or isinstance(backend, Backend):
        return backend
    if (name := _BY_LETTERS.get(re.sub(r"[\s_-]", "", str(backend).lower()))) is None:
        raise unknown("backend", backend, BACKENDS)
    return Backend(name)
