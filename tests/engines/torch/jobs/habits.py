"""What modules and training loops really do, each compared on every rank with one device."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplan as sp
from tests.engines.plans import random_plan
from tests.engines.torch.jobs import models
from tests.engines.torch.jobs.training import assert_close, assert_trains_alike, loss_of, whole
from tests.models import h100


class Around(nn.Module):
    """A function of the module, and of two linear layers' results."""

    def __init__(self, function):
        super().__init__()
        self.function, self.temperature, self.config = function, 1.0, {}
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("average", torch.zeros(8))

    def _init_weights(self, module):
        """With `config`, as nanoGPT has, though it is not from transformers."""

    def forward(self, x):
        return self.function(self, self.first(x), self.second(x))


def applied(module, **request):
    torch.manual_seed(0)
    module, x = module().double(), torch.randn(8, 8).double()
    plan = random_plan(sp.from_torch(module, x), h100(4), 0, mesh=(2, 2), **request)
    return sp.to_torch(plan, module), module, x


def writes_inside_regions():
    def function(self, a, b):
        with torch.no_grad():
            self.average.lerp_(a.mean(0), 0.5)
        with torch.autocast("cpu", enabled=False):
            b[:, :4] *= 3
        return a + b - self.average

    for make in (
        lambda: Around(function),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    ):
        sharded, module, x = applied(make)
        assert_trains_alike(
            sharded, module, {"x" if isinstance(module, Around) else "input": x}, 1e-9
        )


def writes_to_an_input():
    sharded, module, x = applied(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)))
    ours, theirs = x - 0.5, x - 0.5
    assert_close(sharded(ours), module(theirs), 1e-10, "the output")
    assert ours.equal(theirs) and ours.min() == 0


def leaves_an_idle_head_alone():
    sharded, _, x = applied(lambda: Around(lambda _, a, b: (a, b)))
    whole(sharded(x)[0]).sum().backward()
    assert sharded.first.weight.grad is not None and sharded.second.weight.grad is None


def changes_attributes_and_hooks():
    sharded, module, x = applied(lambda: Around(lambda self, a, b: a * b / (1 + self.temperature)))
    for each in (sharded, module):
        each(x)
        each.temperature = 4.0
        each.first.register_forward_hook(lambda _, __, result: result.float())
    assert_close(sharded(x), module(x), 1e-6, "the output")
    sharded.first.register_forward_hook(lambda _, __, result: result.relu())
    with pytest.raises(sp.ShardplanError, match="the model has ReLU"):
        sharded(x)


def reads_and_writes_weights_between_calls():
    sharded, module, x = applied(lambda: Around(lambda _, a, b: a * b), zero=1)
    loss_of(sharded(x)).backward()
    if dist.get_rank() == 0:
        sharded.state_dict()
    loss_of(sharded(x)).backward()
    with torch.no_grad():
        for each in (sharded, module):
            torch._foreach_mul_(list(each.parameters()), 0.5)
        assert_close(sharded(x), module(x), 1e-10, "an average's output")


def recomputes_with_the_same_dropout():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout()), torch.eye(8)
    plan = random_plan(sp.from_torch(module, x), h100(4), 0, mesh=(2, 2))
    torch.manual_seed(dist.get_rank())
    sharded = sp.to_torch(plan, module)
    output = whole(checkpoint(sharded, x, use_reentrant=False))
    output.sum().backward()
    assert whole(sharded[0].weight.grad).T.equal(2.0 * (output != 0))


def normalises_a_large_mean():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.BatchNorm1d(8)), torch.randn(16, 8) + 10_000
    plan = sp.plan(sp.from_torch(module, x), h100(4), mesh=(4,), pins={"0": [[4, 1], *[[1]] * 4]})
    assert_close(
        sp.to_torch(plan, module)(x), copy.deepcopy(module).double()(x.double()), 2e-3, "x"
    )


def labels_as_trainers_give_them():
    module, inputs = models.build("gpt2")
    ids = inputs["input_ids"]
    graph = sp.from_torch(module, (), {"input_ids": ids, "labels": ids})
    sharded = sp.to_torch(random_plan(graph, h100(4), 0, mesh=(2, 2)), module)
    loss = sharded(ids, labels=torch.full_like(ids, -100)).loss
    loss.backward()
    assert whole(loss).isnan() and not whole(sharded.lm_head.weight.grad).any()


def a_loss_over_the_items_in_a_batch(plan):
    module, inputs = models.build("gpt2")
    inputs["num_items_in_batch"] = torch.tensor(50)
    assert_trains_alike(sp.to_torch(plan, module), module, inputs, 2e-4, steps=1)


def serves_in_inference_mode():
    with torch.inference_mode():
        torch.manual_seed(0)
        x = torch.randn(8, 12)
    module = models.mlp()
    plan = sp.plan(sp.from_torch(module, x.clone()), h100(4), inference=True, zero=3)
    with torch.inference_mode():
        assert_close(sp.to_torch(plan, module)(x), module(x), 1e-5, "the output")


def rotates_by_complex_numbers():
    """As Meta's Llama does with a table, and transformers' Llama 4 with `polar`."""

    def function(self, a, b):
        z, w = (torch.view_as_complex(x.reshape(8, 2, 2, 2)) for x in (a, b))
        turns = torch.polar(torch.ones(2).double(), self.average[:2] + 0.3)
        z = z * self.table[:8].view(8, 1, 2)
        return torch.view_as_real(z * (w * turns).conj()).flatten(1) + torch.fft.fft(a).imag

    def make():
        module = Around(function)
        module.table = torch.randn(12, 2, dtype=torch.complex128)
        return module

    with pytest.warns(UserWarning, match="fft"):
        sharded, module, x = applied(make)
    assert_trains_alike(sharded, module, {"x": x}, 1e-9)


def scatters_by_a_mask_and_counts():
    def function(self, a, b):
        counts = torch.histc(b.argmax(-1).double(), bins=8, min=0, max=7)
        return a.masked_scatter((a[:, :1] > 0).expand(8, 8), b) * counts

    with pytest.warns(UserWarning, match="masked_scatter"):
        sharded, module, x = applied(lambda: Around(function))
    assert_trains_alike(sharded, module, {"x": x}, 1e-9)


def takes_new_sizes_without_a_new_trace():
    module, rows = models.build("gpt2")[0], torch.export.Dim("rows", max=4)
    shapes = dict.fromkeys(("input_ids", "labels"), {0: 4 * rows})  # noqa: RUF024
    graph = sp.from_torch(module, (), models.tokens(37, 8), dynamic_shapes=shapes)
    sharded = sp.to_torch(random_plan(graph, h100(4), 0, mesh=(2, 2)), module)
    with mock.patch("torch.export.export", side_effect=AssertionError("traced again")):
        for size in (8, 12):
            assert_trains_alike(sharded, module, models.tokens(37, size), 2e-4, steps=1)


def adds_two_parameters():
    """Both get the same gradient, which must not be the same memory."""
    module = Around(lambda self, a, b: ((a + b) @ (self.other + self.another)).square().mean())
    module.other, x = nn.Parameter(torch.ones(8, 8)), torch.randn(8, 8).double()
    module.another = nn.Parameter(torch.eye(8))
    pins = {"add_1": [[1, 1], [1, 1]]}
    plan = sp.plan(sp.from_torch(module.double(), x), h100(4), mesh=(4,), zero=0, pins=pins)
    dist.broadcast(x, 0)
    sharded = sp.to_torch(plan, module)
    for _ in range(2):
        sp.forward_backward(sharded, x)
    once = sp.to_torch(plan, module)
    once(x).backward()
    assert sharded.other.grad.to_local().data_ptr() != sharded.another.grad.to_local().data_ptr()
    assert_close(sharded.other.grad, 2 * whole(once.other.grad), 1e-9, "the gradient")
    with pytest.raises(sp.ShardplanError, match="and not first alone"):
        sharded.first(x)
