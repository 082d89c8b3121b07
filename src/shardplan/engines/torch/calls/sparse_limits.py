"""What a plan's sparse attention can't do, named in place of the mismatch that it causes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph


@contextmanager
def naming_sparse_limits(
    graph: Graph, module: nn.Module, arguments: Mapping[str, Any]
) -> Iterator[None]:
    """If tracing or binding a call fails, blame its dropout or its packing where it has either."""
    try:
        yield
    except ShardplanError as error:
        if limit := _limit_met(graph, module, arguments):
            raise ShardplanError(limit) from error
        raise


def _limit_met(graph: Graph, module: nn.Module, arguments: Mapping[str, Any]) -> str | None:
    infos = [node.info for node in graph.nodes]
    picks_tokens = any(getattr(info, "selected", False) for info in infos)
    if not (picks_tokens or any(info.type == "CompressedAttention" for info in infos)):
        return None
    for part in module.modules():
        if part.training and (rate := getattr(part, "attention_dropout", 0)):
            return (
                f"the plan's sparse attention has no dropout, but attention_dropout is {rate};"
                " build or load the model with attention_dropout=0.0"
            )
    if picks_tokens and arguments.get("cu_seq_lens_q") is not None:  # V4 ignores it
        return (
            "the plan's sparse attention can't keep packed sequences apart, as cu_seq_lens_q asks;"
            " leave it out, and give each sequence its own row, padded under an attention_mask"
        )
    return None
