"""shardplan decides how to split a neural network over many accelerators."""

from shardplan.errors import NoPlanFitsError, ShardplanError
from shardplan.graph.graph import Graph, Tensor
from shardplan.hardware.cluster import Cluster
from shardplan.importers.jax.function import from_jax
from shardplan.importers.load import load
from shardplan.importers.torch.exported import from_torch
from shardplan.operators.info import OperatorInfo
from shardplan.operators.registry import operator_info
from shardplan.operators.strategy import Strategy
from shardplan.planner.entry import plan
from shardplan.planner.plan import Plan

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
    "from_jax",
    "from_torch",
    "load",
    "operator_info",
    "plan",
]
