"""The notebooks in the docs run, and their results show themselves."""

from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("docs/notebooks/*.ipynb"))


@pytest.mark.engine
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.sample(0, 1, 3)
def test_a_notebook_runs_and_draws(engine, tmp_path, path):
    engine("torch")
    notebook = engine("nbformat").read(path, as_version=4)
    engine("nbclient").execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("<svg" in each.get("data", {}).get("text/html", "") for each in outputs)
