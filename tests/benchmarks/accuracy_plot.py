"""Predicted against measured, as an SVG with a logarithmic panel for each set of runs."""

import math
from html import escape
from typing import NamedTuple

COLUMNS, SIDE, LEFT, ABOVE, BELOW, RIGHT = 3, 230, 58, 52, 48, 16
BAND = 1.1
STYLE = (
    "text{font:12px sans-serif;fill:#222;text-anchor:middle}.title{font-weight:bold;font-size:14px}"
    ".left{text-anchor:end}.grid{stroke:#e2e2e2}.frame{fill:none;stroke:#777}.band{fill:#fbdfae}"
    ".exact{stroke:#a86400}.runs{stroke:#14549c;stroke-opacity:.6;stroke-width:4.5;"
    "stroke-linecap:round}"
)


class Panel(NamedTuple):
    title: str
    note: str
    quantity: str
    points: list[tuple[float, float]]  # measured, predicted


def plot(panels):
    width, height = LEFT + SIDE + RIGHT, ABOVE + SIDE + BELOW
    size = COLUMNS * width, math.ceil(len(panels) / COLUMNS) * height
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size[0]} {size[1]}">',
        f'<style>{STYLE}</style><rect width="{size[0]}" height="{size[1]}" fill="#fff"/>',
    ]
    for index, panel in enumerate(panels):
        corner = index % COLUMNS * width + LEFT, index // COLUMNS * height + ABOVE
        lines += [f'<g transform="translate{corner}">', *drawn(panel), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def ticks(low, high):
    leads = (1, 2, 5) if high / low < 100 else (1,)
    marks = (lead * 10.0**power for power in range(-3, 5) for lead in leads)
    return [mark for mark in marks if low <= mark <= high]


def drawn(panel):
    low, high = min(map(min, panel.points)) / 1.3, max(map(max, panel.points)) * 1.3

    def along(value):
        return round(SIDE * math.log(value / low) / math.log(high / low), 1)

    middle, band = SIDE / 2, along(low * BAND)
    yield f'<text class="title" x="{middle}" y="-26">{escape(panel.title)}</text>'
    yield f'<text x="{middle}" y="-9">{escape(panel.note)}</text>'
    for mark in ticks(low, high):
        x, y = along(mark), round(SIDE - along(mark), 1)
        yield f'<path class="grid" d="M{x} 0V{SIDE}M0 {y}H{SIDE}"/>'
        yield f'<text x="{x}" y="{SIDE + 16}">{mark:g}</text>'
        yield f'<text class="left" x="-6" y="{y + 4:g}">{mark:g}</text>'
    inner = round(SIDE - band, 1)
    yield f'<path class="band" d="M0 {SIDE}V{inner}L{inner} 0H{SIDE}V{band}L{band} {SIDE}Z"/>'
    yield f'<path class="exact" d="M0 {SIDE}L{SIDE} 0"/>'
    dots = (f"M{along(x)} {SIDE - along(y):.1f}h.1" for x, y in panel.points)
    yield f'<path class="runs" d="{"".join(dict.fromkeys(dots))}"/>'
    yield f'<rect class="frame" width="{SIDE}" height="{SIDE}"/>'
    quantity = escape(panel.quantity)
    yield f'<text x="{middle}" y="{SIDE + 34}">measured {quantity}</text>'
    yield f'<text transform="rotate(-90)" x="-{middle}" y="-38">predicted {quantity}</text>'
