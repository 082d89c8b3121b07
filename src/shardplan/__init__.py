"""shardplan decides how to split a neural network over many accelerators."""

TYPE_CHECKING = False  # as in `typing`, which takes longer to load than all of this file

if TYPE_CHECKING:
    from typing import Any

    from shardplan.api.plan import Plan
    from shardplan.api.planning import estimate, plan
    from shardplan.api.trainer import Trainer as Trainer
    from shardplan.engines.jax.function import to_jax
    from shardplan.engines.mindspore.net import to_mindspore
    from shardplan.engines.torch.entry import clip_grad_norm_, forward_backward, to_torch
    from shardplan.errors import NoPlanFitsError, ShardplanError
    from shardplan.graph.graph import Graph
    from shardplan.graph.parts import Tensor
    from shardplan.hardware.cluster import Cluster
    from shardplan.importers.jax.function import from_jax
    from shardplan.importers.load import load
    from shardplan.importers.torch.exported import from_torch
    from shardplan.operators.info import OperatorInfo
    from shardplan.operators.registry import operator_info
    from shardplan.operators.strategy import Strategy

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
    "clip_grad_norm_",
    "estimate",
    "forward_backward",
    "from_jax",
    "from_torch",
    "load",
    "operator_info",
    "plan",
    "to_jax",
    "to_mindspore",
    "to_torch",
]

# Each name's module loads at first use. Most plans need no framework's importer or exporter, and
# the command must get to handle Ctrl-C before anything slow is imported.
_MODULES = {
    "Cluster": "hardware.cluster",
    "Graph": "graph.graph",
    "NoPlanFitsError": "errors",
    "OperatorInfo": "operators.registry",
    "Plan": "api.plan",
    "ShardplanError": "errors",
    "Strategy": "operators.strategy",
    "Tensor": "graph.parts",
    "Trainer": "api.trainer",  # it needs transformers to load, so `import *` and `dir` leave it out
    "clip_grad_norm_": "engines.torch.entry",
    "estimate": "api.planning",
    "forward_backward": "engines.torch.entry",
    "from_jax": "importers.jax.function",
    "from_torch": "importers.torch.exported",
    "load": "importers.load",
    "operator_info": "operators.registry",
    "plan": "api.planning",
    "to_jax": "engines.jax.function",
    "to_mindspore": "engines.mindspore.net",
    "to_torch": "engines.torch.entry",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in _MODULES:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardplan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
