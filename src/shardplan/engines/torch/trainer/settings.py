"""The settings of transformers' `Trainer` that a plan can't honour."""

from typing import Any

import transformers

from shardplan.errors import ShardplanError, either

# Those of transformers' that take DTensors, each with the planner's that has as much state.
OPTIMIZERS = {"adamw_torch_fused": "adamw", "adamw_torch": "adamw", "sgd": "sgd"}
OPTIMIZERS |= {"adagrad": "momentum", "rmsprop": "momentum"}
_REFUSED_ARGUMENTS = """fsdp deepspeed fp16 label_smoothing_factor neftune_noise_alpha
use_liger_kernel auto_find_batch_size bf16_full_eval fp16_full_eval""".split()


def check_settings(trainer: Any) -> None:
    """Refuse them by name. Checkpointing is turned off, since the plan says what is recomputed."""
    args = trainer.args
    for name in ("activation_checkpointing", "gradient_checkpointing"):
        if vars(args).get(name):
            setattr(args, name, False)
    refused = [name for name in _REFUSED_ARGUMENTS if getattr(args, name, None)]
    refused += [name for name in ("model_init", "compute_loss_func") if getattr(trainer, name)]
    if type(trainer).compute_loss is not transformers.Trainer.compute_loss:
        refused.append("compute_loss of a subclass")
    if refused:
        raise ShardplanError(f"shardplan's Trainer takes no {refused[0]}; leave that out")
    if trainer.optimizer:
        raise ShardplanError(
            "the optimizers that were given hold the unsharded parameters; give"
            " optimizer_cls_and_kwargs instead"
        )
    if not (trainer.optimizer_cls_and_kwargs or args.optim in OPTIMIZERS):
        raise ShardplanError(
            f"{args.optim} can't update sharded parameters; set optim to {either(OPTIMIZERS)}"
        )
    if args.n_gpu > 1:
        raise ShardplanError(
            f"each GPU needs a process; start with torchrun --nproc-per-node {args.n_gpu}"
        )
