"""The free plan's predicted gain over the best tuned recipe, as rows of a table.

python -m tests.benchmarks.gains
"""

import shardplan as sp
from shardplan.request.recipe import Recipe
from shardplan.units import show_seconds

# A model, a cluster, a batch and a sequence, and any other flags.
WORKLOADS = [
    ("gpt2", "a100-40gb:8", 512, 1024, {}),
    ("llama3-8b", "h100:8", 128, 8192, {}),
    ("llama3-8b", "h100:256", 64, 8192, {}),
    ("qwen3-32b", "a100-80gb:64", 1024, 4096, {}),
    ("llama3-70b", "h100:64", 128, 4096, {}),
    ("llama3-70b", "h100:1024", 2048, 8192, {}),
    ("llama3-405b", "h100:16384", 2048, 8192, {}),
    ("mixtral-8x7b", "h100:256", 512, 4096, {}),
    ("qwen3-30b-a3b", "h100:256", 512, 4096, {}),
    ("deepseek-v3", "h100:2048", 4096, 4096, {}),
    # Odd device counts
    ("llama3-3b", "a100-40gb:6", 12, 2048, {}),
    ("llama3-8b", "h100:7", 8, 4096, {}),
    # Slow networks
    ("llama3-8b", "h100:32", 32, 4096, {"network": "25Gb/s"}),
    ("llama3-8b", "h100:16", 64, 2048, {"network": "50Gb/s"}),
    ("llama3-3b", "rtx4090:8", 16, 2048, {}),
    # Tight memory
    ("llama3-8b", "h100:8", 8, 8192, {"memory": "24GiB"}),
    # Long sequences
    ("llama3-8b", "h100:64", 8, 131072, {}),
    # Other models, from the worked problems
    ("resnet50", "a100-40gb:8", None, None, {"optimizer": "momentum"}),
    ("recommender", "h100:16", None, None, {"optimizer": {"table": "lazy_adam"}}),
    ("mlp", "h100:8", None, None, {}),
]


def row(model, cluster, batch, seq, flags):
    options = dict(flags)
    devices = sp.Cluster.preset(cluster, network=options.pop("network", None))
    graph = (
        sp.load(model, batch=batch, seq=seq) if batch else sp.load(f"strategies/{model}/graph.json")
    )
    plan = sp.plan(graph, devices, **options)
    best = plan.baselines["best recipe"]
    gain = 1 - plan.step_seconds / best["step_seconds"]
    limits = [flags[key] for key in ("network", "memory") if key in flags]
    return [
        f"`{model}`",
        ", ".join([f"`{cluster}`", *limits]),
        f"{batch:,}x{seq:,}" if batch else "",
        show_seconds(best["step_seconds"]) if best["fits"] else "none fits",
        show_seconds(plan.step_seconds),
        f"{gain:.1%}" if gain >= 0.01 else "none",
        str(Recipe(**best["recipe"])),
    ]


if __name__ == "__main__":
    print(
        "| Model | Cluster | Tokens | Best recipe | Plan | Saved | Its flags |\n" + "|---" * 7 + "|"
    )
    for workload in WORKLOADS:
        print("|", " | ".join(row(*workload)), "|", flush=True)
