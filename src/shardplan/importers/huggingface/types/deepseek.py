"""DeepSeek's models, and those that are made of its layers: Kimi K2, GLM-4.5 and GLM-5."""

from dataclasses import replace
from typing import Any, ClassVar

from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.models.description import (
    MLP,
    CompressedAttention,
    FeedForward,
    Indexer,
    LatentAttention,
    Layer,
    Mixer,
    Model,
)
from shardplan.importers.huggingface.types.keys import Count, Size, kind_of
from shardplan.importers.huggingface.types.llama import Mixture


class SharedExperts(Mixture):
    """Some dense layers, and then experts that are scored by a sigmoid, beside shared ones."""

    fixed: ClassVar[dict[str, Any]] = {"moe_layer_freq": 1}

    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 3

    def expert_count(self) -> int:
        return self.num_local_experts or self.num_experts or self.n_routed_experts

    def is_dense(self, layer: int) -> bool:
        """Whether a layer has no experts."""
        return layer < self.first_k_dense_replace

    def feed_forward(self, layer: int) -> FeedForward:
        if self.is_dense(layer):
            return self.mlp(self.intermediate_size)
        width = self.moe_intermediate_size
        shared = self.mlp(width * self.n_shared_experts) if self.n_shared_experts else None
        return self.experts(width, scoring="sigmoid", shared=shared)


class Glm4MoE(SharedExperts):
    """`model_type: glm4_moe`, which GLM-4.5 to GLM-4.7 have."""

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    first_k_dense_replace: Count = 1
    use_qk_norm: bool = False

    def mixer(self, layer: int) -> Mixer:
        norm, own = self.norm() if self.use_qk_norm else None, self.attention(layer)
        return replace(own, qk_norm=norm, rotated=self.rotated(0.5), output_bias=False)


class DeepSeekV3(SharedExperts):
    """`model_type: deepseek_v3`, and Kimi's `kimi_k2`."""

    ignored: ClassVar[list[str]] = ["qk_head_dim"]

    max_position_embeddings: Size = 4096
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    def mixer(self, layer: int) -> LatentAttention:
        return LatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            rank=self.kv_lora_rank,
            plain_width=self.qk_nope_head_dim,
            rotated_width=self.qk_rope_head_dim,
            value_width=self.v_head_dim,
            norm=self.norm(),
            interleaved=bool(self.rope_interleave),
            bias=self.attention_bias,
            window=self.sliding_window if self.slides(layer) else None,
        )


class DeepSeekV32(DeepSeekV3):
    """`model_type: deepseek_v32`. An indexer picks the keys."""

    max_position_embeddings: Size = 163_840
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    mlp_layer_types: list[str] | None = None

    def mixer(self, layer: int) -> LatentAttention:
        indexer = Indexer(
            heads=self.index_n_heads, width=self.index_head_dim, chosen=self.index_topk
        )
        return replace(super().mixer(layer), indexer=indexer)

    def slides(self, layer: int) -> bool:
        kinds = {"indexed_attention": False, "deepseek_sparse_attention": False}
        return kind_of(layer, "layer_types", self.layer_types, kinds) if self.layer_types else False

    def is_dense(self, layer: int) -> bool:
        if not self.mlp_layer_types:
            return super().is_dense(layer)
        kinds = {"dense": True, "sparse": False}
        return kind_of(layer, "mlp_layer_types", self.mlp_layer_types, kinds)


class Glm5(DeepSeekV32):
    """`model_type: glm_moe_dsa`. A layer may take the keys that an earlier one picked."""

    max_position_embeddings: Size = 202_752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    index_n_heads: Size = 32
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: int = 2

    def mixer(self, layer: int) -> LatentAttention:
        own = super().mixer(layer)
        picker = next(filter(self._has_indexer, range(layer, -1, -1)), None)
        if picker is None:
            raise ShardplanError("the first layer has no earlier indexer to share; make it 'full'")
        return own if picker == layer else replace(own, indexer=None, keys_from=picker)

    def _has_indexer(self, layer: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            kinds = {"full": True, "shared": False, "F": True, "S": False}
            return kind_of(layer, "indexer_types", listed, kinds)
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0


class DeepSeekV4(SharedExperts):
    """`model_type: deepseek_v4`. The first layers' experts are chosen by a table, at one cost."""

    fixed: ClassVar[dict[str, Any]] = {"num_key_value_heads": 1, "n_shared_experts": 1}
    ignored: ClassVar[list[str]] = ["num_hash_layers", "mlp_layer_types", "hc_sinkhorn_iters"]

    intermediate_size: Size = 2048
    head_dim: Size | None = 512
    max_position_embeddings: Size = 1_048_576
    sliding_window: Size | None = 128
    num_experts_per_tok: Size = 6
    q_lora_rank: Size = 1024
    qk_rope_head_dim: Size | None = None
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    hc_mult: Size = 4
    swiglu_limit: float = 10.0
    compress_ratios: list[int] | None = None
    compress_rates: dict[str, Size] | None = None
    compress_rate_csa: Size | None = None
    compress_rate_hca: Size | None = None

    def describe(self) -> Model:
        return replace(super().describe(), streams=self.hc_mult)

    def layer(self, number: int) -> Layer:
        mixer, mlp = super().layer(number).blocks
        return Layer((replace(mixer, streams="attn_hc"), replace(mlp, streams="ffn_hc")))

    def mixer(self, layer: int) -> Mixer:
        types = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
        kind = 1 if layer > 1 and layer % 2 else 2
        if self.layer_types:
            kind = kind_of(
                layer, "layer_types", self.layer_types, dict(zip(types, range(3), strict=True))
            )
        elif self.compress_ratios:
            kind = kind_of(layer, "compress_ratios", self.compress_ratios, {0: 0, 4: 1, 128: 2})
        stated = (1, self.compress_rate_csa, self.compress_rate_hca)[kind]
        indexer = Indexer(
            heads=self.index_n_heads, width=self.index_head_dim, chosen=self.index_topk
        )
        return CompressedAttention(
            heads=self.num_attention_heads,
            width=self.head_width(),
            rotated_width=self.qk_rope_head_dim or self.rotated(1 / 8),
            query_rank=self.q_lora_rank,
            window=self.sliding_window or self.max_position_embeddings,
            ratio=stated or (self.compress_rates or {}).get(types[kind], (1, 4, 128)[kind]),
            indexer=indexer if kind == 1 else None,
            output_blocks=self.o_groups,
            output_rank=self.o_lora_rank,
            norm=self.norm(),
        )

    def mlp(self, width: int) -> MLP:
        return replace(super().mlp(width), limit=self.swiglu_limit)

    def feed_forward(self, layer: int) -> FeedForward:
        shared = replace(self.mlp(self.moe_intermediate_size), bias=self.mlp_bias)
        return self.experts(self.moe_intermediate_size, scoring="sqrtsoftplus", shared=shared)
