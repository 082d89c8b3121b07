"""Element types and optimisers: how many bytes a parameter's element needs, and for what."""

from dataclasses import dataclass, fields, replace

from shardplan.errors import ShardplanError, unknown
from shardplan.hardware.dtypes import canonical_dtype, element_bytes, is_float

# How many tensors shaped like the parameter each optimiser keeps.
OPTIMIZER_STATES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0}


@dataclass(frozen=True)
class Precision:
    """None leaves the graph's own type in place."""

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
}
_ALIASES = dict.fromkeys(("mixed", "bf16", "bfloat16"), "bf16-mixed")
_ALIASES |= {"fp16": "fp16-mixed", "float16": "fp16-mixed", "float32": "fp32"}


def find_precision(name: str | None, overrides: Precision) -> Precision:
    """A named set of types, with any of them overridden."""
    precision = Precision()
    if name is not None:
        key = str(name).lower().replace("_", "-")
        if _ALIASES.get(key, key) not in PRECISIONS:
            raise unknown("precision", name, PRECISIONS)
        precision = PRECISIONS[_ALIASES.get(key, key)]
    for field in fields(overrides):
        if (dtype := getattr(overrides, field.name)) is not None:
            if not is_float(dtype := canonical_dtype(dtype)):
                raise ShardplanError(f"{field.name} can't be {dtype}; use a type such as bfloat16")
            precision = replace(precision, **{field.name: dtype})
    return precision


def find_optimizer(name: str) -> str:
    """Its usual spelling."""
    if str(name).lower() not in OPTIMIZER_STATES:
        raise unknown("optimizer", name, OPTIMIZER_STATES)
    return name.lower()


@dataclass(frozen=True)
class Storage:
    """How a parameter is held. One that is not trained has only `weights`."""

    weights: str
    gradients: str | None = None
    optimizer_state: str | None = None
    states: int = 0  # tensors of `optimizer_state`, a master copy among them
    master: bool = False

    @classmethod
    def of(cls, dtype: str, precision: Precision, optimizer: str | None) -> "Storage":
        """State wider than the weights comes with a master copy of them."""
        weights = (precision.weights or dtype) if is_float(dtype) else dtype
        if optimizer is None:
            return cls(weights)
        state = precision.optimizer_state or max("float32", weights, key=element_bytes)
        master = element_bytes(state) > element_bytes(weights)
        states = OPTIMIZER_STATES[optimizer] + master
        return cls(weights, precision.gradients or weights, state, states, master)

    @property
    def state_bytes(self) -> int:
        """Per element."""
        return self.states * element_bytes(self.optimizer_state or self.weights)

    @property
    def update_bytes(self) -> int:
        """Memory traffic per element: read the gradient, rewrite the state and the weight."""
        if self.gradients is None:
            return 0
        weight = element_bytes(self.weights) * (1 if self.master else 2)
        return element_bytes(self.gradients) + 2 * self.state_bytes + weight
