"""Min-plus arithmetic on tables: eliminating an axis of a sum, and shortest paths.

Both take cubic time. A compiled loop does that about eight times as quickly as numpy, but takes
some 50 ms to make, so a process turns to it only once numpy has spent about that long.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shardplan.solver.problem import Table

Floats = TypeVar("Floats", bound=NDArray[np.floating[Any]])

# Joint tables are made a slab at a time, small enough to stay in the processor's cache.
_SLAB_ENTRIES = 2**15
# Up to this size, arranging the sum takes longer than making it.
_FEW_ENTRIES = 2**11
_BYTES_BEFORE_COMPILING = 2 * 10**8
_bytes_so_far = 0  # of all the sums that were made in that loop


def _compiled_loop(result: NDArray[Any], terms: int) -> Callable[..., None] | None:
    """For a table in which each entry is the least of so many terms, if that is worth it."""
    global _bytes_so_far
    _bytes_so_far += result.nbytes * terms
    if _bytes_so_far < _BYTES_BEFORE_COMPILING:
        return None
    from shardplan.solver.minplus_kernel import can_lower, lower_rows

    return lower_rows if terms and can_lower(result) else None


def shorten(times: NDArray[np.floating[Any]]) -> None:
    """Replace each of some square tables of steps by its shortest paths (Floyd-Warshall)."""
    if lower_rows := _compiled_loop(times, times.shape[-1]):
        lower_rows(times[:, np.newaxis], times.swapaxes(1, 2)[..., None], times[:, :, np.newaxis])
        return
    for pivot in range(times.shape[-1]):
        to_pivot, onward = times[:, :, pivot], times[:, pivot]
        # Rows before the first that reaches it, and columns past the last that it reaches, stay.
        start = np.isfinite(to_pivot[0]).argmax() if len(times) == 1 else 0
        end = len(onward[0]) - np.isfinite(onward[0, ::-1]).argmax() if len(times) == 1 else None
        block = times[:, start:, :end]
        np.minimum(block, to_pivot[:, start:, None] + onward[:, None, :end], out=block)


def spread(table: Table, axes: tuple[int, ...], rank: int) -> Table:
    """A view with `rank` axes, in which the table's own have moved to `axes`."""
    order, index = _spreading(axes, rank)
    table = table.transpose(order) if order else table
    return table[index] if index else table


@cache
def _spreading(axes: tuple[int, ...], rank: int) -> tuple[list[int], tuple[slice | None, ...]]:
    """A transposition and an index; each is empty where it would change nothing."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    index = tuple([slice(None) if axis in axes else None for axis in range(rank)])
    return [] if order == sorted(order) else order, index if len(axes) < rank else ()


def minimum_of_sum(tables: Sequence[Floats]) -> Floats:
    """Add tables, and minimise over the first axis. Each has all of it, and the rest broadcast."""
    if _entries(tables) <= _FEW_ENTRIES:
        return cast(Floats, reduce(operator.add, tables).min(axis=0))
    tables = _absorbed(tables)
    while len(tables) > 2:
        pairs = itertools.combinations(range(len(tables)), 2)
        first, second = min(pairs, key=lambda pair: _entries([tables[at] for at in pair]))
        joined = cast(Floats, tables[first] + tables[second])
        tables = _absorbed(
            [joined, *(t for at, t in enumerate(tables) if at not in (first, second))]
        )
    return _product(*tables) if len(tables) == 2 else cast(Floats, tables[0].min(axis=0))


def _entries(tables: Sequence[NDArray[Any]]) -> int:
    """Those of their sum."""
    return math.prod(map(max, zip(*[table.shape for table in tables], strict=True)))


def _product(left: Floats, right: Floats) -> Floats:
    """For two tables, each of which has an axis that the other lacks."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    axes = range(1, len(shape))
    rows = [axis for axis in axes if right.shape[axis] == 1]
    columns = [axis for axis in axes if left.shape[axis] == 1 < right.shape[axis]]
    shared = [axis for axis in axes if axis not in rows + columns]
    batches, height, width = (math.prod(shape[a] for a in own) for own in (shared, rows, columns))
    if height > width:  # the inner loop should be the longer
        left, right, rows, columns, height, width = right, left, columns, rows, width, height
    order = [*shared, 0, *rows, *columns]
    dtype = np.result_type(left, right)
    first, second = (
        np.asarray(table, dtype).transpose(order).reshape(batches, shape[0], -1)
        for table in (left, right)
    )
    second = np.ascontiguousarray(second)
    product = np.full((batches, height, width), np.inf, dtype)
    if lower_rows := _compiled_loop(product, shape[0]):
        lower_rows(
            product[:, :, np.newaxis], first.swapaxes(1, 2)[..., None], second[:, np.newaxis]
        )
    else:
        terms = first.swapaxes(0, 1)[..., None], second.swapaxes(0, 1)[:, :, None]
        for _, slab in sum_in_slabs(terms):
            np.minimum(product, slab.min(axis=0) if len(slab) > 1 else slab[0], out=product)
    order.remove(0)
    return cast(Floats, product.reshape([shape[a] for a in order]).transpose(np.argsort(order)))


def sum_in_slabs(tables: Sequence[NDArray[Any]]) -> Iterator[tuple[slice, NDArray[Any]]]:
    """The sum of two or more tables, in pieces along the first axis."""
    shape = np.broadcast_shapes(*(table.shape for table in tables))
    height = max(1, _SLAB_ENTRIES // math.prod(shape[1:]))
    first, *others = map(np.ascontiguousarray, tables)
    for start in range(0, shape[0], height):
        rows = slice(start, start + height)
        total = first[rows]
        for table in others:
            total = total + table[rows]
        yield rows, total


def _absorbed(tables: Sequence[Floats]) -> list[Floats]:
    """The same sum in fewer tables: each is added to the smallest that has all of its axes."""
    rising, kept = sorted(tables, key=lambda table: table.size), []
    for at, table in enumerate(rising):
        for larger in range(at + 1, len(rising)):
            if all(map(int.__le__, table.shape, rising[larger].shape)):
                rising[larger] = cast(Floats, rising[larger] + table)
                break
        else:
            kept.append(table)
    return kept
