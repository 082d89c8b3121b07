"""The batches that a `Trainer`'s ranks load, as the whole batches that a plan takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.calls.padding import FILLS

Batch = dict[str, Any]
IGNORED = FILLS["labels"]
IMAGES = ("pixel_values", "image_grid_thw")


def rows_in(batch: Batch) -> int:
    """Count its examples."""
    return next(len(x) for key, x in batch.items() if _has_rows(x) and key not in _by_image(batch))


def image_tokens_in(batch: Batch) -> Tensor:
    """Count each example's, as Qwen's processors mark them."""
    if not _by_image(batch):
        return torch.zeros(rows_in(batch), dtype=torch.long)
    counts: Tensor = (batch["mm_token_type_ids"] == 1).sum(1)
    return counts


def _by_image(batch: Batch) -> tuple[str, ...]:
    """Name the tensors that list all the examples' patches or images, one after another."""
    return IMAGES if batch.keys() >= {*IMAGES, "mm_token_type_ids"} else ()


def from_all_ranks(own: Sequence[Mapping[str, Any]]) -> list[Batch]:
    """Give every rank the batches of all, in the order that the sampler dealt them out."""
    on_host = [{k: x.cpu() if isinstance(x, Tensor) else x for k, x in b.items()} for b in own]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, on_host)
    return [batch for together in zip(*by_rank, strict=True) for batch in together]


def joined(batches: Sequence[Batch], length: int = 0) -> Batch:
    """Make one batch. Sequences are padded at their ends to the longest, or to `length`."""
    if "input_ids" in batches[0]:  # only a causal model's can still differ in length
        length = max(length, *(each["input_ids"].shape[-1] for each in batches))
        batches = [_lengthened(each, length) for each in batches]
    fullest = max(batches, key=len)  # some may have no images
    if _by_image(fullest):
        blank = {key: fullest[key][:0] for key in IMAGES}
        batches = [blank | {"mm_token_type_ids": 0 * b["input_ids"]} | b for b in batches]
    return {
        k: torch.cat([b[k] for b in batches]) if _has_rows(x) else x for k, x in fullest.items()
    }


def in_parts(batch: Batch, rows: int) -> Iterator[Batch]:
    """Cut it into parts of so many rows, of which the last may be short."""
    for start in range(0, rows_in(batch), rows):
        yield _rows_of(batch, start, start + rows)


def in_divisors(batch: Batch, rows: int) -> Iterator[Batch]:
    """Cut it into parts whose sizes divide `rows`, the largest first."""
    start = 0
    while left := rows_in(batch) - start:
        size = next(size for size in range(min(left, rows), 0, -1) if rows % size == 0)
        yield _rows_of(batch, start, start + size)
        start += size


def repeated(batch: Batch, rows: int) -> Batch:
    """Repeat a batch whole until it has so many rows, which leaves any mean loss as it was."""
    return joined([batch] * (rows // rows_in(batch)))


def _rows_of(batch: Batch, start: int, end: int) -> Batch:
    rows = {k: x[start:end] if _has_rows(x) else x for k, x in batch.items()}
    if _by_image(batch):
        pixels, grid, tokens = *(batch[key] for key in IMAGES), image_tokens_in(batch)
        patches_a_token = len(pixels) // max(1, int(tokens.sum()))
        first, last = (int(tokens[:n].sum()) * patches_a_token for n in (start, end))
        ends = grid.prod(1).cumsum(0)
        own = pixels[first:last], grid[(first < ends) & (ends <= last)]
        rows = {k: x for k, x in rows.items() if k not in IMAGES}
        rows |= zip(IMAGES, own, strict=True) if last > first else ()
    return rows


def without_idle_mask(batch: Batch) -> Batch:
    """A causal model needs none for padding at the ends, and attention is much quicker without."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if mask is None or labels is None or mask.shape != labels.shape or "position_ids" in batch:
        return batch
    is_at_the_ends = (mask[:, 1:] <= mask[:, :-1]).all() and (labels[mask == 0] == IGNORED).all()
    return {k: x for k, x in batch.items() if not (is_at_the_ends and k == "attention_mask")}


def labels_in(batch: Batch, is_causal: bool) -> int:
    """Count those that a mean loss is over. Without such labels, count the rows."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return rows_in(batch)
    return int(((labels[..., 1:] if is_causal else labels) != IGNORED).sum())


def _has_rows(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() > 0


def _lengthened(batch: Batch, length: int) -> Batch:
    shape = batch["input_ids"].shape
    by_token = (k for k in FILLS if isinstance(batch.get(k), Tensor) and batch[k].shape == shape)
    spare = (0, length - shape[-1])
    return batch | {k: functional.pad(batch[k], spare, value=FILLS[k]) for k in by_token}
