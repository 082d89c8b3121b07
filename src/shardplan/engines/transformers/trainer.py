"""What transformers' `Trainer` can run under any backend: whole eager models, in replicas."""

from collections.abc import Mapping
from types import MappingProxyType

from shardplan.engines.support import recipe_engines
from shardplan.engines.transformers.settings.script import SCRIPT
from shardplan.engines.transformers.settings.setup import Setup
from shardplan.render.text import counted
from shardplan.request.profiles import TRANSFORMERS
from shardplan.request.recipe import Method
from shardplan.request.recipe_engine import RecipeEngine, Run, broken
from shardplan.request.workload import Workload

_OPTIMIZERS = {"adam", "adamw", "adamw_8bit", "adafactor", "muon", "sgd"}


class Trainer(RecipeEngine):
    """Its rules were checked against accelerate 1.16, PEFT 0.22 and DeepSpeed 0.20 too."""

    name, title = "transformers", "transformers 5.27"
    profile, compiles, switches = TRANSFORMERS, False, ("dp_overlap",)
    offloads = has_reference_model = has_backends = has_update_buffers = True
    chunks_loss = has_sparse_gradients = False
    fixed_flags: Mapping[str, int] = MappingProxyType(dict.fromkeys(("tp", "cp", "ep", "pp"), 1))
    families = ("AMD GPUs",)
    counted = "Memory counts its eager models, the backend's buffers, and loading the weights."
    for_other_models = "plan again with --target torch"

    def has_model(self, model_type: str) -> bool:
        return True

    def refusals(self, workload: Workload) -> list[str]:
        request = workload.request
        if request.serving:
            instead = f"export it to {recipe_engines(serving=True)}"
            return [f"runs training steps, and this plan decodes; {instead}"]
        if None in workload.optimizers:
            return ["runs training steps; plan again without --inference"]
        if fault := _batch_fault(workload):
            return [fault]
        quantized = request.quantization
        return broken(
            {
                "gets no settings for FP8 or FP4 matmuls; plan again with --precision bf16-mixed,"
                " or with --target megatron": request.fp8_matmuls,
                "quantises to nf4 or int8 as it loads; give one of those as --weights, or plan a"
                " checkpoint that is quantised already": (
                    quantized and not quantized.method and quantized.dtype not in ("nf4", "int8")
                ),
                "takes one optimiser: adamw, adamw_8bit, adafactor, muon or sgd; plan again with"
                " one of those": request.optimizer_for or workload.optimizers - _OPTIMIZERS,
                "has no heads for further tokens; remove mtp_num_layers from the config": (
                    workload.further_tokens
                ),
                "recomputes whole layers or nothing; plan again with --recompute full or none": (
                    request.constraints.recompute == "selective"
                ),
            }
        )

    def faults(self, run: Run) -> list[str]:
        recipe, backend = run.recipe, run.workload.request.backend
        split = [f"--{flag}" for flag in self.fixed_flags if getattr(recipe, flag) > 1]
        return broken(
            {
                f"splits only the batch, and has no {' or '.join(split)}": split,
                "recomputes whole layers or nothing": recipe.recompute == "selective",
                "has one ZeRO stage for each backend": (
                    backend and recipe.dp > 1 and recipe.zero != backend.stage
                ),
            }
        )

    def remedies(self, run: Run) -> list[str]:
        request = run.workload.request
        return broken(
            {
                "--fused-loss": not request.fused_loss,
                "--lora 16": not request.adapters,
                "--weights nf4": request.adapters and not request.quantization,
                "--optimizer adamw_8bit": not request.adapters and request.optimizer == "adamw",
                "a shorter --seq": True,
            }
        )

    def settings(self, run: Run, method: Method | None) -> str:
        return SCRIPT.text(Setup.of(run))


def _batch_fault(workload: Workload) -> str | None:
    """Every device takes the same number of whole micro-batches."""
    batch, devices = workload.batch, workload.cluster.devices
    micro_batch = workload.request.constraints.fixed.get("micro_batch", 1)
    if batch % (least := devices * micro_batch) == 0:
        return None
    below = batch - batch % least
    working = " or ".join(str(each) for each in (below, below + least) if each)
    parts = f", in micro-batches of {micro_batch}" if micro_batch > 1 else ""
    return (
        f"splits only the batch, and a batch of {batch:,} doesn't divide among"
        f" {counted(devices, 'device')}{parts}; give --batch {working}"
    )
