"""What each rank runs to compare a sharded module with the plain one."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import shardplan as sp
from tests.engines.torch.jobs import models
from tests.importers.torch.torch_expressions import line


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def tensors(output):
    return list(output.values()) if isinstance(output, dict) else [output]


def loss_of(output):
    """The model's own, or one that gives every element another gradient."""
    first = whole(tensors(output)[0])
    return (first * torch.linspace(-1, 2, first.numel()).view(first.shape)).sum()


def assert_close(ours, theirs, tolerance, what):
    """Relative to the largest element, since some gradients are sums that cancel."""
    floor = tolerance * max(1e-3, float(theirs.detach().double().abs().max()))
    torch.testing.assert_close(
        whole(ours).double(),
        theirs.double(),
        rtol=tolerance,
        atol=floor,
        msg=lambda text: f"{what}: {text}",
    )


def parts_of(inputs, count):
    if count == 1:
        return [inputs]
    return [{name: x.chunk(count)[at] for name, x in inputs.items()} for at in range(count)]


def assert_trains_alike(sharded, module, inputs, tolerance, steps=3, micro_batches=1):
    pair = (sharded, module)
    assert list(sharded.state_dict()) == list(module.state_dict())
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-2, eps=1e-3) for each in pair]
    for step in range(steps):
        for part in parts_of(inputs, micro_batches):
            outputs = [each(**part) for each in pair]
            for ours, theirs in zip(*map(tensors, outputs), strict=True):
                assert isinstance(ours, DTensor)
                assert_close(ours, theirs, tolerance, f"an output of step {step}")
            for output in outputs:
                loss_of(output).backward()
        for (name, ours), theirs in zip(
            sharded.named_parameters(), module.parameters(), strict=True
        ):
            assert_close(ours.grad, theirs.grad, tolerance, f"the gradient of {name}, step {step}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, theirs in module.state_dict().items():
        assert_close(sharded.state_dict()[name], theirs, tolerance, name)


def compare(name, plan, tolerance):
    module, inputs = models.build(name)
    assert_trains_alike(sp.to_torch(plan, module), module, inputs, tolerance)


def compare_in_micro_batches(name, plan, tolerance):
    module, inputs = models.build(name)
    sharded = sp.to_torch(plan, module)
    assert_trains_alike(sharded, module, inputs, tolerance, micro_batches=plan.micro_batches)
    with pytest.raises(sp.ShardplanError, match=f"takes one of {plan.micro_batches} micro-batches"):
        sharded(**inputs)


def compare_adapters(name, plan, tolerance, settings):
    """PEFT starts one half at zero, which would leave the other with no gradient."""
    import peft

    module, inputs = models.build(name)
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=name == "gpt2", **settings)
    module = peft.get_peft_model(module, config)
    sharded = sp.to_torch(plan, module)
    for each in (sharded, module):
        loss_of(each(**inputs)).backward()
    for (name, ours), theirs in zip(sharded.named_parameters(), module.parameters(), strict=True):
        if "lora_" in name:
            assert theirs.grad.any()
            assert_close(ours.grad, theirs.grad, tolerance, f"the gradient of {name}")
        else:
            assert ours.grad is None


def line_with_gradients(expression):
    module, inputs = line(torch, expression)
    floats = {name: x.double().requires_grad_() for name, x in inputs.items() if name != "i"}
    return module, inputs | floats


def compare_line(expression, plans):
    module, inputs = line_with_gradients(expression)
    floats = [x for x in inputs.values() if x.requires_grad]

    def results(module):
        output = module(**inputs)
        return output, *torch.autograd.grad(loss_of(output), floats, allow_unused=True)

    expected = results(module)
    for plan in plans:
        found = results(sp.to_torch(plan, module))
        for name, ours, theirs in zip(["the output", *inputs], found, expected, strict=False):
            if theirs is not None and (ours is not None or theirs.any()):
                assert_close(ours, theirs, 1e-6, name)


def compare_with_hub_kernels(plan, tolerance):
    module, inputs = models.build("llama")
    sharded = sp.to_torch(plan, models.with_hub_kernels(models.build("llama")[0]))
    assert_trains_alike(sharded.train(), module, inputs, tolerance)
