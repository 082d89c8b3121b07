"""The arguments of a training script: the `Trainer`'s, the model's and PEFT's, as Python."""

from collections.abc import Mapping
from typing import Any

from shardplan.engines.literals import quoted
from shardplan.engines.transformers.settings import fsdp
from shardplan.engines.transformers.settings.deepspeed import DEEPSPEED
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.targets import ALL_LINEAR
from shardplan.engines.transformers.settings.tool import (
    Groups,
    Keys,
    Tool,
    flat,
    joined,
    nested,
    torchrun,
    under,
)
from shardplan.render.text import WIDTH

DROPOUT = 0.05  # any rate costs the same, and this one is usual
_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}
_LORA_SIZES = ("r", "target_modules", "target_parameters", "rank_pattern")
_USAGE = """\
# Make the TrainingArguments before the model, since they decide how that is loaded:
#   args = TrainingArguments(output_dir="out", **TRAINING_ARGUMENTS)
#   model = AutoModelForCausalLM.from_pretrained(NAME, **MODEL_ARGUMENTS)
"""


def optimizer_name(setup: Setup) -> str:
    """As `optim` takes it. bitsandbytes can't update FSDP2's shards, and torchao can."""
    if setup.optimizer == "adamw_8bit" and setup.backend.name == "fsdp2":
        return "adamw_torch_8bit"
    return _OPTIMIZERS.get(setup.optimizer, setup.optimizer)


def training_arguments(setup: Setup) -> Groups:
    """Those that hold under any backend."""
    mixed = setup.mixed_precision
    is_liger = setup.fused_loss and setup.objective == "sft"
    return {
        "micro_batch": {
            "per_device_train_batch_size": setup.micro_batch,
            "gradient_accumulation_steps": setup.accumulation_steps,
        },
        "precision": {"bf16": mixed == "bf16", "fp16": mixed == "fp16" or None},
        "recompute": {"activation_checkpointing": setup.recomputes},
        "activations": {
            "activation_checkpointing_kwargs": {"offload": True}
            if setup.offload.activations
            else None
        },
        "optimizer": {"optim": None if setup.optimizer == "muon" else optimizer_name(setup)},
        "fused_loss": {"use_liger_kernel": is_liger or None},
    }


def quantization_arguments(setup: Setup) -> Keys:
    """A `BitsAndBytesConfig`'s. Packed weights can be sharded only if they look like floats."""
    if setup.quantized != "nf4":
        return {"load_in_8bit": True} if setup.quantized else {}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": _dtype(setup),
        "bnb_4bit_quant_storage": _dtype(setup) if setup.stage == 3 else None,
    }


def lora_arguments(setup: Setup) -> Keys:
    """A `LoraConfig`'s."""
    if not (adapters := setup.adapters):
        return {}
    targets = setup.targets
    return {
        "r": adapters.rank,
        "lora_alpha": 2 * adapters.rank,
        "lora_dropout": DROPOUT if adapters.has_dropout else None,
        "target_modules": ALL_LINEAR if targets.modules is None else list(targets.modules),
        "target_parameters": list(targets.parameters) or None,
        "rank_pattern": targets.doubled(adapters.rank),
        "alpha_pattern": targets.doubled(2 * adapters.rank),
        "task_type": "CAUSAL_LM",
    }


def _dtype(setup: Setup) -> str:
    """The type to load the model in."""
    if setup.backend.name == "deepspeed":
        return {"bf16": "bfloat16", "fp16": "float16", "no": "float32"}[setup.mixed_precision]
    return setup.dtype


def calls(setup: Setup, **more: object) -> list[str]:
    """The calls that a script makes, for a file that holds only the backend."""
    lines = [_call("TrainingArguments", flat(training_arguments(setup)) | more)]
    lines.append(_call("from_pretrained", {"dtype": _dtype(setup)}))
    if setup.quantized:
        lines.append(_call("BitsAndBytesConfig", quantization_arguments(setup)))
    if setup.adapters:
        lines.append(_call("LoraConfig", lora_arguments(setup)))
    return lines


class Script(Tool):
    """A module for the user's script to import."""

    name, title, configures_trainer = "transformers", "transformers 5.27", True

    def keys(self, setup: Setup) -> Groups:
        """With the arguments of the other calls under their classes' names."""
        others = under("BitsAndBytesConfig", {"weights": quantization_arguments(setup)})
        lora = {key: value for key, value in lora_arguments(setup).items() if key in _LORA_SIZES}
        others |= under("LoraConfig", {"lora": lora})
        return _with_backend(setup) | others

    def text(self, setup: Setup) -> str:
        imports, usage = [], _USAGE
        model = [f'    "dtype": {quoted(_dtype(setup))},']
        if setup.adapters:
            imports.append("from peft import LoraConfig\n")
            usage += "#   model = get_peft_model(model, LORA_CONFIG)\n"
        if setup.quantized:
            imports.append("from transformers import BitsAndBytesConfig\n")
            config = _long_call("BitsAndBytesConfig", quantization_arguments(setup), indent=4)
            model.append(f'    "quantization_config": {config},')
        lines = [
            f"TRAINING_ARGUMENTS = {_literal(nested(flat(_with_backend(setup))), indent=0)}",
            *("MODEL_ARGUMENTS = {", *model, "}"),
            f"MAX_LENGTH = {setup.sequence}",
        ]
        if setup.adapters:
            lines.append(f"LORA_CONFIG = {_long_call('LoraConfig', lora_arguments(setup), 0)}")
        return "\n".join(filter(None, ["".join(imports), usage, *lines])) + "\n"

    def launch(self, setup: Setup) -> str:
        return f"{torchrun(setup)} train.py"

    def nearest(self, setup: Setup) -> tuple[Setup, list[str]]:
        if setup.backend.name == "deepspeed":
            return DEEPSPEED.nearest(setup)
        return super().nearest(setup)


def _with_backend(setup: Setup) -> Groups:
    groups = training_arguments(setup)
    if setup.backend.name == "deepspeed":
        return joined(groups, DEEPSPEED.embedded(setup))
    if setup.backend.name == "fsdp2":
        config = fsdp.keys(setup, "fsdp_config.", offload_key="cpu_offload")
        return joined(groups, {"zero": {"fsdp": True}}, config)
    return groups


def _call(function: str, arguments: Keys) -> str:
    given = (f"{key}={_literal(value)}" for key, value in arguments.items() if value is not None)
    return f"{function}({', '.join(given)})"


def _long_call(function: str, arguments: Keys, indent: int) -> str:
    """With a line for each argument."""
    margin = " " * indent
    given = {key: value for key, value in arguments.items() if value is not None}
    lines = (f"{margin}    {key}={_literal(value, indent + 4)},\n" for key, value in given.items())
    return f"{function}(\n{''.join(lines)}{margin})"


def _literal(value: Any, indent: int | None = None) -> str:
    """Python's source for a value. With an `indent`, a long one has a line for each entry."""
    inner = None if indent is None else indent + 4
    if isinstance(value, Mapping):
        brackets, items = "{}", [f"{quoted(k)}: {_literal(v, inner)}" for k, v in value.items()]
    elif isinstance(value, list):
        brackets, items = "[]", [_literal(each, inner) for each in value]
    else:
        return quoted(value) if isinstance(value, str) else repr(value)
    if indent is None or len(", ".join(items)) < WIDTH // 2:
        return brackets[0] + ", ".join(items) + brackets[1]
    lines = "".join(f"{' ' * indent}    {item},\n" for item in items)
    return f"{brackets[0]}\n{lines}{' ' * indent}{brackets[1]}"


SCRIPT = Script()
