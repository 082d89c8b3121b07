"""Calibrate on this machine's CPUs, then measure other plans, and race PyTorch's own ways to shard.

    python -m tests.benchmarks.runtime.on_cpus

Two gloo ranks run, with one thread each, so nothing else should. It exits with 1 if the plans that
were left out are off by more than 15% on average, or if the searched plan is slower than any of
DDP, FSDP and tensor parallelism.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import shardplan as sp
from shardplan.calibration import measured_plans
from shardplan.engines.torch.measuring import RandomStep, measure, timed
from tests.models import saved

RANKS, MOST_ERROR, ROUNDS = 2, 0.15, 25
CLUSTER = """devices = 2
[device]
name = "CPU"
flops = "200GFLOP/s"
float32_share = 1
exposed_share = 1
memory = "4GB"
memory_bandwidth = "20GB/s"
[link]
bandwidth = "5GB/s"
"""
COLLECTIVES = {"all_reduce": "all_reduce", "all_gather": "all_gather_single"}
COLLECTIVES["reduce_scatter"] = "reduce_scatter_single"
ASKED = {"precision": "fp32", "target": "torch"}
# Layers, hidden size, batch and sequence; then a recipe, or None for the search's own plan.
FITTED = [
    ((2, 256, 8, 128), {"zero": 0}),
    ((2, 512, 2, 16), {"zero": 3}),
    ((6, 64, 4, 32), {"tp": 2}),
    ((2, 512, 4, 128), {"tp": 2}),
    ((2, 512, 2, 16), {"tp": 2}),
    ((6, 64, 4, 32), {"zero": 1}),
    ((2, 384, 4, 64), {"pp": 2, "micro_batch": 1}),
    ((2, 128, 16, 128), {"zero": 3}),
    ((2, 512, 2, 16), {"zero": 0}),
    ((2, 512, 2, 16), {"zero": 1}),
    ((6, 64, 4, 32), {"zero": 0}),
    ((1, 768, 4, 128), {"zero": 0}),
]
LEFT_OUT = [
    ((3, 320, 4, 96), None),
    ((3, 320, 4, 96), {"zero": 0}),
    ((3, 320, 4, 96), {"zero": 3}),
    ((3, 320, 4, 96), {"tp": 2}),
    ((3, 320, 4, 96), {"zero": 1, "recompute": "full"}),
    ((4, 192, 8, 64), None),
    ((4, 192, 8, 64), {"pp": 2, "micro_batch": 2}),
    ((4, 192, 8, 64), {"zero": 2, "micro_batch": 2}),
    ((2, 448, 2, 256), None),
    ((2, 448, 2, 256), {"cp": 2}),
    ((2, 640, 2, 32), None),
    ((2, 640, 2, 32), {"zero": 1}),
]
RACED = [(3, 320, 4, 96), (2, 640, 2, 32), (4, 192, 8, 64)]


def config_of(layers, hidden, *_):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 3 * hidden}
    return sizes | {
        "model_type": "llama",
        "num_attention_heads": 4,
        "vocab_size": 2048,
        "use_cache": False,
    }


def planned(folder, cluster, sizes, recipe):
    (own := folder / str(dist.get_rank())).mkdir(exist_ok=True)
    graph = sp.load(saved(own, config_of(*sizes)), batch=sizes[2], seq=sizes[3])
    if recipe is None:
        return sp.plan(graph, cluster, **ASKED)
    return sp.estimate(graph, cluster, **recipe, **ASKED)


def collective_log(folder, program):
    """Time one of gloo's collectives, and write what nccl-tests would."""
    lines = [f"# Collective test starting: {program}_perf"]
    lines += [
        f"#  Rank {rank} Pid {rank} on here device {rank} [0x00] CPU" for rank in range(RANKS)
    ]
    lines.append(f"# size count type redop root{' time algbw busbw #wrong' * 2}")
    run, group = getattr(collectives, COLLECTIVES[program]), dist.group.WORLD
    for size in (2**n for n in range(12, 26)):
        x = torch.ones(size // 4 // (RANKS if program == "all_gather" else 1))
        given = {"all_reduce": ("sum",), "all_gather": (0,), "reduce_scatter": ("sum", 0)}[program]

        def ten_times(x=x, given=given):
            for _ in range(10):
                run(x, *given, group).wait()

        seconds = statistics.median(timed(ten_times) for _ in range(3)) / 10
        is_whole, rate = program == "all_reduce", size / seconds / 1e9
        figures = f" {seconds * 1e6:.2f} {rate:.2f} {rate * (1 if is_whole else 0.5):.2f} 0" * 2
        count, reduction = (
            size // 4 // (1 if is_whole else RANKS),
            "none" if given == (0,) else "sum",
        )
        lines.append(f"{size} {count} float {reduction} -1{figures}")
    if dist.get_rank() == 0:
        (folder / f"{program}.log").write_text("\n".join([*lines, "# Avg bus bandwidth : 1", ""]))
    return folder / f"{program}.log"


def calibrated(folder):
    """As `shardplan measure --output` and `shardplan calibrate --steps` do."""
    given, rows, fitted = folder / "cpu.toml", folder / "steps.csv", folder / "fitted.toml"
    logs = [collective_log(folder, program) for program in COLLECTIVES]
    for number, case in enumerate(FITTED):
        plan = planned(folder, sp.Cluster.load(given), *case)
        time = measured_plans.PlanTime(plan, None, np.array([measure(plan).seconds]))
        if dist.get_rank() == 0:
            plan.save(folder / f"{number}.json")
            measured_plans.add_row(rows, folder / f"{number}.json", time, "CPU")
    if dist.get_rank() == 0:
        command = ["calibrate", *logs, "--steps", rows, "--cluster", given, "--output", fitted]
        subprocess.run([sys.executable, "-m", "shardplan", *command], check=True)
    dist.barrier()
    return sp.Cluster.load(fitted)


def rival(name, sizes):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**config_of(*sizes)))
    ids = torch.randint(2048, (sizes[2] // (1 if name == "TP" else RANKS), sizes[3]))
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    for part in (*model.model.layers, model) if name == "FSDP" else ():
        fully_shard(part)
    if name == "TP":
        styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
        own = {key: styles[style]() for key, style in model.config.base_model_tp_plan.items()}
        parallel.parallelize_module(model.model, init_device_mesh("cpu", (RANKS,)), own)
    groups = {type(x.data): [] for x in model.parameters()}  # a fused step takes one kind
    for x in model.parameters():
        groups[type(x.data)].append(x)
    optimizer = torch.optim.AdamW([{"params": each} for each in groups.values()], 1e-5, fused=True)

    def step():
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(folder):
    show = print if dist.get_rank() == 0 else lambda *_: None
    cluster, errors, ratios = calibrated(folder), [], []
    show("\n| Layers, hidden, batch, sequence | Plan | Measured | Predicted |\n|---|---|---|---|")
    for sizes, recipe in LEFT_OUT:
        seconds = measure(plan := planned(folder, cluster, sizes, recipe)).seconds
        errors.append(abs(plan.step_seconds / seconds - 1))
        show(f"| {sizes} | {recipe or 'searched'} | {seconds:.3f} s | {plan.step_seconds:.3f} s |")
    show(f"\nMean error {statistics.mean(errors):.1%}, worst {max(errors):.1%}\n")
    show("| Layers, hidden, batch, sequence | Plan | DDP | FSDP | TP |\n|---|---|---|---|---|")
    for sizes in RACED:
        steps = [RandomStep(planned(folder, cluster, sizes, None))]
        steps += [rival(name, sizes) for name in ("DDP", "FSDP", "TP")]
        seconds = np.median([list(map(timed, steps)) for _ in range(2 + ROUNDS)][2:], axis=0)
        ratios.append(seconds[0] / seconds[1:].min())
        show(f"| {sizes} | {' | '.join(f'{each * 1e3:.0f} ms' for each in seconds)} |")
    dist.destroy_process_group()
    return statistics.mean(errors) > MOST_ERROR or max(ratios) > 1


def on_one_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    failed = main(folder)
    if rank == 0:
        (folder / "failed").write_text(str(int(failed)))


if __name__ == "__main__":
    # Freed memory stays with each rank, as under a GPU's allocator, instead of faulting in again.
    os.environ |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**31))
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "cpu.toml").write_text(CLUSTER)
        torch.multiprocessing.spawn(on_one_rank, (Path(name),), RANKS)
        sys.exit(int((Path(name) / "failed").read_text()))
