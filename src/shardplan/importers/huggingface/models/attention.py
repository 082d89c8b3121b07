"""The graphs of attention blocks."""

from dataclasses import replace
from typing import Any

from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import (
    CompressedAttention,
    Indexer,
    LatentAttention,
    Norm,
    SelfAttention,
)
from shardplan.importers.huggingface.models.modules import Modules

_INDEXER_NORM = Norm(1e-6, "LayerNorm")


def self_attention(part: SelfAttention, add: Modules, name: str, x: Tensor) -> Any:
    """Add the projections, what is done to each head, the attention, and the output projection."""
    counts = {"q": part.heads, "k": part.kv_heads, "v": part.kv_heads}
    projected: dict[str, Tensor] = {}
    if part.fused:
        widths = [count * part.width for count in counts.values()]
        both = add.linear(f"{name}.{part.fused}", x, sum(widths), part.bias)
        projected = dict(zip(counts, add.split(f"{name}.split", both, *widths), strict=True))
    operands, gate = list[Tensor](), None
    for letter, count in counts.items():
        if letter != "q" and part.keys_from is not None:
            operands += add.shared[part.keys_from]
            break
        if letter == "q" and part.gated:
            width = count * part.width
            both = add.linear(f"{name}.q_proj", x, 2 * width, part.bias)
            projected["q"], gate = add.split(f"{name}.split", both, width, width, groups=count)
        elif letter == "v" and part.keys_are_values:
            projected["v"] = projected["k"]
        elif not part.fused:
            projected[letter] = add.linear(
                f"{name}.{letter}_proj", x, count * part.width, part.bias
            )
        operands.append(_prepared(part, add, name, letter, projected[letter]))
    add.shared[add.layer] = tuple(operands[1:])
    if part.sinks:
        operands.append(add.parameter(f"{name}.sinks", part.heads))
    mask = {"causal": part.causal, "window": part.window, "chunked": part.chunked}
    extras = {"sinks": part.sinks, "softcap": part.softcap}
    y = add.op("Attention", name, *operands, heads=part.heads, **mask, **extras)
    if gate:
        y = add.op("Mul", f"{name}.mul", y, add.op("Sigmoid", f"{name}.sigmoid", gate))
    return add.linear(f"{name}.{part.output}", y, x.shape[-1], part.output_bias)


def _prepared(part: SelfAttention, add: Modules, name: str, letter: str, x: Tensor) -> Any:
    """Add what comes between a projection and the attention."""
    heads = x.shape[-1] // part.width

    def normed(y: Tensor) -> Any:
        if not part.qk_norm or letter == "v":
            return y
        module = f"{name}.{part.norm_names[letter == 'k']}"
        return add.norm(module, y, part.qk_norm, 1 if part.norm_spans_heads else heads)

    x = x if part.norm_follows_rotation else normed(x)
    if part.clip is not None:
        x = add.op("Clip", f"{name}.{letter}_clip", x, min=-part.clip, max=part.clip)
    if letter == "v":
        return add.norm(f"{name}.v_norm", x, part.value_norm, heads) if part.value_norm else x
    if part.rotated in (None, part.width):
        x = add.op("RotaryEmbedding", f"{name}.{letter}_rotary", x, heads=heads, scaled=part.yarn)
    elif part.rotated:
        rotation = {"heads": heads, "rotated": part.rotated, "leading": True}
        x = add.op("PartialRotary", f"{name}.{letter}_rotary", x, **rotation)
    if part.tempered and letter == "q":
        factors = add.graph.constant(f"{name}.temperatures", (1, x.shape[1], 1))
        x = add.op("Mul", f"{name}.temper", x, factors)
    return normed(x) if part.norm_follows_rotation else x


def latent_attention(part: LatentAttention, add: Modules, name: str, x: Tensor) -> Any:
    """Add it as training runs it, with every head's keys and values made from the latent."""
    heads, plain, rotated = part.heads, part.plain_width, part.rotated_width
    narrow, projection = x, "q_proj"
    if part.query_rank:
        narrow = add.linear(f"{name}.q_a_proj", x, part.query_rank, part.bias)
        narrow, projection = add.norm(f"{name}.q_a_layernorm", narrow, part.norm), "q_b_proj"
    query = add.linear(f"{name}.{projection}", narrow, heads * (plain + rotated))
    rotation = {"rotated": rotated, "interleaved": part.interleaved}
    query = add.op("PartialRotary", f"{name}.q_rotary", query, heads=heads, **rotation)
    both = add.linear(f"{name}.kv_a_proj_with_mqa", x, part.rank + rotated, part.bias)
    latent, key = add.op("Split", f"{name}.split", both, axis=2, sizes=(part.rank, rotated))
    latent = add.norm(f"{name}.kv_a_layernorm", latent, part.norm)
    key = add.op("PartialRotary", f"{name}.k_rotary", key, heads=1, **rotation)
    pairs = add.linear(f"{name}.kv_b_proj", latent, heads * (plain + part.value_width))
    sizes = {"heads": heads, "value_width": part.value_width}
    key, value = add.op("ExpandKV", f"{name}.expand", pairs, key, **sizes)
    if part.indexer:
        add.shared[add.layer] = (_tokens(part.indexer, add, f"{name}.indexer", x, narrow, rotated),)
    chosen = add.shared.get(add.layer if part.keys_from is None else part.keys_from, ())
    mask = {"causal": True, "window": part.window, "selected": bool(chosen)}
    y = add.op("Attention", name, query, key, value, *chosen, heads=heads, **mask)
    return add.linear(f"{name}.o_proj", y, x.shape[-1], part.bias)


def _tokens(part: Indexer, add: Modules, name: str, x: Tensor, narrow: Tensor, rotated: int) -> Any:
    """Add DeepSeek-V3.2's indexer, which picks single tokens."""
    rotation = {"rotated": rotated, "leading": True}
    query = add.linear(f"{name}.wq_b", narrow, part.heads * part.width)
    query = add.op("PartialRotary", f"{name}.q_rotary", query, heads=part.heads, **rotation)
    key = add.norm(f"{name}.k_norm", add.linear(f"{name}.wk", x, part.width), _INDEXER_NORM)
    key = add.op("PartialRotary", f"{name}.k_rotary", key, heads=1, **rotation)
    weights = add.linear(f"{name}.weights_proj", x, part.heads)
    return add.op("Indexer", name, query, key, weights, k=part.chosen)


def compressed_attention(part: CompressedAttention, add: Modules, name: str, x: Tensor) -> Any:
    """Its values carry their keys' positions, so the result is rotated back."""

    def rotated(word: str, y: Tensor, heads: int) -> Any:
        return add.op("PartialRotary", f"{name}.{word}", y, heads=heads, rotated=part.rotated_width)

    heads, compressor = part.heads, f"{name}.compressor"
    narrow = add.linear(f"{name}.q_a_proj", x, part.query_rank)
    narrow = add.norm(f"{name}.q_a_norm", narrow, part.norm)
    query = add.linear(f"{name}.q_b_proj", narrow, heads * part.width)
    query = add.norm(f"{name}.q_b_norm", query, replace(part.norm, has_weight=False), heads)
    key = add.norm(f"{name}.kv_norm", add.linear(f"{name}.kv_proj", x, part.width), part.norm)
    operands = [rotated("q_rotary", query, heads), rotated("k_rotary", key, 1)]
    operands.append(add.parameter(f"{name}.sinks", heads))
    if part.ratio > 1:
        operands += _summarising(add, compressor, x, part.width, part.ratio, bool(part.indexer))
    if indexer := part.indexer:
        path = f"{compressor}.indexer"
        keys, *others = _summarising(add, path, x, indexer.width, part.ratio, overlaps=True)
        query = add.linear(f"{path}.q_b_proj", narrow, indexer.heads * indexer.width)
        query = rotated("compressor.indexer.q_rotary", query, indexer.heads)
        weights = add.linear(f"{path}.scorer.weights_proj", x, indexer.heads)
        sizes = {"k": indexer.chosen, "ratio": part.ratio}
        operands.append(add.op("Indexer", path, query, keys, weights, *others, **sizes))
    y = add.op("CompressedAttention", name, *operands, window=part.window, ratio=part.ratio)
    y, blocks = rotated("o_rotary", y, heads), part.output_blocks
    weight = add.parameter(
        f"{name}.o_a_proj.weight", blocks * part.output_rank, y.shape[2] // blocks
    )
    y = add.op("BlockMatMul", f"{name}.o_a_proj", y, weight, blocks=blocks)
    return add.linear(f"{name}.o_b_proj", y, x.shape[-1])


def _summarising(
    add: Modules, name: str, x: Tensor, width: int, ratio: int, overlaps: bool
) -> list[Tensor]:
    """Add what summaries are made of: entries, their gates, a bias, and a norm's weight."""
    columns = 2 * width if overlaps else width
    return [
        add.linear(f"{name}.kv_proj", x, columns),
        add.linear(f"{name}.gate_proj", x, columns),
        add.parameter(f"{name}.position_bias", ratio, columns),
        add.parameter(f"{name}.kv_norm.weight", width),
    ]
