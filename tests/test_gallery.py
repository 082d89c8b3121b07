"""The worked problems in `strategies/`, solved again."""

import json
import shlex
from pathlib import Path

import pytest

import shardplan as sp

FOLDERS = sorted(path.parent for path in Path(__file__).parents[1].glob("strategies/*/request.sh"))


def test_there_are_at_least_five():
    assert len(FOLDERS) >= 5


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_solving_again_gives_the_saved_plan(command, monkeypatch, folder):
    """After a change to the cost model, run `sh request.sh` in each folder and read the diff."""
    monkeypatch.chdir(folder)
    _, *words, _, output = shlex.split((folder / "request.sh").read_text(), comments=True)
    saved, solved = sp.Plan.load(output), json.loads(command(*words, "--json")[1])
    assert solved["step_seconds"] == pytest.approx(saved.step_seconds, rel=1e-6)
    assert (solved["mesh"], solved["tensors"]) == (saved.mesh, saved.tensors)
    assert solved["peak_memory_bytes"] == saved.peak_memory_bytes
