"""Operators with no rule, and those that a user declares."""

import json
import warnings
from dataclasses import dataclass

import pytest

import shardplan as sp
from shardplan.graph.document import from_document
from shardplan.graph.writing import to_document
from shardplan.hardware.kernels import Kernel, kernel_seconds
from shardplan.request.profiles import Profile
from tests.cost.test_walk import assert_walks_alike
from tests.models import MLP, h100, saved

UP, ACT = MLP["nodes"]


def sandwich(*types, **attributes):
    graph = sp.Graph()
    x = graph.op("MatMul", graph.input("x", (8192, 1024)), graph.parameter("a", (1024, 4096)))
    for number, type in enumerate(types):
        x = graph.op(type, x, name=f"odd.{number}", **attributes)
    graph.op("MatMul", x, graph.parameter("b", (x.shape[1], 1024)), name="down")
    return graph


def warned(graph, cluster, **request):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = sp.plan(graph, cluster, **request)
    (warning,) = caught
    return plan, str(warning.message)


def test_one_warning_lists_them_all_and_the_summary_does_too():
    plan, warning = warned(sandwich("Wobble", *["Quirk"] * 5), h100(4), mesh=(4,))
    assert plan.fallbacks == [f"odd.{number}" for number in range(6)]
    assert [plan.operators["odd.0"][key] for key in ("type", "splits")] == ["Wobble", [[1, 1]]]
    assert "Wobble (odd.0; result assumed" in warning and "odd.3 and 2 more" in warning
    assert warning in " ".join(str(plan).split())
    assert_walks_alike(plan)


def test_the_cost_is_the_repeated_work_and_the_gathers():
    cluster, size = h100(4), 8192 * 4096 * 2
    pins = {name: [[4, 1], [1, 1]] for name in ("matmul_0", "down")}
    graph = sandwich("Wobble", shape=(8192, 4096))
    plan, warning = warned(
        graph, cluster, mesh=(4,), pins=pins, inference=True, framework=Profile()
    )
    (gather,) = plan.collectives
    expected = 3 / 4 * kernel_seconds(cluster.device, Kernel(2 * size)) + gather["seconds"]
    assert (gather["kind"], gather["bytes"]) == ("all_gather", size)
    assert plan._context.fallback_seconds == pytest.approx(expected, abs=3e-9)
    assert f"{expected / plan.step_seconds:.1%}" in warning and "assumed" not in warning


def test_baselines_and_roles_pass_through():
    graph = sandwich("Wobble", shape=(8192, 512))
    plan, _ = warned(graph, h100(4), mesh=(4,), pins={"down": [[4, 1], [1, 1]]})
    assert plan.operators["down"]["roles"] == ["batch"]
    assert plan.baselines["data parallel"]["fits"] and plan.baselines["ZeRO-3"]["fits"]


def test_stated_outputs_survive_a_file_and_a_change_of_precision():
    node = ACT | {"op": "Pick", "outputs": [[4096, 8], []], "dtype": ["float32", "int64"], "k": 8}
    source = {"name": "noise", "op": "Noise", "inputs": [], "shape": [4]}
    graph = from_document(MLP | {"nodes": [UP, node, source]})
    assert from_document(json.loads(json.dumps(to_document(graph)))).nodes == graph.nodes
    plan, _ = warned(graph, h100(2), compute="float16")
    results = [(plan.tensors[n]["shape"], plan.tensors[n]["dtype"]) for n in ("act", "act:1")]
    assert results == [([4096, 8], "float32"), ([], "int64")]
    assert plan.tensors["noise"]["dtype"] == "float16"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"inputs": ["up", "x"]}, "state its result's shape"),
        ({"shape": [4, 0]}, "positive sizes"),
        ({"outputs": 3}, "a list of shapes"),
        ({"outputs": []}, "at least one output"),
        ({"op": "Rellu"}, "did you mean ReLU"),
    ],
)
def test_a_result_that_is_unclear_exits_2(command, tmp_path, node, message):
    path = saved(tmp_path, MLP | {"nodes": [UP, ACT | {"op": "Wobble"} | node]})
    status, _, errors = command("plan", path, "--cluster", "h100:2")
    assert status == 2 and "act: " in errors and message in errors


def declared(text, name="Mine", **others):
    return type(name, (sp.OperatorInfo,), {"declare": lambda self: self.infer_rule(text, **others)})


def test_a_declared_product_has_the_built_in_ones_strategies_and_memory():
    declared("... k, k n -> ... n")
    shapes = [(8192, 1024), (1024, 4096)]
    mine, theirs = (sp.operator_info(name, shapes) for name in ("mine", "MatMul"))
    assert mine.strategies(h100(8)) == theirs.strategies(h100(8))
    plans = []
    for name in ("Mine", "MatMul"):
        graph = sp.Graph()
        x = graph.op("Softmax", graph.input("x", shapes[0], requires_grad=True))
        graph.op(name, x, graph.parameter("w", shapes[1]))
        plans.append(sp.plan(graph, h100(1)))
    assert plans[0].peak_memory_bytes == plans[1].peak_memory_bytes
    assert plans[0].step_seconds == pytest.approx(plans[1].step_seconds, rel=0.05)


def test_declaring_again_replaces_it_with_or_without_the_decorator():
    declared("a b -> a b", "Heads")
    assert sp.operator_info("Heads", [(4, 12)]).outputs == ((4, 12),)

    @dataclass(frozen=True, repr=False)
    class Heads(sp.OperatorInfo):
        heads: int = 2

        def declare(self):
            return self.infer_rule("a (heads b) -> a heads b", whole=["b"], heads=self.heads)

    assert sp.operator_info("Heads", [(4, 12)]).outputs == ((4, 2, 6),)
    strategies = sp.operator_info("Heads", [(4, 12)], heads=3).strategies(h100(6))
    assert {each.splits[0] for each in strategies} == {(1, 1), (2, 1), (1, 3), (2, 3)}


def test_a_built_in_one_cannot_be_replaced():
    with pytest.raises(sp.ShardplanError, match="MatMul is built in"):
        declared("a -> a", "matmul")


@pytest.mark.parametrize(
    ("text", "others", "message"),
    [
        ("m k, k n -> m n", {}, r"like \(2, 3\) and \(3, 5\), not \(2, 3\) and \(4, 5\)"),
        ("m k -> m", {}, "takes 1 inputs, not 2"),
        ("m k, j n -> m z", {}, "size of z"),
        ("m k, j n", {}, "unclear"),
        ("m k, j n -> m m", {}, "twice"),
        ("m k, j n -> m", {"whole": ["kk"]}, "unknown factor 'kk'"),
    ],
)
def test_a_rule_is_checked(text, others, message):
    declared(text, **others)
    with pytest.raises(sp.ShardplanError, match=message):
        sp.operator_info("Mine", [(2, 3), (4, 5)])
