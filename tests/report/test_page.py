"""`shardplan export --to html`, as a file and in a browser."""

import os
import re
import shutil
from html import escape

import pytest

import shardplan as sp
from shardplan.render.lines import line_plot
from shardplan.render.tables import count_column
from shardplan.report.pictures.of_plan import KINDS
from tests.models import h100
from tests.report.drawings import HOSTILE

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync"
# The texts that leave their picture, or lie on another.
CLASHES = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  const whole = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
  const boxes = texts.map((text) => text.getBoundingClientRect());
  const leaves = (a) => a.left < whole.left || a.right > whole.right || a.bottom > whole.bottom;
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  const clashes = (a) => leaves(a) || boxes.some((b) => a !== b && meet(a, b));
  return texts.filter((_, at) => clashes(boxes[at])).map((text) => text.textContent);
})"""


@pytest.fixture
def exported(command, tmp_path):
    def export(plan):
        plan.save(tmp_path / "plan.json")
        path = tmp_path / "plan.html"
        assert command("export", tmp_path / "plan.json", "--to", "html", "--output", path)[0] == 0
        return path

    return export


@pytest.fixture(scope="module")
def browser(engine):
    playwright = engine("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE.split())


def test_it_holds_the_summary_the_pictures_and_every_operator(exported, plans):
    plan = plans["pipelined"]
    page = exported(plan).read_text(encoding="utf-8")
    assert str(plan).splitlines()[0].removeprefix("Step time").strip() in page
    assert page.count("<svg") == 6 and "Micro-batches held" in page
    assert "Costliest collectives" in page and "Next best" in page
    assert all(f"<tr><td>{name}</td>" in page for name in plan.operators)


def test_its_ids_are_unique_and_its_pictures_bring_no_style_sheet(exported, plans):
    page = exported(plans["llama"]).read_text(encoding="utf-8")
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids)) and page.count("<style") == 1
    assert set(re.findall(r'(?:href="|url\()#(\w+)', page)) <= set(ids)


def test_names_stay_text(exported, plans):
    page = exported(plans["hostile"]).read_text(encoding="utf-8")
    assert f"<td>{escape(HOSTILE)}</td>" in page and "<img" not in page


@pytest.mark.engine
def test_searching_keeps_the_rows_that_have_every_word(browser, exported, plans):
    plan, page, requests = plans["llama"], browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := exported(plan).as_uri())

    def found(words):
        page.get_by_role("searchbox").fill(words)
        return page.locator("#operators tbody tr:visible td:first-child").all_text_contents()

    assert found("K_PROJ") == [f"model.layers.{n}.self_attn.k_proj" for n in range(6)]
    assert found(" rmsnorm  layers.3. post") == ["model.layers.3.post_attention_layernorm"]
    assert page.locator("output").text_content() == f"1 of {len(plan.operators)}"
    assert found(".*") == [] and found("") == list(plan.operators)
    assert requests == [address]


@pytest.mark.engine
def test_nothing_overlaps_or_is_cut_off_on_a_laptop_or_a_phone(browser, exported, plan):
    page = browser.new_page()
    page.goto(exported(plan).as_uri())
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(CLASHES) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.engine
def test_text_and_lines_take_the_colour_of_the_page(browser, plans):
    page, pictures = browser.new_page(), (plans["searched"].picture(kind) for kind in KINDS[:-1])
    page.set_content(f'<body style="color: red">{"".join(p._repr_html_() for p in pictures)}')

    def colours(selector, part):
        script = f"(all) => all.map((element) => getComputedStyle(element).{part})"
        return set(page.eval_on_selector_all(selector, script))

    assert colours("text", "fill") == {"rgb(255, 0, 0)"}
    assert colours("path, use", "stroke") - {"none"} == {"rgb(255, 0, 0)"}


@pytest.mark.engine
def test_a_crowded_sweeps_labels_do_not_overlap(browser):
    series = {
        f"line {n} " * 9: [(2**power, None if power < n else 1e6 * power) for power in range(24)]
        for n in range(3)
    }
    page, axis = browser.new_page(), count_column("batch", "Batch")
    plots = [line_plot("A title " * 20, axis, axis, series, log_x) for log_x in (False, True)]
    page.set_content("".join(plot._repr_html_() for plot in plots))
    assert page.evaluate(CLASHES) == []


@pytest.mark.engine
def test_no_strategys_labels_overlap(browser):
    info, page = sp.operator_info("MatMul", [(4096, 4096), (4096, 4096)]), browser.new_page()
    every = [*info.strategies(h100(8)), *info.strategies(h100(4096))[::9]]
    page.set_content("".join(each.picture()._repr_html_() for each in every))
    assert page.locator("svg").count() == len(every) and page.evaluate(CLASHES) == []
