"""A chunk's parameters on their way to the operators, and their gradients on the way back.

Parameters that take the same collectives share a bucket. A bucket sets out as early as the plan
prices it, which is about a layer ahead, and is waited for only when it is due. Time is counted as
in `step/lifetimes.py`: of `n` operators, number `i` runs at moment `i`, and backward at `2n - i`.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Generator, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from shardplan.engines.torch.lowering.markers import again
from shardplan.engines.torch.lowering.recording import Phase, Recording, Spec
from shardplan.engines.torch.shards.flights import InFlight, Transfer
from shardplan.engines.torch.shards.moves import collectives_in
from shardplan.engines.torch.shards.ranks import Ranks
from shardplan.engines.torch.shards.weights import Weight
from shardplan.result.execution_plan import ExecutionPlan, Read, Redistributions

# A bucket's transfers, which pause while each of their collectives is under way.
_Transfers = Iterator[None]


class Use(NamedTuple):
    """A read of a parameter, at a moment. It may be needed at another in the backward pass."""

    read: Read
    moment: int
    again: int | None


class Parameters:
    """`first` has each one's first copy, which its readers share, and `again` its second."""

    def __init__(
        self,
        recording: Recording,
        execution: ExecutionPlan,
        ranks: Ranks,
        weights: Mapping[str, Weight],
        uses: Sequence[Use],
        learners: Collection[str],
        accumulates: bool,
    ) -> None:
        self._recording, self._execution, self._ranks = recording, execution, ranks
        self._weights, self._accumulates = weights, accumulates
        self.first: dict[str, Tensor] = {}
        self.again: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}  # of the first copies
        self._working: dict[str, Tensor] = {}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for use in uses:
            self._uses[use.read.tensor].append(use)
        self._steps: list[tuple[int, int, _Transfers, bool]] = []
        self._order, self._end = itertools.count(), 2 * len(execution.graph.nodes)
        for bucket in self._buckets():
            self._schedule(bucket, [name for name in bucket if name in learners])

    def master(self, name: str) -> Tensor:
        """Return this device's shard of a parameter itself."""
        weight = self._weights[name]
        spec = Spec(weight.shard_shape, weight.master_dtype, weight.device)
        return self._recording.input(("master", name), spec)

    def advance_to(self, moment: float) -> None:
        """Start, and wait for, all that is to be by the time that an operator runs."""
        while self._steps and self._steps[0][0] <= moment:
            _, _, transfers, is_due = heapq.heappop(self._steps)
            for _ in transfers:
                if not is_due:
                    break

    def _moves(self, name: str) -> Redistributions:
        """Those to its first copy."""
        planned = self._weights[name].planned
        is_shared = "shared" in planned.copies
        return planned.to_shared if is_shared else self._uses[name][0].read.redistributions

    def _buckets(self) -> list[list[str]]:
        """Each is as near to the priced size as can be.

        One that is half full ends with its layer, so as not to take the next one's early.
        """
        most_bytes, blocks = self._execution.bucket_bytes, self._execution.pipeline.blocks
        block_of = [n for n, each in enumerate(blocks) for _ in range(each.start, each.end)]
        buckets: list[list[str]] = []
        filling: dict[Hashable, tuple[list[str], float, int]] = {}
        for name, uses in self._uses.items():
            weight, moves = self._weights[name], self._moves(name)
            paths = weight.update, moves.forward, moves.gradient, weight.reduce
            key = *map(collectives_in, paths), len(uses) > 1 and name
            size = math.prod(weight.shape) * weight.compute_dtype.itemsize
            block = block_of[min(uses[0].moment, len(block_of) - 1)]
            bucket, held, last_block = filling.get(key, ([], math.inf, block))
            if held + size / 2 > most_bytes or (block != last_block and 2 * held >= most_bytes):
                buckets.append(bucket := [])
                held = 0
            bucket.append(name)
            filling[key] = bucket, held + size, block
        return buckets

    def _schedule(self, bucket: list[str], learners: list[str]) -> None:
        weight, moves = self._weights[bucket[0]], self._moves(bucket[0])
        first = self._uses[bucket[0]][0].moment
        steps = collectives_in((*weight.update, *moves.forward))
        self._spread(self._fetch(bucket), self._window(first)[0], first, len(steps))
        kept = [use for name in bucket for use in self._uses[name] if use.again is not None]
        if kept:
            start = self._end - max(self._window(use.moment)[1] for use in kept)
            names = list(dict.fromkeys(use.read.tensor for use in kept))
            due, steps = min(use.again or 0 for use in kept), collectives_in(moves.forward)
            self._spread(self._fetch_again(names), min(start, due), due, len(steps))
        if learners:
            due = self._end - self._window(first)[0] + 1
            steps = collectives_in((*moves.gradient, *weight.reduce))
            self._spread(self._send_back(learners), self._end - first + 1, due, len(steps), True)

    def _window(self, moment: int) -> tuple[int, int]:
        windows = self._execution.windows
        return windows[moment] if moment < len(windows) else (moment, moment)

    def _spread(
        self, transfers: _Transfers, start: int, due: int, steps: int, leaves: bool = False
    ) -> None:
        """Each collective gets an equal time. With none, a gradient `leaves` at once."""
        for step in range(steps):
            moment = start + (due - start) * step // steps
            heapq.heappush(self._steps, (moment, next(self._order), transfers, False))
        end = start if leaves and not steps else due
        heapq.heappush(self._steps, (end, next(self._order), transfers, True))

    def _travel(
        self, phase: Phase, transfers: Mapping[str, Transfer]
    ) -> Generator[None, None, dict[str, Tensor]]:
        with self._recording.phase(phase):
            flight = InFlight(self._ranks, transfers)
        while flight.is_under_way:
            yield
            with self._recording.phase(phase):
                flight.advance()
        return flight.arrived

    def _fetch(self, bucket: list[str]) -> _Transfers:
        updates = {name: self._weights[name].updated(self.master(name)) for name in bucket}
        self._working.update((yield from self._travel(Phase.UPDATE, updates)))
        fetches = {name: self._fetched(name, self._working[name]) for name in bucket}
        self.first.update((yield from self._travel(Phase.FORWARD, fetches)))

    def _fetch_again(self, bucket: list[str]) -> _Transfers:
        working = {name: self._working[name] for name in bucket}
        if collectives_in(self._moves(bucket[0]).forward):
            on_device = (name for name in bucket if not self._weights[name].works_from_host)
            working |= {name: again(working[name]) for name in on_device}
        fetches = {name: self._fetched(name, x) for name, x in working.items()}
        self.again.update((yield from self._travel(Phase.BACKWARD, fetches)))

    def _fetched(self, name: str, working: Tensor) -> Transfer:
        return self._weights[name].fetched(self._moves(name).forward, working)

    def _send_back(self, bucket: list[str]) -> _Transfers:
        recording, weights = self._recording, self._weights
        origins = {name: self.gradients[name] for name in bucket if name in self.gradients}
        sent = {n: weights[n].returned(self._moves(n).gradient, x) for n, x in origins.items()}
        arrived = yield from self._travel(Phase.WEIGHTS, sent)
        with recording.phase(Phase.WEIGHTS):
            for name in (name for name in arrived if self._accumulates or weights[name].is_tied):
                arrived[name] = self._accumulated(name, arrived[name])
        reduced = {
            name: weights[name].reduced(x, is_sum=self._accumulates)
            for name, x in arrived.items()
            if not weights[name].is_tied
        }
        arrived = yield from self._travel(Phase.REDUCE, reduced)
        with recording.phase(Phase.WIDEN):
            for name, x in arrived.items():
                gradient = x.to(weights[name].master_dtype).contiguous()
                recording.result(("gradient", name), gradient, origins[name])
        recording.recorded.landings.append([("gradient", name) for name in arrived])

    def _accumulated(self, name: str, gradient: Tensor) -> Tensor:
        weight, is_wide = self._weights[name], self._execution.engine.updates_one_tensor
        if weight.sums_on_host:
            gradient = weight.landed(gradient)
        spec = Spec.of(gradient)._replace(dtype=weight.master_dtype if is_wide else gradient.dtype)
        return self._recording.input(("accumulator", name), spec).add_(gradient)
