"""`shardplan.Trainer`."""

from typing import Any

from shardplan.api.plan import Plan
from shardplan.api.planning import plan
from shardplan.extras import require

require("torch", "transformers", "Trainer")
require("transformers", "transformers", "Trainer")
require("accelerate", "transformers", "Trainer")

import torch.distributed as dist  # noqa: E402

from shardplan.engines.torch.calls.agreement import refusing_together  # noqa: E402
from shardplan.engines.torch.trainer import examples, hardware, trainer  # noqa: E402


class Trainer(trainer.PlannedTrainer):
    """transformers' `Trainer` on a plan, which is `.plan`. It trains `.model`, a sharded copy.

    With no plan it makes one, for the model, the arguments, the longest example and the devices
    that it finds.
    """

    plan: Plan

    def _made_plan(self) -> Plan:
        """The first rank plans for all."""
        batch, made = examples.largest_batch(self), [None]
        with refusing_together():
            if dist.get_rank() == 0:
                graph = examples.graph_of(self.model, batch)
                made[0] = Plan._of(plan(graph, hardware.cluster_at_hand(), **self._options()))  # type: ignore[call-overload]
        dist.broadcast_object_list(made)
        return made[0]  # type: ignore[return-value]

    def _options(self) -> dict[str, Any]:
        args, own = self.args, str(next(self.model.parameters()).dtype).removeprefix("torch.")
        options: dict[str, Any] = dict.fromkeys(("micro_batch", "pp"), "auto")
        options |= {"optimizer": trainer.OPTIMIZERS.get(args.optim), "compile": args.torch_compile}
        if args.bf16:
            return options | {"precision": "bf16-mixed"}
        if own == "float32":
            return options | {"precision": "tf32" if args.tf32 else "fp32"}
        return (
            options
            | {"precision": "bf16-pure"}
            | dict.fromkeys(("weights", "compute", "gradients"), own)
        )
