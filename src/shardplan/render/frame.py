"""The axes of a plot."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from shardplan.render.canvas import LEFT, LINE, RIGHT, Canvas, text_width, through

_HEIGHT = 190
_MOST_STEPS = 5


class Axis(NamedTuple):
    """`show` writes a value. Ticks fall on round numbers of `unit`."""

    label: str
    show: Callable[[float], str]
    log: bool = False
    unit: float = 1


class Scale(NamedTuple):
    """From values to places on the canvas."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        """A range of one value has it in the middle."""
        low, high, own = map(math.log if self.log else float, (self.low, self.high, value))
        share = (own - low) / (high - low) if high > low else 0.5
        return self.start + share * (self.end - self.start)


def ticks(axis: Axis, values: Collection[float]) -> list[float]:
    """A few round numbers, from at most the least value to at least the largest."""
    if not values or min(values) == max(values):
        return list(values)[:1]
    low, high = min(values) / axis.unit, max(values) / axis.unit
    if axis.log and high > 10 * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        for leads in ((1, 2, 5), (1, 3), (1,)):
            every = [lead * 10.0**power for power in range(first, last + 1) for lead in leads]
            start, end = max(x for x in every if x <= low), min(x for x in every if x >= high)
            if len(marks := [x for x in every if start <= x <= end]) <= 2 * _MOST_STEPS:
                break
    else:
        least = (high - low) / _MOST_STEPS
        power = 10.0 ** math.floor(math.log10(least))
        step = next(lead * power for lead in (1, 2, 5, 10, 20) if lead * power >= least)
        marks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        if axis.log and not marks[0]:
            marks[0] = low
    return [mark * axis.unit for mark in marks]


def frame(
    canvas: Canvas, axis: Axis, values: Collection[float], widest: str = ""
) -> tuple[float, Scale]:
    """Draw a vertical axis and its grid, with room beside it for `widest`.

    Gives the plot's left edge, and the axis's scale.
    """
    log = axis.log and all(value > 0 for value in values)
    marks = ticks(axis._replace(log=log), values)
    canvas.paragraph(axis.label + ", on a logarithmic scale" * log)
    top = canvas.y + LINE * 3 / 4
    left = LEFT + max(map(text_width, [widest, *map(axis.show, marks)])) + 6
    scale = Scale(min(marks, default=0), max(marks, default=0), top + _HEIGHT, top, log)
    last = math.inf
    for mark in marks:
        canvas.line(through([(left, scale(mark)), (RIGHT, scale(mark))]), stroke_opacity=0.18)
        if last - scale(mark) >= LINE:
            canvas.text(left - 6, last := scale(mark), axis.show(mark), "end")
    canvas.line(through([(left, top), (left, scale.start), (RIGHT, scale.start)]))
    canvas.y = scale.start
    return left, scale
