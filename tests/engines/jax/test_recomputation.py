"""Layers that run again in the backward pass: the same numbers, in less memory."""

import pytest

from tests.engines.jax.test_collectives import (
    assert_as_listed,
    listed,
    statistics_repeated,
    total,
)

pytestmark = pytest.mark.engine

LLAMA = {"width": 1024, "heads": 8, "kv_heads": 4, "hidden": 4096, "vocabulary": 1024}
LLAMA |= {"batch": 16, "length": 1024, "layers": 3, "scanned": False}
RECIPE = {"dp": 2, "tp": 4, "zero": 3}


@pytest.mark.parametrize(
    ("model", "mode"),
    [*(("llama", mode) for mode in ("selective", "full", "mixed")), ("gpt2", "full")],
)
@pytest.mark.sample(0)
def test_it_trains_as_one_device_does(on_8_devices, model, mode):
    on_8_devices("training.follows_one_device", model, mode, mesh=(2, 4))


@pytest.mark.parametrize(
    ("how", "asked"),
    [
        ("solved", RECIPE | {"recompute": "selective"}),
        ("solved", RECIPE | {"recompute": "full"}),
        ("partly", RECIPE),
        ("selective", {"mesh": (2, 4)}),
        ("full", {"mesh": (2, 4)}),
    ],
)
@pytest.mark.sample(0, 1)
def test_xla_issues_the_plans_collectives(on_8_devices, how, asked):
    sizes = LLAMA if how == "partly" else LLAMA | {"layers": 1}
    issued, plan = on_8_devices("compiled.in_a_training_step", "llama", sizes, how, **asked)
    assert plan.recomputed
    assert_as_listed(issued, plan, statistics_repeated(plan))
    assert total(issued) == pytest.approx(total(listed(plan)), rel=0.05)


@pytest.mark.sample()
def test_xla_keeps_less(on_8_devices):
    none, selective, full = (
        on_8_devices("compiled.temporary_bytes", "llama", LLAMA, "solved", **RECIPE, recompute=mode)
        for mode in ("none", "selective", "full")
    )
    assert selective < 0.8 * none and full < 0.8 * selective
