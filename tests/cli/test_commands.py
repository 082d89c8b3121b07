"""The command line, as a user types it."""

import json
import re
import shlex
import sys

import pytest

import shardplan as sp
from tests.models import LLAMA, MLP, h100, saved


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, MLP, "mlp.json")
    saved(tmp_path, LLAMA, "config.json")
    (tmp_path / "cut.json").write_text(json.dumps(MLP)[:70])
    (tmp_path / "deep.json").write_text("[" * 100_000)
    (tmp_path / "twice.json").write_text('{"tensors": {"x": {}, "x": {}}}')
    (tmp_path / "old.json").write_text("old")


def test_json_and_the_saved_plan_are_the_librarys_plan(command):
    words = "plan mlp.json --cluster H100:8 --mesh dp=2,tp=4 --memory '70 GiB' --json"
    status, out, errors = command(
        *shlex.split(words), "--pin", "up=[[dp,1],[4,1]]", "--output", "p"
    )
    pins = {"up": [["dp", 1], [4, 1]]}
    plan = sp.plan(sp.load("mlp.json"), h100(8), mesh="dp=2,tp=4", memory="70GiB", pins=pins)
    assert (status, errors) == (0, "")
    assert json.loads(out) == json.loads(plan.to_json()) and sp.Plan.load("p") == plan


def test_options_reach_the_plan(command):
    words = "plan . --cluster a100-40gb:6 --per-node 3 --network 100Gb/s --batch 12 --seq 64"
    _, out, _ = command(
        *words.split(), "--freeze", "*.mlp.*", "--optimizer", "SGD", "--mesh", "2x3"
    )
    trained = 2 * 512 * 256 + 5 * 256 + 2 * (2 * 256 * 256 + 2 * 256 * 64)
    for expected in ("2 nodes of 3", "100 Gb/s", "12 x 64", "sgd", f"({trained:,} trained)"):
        assert expected in " ".join(out.split())


def test_strategies_are_listed_cheapest_first(command):
    words = "strategies matmul 8192x4096 14336x4096 --attr transpose_b=true --cluster h100:8"
    status, out, _ = command(*words.split())
    info = sp.operator_info("MatMul", [(8192, 4096), (14336, 4096)], transpose_b=True)
    listed = [json.loads(line.split()[0]) for line in out.splitlines() if line.startswith("[")]
    assert status == 0
    assert listed == [list(map(list, each.splits)) for each in info.strategies(h100(8))]


def test_a_terminal_gets_a_progress_bar_on_standard_error(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    _, out, errors = command("plan", "mlp.json", "--cluster", "h100:4", "--json")
    assert "Candidates" in errors and json.loads(out)["format"] == 1


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("lama3-8b", 2, "unknown model 'lama3-8b'.*did you mean llama3-8b"),
        ("missing.json", 2, "missing.json: No such file"),
        ("cut.json", 2, "cut.json: .*cut short"),
        ("deep.json", 2, "deep.json: nested too deeply"),
        ("twice.json", 2, "twice.json: duplicate name 'x'"),
        ("mlp.json --batch 4", 2, "states its own shapes"),
        ("config.json --batch 0", 2, "batch is 0"),
        ("mlp.json --cluster h1000:8", 2, "unknown device 'h1000'; did you mean h100"),
        ("mlp.json --cluster h100", 2, "no device count; write it like h100:8"),
        ("mlp.json --cluster h100:262145", 2, "262145.*262,144"),
        ("mlp.json --mesh 4x4", 2, "holds 16 devices but the cluster has 8"),
        ("mlp.json --memory 70", 2, "no unit.*70GiB"),
        ("mlp.json --network 400", 2, "no unit.*400Gb/s"),
        ("mlp.json --gap 5", 2, "gap '5' is unclear"),
        ("mlp.json --pin upp=[[2,1],[1,1]]", 2, "'upp' matches no operator.*did you mean up"),
        ("mlp.json --pin up=[[3,1],[1,1]]", 2, "up: .*4,?096.* can't be split 3 ways; pin 1, 2"),
        ("mlp.json --pin up=[[2,1],[1,1]", 2, "is unclear; write it like"),
        ("mlp.json --pin up=[[2,2],[1,1]]", 2, "up: .* is whole, but .* split 2 ways"),
        ("mlp.json --pin up=[[2,1],[1,1]] --mesh 8", 2, "mesh x=8 can't satisfy the pins up="),
        ("mlp.json --pin w=[tp,1]", 2, "unknown mesh axis 'tp'"),
        ("mlp.json --freeze v", 2, "'v' matches no parameter"),
        ("mlp.json --optimizer adamww", 2, "did you mean adamw"),
        ("mlp.json --output mlp.json", 2, "would replace an input"),
        ("mlp.json --output nowhere/plan.json", 2, "a folder that exists"),
        ("mlp.json --memory 1MiB", 3, "no plan fits in 1.00 MiB.*least memory.*MiB.*optimi"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(command, tmp_path, words, status, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ending, out, errors = command("plan", "--cluster=h100:8", "--output=old.json", *words.split())
    assert (ending, out, errors.count("\n")) == (status, "", 1)
    assert re.match(f"error: .*{message}", errors), errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
