"""The `fsdp_config` that accelerate, axolotl and the `Trainer` each take in their own way."""

from shardplan.engines.transformers.settings.section import Section
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.tool import Groups

# FSDP1's strategies, which older files give by their numbers.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_BY_NUMBER = {str(number): name for number, name in enumerate(_STRATEGIES, start=1)}
_KEEP_GATHERED = ("no", "shard_grad_op", "hybrid_shard_zero2")


def _spellings(*keys: str) -> list[str]:
    return [f"fsdp_config.{prefix}{key}" for key in keys for prefix in ("fsdp_", "")]


def read(file: Section, words: tuple[str, ...] = ()) -> None:
    """Record what a file's `fsdp_config` states. `words` are those of the older list, `fsdp`."""
    file.within("fsdp_config")  # which must be a mapping
    keys = _spellings("sharding_strategy", "reshard_after_forward")
    strategy = file.word(*keys, among=("yes", "no", *_STRATEGIES, *_BY_NUMBER))
    strategy = _BY_NUMBER.get(str(strategy), strategy)
    strategy = strategy or next((word for word in words if word in _STRATEGIES), "full_shard")
    if strategy == "no_shard":
        return
    file.state("backend", "fsdp2", "fsdp_config", "fsdp")
    file.state("keeps_gathered", strategy in _KEEP_GATHERED, *keys)
    if strategy.startswith("hybrid"):
        file.name_unmodelled(file.key(*keys) or "fsdp", "priced as sharded over all devices")
    offloads = _spellings("offload_params", "cpu_offload")
    for part in ("optimizer", "parameters"):
        file.state(f"offload_{part}", file.switch(*offloads) or "offload" in words, *offloads)
    for name, key in (
        ("recomputes", "activation_checkpointing"),
        ("offload_activations", "activation_checkpointing_offload"),
    ):
        file.state(name, file.switch(*_spellings(key)) or None, *_spellings(key))
    _name_unmodelled(file)


def _version_keys() -> list[str]:
    return ["fsdp_version", *_spellings("version")]


def loads_on_one_rank_under_fsdp1(file: Section) -> bool:
    """Whether only rank 0 keeps the weights that it reads, as FSDP2 can't if they are quantised."""
    is_efficient = file.switch(*_spellings("cpu_ram_efficient_loading"))
    return bool(is_efficient) and file.count(*_version_keys()) != 2


def _name_unmodelled(file: Section) -> None:
    if file.count(*_version_keys()) != 2:
        version = file.key(*_version_keys()) or file.key("fsdp_config") or "fsdp"
        file.name_unmodelled(version, "FSDP1, priced as FSDP2")
    policy = file.key(*_spellings("auto_wrap_policy"))
    if policy and file.word(policy) != "transformer_based_wrap":
        file.name_unmodelled(policy, "priced as one unit for each layer")
    file.name_if_on(*_spellings("ignored_modules"))


def keys(setup: Setup, prefix: str, offload_key: str = "offload_params") -> Groups:
    """Only rank 0 reads the weights, unless each rank has to quantise them."""
    other = {
        "reshard_after_forward": not setup.backend.keeps_gathered,
        "cpu_ram_efficient_loading": not setup.quantized,
        "state_dict_type": "FULL_STATE_DICT",
    }
    return {
        "zero": {f"{prefix}auto_wrap_policy": "TRANSFORMER_BASED_WRAP"},
        "other": {f"{prefix}{key}": value for key, value in other.items()},
        "offload": {f"{prefix}{offload_key}": setup.offload.parameters},
    }
