"""Work on other cores gives what it gives here, and leaves no process behind."""

import multiprocessing
import os
import time

import pytest

import shardplan as sp
from shardplan.search import workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("cores", [1, 3])
def test_every_item_is_done_once(monkeypatch, cores):
    monkeypatch.setattr(workers, "cores", lambda: cores)
    results = list(workers.in_parallel(lambda n: (n * n, os.getpid()), range(7)))
    assert sorted(square for square, _ in results) == [n * n for n in range(7)]
    assert len({process for _, process in results}) == cores
    assert list(workers.in_parallel(str, [])) == []


def test_an_error_arrives_as_it_was_raised():
    def work():
        yield 1
        raise sp.NoPlanFitsError("too large", 12)

    with workers.forked(work) as worker, pytest.raises(sp.NoPlanFitsError, match="large") as error:
        list(worker)
    assert error.value.least_memory_bytes == 12


def test_a_worker_that_is_killed_is_an_error_and_not_a_wait():
    with (
        workers.forked(lambda: os._exit(1)) as worker,
        pytest.raises(sp.ShardplanError, match="ended"),
    ):
        list(worker)


def test_a_worker_ends_with_its_block():
    before = multiprocessing.active_children()
    with workers.forked(lambda: [time.sleep(600)]) as worker:
        assert list(worker.so_far()) == []
    assert multiprocessing.active_children() == before
