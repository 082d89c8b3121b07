"""Plans against the graphs that MindSpore compiles from them."""

import pytest

pytestmark = pytest.mark.engine

MESHES = {8: [(2, 4), (2, 2, 2)], 32: [(4, 8), (2, 4, 4)]}


def assert_trains_as_listed(outcome):
    """The collectives have the same directions, kinds, ranks and bytes."""
    assert outcome["compiled"] == outcome["listed"]
    assert any(phase == "backward" for phase, *_ in outcome["compiled"])
    assert outcome["parameter_pieces"] == outcome["planned_pieces"]
    assert outcome["shards"] == outcome["planned_shards"]
    assert outcome["gradient_divisor"] == outcome["output_copies"]


@pytest.mark.parametrize("how", ["solved", "tight", "random"])
@pytest.mark.parametrize(("seed", "net"), list(enumerate(["mlp", "attention", "transformer"])))
@pytest.mark.parametrize("devices", [8, 32])
@pytest.mark.sample(0, 2, 11)
def test_collectives_are_the_plans(mindspore, devices, seed, net, how):
    mesh = None if how == "solved" else MESHES[devices][how == "random" and net != "transformer"]
    outcome = mindspore(devices)("apply", net, seed if how == "random" else how, mesh=mesh)
    assert_trains_as_listed(outcome)


@pytest.mark.parametrize("net", ["dropout", "vision", "assorted", "half precision"])
@pytest.mark.sample(3)
def test_other_layers_compile_as_planned(mindspore, net):
    assert_trains_as_listed(mindspore(8)("apply", net, 2, mesh=(4, 2)))


def test_inference_compiles_as_planned(mindspore):
    outcome = mindspore(8)("apply", "attention", 3, mesh=(2, 4), inference=True)
    assert outcome["compiled"] == outcome["listed"] != []


@pytest.mark.parametrize("net", ["layer", "language", "vision", "assorted"])
@pytest.mark.sample(0)
def test_the_net_computes_what_it_did(mindspore, net):
    assert max(mindspore()("results", net)) < 1e-5


def test_lazy_weights_stay_unmade_and_auto_parallel_takes_the_net(mindspore):
    unmade, outcome = mindspore(8)("apply_lazily")
    assert unmade
    assert outcome["compiled"] == outcome["listed"]


def test_a_plan_with_no_target_compiles_with_a_warning(mindspore):
    warnings, outcome = mindspore(8)("apply_untargeted")
    assert any("not made with target='mindspore'" in each for each in warnings)
    assert outcome["parameter_pieces"] == outcome["planned_pieces"]


def test_a_plan_of_a_hand_built_graph_applies(mindspore):
    warnings, outcome = mindspore(8)("apply_hand_built", False)
    assert not warnings
    assert_trains_as_listed(outcome)


def test_a_parameter_that_only_the_plan_trains_is_named(mindspore):
    (warning,), _ = mindspore(8)("apply_hand_built", True)
    assert "only one of the net and the plan trains up," in warning


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("devices", "the plan is for 16 devices, but MindSpore has 8"),
        ("widths", "parameter up.weight has shape (512, 128), but (1024, 256) in the plan"),
        ("names", "the plan has a parameter up.weight, which the model lacks"),
        ("operators", "is GeLU in the plan, but the model has ReLU in Default/ReLU-op"),
        ("precision", "parameter up.weight is float32, but bfloat16 in the plan"),
        ("layouts", "Default/up-Dense/MatMul-op"),
        ("stopped", "Stopped calls stop_gradient"),
        ("state", "can't shard this AssignAdd, which changes a tensor in place"),
    ],
)
def test_a_refused_net_is_untouched(mindspore, case, message):
    error, untouched = mindspore(8)("refusal", case)
    assert message in error
    assert untouched


def test_other_shapes_and_modes_are_refused_as_the_net_compiles(mindspore):
    error = mindspore(8)("compile_refusal", (8, 64, 256))
    assert "input x has shape (8, 64, 256), but (4, 64, 256) in the plan" in error
    other = {"parallel_mode": "data_parallel", "dataset_strategy": "data_parallel"}
    assert "8 in data_parallel mode" in mindspore(8)("compile_refusal", (4, 64, 256), **other)


@pytest.mark.parametrize(
    ("net", "pins"),
    [
        ("layer", {"*up-Dense/MatMul*": [[2, 1, 1], [4, 1]], "*Softmax*": [[2, 4, 1, 1]]}),
        ("tagger", {"*Divs*": [[8, 1, 1]]}),
    ],
)
@pytest.mark.sample(0)
def test_a_file_gives_the_plans_collectives(mindspore, fresh, tmp_path, net, pins):
    request = {"mesh": (2, 4), "zero": 0, "pins": pins}
    mindspore(8)("write_file", net, "solved", str(tmp_path), True, **request)
    assert_trains_as_listed(fresh(8)("load_file", net, str(tmp_path)))


def test_a_file_lays_out_the_primitives_that_were_merged(mindspore, fresh, tmp_path):
    """The norm's mean takes only counts, so its axes are pinned in the order that those imply."""
    pins = {"*norm*Mul*": [["x", "y", 1], [1]], "*Merged/MatMul-op0": [[2, 1, 4], [1, 4]]}
    request = {"mesh": {"x": 2, "y": 4}, "zero": 0, "pins": pins}
    mindspore(8)("write_file", "merged", "solved", str(tmp_path), True, **request)
    outcome = fresh(8)("load_file", "merged", str(tmp_path))
    assert outcome["compiled"] == outcome["listed"] != []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.sample(0)
def test_a_file_gives_each_operator_its_own_strategy(mindspore, fresh, tmp_path, training):
    """Between operators, MindSpore takes its own route where a plan's has several steps."""
    mindspore(8)("write_file", "attention", 0, str(tmp_path), training, mesh=(2, 4), zero=0)
    outcome = fresh(8)("load_file", "attention", str(tmp_path))
    assert outcome["shards"] == outcome["planned_shards"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.sample(0)
def test_a_file_that_mindspore_saved_pins_every_operator(fresh, tmp_path, training):
    found = fresh(8)("price_saved_file", str(tmp_path), training)
    assert all(pinned for *_, pinned in found)
    matmuls, activations = ([x[1] for x in found if x[0] == type] for type in ("MatMul", "ReLU"))
    assert matmuls == [[[4, 2, 1], [1, 1]], [[2, 1, 4], [1, 4]]]  # 8 pieces of 4 sequences' rows
    assert activations == [[[4, 1, 1]], [[2, 1, 4]], [[1, 8, 1]]]
