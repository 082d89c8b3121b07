"""How a row of published measurements is read as a model, a cluster and a recipe to estimate.

The rows are those of `training-runs.csv`, `modern-runs.csv` and `serving-runs.csv`.
A source seldom states everything, so this is where the assumptions about its runs are. No measured
figure is read, nor a model's name. Sizes that a layout can't split are padded, as engines pad them.
"""

import math
import re
import warnings
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from shardplan import files
from shardplan.api.plan import Plan
from shardplan.api.planning import estimate
from shardplan.calibration.table import Row, read_rows
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.cluster_file import cluster_from
from shardplan.hardware.names import preset_key
from shardplan.importers.huggingface.config import from_config
from shardplan.planner.serving import at_the_hosts_pace
from shardplan.request.constraints import COUNTS
from shardplan.request.profiles import PROFILES, SERVING, SGLANG, VLLM, Profile

MAX_ROWS = 100_000
_PER_NODE = 8
_GPT2_VOCABULARY = 50_257
# What names a preset, in a device's name that has none of its own. A GH200 is read as its GPU.
_PRESETS = r"[abh][12]00(?!\d)|mi300x|l40s|4090|910b|v[456][ep]?\b"
# The first word that a row's framework holds gives its profile. Any other framework has none.
_PROFILES = {"deepspeed": "megatron-deepspeed", "megatron": "megatron-2022"}
_PROFILES |= {"composer": "llm-foundry", "foundry": "llm-foundry"}
_PROFILES |= {"torchtitan": "torchtitan", "nanotron": "nanotron"}
_SERVERS = {"trt|tensorrt": PROFILES["tensorrt-llm"], "vllm": VLLM, "sglang": SGLANG}
# The first pattern that a row's weights hold gives their format. Any other is 16 bits wide.
_FORMATS = {"fp4|nf4|int4|w4|awq|gptq": "int4", "fp8|float8|e4m3": "fp8", "int8|w8": "int8"}
_INT4_GROUP = 128
# As the hf_quant_config.json of NVIDIA's NVFP4 checkpoints of large mixtures has it.
_NVIDIAS_FP4 = {
    "quant_algo": "NVFP4",
    "exclude_modules": ["self_attn"],
    "kv_cache_quant_algo": "FP8",
}
_VOCABULARY_BLOCK = 128  # Megatron-LM pads each device's share to a multiple of this
_NARROWEST_UNTIED = 4096  # narrower Llama 3 models tie their output head to their embedding


@dataclass(frozen=True, eq=False)
class PublishedRun:
    """One row. It must have the `required` columns, and any other may be missing."""

    row: Row
    required: ClassVar[tuple[str, ...]]

    @classmethod
    def read(cls, path: files.PathLike) -> list[Self]:
        """Every row of a file, in order."""
        return list(map(cls, read_rows(path, cls.required, MAX_ROWS)))

    def text(self, column: str) -> str:
        """A cell in lower case; empty if the row lacks it."""
        return self.row.cells.get(column, "").lower()

    def count(self, column: str, default: int = 1, least: int = 1) -> int:
        """A whole number, which a spreadsheet may have saved as TRUE or FALSE."""
        if not (self.text(column) or column in self.required):
            return default
        digits = {"true": "1", "false": "0"}.get(self.text(column), self.text(column))
        return replace(self.row, cells={column: digits}).count(column, least)

    def _estimate(self, config: dict[str, Any], batch: int, seq: int, **options: Any) -> Plan:
        devices = math.prod(options.get(flag, 1) for flag in ("dp", "tp", "pp", "cp"))
        with warnings.catch_warnings(action="ignore"):
            graph = from_config(config, "model", batch, seq)
            return estimate(graph, self._cluster(devices), **options)

    def _cluster(self, devices: int) -> Cluster:
        """`gpu` is like A100-40GB, and `network` like 800 Gb/s/node or 25 GB/s/GPU."""
        gpu, network = self.text("gpu"), self.row.cells.get("network", "")
        preset = known[0] if (known := re.search(_PRESETS, gpu)) else re.sub(r"[^\w -]", "", gpu)
        preset, device, links = preset_key(gpu) or preset, {}, {}
        if memory := re.search(r"(\d+) ?gi?b", gpu):
            device["memory"] = f"{memory[1]} GiB"
            preset = "a100-40gb" if (preset, memory[1]) == ("a100", "40") else preset
        if preset == "h100" and re.search("hbm2e|500w", gpu):  # torchtitan's 96 GB model
            device["memory_bandwidth"] = "2.4 TB/s"
        if rate := re.search(r"(\d+(?:\.\d+)?) ?([GT]B|(?i:[GT]b))(?:/s|ps)", network):
            sharing = _PER_NODE if re.search("(/|per )node", network.lower()) else 1
            links["bandwidth"] = f"{float(rate[1]) / sharing} {rate[2][0].upper()}{rate[2][1]}/s"
        if power := re.search(r"(\d+)w\b", gpu):
            device["power"] = f"{power[1]} W"
        content: dict[str, Any] = {"preset": preset, "devices": devices}
        if self.count("per_node") <= _PER_NODE:  # of a larger node, a job takes the usual part
            content["per_node"] = self.count("per_node", _PER_NODE)
        return cluster_from(content | {"device": device, "network": links}, Cluster)


class TrainingRun(PublishedRun):
    """A model of GPT-2's form or, with a gated MLP, of Llama's."""

    required = ("layers", "hidden", "heads", "seq", "global_batch", "gpu")

    @property
    def profile_name(self) -> str | None:
        """Megatron-LM's profiles are of the releases before fused attention."""
        framework = self.text("framework")
        if "megatron" in framework and "flash" in self.text("attention"):
            return None
        return next((name for word, name in _PROFILES.items() if word in framework), None)

    def estimate(self, profile: Profile | None = None) -> Plan:
        """With these constants, or else its framework's. An uneven batch is rounded up."""
        tp, pp, cp = map(self.count, ("tp", "pp", "cp"))
        dp = self.count("dp", max(1, self.count("gpus") // (tp * pp * cp)))
        micro_batch = self.count("micro_batch", 0) or None
        batch = _rounded_up(self.count("global_batch"), at_once := dp * (micro_batch or 1))
        chunks = self.count("virtual_stages") if pp > 1 else 1
        can_interleave = batch // at_once % pp == 0 and pp * chunks <= self.count("layers")
        # Megatron-LM splits the sequence only when asked; later frameworks whenever they use tp.
        splits_sequence = self.count("seq_parallel", "megatron" not in self.text("framework"), 0)
        precision = self.text("precision")
        return self._estimate(
            self._config(tp, pp),
            batch,
            self.count("seq"),
            dp=dp,
            tp=tp,
            pp=pp,
            cp=cp,
            micro_batch=micro_batch,
            virtual_stages=chunks if can_interleave else 1,
            zero=self.count("zero", 0, least=0),
            recompute=self.text("recompute").partition("-")[0] or None,  # as selective-attention
            sequence_parallel=bool(splits_sequence),
            compute="fp8" if "fp8" in precision else None,
            precision=next((name for name in ("fp16", "fp32") if name in precision), None),
            framework=profile or self.profile_name,
        )

    def _config(self, tp: int, pp: int) -> dict[str, Any]:
        heads = _rounded_up(self.count("heads"), tp)
        hidden = heads * math.ceil(self.count("hidden") / self.count("heads"))
        vocabulary = self.count("vocab", _GPT2_VOCABULARY)
        if not self.text("vocab") or vocabulary % tp:
            vocabulary = _rounded_up(vocabulary, _VOCABULARY_BLOCK * tp)
        config = {
            "num_hidden_layers": max(self.count("layers"), pp),
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "vocab_size": vocabulary,
            "max_position_embeddings": self.count("seq"),
        }
        ffn = _rounded_up(self.count("ffn", 4 * hidden), tp)
        if not self.count("gated_mlp", 0, least=0):
            return config | {"model_type": "gpt2", "n_inner": ffn}
        kv_heads = math.lcm(self.count("kv_heads", heads), tp)  # too few are repeated
        return config | {
            "model_type": "llama",
            "intermediate_size": ffn,
            "num_key_value_heads": math.gcd(kv_heads, heads),
            "tie_word_embeddings": hidden < _NARROWEST_UNTIED,
        }


class CurrentRun(PublishedRun):
    """A run of a published config, estimated with its engine as the target."""

    required = ("engine", "model", "gpu", "seq", "global_batch")

    def estimate(self, configs: Path, profile: Profile | None = None) -> Plan:
        """`configs` has a folder for each model. NVIDIA's runs overlap all that they can."""
        config = files.read_json_object(configs / self.text("model") / "config.json")
        if self.text("layers"):
            config["num_hidden_layers"] = self.count("layers")
        notes = self.text("notes")
        options: dict[str, Any] = {
            "tp_overlap": "tp overlap" in notes,
            "compile": "eager" not in notes,
        }
        if self.text("engine") == "megatron":
            options = dict.fromkeys(("tp_overlap", "dp_overlap"), "no overlap" not in notes)
        return self._estimate(
            config,
            self.count("global_batch"),
            self.count("seq"),
            **{flag: self.count(flag) for flag in COUNTS if flag != "expert_tp"},
            zero=self.count("zero", 0, least=0),
            recompute=self.text("recompute") or None,
            precision=self.text("precision") or "bf16",
            gradients="float32" if "float32 gradients" in notes else None,
            target=self.text("engine"),
            framework=profile,
            **options,
        )


class _ServedRun(PublishedRun):
    """One replica, with `concurrency` requests always in flight."""

    @property
    def profile(self) -> Profile:
        """Its engine's."""
        named = (each for words, each in _SERVERS.items() if re.search(words, self.text("engine")))
        return next(named, SERVING)

    def token_seconds(self, profile: Profile | None = None) -> float:
        """Layers repeat, so two shallow models give a deep one's time, many times sooner."""
        profile, (few, more, layers) = profile or self.profile, self._depths()
        quick_host = replace(profile, prompt_layer_seconds=0.0)  # its wait isn't linear in layers
        low, high = (np.array(self.token_seconds_at(each, quick_host)) for each in (few, more))
        alone, shared = map(float, low + (high - low) * (layers - few) / (more - few))
        others, output = self.count("concurrency") - 1, self.count("output_tokens")
        return max(shared, at_the_hosts_pace(others, profile, layers, alone, output))

    def _depths(self) -> tuple[int, int, int]:
        """Those of the two shallow models, and the real one's."""
        return 1, 2, self.count("layers")

    def token_seconds_at(self, layers: int, profile: Profile | None = None) -> tuple[float, float]:
        """The time between a request's tokens with this many layers: alone, and beside prompts."""
        config, options = self._served(layers)
        plan = self._estimate(
            config,
            self.count("concurrency"),
            seq=2,
            decode=True,
            tp=self.count("tp"),
            kv_cache=self.text("kv_cache") or None,
            **{column: self.count(column) for column in ("prompt_tokens", "output_tokens")},
            framework=profile or self.profile,
            **options,
        )
        assert plan.serving and plan.serving["shared_token_seconds"]
        return plan.serving["token_seconds"], plan.serving["shared_token_seconds"]

    @abstractmethod
    def _served(self, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's config at this depth, and the options that depend on the model."""


@dataclass(frozen=True, eq=False)
class ExpertServingRun(_ServedRun):
    """A published mixture of experts. `configs` has a folder for each model."""

    configs: Path = Path()

    required = ("model", "gpu", "concurrency", "prompt_tokens", "output_tokens")

    @cached_property
    def _config(self) -> dict[str, Any]:
        return files.read_json_object(self.configs / self.text("model") / "config.json")

    def _depths(self) -> tuple[int, int, int]:
        """After any dense layers, the others come in pairs: some models' windows alternate."""
        dense = self._config.get("first_k_dense_replace", 0)
        return dense + 2, dense + 4, self._config["num_hidden_layers"]

    def _served(self, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
        config = self._config | {"num_hidden_layers": layers}
        if self.text("weights") == "nvfp4":
            config["quantization_config"] = _NVIDIAS_FP4
        return config, {"ep": self.count("ep")}


class ServingRun(_ServedRun):
    """A model of Llama's form, on one node."""

    required = ("layers", "hidden", "heads", "gpu", "concurrency", "prompt_tokens", "output_tokens")

    def _served(self, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
        tp, hidden, heads = map(self.count, ("tp", "hidden", "heads"))
        stated, kv_heads = self.text("weights"), _rounded_up(self.count("kv_heads", heads), tp)
        weights = next((name for words, name in _FORMATS.items() if re.search(words, stated)), None)
        ffn_block = tp * (_INT4_GROUP if weights == "int4" else 1)
        config = {
            "model_type": "llama",
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": _rounded_up(self.count("ffn", 4 * hidden), ffn_block),
            "num_attention_heads": _rounded_up(heads, kv_heads),
            "num_key_value_heads": kv_heads,
            "head_dim": self.count("head_dim", math.ceil(hidden / heads)),
            "vocab_size": _rounded_up(self.count("vocab", _GPT2_VOCABULARY), tp),
        }
        return config, {
            "weights": weights,
            "precision": "fp32" if not weights and re.search("fp32|float32", stated) else None,
            "compute": "fp8" if re.search("fp4|a8", stated) else None,
        }


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
