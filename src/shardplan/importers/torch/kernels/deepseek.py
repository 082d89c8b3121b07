"""The sparse attention of DeepSeek-V3.2, V4 and GLM-5, and V4's streams, as operators.

transformers keeps the score of every key for every head, and masks those that weren't picked. Its
`attention_mask` here counts the tokens so far, without padding, as (batch, length + 1). A call with
a cache, with dropout, or with sequences of uneven lengths in one row stays as it is. So does one
whose stand-in would bypass a submodule that a user has hooked or replaced.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.importers.torch.kernels.stated import stated
from shardplan.importers.torch.kernels.stock import is_stock

_Tables = tuple[Tensor, Tensor]


def _rotated(x: Tensor, tables: _Tables, heads: int, *, in_pairs: bool, **form: bool) -> Tensor:
    """Rotate as many elements of each head as the tables of cosines and sines are wide."""
    operands, width = [x, *(each[:, None] for each in tables)], tables[0].shape[-1]
    sizes = {"heads": heads, "rotated": width}
    return stated("PartialRotary", operands, {"in_pairs": in_pairs}, **sizes, **form)[0]


def _picked_tokens(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: _Tables,
    attention_mask: Tensor,
    cache: Any = None,
    *,
    interleaved: bool,
    **_: Any,
) -> Tensor | None:
    """Pick the tokens that each query attends to, as V3.2's and GLM-5's indexers do."""
    if cache is not None or attention_mask.dim() != 2:
        return None
    rotated = partial(_rotated, in_pairs=False, leading=True, interleaved=interleaved)
    query = rotated(self.wq_b(q_resid), position_embeddings, self.n_heads)
    key = rotated(self.k_norm(self.wk(hidden_states)), position_embeddings, 1)
    weights = self.weights_proj(hidden_states.to(self.weights_proj.weight.dtype))
    exact = {"counts": attention_mask}
    return stated("Indexer", [query, key, weights], exact, k=self.index_topk)[0]


def _attention_to_picked(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
) -> tuple[Tensor, None] | None:
    """Stand in for any of transformers' attention functions. The picks imply the mask."""
    if given.get("dropout") or given.get("indices") is None or query.shape[2] != key.shape[2]:
        return None
    operands = query, key, value, given["indices"]
    (y,) = stated("Attention", operands, causal=True, selected=True, scale=given["scaling"])
    return y.transpose(1, 2), None


def _summarising(module: Any, x: Tensor, counts: Tensor) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the operands that summaries are made of, and the rest of what a kernel needs."""
    firsts = torch.arange(0, x.shape[1], module.compress_rate, device=x.device)
    cos, sin = module.rotary_emb(x, position_ids=firsts[None], layer_type="compress")
    norm = module.kv_norm
    operands = [module.kv_proj(x), module.gate_proj(x), module.position_bias, norm.weight]
    return operands, {"counts": counts, "cos": cos, "sin": sin, "epsilon": norm.variance_epsilon}


def _has_stock_norm(summariser: Any) -> bool:
    return is_stock(summariser.kv_norm, "DeepseekV4RMSNorm")


def _picked_summaries(
    self: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **_: Any,
) -> Tensor | None:
    """Pick the summaries that each query attends to, as V4's indexer does."""
    if cache is not None or attention_mask.dim() != 2:
        return None
    if not (_has_stock_norm(self) and is_stock(self.scorer, "DeepseekV4IndexerScorer")):
        return None
    (entries, *summarising), exact = _summarising(self, hidden_states, attention_mask)
    tables = self.rotary_emb(hidden_states, position_ids=position_ids, layer_type="compress")
    query = _rotated(self.q_b_proj(q_residual), tables, self.num_heads, in_pairs=True)
    operands = query, entries, self.scorer.weights_proj(hidden_states), *summarising
    return stated("Indexer", operands, exact, k=self.index_topk, ratio=self.compress_rate)[0]


def _has_stock_parts(attention: Any) -> bool:
    """Say whether the submodules that `_compressed_attention` bypasses are all stock."""
    if not is_stock(attention.q_b_norm, "DeepseekV4UnweightedRMSNorm"):
        return False
    if (compressor := attention.compressor) is None:
        return True
    return is_stock(compressor, "DeepseekV4Compressor") and _has_stock_norm(compressor)


def _compressed_attention(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, _Tables],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **_: Any,
) -> tuple[Tensor, None] | None:
    """Attend to a window of tokens and to summaries of earlier ones, as V4 does."""
    if (
        cache is not None
        or (self.training and self.attention_dropout)
        or not _has_stock_parts(self)
    ):
        return None
    if self.compressor and attention_mask["compression"].dim() != 2:
        return None
    x, heads, (cos, sin) = hidden_states, self.num_heads, position_embeddings[self.rope_layer_type]
    latent_query, epsilon = self.q_a_norm(self.q_a_proj(x)), self.q_b_norm.variance_epsilon
    (query,) = stated("RMSNorm", [self.q_b_proj(latent_query)], heads=heads, epsilon=epsilon)
    query = _rotated(query, (cos, sin), heads, in_pairs=True)
    key = _rotated(self.kv_norm(self.kv_proj(x)), (cos, sin), 1, in_pairs=True)
    operands, ratio = [query, key, self.sinks], 1
    exact = {"mask": attention_mask["sliding_attention"]}
    if compressor := self.compressor:
        counts, ratio = attention_mask["compression"], compressor.compress_rate
        summarising, exact_for_summaries = _summarising(compressor, x, counts)
        operands, exact = operands + summarising, exact | exact_for_summaries
        if compressor.indexer:
            operands.append(compressor.indexer(x, latent_query, position_ids, counts))
    (y,) = stated("CompressedAttention", operands, exact, window=self.sliding_window, ratio=ratio)
    y = _rotated(y, (cos, -sin), heads, in_pairs=True).view(*x.shape[:2], self.config.o_groups, -1)
    return self.o_b_proj(self.o_a_proj(y).flatten(2)), None


def _block_matmul(self: Any, x: Tensor) -> Tensor:
    """Multiply each group of heads by its own block of the weight."""
    operands = x.flatten(-2), self.weight.to(x.dtype)
    return stated("BlockMatMul", operands, blocks=self.n_groups)[0].view(*x.shape[:-1], -1)


def _read(module: Any, x: Tensor, prefix: str, **exact: float) -> list[Tensor]:
    """Sum the streams, under the weights that the module's parameters with this prefix give."""
    weight, bias, scales = (getattr(module, prefix + word) for word in ("fn", "base", "scale"))
    logits = functional.linear(module.input_norm(x.float()), weight.float())
    return stated("ReadStreams", [x, logits, bias, scales], exact, streams=module.hc_mult)


def _layer(self: Any, hidden_states: Tensor, input_ids: Any = None, **given: Any) -> Tensor | None:
    """Run a V4 layer, whose two blocks each read the streams and write back to them."""
    if not all(is_stock(each, "DeepseekV4HyperConnection") for each in (self.attn_hc, self.ffn_hc)):
        return None

    def added(x: Tensor, streams: Any, block: Any) -> Tensor:
        y, weights = _read(streams, x, "", epsilon=streams.hc_eps, rounds=streams.hc_sinkhorn_iters)
        return stated("WriteStreams", [x, block(y), weights], streams=streams.hc_mult)[0]

    def attention(y: Tensor) -> Any:
        return self.self_attn(hidden_states=self.input_layernorm(y), **given)[0]

    def experts(y: Tensor) -> Any:
        return self.mlp(self.post_attention_layernorm(y), input_ids=input_ids)

    x = added(hidden_states.flatten(2), self.attn_hc, attention)
    return added(x, self.ffn_hc, experts).view(hidden_states.shape)


def _final_read(self: Any, x: Tensor) -> Tensor:
    """Sum the streams into one, after the last layer."""
    return _read(self, x.flatten(2), "hc_", epsilon=self.eps)[0]


RESTATED: dict[str, dict[str, Any]] = {
    "deepseek_v32": {
        "DeepseekV32Indexer.forward": partial(_picked_tokens, interleaved=False),
        "ALL_ATTENTION_FUNCTIONS": _attention_to_picked,
    },
    "glm_moe_dsa": {
        "GlmMoeDsaIndexer.forward": partial(_picked_tokens, interleaved=True),
        "ALL_ATTENTION_FUNCTIONS": _attention_to_picked,
    },
    "deepseek_v4": {
        "DeepseekV4Indexer.forward": _picked_summaries,
        "DeepseekV4Attention.forward": _compressed_attention,
        "DeepseekV4GroupedLinear.forward": _block_matmul,
        "DeepseekV4DecoderLayer.forward": _layer,
        "DeepseekV4HyperHead.forward": _final_read,
    },
}
