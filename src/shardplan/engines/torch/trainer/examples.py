"""What a `Trainer`'s plan is made from: the model, and the largest batch that its data gives."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.utils.data import IterableDataset

from shardplan.engines.torch.calls.agreement import refusing_together
from shardplan.engines.torch.calls.padding import FILLS
from shardplan.engines.torch.calls.stand_in import copy_with, is_from_transformers, like
from shardplan.engines.torch.engine import ENGINE
from shardplan.engines.torch.trainer.batches import IMAGES, Batch, image_tokens_in, in_parts, joined
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface.config import described, from_config
from shardplan.importers.huggingface.types.table import MODEL_TYPES
from shardplan.importers.torch.exported import from_torch

_STREAMED_EXAMPLES = 1000  # a stream may have no end


def is_causal_lm(module: Any) -> bool:
    """Whether it is one of transformers', in which no token sees the padding after it."""
    base = getattr(module, "get_base_model", lambda: module)()
    kind: Any = type(getattr(base, "config", None))
    tables: list[Any] = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if getattr(kind, "model_type", None) in MODEL_TYPES:
        tables.append(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    return any(kind in classes and type(base) is classes[kind] for classes in tables)


def longest_examples(trainer: Any) -> list[Any]:
    """Return the example with the most ids, and likewise labels and patches. All ranks must ask."""
    evaluated = trainer.eval_dataset
    datasets = list(evaluated.values()) if isinstance(evaluated, dict) else [evaluated]
    longest: dict[str, Any] = {}

    def note(example: Any) -> None:
        for key in ("input_ids", "labels", "pixel_values"):
            if key not in longest or _length(example, key) > _length(longest[key], key):
                longest[key] = example

    with refusing_together():
        for dataset in (trainer.train_dataset, *datasets):
            for example in () if dataset is None else _this_ranks_examples(dataset):
                note(example)
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, list(longest.values()))
    longest.clear()
    for example in itertools.chain(*by_rank):
        note(example)
    return list({id(example): example for example in longest.values()}.values())


class PaddingToLongest:
    """A collator that has the user's own pad each batch as if the longest examples were in it."""

    def __init__(self, collate: Callable[[list[Any]], Any], longest: Sequence[Any]) -> None:
        self._collate, self._longest = collate, longest

    def __call__(self, examples: Sequence[Any]) -> Batch:
        try:
            batch = dict(self._collate([*examples, *copy.deepcopy(self._longest)]))
        except (RuntimeError, ValueError) as error:
            raise ShardplanError(
                f"the collator can't put the longest example in a batch ({error}); a plan takes one"
                " shape, so give a data_collator that pads"
            ) from error
        return next(in_parts(batch, len(examples)))


def largest_batch(trainer: Any, longest: Sequence[Any]) -> Batch:
    """Return a step's whole batch, as large as the datasets can make it."""
    if not longest:
        raise ShardplanError("Trainer makes its plan from a dataset; give it one, or a plan")
    args, collate = trainer.args, trainer._get_collator_with_removed_columns(trainer.data_collator)
    evaluated = args.per_device_eval_batch_size if trainer.eval_dataset is not None else 1
    with torch.random.fork_rng([]):  # a collator may mask tokens at random
        for_training = dict(collate([longest[0]] * args.per_device_train_batch_size))
        packed = collate([longest[0]] * evaluated).get("input_ids")  # it may join them in one row
    batches = [for_training] * (args.gradient_accumulation_steps * dist.get_world_size())
    return joined(batches, 0 if packed is None else packed.shape[-1])


def most_image_tokens(trainer: Any, longest: Sequence[Any]) -> int:
    """Count those of the example that has the most."""
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    with torch.random.fork_rng([]):
        return max(int(image_tokens_in(dict(collate([each]))).max()) for each in longest)


def _this_ranks_examples(dataset: Any) -> Iterator[Any]:
    """The ranks share the search. Examples without tokens are taken to be of one size."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        if iter(dataset) is iter(dataset):
            raise ShardplanError(
                "planning would use up a dataset that can be read only once; give one whose"
                " __iter__ starts anew"
            )
        yield from itertools.islice(dataset, _STREAMED_EXAMPLES)
        return
    for number in range(dist.get_rank(), len(dataset), dist.get_world_size()):
        yield (example := dataset[number])  # type: ignore[index]
        if not _length(example, "input_ids"):
            return


def _length(example: Any, key: str) -> int:
    value = example.get(key) if isinstance(example, Mapping) else None
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 else 0


def graph_of(module: Any, batch: Batch, image_tokens: int) -> Graph:
    """A plain language model is planned from its config, which allows more; others are traced."""
    keys = batch.keys() - set(IMAGES if image_tokens else ())
    if {"input_ids", "labels"} <= keys <= FILLS.keys() and (content := _plain_config(module)):
        rows, length = batch["input_ids"].shape
        graph = from_config(content, type(module).__name__, rows, length, image_tokens)
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                graph.tensors[name] = replace(graph.tensors[name], requires_grad=False)
        return graph
    if image_tokens:
        raise ShardplanError(
            "with images, Trainer plans only a plain model of a built-in type; give it a plan of"
            " the config, made with image_tokens, and with lora if the model has adapters"
        )
    blank = copy_with(module, lambda _, x: like(x, x.detach().to("meta"), x.requires_grad)).train()
    for part in blank.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.use_cache = part.config.get_text_config().use_cache = False
    return from_torch(
        blank, (), {k: x.to("meta") if isinstance(x, Tensor) else x for k, x in batch.items()}
    )


def _plain_config(module: Any) -> dict[str, Any] | None:
    """Return the config, if it describes all that the module does in training."""
    if not (is_causal_lm(module) and is_from_transformers(module)):
        return None
    config, text = module.config, module.config.get_text_config()
    content = config.to_dict() | {"architectures": [type(module).__name__]}
    if not any(x for key, x in vars(text).items() if "drop" in key):
        with suppress(ShardplanError):
            ENGINE.check_model(content, trains=True)
            if described(content):
                planned = from_config(content, "", 1, 1).tensors
                return content if all(n in planned for n, _ in module.named_parameters()) else None
    return None
