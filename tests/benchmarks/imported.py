"""Real models at their full depth, from torch.export on the meta device.

python -m tests.benchmarks.imported [MODEL...]

Exits with status 1 if Llama-8B's traced graph misses its targets against its config's.
"""

import sys
import time
import warnings

import torch
import transformers

import shardplan as sp
from tests.importers.real_models import MODELS, MORE_MODELS, build

MAX_DIFFERENCE, MAX_SLOWDOWN = 0.05, 3


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - started


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def plan_each(names):
    row("Model", "Operators", "Fallbacks", "Import, s", "Plan, s", "Gap")
    print("|---" * 6 + "|")
    for name in names:
        module, inputs = build(torch, transformers, (MODELS | MORE_MODELS)[name], layers=None)
        graph, importing = timed(sp.from_torch, module, inputs)
        count = sum(each.numel() for each in module.parameters())
        cluster = sp.Cluster.preset("h100", 32 if count > 2e10 else 8)
        plan, planning = timed(sp.plan, graph, cluster)
        assert plan.parameter_count == count
        figures = f"{importing:.1f}", f"{planning:.1f}", f"{plan.gap:.2%}"
        row(name, f"{len(graph.nodes):,}", len(plan.fallbacks), *figures)


def compare_with_its_config():
    shapes = dict.fromkeys(("input_ids", "labels"), (64, 8192))
    module, inputs = build(torch, transformers, (*MODELS["llama8b"][:2], shapes), layers=None)
    graphs = sp.load("llama3-8b", batch=64, seq=8192), sp.from_torch(module, inputs)
    cluster = sp.Cluster.preset("h100", 256)
    runs = [[timed(sp.plan, graph, cluster) for graph in graphs] for _ in range(2)]
    (built, quick), (traced, slow) = runs[-1]  # the first round fills the caches that both use
    print()
    row("Llama-8B, `h100:256`, 64 x 8,192 tokens", "Step, ms", "Plan, s")
    print("|---" * 3 + "|")
    row("from its config", f"{built.step_seconds * 1e3:.2f}", f"{quick:.1f}")
    row("from torch.export", f"{traced.step_seconds * 1e3:.2f}", f"{slow:.1f}")
    difference = abs(traced.step_seconds / built.step_seconds - 1)
    return difference <= MAX_DIFFERENCE and slow <= MAX_SLOWDOWN * quick


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    plan_each(sys.argv[1:] or MODELS | MORE_MODELS)
    sys.exit(not compare_with_its_config())
