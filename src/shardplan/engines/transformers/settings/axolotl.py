"""axolotl's YAML. The keys, their defaults and its rules are those of its `utils/schemas`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardplan.engines.transformers.settings import fsdp, script
from shardplan.engines.transformers.settings.deepspeed import DEEPSPEED, under_deepspeed
from shardplan.engines.transformers.settings.section import Section
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.tool import (
    Groups,
    Tool,
    as_yaml,
    flat,
    joined,
    nested,
)
from shardplan.errors import ShardplanError
from shardplan.importers.huggingface.builtin import published_id
from shardplan.request.backend import Backend

DEEPSPEED_FILE = "deepspeed"
SHARDED_LOADING = "qlora_sharded_model_loading"
_USUAL_SEQUENCE = 512
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_LIGER_LOSS = "liger_fused_linear_cross_entropy"
# Each kernel for cross entropy, and the plugin that it needs, if any.
_LOSS_PLUGINS = {
    "cut_cross_entropy": "CutCrossEntropyPlugin",
    _LIGER_LOSS: "LigerPlugin",
    "liger_cross_entropy": "LigerPlugin",
    "chunked_cross_entropy": "",
}
_LOSSES_WITH_LOGITS = {"liger_cross_entropy", "chunked_cross_entropy"}
_PLUGINS_OF_NO_ACCOUNT = ("LigerPlugin", "CutCrossEntropyPlugin", "LMEvalPlugin", "SwanLabPlugin")
_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit"),
    **dict.fromkeys(("adamw_torch_8bit", "ao_adamw_8bit"), "adamw_8bit"),
    **{name: name for name in ("adafactor", "muon", "sgd")},
}
_UNMODELLED = """
    auto_find_batch_size deepcompile eager_attention fp8 gpu_memory_limit layer_offloading
    liger_glu_activation liger_layer_norm liger_rms_norm liger_swiglu max_memory model_config
    model_quantization_config overrides_of_model_config ple_cpu_offload precompute_ref_log_probs
    process_reward_model qat quantize_moe_experts reward_model selective_checkpointing tiled_mlp
    torch_compile unfrozen_parameters use_onebitllms
""".split()
_UNMODELLED_WITH_ADAPTERS = """
    lora_exclude_modules lora_mlp_kernel lora_modules_to_save lora_o_kernel lora_on_cpu
    lora_qkv_kernel peft_layer_replication peft_layers_to_transform peft_trainable_token_indices
    peft_use_dora relora relora_steps
""".split()
_DEGREES = """
    context_parallel_size dp_replicate_size expert_parallel_size sequence_parallel_degree
    tensor_parallel_size gradient_checkpointing_kwargs.every_n_layers
""".split()


def recognizes(content: Mapping[Any, Any]) -> bool:
    """Whether a file's content is axolotl's."""
    return not {"base_model", "sequence_len", "micro_batch_size"}.isdisjoint(content)


def read(file: Section) -> None:
    """Record what it states, with axolotl's defaults for what it leaves out."""
    file.state("model", next(iter(file.names("base_model")), None), "base_model")
    file.state("sequence", file.count("sequence_len") or _USUAL_SEQUENCE, "sequence_len")
    for part in (_batch, _precision, _adapters, _optimizer, _checkpointing, _loss, _backend):
        part(file)
    file.name_if_on(*_UNMODELLED)
    file.name_if_split(*_DEGREES)
    if file.word("attn_implementation") == "eager":
        file.name_unmodelled("attn_implementation")
    if not all(name.endswith(_PLUGINS_OF_NO_ACCOUNT) for name in file.names("plugins")):
        file.name_unmodelled("plugins")


def _batch(file: Section) -> None:
    """Its older `batch_size` is one device's."""
    micro_batch = file.count("micro_batch_size") or 1
    steps = file.count("gradient_accumulation_steps")
    steps = steps or (file.count("batch_size") or 0) // micro_batch or 1
    file.state("micro_batch", micro_batch, "micro_batch_size")
    file.state("accumulation_steps", steps, "gradient_accumulation_steps", "batch_size")


def _precision(file: Section) -> None:
    is_on = {key: file.word(key) == "full" or file.switch(key) for key in ("bf16", "bfloat16")}
    if not any(is_on.values()) and (file.switch("fp16") or file.switch("float16")):
        mixed, dtype = "fp16", "float16"
    elif is_on["bf16"] is False and not is_on["bfloat16"]:
        mixed, dtype = "no", "float32"
    else:
        mixed, dtype = "bf16", "bfloat16"
    file.state("mixed_precision", mixed, "fp16" if mixed == "fp16" else "bf16")
    file.state("dtype", dtype)


def _adapters(file: Section) -> None:
    if (adapter := file.word("adapter")) in (None, "no", "none"):
        if key := next(filter(file.switch, ("load_in_4bit", "load_in_8bit")), None):
            raise file.error(key, "axolotl trains only adapters on that, so add adapter and lora_r")
        return
    if adapter not in ("lora", "qlora"):
        file.name_unmodelled("adapter", "priced as lora")
    file.state("has_adapters", True, "adapter")
    file.state("rank", file.count("lora_r"), "lora_r")
    file.state("has_dropout", file.word("lora_dropout") not in (None, "0", "0.0"), "lora_dropout")
    file.state("adapts_all", bool(file.switch("lora_target_linear")), "lora_target_linear")
    modules = file.get(key := "lora_target_modules")  # a list of names, or else one regex
    file.state("modules", modules if isinstance(modules, str) else file.names(key) or None, key)
    file.state("parameters", file.names(key := "lora_target_parameters") or None, key)
    file.state("rank_pattern", file.within(key := "lora_rank_pattern").content or None, key)
    if adapter == "qlora" or file.switch("load_in_4bit"):
        file.state("quantized", "nf4", "load_in_4bit", "adapter")
    elif file.switch("load_in_8bit"):
        file.state("quantized", "int8", "load_in_8bit")
    file.name_if_on(*_UNMODELLED_WITH_ADAPTERS)
    if file.switch(key := "rl_adapter_ref_model") and file.word("rl") not in (None, "no"):
        file.name_unmodelled(key, "it loads a second whole model, which is not counted")
    if file.switch(key := "bnb_config_kwargs.bnb_4bit_use_double_quant") is False:
        file.name_unmodelled(key, "priced as true")


def _optimizer(file: Section) -> None:
    name = file.word("optimizer") or "adamw"
    nearest = _OPTIMIZERS.get(name) or ("adamw_8bit" if "8bit" in name else "adamw")
    file.state("optimizer", nearest, "optimizer")
    # Its moments are float32 whatever the weights are, as those of adapters always are.
    is_as_adamw = name == "paged_adamw_32bit" and "has_adapters" in file.findings.values
    if name not in _OPTIMIZERS and not is_as_adamw:
        file.name_unmodelled("optimizer", f"priced as {nearest}")


def _checkpointing(file: Section) -> None:
    """Of its ways to offload activations, only `hidden_states` recomputes the layers."""
    older = ("offload", "offload_disk", "unsloth")
    mode = file.word("gradient_checkpointing", among=("yes", "no", *older))
    offload = file.word(
        "activation_offloading", among=("yes", "no", "hidden_states", "legacy", "disk")
    )
    key = "gradient_checkpointing" if mode in older else "activation_offloading"
    offloads = mode in older or offload not in (None, "no")
    file.state("recomputes", offloads or mode == "yes" or None, "gradient_checkpointing")
    file.state("offload_activations", offloads or None, key)
    if offloads and offload != "hidden_states" and mode != "unsloth":
        file.name_unmodelled(key, "priced as activation_offloading: hidden_states")


def _loss(file: Section) -> None:
    """The kernels for cross entropy act only if the model is given labels, as `rl` never does."""
    method = file.word("rl")
    file.state("objective", "dpo" if method in ("dpo", "ipo") else "sft", "rl")
    if method in (None, "no"):
        _cross_entropy(file)
        return
    for key in filter(file.switch, _LOSS_PLUGINS):
        file.name_unmodelled(key, f"it does nothing under rl: {method}")
    if method == "dpo":
        file.state("fused_loss", bool(file.switch("dpo_use_liger_kernel")))
        return
    file.state("has_no_fused_loss", True)
    if method != "ipo":
        file.name_unmodelled("rl", "priced as supervised fine-tuning")


def _cross_entropy(file: Section) -> None:
    """A plugin's keys do nothing unless the plugin is listed. Cut Cross Entropy is then on."""
    plugins = " ".join(file.names("plugins"))
    asked = [key for key in _LOSS_PLUGINS if file.switch(key)]
    acting = [key for key in asked if _LOSS_PLUGINS[key] in plugins]
    if _LOSS_PLUGINS["cut_cross_entropy"] in plugins and file.get("cut_cross_entropy") is None:
        acting.append("cut_cross_entropy")
    file.state("fused_loss", bool(acting))
    if not acting:
        for key in asked:
            file.name_unmodelled(key, "it does nothing without its plugin under plugins")
    elif set(acting) <= _LOSSES_WITH_LOGITS:
        file.name_unmodelled(acting[0], "priced as --fused-loss, but it holds the 16-bit logits")


def _backend(file: Section) -> None:
    words = fsdp_words(file)
    if file.get("fsdp") or file.get("fsdp_config"):
        fsdp.read(file, words)
    if file.word("adapter") == "qlora" and fsdp.loads_on_one_rank_under_fsdp1(file):
        file.state("quantizes_in_turn", bool(file.switch(SHARDED_LOADING)), SHARDED_LOADING)
    elif file.switch(SHARDED_LOADING):
        needs = "it does nothing without qlora, FSDP1 and cpu_ram_efficient_loading"
        file.name_unmodelled(SHARDED_LOADING, needs)


def fsdp_words(file: Section) -> tuple[str, ...]:
    """The older key `fsdp` is a list of them."""
    if isinstance(file.get("fsdp"), bool):
        return ()
    return tuple(" ".join(file.names("fsdp")).lower().split())


def with_its_types(setup: Setup) -> Setup:
    """It loads the model in 16 bits, and under FSDP2 makes no float32 masters of that."""
    if setup.mixed_precision != "bf16":
        return setup
    is_pure = setup.backend.name == "fsdp2" and not setup.adapters
    return replace(setup, dtype="bfloat16", mixed_precision="no" if is_pure else "bf16")


class Axolotl(Tool):
    """Its file describes the whole run, but not the devices."""

    name, title, configures_trainer = "axolotl", "axolotl 0.19", True

    def keys(self, setup: Setup) -> Groups:
        is_dpo = setup.objective == "dpo"
        dataset = {"path": "data.jsonl", "type": "chat_template" + (".default" if is_dpo else "")}
        is_bf16 = setup.mixed_precision == "bf16" or (
            setup.mixed_precision == "no" and setup.dtype == "bfloat16"
        )
        groups: Groups = {
            "model": {
                "base_model": published_id(setup.model) or setup.model,
                "datasets": [dataset],
                "output_dir": "outputs",
                "learning_rate": 5e-6 if is_dpo else 2e-4 if setup.adapters else 2e-5,
            },
            "objective": {"rl": "dpo" if is_dpo else None},
            "seq": {"sequence_len": setup.sequence},
            "micro_batch": {
                "micro_batch_size": setup.micro_batch,
                "gradient_accumulation_steps": setup.accumulation_steps,
            },
            "precision": {"bf16": is_bf16, "fp16": setup.mixed_precision == "fp16" or None},
            "attention": {"attn_implementation": "sdpa"},
            "optimizer": {"optimizer": script.optimizer_name(setup)},
            "recompute": {"gradient_checkpointing": setup.recomputes},
            "activations": {
                "activation_offloading": "hidden_states" if setup.offload.activations else None
            },
        }
        return joined(groups, _adapter_keys(setup), _loss_keys(setup), _backend_keys(setup))

    def text(self, setup: Setup) -> str:
        return as_yaml(nested(flat(self.keys(setup))))

    def launch(self, setup: Setup) -> str:
        if setup.nodes == 1:
            return f"axolotl train FILE --launcher torchrun -- --nproc_per_node {setup.devices}"
        return (
            f"axolotl train FILE --launcher torchrun -- --nproc_per_node"
            f" {setup.devices // setup.nodes} --nnodes {setup.nodes} --rdzv_endpoint HOST:29400"
        )

    def nearest(self, setup: Setup) -> tuple[Setup, list[str]]:
        name, reasons = setup.backend.name, []
        if name == "deepspeed" and setup.optimizer == "muon":
            backend = Backend("fsdp2", 3) if setup.stage else Backend("ddp", 0)
            setup = replace(setup, backend=backend)
            reasons.append("axolotl has no Muon under DeepSpeed")
        if name == "fsdp2" and setup.quantized and setup.objective == "dpo":
            setup = under_deepspeed(setup)
            reasons.append("axolotl has no DPO on quantised weights under FSDP2")
        is_deepspeed = setup.backend.name == "deepspeed"
        if setup.mixed_precision == "fp16" and not (is_deepspeed or setup.adapters):
            raise ShardplanError(
                f"{self.title} loads float16 weights, which only DeepSpeed can train in full; plan"
                " again with --backend deepspeed"
            )
        if (narrow := with_its_types(setup)).options() != setup.options():
            reasons.append("axolotl trains the bfloat16 weights here, with no float32 masters")
        setup, more = DEEPSPEED.nearest(narrow) if is_deepspeed else super().nearest(narrow)
        return setup, reasons + more

    def remarks(self, setup: Setup) -> list[str]:
        is_known = published_id(setup.model) or "/" in setup.model
        model = "" if is_known else "base_model to the model's folder or id, "
        return [f"Set {model}datasets and learning_rate to your own."]


def _adapter_keys(setup: Setup) -> Groups:
    """It quantises to nf4 twice over, and in a form that can be sharded, without being asked."""
    if not (adapters := setup.adapters):
        return {}
    targets = setup.targets
    return {
        "lora": {
            "adapter": "qlora" if setup.quantized == "nf4" else "lora",
            "lora_r": adapters.rank,
            "lora_alpha": 2 * adapters.rank,
            "lora_dropout": script.DROPOUT if adapters.has_dropout else None,
            "lora_target_modules": list(targets.modules or ()) or None,
            "lora_target_linear": targets.modules is None or None,
            "lora_target_parameters": list(targets.parameters) or None,
            "lora_rank_pattern": targets.doubled(adapters.rank),
            "lora_alpha_pattern": targets.doubled(2 * adapters.rank),
        },
        "weights": {
            "adapter": "qlora" if setup.quantized == "nf4" else "lora",
            "load_in_4bit": setup.quantized == "nf4" or None,
            "load_in_8bit": setup.quantized == "int8" or None,
        },
    }


def _loss_keys(setup: Setup) -> Groups:
    if not setup.fused_loss:
        return {}
    if setup.objective == "dpo":
        return {"fused_loss": {"dpo_use_liger_kernel": True}}
    return {"fused_loss": {"plugins": [_LIGER_PLUGIN], _LIGER_LOSS: True}}


def _backend_keys(setup: Setup) -> Groups:
    if setup.backend.name == "fsdp2":
        return joined({"zero": {"fsdp_version": 2}}, fsdp.keys(setup, "fsdp_config."))
    return DEEPSPEED.embedded(setup) if setup.backend.name == "deepspeed" else {}


AXOLOTL = Axolotl()
