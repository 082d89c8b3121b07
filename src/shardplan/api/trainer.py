"""`shardplan.Trainer`."""

from typing import Any, cast

from shardplan.api.plan import Plan
from shardplan.api.planning import plan
from shardplan.extras import require

require("torch", "transformers", "Trainer")
require("transformers", "transformers", "Trainer")
require("accelerate", "transformers", "Trainer")

import torch.distributed as dist  # noqa: E402

from shardplan.engines.torch.calls.agreement import refusing_together  # noqa: E402
from shardplan.engines.torch.trainer import examples, hardware, settings, trainer  # noqa: E402


class Trainer(trainer.PlannedTrainer):
    """transformers' `Trainer` on a plan, which is `.plan`. It trains `.model`, a sharded copy.

    With no plan it makes one, for the model, the arguments, the longest example and the devices
    that it finds. `weights=` is `to_torch`'s.
    """

    plan: Plan

    def _made_plan(self, batch: dict[str, Any], image_tokens: int) -> Plan:
        """The first rank plans for all."""
        plans: list[Any] = [None]
        with refusing_together():
            if dist.get_rank() == 0:
                graph = examples.graph_of(self.model, batch, image_tokens)
                plans[0] = Plan._of(plan(graph, hardware.cluster_at_hand(), **self._options()))
        dist.broadcast_object_list(plans)
        return cast(Plan, plans[0])

    def _options(self) -> dict[str, Any]:
        """Under `bf16`, gradients add up in float32, as they do in transformers' own `Trainer`."""
        args = self.args
        dtype = str(next(self.model.parameters()).dtype).removeprefix("torch.")
        options: dict[str, Any] = dict.fromkeys(("micro_batch", "pp"), "auto")
        options |= {"optimizer": settings.OPTIMIZERS.get(args.optim), "compile": args.torch_compile}
        if args.bf16:
            return options | {"precision": "bf16-mixed", "gradients": "float32"}
        if dtype == "float32":
            return options | {"precision": "tf32" if args.tf32 else "fp32"}
        types = dict.fromkeys(("weights", "compute", "gradients"), dtype)
        return options | {"precision": "bf16-pure", **types}
