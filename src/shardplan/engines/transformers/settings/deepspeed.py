"""DeepSpeed's JSON. The keys and their defaults are those of its `runtime/zero/config.py`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardplan.engines.transformers.settings.section import Section
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.tool import (
    Groups,
    Tool,
    flat,
    nested,
    torchrun,
    under,
)
from shardplan.request.backend import Backend

# What DeepSpeed takes for a key that is absent.
DEFAULTS = Backend("deepspeed", reduce_bucket_size=5 * 10**8, prefetch_bucket_size=5 * 10**7)
_SIZES = {
    "reduce_bucket_size": "reduce_bucket_size",
    "prefetch_bucket_size": "stage3_prefetch_bucket_size",
    "max_live_parameters": "stage3_max_live_parameters",
    "max_reuse_distance": "stage3_max_reuse_distance",
    "sub_group_size": "sub_group_size",
}
_MICRO_BATCH, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_OPTIMIZERS = dict.fromkeys(("adam", "adamw", "fusedadam", "muadam", "muadamw"), "adamw")
_OPTIMIZERS |= {"muon": "muon", "sgd": "sgd"}
# Parameters with fewer elements than the threshold are never sharded. Past this, matrices are too.
_MOST_PERSISTENT_ELEMENTS = 10**6
_UNMODELLED = """
    activation_checkpointing.partition_activations activation_checkpointing.cpu_checkpointing
    amp.enabled bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states compile.deepcompile
    compression_training fp16.fp16_master_weights_and_grads hybrid_engine.enabled
    torch_autocast.enabled weight_quantization
""".split()
_UNMODELLED_IN_ZERO = """
    offload_optimizer.super_offload reflow zenflow zero_quantized_gradients
    zero_quantized_nontrainable_weights zero_quantized_weights
""".split()


def recognizes(content: Mapping[Any, Any]) -> bool:
    """Whether a file's content is DeepSpeed's."""
    has_own_key = not {"zero_optimization", "train_batch_size", _MICRO_BATCH}.isdisjoint(content)
    return has_own_key or any(isinstance(content.get(key), Mapping) for key in ("bf16", "fp16"))


def read(file: Section) -> None:
    """Record what it states. The `Trainer` fills in what is `auto`, so that is left open."""
    file.state("backend", "deepspeed")
    file.state("batch", file.count("train_batch_size"), "train_batch_size")
    file.state("micro_batch", file.count(_MICRO_BATCH), _MICRO_BATCH)
    file.state("accumulation_steps", file.count(_ACCUMULATION), _ACCUMULATION)
    _read_precision(file)
    _read_optimizer(file)
    if isinstance(is_on := file.get("zero_optimization"), bool):  # as the first releases had it
        file.state("stage", int(is_on), "zero_optimization")
    else:
        _read_zero(file.within("zero_optimization"))
    file.name_if_on(*_UNMODELLED)
    file.name_if_split("tensor_parallel.autotp_size", "sequence_parallel_size", "pipeline.stages")
    if file.word("data_types.grad_accum_dtype") == "fp32":
        file.name_unmodelled("data_types.grad_accum_dtype")


def read_stage(section: Section, key: str) -> int | None:
    """Of ZeRO."""
    if (stage := section.count(key, least=0)) is not None and stage > 3:
        raise section.error(key, "use 0, 1, 2 or 3")
    return stage


def read_offload(section: Section, part: str, key: str) -> None:
    """Record whether the optimiser or the parameters leave the device."""
    device = section.word(key, among=("none", "cpu", "nvme"))
    section.state(f"offload_{part}", device and device != "none", key)
    if device == "nvme":
        section.name_unmodelled(key, "priced as cpu")


def _read_precision(file: Section) -> None:
    bf16_keys = "bf16.enabled", "bfloat16.enabled"
    bf16, fp16 = file.switch(*bf16_keys), file.switch("fp16.enabled")
    if bf16 and fp16:
        raise file.error("fp16.enabled", "bf16 is on too, so turn one of them off")
    if bf16 or fp16:
        file.state("mixed_precision", "bf16" if bf16 else "fp16", *bf16_keys, "fp16.enabled")
    elif bf16 is False:
        is_open = fp16 is None and file.written("fp16.enabled") is not None
        file.state("mixed_precision", "fp16" if is_open else "no", *bf16_keys)


def _read_optimizer(file: Section) -> None:
    if name := file.word("optimizer.type"):
        file.state("optimizer", _OPTIMIZERS.get(name, "adamw"), "optimizer.type")
        if name not in _OPTIMIZERS:
            file.name_unmodelled("optimizer.type", "priced as adamw")


def _read_zero(zero: Section) -> None:
    zero.state("stage", 0 if zero.written("stage") is None else read_stage(zero, "stage"), "stage")
    for part, key, old in (
        ("optimizer", "offload_optimizer", ("cpu_offload",)),
        ("parameters", "offload_param", ("cpu_offload_param", "cpu_offload_params")),
    ):
        if zero.written(key) is None:
            zero.state(f"offload_{part}", bool(zero.switch(*old)), *old)
        else:
            read_offload(zero.within(key), part, "device")
    zero.state("dp_overlap", zero.switch("overlap_comm"), "overlap_comm")
    for name, key in _SIZES.items():
        size = zero.count(key, name, least=int(name == "reduce_bucket_size"))
        follows_model = zero.written(key) is not None and name.endswith("bucket_size")
        zero.state(name, "auto" if size is None and follows_model else size, key, name)
    zero.name_if_on(*_UNMODELLED_IN_ZERO)
    zero.name_if_split("zero_hpz_partition_size", "mics_shard_size")
    if zero.switch("contiguous_gradients") is False:
        zero.name_unmodelled("contiguous_gradients")
    if zero.word("offload_optimizer.ratio") not in (None, "1", "1.0"):
        zero.name_unmodelled("offload_optimizer.ratio", "priced as 1")
    threshold = "stage3_param_persistence_threshold"
    if (zero.count(threshold, least=0) or 0) > _MOST_PERSISTENT_ELEMENTS:
        zero.name_unmodelled(threshold)


class DeepSpeed(Tool):
    """The sizes are numbers and not `auto`, so that DeepSpeed's own loader takes the file."""

    name, title, has_comments = "deepspeed", "DeepSpeed 0.20", False

    def keys(self, setup: Setup) -> Groups:
        batch = {_MICRO_BATCH: setup.micro_batch, _ACCUMULATION: setup.accumulation_steps}
        mixed = setup.mixed_precision
        types = {"bf16.enabled": mixed == "bf16", "fp16.enabled": mixed == "fp16"}
        groups: Groups = {
            "micro_batch": batch,
            "precision": types,
            "clipping": {"gradient_clipping": "auto"},
        }
        return groups | under("zero_optimization", _zero_keys(setup)) | _optimizer_keys(setup)

    def embedded(self, setup: Setup) -> Groups:
        """Its keys within a file that states the batch itself."""
        groups = self.keys(setup)
        batch = dict.fromkeys(("train_batch_size", *groups.pop("micro_batch")), "auto")
        return under("deepspeed", {"batch": batch} | groups)

    def text(self, setup: Setup) -> str:
        return json.dumps(nested(flat(self.keys(setup))), indent=2) + "\n"

    def launch(self, setup: Setup) -> str:
        return f"{torchrun(setup)} train.py"

    def nearest(self, setup: Setup) -> tuple[Setup, list[str]]:
        if setup.backend.name != "deepspeed":
            return under_deepspeed(setup), [f"its backend was {setup.backend.name}"]
        if setup.backend.shards_on_load:
            return setup, []
        backend = replace(setup.backend, shards_on_load=True)
        return replace(setup, backend=backend), ["with this file, the model is sharded as it loads"]


def under_deepspeed(setup: Setup) -> Setup:
    """At the same ZeRO stage. DeepSpeed always has master weights."""
    is_pure = setup.mixed_precision == "no" and setup.dtype == "bfloat16"
    mixed = "bf16" if is_pure else setup.mixed_precision
    return replace(setup, backend=Backend("deepspeed", setup.stage), mixed_precision=mixed)


def _zero_keys(setup: Setup) -> Groups:
    if setup.stage == 0:  # which reads none of the others
        return {"zero": {"stage": 0}}
    offload = {}
    for key, is_on in (("optimizer", setup.offload.optimizer), ("param", setup.offload.parameters)):
        offload[f"offload_{key}.device"] = "cpu" if is_on else None
    pinned = {
        key.replace("device", "pin_memory"): device and True for key, device in offload.items()
    }
    sizes: dict[str, object] = {}
    for name, key in _SIZES.items():
        if setup.stage == 3 or name == "reduce_bucket_size":
            size = getattr(setup.backend, name)
            sizes[key] = setup.hidden**2 if size is None else size
    if setup.stage == 3:
        sizes["stage3_gather_16bit_weights_on_model_save"] = True
    return {
        "zero": {"stage": setup.stage},
        "offload": offload,
        "dp_overlap": {"overlap_comm": setup.dp_overlap},
        "other": pinned | sizes,
    }


def _optimizer_keys(setup: Setup) -> Groups:
    """An offloaded optimiser is DeepSpeed's CPU Adam, unless the file allows another."""
    if setup.optimizer == "muon":
        name, params = "Muon", ["lr", "weight_decay"]
    elif setup.offload.optimizer and setup.optimizer == "adamw":
        name, params = "AdamW", ["lr", "betas", "eps", "weight_decay"]
    elif setup.offload.optimizer:
        return {"cpu_optimizer": {"zero_force_ds_cpu_optimizer": False}}
    else:
        return {}
    keys = {"optimizer.type": name, "optimizer.params": dict.fromkeys(params, "auto")}
    return {"own_optimizer": keys}


DEEPSPEED = DeepSpeed()
