"""What a checkpoint's `quantization_config` says about its weights and its KV cache.

Each method has keys of its own. They are read as transformers' quantizers, compressed-tensors'
`QuantizationArgs`, GPTQModel's `QuantizeConfig` and modelopt's exporter define them.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from shardplan.errors import either, unknown
from shardplan.importers.huggingface.module_names import ModuleList, checkpoint_names
from shardplan.importers.huggingface.weight_formats import (
    EVERY_LAYER,
    FP8_PER_MATRIX,
    MXFP4,
    MXFP8,
    NF4,
    NVFP4,
    Format,
)

_Bits = Annotated[int, msgspec.Meta(ge=1, le=8)]
_Size = Annotated[int, msgspec.Meta(ge=-1)]  # -1 is all the inputs
_Block = tuple[Annotated[int, msgspec.Meta(ge=1)], Annotated[int, msgspec.Meta(ge=1)]]

# By modelopt's `quant_algo`.
_MODELOPT_FORMATS = {
    "FP8": FP8_PER_MATRIX,
    "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8"),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Format("fp8", 128, 128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), NVFP4),
    "W4A8_NVFP4_FP8": replace(NVFP4, matmuls="fp8"),
    "W4A16_NVFP4": replace(NVFP4, matmuls=""),
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    "W4A16_MXFP4": replace(MXFP4, matmuls=""),
    **dict.fromkeys(("W4A16_AWQ", "W4A8_AWQ"), Format("int4", 128)),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Format("int8")),
}
# Other names of keys: AutoAWQ's, GPTQModel's, and those that transformers keeps for bitsandbytes.
_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "_load_in_4bit": "load_in_4bit",
    "_load_in_8bit": "load_in_8bit",
}


class Stated(NamedTuple):
    """If the formats can't be told, there are none, and `unread` says why."""

    method: str
    formats: tuple[Format, ...] = ()
    fp8_matmuls: bool = False  # those of the layers that are stored in FP8
    skipped: tuple[str, ...] = ()
    cache: str | None = None  # `fp8`, or else the config's own name for its type
    unread: str = ""
    within: tuple[tuple[str, ...], ...] = ()  # a quantised layer, unless the head, is in each list
    with_head: bool = False  # whether a format for all layers covers the output head


class _UnreadError(Exception):
    """A format that is not known. It stops only a plan that would hold weights in it."""


class _Numbers(msgspec.Struct):
    num_bits: Annotated[int, msgspec.Meta(ge=1)] = 8
    type: str = "int"
    strategy: str | None = None
    group_size: _Size | None = None
    block_structure: _Block | None = None
    symmetric: bool = True


class _Scheme(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: dict[str, Any] | None = None
    targets: list[str] = []


class _Layer(msgspec.Struct):
    """One layer's exception to the config's own keys."""

    quant_algo: str | None = None
    bits: _Bits | None = None
    group_size: _Size | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _Config(msgspec.Struct):
    """The keys that decide a weight's bytes."""

    # GPTQ and AWQ
    bits: _Bits = 4
    group_size: _Size | None = None
    lm_head: bool = False
    dynamic: dict[str, _Layer] | None = None
    block_name_to_quantize: str | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    # FP8
    weight_block_size: _Block | None = None
    scale_fmt: str | None = None
    expert_dtype: str | None = None
    modules_to_convert: list[str] | None = None
    # bitsandbytes
    llm_int8_has_fp16_weight: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    # compressed-tensors
    config_groups: dict[str, _Scheme | list[str]] | None = None
    format: str | None = None
    sparsity_config: _Sparsity | None = None
    kv_cache_scheme: _Numbers | str | None = None
    # modelopt
    quant_algo: str | None = None
    quantized_layers: dict[str, _Layer] | None = None
    kv_cache_quant_algo: str | None = None
    # Whether transformers widens the weights as it loads them
    dequantize: bool | None = None
    run_compressed: bool | None = None
    # The modules that are exempt
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None


def read_quantization_config(content: dict[str, Any]) -> Stated:
    """Read the formats that a config states. A key of the wrong type raises msgspec's error."""
    renamed = {key: content[other] for other, key in _SYNONYMS.items() if other in content}
    content = renamed | content
    if (method := _method(content)) not in _METHODS:
        return Stated(method, unread=_why_unknown(method, content))
    config = msgspec.convert(content, _Config, strict=False)
    stated = Stated(method, skipped=_exempt(method, config), cache=_cache(config))
    try:
        formats = tuple(_METHODS[method](config))
        _check_priceable(config, formats)
    except _UnreadError as error:
        return stated._replace(unread=str(error))
    if not (formats or stated.cache):
        return stated._replace(unread=f"the {method} quantization_config gives no format")
    in_fp8 = any(each.dtype == "fp8" for each in formats)
    if method == "compressed-tensors":  # it may quantise the weights alone
        schemes = _schemes(config).values()
        in_fp8 = any(
            each.weights and each.input_activations and _compressed_dtype(each.weights) == "fp8"
            for each in schemes
        )
    return stated._replace(
        formats=formats,
        fp8_matmuls=in_fp8,
        within=_within(config),
        with_head=_covers_head(method, config),
    )


def _method(content: dict[str, Any]) -> str:
    """Older configs of bitsandbytes and modelopt don't name theirs."""
    named = str(content.get("quant_method") or "").lower().replace("_tensors", "-tensors")
    if named.startswith("modelopt") or content.get("quant_algo"):
        return "modelopt"
    if not named and (content.get("load_in_4bit") or content.get("load_in_8bit")):
        return "bitsandbytes"
    return named


def _why_unknown(method: str, content: dict[str, Any]) -> str:
    if method == "mlx":
        return (
            f"the config's `quantization` is MLX's, with {content.get('bits')} bits. It covers"
            " embeddings too, which can't be priced"
        )
    if method:
        return str(unknown("quantisation method", method, _METHODS))
    if content.keys() == {"expert_dtype"}:
        return (
            f"expert_dtype is {content['expert_dtype']!r}, but no quantization_config says how the"
            " weights are stored. If the other layers are FP8, add one with"
            ' {"quant_method": "fp8"}; if the checkpoint was widened, remove expert_dtype'
        )
    return "quantization_config has no quant_method"


def _check_priceable(config: _Config, formats: tuple[Format, ...]) -> None:
    """Raises for a key by which the weights on a device may not be what the formats say."""
    if not formats:
        return
    if config.dequantize or config.run_compressed is False:
        key = "dequantize is true" if config.dequantize else "run_compressed is false"
        raise _UnreadError(f"{key}, so whether the weights stay quantised depends on the engine")
    if config.format == "dense":
        raise _UnreadError("format is 'dense', so the weights are stored unquantised")
    if config.sparsity_config and (sparse := config.sparsity_config.format) != "dense":
        raise _UnreadError(f"sparsity_config's format is {sparse!r}, which can't be priced")
    if config.modules_to_convert:
        raise _UnreadError("modules_to_convert quantises embeddings, which can't be priced")
    if target := next((name for each in formats for name in each.targets if _embeds(name)), None):
        raise _UnreadError(f"the target {target!r} quantises embeddings, which can't be priced")


def _embeds(target: str) -> bool:
    """Whether a target asks for the embedding by its class or its name, and not by a wildcard."""
    names = ["Embedding", *checkpoint_names("model.embed_tokens")]
    return "embed" in target.lower() and ModuleList([target]).has(names)


def _within(config: _Config) -> tuple[tuple[str, ...], ...]:
    """GPTQ may keep to some blocks, and to some modules of each, which it lists in rounds."""
    blocks = [config.block_name_to_quantize] if config.block_name_to_quantize else []
    modules: list[str] = []
    for group in config.modules_in_block_to_quantize or ():
        modules += [group] if isinstance(group, str) else group
    return tuple(tuple(entries) for entries in (blocks, modules) if entries)


def _covers_head(method: str, config: _Config) -> bool:
    """In bitsandbytes and compressed-tensors, a list of exempt modules is the whole of them."""
    if method == "bitsandbytes":
        return config.llm_int8_skip_modules is not None
    if method == "compressed-tensors":
        return config.ignore is not None
    return config.lm_head


def _exempt(method: str, config: _Config) -> tuple[str, ...]:
    """List the modules left unquantised. transformers reads its own two lists as regexes too."""
    entries = [*(config.modules_to_not_convert or ()), *(config.llm_int8_skip_modules or ())]
    is_regex = re.compile(r"(?!re:)(\.\*|.*[\\^$|(+])").match
    entries = [rf"re:(?:{each})(?:(?<=\.)|\.|$)" if is_regex(each) else each for each in entries]
    entries += [f"re:{each[2:]}" for each in config.dynamic or () if each.startswith("-:")]
    if method in ("gptq", "awq") and config.dynamic and not config.lm_head:
        entries.append("lm_head")  # even if a pattern matches it
    for listed in (config.ignored_layers, config.ignore, config.exclude_modules):
        entries += listed or ()
    return tuple(dict.fromkeys(entries))


def _cache(config: _Config) -> str | None:
    """Any cache of 8 bits has the bytes of FP8. `static` is an FP8 one with stored scales."""
    scheme = config.kv_cache_quant_algo or config.kv_cache_scheme
    if isinstance(scheme, _Numbers):
        return "fp8" if scheme.num_bits == 8 else f"{scheme.num_bits}-bit {scheme.type}"
    if not scheme or scheme.lower() == "none":
        return None
    return "fp8" if scheme.lower() in ("fp8", "int8", "static") else scheme


def _gptq_or_awq(config: _Config) -> list[Format]:
    """A group has a 16-bit scale and a zero point. `dynamic` gives some layers other sizes."""

    def sized(layer: _Layer, *targets: str) -> Format:
        bits, inputs = layer.bits or config.bits, layer.group_size or config.group_size or 128
        return Format(f"int{bits}", max(0, inputs), 1, 2 + bits / 8, targets)

    usual = sized(_Layer(), EVERY_LAYER)
    others = [
        sized(layer, f"re:{regex.removeprefix('+:')}")
        for regex, layer in (config.dynamic or {}).items()
        if not regex.startswith("-:")
    ]
    return [usual, *others]


def _fp8(config: _Config) -> list[Format]:
    """Scales are for blocks, or else for whole matrices. DeepSeek-V4's experts are MXFP4."""
    outputs, inputs = config.weight_block_size or (0, 0)
    usual = Format("fp8", inputs, outputs, 1 if config.scale_fmt == "ue8m0" else 4)
    experts = (config.expert_dtype or "fp8").lower()
    if experts not in ("fp8", "fp4"):
        raise _UnreadError(f"expert_dtype is {experts!r}, and only fp8 and fp4 are known")
    return [usual] if experts == "fp8" else [usual, replace(MXFP4, targets=("experts",))]


def _bitsandbytes(config: _Config) -> list[Format]:
    """Without double quantisation, a block's scale is a float32."""
    if not config.load_in_4bit:
        if config.llm_int8_has_fp16_weight:
            raise _UnreadError("llm_int8_has_fp16_weight is true, so the weights keep 16 bits")
        return [Format("int8")]
    scale_bytes = NF4.scale_bytes if config.bnb_4bit_use_double_quant else 4
    dtype = "nf4" if config.bnb_4bit_quant_type.lower() == "nf4" else "fp4"
    return [Format(dtype, NF4.inputs, 1, scale_bytes)]


def _compressed_tensors(config: _Config) -> list[Format]:
    """A scale has the model's 16 bits, except in NVFP4 and the microscaling formats."""
    formats = []
    for name, scheme in _schemes(config).items():
        if not (weights := scheme.weights):
            continue
        if weights.num_bits > 8:
            raise _UnreadError(
                f"{name} has weights of {weights.num_bits} bits; 8 is the most known"
            )
        dtype = _compressed_dtype(weights)
        outputs, inputs = weights.block_structure or (1, max(0, weights.group_size or 0))
        scale_bytes = 2 if weights.symmetric else 2 + weights.num_bits / 8
        matmuls = ""
        if dtype == "fp4":
            known = MXFP4 if inputs == MXFP4.inputs else NVFP4
            dtype, scale_bytes = known.dtype, known.scale_bytes
            matmuls = known.matmuls if scheme.input_activations else ""
        elif (dtype, inputs, outputs) == (MXFP8.dtype, MXFP8.inputs, MXFP8.outputs):
            scale_bytes = MXFP8.scale_bytes
        if weights.strategy == "tensor":
            outputs = 0
        named = scheme.targets or ["Linear"]
        targets = tuple(EVERY_LAYER if each.lower() == "linear" else each for each in named)
        formats.append(Format(dtype, inputs, outputs, scale_bytes, targets, matmuls))
    return formats


def _schemes(config: _Config) -> dict[str, _Scheme]:
    schemes = {}
    for name, scheme in (config.config_groups or {}).items():
        if isinstance(scheme, list):
            raise _UnreadError(f"config_groups names the preset {name!r}, and gives no `weights`")
        schemes[name] = scheme
    return schemes


def _compressed_dtype(numbers: _Numbers) -> str:
    return f"{'fp' if numbers.type.lower() == 'float' else 'int'}{numbers.num_bits}"


def _modelopt(config: _Config) -> list[Format]:
    """There is one algorithm for all layers or, in mixed precision, one for each listed layer."""
    if not config.quant_algo:  # only the cache is quantised, or there are groups alone
        return _compressed_tensors(config)
    if config.quant_algo.upper() != "MIXED_PRECISION":
        return [_modelopt_format(config.quant_algo, config.group_size)]
    modules: dict[Format, list[str]] = defaultdict(list)
    for module, layer in (config.quantized_layers or {}).items():
        if layer.quant_algo:
            modules[_modelopt_format(layer.quant_algo, layer.group_size)].append(module)
    formats = [replace(each, targets=tuple(names)) for each, names in modules.items()]
    if not (formats := formats or _compressed_tensors(config)):
        raise _UnreadError("quant_algo is MIXED_PRECISION, but quantized_layers lists no layer")
    return formats


def _modelopt_format(algorithm: str, group_size: int | None) -> Format:
    if not (format := _MODELOPT_FORMATS.get(algorithm.upper())):
        raise _UnreadError(f"quant_algo is {algorithm!r}, and not {either(_MODELOPT_FORMATS)}")
    if format.inputs and group_size and group_size > 0:
        return replace(format, inputs=group_size)
    return format


_METHODS: dict[str, Callable[[_Config], list[Format]]] = {
    "awq": _gptq_or_awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: [Format("fp8")],
    "fp8": _fp8,
    "gptq": _gptq_or_awq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [MXFP4],
    "mxfp8": lambda _: [MXFP8],
    "nvfp4": lambda _: [NVFP4],
}
