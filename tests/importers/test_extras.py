"""Optional packages: what is said without them, and what is asked of the Hub."""

import sys
from types import SimpleNamespace

import pytest

import shardplan as sp
from tests.models import LLAMA, saved


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("torch", "torch", lambda folder: sp.from_torch(object())),
        ("jax", "jax", lambda folder: sp.from_jax(print, {})),
        ("onnx", "onnx", lambda folder: sp.load(saved(folder, {}, "model.onnx"))),
        ("huggingface_hub", "hub", lambda folder: sp.load("owner/model")),
        (
            "transformers",
            "transformers",
            lambda folder: sp.load(saved(folder, {"model_type": "t5"})),
        ),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, tmp_path, module, extra, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sp.ShardplanError, match=rf"needs {module} .*\[{extra}\]"):
        use(tmp_path)


def test_an_id_fetches_its_config_and_nothing_else(monkeypatch, tmp_path):
    asked = []

    def download(*request):
        asked.append(request)
        if request[0] != "owner/model-1.5":
            raise OSError("404 Client Error")
        return saved(tmp_path, LLAMA)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert sp.load("owner/model-1.5").nodes == sp.load(saved(tmp_path, LLAMA)).nodes
    assert asked == [("owner/model-1.5", "config.json")]
    with pytest.raises(sp.ShardplanError, match=r"owner/gone is not a file.*404.*check the id"):
        sp.load("owner/gone")
