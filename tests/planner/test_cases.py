"""Small inputs on which other sharding tools go wrong."""

import itertools
import math
import os
import subprocess
import sys

import pytest

import shardplan as sp
from tests.models import MLP, chain, h100, llama, saved

GIB = 2**30


def product(left, right):
    graph = sp.Graph()
    graph.op("MatMul", graph.input("x", left), graph.parameter("w", right), name="y")
    return graph


def test_eight_kv_heads_split_at_most_eight_ways_on_sixteen_devices():
    shapes = [(2, 1024, 4096), (2, 1024, 1024), (2, 1024, 1024)]
    strategies = sp.operator_info("Attention", shapes, heads=32).strategies(h100(16))
    assert {strategy.splits[1][2] for strategy in strategies} == {1, 2, 4, 8}
    graph = sp.Graph()
    graph.op("Attention", *map(graph.input, "qkv", shapes), heads=32, name="attention")
    plan = sp.plan(graph, h100(16), mesh=(2, 8), pins={"k": [1, 1, 8], "v": [1, 1, 8]})
    assert math.prod(plan.operators["attention"]["splits"][0]) == 16


def test_two_kv_heads_pinned_four_ways_are_refused_before_solving(tmp_path):
    pins = {"*.self_attn": [[1, 1, 4], [1, 1, 4], [1, 1, 4]]}
    with pytest.raises(sp.ShardplanError) as error:
        sp.plan(llama(tmp_path), h100(4), pins=pins, progress=lambda *_: pytest.fail("solving"))
    assert str(error.value) == (
        "model.layers.0.self_attn: 2 KV heads (dimension 2 of input 1) can't be split 4 ways;"
        " pin 1 or 2"
    )


@pytest.mark.parametrize(("ways", "free"), [(4, True), (8, False)])
def test_half_a_head_does_not_pass_a_reshape_for_free(ways, free):
    graph = product((64, 512), (512, 512))
    heads = graph.op("Reshape", "y", shape=[64, 4, 128], name="heads")
    graph.op("RotaryEmbedding", graph.op("Reshape", heads, shape=[1, 64, 512]), heads=4)
    plan = sp.plan(graph, h100(8), inference=True, pins={"y": [[1, 1], [1, ways]]})
    assert (not plan.collectives) == free


def test_an_odd_vocabulary_stays_whole():
    graph = product((2048, 5120), (5120, 32001))
    splits = sp.plan(graph, h100(2), inference=True).operators["y"]["splits"]
    assert splits in ([[2, 1], [1, 1]], [[1, 2], [2, 1]])
    with pytest.raises(sp.ShardplanError, match=r"32,?001.*can't be split 2 ways"):
        sp.plan(graph, h100(2), pins={"y": [[1, 1], [1, 2]]})


def test_five_rows_split_four_ways_are_refused_but_stored_at_the_largest_shard():
    graph = product((5, 5), (5, 1024))
    with pytest.raises(sp.ShardplanError, match=r"5.* can't be split 4 ways"):
        sp.plan(graph, h100(4), pins={"y": [[4, 1], [1, 1]]})
    plan = sp.plan(graph, h100(4), pins={"w": [4, 1]})
    assert plan.memory_bytes_by_kind["weights"] == 2 * 1024 * 2


def test_six_devices_try_every_factorisation():
    totals = set()
    plan = sp.plan(chain(2), h100(6), gap=0, progress=lambda _, total: totals.add(total))
    each = [sp.plan(chain(2), h100(6), gap=0, mesh=mesh) for mesh in ("6", "2x3", "3x2")]
    assert totals == {3}
    assert plan.step_seconds == min(own.step_seconds for own in each)


def test_one_device_gets_the_unsplit_plan(tmp_path):
    plans = [sp.plan(llama(tmp_path), h100(1), mesh=mesh) for mesh in (None, "1x1")]
    for plan in plans:
        assert plan.collectives == [] and plan.status == "optimal"
        splits = (own for each in plan.operators.values() for own in each["splits"])
        assert set(itertools.chain(*splits)) == {1}
    assert plans[0].step_seconds == plans[1].step_seconds


def test_an_axis_of_size_one_changes_nothing():
    padded, plain = (sp.plan(chain(2), h100(4), mesh=mesh) for mesh in ("1x4x1", "4"))
    assert padded.step_seconds == plain.step_seconds
    assert all(each["axes"] == [1] for each in padded.collectives)


def test_rows_split_four_ways_pass_a_reshape_for_free():
    graph = sp.Graph()
    graph.op("Reshape", graph.input("x", (8, 2048)), shape=[2, 4, 2048], name="y")
    plan = sp.plan(graph, h100(4), mesh="2x2", pins={"x": [4, 1], "y": [2, 2, 1]})
    assert plan.collectives == []
    assert plan.tensors["y"]["axes"] == [[0], [1], []]


def test_a_tensor_times_a_scalar_plans_like_any_elementwise_operator():
    graph = sp.Graph()
    graph.op("Mul", graph.input("x", (8192, 8192)), graph.parameter("scale", ()), name="y")
    plan = sp.plan(graph, h100(8))
    tensor, scalar = plan.operators["y"]["splits"]
    assert (math.prod(tensor), scalar) == (8, [])
    assert {(each["tensor"], each["kind"]) for each in plan.collectives} == {
        ("scale", "all_reduce")
    }


def test_a_pinned_weight_that_is_too_big_names_the_pin_and_the_least_memory():
    graph, asked = product((8, 16384), (16384, 32768)), {"inference": True, "pins": {"w": [1, 1]}}
    with pytest.raises(sp.NoPlanFitsError, match=r"weights 1\.00 GiB.*w=\[1,1\]") as error:
        sp.plan(graph, h100(8), memory="0.5GiB", **asked)
    assert GIB < error.value.least_memory_bytes < 1.001 * GIB
    assert sp.plan(graph, h100(8), memory="0.5GiB", inference=True).peak_memory_bytes < GIB / 2


def test_an_embedding_output_counts_against_the_limit():
    graph = sp.Graph()
    ids = graph.input("ids", (2**19,), "int32")
    graph.op("Embedding", graph.parameter("table", (16, 1024)), ids)
    with pytest.raises(sp.NoPlanFitsError) as error:
        sp.plan(graph, h100(1), memory="1GiB", inference=True)
    assert error.value.least_memory_bytes == GIB + 4 * 2**19 + 2 * 16 * 1024


def test_a_tied_weight_is_stored_once_and_its_move_is_priced():
    graph = sp.Graph()
    table = graph.parameter("table", (4096, 512))
    x = graph.op("Embedding", table, graph.input("ids", (1024,), "int64"), name="lookup")
    graph.op("MatMul", x, table, transpose_b=True, name="head")
    pins = {"table": [4, 1], "lookup": [[4, 1], [1]], "head": [[4, 1], [1, 1]]}
    plan = sp.plan(graph, h100(4), mesh="4", pins=pins, inference=True)
    assert plan.parameter_count == 4096 * 512
    assert plan.memory_bytes_by_kind["weights"] == 4096 * 512 * 2 // 4
    moves = [(c["kind"], c["bytes"]) for c in plan.collectives if c["tensor"] == "table"]
    assert moves == [("all_gather", 4096 * 512 * 2)]


def test_a_limit_that_just_binds_shards_only_some_of_a_chain():
    """The independent answer pins each pair of sharded weights, and ignores the limit."""
    graph, pins = chain(8, rows=8192, width=4096), {"layers.*": [[8, 1], [1, 1]]}
    asked = {"mesh": "8", "inference": True, "gap": 0}
    whole = sp.plan(graph, h100(8), **asked)
    assert whole.step_seconds == whole.baselines["data parallel"]["step_seconds"]
    limit = whole.peak_memory_bytes - 1
    plan = sp.plan(graph, h100(8), memory=limit, **asked)
    rivals = [
        sp.plan(graph, h100(8), pins=pins | {f"w.{i}": [8, 1] for i in pair}, **asked)
        for pair in itertools.combinations_with_replacement(range(8), 2)
    ]
    sharded = sum(any(plan.tensors[f"w.{layer}"]["axes"]) for layer in range(8))
    assert 0 < sharded <= 2 and plan.status == "optimal"
    assert not plan.baselines["data parallel"]["fits"]
    assert plan.step_seconds == min(r.step_seconds for r in rivals if r.peak_memory_bytes <= limit)


def test_another_sequence_length_is_priced_again(tmp_path):
    short, long, again = (
        sp.plan(llama(tmp_path, seq=seq), h100(2)).to_json() for seq in (128, 4096, 128)
    )
    assert short == again != long
    assert '"shape":[8,4096,256]' in long and '"shape":[8,128,256]' not in long


def test_two_processes_make_the_same_plan(tmp_path):
    command = [sys.executable, "-m", "shardplan", "plan", saved(tmp_path, MLP), "--json"]
    command += ["--cluster", "h100:8", "--memory", "23MiB"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
