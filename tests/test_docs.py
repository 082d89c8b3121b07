"""The examples in the docs run, and the tables there list what the code has."""

import re
from pathlib import Path

import pytest

import shardplan as sp
from shardplan.hardware.presets import PRESETS
from shardplan.importers.huggingface.builtin import BUILT_IN
from shardplan.operators.registry import operator_types

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/usage.md", "python")), names)
    assert names["plan"].operators["up"]["splits"] == [[2, 1], [4, 1]]


def test_the_what_ifs_run(capsys):
    exec("\n".join(blocks("docs/exploring.md", "python")), {})
    assert "doesn't fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "word"), [("fine-tuning", "weights"), ("serving", "largest_batch")]
)
def test_the_jobs_run(capsys, job, word):
    exec("\n".join(blocks(f"docs/{job}.md", "python")), {})
    assert word in capsys.readouterr().out


def test_the_readmes_examples_run_and_give_its_picture(tmp_path, monkeypatch, capsys):
    """After a change to either, save the picture again."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("README.md", "python")), names)
    assert capsys.readouterr().out.count("Strategy(") == 3
    names["plan"].picture("baselines").save(tmp_path / "drawn.svg")
    assert (tmp_path / "drawn.svg").read_bytes() == (ROOT / "docs/baselines.svg").read_bytes()


def test_the_example_files_load(tmp_path):
    (tmp_path / "graph.json").write_text(blocks("docs/formats.md", "json")[0])
    (tmp_path / "cluster.toml").write_text(blocks("docs/formats.md", "toml")[0])
    plan = sp.plan(sp.load(tmp_path / "graph.json"), sp.Cluster.load(tmp_path / "cluster.toml"))
    assert plan.parameter_count == 4096 * 1024 and plan.memory_limit_bytes == 90 * 2**30


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("operators", operator_types().values()),
        ("hardware", PRESETS),
        ("usage", BUILT_IN),
        ("usage", [f"sp.{name}" for name in sp.__all__]),
        ("formats", [name for name in sp.Plan.__struct_fields__ if name != "_context"]),
    ],
)
def test_a_page_names_everything_of_its_kind(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [name for name in names if not re.search(rf"`{re.escape(name)}[`(.]", text)] == []


@pytest.mark.engine
def test_the_importers_examples_run(engine, capsys):
    engine("torch"), engine("jax")
    examples = blocks("docs/importers.md", "python")
    exec("\n".join(examples), {})
    assert capsys.readouterr().out.count("no plan searched can beat") == len(examples)
