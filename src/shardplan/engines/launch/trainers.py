"""What the training frameworks that are launched with a recipe share."""

from shardplan.engines.support import recipe_engines
from shardplan.errors import either
from shardplan.hardware.makers import lacks_fp8
from shardplan.request.recipe_engine import RecipeEngine, Run, broken
from shardplan.request.workload import Workload


class TrainingEngine(RecipeEngine):
    """It trains every parameter with Adam, and sends parameters and gradients in buckets."""

    for_other_models = "plan again with --target torch, and export to torch"

    def refusals(self, workload: Workload) -> list[str]:
        request, device = workload.request, workload.cluster.device
        if request.serving:
            instead = f"export it to {recipe_engines(serving=True)}, or make one the target"
            return [f"runs training steps, and this plan decodes; {instead}"]
        if None in workload.optimizers:
            return ["runs training steps; plan again without --inference"]
        schedule = request.constraints.schedule
        return broken(
            {
                f"has no {schedule} schedule; plan again with --schedule"
                f" {either(self.schedule_names)}, or with none": (
                    schedule not in (None, "auto", *self.schedule_names)
                ),
                "gets no settings for a vision tower; plan again without --image-tokens, or with"
                " --target torch": workload.has_images,
                "gets no settings for adapters; plan again without --lora, or with --target torch"
                " to export to torch": request.adapters,
                "gets no settings for quantised types; plan again with --precision bf16-mixed, and"
                " without --weights": any(each.groups for each in workload.storages),
                f"can't multiply in FP8 on {device.name!r}; plan again with --precision bf16-mixed,"
                " and without --compute": (request.fp8_matmuls and lacks_fp8(device)),
                "gets settings for Adam and AdamW only; plan again with --optimizer adamw": (
                    workload.optimizers - {"adam", "adamw"}
                ),
                "gets settings that train every parameter, all in one type; plan again with"
                " --precision bf16-mixed, and without --freeze": (
                    len(workload.storages) != 1 or workload.storages[0].gradients is None
                ),
            }
        )

    def faults(self, run: Run) -> list[str]:
        is_split = run.recipe.tp > 1 and not run.recipe.sequence_parallel
        reason = "needs sequence parallelism for --tp-overlap"
        return super().faults(run) + broken({reason: run.workload.request.tp_overlap and is_split})
