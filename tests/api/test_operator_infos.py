"""Planning `OperatorInfo` objects, pinning their strategies, and reading those back."""

import json

import numpy as np
import pytest

import shardplan as sp
from shardplan.request.profiles import Profile
from tests.models import h100, llama
from tests.operators.examples import EXAMPLES

UP = sp.operator_info("MatMul", [(8192, 4096), (14336, 4096)], transpose_b=True)
ACT = sp.operator_info("ReLU", [(8192, 14336)])
DOWN = sp.operator_info("MatMul", [(8192, 14336), (14336, 4096)])


def by_hand(up="MatMul", act="ReLU", down="MatMul", **attributes):
    graph = sp.Graph()
    x, w = graph.input("x", (8192, 4096)), graph.parameter("w", (14336, 4096))
    hidden = graph.op(act, graph.op(up, x, w, name="up", **attributes), name="act")
    graph.op(down, hidden, graph.parameter("v", (14336, 4096)), name="down")
    return graph


def figures(plan):
    collectives = [each | {"tensor": None} for each in plan.collectives]
    return (
        plan.step_seconds,
        plan.peak_memory_bytes,
        plan.mesh,
        [*plan.operators.values()],
        collectives,
    )


@pytest.mark.parametrize("options", [{}, {"memory": "400MiB"}, {"inference": True}])
def test_a_chain_plans_as_the_graph_built_by_hand(options):
    expected = figures(sp.plan(by_hand(transpose_b=True), h100(16), **options))
    listed = sp.plan([UP, ACT, DOWN], h100(16), **options)
    named = sp.plan({"up": UP, "act": ACT, "down": DOWN}, h100(16), **options)
    assert figures(listed) == figures(named) == expected
    assert figures(sp.plan(by_hand(UP, ACT, DOWN), h100(16), **options)) == expected
    assert [*listed.operators] == ["MatMul0", "ReLU1", "MatMul2"]
    assert [*named.operators] == ["up", "act", "down"]


def test_one_operator_in_inference_takes_the_quickest_strategy_that_it_lists():
    plan = sp.plan(UP, h100(8), inference=True, framework=Profile())  # a list has no power limit
    assert plan.strategy("MatMul0").seconds == UP.strategies(h100(8))[0].seconds
    assert plan.step_seconds == pytest.approx(plan.strategy("MatMul0").seconds, abs=1e-9)
    assert sp.estimate(UP, h100(8), tp=8).strategy("MatMul0").splits == ((1, 1), (8, 1))


def test_ids_and_labels_are_data_and_an_embeddings_table_is_a_parameter():
    lookup = sp.operator_info("Embedding", [(512, 64), (128,)])
    head = sp.operator_info("MatMul", [(128, 64), (64, 512)])
    loss = sp.operator_info("CrossEntropy", [(128, 512), (128,)])
    assert sp.plan([lookup, head, loss], h100(2)).parameter_count == 2 * 512 * 64
    assert sp.plan(sp.operator_info("Gather", lookup.inputs), h100(2)).parameter_count == 512 * 64


def test_a_chain_may_have_dynamic_sizes():
    bounds = {"min_shapes": [(8, 64), None], "max_shapes": [(512, 64), None], "multiple_of": 8}
    info = sp.operator_info("MatMul", [(-1, 64), (64, 64)], **bounds)
    pin = info.strategy(h100(4), [[4, 1], [1, 1]])
    plan = sp.plan([info, info], h100(4), pins={"MatMul1": pin})
    assert plan.strategy("MatMul1") == pin and plan.smallest_step_seconds < plan.step_seconds


def test_the_class_builds_an_operator_as_the_function_does():
    built = sp.OperatorInfo("MatMul", inputs=[(8192, 4096), (14336, 4096)], transpose_b=True)
    assert built == UP and isinstance(built, sp.OperatorInfo)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ([UP, UP], r"MatMul1: .*\(8192, 4096\), but MatMul0 before it gives .*\(8192, 14336\)"),
        ([UP, sp.operator_info("ReLU", ACT.inputs, dtype="fp32")], "float32 .* gives bfloat16"),
        ([], "no operators"),
        ({"up": UP, "act": "ReLU"}, "entry 'act' of the chain is 'ReLU'"),
        ("llama3-8b", "not a Graph or an OperatorInfo"),
        (sp.operator_info("ReLU", [(-1, 8)]), "ReLU0: .*needs bounds"),
    ],
)
def test_a_broken_chain_is_refused(model, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.plan(model, h100(2))


def test_a_graph_holds_an_info_to_its_tensors():
    graph = sp.Graph()
    x, w = graph.input("x", (64, 4096)), graph.parameter("w", (14336, 4096))
    with pytest.raises(sp.ShardplanError, match=r"up: input 0 .*\(8192, 4096\), but x has \(64,"):
        graph.op(UP, x, w, name="up")
    with pytest.raises(sp.ShardplanError, match="2 inputs, not 1"):
        graph.op(UP, x)
    with pytest.raises(sp.ShardplanError, match="give transpose_a to operator_info"):
        graph.op(UP, x, w, transpose_a=True)
    any_rows = sp.operator_info("MatMul", [(-1, 4096), (14336, 4096)], transpose_b=True)
    assert graph.op(any_rows, x, w).shape == (64, 14336)


def pinned(info, cluster, strategy, **options):
    return sp.plan({"it": info}, cluster, pins={"it": strategy}, **options)


@pytest.mark.parametrize(("devices", "mesh"), [(6, None), (16, None), (8, "2x2x2")])
def test_every_strategy_of_a_matmul_is_pinned_and_read_back(devices, mesh):
    info = sp.operator_info("MatMul", [(48, 96), (96, 192)])
    for strategy in info.strategies(h100(devices), mesh):
        back = pinned(info, h100(devices), strategy, mesh=mesh).strategy("it")
        assert (back, back.device_matrix) == (strategy, strategy.device_matrix)
        assert back.tensor_maps == strategy.tensor_maps


@pytest.mark.parametrize("part", range(20))
@pytest.mark.sample(0)
def test_every_strategy_of_every_example_is_pinned_and_read_back(part):
    for info in EXAMPLES[part::20]:
        for strategy in info.strategies(h100(4)):
            assert pinned(info, h100(4), strategy).strategy("it") == strategy, info


@pytest.mark.parametrize("devices", [16, 32, 64])
@pytest.mark.sample(0)
def test_strategies_with_more_axes_than_a_search_tries_are_pinned_and_read_back(devices, tmp_path):
    info = sp.operator_info("BatchMatMul", [(8, 16, 512, 128), (8, 16, 128, 512)])
    listed = info.strategies(h100(devices))
    most = max(sum(size > 1 for size in each.device_matrix) for each in listed)
    finest = [each for each in listed if sum(size > 1 for size in each.device_matrix) == most]
    assert 2**most == devices
    for strategy in finest:
        pinned(info, h100(devices), strategy).save(tmp_path / "plan.json")
        assert sp.Plan.load(tmp_path / "plan.json").strategy("it") == strategy
        forward = pinned(info, h100(devices), strategy, inference=True).step_seconds
        finishing = min(strategy.reduction_seconds, strategy.reduce_scatter_seconds)
        assert strategy.compute_seconds <= forward <= strategy.compute_seconds + finishing + 1e-9


def test_a_strategy_may_split_what_a_search_spares():
    """A search splits the query heads of one KV head only once the KV heads have run out."""
    graph, cluster = sp.Graph(), h100(2)
    shapes = [(1, 8, 16, 32), (1, 2, 16, 32), (1, 2, 16, 32)]
    info = sp.operator_info("Attention", shapes)
    graph.op(info, *(graph.input(name, s) for name, s in zip("qkv", shapes, strict=True)), name="a")
    strategy = info.strategy(cluster, [[1, 2, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]])
    assert sp.plan(graph, cluster, pins={"a": strategy}).strategy("a") == strategy


def test_an_uneven_strategy_is_pinned_once_the_advice_is_followed():
    info = sp.operator_info("MatMul", [(9, 8), (8, 8)])
    strategy = info.strategy(h100(4), [[4, 1], [1, 1]], allow_uneven=True)
    with pytest.raises(sp.ShardplanError, match="allow-uneven"):
        pinned(info, h100(4), strategy)
    assert pinned(info, h100(4), strategy, allow_uneven=True).strategy("it") == strategy


def test_a_pinned_strategy_puts_each_shard_on_the_device_that_its_tensor_maps_name():
    strategy = UP.strategy(h100(16), [[2, 4], [2, 4]])
    pins = {"it": strategy, "it.input0": [2, 4]}
    plan = sp.plan({"it": UP}, h100(16), pins=pins, inference=True)
    for rank in range(16):
        row, column, _ = np.unravel_index(rank, (2, 4, 2))
        rows, columns = plan.share("it.input0", rank)
        assert (rows.start, columns.start) == (4096 * row, 1024 * column)


def test_where_no_mesh_has_the_device_matrices_strategies_pin_their_splits():
    info, cluster = sp.operator_info("MatMul", [(48, 96), (96, 96)]), h100(6)
    first, second = (info.strategy(cluster, s) for s in ([[2, 1], [1, 3]], [[3, 1], [1, 2]]))
    both = sp.plan([info, info], cluster, pins={"MatMul0": first, "MatMul1": second})
    assert [both.strategy(name).splits for name in both.operators] == [first.splits, second.splits]
    assert both.strategy("MatMul0") == first
    assert pinned(info, cluster, first, mesh="3x2").strategy("it").splits == first.splits


def test_a_strategy_pin_lasts_through_a_file_and_a_replan(tmp_path):
    cluster = h100(16)
    across, within = (UP.strategy(cluster, s) for s in ([[2, 1], [8, 1]], [[2, 2], [2, 2]]))
    pinned(UP, cluster, within).save(tmp_path / "plan.json")
    opened = sp.Plan.load(tmp_path / "plan.json")
    assert opened.replan(memory="10GiB").strategy("it") == opened.strategy("it") == within
    assert opened.replan(pins={"it": across}).strategy("it") == across
    assert opened.replan(pins={"it": None}).step_seconds == sp.plan(UP, cluster).step_seconds
    with pytest.raises(sp.ShardplanError, match="unknown operator 'up'; choose from it"):
        opened.strategy("up")


@pytest.mark.parametrize("flags", [{"tp": 4}, {"cp": 4}, {"pp": 2, "tp": 2, "micro_batch": 2}])
def test_each_strategy_of_a_model_has_the_splits_that_its_plan_lists(tmp_path, flags):
    plan = sp.estimate(llama(tmp_path, seq=16384), h100(4), **flags)
    for name, record in json.loads(plan.to_json())["operators"].items():
        assert list(map(list, plan.strategy(name).splits)) == record["splits"]
    methods = plan.operators["model.layers.0.self_attn"].get("context_parallel")
    assert methods == (["ring"] if "cp" in flags else None)


@pytest.mark.parametrize(
    ("info", "splits", "meaning", "collective"),
    [
        (UP, [[2, 1], [4, 1]], "rows into 2, columns into 4", "none"),
        (UP, [[1, 4], [1, 4]], "inner dimension into 4", "all-reduce of the result over 4"),
        (UP, [[1, 1], [1, 1]], "nothing", "none"),
        (
            sp.operator_info("BatchMatMul", [(8, 4, 4), (8, 4, 4)]),
            [[8, 1, 1], [8, 1, 1]],
            "batch into 8",
            "none",
        ),
        (
            sp.operator_info("Softmax", [(8, 8)]),
            [[2, 4]],
            "dimension 0 into 2, classes into 4",
            "all-reduce of statistics over 4",
        ),
    ],
)
def test_the_table_says_what_a_strategy_splits_and_which_collective_it_needs(
    info, splits, meaning, collective
):
    page = info.strategy(h100(8), splits)._repr_html_()
    assert f"  {meaning}  " in str(info.strategies(h100(8)))
    assert f">{meaning}<" in page and f">{collective}<" in page
