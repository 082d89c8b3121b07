"""The options of `estimate` for some settings files, under the flags that override them."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from shardplan.counts import read_count
from shardplan.engines.registry import usual_spelling
from shardplan.engines.transformers.settings import axolotl, deepspeed
from shardplan.engines.transformers.settings.reading import Settings
from shardplan.engines.transformers.settings.setup import Setup, as_flags
from shardplan.engines.transformers.settings.targets import ALL_LINEAR, Layers
from shardplan.errors import ShardplanError
from shardplan.graph.batch import first_input
from shardplan.graph.graph import Graph
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.hardware.cluster import Cluster
from shardplan.render.text import counted, printable
from shardplan.request.backend import Backend, checked_backend
from shardplan.request.offload import Offload, checked_offload
from shardplan.request.recipe import spelled
from shardplan.request.request import checked_zero

# PEFT's choice for most models, where none is given.
_USUAL_MODULES = ["q_proj", "v_proj"]
# What only a training script states, unless there is an axolotl file; and the value for each.
_SCRIPTS = {"recompute": "recomputes", "optimizer": "optimizer", "lora": "has_adapters"}


class Choice:
    """`options` are all the keywords of an estimate. The lists have words for the user."""

    def __init__(
        self, settings: Settings, flags: Mapping[str, Any], graph: Graph, cluster: Cluster
    ) -> None:
        self._settings, self._graph, self._cluster = settings, graph, cluster
        self._flags = {keyword: value for keyword, value in flags.items() if value is not None}
        self.unmodelled, self.warnings = list(settings.unmodelled), list(settings.disagreements)
        if usual_spelling(target := self._flags.pop("target", "transformers")) != "transformers":
            raise ShardplanError(f"--settings is for transformers; leave out --target {target}")
        self._check_devices()
        self.setup = self._setup()
        own = self.setup.options()
        if "precision" in self._flags:
            own.pop("compute", None)
        elif self.setup.adapters and "quantization_config" in (graph._config or {}):
            own.pop("precision", None)  # which would undo the checkpoint's quantisation
        merged = {keyword: own[keyword] for keyword in ("backend", "lora") if keyword in own}
        self.options: dict[str, Any] = own | self._flags | merged | {"target": "transformers"}

    @property
    def assumed(self) -> list[str]:
        """What neither a file nor a flag gives, with the flag that would."""
        if self._settings.file_of("axolotl"):
            return []
        stated, own = self._settings.values, self.setup.options()
        absent = [k for k, name in _SCRIPTS.items() if k not in self._flags and name not in stated]
        return [
            " ".join(as_flags({keyword: own[keyword]}))
            if keyword in own
            else f"no {spelled(keyword)}"
            for keyword in absent
        ]

    def _setup(self) -> Setup:
        settings, flags = self._settings, self._flags
        given = checked_offload(flags.get("offload")) if "offload" in flags else None
        backend, adapters = self._backend(given or Offload()), self._adapters()
        mode = str(flags.get("recompute") or "").strip().lower()
        recomputes = settings.get("recomputes", False) or bool(given and given.activations)
        recomputes = mode == "full" if mode else recomputes
        offload = self._offload(backend, adapters, recomputes) if given is None else given
        overlaps = backend.name != "deepspeed" or settings.get("dp_overlap", backend.stage == 3)
        setup = Setup(
            backend,
            offload,
            overlaps,
            settings.get("mixed_precision", "bf16"),
            settings.get("dtype", "bfloat16"),
            settings.get("quantized"),
            adapters,
            self._optimizer(backend, offload),
            recomputes,
            settings.get("fused_loss", False),
            settings.get("objective", "sft"),
            self._micro_batch(),
        )
        return axolotl.with_its_types(setup) if settings.file_of("axolotl") else setup

    def _backend(self, offload: Offload) -> Backend:
        """`offload` is the flag's. A size that no file gives is DeepSpeed's own default."""
        settings, stage = self._settings, checked_zero(self._flags.get("zero"))
        given, stated = checked_backend(self._flags.get("backend")), settings.get("backend")
        needs_deepspeed = stage or offload.optimizer or offload.parameters
        name = given.name if given else stated or ("deepspeed" if needs_deepspeed else "ddp")
        if name == "deepspeed" and settings.not_found:
            if stage is None:
                raise ShardplanError(
                    f"{settings.not_found}; give that file with another --settings, or its stage"
                    " with --zero"
                )
            self.warnings.append(f"{settings.not_found}, so DeepSpeed's defaults are priced")
        if stage is None:
            stage = self._deepspeed_stage(offload) if name == "deepspeed" else 3 * (name == "fsdp2")
        if isinstance(whole := self._flags.get("backend"), Backend):
            return replace(whole, stage=stage)
        own = {each.name: settings.get(each.name) for each in fields(Backend)}
        own = {
            k: None if value == "auto" else value for k, value in own.items() if value is not None
        }
        usual = deepspeed.DEFAULTS if name == "deepspeed" else Backend(name)
        return replace(replace(usual, **own), stage=stage)

    def _deepspeed_stage(self, offload: Offload) -> int:
        stated = self._settings.values.get("backend")
        if stated is None or stated.value == "fsdp2":
            return 3 if stated or offload.parameters else 2 * offload.optimizer
        if "stage" not in self._settings.values:
            raise ShardplanError(f"{stated.file} leaves the ZeRO stage as auto; give --zero")
        return int(self._settings.get("stage"))

    def _offload(self, backend: Backend, adapters: Adapters | None, recomputes: bool) -> Offload:
        """The files'. DeepSpeed ignores what its stage can't offload."""
        settings, stage = self._settings, backend.stage or 0
        optimizer = settings.get("offload_optimizer", False) and stage >= 1
        parameters = settings.get("offload_parameters", False) and stage == 3
        if parameters and not (optimizer or adapters or self._flags.get("freeze")):
            self._name("offload_parameters", "without the optimiser, so priced as not offloaded")
            parameters = False
        return Offload(
            optimizer, parameters, settings.get("offload_activations", False) and recomputes
        )

    def _optimizer(self, backend: Backend, offload: Offload) -> str:
        name = str(self._settings.get("optimizer", "adamw"))
        is_sharded_adafactor = name == "adafactor" and backend.name != "ddp"
        if "optimizer" not in self._flags and (
            is_sharded_adafactor or (offload.optimizer and name not in ("adamw", "sgd"))
        ):
            where = "in main memory" if offload.optimizer else f"under {backend.name}"
            self._name("optimizer", f"{name} {where}, priced as adamw")
            return "adamw"
        return name

    def _adapters(self) -> Adapters | None:
        settings, given = self._settings, self._flags.get("lora")
        has_dropout = settings.get("has_dropout", False)
        if given is not None:
            adapters = Adapters.parse(given)
            return replace(adapters, has_dropout=adapters.has_dropout or has_dropout)
        if not settings.get("has_adapters"):
            return None
        if (rank := settings.get("rank")) is None:
            raise ShardplanError(
                f"{settings.values['has_adapters'].file} has an adapter and no lora_r; add that, or"
                " give --lora with a rank"
            )
        return replace(Adapters.parse(rank), patterns=self._patterns(rank), has_dropout=has_dropout)

    def _patterns(self, rank: int) -> tuple[str, ...]:
        """For the layers that get adapters. PEFT passes over a name that the model lacks."""
        settings, layers = self._settings, Layers(self._graph)
        modules, parameters = self._module_names(layers), settings.get("parameters", [])
        chosen: set[str] = set()
        for value, names, find in (
            ("modules", modules, layers.of_module),
            ("parameters", parameters, layers.of_parameter),
        ):
            found = {name: find(name) for name in names}
            chosen.update(*found.values())
            if value in settings.values and (absent := [n for n in found if not found[n]]):
                self._name(value, f"{', '.join(sorted(absent))}: no such linear layer")
        if not chosen:
            file = settings.values["has_adapters"].file
            raise ShardplanError(
                f"lora_target_modules in {file} names no linear layer of {self._graph.name};"
                " correct it, or give --lora with a rank"
            )
        ranks = settings.get("rank_pattern", {})
        with self._as_regex("rank_pattern"):
            if not all(layers.has_usual_rank(each, rank, modules, ranks) for each in chosen):
                instead = f"priced at rank {rank}, and twice that where two matrices are fused"
                self._name("rank_pattern" if ranks else "parameters", instead)
        return layers.patterns(chosen)

    def _module_names(self, layers: Layers) -> list[str]:
        """PEFT's `target_modules`, as a list."""
        settings = self._settings
        every = layers.linear_names() if settings.get("adapts_all") else []
        has_others = settings.get("adapts_all") or settings.get("parameters")
        asked = settings.get("modules", [] if has_others else _USUAL_MODULES)
        if asked == [ALL_LINEAR]:
            asked = ALL_LINEAR
        with self._as_regex("modules"):
            return [*(layers.names_for(asked) if isinstance(asked, str) else asked), *every]

    @contextmanager
    def _as_regex(self, value: str) -> Iterator[None]:
        try:
            yield
        except re.error as error:
            raise ShardplanError(
                f"{self._settings.values[value]} is no regex ({error}); give plain names"
            ) from None

    def _micro_batch(self) -> int | None:
        """The graph's sizes rule, so the files' micro-batch is cut to one that divides them."""
        settings, devices = self._settings, self._cluster.devices
        first, given = first_input(self._graph), self._flags.get("micro_batch")
        if not (first and len(first.shape) == 2 and all(type(n) is int for n in first.shape)):
            return None  # it is no language model, as the engine will say
        batch, sequence = first.shape
        self._compare_sizes(batch, sequence, read_count(given))
        share, steps = max(1, batch // devices), settings.get("accumulation_steps")
        if given is not None:
            return None
        if (stated := settings.get("micro_batch")) is None:
            micro_batch = share // math.gcd(share, steps or 1)
            if not (steps and settings.get("batch")):
                self.warnings.append(
                    f"the settings give no micro-batch, so it is {micro_batch}; give --micro-batch"
                )
            return int(micro_batch)
        if share % stated:
            self.warnings.append(
                f"{settings.values['micro_batch']} is {stated}, which doesn't divide a device's"
                f" {counted(share, 'sequence')}, so it is priced as {math.gcd(share, stated)}"
            )
        return math.gcd(share, stated)

    def _compare_sizes(self, batch: int, sequence: int, micro_batch: int | None) -> None:
        settings, name, devices = self._settings, self._graph.name, self._cluster.devices
        own_batch = settings.batch_on(devices, micro_batch)
        if batch % devices:
            raise ShardplanError(
                f"a batch of {batch:,} doesn't divide among {devices} devices; give --batch"
                f" {math.lcm(own_batch, devices)} (in Python, load the model with that batch=)"
            )
        if own_batch != batch and {"batch", "micro_batch"} & settings.values.keys():
            self.warnings.append(
                f"the settings have a batch of {own_batch:,}, and {name} was loaded with {batch:,},"
                f" which is priced; load it with batch={own_batch}"
            )
        if (own := settings.get("sequence", sequence)) != sequence:
            self.warnings.append(
                f"the settings have sequences of {own:,} tokens, and {name} was loaded with"
                f" {sequence:,}, which is priced; load it with seq={own}"
            )

    def _check_devices(self) -> None:
        cluster = self._cluster
        counts = {"devices": cluster.devices, "nodes": -(-cluster.devices // cluster.in_a_node)}
        for name, count in counts.items():
            if (stated := self._settings.values.get(name)) and stated.value != count:
                flag = "--cluster" if name == "devices" else "--per-node"
                self.warnings.append(
                    f"{stated} is for {counted(stated.value, name[:-1])}, and the cluster has"
                    f" {count}, which is priced; change the file, or {flag}"
                )
                return

    def _name(self, value: str, instead: str) -> None:
        self.unmodelled.append(printable(f"{self._settings.values[value]} ({instead})"))
