"""What transformers' modules run as plain PyTorch operators, where other engines have one kernel.

Each such *form* adds to that kernel's memory and traffic. The figures count the tensors that its
source makes: see `LlamaRMSNorm`, `apply_rotary_pos_emb`, `NewGELUActivation` and the attention
functions in transformers, and `lora/layer.py` in PEFT. They are for a model in 16 bits.
"""

from collections.abc import Callable
from typing import NamedTuple

from shardplan.graph.graph import Graph
from shardplan.graph.linears import adapter_half
from shardplan.graph.parts import Node
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.rotary import RotaryEmbedding
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import Shard, Usage
from shardplan.request.jobs import language_config

MERGED = "experts with merged adapters"
# The beginnings of the model types whose norms apply their weight in float32.
_WITH_WIDE_NORMS = ("gemma", "olmo", "gpt_oss", "qwen3_next", "qwen3_5", "deepseek_v4")


def _inputs(info: OperatorInfo, shard: Shard) -> Amount:
    return shard.input_bytes[0] / element_bytes(info.dtypes[0])


def _weights(info: OperatorInfo, shard: Shard) -> Amount:
    return shard.input_bytes[1] / element_bytes(info.dtypes[1])


def _scores(info: OperatorInfo, shard: Shard) -> Amount:
    return shard.size("batch", "KV_heads", "groups", "queries", "keys")


def _mask_and_repeated_heads(info: OperatorInfo, shard: Shard) -> Amount:
    repeated_bytes = (shard.size("groups") - 1) * shard.total_bytes(frozenset([1, 2]))
    return shard.size("batch", "queries", "keys") + repeated_bytes / element_bytes(info.dtypes[1])


class Form(NamedTuple):
    """Bytes for each of some `elements`. The pairs are for the forward and the backward pass."""

    kept: int
    workspace: tuple[int, int]
    traffic: tuple[int, int]
    elements: Callable[[OperatorInfo, Shard], Amount] = _inputs


# A norm widens its input, and keeps that in its place. Squaring, scaling and narrowing each make a
# new tensor. For its weight's gradient it also keeps what that multiplies.
_NORM = Form(2, (8, 16), (32, 78))
FORMS = {
    "norm": _NORM,
    "trained norm": _NORM._replace(kept=4),
    "trained wide norm": _NORM._replace(kept=6),
    "rotation": Form(0, (6, 6), (10, 10)),  # two products, a negated half, and the halves joined
    "tanh gelu": Form(6, (4, 6), (32, 56)),  # eight steps, of which three more results are kept
    # PEFT widens an adapter's input to float32, and autocast narrows that again.
    "widened adapter": Form(0, (4, 4), (12, 12)),
    # A window needs a mask. With one, keys and values are repeated for each head that shares them.
    "masked attention": Form(2, (1, 2), (4, 4), _mask_and_repeated_heads),
    # torch's kernel has no sinks. The softmax is kept, and two more tensors of scores pass by.
    "attention with sinks": Form(2, (4, 4), (24, 24), _scores),
    # The experts' rows are kept both before and after they are put back in the tokens' order.
    "combine": Form(2, (2, 4), (8, 8)),
    # PEFT adds an adapter to all the experts' weights, and takes the gradient of that sum.
    MERGED: Form(2, (0, 2), (4, 4), _weights),
}


def form_of(graph: Graph, node: Node, usage: Usage, widens_adapters: bool) -> str:
    """The name of an operator's form among `FORMS`; empty if it is one kernel."""
    info, config = node.info, language_config(graph)
    if info.type == "RMSNorm":
        is_wide = str(config.get("model_type")).lower().startswith(_WITH_WIDE_NORMS)
        return "norm" if 1 not in usage.gradients else f"trained {'wide ' if is_wide else ''}norm"
    if isinstance(info, Attention):
        is_windowed = info.window and info.window < info.unpacked()[1][2]
        return "attention with sinks" if info.sinks else "masked attention" if is_windowed else ""
    if isinstance(info, RotaryEmbedding):
        return "rotation"
    if info.type == "Combine":
        return "combine"
    if info.type == "GroupedMatMul" and f"{node.inputs[1]}.lora_A.weight" in graph.tensors:
        return MERGED
    activations = {config.get(key) for key in ("hidden_act", "activation_function")}
    if info.type == "GeLU" and activations & {"gelu_new", "gelu_fast"}:
        return "tanh gelu"
    return "widened adapter" if widens_adapters and is_adapters_first_half(node) else ""


def is_adapters_first_half(node: Node) -> bool:
    """Whether it is the matmul that takes a linear layer's input down to the rank."""
    return node.info.type == "MatMul" and adapter_half(node.inputs[1]) == "a"
