"""Each picture is read back from its SVG, and must add up to the plan's figures."""

import itertools
import re

import pytest

import shardplan as sp
from shardplan.report.pictures.of_plan import KINDS
from shardplan.units import parse_bytes, parse_seconds, show_bytes
from tests.models import chain, h100
from tests.report.drawings import HOSTILE, Drawing

FULL_BAR = 420
TIME = r"([\d.]+ [num]?s)\b"


def seconds_in(texts):
    return sum(parse_seconds(time, "") for text in texts for time in re.findall(TIME, text))


def test_the_bars_of_time_lie_end_to_end_and_make_the_step(plan):
    drawing = Drawing(plan.picture("time"))
    hidden = [words for words in drawing.shapes if words.startswith("hidden")]
    bars = [words for words in drawing.shapes if words not in hidden]
    assert seconds_in(bars) == pytest.approx(plan.step_seconds, rel=1e-3)
    assert seconds_in(hidden) == pytest.approx(plan.seconds_by_kind["hidden_communication"], 1e-3)
    scale, end = FULL_BAR / max(plan.step_seconds, seconds_in(hidden)), 10
    for words in bars:
        assert drawing.span(words) == pytest.approx((end, seconds_in([words]) * scale), abs=0.6)
        end += seconds_in([words]) * scale


def test_each_baseline_has_a_bar_in_proportion_that_is_hollow_if_it_does_not_fit(plans):
    plan = plans["searched"]
    drawing = Drawing(plan.picture("baselines"))
    scale = drawing.span("this plan")[1] / plan.step_seconds
    assert {each["fits"] for each in plan.baselines.values()} == {True, False}
    for name, own in plan.baselines.items():
        assert drawing.span(name)[1] == pytest.approx(own["step_seconds"] * scale, abs=0.1)
        assert drawing.is_hollow(name) != own["fits"]
        warning = f"doesn't fit: needs {show_bytes(own['peak_memory_bytes'])}"
        assert (warning in drawing.texts) != own["fits"]


def test_the_areas_of_memory_at_the_peak_are_the_plans_kinds(plan):
    drawing = Drawing(plan.picture("memory"))
    ((x, top),) = drawing.points("peak")
    floor = drawing.grid_height("0")
    scale = (floor - top) / plan.peak_memory_bytes
    for kind, size in plan.memory_bytes_by_kind.items():
        if size:
            name = kind.replace("z", "s")
            points = drawing.points(name)
            edges = itertools.pairwise(points)
            upper, lower = (a[1] for a, b in edges if min(a[0], b[0]) < x < max(a[0], b[0]))
            assert lower - upper == pytest.approx(size * scale, abs=0.3)
            assert min(y for _, y in points) >= round(top, 2)
            assert drawing.texts[drawing.texts.index(name) + 1] == show_bytes(size)
    assert show_bytes(plan.memory_limit_bytes) in drawing.words
    assert ("over a limit" in drawing.words) != plan.fits
    if "far above" not in drawing.words:
        limit = floor - drawing.points("limit")[0][1]
        assert limit == pytest.approx(plan.memory_limit_bytes * scale, abs=0.5)


def test_activations_peak_where_a_stage_turns_from_forward_to_backward():
    plan = sp.estimate(chain(12, rows=2**16), h100(3), pp=3, micro_batch=2**13)
    drawing = Drawing(plan.picture("memory"))
    points = drawing.points("activations")
    highest = [x for x, y in points if y == min(y for _, y in points)]
    turn = 2 * drawing.place_of("forward pass")[0] - points[0][0]
    assert min(highest) <= turn <= max(highest) and max(highest) - min(highest) < FULL_BAR / 2


def devices_in(label):
    first, _, last = label.partition("-")
    return list(range(int(first), int(last) + 1)) if last else list(map(int, label.split(",")))


def holders(drawing, name):
    pattern = rf"{name}.*, row (\d+), column (\d+): (.*)"
    found = filter(None, (re.fullmatch(pattern, words) for words in drawing.shapes))
    return {(int(each[1]), int(each[2])): devices_in(each[3]) for each in found}


def test_every_device_of_a_strategy_holds_shards_that_multiply_to_its_result():
    info = sp.operator_info("MatMul", [(64, 128), (256, 128)], transpose_b=True)
    for strategy in info.strategies(h100(8)):
        drawing = Drawing(strategy.picture())
        grids = [holders(drawing, name) for name in ("Input 0", "Input 1", "Result")]
        for grid, splits in zip(grids, strategy.splits + strategy.output_splits, strict=True):
            assert max(grid) == (splits[0] - 1, splits[1] - 1)
            assert sorted(each for own in grid.values() for each in own) == list(range(8))
        for device in range(8):
            a, b, result = (next(at for at in grid if device in grid[at]) for grid in grids)
            assert a[1] == b[1] and result == (a[0], b[0])
        assert ("still to be added" in drawing.words) == (strategy.reduction_size > 1)


def test_a_weights_shards_are_on_the_ranks_that_the_plan_gives_them_to(plans):
    plan, name = plans["pipelined"], "model.layers.5.mlp.down_proj"
    grid = holders(Drawing(plan.picture("shards", name)), "Weight")
    starts = {rank: plan.share(f"{name}.weight", rank)[1].start for rank in range(4, 8)}
    assert grid == {(0, n): [r for r in starts if starts[r] == n * 384] for n in (0, 1)}


def test_many_shards_and_uneven_ones_say_so():
    info = sp.operator_info("MatMul", [(1001, 64), (64, 64)])
    drawing = Drawing(info.strategy(h100(512), [[256, 1], [1, 1]], allow_uneven=True).picture())
    assert holders(drawing, "Result")[255, 0] == [510, 511] and len(drawing.shapes) < 20
    assert "256 shards of up to 4 \N{MULTIPLICATION SIGN} 64" in drawing.words


@pytest.mark.parametrize(
    ("which", "layer"),
    [("searched", None), ("hostile", None)]
    + [(which, "model.layers.1") for which in ("llama", "pipelined", "experts")],
)
def test_a_layers_times_are_those_of_its_operators_and_collectives(plans, which, layer):
    plan = plans[which]
    drawing = Drawing(plan.picture("layer", layer))
    names = [name for name in plan.operators if name.startswith(layer or "")]
    assert all(name.removeprefix(f"{layer}.") in drawing.shapes for name in names)
    compute = sum(plan.operators[name]["seconds"] for name in names) * plan.micro_batches
    own = [each for each in plan.collectives if each["tensor"].startswith(layer or "")]
    traffic = sum(each["count"] * each["seconds"] for each in own)
    assert seconds_in(drawing.texts) == pytest.approx(compute + traffic, rel=1e-3)
    runs = re.findall(r"(\d+) (?:all-|reduce-|permute)", drawing.words)
    assert sum(map(int, runs)) == sum(each["count"] for each in own)


def test_a_layer_shows_layouts_and_says_which_others_are_like_it(plans):
    words = Drawing(plans["llama"].picture("layer")).words.replace("\N{MULTIPLICATION SIGN}", "x")
    assert re.search(r"layers run like this: model\.layers\.\{\d-\d\}", words)
    assert "weight 768/tp x 256, stored as" in words and "makes 16/dp x 128 x 768/tp" in words
    assert "makes 16/dp x 128 x 256, to be summed over tp" in words
    sizes = re.findall(r"reduce-scatter of (\S+ \S+) over tp", words)
    assert {parse_bytes(size, "") for size in sizes} == {4 * 128 * 256 * 2}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "schedule"])
def test_names_stay_text(plans, kind):
    drawing = Drawing(plans["hostile"].picture(kind))
    tags = {each.tag.rpartition("}")[2] for each in drawing.root.iter()}
    assert tags <= {"svg", "title", "pattern", "rect", "path", "text", "g", "defs", "use"}
    assert (HOSTILE in drawing.words) == (kind in ("shards", "layer"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["memroy"], "unknown picture 'memroy'; did you mean memory"),
        (["shards", "lm_haed"], "unknown operator 'lm_haed'; did you mean lm_head"),
        (["layer", "model.layer.1"], "did you mean model.layers.1"),
        (["time", "lm_head"], "leave out 'lm_head'"),
    ],
)
def test_a_mistyped_name_lists_the_near_ones(plans, arguments, message):
    with pytest.raises(sp.ShardplanError, match=message):
        plans["llama"].picture(*arguments)
