"""The images of a Qwen model's batch, arranged so that one traced graph takes any of them.

transformers joins all images' patches in one list, and reads their sizes as it runs. Here each
sequence has a row of patches of the plan's length. Positions, and which patches see each other, are
worked out beforehand, by transformers' own functions, and come in as tensors of one shape.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardplan.errors import ShardplanError
from shardplan.importers.torch.kernels.opaque import opaque

_GIVEN = ("pixel_values", "image_grid_thw", "mm_token_type_ids", "position_ids")
_BY_PATCH = ("patch_positions", "patch_groups", "patch_corners", "corner_weights")


def seeing_part(module: nn.Module) -> Any:
    """Find the part that holds both the tower and the language model."""
    return next(part for part in module.modules() if hasattr(part, "visual"))


class Images:
    """`tokens` is the most that one sequence's images may come to."""

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._tower, self._tokens = model, model.visual, tokens

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def by_row(self, named: dict[str, Any], rows: int, length: int) -> dict[str, Any]:
        """Replace a call's arguments for images with those for so many rows of this length."""
        ids, grid, tower = named["input_ids"], named.get("image_grid_thw"), self._tower
        if named.get("pixel_values_videos") is not None:
            raise ShardplanError("a plan takes images, but no videos; leave those out")
        is_image = (ids == self._model.config.image_token_id) & (grid is not None)
        counts, merged = is_image.sum(1), tower.spatial_merge_size**2
        self._check(int(counts.max()), int(counts.sum()) * merged, named.get("pixel_values"))
        flat = (
            self._by_patch(named["pixel_values"], grid) if grid is not None else self._of_none(ids)
        )
        slots = torch.arange(self._tokens * merged, device=ids.device) < merged * counts[:, None]
        slots = functional.pad(slots, (0, 0, 0, rows - len(ids)))
        arranged = {key: value for key, value in named.items() if key not in _GIVEN}
        for name, x in flat.items():
            arranged[name] = x.new_zeros(*slots.shape, *x.shape[1:]).index_put((slots,), x)
        spare = 0, length - ids.shape[1], 0, rows - len(ids)
        places = torch.where(is_image, is_image.cumsum(1) - 1, -1)
        arranged["image_places"] = functional.pad(places, spare, value=-1)
        arranged["token_positions"] = functional.pad(
            self._positions(named, is_image), spare
        ).permute(1, 2, 0)
        return arranged

    def _check(self, most_tokens: int, patches: int, pixels: Tensor | None) -> None:
        if most_tokens > self._tokens:
            raise ShardplanError(
                f"a sequence has {most_tokens:,} tokens of images, and the plan has room for"
                f" {self._tokens:,}; use smaller images, or plan with more image_tokens"
            )
        if (given := 0 if pixels is None else len(pixels)) != patches:
            raise ShardplanError(
                f"pixel_values has {given:,} patches, but the ids have places for {patches:,}; give"
                " both as the model's processor made them, with image_grid_thw"
            )

    def _by_patch(self, pixels: Tensor, grid: Tensor) -> dict[str, Tensor]:
        """Patches of one group see each other. Groups are numbered from 1, since padding has 0."""
        from transformers import vision_utils

        tower, side = self._tower, self._tower.spatial_merge_size
        groups = [_numbered(vision_utils.get_vision_cu_seqlens(grid))]
        if hasattr(tower, "window_size"):
            sizes = side, tower.window_size, tower.patch_size
            order, ends = vision_utils.get_vision_window_index(grid, *sizes)
            groups.append(_numbered(ends).view(-1, side**2)[order.argsort()].flatten())
        flat = {"pixel_values": pixels, "patch_groups": torch.stack(groups, 1)}
        flat["patch_positions"] = vision_utils.get_vision_position_ids(grid, side)
        if hasattr(tower, "pos_embed"):
            how = tower.interpolation_mode, tower.interpolation_align_corners, side
            corners, weights = vision_utils.get_vision_interpolation_indices_and_weights(
                grid, tower.num_grid_per_side, *how
            )
            flat |= {"patch_corners": corners, "corner_weights": weights[..., None]}
        return flat

    def _of_none(self, ids: Tensor) -> dict[str, Tensor]:
        """Tensors of the same forms, for a batch of text alone."""
        side, config = self._tower.spatial_merge_size, self._tower.config
        width = config.in_channels * config.temporal_patch_size * config.patch_size**2
        pixels = torch.zeros(side**2, width, device=ids.device)
        one_image = self._by_patch(pixels, ids.new_tensor([[1, side, side]]))
        return {name: x[:0] for name, x in one_image.items()}

    def _positions(self, named: dict[str, Any], is_image: Tensor) -> Any:
        """Each token's in time, height and width, as (3, batch, length)."""
        if (given := named.get("position_ids")) is not None:
            return given if given.dim() == 3 else given.expand(4, *is_image.shape)
        positions, _ = self._model.get_rope_index(
            named["input_ids"],
            mm_token_type_ids=is_image.int(),
            image_grid_thw=named.get("image_grid_thw"),
            attention_mask=named.get("attention_mask") if is_image.any() else None,
        )
        return positions


def _numbered(ends: Tensor) -> Tensor:
    lengths = ends.diff().long()
    return torch.arange(1, len(lengths) + 1, device=ends.device).repeat_interleave(lengths)


def take_images_by_row(module: nn.Module) -> None:
    """Have a module that is to be traced take its images as `Images` arranges them."""
    model = seeing_part(module)
    vars(model)["forward"] = partial(_forward, model, model.forward)
    vars(model.language_model)["_deepstack_process"] = partial(_placed, add=True)


def _placed(x: Tensor, places: Tensor, images: Tensor, *, add: bool) -> Tensor:
    return opaque("PlaceImages", "", {"x": x, "images": images, "places": places}, add=add)


def _forward(model: Any, plain: Any, /, input_ids: Tensor, **named: Any) -> Any:
    by_patch = {name: named.pop(name, None) for name in _BY_PATCH}
    images, *tapped = _features(model.visual, named.pop("pixel_values"), **by_patch)
    places = named.pop("image_places")
    named["inputs_embeds"] = _placed(
        model.get_input_embeddings()(input_ids), places, images, add=False
    )
    named["position_ids"] = named.pop("token_positions").permute(2, 0, 1)
    if not tapped:
        return plain(**named)
    text = model.language_model
    taps = {"visual_pos_masks": places, "deepstack_visual_embeds": tapped}
    with text.register_forward_pre_hook(lambda _, a, k: (a, k | taps), with_kwargs=True):
        return plain(**named)


def _features(
    tower: Any,
    pixels: Tensor,
    patch_positions: Any,
    patch_groups: Any,
    patch_corners: Tensor | None,
    corner_weights: Any,
) -> list[Tensor]:
    """Return the tower's tokens, and then those from each layer that it taps."""
    projection, (batch, patches, _) = tower.patch_embed.proj, pixels.shape
    x = functional.linear(
        pixels.to(projection.weight.dtype), projection.weight.flatten(1), projection.bias
    )
    if patch_corners is not None:
        x = x + (tower.pos_embed(patch_corners) * corner_weights.to(x.dtype)).sum(2)
    tables = [
        each.view(batch, 1, patches, -1)
        for each in tower.rotary_emb(x, patch_positions.flatten(0, 1))
    ]
    masks = [each[:, None, :, None] == each[:, None, None, :] for each in patch_groups.unbind(2)]
    taps, tapped = list(getattr(tower, "deepstack_visual_indexes", ())), []
    for number, block in enumerate(tower.blocks):
        mask = masks[0 if number in getattr(tower, "fullatt_block_indexes", ()) else -1]
        x = x + _attended(block.attn, block.norm1(x), tables, mask)
        x = x + block.mlp(block.norm2(x))
        if number in taps:
            tapped.append(_merged(tower.deepstack_merger_list[taps.index(number)], x))
    return [_merged(tower.merger, x), *tapped]


def _merged(merger: Any, x: Tensor) -> Any:
    """Do as the merger does, but leave each sequence its own row."""
    shape = len(x), -1, merger.hidden_size
    if hasattr(merger, "mlp"):
        return merger.mlp(merger.ln_q(x).view(shape))
    x = merger.norm(x.view(shape)) if merger.use_postshuffle_norm else merger.norm(x).view(shape)
    return merger.linear_fc2(merger.act_fn(merger.linear_fc1(x)))


def _attended(attention: Any, x: Tensor, tables: Sequence[Tensor], mask: Tensor) -> Any:
    def rotated(y: Tensor) -> Tensor:
        first, second = y.chunk(2, -1)
        return (y * tables[0] + torch.cat([-second, first], -1) * tables[1]).to(y.dtype)

    parts = attention.qkv(x).chunk(3, -1)
    query, key, value = (y.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for y in parts)
    y = functional.scaled_dot_product_attention(rotated(query), rotated(key), value, mask)
    return attention.proj(y.transpose(1, 2).flatten(2))
