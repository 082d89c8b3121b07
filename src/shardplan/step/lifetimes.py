"""When each copy of a tensor holds memory.

Operator `i` of `n` runs at moment `i`, outputs are taken at `n`, and the backward pass runs
operator `i` at `2n - i`. A buffer is charged to one copy at a time. While an earlier copy still
holds it, a later one is charged only if reaching it moved data.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardplan.graph.recomputation import FULL, MODES, Modes
from shardplan.step.kinds import Copy, Port, TensorKind

MemoryKind = Literal["weights", "gradients", "optimizer", "kv_cache", "activations", "temporaries"]
# If a parameter's gradient is copied to the optimiser, it is also `sent`, and `cast` on arrival.
# Otherwise the optimiser may have it `widened`, for as long as its update takes.
# A tensor is `staged` while it is copied into the order in which a collective sends it.
# A gradient that autograd allocates is `accumulated` before that, if there are micro-batches. One
# whose optimiser is in main memory has `landed` there.
Content = Literal[
    "value", "gradient", "state", "sent", "cast", "widened", "staged", "accumulated", "landed"
]
# The share of a buffer that is held under each option of a switch. Empty if none decides it.
Shares = tuple[float, ...]

# Assumed: a loss in chunks takes this many, one after another.
LOSS_CHUNKS = 8
IN_CHUNKS: Shares = (1, 1 / LOSS_CHUNKS)


class Holding(NamedTuple):
    """Memory at a copy. With `copied_from`, none if that copy's buffer serves as it is."""

    copy: Copy
    content: Content
    kind: MemoryKind
    copied_from: Copy | None = None
    shares: Shares = ()
    on_host: bool = False


class Reading(NamedTuple):
    """One read of a tensor. A view's result may go on using the buffer until `reach`.

    A parameter's redistribution starts at `early`, and again when `late` runs backward. They are
    the read's own moment, unless the engine prefetches.
    """

    port: Port
    node: int
    moment: int
    reach: int
    early: int
    late: int
    # A matmul's backward pass takes the weight's gradient first, and then frees this operand.
    is_done_first: bool = False


# A holding, the reading that it belongs to if any, and its half-open interval.
Span = tuple[Holding, Reading | None, int, int]


@dataclass(frozen=True)
class Clock:
    """The moments of a step."""

    turn: int  # when the outputs are taken
    training: bool
    copies_gradients: bool = False  # to the optimiser's tensors, instead of adding them in place
    has_update: bool = False  # a last moment, for an optimiser that takes memory of its own
    allocates_late: bool = False  # a parameter's gradient, when the backward pass reaches it

    @property
    def moments(self) -> int:
        """How many there are."""
        return 2 * self.turn + 1 + self.has_update if self.training else self.turn + 1

    def backward(self, moment: int) -> int:
        """When the operator of this moment runs backward."""
        return 2 * self.turn - moment

    def needed_until(self, reading: Reading) -> int:
        """The end of a reader's own need."""
        return (self.backward(reading.moment) if reading.port.kept else reading.moment) + 1


@dataclass(frozen=True)
class Birth:
    """How a result comes to be."""

    moment: int
    kept: bool  # by its own producer
    covered_until: int  # for a view: until when its buffer is charged to the tensor it views
    passes_gradient_on: bool


def value_spans(
    tensor: TensorKind, birth: Birth | None, readings: Sequence[Reading], clock: Clock
) -> tuple[list[Span], int]:
    """Where a tensor's values are held, and until when its last copy before the readers is."""
    spans: list[Span] = []
    needed = max(map(clock.needed_until, readings), default=0)
    reach = max((reading.reach for reading in readings), default=0)

    def hold(copy: Copy, reading: Reading | None, start: int, end: int, reach: int) -> None:
        last = max(end, min(reach, covered)) - 1
        kind: MemoryKind = "activations" if start <= clock.turn < last else "temporaries"
        if copy != "source":
            moved = Holding(copy, "value", kind, tensor.before(copy))
            spans.append((moved, reading, start, min(last + 1, covered)))
        spans.append((Holding(copy, "value", kind), reading, max(start, covered), end))

    covered, after = (birth.covered_until, birth.moment + 1) if birth else (0, 0)
    if tensor.storage or tensor.cache:
        resident = Holding("source", "value", "kv_cache" if tensor.cache else "weights")
        resident = resident._replace(
            on_host=bool(tensor.storage and tensor.storage.weights_on_host)
        )
        spans.append((resident, None, 0, covered := clock.moments))
    elif not tensor.constant:
        end = needed
        if birth and birth.kept:
            end = clock.backward(birth.moment) + 1
        elif birth:
            end = readings[0].moment if readings and len(tensor.copies) == 1 else after
        hold("source", None, birth.moment if birth else 0, end, 0)
        covered = max(covered, end)
    if "held" in tensor.copies:
        hold("held", None, after, needed, reach)
        covered = max(covered, needed)
    keepers = [reading.moment for reading in readings if reading.port.kept]
    if "shared" in tensor.copies:
        moments = [reading.moment for reading in readings]
        forward_end = max(max(moments) + 1, min(reach, covered))
        hold("shared", None, min(readings[0].early, *moments, max(after, covered)), forward_end, 0)
        if keepers:
            again = clock.backward(max(each.late for each in readings if each.port.kept))
            hold("shared", None, again, clock.backward(min(keepers)) + 1, 0)
        covered = max(covered, forward_end)
    in_place = tensor.looked_up or tensor.cache or (tensor.held_whole and not tensor.constant)
    for reading in () if in_place else readings:
        start = reading.moment if "shared" in tensor.copies else reading.early
        hold(reading.port, reading, start, reading.moment + 1, reading.reach)
        if reading.port.kept:
            again = clock.backward(reading.late)
            hold(reading.port, reading, again, clock.backward(reading.moment) + 1, 0)
    return spans, covered


def staging_spans(
    tensor: TensorKind, birth: Birth | None, readings: Sequence[Reading], clock: Clock
) -> Iterator[Span]:
    """Around the reduce-scatter of a partial result, and the gather of its gradient."""
    if birth and readings and clock.copies_gradients:
        copy = tensor.copies[1] if len(tensor.copies) > 1 else readings[0].port
        holding = Holding(copy, "staged", "temporaries", "source")
        reading = readings[0] if isinstance(copy, Port) else None
        yield holding, reading, birth.moment, birth.moment + 1
        if tensor.gradient:
            yield holding, reading, clock.backward(birth.moment), clock.backward(birth.moment) + 1


def only_in(modes: Modes) -> Shares:
    """All of a buffer in these modes, and none in the others."""
    return tuple(modes >> bit & 1 for bit in range(len(MODES)))


def when_dropped(
    start: int, end: int, modes: Modes, layer_end: int, clock: Clock
) -> Iterator[tuple[MemoryKind, Shares, int, int]]:
    """What is dropped lasts to its layer's end, and again from its layer's backward pass."""
    yield "activations", only_in(~modes), start, end
    yield "temporaries", only_in(modes), start, min(end, layer_end)
    yield "temporaries", only_in(modes), max(start, clock.backward(layer_end - 1)), end


def with_recomputation(
    spans: Sequence[Span], tensor: TensorKind, needed: int, layer_end: int, clock: Clock
) -> Iterator[Span]:
    """A tensor's spans under its layer's mode. `needed` is the end of its last read.

    A layer that runs again needs its input, even if no reader keeps that, or only a later layer.
    """
    for holding, reading, start, end in spans:
        if tensor.dropped and holding.kind == "activations" and start < end:
            for kind, shares, *interval in when_dropped(
                start, end, tensor.dropped, layer_end, clock
            ):
                yield holding._replace(kind=kind, shares=shares), reading, interval[0], interval[1]
        else:
            yield holding, reading, start, end
    if tensor.readers and not (tensor.storage or tensor.constant):
        held = (end for own, _, start, end in spans if own.kind == "activations" and start < end)
        if modes := tensor.reruns_to("shared") & ~tensor.dropped:
            waiting = Holding("source", "value", "activations", None, only_in(modes))
            yield waiting, None, max([needed, *held]), clock.backward(layer_end - 1) + 1


def with_offloading(spans: Sequence[Span], layer_end: int, clock: Clock) -> Iterator[Span]:
    """A fully recomputed layer's input waits in main memory between the layer's two passes."""
    for holding, reading, start, end in spans:
        if holding.kind != "activations" or not start <= clock.turn < end:
            yield holding, reading, start, end
            continue
        held = holding.shares or only_in(~0)
        for kind, shares, first, last in when_dropped(start, end, FULL, layer_end, clock):
            shares = tuple(map(operator.mul, held, shares))
            yield holding._replace(kind=kind, shares=shares), reading, first, last
        moved = tuple(map(operator.mul, held, only_in(FULL)))
        yield holding._replace(shares=moved, on_host=True), reading, start, end


def gradient_spans(
    tensor: TensorKind, birth: Birth | None, readings: Sequence[Reading], clock: Clock
) -> Iterator[Span]:
    """Where a tensor's gradient is held. A parameter's, and its state, last the whole step."""
    arrivals = {each: clock.backward(each.moment) for each in readings if each.port.gradient}
    if not arrivals:
        return
    first, last = min(arrivals.values()), max(arrivals.values())
    in_place = tensor.storage and not clock.copies_gradients

    def passing(copy: Copy) -> Holding:
        """A parameter's gradient is added in place where the layouts agree."""
        return Holding(copy, "gradient", "temporaries", tensor.before(copy) if in_place else None)

    is_freed = clock.copies_gradients and birth and not birth.kept and len(readings) == 1
    takes_its_place = is_freed and readings[0].is_done_first
    for reading, moment in () if tensor.looked_up or takes_its_place else arrivals.items():
        end = clock.backward(reading.early) if in_place else moment  # a bucket waits, then travels
        yield passing(reading.port), reading, moment, end + 1
    if "shared" in tensor.copies:
        yield passing("shared"), None, first if in_place else first + 1, last + 1
    if tensor.storage:
        on_host, made = tensor.storage.state_on_host, last if clock.allocates_late else 0
        yield Holding("source", "accumulated", "gradients"), None, 0, made
        yield Holding("source", "gradient", "gradients"), None, made, clock.moments
        yield Holding("source", "state", "optimizer", on_host=on_host), None, 0, clock.moments
        if on_host:
            yield Holding("source", "landed", "gradients", on_host=True), None, 0, clock.moments
        elif clock.has_update:
            yield Holding("source", "widened", "gradients"), None, clock.moments - 1, clock.moments
        if clock.copies_gradients:
            copy = tensor.copies[-1] if "shared" in tensor.copies else readings[0].port
            landing = clock.backward(readings[0].early)
            yield Holding(copy, "sent", "temporaries", "source"), readings[0], last + 1, landing + 1
            yield Holding("source", "cast", "temporaries"), None, last, last + 1
    else:
        end = (
            clock.backward(birth.moment) + (not birth.passes_gradient_on)
            if birth
            else clock.moments
        )
        yield Holding("source", "gradient", "temporaries"), None, last + 1, end
