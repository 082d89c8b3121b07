"""Optional packages: what is said without them."""

import sys

import pytest

import shardplan as sp
from tests.models import saved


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
