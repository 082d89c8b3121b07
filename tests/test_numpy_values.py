"""numpy's integers and arrays give what Python's own give, down to the saved file."""

import numpy as np
import pytest

import shardplan as sp
from tests.models import chain, h100, llama


@pytest.mark.parametrize("tokens", [np.int64(6144), np.prod([6, 1024]), np.array(6144, np.int32)])
def test_a_graph_whose_tokens_are_numpys_is_saved(tmp_path, tokens):
    assert type(sp.Graph(tokens=tokens).tokens) is int
    graph = chain(1)
    graph.tokens = tokens
    graph.save(tmp_path / "graph.json")
    sp.plan(graph, h100(2)).save(tmp_path / "plan.json")
    plan = sp.Plan.load(tmp_path / "plan.json")
    assert sp.load(tmp_path / "graph.json").tokens == 6144
    assert plan.tokens_per_second == pytest.approx(6144 / plan.step_seconds)


def same(value):
    return value


def scalars(value):
    return list(map(scalars, value)) if isinstance(value, list) else np.array(value)[()]


with_numpy = pytest.mark.parametrize("convert", [np.array, scalars])


@with_numpy
@pytest.mark.filterwarnings("ignore:.*no rule")
def test_a_graph_and_its_request(convert):
    def planned(n):
        graph = sp.Graph(tokens=n(512))
        rows = {"name": "rows", "min": n(8), "max": n(512), "multiple_of": n(8)}
        x = graph.input("x", [rows, n(256)])
        x = graph.op("MatMul", x, graph.parameter("w", n([128, 256])), transpose_b=n(True))
        y = graph.op("Reshape", graph.input("y", n([64, 32])), shape=n([8, 8, 32]))
        y = graph.op("Transpose", y, perm=n([1, 0, 2]))
        y = graph.op("Softmax", y, axis=n(-1))
        graph.op("Wavelet", y, shape=n([8, 8, 16]))
        return sp.plan(
            graph,
            sp.Cluster.preset("h100", n(4), per_node=n(2)),
            mesh=n([2, 2]),
            memory=n(60e9),
            pins={"matmul_0": n([[2, 1], [2, 1]]), "w": n([2, 1])},
            gap=n(0.5),
            time_limit=n(600),
            freeze=n(["w"]),
        )

    assert planned(convert).to_json() == planned(same).to_json()


@with_numpy
def test_a_recipe_and_a_decoding_step(tmp_path, convert):
    graph = llama(tmp_path, num_hidden_layers=1)

    def priced(n):
        trained = sp.estimate(graph, h100(2), tp=n(2), micro_batch=n(4), zero=n(1), lora=n(8))
        served = sp.estimate(graph, h100(1), decode=True, context=n(512), prompt_tokens=n(64))
        return trained.to_json(), served.to_json()

    assert priced(convert) == priced(same)


@with_numpy
def test_an_operator(convert):
    def listed(n):
        info = sp.operator_info(
            "MatMul",
            n([[-1, 64], [64, 128]]),
            n([[-1, 128]]),
            min_shapes=[n([8, 64]), None],
            max_shapes=n([[32, 64], [64, 128]]),
            multiple_of=n(8),
        )
        return [(each.splits, each.seconds) for each in info.strategies(h100(4), n([2, 2]))]

    assert listed(convert) == listed(same)


def test_a_numpy_type_is_an_attribute():
    assert sp.operator_info("Cast", [(8,)], to=np.float32).output_dtypes == ("float32",)


@with_numpy
def test_what_ifs(convert):
    graph = chain(1)
    graph.tokens = 6144
    plan = sp.plan(graph, h100(2))

    def asked(n):
        again = plan.replan(batch=n(64), mesh=n([2]), memory=n(2**30), pins={"x": n([2, 1])})
        rows = plan.sweep(
            memory=n([1e9, 2e9]), devices=n([1, 2]), batch=n(64), tokens=n(1e9), price=n(2)
        )
        return again.to_json(), rows.to_csv()

    assert asked(convert) == asked(same)
