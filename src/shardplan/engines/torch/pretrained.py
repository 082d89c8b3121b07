"""Weights in safetensors files: read straight into shards, and gathered to be written."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardplan import files
from shardplan.engines.torch.adapters import plain_name
from shardplan.engines.torch.calls.stand_in import is_from_transformers
from shardplan.engines.torch.running.runtime import Runtime
from shardplan.engines.torch.shards.ranks import Share, taken
from shardplan.errors import ShardplanError, first_few, warn
from shardplan.extras import require

_INDEX = "model.safetensors.index.json"
_WIDE_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """The tensors of a file or a folder, by a module's names for them. Only headers are read now.

    transformers keeps each expert's matrices apart in a file, and stacks them as it loads.
    """

    def __init__(self, path: files.PathLike, module: nn.Module) -> None:
        self._path, self._slices = path, _opened(Path(path))
        tensors = module.state_dict(keep_vars=True)
        first_names = {id(x): name for name, x in reversed(tensors.items())}
        # By tensor, and then by part of an expert: the keys of each expert, or else the only key.
        self._keys: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._joined_along: dict[str, int] = {}
        own, renamed = {plain_name(name): name for name in tensors}, _renaming(module)
        for key in sorted(self._slices, key=lambda key: (len(key), key)):  # experts go by number
            target, part, dimension = renamed(key)
            if target in own:
                name = first_names[id(tensors[own[target]])]
                self._keys[name][part].append(key)
                self._joined_along |= {} if dimension is None else {name: dimension}
        for name in self._keys:
            self._check(name, tensors[name])
        lacking = [n for n, _ in module.named_parameters() if n not in self and "lora_" not in n]
        if not self._keys:
            raise ShardplanError(
                f"{path} has none of the module's tensors, such as {first_few(lacking)}; it has"
                f" {first_few([*self._slices])}"
            )
        if lacking:
            warn(f"{path} has no {first_few(lacking)}, which start as the module has them")

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def read(self, name: str, share: Share) -> Tensor:
        """Read some positions of a tensor. Of stacked experts, it takes one whole at a time."""
        parts = [self._keys[name][part] for part in sorted(self._keys[name])]
        if name not in self._joined_along:
            box = tuple(
                slice(*(int(at[0]), int(at[-1]) + 1) if len(at) else (0, 0)) for at in share
            )
            inside = [at - at[0] if len(at) else at for at in share]
            return taken(self._slices[parts[0][0]][box or ...], inside)

        def expert(number: int) -> Tensor:
            pieces = [self._slices[keys[number]][...] for keys in parts]
            return taken(torch.cat(pieces, self._joined_along[name]), share[1:]).clone()

        if not len(share[0]):
            return expert(0)[None][:0]
        return torch.stack(list(map(expert, share[0].tolist())))

    def _check(self, name: str, wanted: Tensor) -> None:
        parts = list(self._keys[name].values())
        first = self._slices[parts[0][0]]
        shape = list(first.get_shape())
        if name in self._joined_along:
            shape[self._joined_along[name]] *= len(parts)
            shape.insert(0, min(map(len, parts)))
        if wanted.is_floating_point() and first.get_dtype() not in _WIDE_FLOATS:
            raise ShardplanError(
                f"{self._path} has {name} quantised, as {first.get_dtype()}; use a checkpoint in"
                " 16 or 32 bits"
            )
        if tuple(shape) != wanted.shape:
            raise ShardplanError(
                f"{name} has shape {tuple(shape)} in {self._path}, but {tuple(wanted.shape)} in the"
                " module; build the module from that checkpoint's config"
            )


def _opened(path: Path) -> dict[str, Any]:
    safetensors = require("safetensors", "transformers", "weights=")
    paths = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if (path / _INDEX).is_file():  # the folder may hold another copy too
        listed = files.read_json_object(path / _INDEX).get("weight_map") or {}
        paths = [path / name for name in sorted(set(map(str, listed.values())))]
    if not paths:
        raise ShardplanError(f"{path} is neither a safetensors file nor a folder that has any")
    slices: dict[str, Any] = {}
    for each in paths:
        try:
            file = safetensors.safe_open(each, "pt")
        except (OSError, safetensors.SafetensorError) as error:
            raise ShardplanError(f"{each} can't be read as safetensors: {error}") from None
        slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return slices


def _renaming(module: nn.Module) -> Callable[[str], tuple[str, int, int | None]]:
    """For a key: its tensor, its part of an expert, and the dimension that the parts join on."""
    model: Any = next(filter(is_from_transformers, module.modules()), None)
    if model is None or model is not getattr(module, "get_base_model", lambda: module)():
        return lambda key: (key, 0, None)
    from transformers import conversion_mapping, core_model_loading

    loading: Any = core_model_loading
    rules = conversion_mapping.get_model_conversion_mapping(cast(Any, model))
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    names = dict.fromkeys(map(plain_name, model.state_dict()), True)

    def renamed(key: str) -> tuple[str, int, int | None]:
        if key in names:
            return key, 0, None
        target, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, names
        )
        if pattern is None:
            return target, 0, None
        rule: Any = next(rule for rule in converters if pattern in rule.source_patterns)
        kinds = [type(each).__name__ for each in rule.operations]
        if kinds not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            raise ShardplanError(
                f"transformers rearranges {key} as it loads; give to_torch the module that"
                " from_pretrained returns, in place of weights="
            )
        return target, rule.source_patterns.index(pattern), max(0, rule.operations[-1].dim - 1)

    return renamed


def gathered(runtime: Runtime, like: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Give every rank some of the module's tensors whole, one at a time, in the types of `like`."""
    held, ranks = runtime.module.state_dict(), runtime.ranks
    names_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names_by_rank, set(held))
    for name, model in like.items():
        if name in held:
            x = held[name].to(ranks.device, model.dtype)
            whole = (x.full_tensor() if isinstance(x, DTensor) else x).contiguous()
        else:
            whole = torch.empty(model.shape, dtype=model.dtype, device=ranks.device)
        if ranks.stage_group:
            holder = next(rank for rank, names in enumerate(names_by_rank) if name in names)
            stage = holder // math.prod(ranks.sizes)
            dist.broadcast(whole, group=ranks.stage_group, group_src=stage)
        yield name, whole


def _first_ranks_state(runtime: Runtime, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gather the tensors to the first rank's main memory. Tied ones stay one."""
    first_names = {id(x): name for name, x in reversed([*like.items()])}
    wholes = {}
    for name, whole in gathered(runtime, {name: like[name] for name in first_names.values()}):
        if dist.get_rank() == 0:
            wholes[name] = whole.to("cpu", copy=True)
    return {name: wholes[first_names[id(x)]] for name, x in like.items() if wholes}


def save_pretrained(runtime: Runtime, blank: Any, folder: files.PathLike, **options: Any) -> None:
    """Every rank must call it, and the first writes. Of a PEFT model, only what is trained.

    `blank` is the plain module on the meta device, whose types the tensors take.
    """
    frozen = (name for name, _ in blank.named_parameters() if name not in runtime.execution.trained)
    left_out = set(frozen) if hasattr(blank, "peft_config") else set()
    like = {name: x for name, x in blank.state_dict(keep_vars=True).items() if name not in left_out}
    is_given = options.get("state_dict") is not None
    state = options.pop("state_dict", None) or _first_ranks_state(runtime, like)
    if dist.get_rank() == 0:
        for model, live in zip(blank.modules(), runtime.module.modules(), strict=True):
            changed = {"config", "generation_config"} & vars(live).keys()
            vars(model).update({name: copy.deepcopy(vars(live)[name]) for name in changed})
        blank.save_pretrained(folder, **options | {"state_dict": state, "is_main_process": True})
    if not is_given:
        dist.barrier()
