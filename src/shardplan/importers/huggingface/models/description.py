"""What a language model is made of. Every config becomes one of these, and `builder.py` reads it.

Names are those of transformers' modules, so that a plan's parameters are the model's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardplan.layout.layout import Shape


@dataclass(frozen=True)
class Norm:
    """A LayerNorm with a weight also has a bias."""

    epsilon: float
    type: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    has_weight: bool = True


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """Heads of one `width`, which share `kv_heads` keys and values."""

    heads: int
    kv_heads: int
    width: int
    causal: bool = True
    window: int | None = None  # how many keys a query sees, if not all of them
    chunked: bool = False  # the window doesn't slide
    rotated: int | None = None  # the elements of a head that get positions, if not all of them
    yarn: bool = False  # the rotation also scales
    qk_norm: Norm | None = None
    norm_spans_heads: bool = False
    norm_follows_rotation: bool = False
    tempered: bool = False  # queries are scaled by a factor that grows with their position
    norm_names: tuple[str, str] = ("q_norm", "k_norm")
    value_norm: Norm | None = None
    keys_are_values: bool = False  # one projection gives both
    keys_from: int | None = None  # an earlier layer, whose keys and values it reads
    gated: bool = False  # the query's projection also gives a gate for the result
    sinks: bool = False
    softcap: float | None = None
    clip: float | None = None  # the limit of queries, keys and values
    fused: str | None = None  # the name of one projection for queries, keys and values
    output: str = "o_proj"
    bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """It picks the keys that each query attends to."""

    heads: int
    width: int
    chosen: int


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's: keys and values come from a latent of `rank`, with one rotated key beside it."""

    heads: int
    query_rank: int | None
    rank: int
    plain_width: int
    rotated_width: int
    value_width: int
    norm: Norm
    interleaved: bool = True
    bias: bool = False
    window: int | None = None
    indexer: Indexer | None = None
    keys_from: int | None = None  # an earlier layer, whose indexer's choice it takes


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """DeepSeek-V4's: a window of recent tokens, and a summary for every `ratio` earlier ones."""

    heads: int
    width: int
    rotated_width: int
    query_rank: int
    window: int
    ratio: int
    indexer: Indexer | None
    output_blocks: int
    output_rank: int
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """The sizes of a linear recurrence, with a convolution of `taps` tokens before it."""

    key_heads: int
    key_width: int
    heads: int
    width: int
    taps: int
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Recurrent):
    """The gated delta rule. Qwen3-Next has two `fused` projections, where Qwen3.5 has four."""

    fused: bool


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    """Its groups are the key heads, and its state's size is their width."""

    chunk: int
    bias: bool
    convolution_bias: bool


@dataclass(frozen=True, kw_only=True)
class MLP:
    """`activation` is transformers' name for one. With no `gate`, it follows `up`."""

    width: int
    activation: str
    bias: bool = False
    gate: str | None = "gate_proj"
    up: str = "up_proj"  # if it has the gate's name, the two are one projection
    down: str = "down_proj"
    activation_name: str = "act_fn"
    limit: float | None = None  # of the gate's input and of what it multiplies


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token goes to `choices` of `count` MLPs, and to any `shared` one."""

    count: int
    choices: int
    expert: MLP
    imbalance: float
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True
    router: str = "gate"
    router_bias: bool = False
    inputs_first: bool = False  # an expert's weights are (in, out)
    interleaved: bool = False  # the columns of its gate and of `up` take turns
    shared: MLP | None = None
    shared_name: str = "shared_experts"
    shared_gate: bool = False
    latent: int | None = None  # the width that the experts read and write, if not the model's
    latent_bias: bool = False


@dataclass(frozen=True)
class ExpertsBesideMLP:
    """Gemma 4's feed-forward: the sum of an MLP and of experts, each between norms of its own."""

    mlp: MLP
    experts: Experts
    norm: Norm


@dataclass(frozen=True)
class LayerInput:
    """Gemma 4's gate on an embedding that each layer has of its own."""

    activation: str


Mixer = SelfAttention | LatentAttention | CompressedAttention | GatedDelta | Mamba2
FeedForward = MLP | Experts | ExpertsBesideMLP | LayerInput


@dataclass(frozen=True)
class Block:
    """A part whose result is added to the residual stream, with the names of any norms around it.

    `sum` names that addition. `streams` is the module that weighs several streams, if there are.
    """

    name: str
    part: Mixer | FeedForward
    sum: str
    before: str | None = None
    after: str | None = None
    streams: str | None = None


@dataclass(frozen=True)
class Layer:
    """`parallel` blocks all read the first one's input. A `scaled` result has a stored factor."""

    blocks: tuple[Block, ...]
    parallel: bool = False
    scaled: bool = False


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """Qwen's. It turns patches of pixels into features, and each `merged` of those into a token."""

    name: str
    hidden: int
    outputs: int
    patch: Shape  # channels, frames, height and width
    patch_bias: bool
    positions: int  # the rows of its table of them, if it has one
    layers: tuple[Layer, ...]
    norm: Norm
    merged: int
    merger_norm: str
    merger: MLP
    taps: tuple[int, ...] = ()  # the layers whose features also go to the first language layers


@dataclass(frozen=True, kw_only=True)
class Model:
    """`name` is the module that holds the embedding, the layers and the last norm."""

    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    norm: Norm
    positions: int  # the longest sequence that it was made for
    tied: bool
    name: str = "model"
    embedding: str = "embed_tokens"
    layers_name: str = "layers"
    last_norm: str = "norm"
    head: str = "lm_head"
    head_bias: bool = False
    inputs_first: bool = False  # its layers' weights are (in, out), as GPT-2's are
    position_embedding: str | None = None
    scaled_embedding: bool = False
    logit_cap: float | None = None
    layer_inputs: Shape = ()  # the rows and the width of each layer's own embedding
    streams: int = 1
    further_tokens: int = 0  # how many heads predict a token after the next
    tower: VisionTower | None = None
    idle: Mapping[str, Shape] = field(default_factory=dict)  # weights that text doesn't reach
