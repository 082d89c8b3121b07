"""accelerate's YAML. The keys are those of its `commands/config` and `utils/launch.py`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardplan.engines.transformers.settings import deepspeed, fsdp
from shardplan.engines.transformers.settings.section import Section
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.tool import (
    Groups,
    Tool,
    as_yaml,
    flat,
    joined,
    nested,
    under,
)
from shardplan.errors import ShardplanError

DEEPSPEED_FILE = "deepspeed_config.deepspeed_config_file"
_USUAL_STAGE = 2
_TYPES = {"ddp": "MULTI_GPU", "fsdp2": "FSDP", "deepspeed": "DEEPSPEED"}
_DEGREES = ("tp", "cp", "sp", "ep", "dp_replicate")


def recognizes(content: Mapping[Any, Any]) -> bool:
    """Whether a file's content is accelerate's."""
    return "distributed_type" in content or "compute_environment" in content


def read(file: Section) -> None:
    """Record what it states. Only the part for its `distributed_type` counts."""
    kind = file.word("distributed_type")
    if kind is None:
        raise ShardplanError(f"{file.file} has no distributed_type; add one, such as MULTI_GPU")
    if file.word("num_processes") != "-1":  # which leaves it to the command line
        devices = file.count("num_processes") or (1 if kind == "no" else None)
        file.state("devices", devices, "num_processes", "distributed_type")
    file.state("nodes", file.count("num_machines"), "num_machines")
    _read_precision(file)
    if kind == "deepspeed":
        _read_deepspeed(file.within("deepspeed_config"))
    elif kind == "fsdp":
        fsdp.read(file)
    elif kind in ("megatron_lm", "xla", "tpu"):
        file.name_unmodelled("distributed_type", "priced as DDP")
    elif kind != "no" and not kind.startswith("multi_"):
        raise file.error("distributed_type", "use NO, MULTI_GPU, FSDP or DEEPSPEED")
    file.name_if_on("dynamo_config.dynamo_backend", "dynamo_backend", "use_cpu")
    file.name_if_split(*(f"parallelism_config.parallelism_config_{n}_size" for n in _DEGREES))


def _read_precision(file: Section) -> None:
    mixed = file.word("mixed_precision", among=("no", "bf16", "fp16", "fp8"))
    if mixed == "fp8":
        file.name_unmodelled("mixed_precision", "priced as bf16")
    if mixed is None and file.switch("fp16"):
        mixed = "fp16"
    file.state("mixed_precision", "bf16" if mixed == "fp8" else mixed, "mixed_precision", "fp16")


def _read_deepspeed(section: Section) -> None:
    section.state("backend", "deepspeed")
    stage = deepspeed.read_stage(section, "zero_stage")
    section.state("stage", _USUAL_STAGE if stage is None else stage, "zero_stage")
    deepspeed.read_offload(section, "optimizer", "offload_optimizer_device")
    deepspeed.read_offload(section, "parameters", "offload_param_device")
    section.state("shards_on_load", section.switch("zero3_init_flag"), "zero3_init_flag")
    steps = "gradient_accumulation_steps"
    section.state("accumulation_steps", section.count(steps), steps)


class Accelerate(Tool):
    """Its file starts the processes and chooses the backend."""

    name, title = "accelerate", "accelerate 1.16"

    def keys(self, setup: Setup) -> Groups:
        name = setup.backend.name
        is_alone = name == "ddp" and setup.devices == 1
        launcher: Groups = {
            "launcher": {"compute_environment": "LOCAL_MACHINE"},
            "zero": {"distributed_type": "NO" if is_alone else _TYPES[name]},
            "precision": {"mixed_precision": setup.mixed_precision},
            "devices": {"num_processes": setup.devices, "num_machines": setup.nodes},
        }
        if name == "fsdp2":
            version = {"zero": {"fsdp_config.fsdp_version": 2}}
            return joined(launcher, version, fsdp.keys(setup, "fsdp_config.fsdp_"))
        if name == "deepspeed":
            return joined(launcher, under("deepspeed_config", _deepspeed_keys(setup)))
        return launcher

    def text(self, setup: Setup) -> str:
        return as_yaml(nested(flat(self.keys(setup))))

    def launch(self, setup: Setup) -> str:
        peers = " --machine_rank RANK --main_process_ip HOST --main_process_port 29500"
        return f"accelerate launch --config_file FILE{peers if setup.nodes > 1 else ''} train.py"

    def nearest(self, setup: Setup) -> tuple[Setup, list[str]]:
        if setup.backend.name != "deepspeed":
            return super().nearest(setup)
        if setup.offload.optimizer and setup.optimizer != "adamw":
            raise ShardplanError(
                f"{self.title} replaces an offloaded {setup.optimizer} with DeepSpeed's CPU Adam;"
                " export --to deepspeed, whose file can prevent that"
            )
        loads = setup.backend.shards_on_load
        backend = replace(deepspeed.DEFAULTS, stage=setup.stage, shards_on_load=loads)
        nearest = replace(setup, backend=backend, dp_overlap=setup.stage == 3)
        reason = (
            "this file leaves DeepSpeed's buckets and overlap at their defaults, which"
            " --to deepspeed would set"
        )
        return nearest, [reason] if setup.stage and nearest != setup else []


def _deepspeed_keys(setup: Setup) -> Groups:
    offload = {
        "offload_optimizer_device": "cpu" if setup.offload.optimizer else "none",
        "offload_param_device": "cpu" if setup.offload.parameters else "none",
    }
    other = {
        "zero3_init_flag": setup.backend.shards_on_load if setup.stage == 3 else None,
        "zero3_save_16bit_model": True if setup.stage == 3 else None,
        "deepspeed_multinode_launcher": "standard" if setup.nodes > 1 else None,
    }
    return {
        "zero": {"zero_stage": setup.stage},
        "offload": offload,
        "micro_batch": {"gradient_accumulation_steps": setup.accumulation_steps},
        "other": other,
    }


ACCELERATE = Accelerate()
