"""The changes that advice can suggest for a setup, as flags, and their keys in the user's files."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from shardplan.engines.transformers.settings.accelerate import ACCELERATE
from shardplan.engines.transformers.settings.axolotl import AXOLOTL, SHARDED_LOADING, fsdp_words
from shardplan.engines.transformers.settings.deepspeed import DEEPSPEED
from shardplan.engines.transformers.settings.reading import Settings
from shardplan.engines.transformers.settings.script import SCRIPT
from shardplan.engines.transformers.settings.section import Section, Stated
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.engines.transformers.settings.tool import Keys, Tool
from shardplan.request.offload import Offload

_USUAL_RANK = 16
_TOOLS: dict[str, Tool] = {tool.name: tool for tool in (ACCELERATE, AXOLOTL, DEEPSPEED)}
_BACKEND_GROUPS = ("zero", "offload", "dp_overlap")
_GROUPS_OF = {"backend": ("zero",), "offload": ("offload", "activations")}
_FSDP_KEYS = ("fsdp", "fsdp_config", "fsdp_version")
_CHECKPOINTING = "gradient_checkpointing"
# The values that a file states and no flag does, and their keys.
WITHOUT_FLAGS = {
    "shards_on_load": "deepspeed_config.zero3_init_flag",
    "quantizes_in_turn": SHARDED_LOADING,
}

# Some keys, and their file. With no file, they are the training script's.
Edit = tuple[str | None, Keys]


class Change(NamedTuple):
    """Some keywords of `estimate`, or of `WITHOUT_FLAGS`. `alters` is how they change the maths."""

    flags: dict[str, Any]
    alters: str | None = None


def fewer_activations(setup: Setup) -> Iterator[Change]:
    """With the least cost in time first."""
    if not setup.fused_loss:
        yield Change({"fused_loss": True})
    if setup.micro_batch != 1:
        yield Change({"micro_batch": 1})
    if not setup.recomputes:
        yield Change({"recompute": "full"})
    elif not setup.offload.activations:
        yield Change({"offload": str(replace(setup.offload, activations=True))})


def less_state(setup: Setup) -> Iterator[Change]:
    """Ways to shard or offload the weights, the gradients and the optimiser."""
    name, offload = setup.backend.name, setup.offload
    deepspeed = {} if name == "deepspeed" else {"backend": "deepspeed"}
    if setup.devices > 1 and setup.stage < 3:
        yield Change(deepspeed | {"zero": 3})
    if not (offload.optimizer or setup.adapters or name == "fsdp2"):
        stage = {"zero": 2} if setup.stage < 2 else {}
        yield Change(deepspeed | stage | {"offload": str(replace(offload, optimizer=True))})
    if not offload.parameters and (offload.optimizer or setup.adapters or name == "fsdp2"):
        whole = Offload(offload.optimizer or name == "fsdp2", True, offload.activations)
        sharded = deepspeed | {"zero": 3} if setup.stage < 3 else {}
        yield Change(sharded | {"offload": str(whole)})


def less_loading(settings: Settings, setup: Setup) -> Iterator[Change]:
    """Ways to spare each device the whole model at first, where the step shards it."""
    if setup.stage < 3:
        return
    if not setup.quantized and not setup.backend.shards_on_load:
        yield Change({"shards_on_load": True})
    if setup.quantized and settings.get("quantizes_in_turn") is False:
        yield Change({"quantizes_in_turn": True})
    if setup.quantized:
        yield _unquantized(setup)


def _unquantized(setup: Setup) -> Change:
    return Change({"weights": setup.dtype}, "the frozen weights are no longer rounded")


def other_sharding(setup: Setup) -> Iterator[Change]:
    """Those that may do alone, and be quicker than ZeRO-3."""
    if setup.devices > 1 and setup.backend.name == "ddp":
        yield Change({"backend": "fsdp2"})
    elif setup.devices > 1 and setup.stage < 2 and not setup.adapters:
        yield Change({"zero": 2})


def narrower_optimizer(setup: Setup) -> Iterator[Change]:
    """It saves little where only adapters are trained."""
    if setup.optimizer == "adamw" and not (setup.adapters or setup.offload.optimizer):
        yield Change({"optimizer": "adamw_8bit"}, "the optimiser's moments are rounded to 8 bits")


def less_training(setup: Setup) -> Iterator[Change]:
    """Adapters, and then quantised weights beneath them."""
    if not setup.adapters:
        yield Change({"lora": _USUAL_RANK}, "only adapters are trained")
    elif setup.quantized != "nf4":
        yield Change({"weights": "nf4"}, "the frozen weights are rounded to 4 bits")


def less_offloading(setup: Setup) -> Iterator[Change]:
    """None, or one thing fewer."""
    offload = setup.offload
    fewer = [Offload(), replace(offload, activations=False)]
    if setup.backend.name == "deepspeed":
        fewer.append(replace(offload, parameters=False))
    for each in dict.fromkeys(fewer):
        if each != offload:
            yield Change({"offload": str(each)})


def quicker(setup: Setup) -> Iterator[Change]:
    """Ways to spend memory on speed."""
    yield from less_offloading(setup)
    if setup.recomputes and not setup.offload.activations:
        yield Change({"recompute": "none"})
    if setup.stage == 3 and not setup.offload.parameters:
        yield Change({"zero": 2} if setup.backend.name == "deepspeed" else {"backend": "ddp"})
    if setup.stage == 2 and setup.accumulation_steps > 1:
        yield Change({"zero": 1})
    can_overlap = setup.stage > 0 or setup.backend.name != "deepspeed"
    if not setup.dp_overlap and setup.devices > 1 and can_overlap:
        yield Change({"dp_overlap": True})
    steps = setup.accumulation_steps
    if factor := next((n for n in range(2, min(steps, 8) + 1) if steps % n == 0), None):
        yield Change({"micro_batch": factor * (setup.micro_batch or 1)})
    if not setup.fused_loss:
        yield Change({"fused_loss": True})
    if setup.quantized:
        yield _unquantized(setup)


def backend_tool(settings: Settings) -> Tool:
    """The one whose file chooses the backend, or would."""
    if settings.file_of("deepspeed"):
        return DEEPSPEED
    if "backend" in settings.values:
        return _TOOLS[settings.kinds[settings.values["backend"].file]]
    return AXOLOTL if settings.file_of("axolotl") else ACCELERATE


def edits(settings: Settings, change: Change, before: Setup, after: Setup) -> dict[str, Keys]:
    """The keys to set, by the name of their file. None is for a key to remove."""
    if before.backend.name == "fsdp2" and after.backend.name == "ddp":
        return _by_file(_without_fsdp(settings, after))
    found: list[Edit] = []
    for keyword, value in change.flags.items():
        if keyword in WITHOUT_FLAGS and keyword in settings.values:
            found.append((settings.values[keyword].file, {WITHOUT_FLAGS[keyword]: value}))
        for group in _GROUPS_OF.get(keyword, (keyword,)):
            for tool in _holders(settings, group, before):
                old, new = (tool.keys(setup).get(group, {}) for setup in (before, after))
                keys = _differences(old, new)
                if group == "recompute" and not after.recomputes:  # it may be FSDP's own key
                    keys = _turned_off(settings, before) or keys
                found.append((settings.file_of(tool.name), keys))
    return _by_file([*_older_spellings(settings, before, after, found), *found])


def _by_file(found: Iterable[Edit]) -> dict[str, Keys]:
    places: dict[str, Keys] = {}
    for file, keys in found:
        if keys:
            place = file or "the training script"
            places[place] = places.get(place, {}) | keys
    return places


def _without_fsdp(settings: Settings, after: Setup) -> Iterator[Edit]:
    """Any key that is left would turn FSDP1 on. Its checkpointing passes to the `Trainer`."""
    for file, content in settings.contents.items():
        if str(content.get("distributed_type")).upper() == "FSDP":
            yield file, ACCELERATE.keys(after)["zero"]
        yield file, {key: None for key in _FSDP_KEYS if key in content}
    trainer = _trainer(settings)
    for name, group in (("recomputes", "recompute"), ("offload_activations", "activations")):
        if name in settings.values and not _stated(settings, name, after):
            keys = trainer.keys(after)[group]
            yield settings.file_of(trainer.name), {key: keys[key] for key in keys if keys[key]}


def _older_spellings(
    settings: Settings, before: Setup, after: Setup, edited: list[Edit]
) -> Iterator[Edit]:
    """A file's own key for a value that changes would win over the new key, or clash with it."""
    is_changed = {
        "offload_optimizer": before.offload.optimizer != after.offload.optimizer,
        "offload_parameters": before.offload.parameters != after.offload.parameters,
        "offload_activations": before.offload.activations != after.offload.activations,
        "accumulation_steps": before.accumulation_steps != after.accumulation_steps,
    }
    for name in filter(is_changed.get, is_changed):
        stated = _stated(settings, name, before)
        if stated and stated.key and any(file == stated.file and keys for file, keys in edited):
            yield stated.file, {stated.key: None}
    if not (file := settings.file_of("axolotl")):
        return
    words = fsdp_words(Section(settings.contents[file], file))
    if is_changed["offload_parameters"] and "offload" in words:
        yield file, {"fsdp": [word for word in words if word != "offload"] or None}
    recomputing = _stated(settings, "recomputes", before)
    is_implied = settings.contents[file].get(_CHECKPOINTING) is not True
    is_fsdps = recomputing and recomputing.key not in (None, _CHECKPOINTING)
    if before.offload.activations and not after.offload.activations and is_implied and not is_fsdps:
        yield file, {_CHECKPOINTING: True}


def _stated(settings: Settings, name: str, setup: Setup) -> Stated | None:
    """A value of the files', unless it is under an `fsdp_config` that this setup has removed."""
    stated = settings.values.get(name)
    is_fsdps = stated and str(stated.key).startswith("fsdp_config.")
    return None if is_fsdps and setup.backend.name != "fsdp2" else stated


def _differences(old: Keys, new: Keys) -> Keys:
    """A key that is absent is off, so there is no need to add it as that."""
    changed = {}
    for key in new | old:
        before, after = old.get(key), new.get(key)
        if after is None and (before is True or before == "cpu"):
            after = "none" if before == "cpu" else False
        if after != before and (before is not None or after not in (False, "none")):
            changed[key] = after
    return changed


def _turned_off(settings: Settings, before: Setup) -> Keys:
    stated = _stated(settings, "recomputes", before)
    return {stated.key: False} if stated and stated.key else {}


def _trainer(settings: Settings) -> Tool:
    return AXOLOTL if settings.file_of("axolotl") else SCRIPT


def _holders(settings: Settings, group: str, before: Setup) -> list[Tool]:
    """The tools whose files must change with a group of keys."""
    trainer = _trainer(settings)
    if group in _BACKEND_GROUPS:
        return [backend_tool(settings)]
    names = {"micro_batch": ("micro_batch", "accumulation_steps"), "recompute": ("recomputes",)}
    stated = [_stated(settings, name, before) for name in names.get(group, ())]
    others = [_TOOLS[settings.kinds[each.file]] for each in stated if each and each.key]
    return others if others and group == "recompute" else [*dict.fromkeys([*others, trainer])]


def in_words(found: dict[str, Keys]) -> str:
    """`x: 1, y: true in a.json`."""
    places = []
    for place, keys in found.items():
        parts = (
            f"remove {key}" if value is None else f"{key}: {json.dumps(value).replace(chr(34), '')}"
            for key, value in keys.items()
        )
        places.append(f"{', '.join(parts)} in {place}")
    return "; ".join(places)
