"""What each rank runs to compare a small model of some family with one device's step."""

import copy
from unittest import mock

import torch
import transformers

import shardplan as sp
from tests.engines.torch.jobs import models, steps
from tests.small_models import IMAGE_TOKEN, small_config

IMAGE_TOKENS = 6
# Each sequence's images, as their height and width in patches. Four patches make a token.
_IMAGES = [[(4, 6)], [], [(2, 2), (4, 2)], [(2, 8)], [(6, 2)], [(2, 4), (2, 2)], [(4, 4)], []]


def built(model_type):
    """Norms, biases and sinks start as constants, which would hide a mistake with them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**small_config(model_type))
    config.use_cache = config.get_text_config().use_cache = False
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    capped = {"attn_implementation": "eager"} if model_type == "gemma2" else {}  # SDPA has no cap
    module = auto.from_config(config, **capped).train()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
        for name, table in module.named_buffers():
            if name.endswith("tid2eid"):  # each token's experts
                table.copy_(torch.rand(len(table), config.n_routed_experts).topk(table.shape[1])[1])
    plain = copy.deepcopy(module).double()
    plain.set_experts_implementation("eager")
    return module, plain


def batch(images, rows=steps.BATCH, length=steps.SEQ):
    inputs = models.tokens(IMAGE_TOKEN, rows, length)
    if not images:
        return inputs
    ids = inputs["input_ids"]
    for row, sizes in zip(ids, _IMAGES, strict=False):
        start = 1
        for height, width in sizes:
            row[start : start + height * width // 4] = IMAGE_TOKEN
            start += height * width // 4 + 2
    grid = torch.tensor([(1, *size) for sizes in _IMAGES[:rows] for size in sizes])
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * 2 * 2 * 2)
    inputs["labels"][ids == IMAGE_TOKEN] = -100
    kinds = (ids == IMAGE_TOKEN).int()
    return inputs | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": kinds}


def compare(model_type, plan, images):
    """A whole batch, and then a short one."""
    module, plain = built(model_type)
    steps.train_alike(sp.to_torch(plan, module), plain, [batch(images), batch(images, 5, 13)])


def compare_in_pieces(model_type, plan):
    """Rows have padding on either side, and attention takes a few queries at a time."""
    module, plain = built(model_type)
    padded = steps.odd_batches(steps.SEQ)[1]
    padded["input_ids"] %= IMAGE_TOKEN
    padded["labels"][padded["labels"] >= 0] %= IMAGE_TOKEN
    with mock.patch("shardplan.engines.torch.kernels.blockwise._QUERIES_IN_A_PIECE", 5):
        steps.train_alike(sp.to_torch(plan, module), plain, [padded])
