"""The search over meshes: baselines, pins, limits and stopping early."""

import math

import numpy as np
import pytest

import shardplan as sp
from tests.models import chain, h100, llama


@pytest.mark.parametrize("devices", [4, 6, 7])
@pytest.mark.sample(0)
def test_the_plan_is_never_slower_than_a_baseline_that_fits(tmp_path, devices):
    graph = llama(tmp_path, batch=2 * devices)
    free = sp.plan(graph, h100(devices))
    limit = free.baselines["ZeRO-2"]["peak_memory_bytes"]
    tight = sp.plan(graph, h100(devices), memory=limit)
    for plan in (free, tight):
        fitting = [each for each in plan.baselines.values() if each["fits"]]
        assert plan.lower_bound_seconds <= plan.step_seconds <= 1.01 * plan.lower_bound_seconds
        assert all(plan.step_seconds <= each["step_seconds"] for each in fitting)
        assert all(each["peak_memory_bytes"] <= plan.memory_limit_bytes for each in fitting)
        assert sum(plan.memory_bytes_by_kind.values()) == plan.peak_memory_bytes
    assert free.baselines["data parallel"]["fits"] > tight.baselines["data parallel"]["fits"]


@pytest.mark.parametrize(("name", "zero"), [("data parallel", 0), ("ZeRO-1", 1), ("ZeRO-3", 3)])
def test_a_baseline_costs_what_pinning_it_costs(name, zero):
    baseline = sp.plan(chain(3), h100(4), mesh="4").baselines[name]
    pins = {"layers.*": [[4, 1], [1, 1]]}
    pinned = sp.plan(chain(3), h100(4), mesh="4", pins=pins, zero=zero)
    assert baseline["step_seconds"] == pinned.step_seconds


def test_a_baseline_that_a_pin_contradicts_has_no_time():
    plan = sp.plan(chain(2), h100(4), pins={"layers.0": [[1, 4], [4, 1]]})
    assert plan.baselines["data parallel"]["step_seconds"] is None
    assert not plan.baselines["data parallel"]["fits"]


@pytest.mark.sample()
def test_the_least_memory_is_exact(tmp_path):
    graph = llama(tmp_path, tie_word_embeddings=True, vocab_size=4096)
    with pytest.raises(sp.NoPlanFitsError, match=r"^no plan fits") as error:
        sp.plan(graph, h100(4), memory="1MiB")
    least = error.value.least_memory_bytes
    assert sp.plan(graph, h100(4), memory=least, gap="50%").peak_memory_bytes == least
    with pytest.raises(sp.NoPlanFitsError):
        sp.plan(graph, h100(4), memory=least - 1)


def test_pins_take_counts_axis_names_and_globs():
    pins = {"layers.*": [["dp", 1], [1, "tp"]], "layers.1": [[1, 8], [8, 1]], "w.2": ["dp+tp", 1]}
    plan = sp.plan(chain(3), h100(8), mesh="dp=2,tp=4", pins=pins)
    splits = [each["splits"] for each in plan.operators.values()]
    assert splits == [[[2, 1], [1, 4]], [[1, 8], [8, 1]], [[2, 1], [1, 4]]]
    assert plan.tensors["layers.0"]["axes"] == [[0], [1]]
    assert plan.tensors["w.2"]["axes"] == [[0, 1], []]


def test_pins_on_a_chain_whose_inputs_both_broadcast():
    graph = sp.Graph()
    graph.op("Add", graph.input("column", (64, 1)), graph.input("row", (1, 64)), name="sum")
    graph.op("ReLU", "sum", name="act")
    pins = {"sum": [[2, 1], [1, 2]], "act": [[2, 1]]}
    plan = sp.plan(graph, h100(4), mesh="2x2", pins=pins)
    assert {name: each["splits"] for name, each in plan.operators.items()} == pins


def test_a_gate_with_no_gradient_is_read_again_in_the_backward_pass():
    def seconds(gated):
        graph = sp.Graph()
        x, key = graph.input("x", (4096, 4096), requires_grad=True), graph.input("k", (4096, 4096))
        graph.op("Mul", x, graph.op("Sigmoid", key) if gated else key)
        return sp.plan(graph, h100(1)).step_seconds

    assert seconds(gated=True) == pytest.approx(seconds(gated=False), abs=3e-9)


def test_meshes_that_cannot_satisfy_a_pin_are_skipped():
    plan = sp.plan(chain(1), h100(6), pins={"layers.0": [[2, 3], [3, 1]]})
    assert sorted(plan.mesh) == [2, 3]


def test_no_time_still_gives_a_plan_and_a_true_bound(tmp_path):
    graph = llama(tmp_path)
    hurried, full = sp.plan(graph, h100(16), time_limit=0), sp.plan(graph, h100(16), mesh="2x8")
    assert hurried.lower_bound_seconds <= full.step_seconds
    assert hurried.status == "feasible" and "Stopped early" in str(hurried)


def interrupt_after(meshes):
    def progress(done, total):
        if done == meshes:
            raise KeyboardInterrupt

    return progress


def test_ctrl_c_returns_the_best_plan_so_far():
    stopped = sp.plan(chain(2), h100(8), progress=interrupt_after(1))
    on_one_axis = sp.plan(chain(2), h100(8), mesh="8").step_seconds
    assert stopped.step_seconds == min(
        on_one_axis, stopped.baselines["best recipe"]["step_seconds"]
    )
    assert stopped.lower_bound_seconds <= sp.plan(chain(2), h100(8)).step_seconds
    with pytest.raises(KeyboardInterrupt):  # no recipe satisfies the pin, so there is no plan yet
        pins = {"layers.0": [[1, 8], [8, 1]], "layers.1": [[1, 8], [8, 1]]}
        sp.plan(chain(2), h100(8), pins=pins, progress=interrupt_after(0))


def test_progress_counts_up_and_shows_a_closing_gap(tmp_path):
    counts, shown = [], []
    plan = sp.plan(
        llama(tmp_path),
        h100(4),
        progress=lambda *each: counts.append(each),
        best_so_far=lambda *each: shown.append(each),
    )
    (seconds, bounds), total = zip(*shown, strict=True), counts[0][1]
    assert counts == [(done, total) for done in range(total)]
    assert list(seconds) == sorted(seconds, reverse=True) and seconds[-1] == plan.step_seconds
    assert bounds[0] < max(bounds) <= plan.lower_bound_seconds


@pytest.mark.parametrize(
    ("asked", "weights", "gradients", "state"),
    [
        ({}, 2, 2, 12),
        ({"optimizer": "Adam"}, 2, 2, 12),
        ({"optimizer": "momentum"}, 2, 2, 8),
        ({"optimizer": "sgd"}, 2, 2, 4),
        ({"precision": "fp32"}, 4, 4, 8),
        ({"precision": "bf16-pure", "optimizer": "sgd"}, 2, 2, 0),
        ({"gradients": "float32"}, 2, 4, 12),
        ({"freeze": "w.0"}, 2, 1, 6),
        ({"inference": True}, 2, 0, 0),
    ],
)
def test_bytes_a_parameter(asked, weights, gradients, state):
    plan = sp.plan(chain(2), h100(1), **asked)
    held = [plan.memory_bytes_by_kind[kind] for kind in ("weights", "gradients", "optimizer")]
    assert held == [2 * 1536**2 * each for each in (weights, gradients, state)]


def test_speed_figures_follow_from_the_step_time():
    graph = chain(2)
    graph.tokens = 6144
    plan = sp.plan(graph, h100(4))
    matmuls = 2 + 2 + 1  # forward, the weights' gradients, and the one input that needs its own
    flops = matmuls * 2 * 6144 * 1536**2
    assert plan.utilization == pytest.approx(flops / (4 * 989e12 * plan.step_seconds))
    assert plan.tokens_per_second == pytest.approx(6144 / plan.step_seconds)
    parts = [each for kind, each in plan.seconds_by_kind.items() if not kind.startswith("hidden")]
    assert math.isclose(sum(parts), plan.step_seconds)


def test_more_memory_than_the_device_has_is_a_what_if():
    with pytest.warns(UserWarning, match="what-if"):
        assert sp.plan(chain(1), h100(1), memory="100GiB").memory_limit_bytes == 100 * 2**30


def test_numpy_integers_are_integers():
    pins = {"w.0": list(np.array([2, 1]))}
    plan = sp.plan(chain(1), h100(np.int64(4)), mesh=tuple(np.array([2, 2])), pins=pins)
    assert '"pins":{"w.0":[2,1]}' in plan.to_json()


def test_a_constant_is_made_by_each_reader_and_never_sent():
    graph = sp.Graph()
    x, mask = graph.input("x", (64, 64)), graph.constant("mask", (64, 64), "float32")
    first = graph.op("Softmax", graph.op("Mul", x, mask, name="a"), name="b")
    graph.op("Mul", first, mask, name="c")
    plan = sp.plan(graph, h100(4), pins={"[ab]": [4, 1], "c": [1, 4]}, inference=True)
    assert [each["tensor"] for each in plan.collectives] == ["b"]
    assert plan.peak_memory_bytes == 3 * 64 * 64 * 4 // 4


def test_a_baseline_is_its_best_over_the_meshes():
    graph, cluster = chain(2, width=512), sp.Cluster.preset("h100", 8, per_node=4)
    searched = sp.plan(graph, cluster).baselines
    each = [sp.plan(graph, cluster, mesh=mesh).baselines for mesh in ("8", "2x4", "4x2", "2x2x2")]
    for name, baseline in searched.items():
        assert baseline["step_seconds"] == min(own[name]["step_seconds"] for own in each)
    assert searched["ZeRO-3"]["step_seconds"] < each[0]["ZeRO-3"]["step_seconds"]  # in two stages


def test_one_sequence_cannot_be_data_parallel(tmp_path):
    baselines = sp.plan(llama(tmp_path, batch=1), h100(2)).baselines
    assert baselines["data parallel"]["step_seconds"] is None
    assert baselines["tensor parallel"]["tensor_parallel"] == 2


def test_split_causal_queries_wait_for_the_last_shard():
    def seconds(queries, splits):
        shapes = [(1, 32, queries, 128), (1, 8, 8192, 128), (1, 8, 8192, 128)]
        info = sp.operator_info("Attention", shapes, causal=True)
        return info.strategy(h100(8), [[1, 1, splits, 1], [1] * 4, [1] * 4]).seconds

    assert seconds(8192, splits=8) == seconds(1024, splits=1)


def test_an_override_changes_only_what_it_names():
    alone, stated = (
        sp.plan(chain(1), h100(1), weights="float32", precision=name)
        for name in (None, "bf16-mixed")
    )
    assert alone.memory_bytes_by_kind == stated.memory_bytes_by_kind


def test_tensors_stand_for_their_names():
    graph = chain(2)
    first, second = graph.tensors["w.0"], graph.tensors["w.1"]
    plan = sp.plan(graph, h100(2), pins={first: [1, 2]}, freeze=second, memory=70e9)
    assert plan == sp.plan(graph, h100(2), pins={"w.0": [1, 2]}, freeze="w.1", memory="70GB")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"progress": True}, "give a function"),
        ({"best_so_far": 1}, "give a function"),
        ({"freeze": True}, "give names or globs"),
        ({"weights": "int4"}, "trains all its linear layers"),
        ({"pins": {"w.0": "[2,1"}}, r"w.0='\[2,1' is not a list"),
        ({"pins": {"layers.{0-1}": [[2, 1], [1, 1]]}}, r"write \* for"),
        ({"pins": {"w.0": [1, 1]}, "zero": 3}, "contradict each other"),
        ({"pins": {"x": ["y+x", 1]}, "mesh": "2x2", "zero": 3}, "out of mesh order"),
    ],
)
def test_a_mistake_in_python_gets_its_remedy(asked, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.plan(chain(2), h100(4), **asked)
