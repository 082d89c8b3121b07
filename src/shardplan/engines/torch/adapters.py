"""A plan with adapters of its own, on a module that PEFT has given them to."""

import re
from collections.abc import Iterable

from torch import nn

from shardplan.errors import ShardplanError
from shardplan.graph.linears import adapter_half

# What PEFT adds to a name: its wrapper, the layer that it wraps, and the adapter's own name.
_ADDED = re.compile(r"^base_model\.model\.|\.base_layer(?=\.)|(?<=\.lora_[AB])\.[^.]+(?=\.weight$)")


def plain_name(name: str) -> str:
    """Return a tensor's name without what PEFT adds to it."""
    return _ADDED.sub("", name)


def names_in(module: nn.Module, planned: Iterable[str]) -> dict[str, str]:
    """Return the module's name for each of a plan's parameters that it names otherwise."""
    names = [name for name, _ in module.named_parameters()]
    if not any(map(adapter_half, names)):
        raise ShardplanError(
            "the plan has adapters, which the module lacks; add them first, as peft.get_peft_model"
            " does with the plan's rank and layers"
        )
    for name, part in module.named_modules():
        if "lora_dropout" in name and isinstance(part, nn.Dropout) and part.p:
            raise ShardplanError(
                f"{name} drops out an adapter's input, which --lora doesn't plan; set lora_dropout"
                " to 0, or plan from_torch of this module"
            )
    by_plain_name = {plain_name(name): name for name in names}
    return {name: by_plain_name[name] for name in planned if name in by_plain_name}
