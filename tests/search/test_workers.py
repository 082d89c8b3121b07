"""Work on other cores gives what it gives here, and leaves no process behind."""

import multiprocessing
import os
import subprocess
import sys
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


def test_the_work_of_a_worker_that_dies_is_finished_here():
    def work():
        yield 1
        if multiprocessing.parent_process() is not here:
            os._exit(1)
        yield 2

    here = multiprocessing.parent_process()
    with workers.forked(work) as worker:
        assert list(worker) == [1, 2]


def test_a_result_that_cannot_be_sent_is_an_error():
    with workers.forked(lambda: [1, lambda: 2]) as worker, pytest.raises(Exception, match="local"):
        list(worker)


def test_a_worker_ends_when_its_parent_is_killed():
    """It holds the output open for as long as it lives."""
    program = """import os, time
from shardplan.search import workers
with workers.forked(lambda: [time.sleep(600)]):
    os.kill(os.getpid(), 9)"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (-9, b"")


def test_a_worker_ends_with_its_block():
    before = multiprocessing.active_children()
    with workers.forked(lambda: [time.sleep(600)]) as worker:
        assert list(worker.so_far()) == []
    assert multiprocessing.active_children() == before
