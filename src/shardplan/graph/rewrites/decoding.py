"""A language model's graph as it is served: one new token for each sequence, or new prompts."""

from collections.abc import Collection, Iterable
from fractions import Fraction

from shardplan.errors import ShardplanError
from shardplan.graph.batch import divided, first_input
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.linears import linears
from shardplan.graph.parts import Node
from shardplan.graph.rewrites.images import without_images
from shardplan.graph.rewrites.pruning import Entry, pruned
from shardplan.graph.rewrites.regrouping import with_heads_together
from shardplan.graph.slots import SlotMap
from shardplan.graph.writing import to_document
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.recurrent import Recurrence
from shardplan.operators.families.stateful import Stateful
from shardplan.sizes import ranges

_INSTEAD = "use --inference in place of --decode and its options"
_FIXED = f"so it can't be run on another number of tokens; {_INSTEAD}"


def decoding(graph: Graph, context: int, cache_dtype: str | None) -> Graph:
    """Each attention reads a cache of `context` tokens, or of its window if that is less.

    Layers that reuse an earlier layer's keys and values read its cache. Any other mixer reads the
    states that it asks for. Images are all in the cache by then.
    """
    _check(graph := without_images(graph))
    short = _resized(_as_served(graph), "sequence", 1)
    document, makers = to_document(short), _makers(short)
    owners: dict[tuple[object, ...], Node] = {}
    for node, entry in zip(short.nodes, document["nodes"], strict=True):
        if isinstance(info := node.info, Attention):
            length = min(context, info.window or context)
            owner = owners.setdefault((*node.inputs[1:3], length), node)
            form = _latent(node, makers, length) or _plain(node, owner.name, length)
            dtype = cache_dtype or info.dtypes[1]
            caches = {name: {"shape": shape, "dtype": dtype} for name, shape in form.pop("caches")}
            document["tensors"] |= caches
            others = node.inputs[3:] if info.sinks or info.selected else ()
            entry.clear()
            entry |= form | {"name": node.name, "inputs": [*form["inputs"], *caches, *others]}
        elif isinstance(info, Stateful):
            for word, (shape, own) in info.states(context).items():
                name, dtype = f"{node.name}.{word}", own or cache_dtype or info.dtypes[1]
                document["tensors"][name] = {"shape": list(shape), "dtype": dtype}
                entry |= {"decodes": True, "inputs": [*entry["inputs"], name]}
    return pruned(document | {"tokens": _tokens(graph)[0]})


def prefill(graph: Graph, prompts: int, length: int) -> Graph:
    """Only the last token of each prompt goes through the output head. Images keep their size."""
    whole = _as_served(graph)
    whole = _resized(whole, "sequence", length, spared=_in_towers(whole))
    whole = _resized(whole, "batch", prompts)
    document = to_document(whole)
    for head in (each for each in linears(whole) if each.is_head and each.position == 1):
        at, shape = whole.nodes.index(head.node), head.node.info.inputs[0]
        if shape[:-1] == (prompts, length) and all(
            n.info.elementwise for n in whole.nodes[at + 1 :]
        ):
            name, inputs = f"{head.node.name}.last", document["nodes"][at]["inputs"]
            last = {"name": name, "op": "Slice", "begin": [0, length - 1, 0], "end": list(shape)}
            document["nodes"].insert(at, last | {"inputs": inputs[:1]})
            inputs[0] = name
    return from_document(document | {"tokens": prompts * length})


def _in_towers(graph: Graph) -> set[str]:
    """The tensors that image tokens are made from."""
    found = {node.inputs[1] for node in graph.nodes if node.info.type == "PlaceImages"}
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.results):
            found.update(node.inputs)
    return found


def _tokens(graph: Graph) -> tuple[int, ...]:
    """The batch and the sequence."""
    return first.shape[:2] if (first := first_input(graph)) else ()


def _check(graph: Graph) -> None:
    attentions = [node for node in graph.nodes if isinstance(node.info, Attention)]
    open_ones = [node.name for node in attentions if not node.info.attributes.get("causal")]
    if open_ones or not (attentions or any(isinstance(n.info, Stateful) for n in graph.nodes)):
        cause = f"{open_ones[0]} is not causal" if open_ones else "it has no Attention operator"
        raise ShardplanError(
            f"{graph.name} has no attention cache to decode from: {cause}; {_INSTEAD}"
        )
    has_recurrence = any(isinstance(node.info, Recurrence) for node in graph.nodes)
    unpriced = ("Conv",) if has_recurrence else ("Conv", "CausalConv")
    if convolutions := [node.name for node in graph.nodes if node.info.type in unpriced]:
        raise ShardplanError(
            f"{graph.name} decodes from a recurrent or convolution state, at {convolutions[0]},"
            f" of a kind that isn't priced; {_INSTEAD}"
        )
    if len(tokens := _tokens(graph)) < 2 or tokens[1] < 2 or ranges(tokens):
        raise ShardplanError(
            "decoding starts from an input of (batch, sequence), with fixed sizes and a sequence"
            f" of 2 or more, but {graph.name}'s starts with {tokens}; load or trace it so"
        )


def _resized(graph: Graph, role: str, size: int, spared: Collection[str] = ()) -> Graph:
    old = _tokens(graph)[role == "sequence"]
    if old == size:
        return graph
    every = SlotMap(graph).dimensions_with(role)
    dimensions = {name: own for name, own in every.items() if name not in spared}
    return divided(graph, dimensions, Fraction(old, size), _FIXED)


def _makers(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.results}


def _chain(node: Node, makers: dict[str, Node], types: Iterable[str]) -> list[Node]:
    """An operator and those behind its first input, if they have these types."""
    chain: list[Node] = []
    following: Node | None = node
    for wanted in types:
        if following is None or wanted != following.info.type:
            return []
        chain.append(following)
        following = makers.get(following.inputs[0]) if following.inputs else None
    return chain


def _as_served(graph: Graph) -> Graph:
    return _with_fused_experts(with_heads_together(graph))


def _with_fused_experts(graph: Graph) -> Graph:
    makers = _makers(graph)
    fused = {at: each for at, n in enumerate(graph.nodes) if (each := _fused_experts(n, makers))}
    if not fused:
        return graph
    document, renamed = to_document(graph), {}
    for at, entry in fused.items():
        old = graph.nodes[at].name
        new = renamed[old] = (
            old if (name := old.removesuffix(".combine")) in graph.tensors else name
        )
        document["nodes"][at] = entry | {"name": new}
    return pruned(document, renamed)


def _fused_experts(combine: Node, makers: dict[str, Node]) -> Entry | None:
    """Two matmuls between a Dispatch and a Combine are one operator, with their activation."""
    if not (chain := _chain(combine, makers, ("Combine", "GroupedMatMul"))):
        return None
    down, up = chain[1], makers.get(chain[1].inputs[0])
    while up and up.info.elementwise:
        up = makers.get(up.inputs[0])
    if not (up and (chain := _chain(up, makers, ("GroupedMatMul", "Dispatch")))):
        return None
    assert isinstance(up.info, GroupedMatMul)
    form = {key: getattr(up.info, key) for key in ("imbalance", "transpose_b", "interleaved")}
    weights = [up.inputs[1], down.inputs[1], *up.inputs[2:], *down.inputs[2:]]
    return form | {"op": "Experts", "inputs": [*chain[1].inputs, *weights]}


def _plain(node: Node, owner: str, length: int) -> Entry:
    assert isinstance(node.info, Attention)
    if node.info.selected:
        raise ShardplanError(f"{node.name} selects keys that come from no latent; {_INSTEAD}")
    pairs = zip(("key", "value"), node.info.unpacked()[1:], strict=True)
    caches = [(f"{owner}.{word}_cache", [*dims[:2], length, dims[3]]) for word, dims in pairs]
    inputs = list(node.inputs[:3])
    return {"op": "CachedAttention", "inputs": inputs, "heads": node.info.heads, "caches": caches}


def _latent(node: Node, makers: dict[str, Node], length: int) -> Entry | None:
    """Keys and values that one matmul expands from a latent are never made."""
    keys = makers.get(node.inputs[1])
    if not (keys and (chain := _chain(keys, makers, ("ExpandKV", "MatMul")))):
        return None
    expand, matmul = chain
    (batch, _, rank), (*_, shared) = matmul.info.inputs[0], expand.info.inputs[1]
    return {
        "op": "LatentAttention",
        "inputs": [node.inputs[0], matmul.inputs[0], expand.inputs[1], matmul.inputs[1]],
        "heads": expand.info.attributes["heads"],
        "caches": [(f"{node.name}.latent_cache", [batch, length, rank + shared])],
    }
