"""What all the tests share."""

import importlib
import os
from pathlib import Path

import pytest

from shardplan.cli.main import main
from shardplan.operators.info import FAMILIES


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests go to one worker, and so do all that share an engine's processes."""
    for item in items:
        is_shared = item.path.parent.parent.name == "exporters"
        item.add_marker(
            pytest.mark.xdist_group(item.path.parent.name if is_shared else item.path.stem)
        )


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
