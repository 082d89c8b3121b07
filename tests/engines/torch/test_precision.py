"""In mixed precision, an applied plan is as close to float32 as `torch.autocast` is."""

from functools import cache

import pytest

import shardplan as sp
from shardplan.graph.rewrites.mixed_precision import in_compute_type
from tests.engines.plans import random_plan
from tests.models import h100

pytestmark = pytest.mark.engine

MODULES = ["timesteps", "whole timesteps", "learned frequencies", "diffusion block", "rotary"]
MODULES += ["rotary between positions", "softmax router", "sigmoid router", "variance"]
MODULES += ["exact head"]
FORMULAS = ["cast parameter", "saturated sigmoid", "parameter with no cast", "recurrent gate"]
FORMULAS += ["parameter times activation", "looked-up decay", "logsumexp difference"]
FORMULAS += ["two readers", "two readers, mean first", "to", "to with a device", "type", "type_as"]
FORMULAS += ["cast in a submodule", "cast before no_grad", "bias of a step"]
FORMULAS += [f"dtype of a {each}" for each in ("mean", "sum", "cumsum", "log_softmax")]
NARROW = {"bf16-mixed": "bfloat16", "fp16-mixed": "float16", "bf16-autocast": "bfloat16"}
ROUNDING = 1e-6  # float32's own, where autocast narrows nothing


@cache
def traced(name):
    from tests.engines.torch.jobs.precision import build

    module, inputs = build(name)
    return sp.from_torch(module, (), inputs)


def assert_within_twice(errors):
    for what, (ours, autocast) in errors.items():
        assert ours <= 2 * autocast + ROUNDING, (what, errors)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.sample(0, 1, 2, *range(4, 10), 26)
def test_outputs_and_gradients_are_within_twice_autocasts_error(job, name, precision):
    plan = random_plan(traced(name), h100(4), 0, mesh=(2, 2), precision=precision, target="torch")
    assert plan.collectives
    assert NARROW[precision] in {each["dtype"] for each in plan.tensors.values()}
    assert_within_twice(job.run("precision.errors", name, plan, NARROW[precision])[0])


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.sample(*range(0, 20, 2))
def test_what_autocast_runs_in_float32_is_not_rounded(job, name):
    plan = random_plan(traced(name), h100(4), 0, mesh=(2, 2), precision="bf16", target="torch")
    if "cumsum" not in name:  # which magnifies errors, so that its product is float32 too
        assert plan.tensors["linear"]["dtype"] == "bfloat16"
    assert_within_twice(job.run("precision.errors", name, plan, "bfloat16")[0])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe", "gpt2", "vit"])
def test_a_transformers_casts_and_parameters_leave_its_stream_narrow(engine, model_type):
    torch, transformers = engine("torch"), engine("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes)
    with torch.device("meta"):
        module, ids = transformers.AutoModel.from_config(config), torch.zeros(2, 16).long()
        graph = sp.from_torch(module, torch.zeros(2, 3, 224, 224) if model_type == "vit" else ids)
    norms = [each for each in in_compute_type(graph, "bfloat16").nodes if "Norm" in each.info.type]
    assert {each.info.dtypes[0] for each in norms} == {"bfloat16"}


def test_a_bfloat16_module_keeps_its_float32_timesteps(job):
    from tests.engines.torch.jobs.precision import build, with_narrow_weights

    module, inputs = build("timesteps")
    graph = sp.from_torch(with_narrow_weights(module), (), inputs)
    plan = random_plan(graph, h100(4), 0, mesh=(2, 2), precision="bf16-mixed")
    assert_within_twice(job.run("precision.errors", "timesteps", plan, "bfloat16", True)[0])


@pytest.mark.parametrize("name", ["diffusion block", "softmax router", "recurrent gate"])
def test_float32_tensors_travel_at_the_bytes_that_the_plan_lists(fake_ranks, engine, name):
    from tests.engines.torch.jobs.measuring import Collectives, listed
    from tests.engines.torch.jobs.precision import build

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
    from tests.engines.torch.jobs.precision import build

    torch = engine("torch")
    marked = {"exact head": "head", "variance": "add", "to": "sub", "dtype of a mean": "add"}
    for name, operator in marked.items():
        module, inputs = build(name)
        torch.export.save(torch.export.export(module, (), inputs), tmp_path / "model.pt2")
        sp.load(tmp_path / "model.pt2").save(tmp_path / "graph.json")
        plan = sp.plan(sp.load(tmp_path / "graph.json"), h100(1), precision="bf16-mixed")
        assert plan.tensors[operator]["dtype"] == "float32"
