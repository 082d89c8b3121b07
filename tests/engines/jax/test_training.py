"""On 8 host devices, a function under a plan computes what it does on one."""

import pytest

pytestmark = pytest.mark.engine

MODELS = ["mlp", "attention", "llama", "gpt2"]
MESHES = [(2, 4), (2, 2, 2), (4, 2)]


@pytest.mark.parametrize("how", ["solved", "tight"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sample(0, 3, 4, 7)
def test_a_solved_plan_trains_as_one_device_does(on_8_devices, model, how):
    # On its own the solver leaves so small a model whole.
    request = {"zero": 1} if how == "solved" else {}
    plan = on_8_devices("training.follows_one_device", model, how, mesh=(2, 4), **request)
    assert plan.collectives


@pytest.mark.parametrize(
    ("model", "seed"), [*((model, 0) for model in MODELS), ("mlp", 1), ("attention", 1)]
)
@pytest.mark.sample(0, 4)
def test_a_random_plan_trains_as_one_device_does(on_8_devices, model, seed):
    plan = on_8_devices("training.follows_one_device", model, seed, mesh=MESHES[seed])
    assert len({each["kind"] for each in plan.collectives}) >= 3


def test_every_step_between_two_layouts_leaves_each_device_its_share(on_8_devices):
    kinds = on_8_devices("steps.reach_their_targets")
    assert kinds == {
        *("slice", "all_gather", "reduce_scatter", "all_reduce", "permute", "zero_fill"),
        *("all_to_all", "unequal all_to_all", "uneven"),
    }


@pytest.mark.parametrize(
    ("model", "asked"),
    [("mlp", {"dp": 8, "zero": 1}), ("llama", {"dp": 2, "tp": 4})],
)
@pytest.mark.sample(0)
def test_micro_batches_add_up_to_the_whole_batchs_gradient(on_8_devices, model, asked):
    on_8_devices("training.accumulates_as_one_device_does", model, **asked)


def test_jaxs_own_attention_keeps_no_scores(on_8_devices):
    splits = [[2, 2, 2, 1], [2, 2, 1, 1], [2, 2, 1, 1]]  # the batch, the heads and the queries
    assert on_8_devices("uses.keeps_no_scores", splits) < 2048 * 2048 // 8
