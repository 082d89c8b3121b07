"""Processes of the Python that `SHARDPLAN_MINDSPORE_PYTHON` names, which has MindSpore."""

import json
import os
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.engines.mindspore import simulation

VARIABLE = "SHARDPLAN_MINDSPORE_PYTHON"
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Starts a process on some simulated devices, or on the CPU, and gives a caller of its jobs."""
    if not (python := os.environ.get(VARIABLE)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{VARIABLE} is not set")
    home = tmp_path_factory.mktemp("cuda")
    build = f"from {simulation.__name__} import build; build({str(home)!r})"
    subprocess.run([python, "-c", build], cwd=ROOT, check=True)

    def start(devices=None):
        folder = tmp_path_factory.mktemp("mindspore")
        environment = simulation.environment(home, devices) if devices else dict(os.environ)
        environment |= {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
            "MS_DEV_SAVE_GRAPHS": "1" if devices else "0",
            "MS_DEV_SAVE_GRAPHS_PATH": str(folder / "graphs"),
            "MS_DEV_DUMP_IR_PASSES": "validate",
        }
        command, pipe = [python, "-m", "tests.engines.mindspore.jobs"], subprocess.PIPE
        log = stack.enter_context((folder / "log").open("w"))
        process = stack.enter_context(
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, cwd=folder, env=environment, text=True
            )
        )

        def run(job, *arguments, **keywords):
            print(json.dumps([job, arguments, keywords]), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or '{"error": "the process ended"}')
            assert "error" not in answer, (
                f"{answer['error']}\n{(folder / 'log').read_text()[-2000:]}"
            )
            return answer["value"]

        return run

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def mindspore(fresh):
    """The same, with one process for each number of devices."""
    return cache(fresh)
