"""A line plot, for sweeps."""

import itertools
import math
from collections.abc import Mapping, Sequence

from shardplan.render.canvas import (
    COLOURS,
    LEFT,
    LINE,
    RIGHT,
    Canvas,
    Picture,
    text_width,
    through,
)
from shardplan.render.frame import Axis, Scale, frame

Points = Sequence[tuple[float, float | None]]

_NO_FIT = "doesn't fit"
# Five marks and four dashes, so that twenty lines differ without their colours.
_MARKS = (
    "m-3.5 0a3.5 3.5 0 0 0 7 0a3.5 3.5 0 0 0-7 0",
    "m-3.2-3.2h6.4v6.4h-6.4z",
    "m0-4.5l4.2 7.5h-8.4z",
    "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
    "m0 4.5l4.2-7.5h-8.4z",
)
_DASHES = (None, "7 3", "2 3", "8 3 2 3")


def line_plot(title: str, x: Axis, y: Axis, series: Mapping[str, Points]) -> Picture:
    """A line for each series. A point whose y is None doesn't fit, and is marked below the plot."""
    canvas = Canvas(title)
    places = sorted({place for points in series.values() for place, _ in points})
    values = [value for points in series.values() for _, value in points]
    left, up = frame(canvas, y, [v for v in values if v is not None], _NO_FIT * (None in values))
    log = x.log and all(place > 0 for place in places)
    along = Scale(min(places, default=0), max(places, default=0), left + 14, RIGHT - 14, log)
    for number, (name, points) in enumerate(series.items()):
        ordered = sorted(points, key=lambda point: point[0])
        for _, run in itertools.groupby(ordered, lambda point: point[1] is None):
            if spots := [(along(place), up(value)) for place, value in run if value is not None]:
                _line(canvas, number, spots)
        lane = canvas.y + LINE
        for place, value in ordered:
            words = f"{name}, {x.show(place)}: {_NO_FIT if value is None else y.show(value)}"
            spot = along(place), lane if value is None else up(value)
            _mark(canvas, number, spot, words.removeprefix(", "), hollow=value is None)
        if any(value is None for _, value in points):
            canvas.text(left - 6, lane, _NO_FIT, "end")
            canvas.y = lane
    _label_places(canvas, x, places, along, up.start)
    canvas.text((left + RIGHT) / 2, canvas.y, x.label, "middle", room=RIGHT - left)
    canvas.y += LINE / 2
    for number, name in enumerate(series):
        if name:
            middle = canvas.y + LINE / 2
            _line(canvas, number, [(LEFT, middle), (LEFT + 36, middle)])
            _mark(canvas, number, (LEFT + 18, middle))
            canvas.paragraph(name, LEFT + 44)
    return canvas.picture()


def _label_places(
    canvas: Canvas, axis: Axis, places: Sequence[float], along: Scale, bottom: float
) -> None:
    """A tick at each place that was tried, and as many labels as have room."""
    free = -math.inf
    for place in places:
        half = text_width(axis.show(place)) / 2
        middle = min(along(place), RIGHT + LEFT / 2 - half)
        if is_labelled := middle - half >= free:
            canvas.text(middle, canvas.y + LINE, axis.show(place), "middle")
            free = middle + half + 8
        canvas.line(f"M{along(place):.1f} {bottom:.1f}v{7 if is_labelled else 3}")
    canvas.y += 2 * LINE + 2


def _line(canvas: Canvas, number: int, spots: Sequence[tuple[float, float]]) -> None:
    colour, dashes = COLOURS[number % len(COLOURS)], _DASHES[number % len(_DASHES)]
    canvas.line(through(spots), stroke=colour, stroke_width=2, stroke_dasharray=dashes)


def _mark(
    canvas: Canvas, number: int, spot: tuple[float, float], words: str = "", *, hollow: bool = False
) -> None:
    fill = "transparent" if hollow else COLOURS[number % len(COLOURS)]
    canvas.line(through([spot]) + _MARKS[number % len(_MARKS)], words, fill=fill, stroke_width=0.8)
