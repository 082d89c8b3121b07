"""What all the tests share."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of published configs and measurements, which the repository doesn't hold."""
    folder = os.environ.get("SHARDPLAN_DATA") or pytest.skip("SHARDPLAN_DATA is not set")
    return Path(folder)
