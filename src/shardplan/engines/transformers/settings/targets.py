"""Which layers PEFT's targets give adapters to, and the targets that give some layers theirs.

transformers keeps a layer's experts, and most routers, as bare parameters and not as `Linear`
modules, so `target_modules` misses them and `target_parameters` names them. For some types of
model, PEFT also takes the names that they had as modules. The source is its
`utils/transformers_weight_conversion.py`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.graph.linears import Linear
from shardplan.graph.rewrites.adapters import Adapters, adapted_layers, is_mambas_output

ALL_LINEAR = "all-linear"
_ROUTER = {"gate": "gate.weight"}
_AS_MIXTRAL = _ROUTER | {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
_AS_QWEN = _ROUTER | dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_AS_QWEN |= {"down_proj": "down_proj"}
_TYPES_AS_QWEN = """
    afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo
    glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe longcat_flash olmoe qwen2_moe
    qwen3_moe qwen3_next solar_open
""".split()
# By the model's type, the parameter that each former module has become.
_FORMER_MODULES = dict.fromkeys(_TYPES_AS_QWEN, _AS_QWEN)
_FORMER_MODULES |= dict.fromkeys(("minimax", "minimax_m2", "mixtral"), _AS_MIXTRAL)
_TYPES_WITH_LINEAR_ROUTERS = ("gemma4", "gemma4_text", "llama4", "llama4_text")
_TYPES_WITH_CONV1D = ("gpt2",)  # which PEFT takes for a linear layer, and axolotl doesn't


class Targets(NamedTuple):
    """What a `LoraConfig` names. `modules` is None for every `Linear` module but the head."""

    modules: tuple[str, ...] | None = None
    parameters: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()  # the parameters that hold two matrices, and take twice the rank

    def doubled(self, value: int) -> dict[str, int] | None:
        """A `rank_pattern` for a rank, or an `alpha_pattern` for an alpha."""
        return dict.fromkeys(self.fused, 2 * value) or None


class Layers:
    """A model's layers that can take adapters, by the names that PEFT finds them under."""

    def __init__(self, graph: Graph) -> None:
        self._graph, model_type = graph, str((graph._config or {}).get("model_type")).lower()
        self._former = _FORMER_MODULES.get(model_type, {})
        self._has_conv1d = model_type in _TYPES_WITH_CONV1D
        self._usual = {each.layer for each in adapted_layers(graph, ())}
        self._every = {each.layer: each for each in adapted_layers(graph, ("*",))}
        has_linear_routers = model_type in _TYPES_WITH_LINEAR_ROUTERS
        self._bare = {
            name: each.weight
            for name, each in self._every.items()
            if not _is_module(each) or (each.is_router and not has_linear_routers)
        }
        self._modules = [name for name in self._every if name not in self._bare]

    def of_module(self, name: str) -> set[str]:
        """Those that one name in `target_modules` stands for."""
        return {each for each in self._modules if _is_named(each, name)} | self._converted(name)

    def of_parameter(self, name: str) -> set[str]:
        """Those that one name in `target_parameters` stands for."""
        return {layer for layer, each in self._every.items() if _is_named(each.weight, name)}

    def linear_names(self) -> list[str]:
        """The `target_modules` that axolotl's `lora_target_linear` stands for."""
        return [] if self._has_conv1d else self._usual_names()

    def names_for(self, text: str) -> list[str]:
        """The list that a `target_modules` of one string stands for. It may raise `re.error`."""
        if text == ALL_LINEAR:
            return [*self._usual_names(), *filter(self._converted, self._former)]
        if self.of_module(text):
            return [text]
        matching = [name for name in self._modules if re.fullmatch(text, name)]
        if not self._former:
            return matching
        for layer in self._bare:  # for these types PEFT keeps only the last part of each match
            former = (f"{layer.rpartition('.')[0]}.{name}" for name in self._former)
            matching += [n for n in former if re.fullmatch(text, n) and layer in self._converted(n)]
        return [*dict.fromkeys(_ending(name, 1) for name in matching)]

    def has_usual_rank(
        self, layer: str, rank: int, modules: Iterable[str], pattern: Mapping[str, object]
    ) -> bool:
        """Whether PEFT gives a layer the rank that is priced, under a `rank_pattern`."""
        priced = rank * _matrices(self._every[layer])
        for regex, own_rank in pattern.items():
            if re.match(rf"(.*\.)?({regex})$", self._bare.get(layer, layer)):
                return own_rank == priced
        return priced == rank or any(layer in self._converted(name) for name in modules)

    def patterns(self, chosen: set[str]) -> tuple[str, ...]:
        """The patterns of `Adapters` for some layers."""
        if chosen == self._usual:
            return ()
        return _shortest(
            (name for name in self._every if name in chosen),
            lambda name: {each for each in self._every if _is_named(each, name)} <= chosen,
        )

    def targets(self, adapters: Adapters) -> Targets:
        """Those that give exactly these adapters. They rely on no former name of a module."""
        chosen = {each.layer for each in adapted_layers(self._graph, adapters.patterns)}
        refused = [name for name, own in self._every.items() if is_mambas_output(self._graph, own)]
        if adapted := [name for name in refused if name in chosen]:
            raise ShardplanError(
                f"PEFT takes no adapter on Mamba's output, such as {adapted[0]}; plan again with a"
                " --lora that leaves out out_proj"
            )
        modules = [name for name in self._modules if name in chosen]
        bare = [name for name in self._bare if name in chosen]
        # An idle vision tower has no layers here, but its modules may have the same endings.
        weights = (name for name in self._graph.tensors if name.endswith(".weight"))
        others = {name.removesuffix(".weight") for name in weights} - chosen

        def names_only_chosen_modules(name: str) -> bool:
            names_others = any(_is_named(each, name) for each in others)
            is_own = name in adapters.patterns or not names_others
            return is_own and self.of_module(name) <= set(modules)

        is_all_linear = not (adapters.patterns or self._has_conv1d or refused)
        parameters = _shortest(
            map(self._bare.__getitem__, bare),
            lambda name: "." in name and self.of_parameter(name) <= chosen,
        )
        fused = (_ending(name, 2) for name in bare if _matrices(self._every[name]) > 1)
        return Targets(
            None if is_all_linear else _shortest(modules, names_only_chosen_modules),
            parameters,
            tuple(dict.fromkeys(fused)),
        )

    def _usual_names(self) -> list[str]:
        return [*dict.fromkeys(_ending(name, 1) for name in self._modules if name in self._usual)]

    def _converted(self, name: str) -> set[str]:
        """The bare parameters that a former module's name stands for."""
        if (last := _ending(name, 1)) not in self._former:
            return set()
        parameter = name.removesuffix(last) + self._former[last]
        return {layer for layer, weight in self._bare.items() if _is_named(weight, parameter)}


def _is_module(linear: Linear) -> bool:
    return linear.is_head or (linear.weight.endswith(".weight") and not linear.is_stack)


def _matrices(linear: Linear) -> int:
    return len(linear.node.info.outputs)


def _is_named(whole: str, name: str) -> bool:
    """As PEFT matches a list's names."""
    return whole == name or whole.endswith(f".{name}")


def _ending(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])


def _shortest(names: Iterable[str], will_do: Callable[[str], bool]) -> tuple[str, ...]:
    """Each name's last part or last two, if they will do, and otherwise the whole name."""
    will_do = cache(will_do)
    shortest = (next(filter(will_do, (_ending(n, 1), _ending(n, 2))), n) for n in names)
    return tuple(dict.fromkeys(shortest))
