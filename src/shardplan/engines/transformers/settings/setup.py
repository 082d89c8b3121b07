"""A fine-tuning run in the terms that transformers' `Trainer` and its launchers share."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardplan.engines.transformers.settings.targets import Layers, Targets
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.request.backend import Backend
from shardplan.request.offload import Offload
from shardplan.request.recipe import spelled
from shardplan.request.recipe_engine import Run
from shardplan.request.request import Objective

MixedPrecision = Literal["bf16", "fp16", "no"]
_MIXED: dict[str | None, MixedPrecision] = {None: "bf16", "bfloat16": "bf16", "float16": "fp16"}
_FLOAT32 = {"precision": "fp32"}
# The options that are off, and have no flag, unless they are given.
_USUAL = {"optimizer": "adamw", "objective": "sft", "offload": "none", "recompute": "none"}


@dataclass(frozen=True)
class Setup:
    """`backend.stage` is its ZeRO stage. Under DPO, the batches count pairs."""

    backend: Backend
    offload: Offload = field(default_factory=Offload)
    dp_overlap: bool = True
    mixed_precision: MixedPrecision = "bf16"
    dtype: str = "bfloat16"  # that the model is loaded in
    quantized: str | None = None  # nf4 or int8, if bitsandbytes quantises the model as it loads
    adapters: Adapters | None = None
    optimizer: str = "adamw"
    recomputes: bool = False
    fused_loss: bool = False
    objective: Objective = "sft"
    micro_batch: int | None = None
    # These are for writing a file. An estimate has them from its graph and its cluster.
    accumulation_steps: int = 1
    sequence: int = 0
    hidden: int = 0
    devices: int = 1
    nodes: int = 1
    model: str = ""
    targets: Targets = field(default_factory=Targets)  # of the adapters

    @classmethod
    def of(cls, run: Run) -> "Setup":
        """The nearest to a run under one of the `Trainer`'s backends."""
        workload, request = run.workload, run.workload.request
        assert request.backend
        types, quantization, adapters = request.precision, request.quantization, request.adapters
        is_pure = types.optimizer_state not in (None, "float32") and not request.adapters
        has_no_masters = is_pure and request.backend.name == "fsdp2"
        is_quantized = quantization and not quantization.method and request.adapters
        return cls(
            request.backend,
            request.offload,
            dp_overlap=request.dp_overlap is not False,
            mixed_precision="no" if has_no_masters else _MIXED.get(types.compute, "no"),
            dtype=types.weights or types.compute or "bfloat16",
            quantized=quantization.dtype if quantization and is_quantized else None,
            adapters=request.adapters,
            optimizer="adamw" if request.optimizer == "adam" else str(request.optimizer),
            recomputes=run.recipe.recompute == "full",
            fused_loss=request.fused_loss,
            objective=request.objective,
            micro_batch=run.micro_batch,
            accumulation_steps=run.micro_batches,
            sequence=workload.sequence,
            hidden=workload.hidden,
            devices=workload.cluster.devices,
            nodes=-(-workload.cluster.devices // workload.cluster.in_a_node),
            model=workload.graph.name,
            targets=Layers(workload.graph).targets(adapters) if adapters else Targets(),
        )

    @property
    def stage(self) -> int:
        """Of ZeRO."""
        return self.backend.stage or 0

    @property
    def batch(self) -> int:
        """In one step, over all devices."""
        return (self.micro_batch or 1) * self.accumulation_steps * self.devices

    def options(self) -> dict[str, Any]:
        """The keywords of `estimate` that price it."""
        options = {
            "backend": self.backend,
            "zero": self.stage,
            "offload": str(self.offload),
            "dp_overlap": None if self.dp_overlap else False,
            **self._types(),
            "weights": self.quantized,
            "lora": self.adapters,
            "optimizer": self.optimizer,
            "recompute": "full" if self.recomputes else "none",
            "fused_loss": self.fused_loss or None,
            "objective": self.objective,
            "micro_batch": self.micro_batch,
        }
        return {keyword: value for keyword, value in options.items() if value is not None}

    def _types(self) -> dict[str, str]:
        """None are named for the backend's usual types, so a checkpoint's quantisation holds."""
        name, mixed = self.backend.name, self.mixed_precision
        if name == "deepspeed":  # it converts the model, whatever that was loaded in
            return {"bf16": {}, "fp16": {"precision": "fp16-mixed"}}.get(mixed, _FLOAT32)
        # The loss scaler of float16 takes only float32 gradients.
        is_narrow = self.dtype != "float32" and (name == "fsdp2" or self.adapters)
        if mixed == "fp16":
            widened = {"precision": "bf16-autocast", "compute": "float16"}
            return {"precision": "fp16-mixed"} if is_narrow else widened
        if self.dtype == "float32":
            return {"precision": "bf16-autocast"} if mixed == "bf16" else _FLOAT32
        is_pure = name == "fsdp2" and mixed == "no" and not self.adapters
        return {"precision": "bf16-pure"} if is_pure else {}


def as_flags(options: dict[str, Any]) -> list[str]:
    """Some of `estimate`'s keywords, as the words of a command line."""
    words = []
    for keyword, value in options.items():
        if isinstance(value, bool):
            words.append(spelled(keyword if value else f"no_{keyword}"))
        elif isinstance(value, Adapters):
            modules = f":{','.join(value.patterns)}" if value.patterns else ""
            words += [spelled(keyword), f"{value.rank}{modules}"]
        else:
            words += [spelled(keyword), value.name if isinstance(value, Backend) else str(value)]
    return words


def without_usual(options: dict[str, Any]) -> dict[str, Any]:
    """Less those that say what `estimate` does anyway."""
    return {keyword: value for keyword, value in options.items() if _USUAL.get(keyword) != value}
