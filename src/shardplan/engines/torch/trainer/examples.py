"""What a `Trainer`'s plan is made from: the model, and the largest batch that its data gives."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils.data import IterableDataset

from shardplan.engines.torch.calls.padding import FILLS
from shardplan.engines.torch.calls.stand_in import copy_with, like
from shardplan.engines.torch.trainer.batches import Batch, joined
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface.config import MODEL_TYPES, from_config
from shardplan.importers.torch.exported import from_torch

_STREAMED_EXAMPLES = 1000  # a stream may have no end


def largest_batch(trainer: Any) -> Batch:
    """Return a step's whole batch, as large as the datasets can make it. Every rank must ask."""
    args, evaluated = trainer.args, trainer.eval_dataset
    datasets = [
        trainer.train_dataset,
        *(evaluated.values() if isinstance(evaluated, dict) else [evaluated]),
    ]
    own = (each for dataset in datasets if dataset is not None for each in _own_examples(dataset))
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, max(own, key=_length, default=None))
    if (longest := max((x for x in by_rank if x is not None), key=_length, default=None)) is None:
        raise ShardplanError("Trainer makes its plan from a dataset; give it one, or a plan")
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    with torch.random.fork_rng([]):  # a collator may mask tokens at random
        one = dict(collate([longest] * args.per_device_train_batch_size))
    return joined([one] * (args.gradient_accumulation_steps * dist.get_world_size()))


def _own_examples(dataset: Any) -> Iterator[Any]:
    """The ranks share the search. Only tokens differ in length."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        yield from itertools.islice(dataset, _STREAMED_EXAMPLES)
        return
    for number in range(dist.get_rank(), len(dataset), dist.get_world_size()):
        yield (example := dataset[number])  # type: ignore[index]
        if not _length(example):
            return


def _length(example: Any) -> int:
    return len(example.get("input_ids", ())) if isinstance(example, Mapping) else 0


def graph_of(module: Any, batch: Batch) -> Graph:
    """A plain language model is planned from its config, which allows more; others are traced."""
    config: Any = getattr(module, "config", None)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_plain = (
        getattr(config, "model_type", None) in MODEL_TYPES
        and type(module) is causal[type(config)]
        and {"input_ids", "labels"} <= batch.keys() <= FILLS.keys()
        and all(x.requires_grad for x in module.parameters())
        and not any(x for key, x in vars(config).items() if "drop" in key)
    )
    if is_plain:
        content = config.to_dict() | {"architectures": [type(module).__name__]}
        return from_config(content, type(module).__name__, *batch["input_ids"].shape)
    blank = copy_with(module, lambda _, x: like(x, x.detach().to("meta"), x.requires_grad)).train()
    for part in blank.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.use_cache = part.config.get_text_config().use_cache = False
    return from_torch(
        blank, (), {k: x.to("meta") if isinstance(x, Tensor) else x for k, x in batch.items()}
    )
