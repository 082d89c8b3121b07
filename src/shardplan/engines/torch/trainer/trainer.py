"""transformers' own training loop, with its step, its evaluation and its files replaced.

Each rank loads its own batches, as usual. When a step's last ones have come, the ranks exchange
them, and the plan runs on them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardplan.engines.torch.entry import clip_grad_norm_, to_torch
from shardplan.engines.torch.running.runtime import runtime_of
from shardplan.engines.torch.running.step import run_step
from shardplan.engines.torch.trainer import batches
from shardplan.engines.torch.trainer.batches import Batch
from shardplan.errors import ShardplanError, either
from shardplan.graph.batch import first_input
from shardplan.result.record import PlanRecord

# Beside transformers' own files: all that resuming needs, in shards that suit any plan.
_WEIGHTS, _OPTIMIZER, _SCHEDULER = "sharded_weights", "sharded_optimizer", "scheduler.pt"
_BY_NAME = states.StateDictOptions(flatten_optimizer_state_dict=True)  # stages' groups differ
# Those of transformers' that take DTensors, each with the planner's that has as much state.
OPTIMIZERS = {"adamw_torch_fused": "adamw", "adamw_torch": "adamw", "sgd": "sgd"}
OPTIMIZERS |= {"adagrad": "momentum", "rmsprop": "momentum"}


class PlannedTrainer(transformers.Trainer):
    """A subclass says how a plan is made, if none is given."""

    model: Any

    def __init__(
        self,
        model: Any,
        args: Any = None,
        plan: PlanRecord | None = None,
        *others: Any,
        **named: Any,
    ) -> None:
        super().__init__(model, args, *others, **named)
        self._check_settings()
        if not dist.is_initialized():  # one process, with no launcher
            dist.init_process_group(
                store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
            )
        self.plan = self._made_plan() if plan is None else plan
        self.model = self.model_wrapped = self.callback_handler.model = to_torch(self.plan, model)
        self._runtime, self._waiting = runtime_of(self.model, "Trainer"), list[Batch]()
        self._compiler = None
        if self.args.torch_compile:
            settings = {
                "backend": self.args.torch_compile_backend,
                "mode": self.args.torch_compile_mode,
            }
            self._compiler = torch.compile(self.model, **settings).dynamo_ctx  # type: ignore[call-overload]
        self.accelerator.clip_grad_norm_ = lambda _, *norm: clip_grad_norm_(self.model, *norm)

    def _made_plan(self) -> PlanRecord:
        raise NotImplementedError

    def _check_settings(self) -> None:
        args = self.args
        for name in ("activation_checkpointing", "gradient_checkpointing"):
            if vars(args).get(name):  # the plan says what is recomputed
                setattr(args, name, False)
        names = "fsdp deepspeed fp16 label_smoothing_factor neftune_noise_alpha use_liger_kernel"
        names += " auto_find_batch_size bf16_full_eval fp16_full_eval"
        used = {name: getattr(args, name, None) for name in names.split()}
        used |= {"model_init": self.model_init, "compute_loss_func": self.compute_loss_func}
        used["optimizers, but takes optimizer_cls_and_kwargs"] = self.optimizer
        used["compute_loss of a subclass"] = (
            type(self).compute_loss is not transformers.Trainer.compute_loss
        )
        if refused := [name for name in used if used[name]]:
            raise ShardplanError(f"shardplan's Trainer takes no {refused[0]}; leave that out")
        if not (self.optimizer_cls_and_kwargs or args.optim in OPTIMIZERS):
            raise ShardplanError(
                f"{args.optim} can't update sharded parameters; set optim to {either(OPTIMIZERS)}"
            )
        if args.n_gpu > 1:
            raise ShardplanError(
                f"each GPU needs a process; start with torchrun --nproc-per-node {args.n_gpu}"
            )

    def _move_model_to_device(self, *_: Any) -> None:
        """Only its shards go there."""

    def _wrap_model(self, *_: Any, **__: Any) -> nn.Module:
        """accelerate leaves alone a model that has been wrapped."""
        return nn.Sequential(self.model)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """Return the step's whole loss for its last batch, and zero for those before."""
        self._waiting.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        own, self._waiting = self._waiting, []
        model.train()
        return self._loss(self._whole(batches.from_all_ranks(own)))

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the loss over all ranks' batches, and this rank's own outputs and labels."""
        by_rank = batches.from_all_ranks([inputs])
        whole, names = self._whole(by_rank), self.label_names
        has_labels = bool(names) and all(inputs.get(name) is not None for name in names)
        with torch.no_grad():
            if prediction_loss_only:
                return self._loss(whole) if has_labels else None, None, None
            start = sum(map(batches.rows_in, by_rank[: dist.get_rank()]))
            loss, outputs = self._outputs(
                whole, slice(start, start + batches.rows_in(inputs)), ignore_keys
            )
        if "input_ids" in inputs:
            length, padded = inputs["input_ids"].shape[1], whole["input_ids"].shape[1]
            outputs = [
                x[:, :length] if x.dim() > 2 and x.shape[1] == padded else x for x in outputs
            ]
        labels = [self._prepare_input(inputs[name]) for name in names if has_labels]
        return loss, *(
            tuple(each) if each[1:] else next(iter(each), None) for each in (outputs, labels)
        )  # type: ignore[return-value]

    def _whole(self, parts: list[Batch]) -> Batch:
        """A config's plan pads for itself."""
        ids = self._runtime.execution.graph.tensors.get("input_ids")
        return batches.joined(parts, ids.shape[1] if ids and not self._runtime.padding else 0)

    def _shares(self, whole: Batch, micro_batches: int) -> list[tuple[Batch, float]]:
        """Cut a batch into what the plan takes, each part with its share of the labels."""
        first, padding = first_input(self._runtime.execution.graph), self._runtime.padding
        assert first
        rows, is_causal = (
            first.shape[0] * micro_batches,
            getattr(self, "_loss_shifts_labels", bool(padding)),
        )
        parts = list(batches.in_parts(whole, rows))
        counts = [batches.labels_in(each, is_causal) for each in parts]
        parts = parts if padding else [batches.filled(each, rows) for each in parts]
        return [
            (each, count / max(1, sum(counts))) for each, count in zip(parts, counts, strict=True)
        ]

    def _loss(self, whole: Batch) -> Tensor:
        runtime, total = self._runtime, torch.zeros((), device=self.args.device)
        if runtime.padding and not runtime.padding.counts_tokens:
            whole = batches.without_idle_mask(whole)
        for part, share in self._shares(whole, runtime.execution.micro_batches):
            if share:
                total += run_step(
                    runtime, self._compiler, (), self._prepare_inputs(part), None, share
                )
        return total

    def _outputs(
        self, whole: Batch, own: slice, ignored: Any
    ) -> tuple[Tensor | None, list[Tensor]]:
        losses, kept, start = [], [], 0
        for part, share in self._shares(whole, 1):
            made = tree_map_only(
                DTensor, DTensor.full_tensor, self.model(**self._prepare_inputs(part))
            )
            losses += [made["loss"] * share] if "loss" in made and share else []
            rows = slice(max(0, own.start - start), max(0, own.stop - start))
            start += batches.rows_in(part)
            named = ((k, x) for k, x in made.items() if k not in ("loss", *(ignored or ())))
            kept.append([x[rows].clone() for _, x in named if isinstance(x, Tensor) and x.dim()])
        loss = torch.stack(losses).sum() if losses else None
        return loss, [torch.cat(each) for each in zip(*kept, strict=True)]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call it. `from_pretrained` loads what it writes."""
        folder = output_dir or self.args.output_dir
        assert folder
        if _internal_call:
            save(self._resumable_weights(), checkpoint_id=Path(folder, _WEIGHTS))
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(folder)
        elif not _internal_call:
            save(self.model.state_dict(), checkpoint_id=folder)
        if self.args.should_save:
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            torch.save(self.args, Path(folder, "training_args.bin"))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _resumable_weights(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(keep_vars=True).items()
        return {
            k: x.detach() for k, x in tensors if x.requires_grad or not isinstance(x, nn.Parameter)
        }

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not Path(resume_from_checkpoint, _WEIGHTS).is_dir():
            raise ShardplanError(
                f"{resume_from_checkpoint} is no checkpoint of shardplan's Trainer; to start from"
                " its weights, load the model from it with from_pretrained"
            )
        load(self._resumable_weights(), checkpoint_id=Path(resume_from_checkpoint, _WEIGHTS))

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    @contextmanager
    def _optimizer_state(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """torch can't load into an empty group of parameters, so those are put aside."""
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's
        groups = optimizer.param_groups
        optimizer.param_groups = [each for each in groups if each["params"]]
        yield optimizer, states.get_optimizer_state_dict(self.model, optimizer, options=_BY_NAME)
        loaded = iter(optimizer.param_groups)
        optimizer.param_groups = [next(loaded) if each["params"] else each for each in groups]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._optimizer_state() as (_, state):
            save(state, checkpoint_id=Path(output_dir, _OPTIMIZER))
        if self.args.should_save and self.lr_scheduler:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder and Path(folder, _OPTIMIZER).is_dir() and self.lr_scheduler:
            with self._optimizer_state() as (optimizer, state):
                load(state, checkpoint_id=Path(folder, _OPTIMIZER))
                states.set_optimizer_state_dict(self.model, optimizer, state, options=_BY_NAME)
            self.lr_scheduler.load_state_dict(
                torch.load(Path(folder, _SCHEDULER), weights_only=True)
            )
