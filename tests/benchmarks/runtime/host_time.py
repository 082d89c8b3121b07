"""The host's time in a step of 32 layers, against `fully_shard`, and its collectives.

    python -m tests.benchmarks.runtime.host_time

The layers are tiny and the process group is fake, so kernels and traffic take almost no time. It
exits with 1 if a plan's step is the slower, or if its collectives aren't those that it lists.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.engines.torch.measuring import timed
from tests.engines.torch.jobs import models
from tests.engines.torch.jobs.measuring import Collectives, listed
from tests.models import h100, saved

CONFIG = models.LLAMA | {"num_hidden_layers": 32, "vocab_size": 64, "tie_word_embeddings": False}
RANKS, ROUNDS, IDS = 8, 15, torch.zeros(8, 16, dtype=torch.long)


def step_of(model, ids):
    def step():
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()

    step(), step()
    return step


def main(folder):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    graph, asked = (
        sp.load(saved(folder, CONFIG), batch=8, seq=16),
        {"precision": "fp32", "target": "torch"},
    )
    plans = {
        "FSDP's layouts": {"zero": 3},
        "FSDP's, with 2-way tensor parallelism": {"zero": 3, "tp": 2},
    }
    plans = {name: sp.estimate(graph, h100(RANKS), **each, **asked) for name, each in plans.items()}
    theirs = models.language_model(CONFIG)
    for part in (*theirs.model.layers, theirs):
        fully_shard(part)
    steps = {"`fully_shard`": step_of(theirs, IDS[:1])}
    steps |= {
        n: step_of(sp.to_torch(p, models.language_model(CONFIG)), IDS) for n, p in plans.items()
    }
    rounds = [{name: timed(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in steps}
    print("| Step | Host's time | Ratio | Launches | As listed |\n|---|---|---|---|---|")
    print(f"| `fully_shard` | {seconds['`fully_shard`'] * 1e3:.0f} ms | | | |")
    failed = False
    for name, plan in plans.items():
        with Collectives() as seen:
            steps[name]()
        ratio, is_listed = seconds[name] / seconds["`fully_shard`"], seen.counts == listed(plan)
        print(
            f"| {name} | {seconds[name] * 1e3:.0f} ms | {ratio:.2f} | {seen.launches} |",
            is_listed,
            "|",
        )
        failed |= ratio > 1 or not is_listed
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
