"""Reads a picture back from its SVG."""

import re
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = "<img src=x onerror=alert(1)>&amp; [red]$a$"


class Drawing:
    """`shapes` are those with a tooltip, by its words."""

    def __init__(self, picture):
        self.root = ElementTree.fromstring(picture._repr_html_())[0]
        self.texts = [each.text or "" for each in self.root.iter(f"{SVG}text")]
        self.words = " ".join(self.texts)
        self.shapes = {each[0].text: each for each in self.root if each.findall(f"{SVG}title")}

    def shape(self, start):
        (found,) = [each for words, each in self.shapes.items() if words.startswith(start)]
        return found

    def points(self, start):
        pairs = re.findall(r"[ML]([\d.]+) ([\d.]+)", self.shape(start).get("d"))
        return [(float(x), float(y)) for x, y in pairs]

    def height_of(self, words):
        """Of the middle of a line of text."""
        return next(float(t.get("y")) - 4 for t in self.root.iter(f"{SVG}text") if t.text == words)
