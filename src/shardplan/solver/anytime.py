"""Solve one problem on every core, with an answer ready at any moment."""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from shardplan.solver.pairwise import as_problem, pairwise
from shardplan.solver.problem import Problem
from shardplan.solver.search import Search
from shardplan.solver.wide.board import Board
from shardplan.solver.wide.folding import InfeasibleError

# A core with at most this many entries also goes to the exact search, which may finish the proof.
_MAX_EXACT_ENTRIES = 100_000
# Reading and folding this many places takes about as long as starting to compile.
_MIN_PLACES_TO_COMPILE_AHEAD = 500


class Anytime:
    """Works in threads from `start` to `stop`. `board` is None until the problem is folded."""

    def __init__(self, load: Callable[[], Problem], gap: float, deadline: float) -> None:
        self._load, self._gap, self._deadline = load, gap, deadline
        self.board: Board | None = None
        self._is_infeasible = False
        self._ended = threading.Event()
        self._error: Exception | None = None
        self._compiler: subprocess.Popen[bytes] | None = None

    @property
    def is_infeasible(self) -> bool:
        """Whether that is proven."""
        return self._is_infeasible or bool(self.board and self.board.whole_bound == math.inf)

    def start(self) -> None:
        """Returns at once."""
        self._spawn(self._lead)

    def wait(self, seconds: float) -> bool:
        """Whether the search is over. What a worker raised is raised here."""
        self._ended.wait(max(0.0, min(seconds, self._deadline - time.monotonic())))
        if self._error:
            raise self._error
        return self._is_over()

    def stop(self) -> None:
        """Workers end after their present step."""
        self._ended.set()
        if self._compiler:
            self._compiler.kill()
            self._compiler.wait()

    def _is_over(self) -> bool:
        board = self.board
        is_close = board and (board.whole_cost <= board.whole_bound * (1 + self._gap))
        if is_close or (board and board.cost <= board.bound) or time.monotonic() >= self._deadline:
            self._ended.set()
        return self._ended.is_set()

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._error = error
                self._ended.set()

        threading.Thread(target=guarded, daemon=True).start()

    def _lead(self) -> None:
        problem = self._load()
        if sum(len(each.nodes) for each in problem.structure.costs) > _MIN_PLACES_TO_COMPILE_AHEAD:
            command = [sys.executable, "-Pm", "shardplan.solver.wide.warming"]
            self._compiler = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            self.board = board = Board(pairwise(problem), self._deadline)
        except InfeasibleError:
            self._is_infeasible = True
            self._ended.set()
            return
        if sum(table.size for *_, table in board.core.edges) <= _MAX_EXACT_ENTRIES:
            self._spawn(partial(self._prove, board))
            self._ended.wait(0 if self._compiler else 1)  # it may well be done before numba loads
        if self._compiler:
            self._compiler.wait()
        if not self._is_over():
            self._roam(board)

    def _prove(self, board: Board) -> None:
        search = Search(as_problem(board.core), self._gap, self._deadline, roams=False)
        steps: list[Callable[[float], None]] = [search.price, search.branch]
        steps += [partial(search.close, effort=4**power) for power in range(4)]
        for work in steps:
            if self._is_over():
                return
            work(board.cost)
            if search.best:
                board.offer(search.best.choices[:-1], search.best.cost)
            board.raise_bound(search.bound)
        self._is_over()

    def _roam(self, board: Board) -> None:
        from shardplan.solver.wide.packed import Packed  # numba is slow to load
        from shardplan.solver.wide.roaming import roam

        def work(worker: int) -> None:
            for _ in roam(packed, board, worker):
                if self._is_over():
                    return

        packed = Packed(board.core)
        for worker in range(_cores()):
            self._spawn(partial(work, worker))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
