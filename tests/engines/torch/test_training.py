"""Four gloo ranks against one device: outputs, every gradient, and the weights after training."""

from functools import cache

import pytest

import shardplan as sp
from tests.engines.plans import random_plan, tight_plan
from tests.models import h100, saved

pytestmark = pytest.mark.engine

# transformers takes norms, rotations and losses in float32, whatever the model's type.
TOLERANCES = {"mlp": 1e-10, "attention": 1e-10, "resnet": 1e-8, "llama": 2e-4, "gpt2": 2e-4}
MESHES = ((2, 2), (4,), (2, 2), (1, 2, 2))


@cache
def traced(name):
    from tests.engines.torch.jobs.models import build

    module, inputs = build(name)
    return sp.from_torch(module, (), inputs)


@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.sample(0, 2, 3)
def test_a_solved_plan(job, name):
    """Links so quick, and devices so slow, that even a small model is worth splitting."""
    plan = sp.plan(traced(name), slow_devices(), target="torch")
    assert plan.collectives
    job.run("training.compare", name, plan, TOLERANCES[name])


def slow_devices():
    from dataclasses import replace

    cluster = h100(4)
    device = replace(cluster.device, flops_per_second=1e8, memory_bytes_per_second=1e7)
    return replace(cluster, device=device)


@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.sample(0)
def test_a_plan_under_tight_memory(job, name):
    recompute = "none" if name == "resnet" else None  # whose search would take minutes
    request = {"mesh": (2, 2), "gap": "50%", "recompute": recompute, "target": "torch"}
    plan = tight_plan(traced(name), h100(4), **request)
    job.run("training.compare", name, plan, TOLERANCES[name])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.sample(0, 7, 28)
def test_a_random_plan(job, name, seed):
    request = {"target": "torch" if seed % 2 else None, "allow_uneven": seed % 4 == 1}
    plan = random_plan(traced(name), h100(4), seed, mesh=MESHES[seed % 4], **request)
    job.run("training.compare", name, plan, TOLERANCES[name])


@pytest.mark.sample()
def test_a_padding_mask_is_kept(job):
    plan = random_plan(traced("padded"), h100(4), 0, mesh=(2, 2), target="torch")
    job.run("training.compare", "padded", plan, TOLERANCES["llama"])


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2", "qwen3", "mistral", "gemma2"])
@pytest.mark.sample(0)
def test_a_plan_from_a_config(job, name, tmp_path):
    from tests.engines.torch.jobs.models import CONFIGS

    graph = sp.load(saved(tmp_path, CONFIGS[name]), batch=4, seq=8)
    types = dict.fromkeys(("weights", "compute", "gradients"), "float64")
    plan = random_plan(graph, h100(4), 0, mesh=(2, 2), target="torch", **types)
    job.run("training.compare", name, plan, TOLERANCES["llama"])


def test_a_model_with_hub_kernels_is_traced_and_run_as_its_classes_define_it(job):
    from tests.engines.torch.jobs.models import build, with_hub_kernels

    module, inputs = build("llama")
    graph = sp.from_torch(with_hub_kernels(module), (), inputs)
    assert [node.info for node in graph.nodes] == [node.info for node in traced("llama").nodes]
    with pytest.raises(RuntimeError, match="a hub kernel ran"):  # the module still has them
        module(**inputs)
    plan = sp.plan(graph, slow_devices(), target="torch")
    job.run("training.compare_with_hub_kernels", plan, TOLERANCES["llama"])
