"""Work on the other cores, in forked processes, which start with all that this one has made.

Where forking isn't safe, or there is no other core, the same work runs here instead. It must change
nothing that its caller relies on, so that the results are the same either way.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

from shardplan.errors import ShardplanError

T = TypeVar("T")
R = TypeVar("R")

_MAX_PROCESSES = 8  # each makes tables of its own


def cores() -> int:
    """Forking is safe only on Linux, with no other thread. Python can't see those of JAX."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    is_alone = threading.active_count() == 1 and "jax" not in sys.modules
    return min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if is_alone else 1


class Worker(Iterable[R]):
    """Gives what a forked process yields, and raises what it raises."""

    def __init__(self, results: Connection) -> None:
        self._results, self._has_ended = results, False

    def __iter__(self) -> Iterator[R]:
        while not self._has_ended:
            yield from self._next()

    def so_far(self) -> Iterator[R]:
        """Those that need no waiting."""
        while not self._has_ended and self._results.poll():
            yield from self._next()

    def _next(self) -> list[R]:
        self._has_ended = True  # in case Ctrl-C cuts a message short
        try:
            results: list[R] | Exception = self._results.recv()
        except EOFError:
            raise ShardplanError(
                "a process of the search was ended, as when memory runs out; run it on one core"
            ) from None
        self._has_ended = not results or isinstance(results, Exception)
        if isinstance(results, Exception):
            raise results
        return results


@contextmanager
def forked(work: Callable[[], Iterable[R]]) -> Iterator[Worker[R]]:
    """The process ends with the block."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(work, sender, receiver), daemon=True)
    try:
        process.start()
        sender.close()
        yield Worker(receiver)
    finally:
        if process.pid:
            process.kill()
            process.join()
        receiver.close()


def _send_results(work: Callable[[], Iterable[R]], sender: Connection, other: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search, which ends this
    other.close()
    with ThreadPoolExecutor(1) as sending:  # so that a full pipe doesn't hold up the work
        try:
            for result in work():
                sending.submit(sender.send, [result])
            sending.submit(sender.send, [])
        except Exception as error:
            sending.submit(sender.send, error)


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, but in no fixed order. This process takes a share of the items."""
    count = min(cores(), len(items))
    shares = [partial(map, work, items[first::count]) for first in range(count)]
    with ExitStack() as stack:
        others = [stack.enter_context(forked(share)) for share in shares[1:]]
        yield from shares[0]() if shares else ()
        yield from itertools.chain(*others)
