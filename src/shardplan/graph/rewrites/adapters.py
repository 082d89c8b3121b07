"""A graph with low-rank adapters beside its linear layers, and all else frozen."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from shardplan.errors import ShardplanError, suggest
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.graph.linears import Linear, adapter_half, linears
from shardplan.graph.writing import to_document

MAX_RANK = 2**16
# The product with alpha over the rank. Its value changes no price.
SCALING = "lora_scaling"

# From PEFT's `tuners/tuners_utils.py`.
_TYPES_WITH_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

Entry = dict[str, Any]


@dataclass(frozen=True)
class Adapters:
    """With no patterns, every linear layer has one, but the output head and Mamba's outputs."""

    rank: int
    patterns: tuple[str, ...] = ()
    has_dropout: bool = False  # on their inputs

    @classmethod
    def parse(cls, asked: "int | str | Adapters") -> "Adapters":
        """`16`, or `16:q_proj,*.mlp.*`."""
        if isinstance(asked, Adapters):
            return asked
        rank, colon, globs = (part.strip() for part in str(asked).partition(":"))
        patterns = tuple(each.strip() for each in globs.split(",") if each.strip())
        is_rank = rank.isdecimal() and len(rank) < 9 and 0 < int(rank) <= MAX_RANK
        if not is_rank or (colon and not patterns):
            raise ShardplanError(
                f"--lora {asked!r} is unclear; give a rank from 1 to {MAX_RANK:,}, and any layers"
                " after a colon, like 16 or '16:*.q_proj'"
            )
        return cls(int(rank), patterns)


def with_adapters(graph: Graph, adapters: Adapters) -> Graph:
    """They are named as PEFT saves them, and added after a layer's bias, as it runs them."""
    if existing := [
        name for name, t in graph.tensors.items() if t.parameter and adapter_half(name)
    ]:
        raise ShardplanError(
            f"{graph.name} has adapters already, such as {existing[0]}; leave out --lora"
        )
    chosen = {each.node.name: each for each in adapted_layers(graph, adapters.patterns)}
    document = to_document(graph)
    for entry in document["tensors"].values():
        if entry.get("parameter"):
            entry["requires_grad"] = False
    ends = {_end(graph, at): chosen[n.name] for at, n in enumerate(graph.nodes) if n.name in chosen}
    nodes: list[Entry] = []
    renamed: dict[str, str] = {}
    for at, entry in enumerate(document["nodes"]):
        nodes.append(entry | {"inputs": [renamed.get(name, name) for name in entry["inputs"]]})
        if linear := ends.get(at):
            x = linear.node.inputs[linear.position - 1]
            matmuls = _matmuls(graph, linear, renamed.get(x, x), adapters.rank, document)
            nodes += matmuls
            for index, result in enumerate(graph.nodes[at].results):
                part = f"{matmuls[-1]['name']}:{index}"
                nodes += _added(result, part, f"{linear.node.name}.", index)
                renamed[result] = nodes[-1]["name"]
    outputs = [renamed.get(name, name) for name in document["outputs"]]
    return from_document(document | {"nodes": nodes, "outputs": outputs})


def adapted_layers(graph: Graph, patterns: Sequence[str]) -> list[Linear]:
    """A pattern is a layer's name, its last part, the module that holds it, or a glob of those."""
    adaptable = [each for each in linears(graph) if _takes_one(graph, each)]
    # The matrix that weighs residual streams is a bare parameter, which PEFT takes for no layer.
    stream_logits = {node.inputs[1] for node in graph.nodes if node.info.type == "ReadStreams"}
    layers = (each for each in adaptable if each.node.name not in stream_logits)
    chosen = [
        each for each in layers if not (patterns or each.is_head or is_mambas_output(graph, each))
    ]
    if not (patterns or chosen):
        raise ShardplanError(f"{graph.name} has no linear layer to adapt; leave out --lora")
    for pattern in patterns:
        globs = (pattern, f"*.{pattern}", f"{pattern}.*")
        matching = [
            each
            for each in adaptable
            if any(fnmatchcase(n, g) for n in (each.node.name, each.layer) for g in globs)
        ]
        if not matching:
            last = (each.layer.rpartition(".")[2] for each in adaptable)
            raise ShardplanError(
                f"--lora's {pattern!r} matches no linear layer; {suggest(pattern, last)}"
            )
        chosen += matching
    return chosen


def is_mambas_output(graph: Graph, linear: Linear) -> bool:
    """PEFT refuses an adapter there, since Mamba's fused kernel reads that weight itself."""
    model_type = str((graph._config or {}).get("model_type")).lower()
    return model_type in _TYPES_WITH_MAMBA and linear.layer.endswith(".out_proj")


def _takes_one(graph: Graph, linear: Linear) -> bool:
    """A plain matrix that maps the last dimension, or a stack of experts."""
    info = linear.node.info
    is_plain = info.type in ("MatMul", "BatchMatMul", "Linear", "Addmm")
    is_plain = is_plain and len(graph.tensors[linear.weight].shape) == 2
    is_plain = is_plain and linear.position > 0 and not info.attributes.get("transpose_a")
    return info.type == "GroupedMatMul" or is_plain


def _end(graph: Graph, at: int) -> int:
    """The operator that adds a matmul's bias, or else the matmul."""
    following = graph.nodes[at + 1 : at + 2]
    return at + any(
        n.info.type == "BiasAdd" and n.inputs[0] == graph.nodes[at].name for n in following
    )


def _matmuls(graph: Graph, linear: Linear, x: str, rank: int, document: Entry) -> list[Entry]:
    """Experts' fused halves share one adapter of twice the rank, as in PEFT."""
    info, weight = linear.node.info, graph.tensors[linear.weight]
    *experts, rows, columns = weight.shape
    inputs, outputs = (columns, rows) if linear.depth == len(weight.shape) - 1 else (rows, columns)
    rank *= len(info.outputs)
    entries: list[Entry] = []
    for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        name = f"{linear.layer}.lora_{half}.weight"
        tensor = {"shape": [*experts, *shape], "dtype": weight.dtype, "parameter": True}
        document["tensors"][name] = tensor
        form: Entry = {"op": "MatMul", "transpose_b": True}
        if experts:
            form = info.attributes | form | {"op": info.type}
            form |= {"output_num": 1, "interleaved": False} if half == "A" else {}
        entries.append(form | {"name": f"{linear.node.name}.lora_{half}", "inputs": [x, name]})
        x = entries[-1]["name"]
    return entries


def _added(result: str, part: str, prefix: str, index: int) -> list[Entry]:
    suffix = f"_{index}" if index else ""
    scaled, total = (f"{prefix}{word}{suffix}" for word in (SCALING, "lora_add"))
    return [
        {"name": scaled, "op": "Mul", "inputs": [part], "scalars": [None, 2.0]},
        {"name": total, "op": "Add", "inputs": [result, scaled]},
    ]
