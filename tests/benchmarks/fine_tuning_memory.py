"""`--target transformers` against torch's memory tracker, on published models with fake tensors.

Run it as `python -m tests.benchmarks.fine_tuning_memory [WORD]`, with `SHARDPLAN_DATA` set. A word
keeps only the rows that have it. The models keep their widths, and 6 of their layers.
"""

import json
import os
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

from tests.engines.transformers.tracked import Setting, predicted_bytes, tracked_bytes

LAYERS = 6
# With dropout, attention on a CPU holds its scores, which it doesn't on a GPU.
NO_DROPOUT = {"attn_pdrop": 0.0}
FULL = {"recompute": "full"}
RUNS = {
    "llama-3.1-8b": [
        Setting(512),
        Setting(4096),
        Setting(4096, micro_batches=2),
        Setting(16384, **FULL),
        Setting(2048, 2, lora=16),
        Setting(32768, lora=16, **FULL),
        Setting(2048, precision="bf16-autocast"),
        Setting(1024, optimizer="adafactor", **FULL),
        Setting(2048, objective="dpo"),
        Setting(4096, objective="dpo", lora=16, **FULL),
        Setting(1024, devices=8),
        Setting(8192, devices=8, micro_batches=2, **FULL),
        Setting(2048, devices=4, lora=16),
        Setting(2048, devices=8, objective="dpo", **FULL),
    ],
    "qwen3-8b": [Setting(2048, 2), Setting(4096, lora=64), Setting(512, devices=2, **FULL)],
    "smollm2-135m": [
        Setting(128),
        Setting(2048, 8),
        Setting(8192, lora=8, **FULL),
        Setting(2048, 4, devices=8),
        Setting(1024, 4, precision="bf16-autocast", **FULL),
    ],
    "llama-3.1-70b": [Setting(512, devices=16, **FULL), Setting(1024, devices=8, lora=16, **FULL)],
    "qwen3-30b-a3b": [Setting(8192), Setting(4096, devices=8, **FULL), Setting(4096, lora=16)],
    "mixtral-8x7b": [Setting(8192, devices=8), Setting(32768, lora=16, **FULL)],
    "gpt2": [Setting(1024, 8), Setting(1024, 8, lora=8, **FULL)],
    "gemma-4-26b-a4b": [Setting(8192)],
    "gpt-oss-120b": [Setting(4096, devices=8), Setting(8192, devices=8, **FULL)],
    "llama-3.1-405b": [Setting(4096, devices=16, **FULL), Setting(2048, devices=8, lora=32)],
    "deepseek-v2": [Setting(4096, devices=8), Setting(8192, devices=16, **FULL)],
    "minimax-m2.5": [Setting(4096, devices=8), Setting(16384, devices=16, **FULL)],
}


def main(word=""):
    errors, configs = [], Path(os.environ["SHARDPLAN_DATA"]) / "configs"
    for model, settings in RUNS.items():
        config = json.loads((configs / model / "config.json").read_text())
        config = config.get("text_config", config) | NO_DROPOUT
        config.pop("quantization_config", None)
        if "v_head_dim" in config:  # a CPU also holds the scores if values are narrower than keys
            config["v_head_dim"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        config |= {"layer_types": config["layer_types"][:LAYERS]} if "layer_types" in config else {}
        depth = "n_layer" if "n_layer" in config else "num_hidden_layers"
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config | {depth: LAYERS}))
            for setting in (each for each in settings if word in f"{model} {each}"):
                tracked = tracked_bytes(folder, setting, fake=True)
                errors.append(predicted_bytes(folder, setting) / tracked - 1)
                print(f"{errors[-1]:+7.1%} {tracked / 2**30:7.2f} GiB  {model}: {setting}")
    median, lowest, highest = statistics.median(map(abs, errors)), min(errors), max(errors)
    print(f"{len(errors)} settings: median {median:.1%}, from {lowest:+.1%} to {highest:+.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
