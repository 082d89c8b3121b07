"""What a caller hears of a search while it runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from shardplan.units import NS_PER_SECOND


@dataclass(frozen=True)
class Progress:
    """`counted` gets the candidates that are bounded and their total.

    `improved` gets the best step time so far and a time that no plan beats, in seconds.
    """

    counted: Callable[[int, int], None] | None = None
    improved: Callable[[float, float], None] | None = None
    # The time of a plan that is known apart from the search, and that Ctrl-C could return.
    elsewhere_ns: Callable[[], float] = lambda: math.inf

    def count(self, done: range, total: int) -> None:
        """Report each of these counts in turn."""
        if self.counted:
            for count in done:
                self.counted(count, total)

    def show(self, best_ns: float, bound_ns: Callable[[], float]) -> None:
        """The bound takes time to work out, so that is done only for a listener."""
        if self.improved and (best_ns := min(best_ns, self.elsewhere_ns())) < math.inf:
            self.improved(best_ns / NS_PER_SECOND, min(best_ns, bound_ns()) / NS_PER_SECOND)


SILENT = Progress()
