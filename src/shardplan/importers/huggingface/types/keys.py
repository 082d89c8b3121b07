"""A config's keys: those that a mapping reads, and those that it doesn't know."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from shardplan.errors import ShardplanError, either
from shardplan.importers.huggingface.models.description import Model

MAX_LAYERS = 10_000
DEFAULT_SEQUENCE = 2048

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
T = TypeVar("T")

# A key with one of these words may change the architecture.
_STRUCTURAL = re.compile(
    r"layer|block|depth|head|expert|moe|rout|shared|dense|mlp|ffn|feed_forward|intermediate|hidden"
    r"|dim|size|width|rank|window|chunk|attention|attn|qk|kv|sink|latent|lora|sparse|index|linear"
    r"|mamba|ssm|conv|state|recurr|norm|bias|gat(e|ing)|act(ivation)?(_|$)|parallel|residual|embed"
    r"|alibi|causal|cross|decoder|encoder|vision|audio|pattern|loop"
)
# These change values, or how the model is trained, sampled or loaded, but no tensor's size.
_HARMLESS = re.compile(
    r"rope_interleave|theta|drop|eps|token_(id|index)|init|aux_loss|^output_|jitter|scal(e|ing|ar)"
    r"|multiplier|_(alpha|beta)$|softcap|temperature|quant|dtype|implementation|flash|kernels|fused"
    r"|checkpoint|max_\w*position|nextn|mtp|^summary_|ngram|^time_step|chunk_size_feed_forward"
    r"|^(ep_size|ignore_index|is_decoder|max_window_layers|reorder_and_upcast_attn|residual_in_fp32)$"
)


class Keys(msgspec.Struct):
    """The keys of a config that decide its graph. Those left out take transformers' defaults."""

    # Keys that are described with only one value, and keys that repeat what others say.
    fixed: ClassVar[Mapping[str, Any]] = {}
    ignored: ClassVar[Sequence[str]] = ()

    def unmapped(self, content: Mapping[str, Any]) -> list[str]:
        """List the keys that may make the model another one than its description."""
        found: list[str] = []
        for key, value in content.items():
            own = getattr(self, key) if key in self.__struct_fields__ else None
            if isinstance(own, Keys) and isinstance(value, dict):
                found += (f"{key}.{each}" for each in own.unmapped(value))
            elif key in self.fixed:
                found += [] if value in (self.fixed[key], None) else [key]
            elif value and key not in (*self.__struct_fields__, *self.ignored):
                is_structural = _STRUCTURAL.search(key.lower()) and not _HARMLESS.search(
                    key.lower()
                )
                found += [key] if is_structural else []
        return found


class Config(Keys):
    """A whole model's."""

    @classmethod
    def arranged(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Return a config with its keys where this mapping reads them."""
        return content

    @abstractmethod
    def describe(self) -> Model:
        """Say what the model is made of."""

    def check_sequence(self, length: int) -> None:
        """Refuse one that the model can't take at all."""


def with_positions(content: dict[str, Any], positions: int) -> dict[str, Any]:
    """Add the model's longest sequence, which the file may leave to transformers' default."""
    stated = {"max_position_embeddings": positions}
    text = content.get("text_config")
    return content | ({"text_config": text | stated} if text else stated)


def layer_numbers(count: int) -> range:
    """Number the layers, and refuse more than the limit."""
    if count > MAX_LAYERS:
        raise ShardplanError(f"{count:,} layers is past the limit of {MAX_LAYERS:,}; plan fewer")
    return range(count)


def kind_of(layer: int, key: str, listed: Sequence[Any], kinds: Mapping[Any, T]) -> T:
    """Look a layer up in a config's list of its layers' types."""
    if layer >= len(listed):
        raise ShardplanError(
            f"{key} lists {len(listed)} layers, and the model has more; give a type for each layer"
        )
    if listed[layer] not in kinds:
        raise ShardplanError(
            f"{key} has {listed[layer]!r}, which this model_type can't price; use"
            f" {either(map(str, kinds))}"
        )
    return kinds[listed[layer]]
