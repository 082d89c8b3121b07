"""What all the tests share."""

import importlib
import itertools
import os
from collections import defaultdict
from pathlib import Path

import pytest

from shardplan.cli.main import main
from shardplan.operators.info import FAMILIES


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every case of the slow tests.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests go to one worker, and so do all that share an engine's processes."""
    cases, kept, dropped = defaultdict(itertools.count), [], []
    for item in items:
        folder, sample = item.path.parent, item.get_closest_marker("sample")
        group = folder.name if folder.parent.name == "engines" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        is_spare = sample and next(cases[item.function]) not in sample.args
        (dropped if is_spare and not config.getoption("thorough") else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def data():
    """The folder of published configs and measurements, which the repository doesn't hold."""
    folder = os.environ.get("SHARDPLAN_DATA") or pytest.skip("SHARDPLAN_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def engine():
    """Imports a framework. A missing one skips the test, but fails it where `CI` is set."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture(autouse=True)
def forget_declared_operators():
    yield
    for name in [name for name, family in FAMILIES.items() if not family.built_in]:
        del FAMILIES[name]


@pytest.fixture
def command(capsys):
    """Runs `shardplan` with some words, and gives its exit status, output and errors."""

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, words)))
        return ending.value.code, *capsys.readouterr()

    return run
