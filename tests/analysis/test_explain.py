"""`explain` and `diff`, against plans that are solved again."""

import json
import random
from html import escape

import pytest

import shardplan as sp
from shardplan.cli.arguments import parse_pins
from tests.models import chain, h100, llama, mlps, saved
from tests.report.drawings import HOSTILE


def words(page, label):
    return " ".join(dict(page.facts)[label])


def reopened(plan, folder):
    plan.save(folder / "plan.json")
    return sp.Plan.load(folder / "plan.json")


def pinned(graph, plan, name, row, **request):
    return sp.plan(graph, h100(8), pins=parse_pins([f"{name}={row['pin']}"]), gap=0, **request)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj",
        "model.layers.0.self_attn.k_proj.weight",
        "model.layers.0.input_layernorm",
    ],
)
def test_an_alternative_costs_what_pinning_it_does(tmp_path, name):
    graph = llama(tmp_path, batch=8, seq=512, num_hidden_layers=1)
    request = {"mesh": "2x4", "micro_batch": None, "pp": 1, "target": "jax"}
    plan = reopened(sp.plan(graph, h100(8), gap=0, **request), tmp_path)
    options = list(plan.explain(name).tables["options"])
    for row in random.Random(name).sample(options, 2):
        again = pinned(graph, plan, name, row, **request)
        assert row["exact"] and row["step_seconds"] == pytest.approx(again.step_seconds, rel=1e-9)
        assert row["slower_by"] == pytest.approx(again.step_seconds / plan.step_seconds - 1)


def test_every_alternative_of_a_chain_costs_what_pinning_it_does():
    graph = chain(3)
    plan = sp.plan(graph, h100(8), mesh="2x4", gap=0)
    for name in ("layers.1", "w.2", "x"):
        for row in plan.explain(name).tables["options"]:
            again = pinned(graph, plan, name, row, mesh="2x4")
            assert row["step_seconds"] == pytest.approx(again.step_seconds, rel=1e-9)


def test_where_memory_binds_alternatives_are_called_estimates():
    graph = mlps([8192] * 4, 2)
    roomy = sp.plan(graph, h100(8), mesh="8", gap=0)
    tight = roomy.replan(memory=int(roomy.peak_memory_bytes * 0.8))
    assert "doesn't bind" in words(roomy.explain(), "Memory")
    assert "Memory binds" in words(tight.explain(), "Memory")
    page = tight.explain("layers.1.up")
    assert "estimates" in words(page, "Next best")
    assert not any(row["exact"] for row in page.tables["options"])


def test_it_says_why_options_are_ruled_out():
    odd = sp.plan(chain(1, rows=6), h100(4), mesh="4")
    assert "By size: splitting m (6) 4 ways" in words(odd.explain("layers.0"), "Ruled out")
    held = sp.plan(chain(2), h100(4), mesh="4", pins={"layers.0": [[4, 1], [1, 1]]})
    assert "By the pins" in words(held.explain("layers.0"), "Ruled out")
    # A quarter of the weight and its state takes 64 MiB, and the whole weight 24 more.
    wide = sp.plan(chain(1, rows=8, width=4096), h100(4), mesh="4", memory="70MiB")
    assert "fits in 70.00 MiB: 1 option, [1,1]" in words(wide.explain("w.0"), "Ruled out")
    jax = sp.plan(chain(1, width=1538), h100(4), mesh="4", target="jax")
    assert "By the target, since JAX" in words(jax.explain("w.0"), "Ruled out")


@pytest.mark.parametrize("flags", [{"zero": 3}, {"tp": 2, "pp": 2}, {"cp": 2, "tp": 2}])
def test_the_collectives_add_up_to_the_plans(tmp_path, flags):
    plan = sp.estimate(llama(tmp_path, num_hidden_layers=4), h100(8), **flags)
    rows = list(plan.explain().tables["collectives"])
    assert sum(row["count"] for row in rows) == sum(each["count"] for each in plan.collectives)
    total = sum(each["count"] * each["seconds"] for each in plan.collectives)
    assert sum(row["seconds"] for row in rows) * plan.stages == pytest.approx(total)
    assert "Next best" in str(plan.explain("model.layers.3.mlp.down_proj"))


def test_a_collective_shows_the_two_layouts_that_cause_it():
    pins = {"layers.0": [[1, 1], [1, 4]], "layers.1": [[4, 1], [1, 1]]}
    plan = sp.plan(chain(2), h100(4), mesh="tp=4", pins=pins, inference=True)
    (row,) = plan.explain().tables["collectives"]
    assert (row["tensor"], row["kind"]) == ("layers.0", "all-to-all")
    assert (row["from"], row["to"]) == ("[1,tp]", "[tp,1]")


def test_a_diffs_parts_add_up_to_the_change():
    before = sp.plan(chain(3), h100(8), mesh="2x4")
    after = before.replan(pins={"layers.*": [[1, 2], [2, 4]]})
    page = before.diff(after)
    time, memory = (sum(row["change"] for row in page.tables[k]) for k in ("time", "memory"))
    assert time == pytest.approx(after.step_seconds - before.step_seconds)
    assert memory == after.peak_memory_bytes - before.peak_memory_bytes
    assert "pin on layers.*: none -> [[1,2],[2,4]]" in words(page, "Asked")
    assert "[[1,x],[x,y]]" in {row["after"] for row in page.tables["layouts"]}
    assert not before.diff(before).tables["layouts"]


def test_the_commands_print_the_same_from_files(command, tmp_path):
    before = sp.plan(chain(2), h100(4))
    after = before.replan(batch=1536)
    before.save(first := tmp_path / "a.json")
    after.save(second := tmp_path / "b.json")
    assert command("explain", first) == (0, f"{before.explain()}\n", "")
    assert command("explain", first, "LAYERS.1") == (0, f"{before.explain('layers.1')}\n", "")
    assert command("diff", first, second) == (0, f"{before.diff(after)}\n", "")
    status, _, error = command("explain", first, "layer.1")
    assert status == 2 and "layers.1" in error
    assert "did you mean" in command("explain", first, "yer")[2]


def without_a_layout(content):
    del content["private"]["stages"][0]["tensors"]["w.0"]


@pytest.mark.parametrize("words", [["explain"], ["sweep"], ["export", "--to", "html"]])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content.update(format=99), "format 99"),
        (lambda content: content.pop("operators"), "damaged"),
        (lambda content: content["private"]["graph"].pop("nodes"), "damaged"),
        (lambda content: content["operators"].pop("layers.0"), "damaged"),
        (without_a_layout, "damaged"),
        (lambda content: content.update(step_seconds=0), "damaged"),
        (lambda content: content["memory_bytes_by_kind"].pop("optimizer"), "damaged"),
        (lambda content: content["private"]["graph"].pop("tokens"), "damaged"),
        (lambda content: content["private"]["request"].update(gap=-1), "damaged"),
    ],
)
def test_a_damaged_or_newer_plan_exits_2_and_says_which(command, tmp_path, words, damage, message):
    damage(content := json.loads(sp.plan(chain(1), h100(2)).to_json()))
    path = saved(tmp_path, content, "plan.json")
    for status, output, error in (command(*words, path), command("diff", path, path)):
        assert (status, output) == (2, "") and "plan.json" in error and message in error


def test_names_stay_text():
    graph = sp.Graph(HOSTILE)
    weight = graph.parameter("=HYPERLINK(1)", (4096, 4096))
    graph.op("MatMul", graph.input("x", (65536, 4096)), weight, name=HOSTILE)
    plan = sp.plan(graph, h100(4), mesh="4")
    by_rows = plan.replan(pins={HOSTILE: [[4, 1], [1, 1]]})
    for page in (plan.explain(HOSTILE), plan.diff(by_rows)):
        assert HOSTILE in str(page)
        assert escape(HOSTILE) in page._repr_html_() and "<img" not in page._repr_html_()
    assert "\n'=HYPERLINK(1)," in by_rows.explain().tables["collectives"].to_csv()
