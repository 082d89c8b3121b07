"""First values for a module's shards: a checkpoint's, the first rank's, or its initialisers'."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardplan.engines.torch.calls.stand_in import (
    copy_with,
    is_from_transformers,
    like,
    tensors_of,
)
from shardplan.engines.torch.pretrained import Checkpoint
from shardplan.engines.torch.shards.host import HOST, PIECE_ELEMENTS, to_host
from shardplan.engines.torch.shards.ranks import (
    Ranks,
    lengths,
    number_for,
    seeded,
    taken,
    unobserved,
)
from shardplan.errors import ShardplanError, first_few, warn
from shardplan.layout.layout import Layout

# What torch.nn.init does that treats every element alike, and so can run on a shard.
_FILLS = ("uniform_", "normal_", "fill_", "zero_", "mul_", "div_", "add_", "erfinv_", "clamp_")

Fill = Callable[[Tensor], Any]


def _initialisers(
    module: nn.Module, owner: Any = None, adapters: Any = None
) -> Iterator[tuple[nn.Module, Callable[[], Any]]]:
    """Yield children's initialisers before their parents'. A transformers model has one for all."""
    owner = module if is_from_transformers(module) else owner
    adapters = getattr(module, "peft_config", adapters)
    for child in module.children():
        yield from _initialisers(child, owner, adapters)
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset:
        yield module, reset
    if owner is not None:
        yield module, partial(owner._init_weights, module)
    if reset := getattr(module, "reset_lora_parameters", None):
        for name, config in (adapters or {}).items():
            if config.init_lora_weights not in (True, False, "gaussian"):
                raise ShardplanError(
                    f"init_lora_weights={config.init_lora_weights!r} needs real weights; add the"
                    " adapters to a module that isn't on the meta device"
                )
            yield module, partial(reset, name, config.init_lora_weights)


class _Recorder(TorchDispatchMode):
    """What is done to each storage: a fill, or None for anything else."""

    def __init__(self) -> None:
        super().__init__()
        self.fills: dict[Any, list[Fill | None]] = defaultdict(list)

    def __torch_dispatch__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function._schema.is_mutable:
            target, *others = given
            storage, name = target.untyped_storage(), function.__name__.partition(".")[0]
            is_whole = target.numel() * target.element_size() == storage.nbytes()
            plain = not any(isinstance(each, Tensor) for each in tree_leaves([others, named]))
            fill = lambda x: function(x, *others, **named or {})  # noqa: E731
            self.fills[storage].append(fill if is_whole and plain and name in _FILLS else None)
        return function(*given, **named or {})


class Initializer:
    """A tensor on the meta device is made where it will lie.

    If its initialiser does more than fill it, it is made whole, one tensor at a time.
    """

    def __init__(
        self, module: nn.Module, ranks: Ranks, seed: int, checkpoint: Checkpoint | None
    ) -> None:
        self._checkpoint = checkpoint
        self._ranks, self._seed, self._recorder = ranks, seed, _Recorder()
        self._unset: list[str] = []
        if any(each.is_meta for each in tensors_of(module).values()):
            with unobserved(), torch.no_grad():
                self._blank = copy_with(
                    module, lambda _, x: like(x, torch.empty_like(x, device="meta"), False)
                )
                with self._recorder:
                    for _, initialise in _initialisers(self._blank):
                        initialise()
            self._blanks = tensors_of(self._blank)

    def shard(
        self, name: str, old: Tensor, layout: Layout, dtype: torch.dtype, on_host: bool = False
    ) -> Tensor:
        """Return this device's part of a parameter or a buffer, in main memory if `on_host`."""
        shard = self._made(name, old, layout, dtype, HOST if on_host else self._ranks.device)
        return to_host(shard, dtype) if on_host else shard  # which pins it

    def _made(
        self, name: str, old: Tensor, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        ranks, share = self._ranks, self._ranks.share(tuple(old.shape), layout)
        if self._checkpoint and name in self._checkpoint:
            return self._checkpoint.read(name, share).to(device, dtype, copy=True).contiguous()
        if old.is_meta:
            fills = self._recorder.fills[self._blanks[name].untyped_storage()]
            if fills and all(fills):
                shard = torch.empty(lengths(share), dtype=dtype, device=device)
                with seeded(device, number_for(self._seed, name, ranks.shard_number(layout))):
                    for fill in filter(None, fills):
                        fill(shard)
                return shard
            whole = self._whole(name, old, device)
        else:
            whole = self._first_ranks(old, device)
        return taken(whole, share).to(dtype, memory_format=torch.contiguous_format, copy=True)

    def pass_on(self, name: str, old: Tensor) -> None:
        """Take part in sending a tensor that only other stages keep."""
        if not (old.is_meta or (self._checkpoint and name in self._checkpoint)):
            self._first_ranks(old, old.device)

    def _first_ranks(self, old: Tensor, device: torch.device) -> Tensor:
        """It is sent in pieces, so one that stays in main memory is never whole on the device."""
        whole = old.detach().to(device, memory_format=torch.contiguous_format, copy=True)
        for piece in () if is_fake(whole) else whole.view(-1).split(PIECE_ELEMENTS):
            dist.broadcast(sent := piece.to(self._ranks.device), 0)
            piece.copy_(sent)
        return whole

    def _whole(self, name: str, old: Tensor, device: torch.device) -> Tensor:
        path, _, attribute = name.rpartition(".")
        holder = self._blank.get_submodule(path)
        parts = path.split(".") if path else []
        above = [self._blank.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
        setattr(holder, attribute, like(old, torch.zeros_like(old, device=device), False))
        before = getattr(holder, attribute)
        version = before._version
        with seeded(device, number_for(self._seed, name)), device:
            for module, initialise in _initialisers(self._blank):
                if module in above:
                    initialise()
        after: Tensor = getattr(holder, attribute)
        setattr(holder, attribute, self._blanks[name])
        recorded = self._recorder.fills[self._blanks[name].untyped_storage()]
        if after is before and after._version == version and not recorded:
            self._unset.append(name)
        return after.detach()

    def warn_of_unset(self) -> None:
        """Nothing says what a bare parameter or buffer on the meta device held."""
        if self._unset:
            warn(
                f"no reset_parameters method sets {first_few(self._unset)}, which are on the meta"
                " device and start as zeros; load a checkpoint, or write that method"
            )
