"""Dropout, checkpoints, data loading, precision and first values, on four gloo ranks."""

import numpy as np
import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.engines.torch.test_training import traced
from tests.models import h100, saved

pytestmark = pytest.mark.engine

DATA_PARALLEL = {"mesh": (4,), "pins": {"0": [[4, 1], [1, 1]], "2": [[4, 1], [1, 1]]}}


def test_dropout_repeats_with_the_work_and_differs_between_shards(job, engine):
    from tests.engines.torch.jobs.features import Dropped

    graph = sp.from_torch(Dropped(), engine("torch").ones(64, 64))
    pins = {"drop": [["dp", 1]], "mul": [["dp", 1], [1]]}
    plan = sp.plan(graph, h100(4), mesh="dp=2,tp=2", pins=pins, target="torch")
    masks = np.array(job.run("features.dropout_masks", plan)) > 0
    assert masks.shape == (4, 2, 32, 64) and masks.mean() == pytest.approx(0.75, abs=0.02)
    assert (masks[0] == masks[1]).all() and (masks[2] == masks[3]).all()
    for other in (masks[2, 0], masks[0, 1]):
        assert (masks[0, 0] == other).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.04)


def test_a_configs_plan_runs_the_models_dropout_and_its_logits_alone(job, tmp_path):
    from tests.engines.torch.jobs.models import GPT2

    graph = sp.load(saved(tmp_path, GPT2), batch=4, seq=8)
    plan = random_plan(graph, h100(4), 1, mesh=(2, 2), target="torch", precision="fp32")
    (first, second), *others = job.run("features.with_dropout_that_the_plan_lacks", plan)
    assert first != second and others == [[first, second]] * 3


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.sample(0)
def test_a_checkpoint_of_one_plan_resumes_under_another(job, name, tmp_path):
    first, second = (random_plan(traced(name), h100(4), 7, mesh=mesh) for mesh in [(2, 2), (4,)])
    job.run("features.resume", name, first, second, str(tmp_path))


def test_a_rank_may_load_only_its_share(job):
    plan = sp.plan(traced("llama"), h100(4), mesh=(2, 2), pins={"input_ids": [2, 2]})
    assert plan.share("input_ids", 1) == (slice(0, 2), slice(4, 8))
    assert job.run("features.from_shares", "llama", plan)[0]["input_ids"] == (2, 4)


def test_mixed_precision_computes_narrow_and_updates_wide(job):
    plan = random_plan(traced("mlp"), h100(4), 0, mesh=(2, 2), precision="bf16-mixed")
    assert job.run("features.in_mixed_precision", plan)[0] == ("torch.bfloat16", "torch.float32")


def test_zero_2_gathers_once_a_step(job):
    plan = sp.plan(traced("mlp"), h100(4), zero=2, target="torch", **DATA_PARALLEL)
    assert job.run("features.gathers_in_two_micro_batches", plan) == [3] * 4  # two share a bucket


def test_a_dynamic_batch_runs_at_each_size(job, engine):
    from tests.engines.torch.jobs.models import build

    torch, (module, inputs) = engine("torch"), build("mlp")
    batch = 4 * torch.export.Dim("batch", min=2, max=4)
    graph = sp.from_torch(module, (), inputs, dynamic_shapes={"input": {0: batch}})
    job.run("features.at_sizes", sp.plan(graph, h100(4), target="torch", **DATA_PARALLEL), [8, 12])


def test_a_meta_module_gets_its_own_initialisers_values(job, tmp_path):
    from tests.engines.torch.jobs.models import CONFIGS, language_model

    config = CONFIGS["qwen2"] | {"hidden_size": 128}
    graph = sp.load(saved(tmp_path, config), batch=4, seq=8)
    plan = sp.plan(graph, h100(4), mesh=(2, 2), pins={"lm_head.weight": [2, 1]}, zero=0)
    ours, *others = job.run("features.materialised", plan)
    plain = language_model(config)
    for name, theirs in [*plain.named_parameters(), *plain.named_buffers()]:
        assert all(np.array_equal(ours[name], each[name]) for each in others)
        if theirs.dim() == 1:
            np.testing.assert_allclose(ours[name], theirs.detach(), rtol=1e-6)
        else:
            assert ours[name].std() == pytest.approx(theirs.std().item(), rel=0.06)
            assert len(np.unique(ours[name], axis=0)) == len(theirs)
    assert not ours["model.embed_tokens.weight"][config["pad_token_id"]].any()


def test_every_rank_starts_from_the_first_ranks_weights(job, engine):
    from tests.engines.torch.jobs.models import mlp

    found = job.run("features.first_ranks_weights", sp.plan(traced("mlp"), h100(4), zero=3))
    engine("torch").manual_seed(0)
    np.testing.assert_array_equal(found, [mlp()[0].weight.detach()] * 4)


def test_ranks_with_different_plans_all_say_so(job):
    plans = [sp.plan(traced("mlp"), h100(4), zero=zero, **DATA_PARALLEL) for zero in (0, 3)]
    for message in job.run("features.with_plans_by_rank", plans):
        assert "the ranks hold different plans" in message


@pytest.mark.parametrize(
    "habit",
    [
        "writes_inside_regions",
        "writes_to_an_input",
        "leaves_an_idle_head_alone",
        "changes_attributes_and_hooks",
        "reads_and_writes_weights_between_calls",
        "recomputes_with_the_same_dropout",
        "normalises_a_large_mean",
        "labels_as_trainers_give_them",
        "serves_in_inference_mode",
        "rotates_by_complex_numbers",
        "scatters_by_a_mask_and_counts",
        "takes_new_sizes_without_a_new_trace",
        "adds_two_parameters",
    ],
)
@pytest.mark.sample(0, 4, 8, 10, 11, 13)
def test_a_habit_of_real_code(job, habit):
    job.run(f"habits.{habit}")


def test_a_configs_loss_may_be_over_the_items_in_a_batch(job, tmp_path):
    from tests.engines.torch.jobs.models import CONFIGS

    graph = sp.load(saved(tmp_path, CONFIGS["gpt2"]), batch=4, seq=8)
    plan = random_plan(graph, h100(4), 2, mesh=(2, 2), precision="fp32")
    job.run("habits.a_loss_over_the_items_in_a_batch", plan)
