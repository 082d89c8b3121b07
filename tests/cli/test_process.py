"""The command as a process: Ctrl-C at chosen moments, and an installation it can't write to."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import shardplan as sp
from shardplan.search.progress import Progress
from tests.models import MLP, saved

# Runs `python -m shardplan`, and does something as the command first imports one module.
AT_AN_IMPORT = """
import runpy, signal, sys, time

signal.signal(signal.SIGINT, signal.default_int_handler)

def ctrl_c():
    signal.raise_signal(signal.SIGINT)

def ctrl_c_in_a_library_that_hides_it():
    try:
        ctrl_c()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

def ctrl_c_in_a_finaliser():
    type("Garbage", (), {"__del__": lambda self: ctrl_c()})()
    for _ in range(1000):
        time.sleep(0.01)

module, action = sys.argv.pop(1), globals()[sys.argv.pop(1)]
sys.addaudithook(lambda event, details: event == "import" and details[0] == module and action())
runpy.run_module("shardplan", run_name="__main__")
"""


def python(*words, **options):
    words = [sys.executable, *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("module", "action"),
    [
        ("shardplan.cli.process", "ctrl_c"),
        ("numpy", "ctrl_c_in_a_library_that_hides_it"),
        ("shardplan.operators.descriptions", "ctrl_c_in_a_library_that_hides_it"),
        ("shardplan.operators.descriptions", "ctrl_c_in_a_finaliser"),
    ],
)
def test_ctrl_c_during_an_import_is_quiet(module, action):
    words = ["strategies", "ReLU", "8x8", "--cluster", "h100:2"]
    ended = python("-c", AT_AN_IMPORT, module, action, *words)
    assert (ended.returncode, ended.stdout, ended.stderr) == (130, "", "")


def test_nothing_loads_before_the_command_can_handle_ctrl_c():
    script = (
        "import sys; old = {*sys.modules}; import shardplan.cli.main; print(*{*sys.modules} - old)"
    )
    loaded = sorted(python("-c", script).stdout.split())
    assert loaded == ["shardplan", "shardplan.cli", "shardplan.cli.main"]


def test_every_public_name_is_found():
    assert [getattr(sp, name).__name__ for name in sp.__all__] == sp.__all__


def test_ctrl_c_once_there_is_a_plan_gives_it(command, tmp_path, monkeypatch):
    def ctrl_c(done, total):
        raise KeyboardInterrupt

    bar = nullcontext(Progress(ctrl_c))
    monkeypatch.setattr("shardplan.cli.planning.progress_bar", lambda _: bar)
    words = "plan", saved(tmp_path, MLP), "--cluster", "h100:4", "--json"
    status, output, errors = command(*words)
    assert (status, errors) == (0, "") and json.loads(output)["stopped_early"]


def test_ctrl_c_before_solve_has_an_answer_is_quiet(command, monkeypatch):
    def ctrl_c(search):
        raise KeyboardInterrupt

    monkeypatch.setattr("shardplan.solver.anytime.Anytime.start", ctrl_c)
    assert command("solve", "problem.json", "--time-limit", "30s") == (130, "", "")


@pytest.mark.engine
def test_loops_compile_where_nothing_can_be_written(tmp_path):
    """Root ignores permissions, so files stand where numba would make its folders."""
    package = tmp_path / "shardplan"
    shutil.copytree(Path(sp.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "solver/local/__pycache__"
    blocked.touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    (package / "solver/local/loop.py").write_text(
        "from shardplan.solver import compiling\n"
        "from shardplan.solver.local import restarts\n"
        "add = lambda x: x + 1\n"
        "print(compiling.can_keep_compiled_code(add), compiling.compiled(add)(1))"
    )
    ended = python("-m", "shardplan.solver.local.loop", cwd=tmp_path, env=os.environ | folders)
    assert (ended.stdout, ended.stderr) == ("False 2\n", "")
