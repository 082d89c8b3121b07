"""Plans run by `to_torch` on one real GPU, against their predicted time and memory.

    python -m tests.benchmarks.on_gpu [PRESET]

The GPU stands for the last rank of a fake process group, whose collectives send nothing. So the
time to compare is that of the kernels and the optimiser.
"""

import gc
import math
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.importers.builtin import BUILT_IN
from tests.exporters.torch.measuring import on_meta, step
from tests.models import saved

LLAMA_8B = BUILT_IN["llama3-8b"]
GPT2_XL = {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25}
GPT2_XL |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
# A name, a config, the batch, the sequence, the devices and the rest of the request.
CASES = [
    ("Llama-8B, 4 layers", LLAMA_8B | {"num_hidden_layers": 4}, 2, 4096, 1, {}),
    ("Llama-8B", LLAMA_8B, 8, 4096, 8, {"mesh": "8"}),
    ("Llama-8B, 40 GiB", LLAMA_8B, 64, 4096, 64, {"mesh": "8x8", "memory": "40GiB"}),
    ("Llama-8B", LLAMA_8B, 64, 8192, 256, {"mesh": "32x8"}),
    ("GPT-2 XL", GPT2_XL, 64, 1024, 8, {"mesh": "8"}),
]


def measure(plan, config, batch, seq):
    """The median seconds of five steps after two, and the most bytes that torch had allocated."""
    ranks = math.prod(plan.mesh)
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    model, ids = sp.to_torch(plan, on_meta(config)), torch.randint(50_000, (batch, seq)).cuda()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), []
    for _ in range(7):
        torch.cuda.reset_peak_memory_stats()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step(model, {"input_ids": ids, "labels": ids}, optimizer)
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    dist.destroy_process_group()
    return statistics.median(seconds[2:]), torch.cuda.max_memory_allocated()


def main(preset="h100"):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(
        "| Model | Tokens | Devices | Predicted ms | Measured ms | Predicted GiB | Measured GiB |"
    )
    for name, config, batch, seq, devices, request in CASES:
        with tempfile.TemporaryDirectory() as folder:
            graph = sp.load(saved(Path(folder), config), batch=batch, seq=seq)
        plan = sp.plan(graph, sp.Cluster.preset(preset, devices), target="torch", **request)
        predicted = plan.seconds_by_kind["compute"] + plan.seconds_by_kind["optimizer"]
        seconds, peak_bytes = measure(plan, config, batch, seq)
        gc.collect()
        print(
            f"| {name} | {batch} x {seq:,} | {devices} | {predicted * 1e3:.0f}"
            f" | {seconds * 1e3:.0f} | {plan.peak_memory_bytes / 2**30:.1f}"
            f" | {peak_bytes / 2**30:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
