"""The manual's links lead somewhere, and its lists name all that the code has."""

import re

import pytest

import shardplan as sp
from shardplan.hardware.presets import PRESETS
from shardplan.importers.huggingface.builtin import BUILT_IN
from shardplan.operators.registry import operator_types
from tests.docs.pages import PAGES, ROOT, anchors, read, relative_links, title


@pytest.mark.parametrize("page", [*PAGES, ROOT / "strategies/README.md"], ids=title)
def test_links_and_anchors_resolve(page):
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links("README.md")}
    assert [title(page) for page in PAGES[1:] if page not in linked] == []


def test_the_scripts_that_pages_name_exist():
    """Benchmarks take too long to run here."""
    text = "".join(map(read, PAGES))
    modules = re.findall(r"python\s+-m\s+(tests[\w.]+)", text)
    scripts = [f"{module.replace('.', '/')}.py" for module in modules]
    scripts += re.findall(r"python\s+(tests/\S+\.py)", text)
    assert scripts and [script for script in scripts if not (ROOT / script).is_file()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/operators", operator_types().values()),
        ("reference/hardware", PRESETS),
        ("guides/models", BUILT_IN),
        ("reference/python", [f"sp.{name}" for name in sp.__all__]),
        ("reference/formats", [name for name in sp.Plan.__struct_fields__ if name[0] != "_"]),
    ],
    ids=["operators", "presets", "built-in models", "public names", "plan keys"],
)
def test_a_page_names_everything_of_its_kind(page, names):
    text = read(f"docs/{page}.md")
    assert [name for name in names if not re.search(rf"`{re.escape(name)}[`(.]", text)] == []
