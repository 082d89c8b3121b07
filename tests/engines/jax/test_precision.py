"""In mixed precision, a function under a plan is as close to float32 as autocast would be."""

import pytest

from tests.engines.jax.test_collectives import assert_as_listed

pytestmark = pytest.mark.engine

FUNCTIONS = ["diffusion block", "rotary", "rotary between positions", "router", "exact head"]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("states_its_types", [False, True])
@pytest.mark.sample(0, 3, 5)
def test_outputs_and_gradients_are_within_twice_autocasts_error(
    on_8_devices, name, states_its_types
):
    errors = on_8_devices("precision.errors", name, 0, states_its_types)
    for what, (ours, autocast) in errors.items():
        assert ours <= 2 * autocast, (what, errors)


@pytest.mark.parametrize("name", ["recurrent gate", "decay", "logsumexp difference"])
def test_parameters_and_autocasts_float32_operators_need_no_cast(on_8_devices, name):
    errors = on_8_devices("precision.errors", name, 0)
    for what, (ours, autocast) in errors.items():
        assert ours <= 2 * autocast, (what, errors)


@pytest.mark.parametrize("name", ["diffusion block", "exact head"])
@pytest.mark.sample(0)
def test_float32_tensors_travel_at_the_bytes_that_the_plan_lists(on_8_devices, name):
    issued, plan = on_8_devices("precision.collectives", name, 0)
    sent = {plan.tensors[each["tensor"]]["dtype"] for each in plan.collectives}
    assert {"float32", "bfloat16"} <= sent
    assert_as_listed(issued, plan)
