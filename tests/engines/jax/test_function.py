"""`to_jax` and `export --to jax`, as a user meets them."""

import sys

import pytest

import shardplan as sp
from tests.models import chain, h100


@pytest.mark.engine
@pytest.mark.parametrize(
    "use",
    [
        "works_without_jit_and_for_any_argument",
        "gives_each_gradient_whatever_was_asked_before",
        "works_under_the_callers_mesh",
        "runs_an_inference_plan_on_some_devices",
        "passes_flags_and_keys",
        "takes_python_numbers_under_jit",
        "runs_one_function_on_two_meshes",
        "ties_one_array_in_two_leaves",
        "casts_and_reads_a_stack_whole",
        "computes_in_the_plans_precision",
        "gathers_weights_again_instead_of_keeping_them",
        "gives_the_shardings_of_any_state",
        "refuses_what_the_plan_was_not_made_for",
        "runs_a_plan_made_without_the_target_or_names_what_it_cannot",
        "runs_the_manuals_training_step",
    ],
)
def test_it(on_8_devices, use):
    """Each makes its assertions where the devices are."""
    on_8_devices(f"uses.{use}")


@pytest.mark.engine
def test_an_exported_module_places_arrays_as_the_plan_does(on_8_devices, command, tmp_path):
    plan = on_8_devices("uses.hostile_plan")
    plan.save(tmp_path / "plan.json")
    status, text, _ = command("export", tmp_path / "plan.json", "--to", "jax")
    assert status == 0
    assert "import shardplan" not in text and "from shardplan" not in text
    on_8_devices("uses.runs_an_exported_module", text, plan)


def test_exporting_needs_no_jax_and_repeats_no_layer(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    plan = sp.plan(chain(12), h100(2), mesh=2, pins={"w.*": [2, 1]}, target="jax")
    plan.save(tmp_path / "plan.json")
    status, text, _ = command("export", tmp_path / "plan.json", "--to", "jax")
    assert status == 0
    assert '**{"w." + str(n) + "": P("x", None) for n in range(0, 12)}' in text
    with pytest.raises(sp.ShardplanError, match=r"to_jax needs jax .*\[jax\]"):
        sp.to_jax(plan, print)


def test_uneven_storage_is_masked_and_not_exported(command, tmp_path):
    graph = chain(1, width=1023)
    sp.plan(graph, h100(2), mesh=2, zero=3).save(tmp_path / "plan.json")
    status, _, errors = command("export", tmp_path / "plan.json", "--to", "jax")
    assert status == 2
    assert "w.0" in errors and "--target jax" in errors
    plan = sp.plan(graph, h100(2), mesh=2, allow_uneven=True, target="jax")
    assert plan.tensors["w.0"]["axes"] == [[], []]
