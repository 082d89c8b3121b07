"""Layers that run again in the backward pass: the same numbers, in less memory."""

import pytest

import shardplan as sp
from tests.engines.plans import partly_recomputed, recomputing, solved
from tests.engines.torch.test_measured import GPT2, LLAMA, language_model
from tests.engines.torch.test_training import TOLERANCES, traced
from tests.models import h100, saved

pytestmark = pytest.mark.engine

MODES = ("selective", "full", "mixed")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["deep", "gpt2", "resnet"])
@pytest.mark.sample(2)
def test_it_trains_as_one_device_does(job, name, mode):
    plan = recomputing(traced(name), h100(4), mode, MODES.index(mode), mesh=(2, 2), target="torch")
    job.run("training.compare", name, plan, TOLERANCES.get(name, TOLERANCES["llama"]))


@pytest.mark.sample()
def test_a_padding_mask_serves_again(job):
    plan = recomputing(traced("padded"), h100(4), "full", 0, mesh=(2, 2), target="torch")
    job.run("training.compare", "padded", plan, TOLERANCES["llama"])


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("source", ["traced", "config"])
@pytest.mark.sample()
def test_dropout_draws_the_same_masks_again(job, tmp_path, source, mode):
    from tests.engines.torch.jobs import models

    if source == "config":  # whose plan has no dropout of its own
        graph = sp.load(saved(tmp_path, models.GPT2), batch=4, seq=8)
    else:
        graph = sp.from_torch(models.language_model(models.GPT2), (), models.tokens(37))
    plan = recomputing(graph, h100(4), mode, 0, mesh=(2, 2), target="torch", precision="fp32")
    job.run("features.recomputes_as_if_it_had_kept", plan)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.sample(0)
def test_collectives_and_peak_memory(fake_ranks, tmp_path, name, mode):
    """With so small a vocabulary, the layers' activations are most of the memory."""
    from tests.engines.torch.jobs.measuring import listed, measured

    config = {"llama": LLAMA | {"num_hidden_layers": 4}, "gpt2": GPT2 | {"n_layer": 4}}[name]
    module, graph = language_model(tmp_path, config | {"vocab_size": 1024}, 16, 1024)
    request = {"dp": 2, "tp": 4, "zero": 3 if name == "llama" else None, "target": "torch"}
    if mode == "mixed":
        plan = partly_recomputed(graph, h100(8), **request)
        assert plan.recomputed and (
            len(plan.recomputed) < 4 or len({*plan.recomputed.values()}) > 1
        )
    else:
        plan = solved(graph, h100(8), recompute=mode, **request)
    keeping = solved(graph, h100(8), recompute="none", **request)
    fake_ranks(8)
    collectives, peak_bytes = measured(plan, module)
    assert collectives == listed(plan)
    assert plan.peak_memory_bytes == pytest.approx(peak_bytes, rel=0.1)
    assert peak_bytes < 0.95 * keeping.peak_memory_bytes


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.sample(0)
def test_a_random_plans_collectives(fake_ranks, tmp_path, mode):
    from tests.engines.torch.jobs.measuring import listed, measured

    module, graph = language_model(tmp_path, LLAMA, 8, 1024)
    plan = recomputing(graph, h100(8), mode, 1, mesh=(2, 4), target="torch")
    fake_ranks(8)
    assert measured(plan, module)[0] == listed(plan)
