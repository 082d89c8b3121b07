"""A picture, and the sheet that it is drawn on from the top down."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan import files
from shardplan.render.html import rendered

# Narrow enough to read on a phone.
WIDTH = 440
LEFT, RIGHT = 10, WIDTH - 10
FONT, LINE = 12, 16
# Okabe and Ito's colours, which colour-blind readers can tell apart. Text and lines take the
# page's own colour, so a picture suits any background.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
INK = "currentColor"
# Each colour of an area has its own hatching, on a tile of 8 by 8.
_HATCHINGS = ("M0 0", "M0 8L8 0", "M2 2h.5M6 6h.5", "M0 0L8 8", "M4 0V8", "M0 4H8")


class Element(NamedTuple):
    """`words` are a text's content, or a shape's tooltip."""

    tag: str
    attributes: Mapping[str, object]
    words: str


@dataclass(frozen=True, repr=False)
class Picture:
    """An SVG drawing. It shows itself in a notebook."""

    title: str
    height: int
    elements: Sequence[Element]
    paints: Mapping[str, tuple[str, str]]

    def __repr__(self) -> str:
        return f"Picture({self.title!r})"

    def _repr_html_(self) -> str:
        return rendered("picture.html", picture=self, width=WIDTH, alone=False)

    def save(self, path: files.PathLike) -> None:
        """Write it as an SVG file."""
        files.write(path, rendered("picture.svg", picture=self, width=WIDTH, alone=True).encode())


def text_width(words: str, bold: bool = False) -> float:
    """An estimate that errs on the wide side, since the reader's font isn't known."""

    def ems(letter: str) -> float:
        if letter in "mwMW%@\N{HORIZONTAL ELLIPSIS}" or unicodedata.east_asian_width(letter) == "W":
            return 1.0
        return 0.34 if letter in " .,:;'/()[]{}-fijlrt" else 0.75 if letter.isupper() else 0.59

    return sum(map(ems, words)) * FONT * (1.1 if bold else 1)


def shortened(words: str, room: float, bold: bool = False) -> str:
    """With its middle left out, if it is wider than `room`."""
    short, kept = words, min(len(words), WIDTH) // 2
    while kept and text_width(short, bold) > room:
        kept -= 1
        short = f"{words[:kept]}\N{HORIZONTAL ELLIPSIS}{words[len(words) - kept :]}"
    return short


def wrapped(words: str, room: float, bold: bool = False) -> list[str]:
    """As lines. A number stays with its unit."""
    lines: list[str] = []
    for word in re.split(r"(?<!\d) | (?![A-Za-z])", words):
        if lines and text_width(longer := f"{lines[-1]} {word}", bold) <= room:
            lines[-1] = longer
        else:
            lines.append(word)
    return lines


def through(points: Iterable[tuple[float, float]]) -> str:
    """The path that joins some points."""
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


class Canvas:
    """`y` is the top of what is still blank."""

    def __init__(self, title: str, *notes: str) -> None:
        self._title, self.y = _printable(title), 6.0
        self._elements: list[Element] = []
        self._paints: dict[str, tuple[str, str]] = {}
        self.paragraph(title, bold=True)
        for note in notes:
            self.paragraph(note)
        self.y += 10

    def add(self, tag: str, words: str = "", **attributes: object) -> None:
        """An underscore in an attribute's name stands for a hyphen."""
        own = {
            name.replace("_", "-"): round(value, 2) if isinstance(value, float) else value
            for name, value in attributes.items()
        }
        self._elements.append(Element(tag, own, _printable(words)))

    def text(
        self,
        x: float,
        y: float,
        words: str,
        anchor: str = "start",
        *,
        room: float = RIGHT - LEFT,
        bold: bool = False,
        upright: bool = False,
    ) -> None:
        """`y` is the middle of the line. Upright text reads from the bottom to the top."""
        self.add(
            "text",
            shortened(words, room, bold),
            x=x,
            y=y + FONT / 3,
            text_anchor=anchor,
            font_weight="bold" if bold else None,
            transform=f"rotate(-90 {x:.1f} {y:.1f})" if upright else None,
        )

    def paragraph(
        self, words: str, left: float = LEFT, right: float = RIGHT, *, bold: bool = False
    ) -> None:
        """Write on the next lines."""
        for line in wrapped(words, right - left, bold):
            self.text(left, self.y + LINE / 2, line, room=right - left, bold=bold)
            self.y += LINE

    def box(
        self, x: float, y: float, width: float, height: float, words: str = "", **style: object
    ) -> None:
        """An outlined rectangle."""
        style = {"fill": "none", "stroke": INK, "stroke_width": 0.7} | style
        self.add("rect", words, x=x, y=y, width=width, height=height, **style)

    def line(self, path: str, words: str = "", **style: object) -> None:
        """A path, which has no fill unless it is given one."""
        self.add("path", words, d=path, **{"fill": "none", "stroke": INK} | style)

    def paint(self, number: int) -> str:
        """A fill that differs from the others in both colour and hatching."""
        name = f"paint-{zlib.crc32(self._title.encode()):x}-{number}"  # ids are a whole page's
        self._paints[name] = COLOURS[number], _HATCHINGS[number]
        return f"url(#{name})"

    def picture(self) -> Picture:
        """All that has been drawn."""
        return Picture(self._title, round(self.y) + 8, self._elements, self._paints)


def _printable(words: str) -> str:
    """XML can't hold a control character."""
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in words)
