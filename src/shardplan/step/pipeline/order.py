"""The order in which each stage runs its passes, and when they then start and end."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from shardplan.step.pipeline.schedule import Schedule

# A `backward` pass is an `inputs` and a `weights` pass in one: the gradients of each.
PassKind = Literal["forward", "backward", "inputs", "weights"]


class Pass(NamedTuple):
    """One micro-batch through one chunk of the model."""

    kind: PassKind
    chunk: int
    micro_batch: int


def order(schedule: Schedule, stage: int) -> list[Pass]:
    """A chunk takes micro-batches in turn, and a `weights` pass is for the oldest that waits."""
    kinds = _in_a_v if schedule.name == "dualpipe-v" else _in_a_loop
    passes, waiting, seen = [], deque[Pass](), Counter[tuple[bool, int]]()
    for kind, chunk in kinds(schedule, stage):
        if kind == "weights":
            passes.append(waiting.popleft()._replace(kind=kind))
            continue
        passes.append(Pass(kind, chunk, seen[kind == "forward", chunk]))
        seen[kind == "forward", chunk] += 1
        if kind == "inputs":
            waiting.append(passes[-1])
    return passes + [each._replace(kind="weights") for each in waiting]


_WEIGHTS: tuple[PassKind, int] = "weights", -1


def _in_a_loop(schedule: Schedule, stage: int) -> Iterator[tuple[PassKind, int]]:
    """Some forward passes run ahead, then one each way in turn, and then the backward ones left."""
    stages, micro_batches, chunks, name, shares = schedule
    total, later = micro_batches * chunks, stages - 1 - stage
    ahead = (chunks - 1) * stages + later * (2 if name == "interleaved" else 1)
    for number in range(total + ahead):
        if number < total:
            yield "forward", stage + number // stages % chunks * stages
        if (back := number - ahead) >= 0 and shares.forward < 1:
            chunk = stage + (chunks - 1 - back // stages % chunks) * stages
            yield "inputs" if name == "zero-bubble" else "backward", chunk
            if name == "zero-bubble" and back >= stage:
                yield _WEIGHTS


def _in_a_v(schedule: Schedule, stage: int) -> Iterator[tuple[PassKind, int]]:
    """Only near a step's two ends are the weights' gradients put off."""
    out, home, later = stage, 2 * schedule.stages - 1 - stage, schedule.stages - 1 - stage
    steady = schedule.micro_batches - 2 * schedule.stages + stage + 1
    phases: list[tuple[int, list[tuple[PassKind, int]]]] = [
        (2 * later, [("forward", out)]),
        (stage + 1, [("forward", out), ("forward", home)]),
        (later, [("inputs", home), _WEIGHTS, ("forward", home)]),
        (steady, [("forward", out), ("backward", home), ("forward", home), ("backward", out)]),
        (later, [("backward", home), ("forward", home), ("backward", out)]),
    ]
    for times, passes in phases:
        yield from passes * times
    for number, chunk in enumerate([home, out] * (stage + 1)):
        yield "backward" if number <= stage else "inputs", chunk
    for _ in range(later):
        yield from (_WEIGHTS, ("inputs", out))


class Timed(NamedTuple):
    """A pass on its stage, in the unit of the chunks' times."""

    stage: int
    of: Pass
    start: float
    end: float


def timed(schedule: Schedule, chunk_times: Sequence[float]) -> list[Timed]:
    """Each pass starts once its stage is free, and the chunk that feeds it has ended."""
    forward, weights = schedule.shares
    shares = {"forward": forward, "backward": 1 - forward}
    shares |= {"inputs": 1 - forward - weights, "weights": weights}
    queues = [deque(order(schedule, stage)) for stage in range(schedule.stages)]
    free, passes, ended = [0.0] * schedule.stages, [], dict[tuple[bool, int, int], float]()
    for stage in itertools.takewhile(lambda _: any(queues), itertools.cycle(range(len(queues)))):
        while queues[stage]:
            kind, chunk, micro_batch = queues[stage][0]
            feeder = chunk - 1 if kind == "forward" else chunk + 1
            is_fed = kind != "weights" and 0 <= feeder < len(chunk_times)
            if (ready := ended.get((kind == "forward", feeder, micro_batch))) is None and is_fed:
                break
            start = max(free[stage], (is_fed and ready) or 0.0)
            free[stage] = start + shares[kind] * chunk_times[chunk]
            ended.setdefault((kind == "forward", chunk, micro_batch), free[stage])
            passes.append(Timed(stage, queues[stage].popleft(), start, free[stage]))
    return passes
