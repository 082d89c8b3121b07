"""Models whose towers for images or sound are not priced, so only their weights are described."""

from dataclasses import replace
from typing import ClassVar

import msgspec

from shardplan.importers.huggingface.models.description import Model
from shardplan.importers.huggingface.types.deepseek import DeepSeekV3
from shardplan.importers.huggingface.types.gemma import Gemma3Text, Gemma4Text
from shardplan.importers.huggingface.types.keys import Config, Size, layer_numbers
from shardplan.importers.huggingface.types.llama import Llama4Text
from shardplan.layout.layout import Shape

Weights = dict[str, Shape]
_LANGUAGE_MODEL = "model.language_model"


def _modules(names: str, *shape: int, bias: bool = True) -> Weights:
    """The weights of linear layers or norms that have one shape."""
    parts = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {f"{name}.{part}": own for name in names.split() for part, own in parts.items()}


def _under(module: str, weights: Weights, copies: int | None = None) -> Weights:
    """Put some weights into a module, or into each of so many numbered ones."""
    paths = [module] if copies is None else (f"{module}.{n}" for n in layer_numbers(copies))
    return {f"{path}.{name}": shape for path in paths for name, shape in weights.items()}


class _Vision(msgspec.Struct):
    """Those keys of a `vision_config` that size its weights. The defaults are SigLIP's."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16
    vision_use_head: bool = True

    def mlp(self) -> Weights:
        hidden, width = self.hidden_size, self.intermediate_size
        return _modules("mlp.fc1", width, hidden) | _modules("mlp.fc2", hidden, width)

    def layers(self, module: str, attention: str, output: str, norms: str) -> Weights:
        hidden = self.hidden_size
        projections = _under(attention, _modules(f"q_proj k_proj v_proj {output}", hidden, hidden))
        own = projections | self.mlp() | _modules(norms, hidden)
        return _under(module, own, self.num_hidden_layers)


class Gemma3(Config):
    """`model_type: gemma3`."""

    ignored: ClassVar[list[str]] = ["mm_tokens_per_image"]

    text_config: Gemma3Text = msgspec.field(default_factory=Gemma3Text)
    vision_config: _Vision = msgspec.field(default_factory=_Vision)
    tie_word_embeddings: bool | None = True

    def describe(self) -> Model:
        model, vision = self.text_config.describe(), self.vision_config
        hidden, side = vision.hidden_size, vision.patch_size
        tower = _modules("embeddings.patch_embedding", hidden, vision.num_channels, side, side)
        tower["embeddings.position_embedding.weight"] = (vision.image_size // side) ** 2, hidden
        tower |= vision.layers("encoder.layers", "self_attn", "out_proj", "layer_norm1 layer_norm2")
        tower |= _modules("post_layernorm", hidden)
        if vision.vision_use_head:
            head = vision.mlp() | _modules("layernorm", hidden) | {"probe": (1, 1, hidden)}
            head["attention.in_proj_weight"] = 3 * hidden, hidden
            head["attention.in_proj_bias"] = (3 * hidden,)
            tower |= _under("head", head | _modules("attention.out_proj", hidden, hidden))
        projector = _modules("mm_soft_emb_norm", hidden, bias=False)
        projector["mm_input_projection_weight"] = hidden, model.hidden
        idle = _under("model.vision_tower", tower) | _under(
            "model.multi_modal_projector", projector
        )
        return replace(model, name=_LANGUAGE_MODEL, idle=idle, tied=bool(self.tie_word_embeddings))


class _Gemma4Vision(_Vision):
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    position_embedding_size: Size = 10_240

    def weights(self, outputs: int) -> Weights:
        hidden, width = self.hidden_size, self.intermediate_size
        queries, keys = (
            n * self.head_dim for n in (self.num_attention_heads, self.num_key_value_heads)
        )
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        layer = {
            "self_attn.q_proj.linear": (queries, hidden),
            **dict.fromkeys(("self_attn.k_proj.linear", "self_attn.v_proj.linear"), (keys, hidden)),
            "self_attn.o_proj.linear": (hidden, queries),
            **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (self.head_dim,)),
            **dict.fromkeys(("mlp.gate_proj.linear", "mlp.up_proj.linear"), (width, hidden)),
            "mlp.down_proj.linear": (hidden, width),
            **{f"{each}_layernorm": (hidden,) for each in norms},
        }
        tower = _under("encoder.layers", _weights_of(layer), self.num_hidden_layers)
        tower["patch_embedder.position_embedding_table"] = 2, self.position_embedding_size, hidden
        tower["patch_embedder.input_proj.weight"] = hidden, 3 * self.patch_size**2
        projection = {"model.embed_vision.embedding_projection.weight": (outputs, hidden)}
        return _under("model.vision_tower", tower) | projection


class _Gemma4Audio(msgspec.Struct):
    hidden_size: Size = 1024
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 8
    subsampling_conv_channels: tuple[Size, Size] = (128, 32)
    conv_kernel_size: Size = 5
    output_proj_dims: Size = 1536

    def weights(self, outputs: int) -> Weights:
        hidden, (first, second) = self.hidden_size, self.subsampling_conv_channels
        square = "q_proj.linear", "k_proj.linear", "v_proj.linear", "post.linear", "relative_k_proj"
        norms = "lconv1d.pre_layer_norm lconv1d.conv_norm norm_pre_attn norm_post_attn norm_out"
        mlp = {
            "ffw_layer_1.linear": (4 * hidden, hidden),
            "ffw_layer_2.linear": (hidden, 4 * hidden),
        }
        ends = dict.fromkeys(("pre_layer_norm", "post_layer_norm"), (hidden,))
        layer = {
            **_under("feed_forward1", {**mlp, **ends}),
            **_under("feed_forward2", {**mlp, **ends}),
            **{f"self_attn.{name}": (hidden, hidden) for name in square},
            "lconv1d.linear_start.linear": (2 * hidden, hidden),
            "lconv1d.linear_end.linear": (hidden, hidden),
            "lconv1d.depthwise_conv1d": (hidden, 1, self.conv_kernel_size),
            **dict.fromkeys(norms.split(), (hidden,)),
        }
        scale = {"self_attn.per_dim_scale": (hidden // self.num_attention_heads,)}
        start: Weights = {"layer0.conv": (first, 1, 3, 3), "layer0.norm": (first,)}
        start |= {"layer1.conv": (second, first, 3, 3), "layer1.norm": (second,)}
        start["input_proj_linear"] = hidden, first // 4 * second
        tower = _under("layers", _weights_of(layer) | scale, self.num_hidden_layers)
        tower |= _under("subsample_conv_projection", _weights_of(start))
        tower |= _modules("output_proj", self.output_proj_dims, hidden)
        projection = {
            "model.embed_audio.embedding_projection.weight": (outputs, self.output_proj_dims)
        }
        return _under("model.audio_tower", tower) | projection


def _weights_of(modules: Weights) -> Weights:
    return {f"{name}.weight": shape for name, shape in modules.items()}


class Gemma4(Config):
    """`model_type: gemma4`."""

    ignored: ClassVar[list[str]] = ["vision_soft_tokens_per_image"]

    text_config: Gemma4Text = msgspec.field(default_factory=Gemma4Text)
    vision_config: _Gemma4Vision | None = None
    audio_config: _Gemma4Audio | None = None
    tie_word_embeddings: bool = True

    def describe(self) -> Model:
        model, idle = self.text_config.describe(), Weights()
        idle |= self.vision_config.weights(model.hidden) if self.vision_config else {}
        idle |= self.audio_config.weights(model.hidden) if self.audio_config else {}
        return replace(model, name=_LANGUAGE_MODEL, idle=idle, tied=self.tie_word_embeddings)


class _Llama4Vision(_Vision):
    intermediate_size: Size = 5632
    num_hidden_layers: Size = 34
    image_size: Size = 448
    patch_size: Size = 14
    vision_output_dim: Size = 7680
    projector_input_dim: Size = 4096
    projector_output_dim: Size = 4096


class Llama4(Config):
    """`model_type: llama4`."""

    text_config: Llama4Text
    vision_config: _Llama4Vision = msgspec.field(default_factory=_Llama4Vision)
    tie_word_embeddings: bool = False  # the text's own key decides

    def describe(self) -> Model:
        model, vision = self.text_config.describe(), self.vision_config
        hidden, side = vision.hidden_size, vision.patch_size
        norms = "input_layernorm post_attention_layernorm"
        tower = vision.layers("model.layers", "self_attn", "o_proj", norms)
        tower |= _modules("layernorm_pre layernorm_post", hidden) | {"class_embedding": (hidden,)}
        tower["positional_embedding_vlm"] = (vision.image_size // side) ** 2 + 1, hidden
        tower["patch_embedding.linear.weight"] = hidden, vision.num_channels * side**2
        tower["vision_adapter.mlp.fc1.weight"] = (
            vision.projector_input_dim,
            vision.intermediate_size,
        )
        tower["vision_adapter.mlp.fc2.weight"] = (vision.projector_output_dim,) * 2
        idle = _under("vision_model", tower)
        idle["multi_modal_projector.linear_1.weight"] = model.hidden, vision.vision_output_dim
        return replace(model, name="language_model.model", head="language_model.lm_head", idle=idle)


class _KimiVision(_Vision):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Size = 27
    patch_size: Size = 14
    pos_emb_height: Size = 64
    pos_emb_width: Size = 64
    merge_kernel_size: tuple[Size, Size] = (2, 2)


class KimiK25(Config):
    """`model_type: kimi_k25`."""

    ignored: ClassVar[list[str]] = ["use_unified_vision_chunk"]

    text_config: DeepSeekV3
    vision_config: _KimiVision = msgspec.field(default_factory=_KimiVision)
    projection_hidden_size: Size = 1152
    tie_word_embeddings: bool = True

    def describe(self) -> Model:
        model, vision = self.text_config.describe(), self.vision_config
        hidden, side, (high, wide) = vision.hidden_size, vision.patch_size, vision.merge_kernel_size
        tower = vision.layers("layers", "attn", "proj", "norm1 norm2")
        tower |= _modules("patch_embed.proj", hidden, 3, side, side) | _modules(
            "final_layernorm", hidden
        )
        tower["patch_embed.pos_emb.position_embeddings"] = (
            vision.pos_emb_height,
            vision.pos_emb_width,
            hidden,
        )
        merged = high * wide * hidden
        projector = _modules("pre_norm", self.projection_hidden_size)
        projector |= _modules("in_proj", merged, merged) | _modules(
            "out_proj", model.hidden, merged
        )
        idle = _under("model.vision_tower", tower) | _under("model.mm_projector", projector)
        return replace(model, name=_LANGUAGE_MODEL, idle=idle, tied=self.tie_word_embeddings)
