"""The line plot of sweeps."""

from xml.etree import ElementTree

import pytest

from shardplan.render.frame import Axis
from shardplan.render.lines import line_plot
from tests.report.drawings import HOSTILE, SVG, Drawing

PLAIN = Axis("x", "{:g}".format)
LOG = PLAIN._replace(log=True)


@pytest.mark.parametrize(
    ("axis", "values"), [(PLAIN, (20, 30, 40)), (LOG, (10, 100, 1000)), (LOG, (2, 4, 8))]
)
def test_points_lie_at_their_ticks_and_even_steps_apart(axis, values):
    drawing = Drawing(line_plot("t", axis, axis, {"a": [(v, v) for v in values]}))
    xs, ys = zip(*(drawing.points(f"a, {v}:")[0] for v in values), strict=True)
    assert ys == pytest.approx([drawing.height_of(str(v)) for v in values], abs=0.1)
    assert xs[1] - xs[0] == pytest.approx(xs[2] - xs[1], abs=0.2) and xs[0] < xs[1]
    assert ys[1] - ys[0] == pytest.approx(ys[2] - ys[1], abs=0.2) and ys[0] > ys[1]


def test_a_point_that_does_not_fit_says_so_below_the_plot():
    drawing = Drawing(line_plot("t", PLAIN, PLAIN, {"a": [(1, None), (2, 5), (3, 4)]}))
    ((_, y),) = drawing.points("a, 1: doesn't fit")
    assert y == drawing.height_of("doesn't fit") > drawing.points("a, 3")[0][1]


@pytest.mark.parametrize("points", [[], [(1, None)], [(1, 2)], [(0, 0), (1, 3)], [(1, 2), (2, 2)]])
def test_a_plot_of_next_to_nothing_has_all_its_points(points):
    assert len(Drawing(line_plot("t", LOG, LOG, {"a": points})).shapes) == len(points)


def test_names_stay_text_in_a_saved_file(tmp_path):
    axis = PLAIN._replace(label=HOSTILE)
    line_plot(HOSTILE, axis, axis, {HOSTILE: [(1, 2)], "\0": []}).save(tmp_path / "plot.svg")
    texts = ElementTree.parse(tmp_path / "plot.svg").iter(f"{SVG}text")
    assert [each.text for each in texts].count(HOSTILE) == 4
