"""The table in docs/operators.md. `python -m tests.operators.table` writes it from the registry."""

import inspect
import re
from dataclasses import MISSING, fields
from pathlib import Path

from shardplan.operators import families
from shardplan.operators.info import FAMILIES
from shardplan.operators.registry import operator_types

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_BETWEEN_MARKERS = re.compile(r"(?<=<!-- table: start -->\n).*(?=<!-- table: end -->)", re.DOTALL)


def _row(family, names):
    attributes = (
        field.name if field.default is MISSING else f"{field.name}={field.default!r}"
        for field in sorted(fields(family)[3:], key=lambda field: field.default is not MISSING)
    )
    summary = " ".join(inspect.getdoc(family).partition("\n\n")[0].split())
    cells = (", ".join(f"`{each}`" for each in words) for words in (names, attributes))
    return f"| {' | '.join(cells)} | {summary} |\n"


def table():
    """A row for each built-in class."""
    names = {}
    for name in sorted(operator_types().values(), key=str.lower):
        if FAMILIES[name].__module__.startswith(families.__name__):
            names.setdefault(FAMILIES[name], []).append(name)
    rows = (_row(*each) for each in names.items())
    return "| Operators | Attributes | Inputs and splitting |\n|---|---|---|\n" + "".join(rows)


def fresh_page():
    page, count = _BETWEEN_MARKERS.subn(lambda _: table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE} has lost its markers"
    return page


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
