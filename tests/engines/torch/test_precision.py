"""In mixed precision, an applied plan is as close to float32 as `torch.autocast` is."""

from functools import cache

import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.models import h100

pytestmark = pytest.mark.engine

MODULES = ["timesteps", "whole timesteps", "learned frequencies", "diffusion block", "rotary"]
MODULES += ["rotary between positions", "softmax router", "sigmoid router", "variance"]
MODULES += ["exact head"]
NARROW = {"bf16-mixed": "bfloat16", "fp16-mixed": "float16", "bf16-autocast": "bfloat16"}
ROUNDING = 1e-6  # float32's own, where autocast narrows nothing


@cache
def traced(name):
    from tests.engines.torch.precision import build

    module, inputs = build(name)
    return sp.from_torch(module, (), inputs)


def assert_within_twice(errors):
    for what, (ours, autocast) in errors.items():
        assert ours <= 2 * autocast + ROUNDING, (what, errors)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.sample(*range(10), 13, 26)
def test_outputs_and_gradients_are_within_twice_autocasts_error(job, name, precision):
    plan = random_plan(traced(name), h100(4), 0, mesh=(2, 2), precision=precision, target="torch")
    assert plan.collectives
    assert NARROW[precision] in {each["dtype"] for each in plan.tensors.values()}
    assert_within_twice(job.run("precision.errors", name, plan, NARROW[precision])[0])


def test_a_bfloat16_module_keeps_its_float32_timesteps(job):
    from tests.engines.torch.precision import build, with_narrow_weights

    module, inputs = build("timesteps")
    graph = sp.from_torch(with_narrow_weights(module), (), inputs)
    plan = random_plan(graph, h100(4), 0, mesh=(2, 2), precision="bf16-mixed")
    assert_within_twice(job.run("precision.errors", "timesteps", plan, "bfloat16", True)[0])


@pytest.mark.parametrize("name", ["diffusion block", "softmax router"])
def test_float32_tensors_travel_at_the_bytes_that_the_plan_lists(fake_ranks, engine, name):
    from tests.engines.torch.measuring import Collectives, listed
    from tests.engines.torch.precision import build

    plan = random_plan(traced(name), h100(4), 1, mesh=(2, 2), precision="bf16", target="torch")
    sent = {plan.tensors[each["tensor"]]["dtype"] for each in plan.collectives}
    assert {"float32", "bfloat16"} <= sent
    fake_ranks(4)
    module, inputs = build(name)
    with engine("torch._subclasses").FakeTensorMode(allow_non_fake_inputs=True):
        sharded = sp.to_torch(plan, module)
        with Collectives() as seen:
            sharded(**inputs).to_local().sum().backward()
    assert seen.counts == listed(plan)


def test_a_saved_program_and_a_graph_file_keep_what_the_module_asked_for(engine, tmp_path):
    from tests.engines.torch.precision import build

    torch = engine("torch")
    for name, operator in [("exact head", "head"), ("variance", "add")]:
        module, inputs = build(name)
        torch.export.save(torch.export.export(module, (), inputs), tmp_path / "model.pt2")
        sp.load(tmp_path / "model.pt2").save(tmp_path / "graph.json")
        plan = sp.plan(sp.load(tmp_path / "graph.json"), h100(1), precision="bf16-mixed")
        assert plan.tensors[operator]["dtype"] == "float32"
