"""Quick bounds for many candidates at once, on every core.

Once a good plan is in hand, nearly all the candidates that remain are only to be ruled out. Each
mesh is bounded on its own, against that one plan, so the bounds are the same on any number of
cores. Workers are forked, and so start with the tables that the search has already made.
"""

import copy
import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from functools import partial

from shardplan.hardware.mesh import Mesh
from shardplan.search.candidate_bounds import CandidateBounds
from shardplan.search.candidates import Candidate
from shardplan.search.layer_bounds import PriceHint
from shardplan.search.scope import Scope

Bounds = dict[Candidate, float]

_MAX_WORKERS = 8  # each has tables of its own
_work: Callable[[list[Candidate]], Bounds]  # set in each worker


def bounds_by_mesh(
    scope: Scope, known: CandidateBounds, candidates: Iterable[Candidate], cutoff_ns: float
) -> Generator[Bounds, None, None]:
    """Yield each mesh's as they are ready. Work on one stops when it can't beat `cutoff_ns`."""
    by_mesh: dict[Mesh, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_mesh[candidate.mesh].append(candidate)
    work = partial(_bounds_on_one_mesh, scope, known, cutoff_ns)
    if (workers := min(_cores_to_fork_on(), len(by_mesh), _MAX_WORKERS)) < 2:
        yield from map(work, by_mesh.values())
        return
    with multiprocessing.get_context("fork").Pool(workers, _start_worker, [work]) as pool:
        yield from pool.imap_unordered(_in_worker, by_mesh.values())


def _cores_to_fork_on() -> int:
    """Forking is safe only on Linux, with no other thread. Python can't see those of JAX."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    is_alone = threading.active_count() == 1 and "jax" not in sys.modules
    return len(os.sched_getaffinity(0)) if is_alone else 1


def _start_worker(work: Callable[[list[Candidate]], Bounds]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search, which ends the pool


def _in_worker(candidates: list[Candidate]) -> Bounds:
    return _work(candidates)


def _bounds_on_one_mesh(
    scope: Scope, known: CandidateBounds, cutoff_ns: float, candidates: list[Candidate]
) -> Bounds:
    """Fewest micro-batches first, since their bound often rules out the finer ones too."""
    bounds, hint = copy.copy(known), PriceHint()
    for candidate in sorted(candidates, key=lambda each: each.micro_batches):
        if not scope.effort.rules_out(bounds.quick[candidate], cutoff_ns):
            bounds.attempted(candidate, hint, cutoff_ns)
    scope.tables.forget(candidates[0].mesh)
    return {candidate: bounds.quick[candidate] for candidate in candidates}
