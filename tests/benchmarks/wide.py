"""Encoder-decoders, whose every decoder layer reads one result, on a mesh of three axes.

python -m tests.benchmarks.wide

Exits with status 1 if one ends more than 1% from its bound.
"""

import sys
import warnings

import torch
import transformers

import shardplan as sp
from tests.benchmarks.imported import row, timed
from tests.importers.real_models import MODELS, MORE_MODELS, build

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model | Operators | Plan, s | Gap |\n|---|---|---|---|")
    gaps = []
    for name in ("t5", "whisper", "bart"):
        graph = sp.from_torch(
            *build(torch, transformers, (MODELS | MORE_MODELS)[name], layers=None)
        )
        plan, seconds = timed(sp.plan, graph, sp.Cluster.preset("h100", 32), mesh="2x2x8")
        row(name, len(graph.nodes), f"{seconds:.1f}", f"{plan.gap:.2%}")
        gaps.append(plan.gap)
    sys.exit(max(gaps) > 0.01)
