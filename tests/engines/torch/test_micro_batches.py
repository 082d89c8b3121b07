"""A plan with micro-batches gives a module that takes one at a time."""

import pytest

import shardplan as sp
from tests.engines.plans import random_plan, solved
from tests.engines.torch.test_measured import LLAMA, language_model
from tests.engines.torch.test_training import TOLERANCES, traced
from tests.models import h100, saved

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("mlp", {"dp": 4, "zero": 1}),
        ("attention", {"dp": 1, "tp": 4}),
        ("llama", {"dp": 2, "tp": 2, "recompute": "full"}),
        ("llama", {"dp": 1, "tp": 4}),
        ("gpt2", {"dp": 1, "tp": 2, "cp": 2}),
    ],
)
@pytest.mark.sample(0)
def test_they_train_as_on_one_device(job, name, asked):
    plan = random_plan(traced(name), h100(4), 0, micro_batch=1, target="torch", **asked)
    assert plan.micro_batches > 1
    job.run("training.compare_in_micro_batches", name, plan, TOLERANCES[name])


def test_a_configs_plan_takes_them(job, tmp_path):
    from tests.engines.torch.jobs.models import CONFIGS

    graph = sp.load(saved(tmp_path, CONFIGS["llama"]), batch=4, seq=8)
    types = dict.fromkeys(("weights", "compute", "gradients"), "float64")
    plan = solved(graph, h100(4), dp=2, tp=2, micro_batch=1, target="torch", **types)
    job.run("training.compare_in_micro_batches", "llama", plan, TOLERANCES["llama"])


@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.sample(0)
def test_collectives_and_peak_memory(fake_ranks, tmp_path, zero):
    from tests.engines.torch.jobs.measuring import listed, measured

    module, graph = language_model(tmp_path, LLAMA, 24, 1024)
    plan = solved(graph, h100(8), dp=4, tp=2, micro_batch=2, zero=zero, target="torch")
    fake_ranks(8)
    collectives, peak_bytes = measured(plan, module)
    assert plan.micro_batches == 3 and collectives == listed(plan)
    assert plan.peak_memory_bytes == pytest.approx(peak_bytes, rel=0.1)
