"""What each rank runs to compare `forward_backward` with one device's step on the whole batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardplan as sp
from tests.engines.torch.jobs import mixtures, models
from tests.engines.torch.jobs.training import assert_close, whole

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
        if (wanted := of(theirs[name.removeprefix("_orig_mod.")])) is None:  # an indexer's
            assert of(ours) is None, name
        else:
            assert_close(of(ours), wanted, TOLERANCE, f"{what} of {name}")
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


def compare_optimizer(plan, name, tolerance):
    """The tolerance is a share of how far three steps move each matrix."""
    module, plain = built("llama")
    sharded, kind = sp.to_torch(plan, module), getattr(torch.optim, name.capitalize())
    matrices = [[x for x in m.parameters() if x.dim() == 2] for m in (sharded, plain, module)]
    optimizers = [kind(each, lr=1e-2) for each in matrices[:2]]
    for inputs in [batch() for _ in range(3)]:
        sp.forward_backward(sharded, **inputs), plain(**inputs).loss.backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    for ours, theirs, first in zip(*matrices, strict=True):
        assert (whole(ours) - theirs).norm() < tolerance * (theirs - first).norm()


def odd_batches(packed_length):
    """Short sequences, a short last batch, padding on either side, and packed sequences."""
    short, padded, packed = batch(5, 11), batch(), batch(BATCH, packed_length)
    lengths = torch.randint(2, SEQ, (BATCH, 1))
    padded["attention_mask"] = (torch.arange(SEQ) < lengths).long()
    padded["attention_mask"][::2] = padded["attention_mask"][::2].flip(1)
    is_after_padding = padded["attention_mask"].roll(1, 1) == 0
    padded["labels"][(padded["attention_mask"] == 0) | is_after_padding] = -100
    packed["position_ids"] = torch.arange(packed_length) % torch.randint(3, 9, (BATCH, 1))
    return [short, padded, packed]


def compare_odd_batches(name, plan):
    module, plain = built(name)
    sharded = sp.to_torch(plan, module)
    train_alike(sharded, plain, odd_batches(SEQ if name == "balanced" else SEQ - 3))
    if name == "balanced":
        with pytest.raises(sp.ShardplanError, match="pack each batch to 8 x 16"):
            sp.forward_backward(sharded, **odd_batches(SEQ - 3)[-1])
    with mock.patch("torch.export.export", side_effect=AssertionError("traced again")):
        train_alike(sharded, plain, [batch(BATCH - 1, 3), batch(BATCH, 9)])
    with torch.no_grad():
        inputs = batch(1, 5)
        assert_close(sharded(**inputs).logits, plain(**inputs).logits, TOLERANCE, "the logits")


def compare_own_loss(plan):
    """The batch is short, and leaves the last micro-batch nothing."""
    module, plain = built("llama")
    sharded, ids, target = sp.to_torch(plan, module), batch(3, 9)["input_ids"], torch.randn(3, 9)

    def loss_fn(outputs, wanted):
        return (whole(outputs.logits).logsumexp(-1) - wanted).square().mean()

    ours = sp.forward_backward(sharded, input_ids=ids, loss_fn=loss_fn, target=target)
    (theirs := loss_fn(plain(ids), target)).backward()
    assert_close(ours, theirs, TOLERANCE, "the loss")
    assert_same(sharded, plain, lambda x: x.grad, "the gradient")


def compare_counted_items(plan):
    """The balancing loss is the mean of the micro-batches' own, whatever the items."""
    (module, plain), inputs, items = built("balanced"), batch(), torch.tensor(200)
    halves = [{name: x.chunk(2)[n] for name, x in inputs.items()} for n in range(2)]
    made = [plain(**half, num_items_in_batch=items) for half in halves]
    theirs = sum(each.loss - each.aux_loss / 2 for each in made)
    ours = sp.forward_backward(sp.to_torch(plan, module), **inputs, num_items_in_batch=items)
    assert_close(ours, theirs, TOLERANCE, "the loss")


def compare_compiled(name, plan, backend):
    """Through `forward_backward`, and with one stage in the ordinary loop too."""
    torch.compiler.reset()
    module, plain = built(name)
    compiled = torch.compile(sp.to_torch(plan, module), fullgraph=True, backend=backend)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    if plan.stages * plan.micro_batches > 1:
        train_alike(compiled, plain, [batch() for _ in range(3)])
        with torch.no_grad():
            ids, model = batch(1)["input_ids"], torch.compile(compiled._orig_mod, backend="eager")
            assert_close(model(ids).logits, plain(ids).logits, TOLERANCE, "the logits")
    else:
        losses = [each(**inputs).loss for inputs in [batch()] for each in (compiled, plain)]
        assert_close(*losses, TOLERANCE, "the loss")
        for loss in losses:
            loss.backward()
        assert_same(compiled, plain, lambda x: x.grad, "the gradient")
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(**batch()).loss.backward()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


def refusal(plan, fault):
    """Only the last rank has it. Return each rank's error."""
    module, inputs, is_faulty = built("llama")[0], batch(), dist.get_rank() == 3
    if is_faulty and fault == "module":
        module.model.norm.weight = torch.nn.Parameter(torch.ones(3))
    if is_faulty and fault == "batch":
        inputs = batch(length=SEQ + 1)
    try:
        sp.forward_backward(sp.to_torch(plan, module), **inputs)
    except sp.ShardplanError as error:
        return str(error)
