"""What the stages of a plan must know of each other to run: what they send, and what they share."""

from typing import NamedTuple

from shardplan.cost.pricing import boundary_ns
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import Move
from shardplan.result.stage_readout import StageReadout
from shardplan.search.solution import Solution
from shardplan.step.pipeline.stages import Stages


class Crossing(NamedTuple):
    """An activation between two chunks, and one side's steps to or from the layout that is sent."""

    tensor: str
    layout: Layout
    forward: tuple[Move, ...] = ()
    gradient: tuple[Move, ...] = ()


class Chunk(NamedTuple):
    """A run of the model's operators, by their numbers. A plan with one stage has one."""

    number: int
    operators: range
    received: Crossing | None
    sent: Crossing | None


class Home(NamedTuple):
    """The layout of a parameter's state in the first stage that has it, and this stage's steps."""

    layout: Layout
    to_own: tuple[Move, ...]
    back: tuple[Move, ...]


class Pipeline:
    """The stages, as one of them sees them."""

    def __init__(self, solution: Solution, stages: Stages, stage: int) -> None:
        self.schedule, self.stage = solution.schedule, stage
        self.readouts = [StageReadout(solution, stages, at) for at in range(len(solution.cuts))]
        self.planned_names: dict[str, str] = {}  # of the parameters that have been renamed
        self._step, self._options = solution.pricing.step, solution.pricing.options
        self._blocks = sorted((run for cut in solution.cuts for run in cut), key=lambda run: run[0])
        self.count = len(self._blocks)  # of chunks, in all the stages
        self.blocks = self._step.blocks

    @property
    def chunks(self) -> list[Chunk]:
        """This stage's, in the model's order."""
        own = (n for n in range(self.count) if self.schedule.stage_of(n) == self.stage)
        return [
            Chunk(
                number,
                range(self.blocks[run[0]].start, self.blocks[run[-1]].end),
                self._crossing(number, is_sender=False) if number else None,
                self._crossing(number + 1, is_sender=True) if number + 1 < self.count else None,
            )
            for number in own
            if (run := self._blocks[number])
        ]

    def chunks_with(self, name: str) -> list[int]:
        """Those that read a tensor, or else the one that holds it."""
        blocks = self._step.nodes.of_tensor[self.planned_names.get(name, name)].blocks
        return [n for n, run in enumerate(self._blocks) if any(each in run for each in blocks)]

    def stages_with(self, name: str) -> list[int]:
        """Those of `chunks_with`."""
        return sorted(set(map(self.schedule.stage_of, self.chunks_with(name))))

    def made(self, result: str) -> tuple[int, Layout]:
        """The chunk that makes a result, and the layout that it has there."""
        nodes = self._step.nodes
        block = nodes.block_of[nodes.of_tensor[result].copies["source"]]
        chunk = next(number for number, run in enumerate(self._blocks) if block in run)
        return chunk, self.readouts[self.schedule.stage_of(chunk)].source(result)

    def home(self, parameter: str) -> Home:
        """A checkpoint has one copy of a parameter that several stages hold, so they must agree."""
        name = self.planned_names.get(parameter, parameter)
        paths = self._options.tensors[self._step.nodes.of_tensor[name].kind].values
        copies = (self.readouts[s].copies(name) for s in (self.stages_with(name)[0], self.stage))
        layouts = [each.get("state", each["source"]) for each in copies]
        first, own = paths.numbers(layouts)
        return Home(layouts[0], tuple(paths.path(first, own)), tuple(paths.path(own, first)))

    def _crossing(self, receiver: int, is_sender: bool) -> Crossing:
        """Into a chunk. The activation is sent in the layout that costs the two sides least."""
        name = self.blocks[self._blocks[receiver][0]].entry
        assert name
        sides = [self.readouts[self.schedule.stage_of(n)] for n in (receiver - 1, receiver)]
        if sides[0] is sides[1]:
            return Crossing(name, sides[0].source(name))
        placed, costs = self._step.nodes.of_tensor[name], self._options.collective_costs
        tensor = self._options.tensors[placed.kind]
        sent, received = (side.choices[placed.copies["source"]] for side in sides)
        total_ns = boundary_ns(tensor, costs, "sent")[sent]
        total_ns = total_ns + boundary_ns(tensor, costs, "received")[received]
        layout = tensor.values.layouts[tensor.crossing[total_ns.argmin()]]
        source = sides[0 if is_sender else 1].source(name)
        made, finished, between = tensor.values.numbers([source, source.finished(), layout])
        if is_sender:
            steps = tensor.values.path(made, between), tensor.gradients.path(between, finished)
        else:  # a source that is a partial sum gets zeros for its other terms
            forward = tensor.values.path(between, made, joining=True)
            steps = forward, tensor.gradients.path(finished, between)
        return Crossing(name, layout, tuple(steps[0]), tuple(steps[1]))
