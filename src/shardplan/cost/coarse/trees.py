"""Each kind of block as trees of operators, by leaving out the edges that close its loops.

An operator passes on only its largest result, and only to the reader that makes the most of it. So
a transformer's layer keeps the way through its queries and its first feed-forward matmul, and loses
the residual connections. Equal subtrees are listed once.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.coarse.meshes import SPLIT, SPLIT_TOKENS
from shardplan.cost.coarse.strategies import KnownUses, Operand
from shardplan.cost.coarse.whole_bytes import IN_CHUNKS, WholeBytes
from shardplan.graph.recomputation import Modes
from shardplan.hardware.cluster import Cluster
from shardplan.step.kinds import Port, TensorKind
from shardplan.step.lifetimes import Content
from shardplan.step.pipeline.stages import Stages
from shardplan.step.step import Step

_TOKEN_ROLES = ("batch", "sequence")
# A parameter that is less than this share of the largest changes no bound that matters.
_NEGLIGIBLE = 1e-3


class Parameter(NamedTuple):
    """One that a single operator reads, with the bytes that it would take on one device."""

    kind: int
    operand: Operand
    weight_bytes: float
    gradient_bytes: float
    state_bytes: float


class Input(NamedTuple):
    """An activation as one reader takes it. `branch` makes it, unless its edge is left out."""

    kind: int
    port: Port
    operand: Operand
    branch: int | None = None
    held_bytes: tuple[float, ...] = ()  # on one device until the backward pass, by mode
    share_of_sum: float = 0.0  # of adding up its readers' gradients, what falls to this one


class Branch(NamedTuple):
    """An operator with all that leads to it."""

    operator: int
    extra_modes: Modes  # in which it runs again, or in chunks
    parameters: tuple[Parameter, ...]
    inputs: tuple[Input, ...]
    output: Operand | None  # the result that it passes on, or that leaves the block
    leaving: int | None  # that one's kind, if a later block needs it with any sum finished


class _Passed(NamedTuple):
    """Who takes a branch's result."""

    branch: int
    port: Port
    node: int


class Trees:
    """`branches` come after those that lead to them. `roots` are by kind of block."""

    def __init__(self, step: Step, stages: Stages, cluster: Cluster) -> None:
        self._step, self.stages, self.whole = step, stages, WholeBytes(step, stages, cluster)
        sizes = (math.prod(each.shape) for each in step.kinds.tensors if each.storage)
        self._least_elements = _NEGLIGIBLE * max(sizes, default=0)
        self._numbers: dict[Branch, int] = {}
        self.roots = list(map(self._roots, stages.first_of_each_kind))
        self.branches = list(self._numbers)
        self.known_uses: list[KnownUses] = [{} for _ in step.kinds.operators]

    def is_as_dear_as(self, kind: int) -> NDArray[np.bool_]:
        """By kind of block: whether it has this one's trees, and no less memory."""
        sizes = np.hstack([self.whole.resident, self.whole.temporaries, self.whole.activations])
        has_trees = np.array([roots == self.roots[kind] for roots in self.roots])
        return np.asarray(has_trees & (sizes >= sizes[kind]).all(axis=1))

    def _roots(self, block: int) -> list[int]:
        step, roots = self._step, []
        numbers = range(step.blocks[block].start, step.blocks[block].end)
        passed: dict[str, _Passed] = {}
        for at in numbers:
            node, kind = step.graph.nodes[at], step.kinds.of_operator[at]
            read = [(name, position) for position, name in enumerate(node.inputs)]
            parameters = (self._parameter(*each) for each in read)
            inputs = (self._input(*each, at, passed) for each in read)
            result = max(node.results, key=lambda name: math.prod(step.kind_of(name).shape))
            reader, leaves = self._main_reader(result, block), self._must_be_finished(result, block)
            position = len(node.inputs) + node.results.index(result)
            is_chunked = step.kinds.operators[kind].makes_logits and block == self.whole.loss_block
            branch = Branch(
                kind,
                IN_CHUNKS if is_chunked else step.kinds.operators[kind].reruns,
                tuple(filter(None, parameters)),
                tuple(filter(None, inputs)),
                self._operand(step.kind_of(result), position) if reader or leaves else None,
                step.kinds.of_tensor[result] if leaves and not reader else None,
            )
            number = self._numbers.setdefault(branch, len(self._numbers))
            if reader:
                passed[result] = _Passed(number, *reader)
            else:
                roots.append(number)
        return roots

    def _main_reader(self, name: str, block: int) -> tuple[Port, int] | None:
        """Of those in the block: its port and its node."""
        step = self._step
        operators = step.kinds.operators
        readers = [
            (port, node)
            for port, node in step.nodes.of_tensor[name].readers
            if step.nodes.block_of[node] == block and not operators[port.operator].ends_graph
        ]

        def size(reader: tuple[Port, int]) -> int:
            return sum(map(math.prod, operators[reader[0].operator].info.outputs))

        return max(readers, key=size, default=None)

    def _must_be_finished(self, name: str, block: int) -> bool:
        step = self._step
        return any(
            step.nodes.block_of[node] > block
            and not step.kinds.operators[port.operator].takes_partial
            for port, node in step.nodes.of_tensor[name].readers
        )

    def _operand(self, tensor: TensorKind, position: int) -> Operand:
        """Any division of the dimensions would do, so long as both ends of an edge agree."""
        tokens = set()
        if port := tensor.producer:
            producer = self._step.kinds.operators[port.operator]
            places = producer.info.rule.places[len(producer.info.inputs) + port.position]
            roles = zip(producer.slots, producer.roles, strict=True)
            factors = {slot.dimension for slot, role in roles if role in _TOKEN_ROLES}
            tokens = {places[factor][0] for factor in factors & places.keys()}
        digits = (SPLIT_TOKENS if at in tokens else SPLIT for at in range(len(tensor.shape)))
        return Operand(position, tuple(digits))

    def _parameter(self, name: str, position: int) -> Parameter | None:
        tensor, placed = self._step.kind_of(name), self._step.nodes.of_tensor[name]
        is_plain = tensor.storage and len(tensor.readers) == 1 and not tensor.stays
        if not is_plain or math.prod(tensor.shape) < self._least_elements:
            return None

        def held(*contents: Content) -> float:
            return float(sum(self.whole.at_node[placed.copies["source"], c][0] for c in contents))

        sizes = held("value"), held("gradient", "accumulated"), held("state")
        return Parameter(placed.kind, self._operand(tensor, position), *sizes)

    def _input(self, name: str, position: int, at: int, passed: dict[str, _Passed]) -> Input | None:
        step, node = self._step, self._step.nodes.of_operator[at]
        tensor, placed, main = step.kind_of(name), step.nodes.of_tensor[name], passed.get(name)
        if not tensor.producer:
            return None
        port = next(p for p, its in placed.readers if its == node and p.position == position)
        operand = self._operand(tensor, position)
        if main and (main.port, main.node) == (port, node):
            held = self.whole.at_node[placed.copies["held"], "value"].tolist() if port.kept else ()
            return Input(placed.kind, port, operand, main.branch, tuple(held))
        terms = sum(reader.gradient for reader in tensor.readers)
        if not port.gradient or terms < 2 or tensor.stays or len(placed.blocks) > 1:
            return None
        left_out = terms - bool(main and main.port.gradient)
        return Input(placed.kind, port, operand, share_of_sum=1 / left_out)
