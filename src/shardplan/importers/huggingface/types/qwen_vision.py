"""Qwen's models that also see: a vision tower beside one of its language models."""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.models.description import (
    MLP,
    Block,
    Layer,
    Model,
    Norm,
    SelfAttention,
    VisionTower,
)
from shardplan.importers.huggingface.types import qwen
from shardplan.importers.huggingface.types.keys import Config, Keys, Size, layer_numbers


class Qwen3Tower(Keys):
    """The `vision_config` of Qwen3-VL."""

    depth: Size = 27
    hidden_size: Size = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Size = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def describe(self) -> VisionTower:
        """Say what the tower is made of."""
        merged = self.spatial_merge_size**2
        return VisionTower(
            name="model.visual",
            hidden=self.hidden_size,
            outputs=self.out_hidden_size,
            patch=(self.in_channels, self.temporal_patch_size, self.patch_size, self.patch_size),
            patch_bias=True,
            positions=self.num_position_embeddings,
            layers=tuple(map(self._layer, layer_numbers(self.depth))),
            norm=Norm(1e-6, "LayerNorm"),
            merged=merged,
            merger_norm="norm",
            merger=_plain_mlp(merged * self.hidden_size, "gelu"),
            taps=self.deepstack_visual_indexes,
        )

    def _layer(self, number: int) -> Layer:
        if self.hidden_size % self.num_heads:
            raise ShardplanError(
                f"the tower's {self.num_heads} heads must divide its width, {self.hidden_size}"
            )
        window = self.window(number)
        attention = SelfAttention(
            heads=self.num_heads,
            kv_heads=self.num_heads,
            width=self.hidden_size // self.num_heads,
            causal=False,
            window=window,
            chunked=bool(window),
            fused="qkv",
            output="proj",
            bias=True,
            output_bias=True,
        )
        mixer = Block("attn", attention, "add_attention", "norm1")
        return Layer((mixer, Block("mlp", self.mlp(), "add_mlp", "norm2")))

    def window(self, layer: int) -> int | None:
        """How many patches a layer's queries see, if not all of them."""
        return None

    def mlp(self) -> MLP:
        """That of its layers."""
        return _plain_mlp(self.intermediate_size, self.hidden_act)


class Qwen35Tower(Qwen3Tower):
    """Qwen3.5 taps none of its layers."""

    def __post_init__(self) -> None:
        self.deepstack_visual_indexes = ()


class Qwen25Tower(Qwen35Tower):
    """Most layers of Qwen2.5-VL's see only a square of `window_size` pixels."""

    ignored: ClassVar[list[str]] = ["spatial_patch_size"]

    depth: Size = 32
    hidden_size: Size = 3584
    hidden_act: str = "silu"
    intermediate_size: Size = 3420
    patch_size: Size = 14
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def describe(self) -> VisionTower:
        own = replace(super().describe(), patch_bias=False, positions=0, norm=Norm(1e-6))
        return replace(
            own, merger_norm="ln_q", merger=replace(own.merger, up="mlp.0", down="mlp.2")
        )

    def window(self, layer: int) -> int | None:
        side = max(1, self.window_size // self.patch_size)
        return None if layer in self.fullatt_block_indexes else side**2

    def mlp(self) -> MLP:
        return MLP(width=self.intermediate_size, activation=self.hidden_act, bias=True)


def _plain_mlp(width: int, activation: str) -> MLP:
    plain = MLP(width=width, activation=activation, bias=True, gate=None)
    return replace(plain, up="linear_fc1", down="linear_fc2")


class Qwen3VL(Config):
    """`model_type: qwen3_vl`."""

    text_config: qwen.Qwen3
    vision_config: Qwen3Tower = msgspec.field(default_factory=Qwen3Tower)
    tie_word_embeddings: bool = False

    def describe(self) -> Model:
        model, tower = self.text_config.describe(), self.vision_config.describe()
        return replace(
            model, name="model.language_model", tower=tower, tied=self.tie_word_embeddings
        )


class Qwen3VLMoE(Qwen3VL):
    """`model_type: qwen3_vl_moe`."""

    text_config: qwen.Qwen3MoE  # type: ignore[assignment]


class Qwen35(Qwen3VL):
    """`model_type: qwen3_5`."""

    text_config: qwen.Qwen35Text  # type: ignore[assignment]
    vision_config: Qwen35Tower = msgspec.field(default_factory=Qwen35Tower)


class Qwen35MoE(Qwen35):
    """`model_type: qwen3_5_moe`."""

    text_config: qwen.Qwen35MoEText  # type: ignore[assignment]


class Qwen25VL(qwen.Qwen2):
    """`model_type: qwen2_5_vl`, whose text keys may stand at the top or under `text_config`."""

    vision_config: Qwen25Tower = msgspec.field(default_factory=Qwen25Tower)
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    max_window_layers: int = 80

    @classmethod
    def arranged(cls, content: dict[str, Any]) -> dict[str, Any]:
        others = {key: value for key, value in content.items() if key != "text_config"}
        text, key = content.get("text_config") or {}, "tie_word_embeddings"
        return others | text | {key: bool(others.get(key) or text.get(key))}

    def describe(self) -> Model:
        tower = self.vision_config.describe()
        return replace(super().describe(), name="model.language_model", tower=tower)
