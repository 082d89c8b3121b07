"""Element types and optimisers: how many bytes a parameter's element needs, and for what."""

import math
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from shardplan.errors import ShardplanError, unknown
from shardplan.hardware.dtypes import canonical_dtype, element_bytes, is_float, stored_bytes
from shardplan.hardware.kernels import Amount
from shardplan.importers.huggingface.weight_formats import Format
from shardplan.layout.layout import Layout, Shape


class Optimizer(NamedTuple):
    """What an optimiser keeps and touches."""

    states: int  # tensors shaped like the parameter
    sparse: bool = False  # it makes a table sparse
    lazy: bool = False  # of a sparse table, it touches only the rows that were looked up


# bitsandbytes keeps a byte for each moment, and a float32 for each block of 256. It leaves smaller
# tensors than this in float32, and transformers' Trainer has it leave embeddings so too.
_8BIT_MOMENT_BYTES, _LEAST_8BIT_ELEMENTS = 1 + 4 / 256, 4096

DEFAULT_OPTIMIZER = "adamw"
OPTIMIZERS = {
    "adamw": Optimizer(2),
    "adam": Optimizer(2),
    "adamw_8bit": Optimizer(2),
    "adafactor": Optimizer(1),
    "muon": Optimizer(1),
    "momentum": Optimizer(1),
    "sgd": Optimizer(0),
    "sparse_adam": Optimizer(2, sparse=True),
    "lazy_adam": Optimizer(2, sparse=True, lazy=True),
    "ftrl": Optimizer(2, sparse=True, lazy=True),
    "proximal_adagrad": Optimizer(1, sparse=True, lazy=True),
}


@dataclass(frozen=True)
class Precision:
    """The element type of each use. None leaves the graph's own type in place."""

    weights: str | None = None
    compute: str | None = None
    gradients: str | None = None
    optimizer_state: str | None = None


PRECISIONS = {
    "bf16-mixed": Precision("bfloat16", "bfloat16", "bfloat16", "float32"),
    "fp16-mixed": Precision("float16", "float16", "float16", "float32"),
    "bf16-pure": Precision("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    "bf16-autocast": Precision("float32", "bfloat16", "float32", "float32"),
    "fp32": Precision("float32", "float32", "float32", "float32"),
    "tf32": Precision("float32", "float32", "float32", "float32"),  # with quicker matmuls
}
# Types for linear layers' matmuls in mixed precision, and an element's bytes with its scales.
MATMUL_FORMATS = {"fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
PRECISIONS |= dict.fromkeys(MATMUL_FORMATS, PRECISIONS["bf16-mixed"])
_ALIASES = dict.fromkeys(("mixed", "bf16", "bfloat16"), "bf16-mixed")
_ALIASES |= {"fp16": "fp16-mixed", "float16": "fp16-mixed", "float32": "fp32"}
_QUANTIZED = {"weights": "fp8, int8, int4, nf4, mxfp4, nvfp4, ", "compute": "fp8, tf32, "}


def is_tf32(name: str | None) -> bool:
    """Whether a precision or a compute type asks for TF32."""
    return str(name).strip().lower() == "tf32"


def matmul_format(precision: str | None) -> str | None:
    """The one of `MATMUL_FORMATS` that a precision names, if any."""
    name = str(precision).lower()
    return name if name in MATMUL_FORMATS else None


def find_precision(name: str | None, overrides: Precision, stored: Set[str]) -> Precision:
    """A named set of types, or else the one that parameters are `stored` in, with overrides."""
    precision, floats = Precision(), sorted(filter(is_float, stored))
    if len(floats) == 1 and overrides != precision:  # an override changes only what it names
        precision = Precision(weights=floats[0], gradients=floats[0])
    if name is not None:
        key = str(name).lower().replace("_", "-")
        if _ALIASES.get(key, key) not in PRECISIONS:
            raise unknown("precision", name, PRECISIONS)
        precision = PRECISIONS[_ALIASES.get(key, key)]
    for field in fields(overrides):
        if (dtype := getattr(overrides, field.name)) is not None:
            with suppress(ShardplanError):
                dtype = canonical_dtype(dtype)
            if not is_float(str(dtype)):
                choices = f"{_QUANTIZED.get(field.name, '')}bfloat16, float16, float32 or float64"
                raise ShardplanError(f"{field.name} can't be {dtype}; use {choices}")
            precision = replace(precision, **{field.name: dtype})
    return precision


def find_optimizers(asked: str | Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The optimiser for `*`, and the others by their globs, in their usual spelling."""
    by_letters = {name.replace("_", ""): name for name in OPTIMIZERS}
    by_glob = {}
    for pattern, name in (asked if isinstance(asked, Mapping) else {"*": asked}).items():
        letters = str(name).lower().replace("_", "").replace("-", "")
        if letters not in by_letters:
            raise unknown("optimizer", name, OPTIMIZERS)
        by_glob[str(pattern)] = by_letters[letters]
    return by_glob.pop("*", DEFAULT_OPTIMIZER), by_glob


# Servers' kernels for quantised experts take slices of a multiple of so many features. See
# `mxfp4_round_up_hidden_size_and_intermediate_size` and `pad_tp_shard_to_weight_blocks` in vLLM.
_TILE = 128
PADDED_FORMATS = ("fp8", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class Slices:
    """The `dimension` of a stack of experts that has its `features`, in groups with one scale."""

    dimension: int
    features: int
    group: int

    def padding(self, own_features: Amount) -> Amount:
        """What a device holds, over its plain share. A slice of whole groups needs no padding."""
        padded = np.ceil(own_features / _TILE) * _TILE
        return np.where(own_features % self.group, padded / own_features, 1.0)


@dataclass(frozen=True)
class Storage:
    """How a parameter is held. One that is not trained has only `weights`."""

    weights: str
    gradients: str | None = None
    optimizer_state: str | None = None
    states: int = 0  # tensors of `optimizer_state`, a master copy among them
    master: bool = False
    lazy: bool = False
    # If quantised: for each dimension, how many elements share a scale, or 1 if any split will
    # do; and the scales' bytes for each element.
    groups: tuple[int, ...] = ()
    scale_bytes: float = 0.0
    matmuls: str = ""  # as a `Format` has it
    slices: Slices | None = None  # if a server pads its slices, so that any split will do
    compact_bytes: float = 0.0  # for each element, of state in 8 bits or by rows and columns
    is_factored: bool = False  # its state is by rows and columns, as Adafactor's is
    updates_whole: bool = False  # its update takes each matrix whole, as Muon's does
    reference_bytes: float = 0.0  # for each element, of a reference model's own copy
    weights_on_host: bool = False
    state_on_host: bool = False

    @classmethod
    def of(cls, dtype: str, precision: Precision, optimizer: str | None) -> "Storage":
        """State wider than the weights comes with a master copy of them.

        A parameter that operators read in a wider type than the compute type is held in it too.
        """
        compute = precision.compute
        if compute and is_float(dtype) and element_bytes(dtype) > element_bytes(compute):
            precision = Precision(dtype, compute, dtype, dtype)
        weights = (precision.weights or dtype) if is_float(dtype) else dtype
        if optimizer is None:
            return cls(weights)
        state = precision.optimizer_state or max("float32", weights, key=element_bytes)
        master = element_bytes(state) > element_bytes(weights)
        states, _, lazy = OPTIMIZERS[optimizer]
        return cls(weights, precision.gradients or weights, state, states + master, master, lazy)

    def under(self, optimizer: str, shape: Shape, is_table: bool) -> "Storage":
        """With the state of an optimiser whose moments depend on the parameter's shape."""
        if optimizer == "adamw_8bit":
            is_large = math.prod(shape) >= _LEAST_8BIT_ELEMENTS and not is_table
            compact_bytes = 2 * (_8BIT_MOMENT_BYTES if is_large else 4)
        elif optimizer == "adafactor":  # a float32 for each row and each column of a matrix
            compact_bytes = 4 * sum(1 / size for size in shape[-2:]) if shape[1:] else 4
        else:
            return replace(self, updates_whole=optimizer == "muon")
        compact = replace(self, states=int(self.master), compact_bytes=compact_bytes)
        return replace(compact, is_factored=optimizer == "adafactor")

    def quantized(self, asked: Format, shape: Shape, depth: int) -> "Storage":
        """`depth` is the dimension of its inputs. A weight that is trained gets a master copy."""
        outputs = len(shape) - 1 - (depth == len(shape) - 1)
        groups = {depth: asked.inputs or 1, outputs: asked.outputs or 1}
        sharing = (asked.inputs or shape[depth]) * (asked.outputs or shape[outputs])
        master = bool(self.optimizer_state)
        return replace(
            self,
            weights=asked.dtype,
            states=self.states + master - self.master,
            master=master,
            groups=tuple(groups.get(dimension, 1) for dimension in range(len(shape))),
            scale_bytes=asked.scale_bytes / sharing,
            matmuls=asked.matmuls,
        )

    def keeps_groups(self, shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> bool:
        """Whether no cut falls inside a group."""
        return not self.groups or all(
            -(-shape[dimension] // (blocks * count)) % self.groups[dimension] == 0
            for (dimension, blocks), count in zip(layout, mesh_sizes, strict=True)
            if dimension >= 0 and not (self.slices and dimension == self.slices.dimension)
        )

    @property
    def weight_bytes(self) -> float:
        """The bytes of one weight, with its share of a scale."""
        return stored_bytes(self.weights) + self.scale_bytes

    @property
    def master_weights(self) -> str:
        """The type of the copy that the optimiser updates."""
        return self.optimizer_state if self.master and self.optimizer_state else self.weights

    @property
    def state_bytes(self) -> float:
        """The bytes of optimiser state for one weight."""
        return self.states * element_bytes(self.optimizer_state or "float32") + self.compact_bytes

    @property
    def device_bytes(self) -> float:
        """The least that one weight and its state take on the devices."""
        weights = 0 if self.weights_on_host else self.weight_bytes + self.reference_bytes
        return weights + (0 if self.state_on_host else self.state_bytes)

    @property
    def update_bytes(self) -> float:
        """Memory traffic per element, to rewrite the state and the weight."""
        return 2 * self.state_bytes + element_bytes(self.weights) * (1 if self.master else 2)

    @property
    def gradient_bytes(self) -> int:
        """The bytes of one weight's gradient."""
        return element_bytes(self.gradients or self.weights)

    @property
    def copied_gradient_bytes(self) -> int:
        """Memory traffic per element of a gradient that is copied to the optimiser's, then read.

        A master copy is also read once more, to make the weights.
        """
        width = element_bytes(self.master_weights)
        return self.gradient_bytes + (2 + self.master) * width
