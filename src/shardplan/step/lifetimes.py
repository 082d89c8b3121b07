"""When each stop of a tensor holds memory.

Operator `i` of `n` runs at moment `i`, outputs are taken at `n`, and the backward pass runs
operator `i` at `2n - i`. A buffer is charged to one stop at a time. While an earlier stop still
holds it, a later one is charged only if reaching it made a copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardplan.graph.recomputation import MODES, Modes
from shardplan.step.routes import Port, Route, Stop

MemoryKind = Literal["weights", "gradients", "optimizer", "kv_cache", "activations", "temporaries"]
# Under an eager target, a parameter's gradient is also `sent` on its way, and `cast` on arrival.
Content = Literal["value", "gradient", "state", "sent", "cast"]
# The share of a buffer that is held under each option of a switch. Empty if none decides it.
Shares = tuple[float, ...]

# Assumed: a loss in chunks takes this many, one after another.
LOSS_CHUNKS = 8
IN_CHUNKS: Shares = (1, 1 / LOSS_CHUNKS)


class Holding(NamedTuple):
    """Memory at a stop. With `copied_from`, none if that stop's buffer serves as it is."""

    stop: Stop
    content: Content
    kind: MemoryKind
    copied_from: Stop | None = None
    shares: Shares = ()


class Reading(NamedTuple):
    """One read of a tensor. A view's result may go on using the buffer until `reach`.

    An eager engine sends a parameter at `early`, and again when `late` runs backward.
    """

    port: Port
    node: int
    moment: int
    reach: int
    early: int
    late: int


# A holding, the reading that it belongs to if any, and its half-open interval.
Span = tuple[Holding, Reading | None, int, int]


@dataclass(frozen=True)
class Clock:
    """The moments of a step."""

    turn: int  # when the outputs are taken
    training: bool
    eager: bool = False

    @property
    def moments(self) -> int:
        """How many there are."""
        return 2 * self.turn + 1 if self.training else self.turn + 1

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
    route: Route, birth: Birth | None, readings: Sequence[Reading], clock: Clock
) -> tuple[list[Span], int]:
    """Where a tensor's values are held, and until when its last stop before the readers is."""
    spans: list[Span] = []
    needed = max(map(clock.needed_until, readings), default=0)
    reach = max((reading.reach for reading in readings), default=0)

    def hold(stop: Stop, reading: Reading | None, start: int, end: int, reach: int) -> None:
        last = max(end, min(reach, covered)) - 1
        kind: MemoryKind = "activations" if start <= clock.turn < last else "temporaries"
        if stop != "source":
            copy = Holding(stop, "value", kind, route.before(stop))
            spans.append((copy, reading, start, min(last + 1, covered)))
        spans.append((Holding(stop, "value", kind), reading, max(start, covered), end))

    covered, after = (birth.covered_until, birth.moment + 1) if birth else (0, 0)
    if route.storage or route.cache:
        resident = Holding("source", "value", "kv_cache" if route.cache else "weights")
        spans.append((resident, None, 0, covered := clock.moments))
    elif not route.constant:
        end = needed
        if birth and birth.kept:
            end = clock.backward(birth.moment) + 1
        elif birth:
            end = readings[0].moment if readings and len(route.stops) == 1 else after
        hold("source", None, birth.moment if birth else 0, end, 0)
        covered = max(covered, end)
    if "held" in route.stops:
        hold("held", None, after, needed, reach)
        covered = max(covered, needed)
    keepers = [reading.moment for reading in readings if reading.port.kept]
    if "shared" in route.stops:
        moments = [reading.moment for reading in readings]
        forward_end = max(max(moments) + 1, min(reach, covered))
        hold("shared", None, min(readings[0].early, *moments, max(after, covered)), forward_end, 0)
        if keepers:
            again = clock.backward(max(each.late for each in readings if each.port.kept))
            hold("shared", None, again, clock.backward(min(keepers)) + 1, 0)
        covered = max(covered, forward_end)
    in_place = route.looked_up or route.cache or (route.held_whole and not route.constant)
    for reading in () if in_place else readings:
        start = reading.moment if "shared" in route.stops else reading.early
        hold(reading.port, reading, start, reading.moment + 1, reading.reach)
        if reading.port.kept:
            again = clock.backward(reading.late)
            hold(reading.port, reading, again, clock.backward(reading.moment) + 1, 0)
    return spans, covered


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
    spans: Sequence[Span], route: Route, needed: int, layer_end: int, clock: Clock
) -> Iterator[Span]:
    """A tensor's spans under its layer's mode. `needed` is the end of its last read.

    A layer that runs again needs its input, even if no reader keeps that, or only a later layer.
    """
    for holding, reading, start, end in spans:
        if route.dropped and holding.kind == "activations" and start < end:
            for kind, shares, *interval in when_dropped(
                start, end, route.dropped, layer_end, clock
            ):
                yield holding._replace(kind=kind, shares=shares), reading, interval[0], interval[1]
        else:
            yield holding, reading, start, end
    if route.readers and not (route.storage or route.constant):
        held = (end for own, _, start, end in spans if own.kind == "activations" and start < end)
        if modes := route.reruns_to("shared") & ~route.dropped:
            waiting = Holding("source", "value", "activations", None, only_in(modes))
            yield waiting, None, max([needed, *held]), clock.backward(layer_end - 1) + 1


def gradient_spans(
    route: Route, birth: Birth | None, readings: Sequence[Reading], clock: Clock
) -> Iterator[Span]:
    """Where a tensor's gradient is held. A parameter's, and its state, last the whole step."""
    arrivals = {each: clock.backward(each.moment) for each in readings if each.port.gradient}
    if not arrivals:
        return
    first, last = min(arrivals.values()), max(arrivals.values())
    in_place = route.storage and not clock.eager

    def passing(stop: Stop) -> Holding:
        """A parameter's gradient is added in place where the layouts agree."""
        return Holding(stop, "gradient", "temporaries", route.before(stop) if in_place else None)

    for reading, moment in () if route.looked_up else arrivals.items():
        yield passing(reading.port), reading, moment, moment + 1
    if "shared" in route.stops:
        yield passing("shared"), None, first if in_place else first + 1, last + 1
    if route.storage:
        yield Holding("source", "gradient", "gradients"), None, 0, clock.moments
        yield Holding("source", "state", "optimizer"), None, 0, clock.moments
        if clock.eager:
            stop = route.stops[-1] if "shared" in route.stops else readings[0].port
            landing = clock.backward(readings[0].early)
            yield Holding(stop, "sent", "temporaries", "source"), readings[0], last + 1, landing + 1
            yield Holding("source", "cast", "temporaries"), None, last, last + 1
    else:
        end = (
            clock.backward(birth.moment) + (not birth.passes_gradient_on)
            if birth
            else clock.moments
        )
        yield Holding("source", "gradient", "temporaries"), None, last + 1, end
