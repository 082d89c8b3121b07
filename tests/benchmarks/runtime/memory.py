"""Predicted peak memory under `target="torch"`, against torch's own tracker on fake tensors.

    python -m tests.benchmarks.runtime.memory

It exits with 1 if a plan that the solver chose is off by more than 10%.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.engines.plans import random_plan, tight_plan
from tests.engines.torch.jobs.measuring import measured, traced_on_meta
from tests.engines.torch.test_measured import GPT2, LLAMA, language_model
from tests.models import h100

MOST_ERROR = 0.1
SOLVED = [
    sp.plan,
    tight_plan,
    *(partial(sp.plan, zero=zero) for zero in (0, 1, 3)),
    partial(sp.plan, precision="bf16-autocast"),
]
RANDOM = [partial(random_plan, seed=seed) for seed in range(4)]


def errors(module, graph, planners, devices=8, mesh=(2, 4)):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices)
    plans = (each(graph, h100(devices), mesh=mesh, target="torch") for each in planners)
    found = [plan.peak_memory_bytes / measured(plan, module)[1] - 1 for plan in plans]
    dist.destroy_process_group()
    return found


def span(found):
    return f"{min(found):+.1%} to {max(found):+.1%}" if found[1:] else f"{found[0]:+.1%}"


def main(folder):
    models = {
        "2-layer Llama, 8 x 2,048 tokens": language_model(folder, LLAMA, 8, 2048),
        "2-layer Llama, 8 x 64 tokens": language_model(folder, LLAMA, 8, 64),
        "2-layer GPT-2, 8 x 1,024 tokens": language_model(folder, GPT2, 8, 1024),
        "MLP, 8,192 rows": traced_on_meta("mlp"),
        "4-block ResNet, 256 images": traced_on_meta("resnet"),
    }
    print("| Model | Solved plans | Random plans |\n|---|---|---|")
    llama = language_model(folder, BUILT_IN["llama3-8b"], 64, 8192)
    solved = errors(*llama, SOLVED[:1], 256, (32, 8))
    print(f"| Llama-8B, 64 x 8,192 tokens, 32x8 | {span(solved)} | |", flush=True)
    for name, model in models.items():
        solved += (own := errors(*model, SOLVED))
        print(f"| {name} | {span(own)} | {span(errors(*model, RANDOM))} |", flush=True)
    return max(map(abs, solved)) > MOST_ERROR


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
