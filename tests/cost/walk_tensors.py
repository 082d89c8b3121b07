"""One tensor on a walk: the buffers that it fills and the collectives that move it."""

import math
from dataclasses import dataclass

from shardplan.hardware.collectives import Routing
from shardplan.hardware.dtypes import element_bytes, is_float
from shardplan.hardware.kernels import Kernel
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout

OPTIMIZER_TENSORS = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0, "sparse_adam": 2}
LAZY_TENSORS = {"lazy_adam": 2, "ftrl": 2, "proximal_adagrad": 1}


def exposed(traffic, compute):
    return math.ceil(max(0.1 * traffic, traffic - compute))


@dataclass(eq=False)
class Buffer:
    """Alive from `first` to `last`, both included. `made_from` is the buffer of the stop before."""

    layout: Layout
    bytes: int
    first: int
    last: int
    made_from: "Buffer | None" = None
    is_copy: bool = True
    kind: str | None = None
    absent: range = range(0)  # the moments before it is made again

    def use(self, moment):
        self.last = max(self.last, moment)

    def alive(self, moment):
        return self.first <= moment <= self.last

    def lies_in_another(self, moment):
        whole = None if self.is_copy else self.made_from
        return whole is not None and (whole.alive(moment) or whole.lies_in_another(moment))

    def is_charged(self, moment):
        return self.alive(moment) and not (moment in self.absent or self.lies_in_another(moment))


class Value:
    """An input or a result."""

    padded = False

    def __init__(self, walk, tensor, layouts, readers):
        self.walk, self.name, self.shape, self.readers = walk, tensor.name, tensor.shape, readers
        self.layouts = {stop: Layout.parse(text) for stop, text in layouts.items()}
        self.width = self.sent_width = self.gradient_width = element_bytes(tensor.dtype)
        self.source = self.waiting = self.gradient = None
        self.shared = {}  # by phase
        self.own_last_read = self.last_read = 0  # the second counts its views' readers
        self.gradients_back = 0
        self.buffers = []

    def elements(self, layout):
        return layout.shard_elements(self.shape, self.walk.mesh_sizes)

    def allocate(self, layout, width, moment, **others):
        buffer = Buffer(layout, self.elements(layout) * width, moment, moment, **others)
        self.walk.buffers.append(buffer)
        self.buffers.append(buffer)
        return buffer

    def send(self, phase, source, target, width, *, joining=False, once=False):
        """Run the collectives between two layouts. Returns whether there were any."""
        possible = self.walk.possible_layouts[self.name]
        padded = self.padded or self.walk.request["allow_uneven"]
        paths = self.walk.collective_costs.sending(0, self.routing()).resharding(
            self.shape, possible, width, padded
        )
        moves = paths.path(*paths.numbers([source, target]), joining=joining)
        moves = [move for move in moves if move.kind not in ("slice", "zero_fill")]
        for move in moves:
            key = phase, self.name, move.kind, move.axes, move.buffer_bytes
            count = 1 if once else self.walk.micro_batches
            self.walk.collectives[key] += count
            self.walk.ns["communication"] += move.ns * count
        return bool(moves)

    def routing(self):
        """Rows that go to the experts, or come back, wait for the fullest device."""
        producer = self.walk.producers.get(self.name)
        is_sent = producer and producer.info.type == "Dispatch" and producer.name == self.name
        combines = (each for each in self.walk.operators if each.info.type == "Combine")
        if is_sent or any(each.inputs[0] == self.name for each in combines):
            return Routing(choices=1, imbalance=1.2, sends_tokens_once=False)
        return None

    def is_gathered_anyway(self, operator, position):
        return False

    def casts(self, buffer):
        return False

    def move(self, phase, buffer, layout, moment):
        sent = self.send(phase, buffer.layout, layout, self.sent_width)
        is_copy = sent or self.casts(buffer)
        return self.allocate(layout, self.width, moment, made_from=buffer, is_copy=is_copy)

    def arrive(self):
        """An input that nothing reads is never alive."""
        self.source = self.waiting = self.allocate(self.layouts["source"], self.width, 0)
        self.source.last = -1

    def produce(self, moment, viewed=None):
        self.source = self.waiting = self.allocate(
            self.layouts["source"], self.width, moment, made_from=viewed, is_copy=viewed is None
        )
        if "held" in self.layouts:
            self.waiting = self.move("forward", self.source, self.layouts["held"], moment + 1)

    def read(self, phase, layout, moment):
        start, self.own_last_read, self.last_read = self.waiting, moment, moment
        if self.name not in self.walk.producers or "held" in self.layouts:
            start.use(moment)
        elif "shared" not in self.layouts:
            start.use(moment - 1)  # the reader takes it over
        if "shared" in self.layouts:
            if phase not in self.shared:
                self.shared[phase] = self.move(phase, start, self.layouts["shared"], moment)
            start = self.shared[phase]
            start.use(moment)
        return self.move(phase, start, layout, moment)

    def come_again(self):
        """The forward moves of a result that is made again, and to readers that run again."""
        wanted = [
            (operator, position)
            for operator in self.walk.operators
            for position, name in enumerate(operator.inputs)
            if operator.rerun_in and name == self.name and position not in operator.inside
        ]
        at, is_shared_again = "source", wanted and not self.is_shared_anyway()
        for stop, runs in (
            ("held", self.name in self.walk.made_again),
            ("shared", is_shared_again),
        ):
            if stop in self.layouts:
                if runs:
                    self.send_again(at, self.layouts[stop])
                at = stop
        for operator, position in wanted:
            if not self.is_gathered_anyway(operator, position):
                self.send_again(at, operator.input_layouts[position])

    def is_shared_anyway(self):
        return any(
            self.is_gathered_anyway(operator, position)
            for operator in self.walk.operators
            for position, name in enumerate(operator.inputs)
            if name == self.name
        )

    def send_again(self, stop, layout):
        start = self.layouts[stop]
        self.send("backward", start, layout, self.sent_width)

    def keep_until(self, moment):
        """For a reader that runs again. Once nothing else keeps it, it waits as it was made."""
        turn = self.walk.turn
        held = [each.last for each in self.buffers if each.first <= turn < each.last or each.kind]
        if self.source and (free := max([self.own_last_read, *held]) + 1) <= moment:
            self.allocate(self.source.layout, self.width, free, kind="activations").use(moment)

    def return_gradient(self, layout, moment):
        self.hold_gradient(layout, moment, "shared_gradient" in self.layouts)
        self.gradients_back += 1
        terms = sum(needs_gradient for _, needs_gradient in self.readers)
        if pile := self.layouts.get("shared_gradient"):
            self.send("backward", layout, pile, self.gradient_width, joining=True)
            self.gradient = self.gradient or self.open_sum(pile, moment)
            self.gradient.use(moment)
            layout = pile
        if self.gradients_back == terms:
            if terms > 1:
                moved = (terms + 1) * self.elements(layout) * self.gradient_width
                self.walk.spend("compute", self.walk.kernel_ns([Kernel(moved)]))
            self.finish_gradient(layout, moment)

    def hold_gradient(self, layout, moment, joins_sum):
        self.allocate(layout, self.gradient_width, moment)

    def open_sum(self, layout, moment):
        buffer = self.allocate(layout, self.gradient_width, moment)
        buffer.first += 1  # the first term is the sum so far
        return buffer

    def finish_gradient(self, layout, moment):
        home = self.source.layout.finished()
        self.send("backward", layout, home, self.gradient_width)
        self.gradient = self.allocate(home, self.gradient_width, moment)
        self.gradient.first += 1
        if self.name not in self.walk.producers:
            self.gradient.use(self.walk.end)


class Constant(Value):
    """Each reader makes its own shard, and holds it only while it runs."""

    def read(self, phase, layout, moment):
        return self.allocate(layout, self.width, moment)

    def come_again(self):
        pass


class Parameter(Value):
    """A weight, with its gradient and its optimiser state."""

    padded = True

    def __init__(self, walk, tensor, layouts, readers):
        super().__init__(walk, tensor, layouts, readers)
        precision = walk.request["precision"]
        compute = precision["compute"]
        if compute and is_float(tensor.dtype) and self.width > element_bytes(compute):
            precision = dict.fromkeys(precision, tensor.dtype)  # it stays in float32
        weights = (is_float(tensor.dtype) and precision["weights"]) or tensor.dtype
        self.is_cast = weights != tensor.dtype
        self.weight_width = element_bytes(weights)
        self.sent_width = min(self.width, self.weight_width)
        self.gradient_width = element_bytes(precision["gradients"] or weights)
        state = precision["optimizer_state"]
        self.state_width = element_bytes(state) if state else max(4, self.weight_width)

    def optimizer(self):
        """Its name, then the bytes of an element's state, and those that an update moves."""
        request, master = self.walk.request, self.state_width > self.weight_width
        name = request["optimizer_for"].get(self.name, request["optimizer"])  # by exact name
        state_bytes = self.state_width * ((OPTIMIZER_TENSORS | LAZY_TENSORS)[name] + master)
        read = state_bytes + (0 if master else self.weight_width)
        return name, state_bytes, read + state_bytes + self.weight_width

    def resident(self, stop, width, kind):
        buffer = self.allocate(self.layouts[stop], width, 0, kind=kind)
        buffer.use(self.walk.end)
        return buffer

    def arrive(self):
        self.source = self.waiting = self.resident("source", self.weight_width, "weights")

    def is_gathered_anyway(self, operator, position):
        """The backward pass's own gather serves the reader that runs again."""
        return position in operator.usage.kept.inputs

    def casts(self, buffer):
        return self.is_cast and buffer is self.source

    def hold_gradient(self, layout, moment, joins_sum):
        added_to = self.layouts["shared_gradient" if joins_sum else "gradient"]
        if layout.finished() != added_to.finished():
            self.allocate(layout, self.gradient_width, moment)

    def open_sum(self, layout, moment):
        in_place = layout.finished() == self.layouts["gradient"]
        width = 0 if in_place else self.gradient_width
        return self.allocate(layout, width, moment, kind="temporaries")

    def finish_gradient(self, layout, moment):
        """Reduce it, run the optimiser on each device's share, and spread the new weights."""
        state, (_, state_bytes, rewritten) = self.layouts["state"], self.optimizer()
        total = self.resident("gradient", self.gradient_width, "gradients")
        self.resident("state", state_bytes, "optimizer")
        if self.walk.micro_batches > 1:
            pairs = zip(layout, total.layout, strict=True)
            so_far = Layout(PARTIAL if pair == (PARTIAL, REPLICATED) else pair[1] for pair in pairs)
            self.send("backward", layout, so_far, self.gradient_width)
            layout = so_far
        self.send("backward", layout, state, self.gradient_width, once=True)
        self.step(total, self.elements(state) * (self.gradient_width + rewritten))
        self.send("update", state, self.source.layout, self.weight_width, once=True)

    def step(self, total, optimizer_bytes):
        """Each micro-batch adds its gradient to the total, and then the optimiser runs."""
        walk = self.walk
        if walk.micro_batches > 1:
            walk.spend("compute", walk.kernel_ns([Kernel(2 * total.bytes, launches=0)]))
        walk.ns["optimizer"] += walk.kernel_ns([Kernel(optimizer_bytes, launches=0)])


class SparseTable(Parameter):
    """It never moves, and its gradient is the rows that were looked up."""

    def read(self, phase, layout, moment):
        assert layout == self.source.layout
        return self.source

    def return_gradient(self, layout, moment):
        assert layout == self.source.layout == self.layouts["state"]
        self.gradients_back += 1
        if self.gradients_back == 1:
            ids = sum(int(math.prod(reader.info.inputs[1])) for reader, _ in self.readers)
            rows, columns = layout.shard_shape(self.shape, self.walk.mesh_sizes)
            found, (name, state_bytes, rewritten) = min(ids, rows) * columns, self.optimizer()
            self.resident("state", state_bytes, "optimizer")
            total = self.resident("gradient", 0, "gradients")
            total.bytes = found * self.gradient_width
            touched = found if name in LAZY_TENSORS else rows * columns
            self.step(total, total.bytes + touched * rewritten)
