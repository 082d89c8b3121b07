"""One rank of each stage of Llama-70B's default plan, run on fake tensors for its peak memory.

    python -m tests.benchmarks.runtime.large_plan [PLAN]

A PLAN is another saved one for 64 devices. It exits with 1 if a stage is off by more than 10%.
"""

import sys

import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.calibration.measured_plans import predicted
from shardplan.engines.torch.measuring import RandomStep
from tests.models import h100

MOST_ERROR, DEVICES = 0.1, 64


def peak_bytes(plan, stage):
    rank = stage * DEVICES // plan.stages
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=DEVICES)
    with FakeTensorMode(allow_non_fake_inputs=True):
        step = RandomStep(plan)
        get_optimizer_state_dict(step.model, step.optimizer)  # which makes its state
        peak = step.counted_peak_bytes()
    dist.destroy_process_group()
    return peak


def main(path=None):
    graph = sp.load("llama3-70b", batch=512, seq=8192)
    plan, errors = sp.Plan.load(path) if path else sp.plan(graph, h100(DEVICES)), []
    print(f"{plan!r}\n\n| Stage | Counted | Predicted | Difference |\n|---|---|---|---|")
    for stage in range(plan.stages):
        counted, priced = peak_bytes(plan, stage) / 2**30, predicted(plan, stage)[1] / 2**30
        errors.append(counted / priced - 1)
        print(f"| {stage} | {counted:.1f} GiB | {priced:.1f} GiB | {errors[-1]:+.1%} |", flush=True)
    return max(map(abs, errors)) > MOST_ERROR


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
