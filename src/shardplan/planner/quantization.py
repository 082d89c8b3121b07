"""Narrow weights: the formats, as a flag or a config states them, and which weights take one."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from shardplan.errors import ShardplanError, unknown
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.graph.linears import Linear, linears
from shardplan.hardware.dtypes import is_float


@dataclass(frozen=True)
class Quantization:
    """A group shares one scale. It spans `inputs` inputs, or 0 for all, of `outputs` outputs."""

    dtype: str
    inputs: int = 0
    outputs: int = 1
    scale_bytes: float = 4
    fp8_products: bool = False
    skipped: tuple[str, ...] = ()
    method: str | None = None  # a config's; with no `dtype`, one that is not known
    targets: tuple[str, ...] = ("*",)
    fp8_cache: bool = False


# A group of int4 is that of most GPTQ and AWQ checkpoints: a 16-bit scale and a 4-bit zero point.
FORMATS = {
    "fp8": Quantization("fp8", fp8_products=True),
    "int8": Quantization("int8"),
    "int4": Quantization("int4", inputs=128, scale_bytes=2.5),
}
_SPELLINGS = {"float8": "fp8", "float8_e4m3fn": "fp8", "fp8_e4m3": "fp8", "e4m3": "fp8"}

_Bits = Annotated[int, msgspec.Meta(ge=1, le=8)]
_Size = Annotated[int, msgspec.Meta(ge=-1)]
_Block = tuple[Annotated[int, msgspec.Meta(ge=1)], Annotated[int, msgspec.Meta(ge=1)]]


class _Numbers(msgspec.Struct):
    num_bits: _Bits = 8
    type: str = "int"
    group_size: _Size | None = None
    block_structure: _Block | None = None
    symmetric: bool = True


class _Scheme(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: dict[str, Any] | None = None
    targets: list[str] = []


class _Config(msgspec.Struct):
    """The keys of transformers' quantisation configs that decide a weight's bytes."""

    bits: _Bits = 4
    group_size: _Size = 128
    weight_block_size: _Block | None = None
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    config_groups: dict[str, _Scheme] = {}
    kv_cache_scheme: _Numbers | None = None
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None


def _in_groups(config: _Config) -> Quantization:
    return Quantization(f"int{config.bits}", max(0, config.group_size), 1, 2 + config.bits / 8)


def _fp8(config: _Config) -> Quantization:
    outputs, inputs = config.weight_block_size or (1, 0)
    return replace(FORMATS["fp8"], inputs=inputs, outputs=outputs)


def _bitsandbytes(config: _Config) -> Quantization:
    """Blocks of 64. Quantising their scales again leaves a byte each, and 4 for every 256."""
    if not config.load_in_4bit:
        return FORMATS["int8"]
    scale_bytes = 1 + 4 / 256 if config.bnb_4bit_use_double_quant else 4
    dtype = "nf4" if config.bnb_4bit_quant_type.lower() == "nf4" else "fp4"
    return Quantization(dtype, 64, 1, scale_bytes)


def _compressed(config: _Config) -> Quantization:
    schemes = [each for each in config.config_groups.values() if each.weights]
    if len({repr(each.weights) for each in schemes}) != 1 or not (own := schemes[0].weights):
        return Quantization("")
    dtype = f"{'fp' if own.type.lower() == 'float' else 'int'}{own.num_bits}"
    outputs, inputs = own.block_structure or (1, max(0, own.group_size or 0))
    scale_bytes = 1 if dtype == "fp4" else 2 + own.num_bits / 8 * (not own.symmetric)
    in_fp8 = dtype == "fp8" and bool(schemes[0].input_activations)
    named = (name for each in schemes for name in each.targets or ["Linear"])
    targets = tuple("*" if name.lower() == "linear" else name for name in named)
    fp8_cache = bool(config.kv_cache_scheme and config.kv_cache_scheme.num_bits == 8)
    return Quantization(dtype, inputs, outputs, scale_bytes, in_fp8, (), None, targets, fp8_cache)


_METHODS: dict[str, Callable[[_Config], Quantization]] = {
    "awq": _in_groups,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _in_groups,
    "mxfp4": lambda _: Quantization("fp4", 32, 1, 1),
}


def narrow_name(dtype: object) -> str | None:
    """In its usual spelling, if it is one of `FORMATS`."""
    name = str(dtype).strip().lower().rpartition(".")[2]
    return own if (own := _SPELLINGS.get(name, name)) in FORMATS else None


def of_config(config: Mapping[str, Any] | None) -> Quantization | None:
    """What its `quantization_config` states."""
    if not (content := (config or {}).get("quantization_config")):
        return None
    with naming("quantization_config"):
        content = msgspec.convert(content, dict[str, Any])
        is_bitsandbytes = content.get("load_in_4bit") or content.get("load_in_8bit")  # if unnamed
        method = str(content.get("quant_method", "bitsandbytes" * bool(is_bitsandbytes))).lower()
        if method not in _METHODS:
            return Quantization("", method=method)
        own = msgspec.convert(content, _Config, strict=False)
    lists = (own.modules_to_not_convert, own.llm_int8_skip_modules, own.ignored_layers, own.ignore)
    found = _METHODS[method](own)
    return replace(found, method=method, skipped=tuple(n for each in lists for n in each or ()))


def narrowed(graph: Graph, asked: Quantization | None, trained: Collection[str]) -> list[Linear]:
    """As checkpoints do, it leaves out the head, routers, and weights that anything else reads."""
    if asked is None:
        return []
    every = linears(graph)
    readings = Counter(name for node in graph.nodes for name in node.inputs)
    readings.subtract(each.weight for each in every)
    can_train = asked.method is None and asked.dtype == "fp8"
    found = [
        each
        for each in every
        if not (each.is_head or each.is_router or readings[each.weight])
        and is_float(graph.tensors[each.weight].dtype)
        and (can_train or each.weight not in trained)
        and any(_names(pattern, each.module) for pattern in asked.targets)
        and not any(_names(pattern, each.module) for pattern in asked.skipped)
    ]
    if found and not asked.dtype:
        raise _unknown_method(asked.method)
    if not found and asked.method is None:
        cause = "has no linear layer but its head; leave out --weights"
        if any(each.weight in trained for each in every if not each.is_head):
            cause = "trains all its linear layers; add --lora, --freeze, --inference or --decode"
        raise ShardplanError(f"no weights can be {asked.dtype}: {graph.name} {cause}")
    return found


def _unknown_method(method: str | None) -> ShardplanError:
    remedy = "To plan it in another format, give --weights"
    if not method:
        return ShardplanError(f"quantization_config has no quant_method. {remedy}")
    if method in _METHODS:
        return ShardplanError(f"quantization_config has no one format for all weights. {remedy}")
    cause = str(unknown("quantisation method", method, _METHODS))
    return ShardplanError(f"{cause}{'.' * (not cause.endswith('?'))} {remedy}")


def _names(pattern: str, module: str) -> bool:
    """A glob for some whole parts of its name, or after `re:` a regular expression."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return bool(re.match(pattern[3:], module))
    except re.error as error:
        raise ShardplanError(f"quantization_config names {pattern!r}: {error}") from None
