"""The schedules that split the backward pass, against `torch.distributed.pipelining`'s own."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest

import shardplan as sp
from shardplan.step.pipeline.order import order, timed
from shardplan.step.pipeline.schedule import PassShares, Schedule
from tests.models import LENGTH, WIDTH, h100, llama, mlps
from tests.report.drawings import Drawing
from tests.step import pipeline_events

CLASSES = {"zero-bubble": "InterleavedZeroBubble", "dualpipe-v": "DualPipeV"}
KINDS = {"F": "forward", "B": "backward", "I": "inputs", "W": "weights"}
SCHEDULES = [
    Schedule(stages, groups * stages, chunks, name)
    for stages in (2, 3, 8)
    for name, chunks, groups in [
        *(("zero-bubble", chunks, groups) for chunks in (1, 2, 4) for groups in (1, 3)),
        *(("dualpipe-v", 2, groups) for groups in (2, 5)),
    ]
]


def events_time(schedule, times):
    return max(each.end for each in timed(schedule, times))


def priced_time(schedule, times):
    costs = [0.0] * schedule.stages
    for chunk, time in enumerate(times):
        costs[schedule.stage_of(chunk)] += time * schedule.passes
    return schedule.step_ns(costs)


@pytest.mark.engine
@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: "-".join(map(str, each[:4])))
def test_each_stage_runs_pytorchs_order(engine, schedule):
    module = engine("torch.distributed.pipelining.schedules")
    stages, micro_batches, chunks, name, _ = schedule
    own = SimpleNamespace(group_size=stages, group_rank=0, num_stages=stages * chunks, submod=None)
    with mock.patch.object(module._PipelineScheduleRuntime, "_prepare_schedule_with_comms"):
        theirs = module.get_schedule_class(CLASSES[name])([own] * chunks, micro_batches)
    for stage, actions in theirs.pipeline_order.items():
        passes = [each for both in filter(None, actions) for each in both.sub_actions or [both]]
        expected = [
            (KINDS[p.computation_type.value], p.stage_index, p.microbatch_index) for p in passes
        ]
        assert order(schedule, stage) == expected
        assert {schedule.stage_of(chunk) for _, chunk, _ in expected} == {stage}


@pytest.mark.parametrize(("chunks", "name"), [(1, "1f1b"), (3, "interleaved")])
def test_the_usual_schedules_run_megatrons_order(chunks, name):
    for stage in range(4):
        expected = list(pipeline_events.order(stage, 4, chunks, 8))
        assert order(Schedule(4, 8, chunks, name), stage) == expected


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda each: "-".join(map(str, each[:4])))
def test_time_and_memory_are_those_of_the_events(schedule):
    rng, count = random.Random(0), schedule.stages * schedule.virtual_stages
    for shares in (PassShares(), PassShares(0.33, 0.27)):
        own = schedule._replace(shares=shares)
        assert priced_time(own, [1e9] * count) == pytest.approx(
            events_time(own, [1e9] * count), 0.005
        )
        by_stage = [rng.uniform(1e9, 1.5e9) for _ in range(own.stages)]
        times = [by_stage[own.stage_of(chunk)] for chunk in range(count)]
        most = 0.06 if own.name == "dualpipe-v" else 0.02
        assert priced_time(own, times) == pytest.approx(events_time(own, times), rel=most)
    for stage in range(schedule.stages):
        held = most = 0
        for each in order(schedule, stage):
            held += {"forward": 1, "inputs": 0}.get(each.kind, -1)
            most = max(most, held)
        lone = schedule.least_in_flight(stage) != schedule.in_flight(stage)  # it has the last chunk
        assert most == schedule.in_flight(stage) * (schedule.virtual_stages - lone) + lone


def test_zero_bubble_trades_the_last_stages_memory_for_two_thirds_of_the_bubble():
    graph, kept = mlps([4096] * 8, 8), 2 * 2 * LENGTH * (WIDTH + 2 * 4096)
    usual, split = (sp.estimate(graph, h100(4), pp=4, schedule=s) for s in (None, "ZeroBubble"))
    left = split.seconds_by_kind["bubble"] / usual.seconds_by_kind["bubble"]
    assert 1 / 3 < left < 0.55  # GeLU and the transfers have no weights
    pairs = zip(split.pipeline, usual.pipeline, strict=True)
    more = [new["peak_memory_bytes"] - old["peak_memory_bytes"] for new, old in pairs]
    assert more == [0, kept, 2 * kept, 3 * kept]
    assert (usual.schedule, split.schedule) == ("1f1b", "zero-bubble")
    assert "schedule" not in usual.recipe and split.recipe["schedule"] == "zero-bubble"


def test_adapters_leave_zero_bubble_little_to_put_off(tmp_path):
    graph = llama(tmp_path, seq=2048, hidden_size=4096, intermediate_size=16384)
    usual, split = (
        sp.estimate(graph, h100(2), pp=2, lora=8, schedule=each).seconds_by_kind["bubble"]
        for each in (None, "zero-bubble")
    )
    assert 0.8 * usual < split < usual


def test_dualpipe_v_comes_back_to_the_first_stage_and_turns_for_free(tmp_path):
    plan = sp.estimate(mlps([1024] * 6, 6), h100(3), pp=3, schedule="dualpipe_v")
    layers = [[int(name[-1]) for name in stage["layers"]] for stage in plan.pipeline]
    assert layers == [[0, 5], [1, 4], [2, 3]]
    assert sum(each["count"] for each in plan.collectives) == 6 * 4 * 2  # 4 cuts, both ways
    plan.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").explain() and "DualPipeV" in str(plan)


def test_the_search_takes_the_quickest_schedule_that_its_engine_has(tmp_path):
    graph = llama(tmp_path, seq=2048, hidden_size=2048, intermediate_size=8192, num_hidden_layers=4)
    flags = {"pp": 2, "dp": 1, "micro_batch": 1, "recompute": "none", "target": "torchtitan"}
    ways = [
        ("1f1b", 1),
        ("interleaved", 2),
        ("zero-bubble", 1),
        ("zero-bubble", 2),
        ("dualpipe-v", 2),
    ]
    seconds = {
        (name, chunks): sp.estimate(
            graph, h100(2), schedule=name, virtual_stages=chunks, **flags
        ).step_seconds
        for name, chunks in ways
    }
    plan = sp.plan(graph, h100(2), gap=0, **flags)
    assert plan.lower_bound_seconds <= plan.step_seconds == min(seconds.values())
    assert seconds[plan.schedule, plan.virtual_stages] == plan.step_seconds < seconds[ways[1]]
    assert sp.plan(graph, h100(2), schedule="1f1b", **flags).step_seconds == seconds[ways[0]]
    assert sp.plan(graph, h100(2), **flags | {"target": "megatron"}).schedule == "interleaved"


def test_the_picture_shows_each_pass_in_its_place():
    plan = sp.estimate(mlps([4096] * 4, 4), h100(2), pp=2)
    drawing = Drawing(plan.picture("schedule"))
    passes = [words for words in drawing.shapes if words.startswith("micro-batch")]
    assert len(passes) == 2 * 2 * 4 and "1F1B" in drawing.words
    first, second = (drawing.span(f"micro-batch 0, chunk {c}: forward pass") for c in (0, 1))
    assert second[0] == pytest.approx(sum(first), abs=0.1)
    busy = sum(drawing.span(words)[1] for words in passes) / 2
    idle = plan.seconds_by_kind["bubble"] / plan.step_seconds
    assert 1 - busy / (430 - first[0]) == pytest.approx(idle, abs=0.02)
    with pytest.raises(sp.ShardplanError, match="one stage"):
        sp.estimate(mlps([4096], 4), h100(2)).picture("schedule")
