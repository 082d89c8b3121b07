"""Quantised weights, as a flag or a config asks for them, and which layers take which format."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from itertools import chain
from typing import Any

import msgspec

from shardplan.errors import ShardplanError
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.graph.linears import Linear, linears
from shardplan.hardware.dtypes import is_float
from shardplan.importers.huggingface.module_names import (
    ModuleList,
    checkpoint_modules,
    may_name_experts,
)
from shardplan.importers.huggingface.quantization_config import read_quantization_config
from shardplan.importers.huggingface.weight_formats import EVERY_LAYER, MXFP4, NF4, NVFP4, Format


@dataclass(frozen=True)
class Quantization(Format):
    """A format, with any `others` that the same checkpoint mixes with it."""

    fp8_matmuls: bool = False  # those of the layers that are stored in FP8
    skipped: tuple[str, ...] = ()
    method: str | None = None  # a config's
    fp8_cache: bool = False
    others: tuple[Format, ...] = ()
    other_cache: str | None = None  # a config's type for the KV cache, if it can't be priced
    unread: str = ""  # why a config's format is not known. It then has no `dtype`
    within: tuple[tuple[str, ...], ...] = ()  # a quantised layer, unless the head, is in each list
    with_head: bool = False  # whether a format for all layers covers the output head

    @property
    def formats(self) -> tuple[Format, ...]:
        """This format and the others."""
        return (self, *self.others)


# A group of int4 is that of most GPTQ and AWQ checkpoints: a 16-bit scale and a 4-bit zero point.
FORMATS = {
    "fp8": Quantization("fp8", fp8_matmuls=True),
    "int8": Quantization("int8"),
    "int4": Quantization("int4", inputs=128, scale_bytes=2.5),
    **{each.dtype: Quantization(**asdict(each)) for each in (NF4, MXFP4, NVFP4)},
}
_SPELLINGS = {"float8": "fp8", "float8_e4m3fn": "fp8", "fp8_e4m3": "fp8", "e4m3": "fp8"}
_OVERRIDE = (
    "To plan it in another format, give --weights with bfloat16, fp8, int8, int4, nf4, mxfp4 or"
    " nvfp4"
)


def quantized_name(dtype: object) -> str | None:
    """A type's usual spelling, if it is one of `FORMATS`."""
    name = str(dtype).strip().lower().rpartition(".")[2]
    return usual if (usual := _SPELLINGS.get(name, name)) in FORMATS else None


def of_config(config: Mapping[str, Any] | None) -> Quantization | None:
    """What its `quantization_config` states. Loading a model gathers all of that under this key."""
    if not (content := (config or {}).get("quantization_config")):
        return None
    with naming("quantization_config"):
        stated = read_quantization_config(msgspec.convert(content, dict[str, Any]))
    # With no format, either any layer may be in an unknown one, or only the cache is quantised.
    no_format = Format("", targets=(EVERY_LAYER,) if stated.unread else ())
    first, *others = stated.formats or [no_format]
    return Quantization(
        **asdict(first),
        others=tuple(others),
        fp8_matmuls=stated.fp8_matmuls,
        skipped=stated.skipped,
        method=stated.method,
        fp8_cache=stated.cache == "fp8",
        other_cache=None if stated.cache == "fp8" else stated.cache,
        unread=stated.unread,
        within=stated.within,
        with_head=stated.with_head,
    )


def quantized_layers(
    graph: Graph, asked: Quantization | None, trained: Collection[str]
) -> dict[Linear, Format]:
    """The format of each linear layer that is quantised."""
    if asked is None:
        return {}
    every = linears(graph)
    can_train = asked.method is None and asked.dtype == "fp8"
    targets = _targets_of(asked)
    method = asked.method or ("bitsandbytes" if asked.dtype == NF4.dtype else None)
    formats = {
        linear: chosen
        for linear in _convertible(graph, every, method)
        if (can_train or linear.weight not in trained) and (chosen := targets.format_of(linear))
    }
    if formats and not asked.dtype:
        cause = asked.unread or f"the config's {asked.method} quantisation is not known"
        raise ShardplanError(f"{cause if cause.endswith('?') else cause + '.'} {_OVERRIDE}")
    if not formats and asked.method is None:
        cause = "has no linear layer but its head; leave out --weights"
        if any(linear.weight in trained for linear in every if not linear.is_head):
            cause = "trains all its linear layers; add --lora, --freeze, --inference or --decode"
        raise ShardplanError(f"no weights can be {asked.dtype}: {graph.name} {cause}")
    return formats


def _convertible(graph: Graph, every: list[Linear], method: str | None) -> list[Linear]:
    """The layers that can be quantised: no routers, and no weights that anything else reads.

    Checkpoints do the same. transformers' bitsandbytes and NVFP4 replace only `nn.Linear` modules,
    which a stack of experts is not. Its MXFP4 replaces only the experts.
    """
    readings = Counter(name for node in graph.nodes for name in node.inputs)
    readings.subtract(each.weight for each in every)
    layers = [
        each
        for each in every
        if not (each.is_router or readings[each.weight])
        and is_float(graph.tensors[each.weight].dtype)
    ]
    if method in ("bitsandbytes", "nvfp4"):
        return [each for each in layers if not each.is_stack]
    if method == "mxfp4":
        return [each for each in layers if each.is_stack] or layers
    return layers


class _Targets:
    """Which format a layer takes: one that names it, else one with a pattern, else one for all.

    That is compressed-tensors' order.
    """

    def __init__(self, asked: Quantization) -> None:
        self._skipped = ModuleList(asked.skipped)
        self._within = [ModuleList(entries) for entries in asked.within]
        self._with_head = asked.with_head
        self._for_all = next((each for each in asked.formats if EVERY_LAYER in each.targets), None)
        self._listed = [
            (each, ModuleList(name for name in each.targets if name != EVERY_LAYER))
            for each in asked.formats
        ]
        targets = (each.targets for each in asked.formats)
        self._names_experts = may_name_experts(chain(asked.skipped, *asked.within, *targets))
        self._format_of_module = cache(self._one_format)

    def format_of(self, linear: Linear) -> Format | None:
        experts = linear.node.info.inputs[linear.position][0] if linear.is_stack else 1
        return self._format_of_module(linear.module, experts, linear.is_head)

    def _one_format(self, module: str, experts: int, is_head: bool) -> Format | None:
        """A stack of experts is one tensor, so all its matrices must have the same format."""
        # A pattern without digits can tell two experts apart only by their numbers' lengths.
        numbers = [n for n in range(experts) if self._names_experts or n in (0, 10, 100, 1000)]
        first, *others = checkpoint_modules(module, numbers)
        chosen = self._format_by_names(first, is_head)
        for names in others:
            other = self._format_by_names(names, is_head)
            if other is not chosen and _described(other) != _described(chosen):
                raise ShardplanError(
                    f"the config has {first[0]} {_described(chosen)} but {names[0]}"
                    f" {_described(other)}, and one stack of experts can't be priced in two"
                    f" formats. {_OVERRIDE}"
                )
        return chosen

    def _format_by_names(self, names: list[str], is_head: bool) -> Format | None:
        if self._skipped.has(names):
            return None
        if not (is_head or all(modules.has(names) for modules in self._within)):
            return None
        for matches in (ModuleList.has_by_name, ModuleList.has):
            for candidate, modules in self._listed:
                if matches(modules, names):
                    return candidate
        return None if is_head and not self._with_head else self._for_all


@lru_cache(maxsize=4)
def _targets_of(asked: Quantization) -> _Targets:
    """A search asks again for each candidate, and a config may list every expert's modules."""
    return _Targets(asked)


def _described(chosen: Format | None) -> str:
    if chosen is None:
        return "unquantised"
    return f"in {chosen.dtype} ({chosen.scale_bytes:g} bytes of scale for {chosen.group})"
