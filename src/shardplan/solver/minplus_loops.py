"""The two cubic loops of `minplus.py`, compiled. They give numpy's very results."""

import numpy as np

from shardplan.solver.compiling import compiled
from shardplan.solver.problem import Table


@compiled
def multiply(left: Table, right: Table, product: Table) -> None:
    """Lowers `product[b, i, j]` to the least of `left[b, k, i] + right[b, k, j]`."""
    for batch in range(len(product)):
        for row in range(product.shape[1]):
            least = product[batch, row]
            for inner in range(left.shape[1]):
                first, seconds = left[batch, inner, row], right[batch, inner]
                if first < np.inf:
                    for column in range(len(least)):
                        total = first + seconds[column]
                        least[column] = total if total < least[column] else least[column]


@compiled
def shorten(times: Table) -> None:
    """Floyd-Warshall, in place, on each of some square tables."""
    for batch in range(len(times)):
        for pivot in range(times.shape[1]):
            onward = times[batch, pivot].copy()
            for source in range(times.shape[1]):
                least, first = times[batch, source], times[batch, source, pivot]
                if first < np.inf:
                    for target in range(len(least)):
                        total = first + onward[target]
                        least[target] = total if total < least[target] else least[target]
