"""shardplan decides how to split a neural network over many accelerators."""

import importlib
from typing import TYPE_CHECKING, Any

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.importers.load import load
from shardplan.operators.info import OperatorInfo
from shardplan.operators.registry import operator_info
from shardplan.operators.strategy import Strategy
from shardplan.planner.entry import plan
from shardplan.planner.estimate import estimate
from shardplan.planner.plan import Plan

if TYPE_CHECKING:
    from shardplan.exporters.jax.function import to_jax
    from shardplan.exporters.mindspore.net import to_mindspore
    from shardplan.exporters.torch.entry import to_torch
    from shardplan.importers.jax.function import from_jax
    from shardplan.importers.torch.exported import from_torch

__version__ = "0.1.0"

__all__ = [
    "Cluster",
    "Graph",
    "NoPlanFitsError",
    "OperatorInfo",
    "Plan",
    "ShardplanError",
    "Strategy",
    "Tensor",
    "estimate",
    "from_jax",
    "from_torch",
    "load",
    "operator_info",
    "plan",
    "to_jax",
    "to_mindspore",
    "to_torch",
]

# Tracing is a fifth of the start-up, and most plans don't use it.
_AT_FIRST_USE = {
    "from_jax": "importers.jax.function",
    "from_torch": "importers.torch.exported",
    "to_jax": "exporters.jax.function",
    "to_mindspore": "exporters.mindspore.net",
    "to_torch": "exporters.torch.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _AT_FIRST_USE:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardplan.{_AT_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
