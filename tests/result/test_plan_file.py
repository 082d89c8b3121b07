"""Saving and opening plans."""

import gzip
import json
from pathlib import Path

import pytest

import shardplan as sp
from shardplan.operators.info import FAMILIES
from tests.models import chain, h100, llama, saved

KEYS = """format status step_seconds lower_bound_seconds peak_memory_bytes memory_limit_bytes
parameter_count trained_parameter_count mesh operators tensors micro_batches stages collectives
baselines fallbacks"""
RELEASED = Path(__file__).with_name("released")


@pytest.fixture(scope="module")
def plan():
    return sp.plan(chain(2), h100(4), mesh="dp=2,tp=2", pins={"layers.0": [["dp", 2], [2, 1]]})


def test_the_keys_are_attributes(plan):
    content = json.loads(plan.to_json())
    for key in KEYS.split():
        assert content[key] == getattr(plan, key)


def test_a_saved_plan_opens_whole(tmp_path):
    plan = sp.plan(llama(tmp_path), h100(4), freeze="*.mlp", precision="bf16-autocast")
    plan.save(tmp_path / "plan.json")
    opened = sp.Plan.load(tmp_path / "plan.json")
    assert opened == plan and str(opened) == str(plan) and opened.to_json() == plan.to_json()


def test_a_saved_plan_holds_the_graph_to_solve_again(plan, tmp_path):
    private = json.loads(plan.to_json())["private"]
    graph = sp.load(saved(tmp_path, private["graph"]))
    assert sp.plan(graph, h100(4), mesh="dp=2,tp=2", pins=private["request"]["pins"]) == plan


def assert_holds_all_of(old, new):
    """A later release may add keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds_all_of(value, new[key])
    else:
        assert old == new


def test_format_1_opens_whole():
    path = Path(__file__).with_name("format_1.json")
    opened = sp.Plan.load(path)
    saved_again = json.loads(opened.to_json())
    assert_holds_all_of(json.loads(path.read_text()), saved_again)
    assert "layers.0" in str(opened)


@pytest.mark.parametrize("path", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
def test_a_released_plan_opens_whole(path, tmp_path):
    """Release 0.1.0 saved these. Never save them again."""
    (tmp_path / "plan.json").write_bytes(text := gzip.decompress(path.read_bytes()))
    opened = sp.Plan.load(tmp_path / "plan.json")
    assert_holds_all_of(json.loads(text), json.loads(opened.to_json()))
    for name, record in opened.operators.items():
        assert list(map(list, opened.strategy(name).splits)) == record["splits"]
    has_partial_bound = "bound says nothing of" in " ".join(str(opened).split())
    assert has_partial_bound == ("untried" in path.name)


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(plan, tmp_path):
    (tmp_path / "plan.json").write_text(plan.to_json(), encoding="utf-8-sig", newline="\r\n")
    assert sp.Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "format 99.*upgrade"),
        ({"format": None}, "not a plan"),
        ({"step_seconds": "soon"}, "damaged.*step_seconds"),
    ],
)
def test_a_bad_plan_file_is_named(plan, tmp_path, change, message):
    path = saved(tmp_path, json.loads(plan.to_json()) | change, "plan.json")
    with pytest.raises(sp.ShardplanError, match=rf"plan\.json: .*{message}"):
        sp.Plan.load(path)


def test_a_failed_save_leaves_the_old_file(plan, tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(sp.ShardplanError, match=r"plan\.json: No space"):
        plan.save(tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def edit_listed_splits(content, splits):
    content["operators"]["layers.0"]["splits"] = splits


def edit_listed_axes(content, axes):
    content["tensors"]["w.0"]["axes"] = axes


def edit_layout(content, stop):
    content["private"]["stages"][0]["tensors"]["layers.0"]["held"] = stop


def edit_layout_and_splits(content, weight):
    """Both views agree, but the weight's columns are split and the result's are not."""
    content["private"]["stages"][0]["operators"]["layers.0"]["inputs"][1] = weight
    edit_listed_splits(content, [[2, 2], [1, 2]])


def edit_size(content, rows):
    """The same layouts, for rows that they don't divide."""
    content["private"]["graph"]["tensors"]["x"]["shape"][0] = rows


@pytest.mark.parametrize(
    ("edit", "value", "message"),
    [
        (edit_listed_splits, [[3, 1], [1, 1]], r"layers.0 lists the splits \[\[3, 1\]"),
        (edit_listed_splits, [[4, 1], [1, 1]], "only a pin can change them"),
        (edit_listed_splits, [[2, 2]], "layers.0 lists the splits"),
        (edit_listed_axes, [[7], []], "axes listed for w.0"),
        (edit_layout, "S0 S0", "can't have the layout S0 S0"),
        (edit_layout, "S2 R", "can't have the layout S2 R"),
        (edit_layout, "S0/5 R", "can't have the layout S0/5 R"),
        (edit_layout_and_splits, "R S1", "layers.0, MatMul.* can't be split as its layouts say"),
        (edit_size, 6145, "the shape listed for x is not its graph's"),
    ],
)
def test_edited_splits_are_refused_on_loading(plan, tmp_path, edit, value, message):
    content = json.loads(plan.to_json())
    edit(content, value)
    with pytest.raises(sp.ShardplanError, match=rf"plan\.json: the plan is damaged: .*{message}"):
        sp.Plan.load(saved(tmp_path, content, "plan.json"))


def test_a_plan_opens_before_its_users_operator_is_declared(tmp_path):
    class Scan(sp.OperatorInfo):
        def declare(self):
            return self.infer_rule("batch time -> batch time", whole=["time"])

    plan = sp.plan(sp.operator_info("Scan", [(64, 4096)]), h100(4))
    plan.save(tmp_path / "plan.json")
    del FAMILIES["Scan"]
    assert sp.Plan.load(tmp_path / "plan.json") == plan
