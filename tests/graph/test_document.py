"""The graph file, and the builder behind it."""

import json

import pytest

import shardplan as sp
from shardplan.graph.document import from_document
from tests.models import MLP, llama, saved

UP, ACT = MLP["nodes"]


def built():
    graph = sp.Graph("model")
    x, w = graph.input("x", (4096, 1024)), graph.parameter("w", (4096, 1024))
    graph.op("ReLU", graph.op("MatMul", x, w, name="up", transpose_b=True), name="act")
    return graph


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text,
        lambda text: "\N{BYTE ORDER MARK}" + text.replace("\n", "\r\n"),
        lambda text: text.replace("MatMul", "matmul").replace("ReLU", "RELU"),
        lambda text: text.replace("shape", "Shape").replace("bfloat16", "BFloat16"),
        lambda text: json.dumps(MLP | {"nodes": [ACT, UP]}),
    ],
)
def test_a_file_as_people_save_it_equals_the_built_graph(tmp_path, retyped):
    (tmp_path / "model.json").write_bytes(retyped(json.dumps(MLP, indent=1)).encode())
    graph = sp.load(tmp_path / "model.json")
    assert (graph.tensors, graph.nodes, graph.outputs) == (built().tensors, built().nodes, ["act"])


def test_a_graph_survives_its_file(tmp_path):
    graph = llama(tmp_path)
    graph.save(tmp_path / "graph.json")
    again = sp.load(tmp_path / "graph.json")
    assert (again.tensors, again.nodes, again.outputs) == (graph.tensors, graph.nodes, ["loss"])


def test_later_results_are_numbered_and_outputs_can_be_listed():
    split = {"name": "halves", "op": "Split", "inputs": ["x"], "axis": 1, "output_num": 2}
    content = MLP | {"nodes": [split, ACT | {"inputs": ["halves:1"]}]}
    assert from_document(content).tensors["act"].shape == (4096, 512)
    assert from_document(content).outputs == ["halves", "act"]
    assert from_document(content | {"outputs": ["halves:1"]}).outputs == ["halves:1"]


def test_requires_grad_overrides_the_default():
    x, w = MLP["tensors"].values()
    tensors = {"x": x | {"requires_grad": True}, "w": w | {"requires_grad": False}}
    graph = from_document(MLP | {"tensors": tensors})
    assert [graph.tensors[name].requires_grad for name in "xw"] == [True, False]


def test_a_dimension_may_be_named_before_it_is_declared():
    rows = {"name": "rows", "min": 8, "max": 64, "multiple_of": 8}
    tensors = {"y": {"shape": ["rows"]}, "x": {"shape": [rows, 1024]}}
    graph = from_document({"tensors": tensors, "nodes": []})
    assert graph.tensors["y"].shape == graph.tensors["x"].shape[:1]


def test_a_long_chain_listed_backwards_is_put_in_order():
    nodes = [ACT | {"name": f"n{i}", "inputs": [f"n{i - 1}" if i else "x"]} for i in range(3000)]
    graph = from_document(MLP | {"nodes": nodes[::-1]})
    assert [node.name for node in graph.nodes] == [node["name"] for node in nodes]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([UP | {"transpose_b": False}], r"up: .*1024.*4096.*transpose_b"),
        ([UP | {"inputs": ["act", "w"]}, ACT], "a cycle: up reads act reads up; remove"),
        ([UP, ACT | {"inputs": ["upp"]}], "act: no tensor is named 'upp'; did you mean up"),
        ([UP, ACT | {"name": "x"}], "duplicate name 'x'"),
        ([UP | {"op": "MatMull"}], "unknown operator 'MatMull'; did you mean MatMul"),
        ([UP | {"transpose_c": True}], "transpose_c.*did you mean transpose_"),
        ([{"name": "up", "op": "ReLU"}], "node up: .*inputs"),
    ],
)
def test_a_bad_graph_is_refused_by_name(tmp_path, nodes, message):
    with pytest.raises(sp.ShardplanError, match=rf"model\.json: .*{message}"):
        sp.load(saved(tmp_path, MLP | {"nodes": nodes}))


def test_too_many_operators_are_refused_before_any_is_read():
    with pytest.raises(sp.ShardplanError, match="500,001 operators is past the limit of 500,000"):
        from_document(MLP | {"nodes": [{}] * 500_001})


def test_a_tensor_of_another_graph_is_refused():
    with pytest.raises(sp.ShardplanError, match="another graph's"):
        built().op("ReLU", sp.Graph().input("x", (2, 2)))
