"""A small model, and estimates of it from settings files."""

import json
from pathlib import Path

import pytest

from shardplan.engines.transformers.settings.advice import Adviser
from tests.small_models import small_config


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A small Llama's config, in the working folder. Its matrices are large enough for 8 bits."""
    monkeypatch.chdir(tmp_path)
    config = small_config("llama") | {"hidden_size": 128, "intermediate_size": 256}
    Path("small.json").write_text(json.dumps(config | {"vocab_size": 2048}))
    return "small.json"


@pytest.fixture
def without_advice(monkeypatch):
    """Advice takes a dozen estimates, which only its own tests need."""
    monkeypatch.setattr(Adviser, "advice", lambda self: [])


@pytest.fixture
def estimate(command, model):
    """Gives the JSON of an estimate of the small model, and its warnings."""

    def run(*words, cluster="a100-80gb:2"):
        status, output, errors = command("estimate", model, "--cluster", cluster, "--json", *words)
        assert status == 0, errors
        return json.loads(output), " ".join(errors.split())

    return run
