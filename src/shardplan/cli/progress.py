"""A progress bar on standard error, if that is a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardplan.search.progress import SILENT, Progress
from shardplan.units import show_seconds

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_DRAWINGS = 0.1


class _Bar:
    """It is drawn as news comes. A thread to draw it would keep the search to one core."""

    def __init__(self, display: "rich.progress.Progress", description: str) -> None:
        self._display, self._drawn_at = display, 0.0
        self._task = display.add_task(description, total=None, best="")

    def count(self, done: int, total: int) -> None:
        self._update(completed=done, total=total)

    def improve(self, seconds: float, bound_seconds: float) -> None:
        gap = f", gap {seconds / bound_seconds - 1:.1%}" if bound_seconds else ""
        self._update(best=f"best {show_seconds(seconds)}{gap}; Ctrl-C takes it")

    def _update(self, **fields: Any) -> None:
        self._display.update(self._task, **fields)
        if "best" in fields or time.monotonic() > self._drawn_at + _SECONDS_BETWEEN_DRAWINGS:
            self._display.refresh()
            self._drawn_at = time.monotonic()


@contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """Gives the functions that move it. The bar goes when it ends."""
    if not sys.stderr.isatty():
        yield SILENT
        return
    from rich import progress  # slow to load
    from rich.console import Console

    columns = [progress.TextColumn(description), progress.BarColumn(20)]
    columns += [progress.MofNCompleteColumn(), progress.TimeElapsedColumn()]
    columns += [progress.TextColumn("{task.fields[best]}")]
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, auto_refresh=False) as shown:
        bar = _Bar(shown, description)
        yield Progress(bar.count, bar.improve)
