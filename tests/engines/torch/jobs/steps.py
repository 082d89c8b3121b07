"""What each rank runs to compare `forward_backward` with one device's step on the whole batch."""

import copy

import torch
import torch.distributed as dist

import shardplan as sp
from tests.engines.torch.jobs import mixtures, models
from tests.engines.torch.jobs.training import assert_close

BATCH, SEQ, TOLERANCE = 8, 16, mixtures.TOLERANCE
CONFIGS = {
    "llama": models.LLAMA | {"num_hidden_layers": 4},
    "mistral": models.CONFIGS["mistral"] | {"sliding_window": 6},
    "qwen3_moe": mixtures.CONFIGS["qwen3_moe"] | {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": mixtures.CONFIGS["deepseek_v3"] | {"tie_word_embeddings": False},
    "balanced": mixtures.CONFIGS["balanced"],
}


def built(name):
    torch.manual_seed(0)
    module = models.language_model(CONFIGS[name]).train()
    plain = copy.deepcopy(module).double()
    if "llama" not in name and name != "mistral":
        plain.set_experts_implementation("eager")
    return module, plain


def batch(rows=BATCH, length=SEQ):
    """The first rows have no labels at all, so that the micro-batches' means weigh differently."""
    inputs = models.tokens(models.LLAMA["vocab_size"], rows, length)
    inputs["labels"][: rows // 4] = -100
    return inputs


def assert_same(sharded, plain, of, what):
    """Each parameter must be on some stage, under one of its usual names."""
    theirs, names = dict(plain.named_parameters()), [None] * dist.get_world_size()
    for name, ours in sharded.named_parameters():
        assert_close(of(ours), of(theirs[name.removeprefix("_orig_mod.")]), TOLERANCE, f"{what} of {name}")
    dist.all_gather_object(names, [name for name, _ in sharded.named_parameters()])
    assert len({name for own in names for name in own}) == len(theirs)


def train_alike(sharded, plain, batches):
    optimizers = [torch.optim.AdamW(m.parameters(), lr=1e-2, eps=1e-3) for m in (sharded, plain)]
    for inputs in batches:
        ours, theirs = sp.forward_backward(sharded, **inputs), plain(**inputs).loss
        theirs.backward()
        assert type(ours) is torch.Tensor and not ours.requires_grad
        assert_close(ours, theirs, TOLERANCE, "the loss")
        assert_same(sharded, plain, lambda x: x.grad, "the gradient")
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert_close(sp.clip_grad_norm_(sharded, 0.5), norm, TOLERANCE, "the norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(sharded, plain, lambda x: x, "the value")


def compare(name, plan):
    module, plain = built(name)
    train_alike(sp.to_torch(plan, module), plain, [batch() for _ in range(3)])
