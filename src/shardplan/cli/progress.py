"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives the function to call with the work done and the total. The bar goes when it ends."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress  # slow to load
    from rich.console import Console

    counts = progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    columns = progress.TextColumn(description), progress.BarColumn(), *counts
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
