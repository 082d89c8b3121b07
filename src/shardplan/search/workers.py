"""Work on the other cores, in forked processes, which start with all that this one has made.

Where forking isn't safe, or there is no other core, the same work runs here instead. It must change
nothing that its caller relies on, so that the results are the same either way.
"""

import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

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
    """Gives what a forked process yields, and raises what it raises.

    If that process dies, as when memory runs out, the rest of its work is done in this one.
    """

    def __init__(self, work: Callable[[], Iterable[R]], messages: Connection) -> None:
        self._work, self._messages, self._received = work, messages, 0
        self._is_open, self._is_done = True, False

    def __iter__(self) -> Iterator[R]:
        while self._is_open:
            yield from self._next()
        if not self._is_done:
            yield from itertools.islice(self._work(), self._received, None)

    def so_far(self) -> Iterator[R]:
        """The results that have arrived and have not been taken yet."""
        while self._is_open and self._messages.poll():
            yield from self._next()

    def _next(self) -> list[R]:
        """A message is a list of one result, an empty list at the end, or an error."""
        self._is_open = False  # and it stays so if the message is cut short
        try:
            message: list[R] | Exception = pickle.loads(self._messages.recv_bytes())
        except (EOFError, OSError):
            return []
        if isinstance(message, Exception):
            raise message
        self._is_open, self._is_done = bool(message), not message
        self._received += len(message)
        return message


@contextmanager
def forked(work: Callable[[], Iterable[R]]) -> Iterator[Worker[R]]:
    """Start the work in another process, which ends with the block, or with this process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(work, sender), daemon=True)
    try:
        process.start()
        sender.close()
        yield Worker(work, receiver)
    finally:
        if process.pid:
            process.kill()
            process.join()
        receiver.close()


def _send_results(work: Callable[[], Iterable[R]], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search, which ends this
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with ThreadPoolExecutor(1) as sending:  # so that a full pipe doesn't hold up the work
        try:
            for result in work():
                sending.submit(sender.send_bytes, pickle.dumps([result]))
            sending.submit(sender.send_bytes, pickle.dumps([]))
        except Exception as error:
            sending.submit(sender.send_bytes, pickle.dumps(error))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, but in no fixed order. This process takes a share of the items."""
    count = min(cores(), len(items))
    shares = [partial(map, work, items[first::count]) for first in range(count)]
    with ExitStack() as stack:
        others = [stack.enter_context(forked(share)) for share in shares[1:]]
        yield from shares[0]() if shares else ()
        yield from itertools.chain(*others)
