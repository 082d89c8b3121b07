"""The graphs of mixtures of experts: Mixtral, Qwen3-MoE and DeepSeek-V3."""

from typing import Annotated, Any, ClassVar

import msgspec

from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.decoder import Size, activation, linear
from shardplan.importers.huggingface.llama import ATTENTION_PROJECTIONS, Llama
from shardplan.operators.families.grouped_matmul import IMBALANCE

Count = Annotated[int, msgspec.Meta(ge=0)]


class Mixture(Llama):
    """transformers reads the number of experts from either key. `expert_imbalance` is ours."""

    num_experts: Count | None = None
    num_local_experts: Count | None = None
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool | None = True
    expert_imbalance: Annotated[float, msgspec.Meta(ge=1)] = IMBALANCE

    def experts(self, default: int) -> int:
        """Return how many routed experts a layer has."""
        given = (self.num_local_experts, self.num_experts, default)
        return next(each for each in given if each is not None)

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS

    def routed(
        self, graph: Graph, name: str, x: Tensor, experts: int, width: int, scoring: str = "softmax"
    ) -> Any:
        """Add a router, and experts that are gated MLPs of this inner width."""
        k, hidden, path = self.num_experts_per_tok, self.hidden_size, f"{name}.experts"
        logits = linear(graph, f"{name}.gate", x, experts)
        rules = {"k": k, "scoring": scoring, "normalize": bool(self.norm_topk_prob)}
        chosen = graph.op("Router", logits, name=f"{name}.gate.router", **rules)
        rows, *routes = graph.op("Dispatch", x, *chosen, name=f"{path}.dispatch", experts=experts)

        def matmul(word: str, rows: Tensor, columns: int, parts: int) -> Any:
            shape = (experts, parts * columns, rows.shape[-1])
            weight = graph.parameter(f"{path}.{word}_proj", shape)
            attributes = {"output_num": parts, "imbalance": self.expert_imbalance}
            return graph.op("GroupedMatMul", rows, weight, name=f"{path}.{word}", **attributes)

        gate, up = matmul("gate_up", rows, width, 2)
        gate = graph.op(activation(self.hidden_act), gate, name=f"{path}.act_fn")
        rows = matmul("down", graph.op("Mul", gate, up, name=f"{path}.mul"), hidden, 1)
        return graph.op("Combine", rows, *routes, name=f"{path}.combine", k=k)


class Mixtral(Mixture):
    """`model_type: mixtral`."""

    all_layers_slide: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    num_experts_per_tok: Size = 2
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5

    def has_bias(self, projection: str) -> bool:
        return False

    def feed_forward(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        return self.routed(graph, name, x, self.experts(8), self.intermediate_size)


class Qwen3MoE(Mixture):
    """`model_type: qwen3_moe`."""

    all_layers_slide: ClassVar[bool] = True
    has_qk_norm: ClassVar[bool] = True

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None

    def feed_forward(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not (experts := self.experts(128)):
            return super().feed_forward(graph, name, x, layer)
        return self.routed(graph, name, x, experts, self.moe_intermediate_size)


class DeepSeekV3(Mixture):
    """`model_type: deepseek_v3`."""

    max_position_embeddings: Size = 4096
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 3
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    def attention(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        heads, bias = self.num_attention_heads, self.attention_bias
        rank, plain, rotated = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim
        query, projection = x, "q_proj"
        if self.q_lora_rank:
            query = linear(graph, f"{name}.q_a_proj", x, self.q_lora_rank, bias=bias)
            query, projection = self.norm(graph, f"{name}.q_a_layernorm", query), "q_b_proj"
        query = linear(graph, f"{name}.{projection}", query, heads * (plain + rotated))
        rotation = {"rotated": rotated, "interleaved": bool(self.rope_interleave)}
        query = graph.op("PartialRotary", query, name=f"{name}.q_rotary", heads=heads, **rotation)
        both = linear(graph, f"{name}.kv_a_proj_with_mqa", x, rank + rotated, bias=bias)
        latent, key = graph.op("Split", both, name=f"{name}.split", axis=2, sizes=(rank, rotated))
        latent = self.norm(graph, f"{name}.kv_a_layernorm", latent)
        key = graph.op("PartialRotary", key, name=f"{name}.k_rotary", heads=1, **rotation)
        pairs = linear(graph, f"{name}.kv_b_proj", latent, heads * (plain + self.v_head_dim))
        key, value = graph.op(
            "ExpandKV", pairs, key, name=f"{name}.expand", heads=heads, value_width=self.v_head_dim
        )
        mask = {"causal": True, "window": self.window(layer)}
        x = graph.op("Attention", query, key, value, name=name, heads=heads, **mask)
        return linear(graph, f"{name}.o_proj", x, self.hidden_size, bias=bias)

    def feed_forward(self, graph: Graph, name: str, x: Tensor, layer: int) -> Any:
        if layer < self.first_k_dense_replace:
            return super().feed_forward(graph, name, x, layer)
        width, experts = self.moe_intermediate_size, self.experts(self.n_routed_experts)
        routed = self.routed(graph, name, x, experts, width, "sigmoid")
        if not self.n_shared_experts:
            return routed
        shared = self.mlp(graph, f"{name}.shared_experts", x, width * self.n_shared_experts)
        return graph.op("Add", routed, shared, name=f"{name}.add")
