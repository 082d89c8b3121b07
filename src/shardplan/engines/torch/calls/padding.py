"""A causal language model's short batch, padded to the plan's shape so that no new graph is needed.

No token sees a later one and no row another, so padding at the ends changes no other result. The
added labels are ones that the loss ignores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardplan.engines.sizes import input_names
from shardplan.engines.torch.calls.images import Images, seeing_part
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.images import image_tokens, without_images
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.recurrent import Recurrence
from shardplan.operators.families.sparse_attention import CompressedAttention

# transformers' arguments that have a value for each token, and what padding has for it.
FILLS = {"input_ids": 0, "labels": -100, "shift_labels": -100, "attention_mask": 0}
FILLS |= {"position_ids": 0, "token_type_ids": 0, "mm_token_type_ids": 0}
_Size = tuple[int, int]


class Padding:
    """`size` is that of one micro-batch. `names` are the module's positional parameters."""

    def __init__(
        self, size: _Size, names: Sequence[str], counts_tokens: bool, images: Images | None
    ) -> None:
        """A model that `counts_tokens`, for a balancing loss, needs a mask to leave padding out."""
        self.size, self._names, self.counts_tokens = size, tuple(names), counts_tokens
        self._images = images

    @classmethod
    def of(cls, graph: Graph, names: Sequence[str], module: nn.Module) -> "Padding | None":
        """None unless the graph is such a model's, from its config."""
        mixers = (node.info for node in without_images(graph).nodes)
        is_causal = {
            getattr(x, "causal", True)
            for x in mixers
            if isinstance(x, Attention | CompressedAttention | Recurrence)
        }
        has_loss = graph.nodes[-1].info.attributes.get("training_only") and len(graph.outputs) == 1
        tokens = image_tokens(graph)
        if not (
            (has_loss or tokens) and is_causal == {True} and input_names(graph)[:1] == ["input_ids"]
        ):
            return None
        rows, length = graph.tensors["input_ids"].shape
        config = getattr(module, "config", None)
        counts_tokens = config and getattr(config.get_text_config(), "output_router_logits", False)
        images = Images(seeing_part(module), tokens) if tokens else None
        return cls((rows, length), names, bool(counts_tokens), images)

    def padded(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], micro_batches: int = 1
    ) -> tuple[Sequence[Any], dict[str, Any], _Size | None]:
        """Also return the size that it had. A batch that isn't short is left as it is."""
        named = dict(zip(self._names, arguments, strict=False)) | dict(keywords)
        ids, (rows, length) = named.get("input_ids"), (self.size[0] * micro_batches, self.size[1])
        if not (isinstance(ids, Tensor) and ids.dim() == 2):
            return arguments, dict(keywords), None
        fits = 0 < ids.shape[0] <= rows and 0 < ids.shape[1] <= length
        if named.get("pixel_values") is not None and not self._images:
            raise ShardplanError(
                "the plan is for text alone, and the call has pixel_values; plan with image_tokens"
            )
        if self._images and fits:
            arguments, keywords = (), (named := self._images.by_row(named, rows, length))
        if not fits or ids.shape == (rows, length):
            return arguments, dict(keywords), None
        counts_tokens = named.get("output_router_logits") or self.counts_tokens
        if counts_tokens and named.get("attention_mask") is None:
            if named.get("position_ids") is not None:  # transformers sees packing only with no mask
                raise ShardplanError(
                    "a balancing loss can't leave padding out of packed sequences; pack each batch"
                    f" to {rows} x {length} tokens, or if it isn't packed, pass an attention_mask"
                )
            named["attention_mask"] = torch.ones_like(ids)
        for name, fill in FILLS.items():
            if isinstance(x := named.get(name), Tensor) and x.shape in (
                ids.shape,
                (1, ids.shape[1]),
            ):
                x = x.full_tensor() if isinstance(x, DTensor) else x
                spare = 0, length - ids.shape[1], 0, rows - ids.shape[0]
                named[name] = functional.pad(x.expand(ids.shape), spare, value=fill)
        return (), named, (ids.shape[0], ids.shape[1])

    def trimmed(self, outputs: Any, size: _Size) -> Any:
        """Cut the padding off whatever has a row for each token."""

        def trimmed(x: DTensor) -> Tensor:
            is_flat = x.dim() == 2 and x.shape[0] == self.size[0] * self.size[1]
            if not (is_flat or (x.dim() > 2 and x.shape[:2] == self.size)):
                return x
            cut = [0] if is_flat else [at for at in (0, 1) if size[at] < self.size[at]]
            instead = Replicate() if is_flat else Shard(x.dim() - 1)
            placements = [instead if getattr(p, "dim", None) in cut else p for p in x.placements]
            y: Tensor = x.redistribute(placements=placements)
            if is_flat:
                return torch.unflatten(y, 0, self.size)[: size[0], : size[1]].flatten(0, 1)
            return y[: size[0], : size[1]]

        return tree_map_only(DTensor, trimmed, outputs)
