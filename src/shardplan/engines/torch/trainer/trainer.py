"""transformers' own training loop, with its step, its evaluation and its files replaced.

Each rank loads its own batches, as usual. When a step's last ones have come, the ranks exchange
them, and the plan runs on them all.
"""

from collections.abc import Collection, Iterator, Mapping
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
from torch.utils._pytree import tree_leaves

from shardplan.engines.torch.entry import clip_grad_norm_, to_torch
from shardplan.engines.torch.pretrained import gathered
from shardplan.engines.torch.running.runtime import runtime_of
from shardplan.engines.torch.running.step import run_step
from shardplan.engines.torch.shards.ranks import number_for
from shardplan.engines.torch.shards.weights import torch_dtype
from shardplan.engines.torch.trainer import batches, examples
from shardplan.engines.torch.trainer.batches import Batch
from shardplan.engines.torch.trainer.settings import check_settings
from shardplan.errors import ShardplanError
from shardplan.files import PathLike
from shardplan.graph.batch import first_input
from shardplan.result.record import PlanRecord

# Beside transformers' own files: all that resuming needs, in shards that suit any plan.
_WEIGHTS, _OPTIMIZER, _SCHEDULER = "sharded_weights", "sharded_optimizer", "scheduler.pt"
_BY_NAME = states.StateDictOptions(flatten_optimizer_state_dict=True)  # stages' groups differ


class PlannedTrainer(transformers.Trainer):
    """A subclass says how a plan is made, if none is given."""

    model: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        plan: PlanRecord | None = None,
        *others: Any,
        weights: PathLike | None = None,
        **named: Any,
    ) -> None:
        super().__init__(model, args, *others, **named)
        check_settings(self)
        if not dist.is_initialized():  # one process, with no launcher
            backend = "gloo" if self.args.device.type == "cpu" else None
            store = torch._C._distributed_c10d.HashStore()
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        self._original, self._is_causal = model, examples.is_causal_lm(model)
        longest = examples.longest_examples(self) if plan is None or not self._is_causal else []
        if not self._is_causal and any("input_ids" in x for x in longest if isinstance(x, Mapping)):
            collate = self._get_collator_with_removed_columns(self.data_collator)
            self.data_collator = examples.PaddingToLongest(collate, longest)
        if plan is None:
            batch = examples.largest_batch(self, longest)
            plan = self._made_plan(batch, examples.most_image_tokens(self, longest))
        self.plan = plan
        self.model = to_torch(self.plan, model, weights=weights)
        self.model_wrapped = self.callback_handler.model = self.model
        self._runtime = runtime_of(self.model, "Trainer")
        self._waiting: list[Batch] = []
        if self.args.torch_compile:
            self.model.compile(
                backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode
            )
        self.accelerator.clip_grad_norm_ = lambda _, *norm: clip_grad_norm_(self.model, *norm)

    def _made_plan(self, batch: Batch, image_tokens: int) -> PlanRecord:
        raise NotImplementedError

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """The given model gets the trained weights too, unless it is on the meta device."""
        result = super().train(*arguments, **keywords)
        tensors = self._original.state_dict(keep_vars=True)
        if not any(x.is_meta for x in tensors.values()):
            changed = {name: x for name, x in tensors.items() if _may_change(x)}
            for name, whole in gathered(self._runtime, changed):
                changed[name].detach().copy_(whole)
        return result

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
        loaded, self._waiting = self._waiting, []
        model.train()
        runtime, total = self._runtime, torch.zeros((), device=self.args.device)
        runtime.seed = number_for(self.args.seed, self.state.global_step)  # as before any resuming
        batch = self._joined(batches.from_all_ranks(loaded))
        for part, _, share in self._parts(batch, runtime.execution.micro_batches):
            if share:
                total += run_step(runtime, runtime.compiler, (), part, None, share)
        return total

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the loss over all ranks' batches, and this rank's own outputs and labels."""
        by_rank, names = batches.from_all_ranks([inputs]), self.label_names
        has_labels = bool(names) and all(inputs.get(name) is not None for name in names)
        batch = self._joined(by_rank)
        with torch.no_grad():
            loss, outputs = self._evaluated(batch, not prediction_loss_only, ignore_keys or ())
        if prediction_loss_only:
            return loss if has_labels else None, None, None
        start = sum(map(batches.rows_in, by_rank[: dist.get_rank()]))
        outputs = [x[start : start + batches.rows_in(inputs)] for x in outputs]
        if self._is_causal:
            length, padded = inputs["input_ids"].shape[1], batch["input_ids"].shape[1]
            outputs = [x[:, :length] if x.shape[1:2] == (padded,) else x for x in outputs]
        labels = [self._prepare_input(inputs[name]) for name in names if has_labels]
        return loss if has_labels else None, _one_or_all(outputs), _one_or_all(labels)

    def _joined(self, loaded: list[Batch]) -> Batch:
        """Make one batch, whose rows have the plan's shape, or one that a config's plan pads."""
        planned, padding = self._runtime.execution.graph.tensors, self._runtime.padding
        pads_here = self._is_causal and not padding and "input_ids" in planned
        batch = batches.joined(loaded, planned["input_ids"].shape[1] if pads_here else 0)
        for name in batch.keys() & planned.keys() - set(batches.IMAGES if padding else ()):
            sizes, most = tuple(batch[name].shape[1:]), planned[name].shape[1:]
            if sizes > most or (sizes < most and not padding):
                raise ShardplanError(
                    f"a row of {name} has shape {sizes}, and the plan's {most}; give Trainer this"
                    " dataset when you make it, or cut and pad the examples to that shape"
                )
        if padding:
            return batch if padding.counts_tokens else batches.without_idle_mask(batch)
        for name in (planned.keys() & self.label_names) - batch.keys():  # the plan ends in a loss
            shape = batches.rows_in(batch), *planned[name].shape[1:]
            batch[name] = torch.zeros(shape, dtype=torch_dtype(planned[name].dtype))
        return batch

    def _parts(self, batch: Batch, micro_batches: int) -> Iterator[tuple[Batch, int, float]]:
        """Cut a batch into what the plan takes, each with its real rows and share of the labels."""
        first, padding = first_input(self._runtime.execution.graph), self._runtime.padding
        assert first
        rows = first.shape[0] * micro_batches
        parts = list((batches.in_parts if padding else batches.in_divisors)(batch, rows))
        counts = [batches.labels_in(part, self._is_causal) for part in parts]
        for part, count in zip(parts, counts, strict=True):
            filled = part if padding else batches.repeated(part, rows)
            yield self._prepare_inputs(filled), batches.rows_in(part), count / max(1, sum(counts))

    def _evaluated(
        self, batch: Batch, keeps_outputs: bool, ignored: Collection[str]
    ) -> tuple[Tensor, list[Tensor]]:
        loss, kept = torch.zeros((), device=self.args.device), []
        for part, rows, share in self._parts(batch, 1):
            outputs = _by_name(self.model.forward(**part))  # never compiled
            if (own_loss := outputs.pop("loss", None)) is not None and share:
                loss += own_loss.full_tensor() * share
            wanted = (x for name, x in outputs.items() if keeps_outputs and name not in ignored)
            by_row = (x for x in wanted if isinstance(x, DTensor) and x.dim())
            kept.append([x.full_tensor()[:rows] for x in by_row])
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
        """Those that no gradient reaches are kept too, since they may have started at random."""
        tensors, trained = self.model.state_dict(keep_vars=True), self._runtime.execution.trained
        return {
            name: x.detach() for name, x in tensors.items() if _may_change(x) or name in trained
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


def _may_change(x: Tensor) -> bool:
    """Whether it is a trained parameter or a buffer."""
    return x.requires_grad or not isinstance(x, nn.Parameter)


def _by_name(outputs: Any) -> dict[Any, Any]:
    """A module that isn't from transformers may return a tuple, with any loss first."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {"loss" if n == 0 == x.dim() else n: x for n, x in enumerate(tree_leaves(outputs))}


def _one_or_all(tensors: list[Any]) -> Any:
    """Give several as a tuple, one as it is, and none as None, as transformers does."""
    return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)
