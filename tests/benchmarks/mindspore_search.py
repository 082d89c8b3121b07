"""shardplan against MindSpore's own searches, on the same nets and 8 simulated devices.

    python -m tests.benchmarks.mindspore_search [NET...]

Run it with a Python that has both. Every search has a fresh process, and is timed after its
imports, in CPU seconds. It exits with 1 if a target is missed.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import shardplan as sp
from tests.engines.mindspore import simulation

DEVICES, GAP, LEAST_RATIO, REPEATS = 8, 0.01, 50, 5
WIDTH, HEADS, BATCH, LENGTH = 1024, 16, 16, 512
NETS = ("mlp", "attention", "two-layers")
EXACT, NO_SEARCH = "dynamic_programming", "data_parallel"
SEARCHES = (EXACT, "recursive_programming", "sharding_propagation")
CLUSTER = sp.Cluster.preset("a100-80gb", devices=DEVICES)


def _net(name):
    import mindspore as ms
    import numpy as np

    from tests.engines.mindspore import nets

    makers = {
        "mlp": lambda: nets.Mlp(WIDTH),
        "attention": lambda: nets.Attention(WIDTH, HEADS),
        "two-layers": lambda: nets.Transformer(WIDTH, HEADS, 2),
    }
    return makers[name](), ms.Tensor(np.zeros((BATCH, LENGTH, WIDTH), np.float32))


def export(name, folder):
    """With its weights, as a user has it."""
    import mindspore as ms

    ms.export(*_net(name), file_name=f"{folder}/{name}", file_format="MINDIR")


def mindspore_search(name, folder, mode):
    """Compile a training step, and save the strategies that it ends with."""
    from mindspore.graph.api import _cell_graph_executor as executor

    from tests.engines.mindspore import compiling

    compiling.start()
    searching = {"parallel_mode": "auto_parallel", "search_mode": mode}
    compiling.parallel(**{} if mode == NO_SEARCH else searching)
    net, x = _net(name)
    if mode == "sharding_propagation":  # it spreads a strategy, so it needs one to start from
        first = next(cell for _, cell in net.cells_and_names() if hasattr(cell, "matmul"))
        first.matmul.shard(((DEVICES, 1), (1, 1)))
    step, started = compiling.training_step(net), time.process_time()
    phase, _ = executor.compile(step, x, phase="train")
    seconds, picked = time.process_time() - started, executor._graph_executor.get_strategy(phase)
    entries = {key: {"stage": 0, "parallel_strategy": own} for key, own in picked.items()}
    Path(folder, f"{mode}.json").write_text(json.dumps({"parallel_strategy_item": entries}))
    return seconds


def shardplan_search(name, folder, target):
    """All that a user runs."""
    for module in (
        "api.planning",
        "importers.load",
        "importers.mindir.model",
        "operators.registry",
    ):
        importlib.import_module(f"shardplan.{module}")
    for module in ("descriptor_pb2", "descriptor_pool", "message_factory"):
        importlib.import_module(f"google.protobuf.{module}")
    sp.operator_info("ReLU", inputs=[(1,)])  # imports the families
    started = time.process_time()
    plan = sp.plan(sp.load(f"{folder}/{name}.mindir"), CLUSTER, target=target or None, gap=GAP)
    return time.process_time() - started, plan.step_seconds


def _in_a_process(folder, job, name, *others):
    command = [sys.executable, "-m", __spec__.name, "--job", job.__name__, name, folder, *others]
    environment = simulation.environment(folder, DEVICES)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job.__name__} of {name} {' '.join(others)} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _priced(graph, path, target):
    """The best plan that splits every operator as the file does."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # every strategy must pin an operator
        return sp.plan(graph, CLUSTER, pins=path, target=target or None, gap=0).step_seconds


def compare(name, folder):
    """Prints a net's rows, and returns the targets that it misses."""
    _in_a_process(folder, export, name)
    ours, missed = {}, []
    for target in ("", "mindspore"):
        runs = sorted(_in_a_process(folder, shardplan_search, name, target) for _ in range(REPEATS))
        seconds, step = ours[target] = runs[REPEATS // 2]
        steps = [f"{step * 1e3:.3f}" * (each == target) for each in ("", "mindspore")]
        label = "shardplan" + ", with the target" * bool(target)
        print(f"| {name} | {label} | {seconds:.3f} | | {' | '.join(steps)} |", flush=True)
    graph = sp.load(f"{folder}/{name}.mindir")
    rest = _in_a_process(folder, mindspore_search, name, NO_SEARCH)
    for mode in SEARCHES:
        seconds = _in_a_process(folder, mindspore_search, name, mode)
        steps = {target: _priced(graph, f"{folder}/{mode}.json", target) for target in ours}
        shown = " | ".join(f"{each * 1e3:.3f}" for each in steps.values())
        print(f"| {name} | {mode} | {seconds - rest:.2f} | {seconds:.2f} | {shown} |", flush=True)
        for target, (own, step) in ours.items():
            label, ratio = f"target={target or None}", (seconds - rest) / own
            if step > steps[target] * (1 + GAP):
                missed.append(f"{name}: {mode} is cheaper than the plan with {label}")
            if (name, mode) == ("two-layers", EXACT):
                print(f"| | times quicker, with {label} | {ratio:.0f} | | | |")
                missed += [f"{ratio:.0f} times quicker with {label}"] * (ratio < LEAST_RATIO)
    return missed


def main(names):
    print("| Net | Search | Searching, s | Whole compile, s | Step, ms | With the target, ms |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        simulation.build(folder)
        missed = [each for name in names for each in compare(name, folder)]
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:] or NETS)
