"""How long Llama-8B's step waits for delayed collectives, against the time that was priced.

    python -m tests.benchmarks.runtime.stalls

One rank runs on fake tensors, by a simulated clock. Each collective is delayed by its time on the
cluster, behind earlier ones of its group. The priced compute is dealt out to the operators that
really run, by their FLOPs or bytes. So only the runtime's order of launches and waits decides the
stalls. The prices leave out the share of overlapped traffic that slows compute, which is no stall.
It exits with 1 if a plan is off by more than 25%.
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import replace

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import shardplan as sp
from shardplan.engines.torch.measuring import RandomStep
from shardplan.request.profiles import COMPILED
from tests.engines.torch.jobs.measuring import KINDS
from tests.models import h100

MOST_ERROR, ATEN = 0.25, torch.ops.aten
FLOPS = flop_registry | {
    ATEN._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        ATEN._scaled_dot_product_flash_attention
    ],
    ATEN._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        ATEN._scaled_dot_product_flash_attention_backward
    ],
}
CASES = {
    "searched, 8 devices": (sp.plan, 8, {"mesh": (8,)}),
    "searched, 64 devices": (sp.plan, 64, {"mesh": (8, 8)}),
    "FSDP, 64 devices": (sp.estimate, 64, {"zero": 3}),
    "ZeRO-1, 64 devices": (sp.estimate, 64, {"zero": 1}),
    "FSDP with 4-way tensor parallelism": (sp.estimate, 64, {"zero": 3, "tp": 4}),
}


class Events(TorchDispatchMode):
    """Notes each operator's work, each collective's delay, and each wait."""

    def __init__(self, runtime):
        super().__init__()
        ranks, self.costs, self.events = runtime.ranks, runtime.execution.collective_costs, []
        every = range(len(ranks.sizes))
        subsets = (axes for n in every for axes in itertools.combinations(every, n + 1))
        self.axes, self.under_way = {ranks.group(axes): axes for axes in subsets}, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        result, name = (
            function(*arguments, **keywords or {}),
            function.__name__.partition(".")[0].rstrip("_"),
        )
        given, made = (
            [x for x in tree_leaves(e) if torch.is_tensor(x)] for e in (arguments, result)
        )
        if name == "wait_tensor":
            self.events.append(("wait", self.under_way.pop(given[0].untyped_storage()._cdata)))
        elif kind := KINDS.get(name.removesuffix("_coalesced")):
            size = max(sum(x.nbytes for x in side) for side in (given, made))
            seconds = float(self.costs.ns(kind, self.axes[arguments[-1]], size)) / 1e9
            self.under_way |= {x.untyped_storage()._cdata: len(self.events) for x in made}
            self.events.append(("launch", (arguments[-1], seconds)))
        elif made and not function.is_view and "empty" not in name:
            count, device = FLOPS.get(function.overloadpacket), self.costs.cluster.device
            flops = count(*arguments, **keywords or {}, out_val=result) if count else 0
            traffic = sum(x.nbytes for x in given + made) / device.memory_bytes_per_second
            self.events.append(("work", max(flops / device.flops_per_second, traffic)))
        return result

    def stalled_seconds(self, compute_seconds):
        scale = compute_seconds / sum(amount for kind, amount in self.events if kind == "work")
        now, ends, free = 0.0, {}, defaultdict(float)
        for at, (kind, what) in enumerate(self.events):
            if kind == "launch":
                ends[at] = free[what[0]] = max(now, free[what[0]]) + what[1]
            else:
                now = now + what * scale if kind == "work" else max(now, ends[what])
        return now - compute_seconds


def stalls(planner, devices, asked):
    """Those found, those priced, and the whole step."""
    graph = sp.load("llama3-8b", batch=devices, seq=2048)
    prices = replace(COMPILED, exposed_share=0)
    plan = planner(graph, h100(devices), target="torch", framework=prices, **asked)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices)
    with FakeTensorMode(allow_non_fake_inputs=True):
        step = RandomStep(plan)
        with Events(step.model.forward.runtime) as seen:
            sp.forward_backward(step.model, **step.inputs)
    dist.destroy_process_group()
    kinds = plan.seconds_by_kind
    found = seen.stalled_seconds(kinds["compute"] + kinds["recomputation"])
    return found, kinds["communication"], plan.step_seconds


if __name__ == "__main__":
    print("| Plan | Step | Stalls | Priced | Difference |\n|---|---|---|---|---|")
    errors = []
    for name, case in CASES.items():
        found, priced, step = stalls(*case)
        errors.append(found / priced - 1)
        times = " | ".join(f"{each * 1e3:.1f} ms" for each in (step, found, priced))
        print(f"| {name} | {times} | {errors[-1]:+.0%} |", flush=True)
    sys.exit(max(map(abs, errors)) > MOST_ERROR)
