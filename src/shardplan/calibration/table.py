"""A CSV file with a header, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardplan import files
from shardplan.errors import ShardplanError

_NUMBER = re.compile(r"\+?(\d{1,15}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class Row:
    """The cells of one line that are not empty, by their column's name in lower case."""

    line: int
    cells: dict[str, str]

    def number(self, column: str) -> float:
        """A figure above zero."""
        text = self.cells.get(column, "")
        if not _NUMBER.fullmatch(text) or not 1e-9 <= float(text) <= 1e15:
            raise ShardplanError(f"{column} is {text!r}; write a number above 0, like 28.5")
        return float(text)

    def count(self, column: str, least: int = 1) -> int:
        """A whole number."""
        text = self.cells.get(column, "")
        if not re.fullmatch(r"\+?\d{1,15}(\.0{1,2})?", text) or float(text) < least:
            raise ShardplanError(f"{column} is {text!r}; write a whole number from {least}")
        return int(float(text))


def read_rows(path: files.PathLike, needed: Sequence[str], most: int) -> list[Row]:
    """The rows under the first line that names the `needed` columns."""
    text = files.read(path, str)
    with files.naming(path):
        try:
            rows = next(filter(None, (_rows(text, each, needed, most) for each in ",;\t")), None)
        except csv.Error as error:
            raise ShardplanError(f"{error}; save it as CSV") from None
        if rows is None:
            raise ShardplanError(f"no rows; expected a CSV with the columns {', '.join(needed)}")
    return rows


def _rows(text: str, delimiter: str, needed: Sequence[str], most: int) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    rows: list[Row] = []
    for written in reader:
        cells = [cell.strip() for cell in written]
        names = [re.sub(r"[\s_-]+", "_", cell.lower()).strip("_") for cell in cells]
        if set(needed) <= set(names):
            header = names
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise ShardplanError(f"two columns are named {repeated[0]}; remove one")
        elif header and any(cells) and not cells[0].startswith("#"):
            if any(cells[len(header) :]):
                raise ShardplanError(
                    f"line {reader.line_num} has {len(cells)} cells under {len(header)} columns;"
                    " write numbers without commas"
                )
            if len(rows) == most:
                raise ShardplanError(f"more rows than the limit of {most:,}; keep fewer")
            pairs = zip(header, cells, strict=False)
            rows.append(Row(reader.line_num, {name: cell for name, cell in pairs if cell}))
    return rows
