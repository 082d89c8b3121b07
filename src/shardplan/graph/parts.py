"""What a graph is made of."""

from dataclasses import dataclass
from typing import NamedTuple

from shardplan.graph.dimensions import Dimensions
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.sizes import without_numpy


@dataclass(frozen=True)
class Tensor:
    """An input, a parameter or a result. Only the first two can be marked `requires_grad`."""

    name: str
    shape: Shape
    dtype: str
    parameter: bool = False
    requires_grad: bool = False
    constant: bool = False


@dataclass(frozen=True)
class Node:
    """One operator of a graph, with the names of the tensors that it reads and makes."""

    name: str
    info: OperatorInfo
    inputs: tuple[str, ...]
    results: tuple[str, ...]


class Operand(NamedTuple):
    """What a primitive reads. `maker` is the number of the primitive that made it.

    It is input `read` of the primitive's operator, reshaped, and `swapped` in its last two
    dimensions or not. One that lies inside a merged operator has no `read`.
    """

    shape: Shape
    maker: int | None
    read: int | None = None
    swapped: bool = False


class Primitive(NamedTuple):
    """A call as a MindIR file has it. Importing merges some, but a strategy file names them all.

    `node` is the operator whose result it makes, if there is one. Only a transpose has a `perm`.
    """

    name: str
    shape: Shape
    operands: tuple[Operand, ...]
    node: str | None = None
    perm: tuple[int, ...] = ()


class GraphParts:
    """A graph's tensors and operators, to be read. `Graph` adds the builder."""

    def __init__(self, name: str = "graph", tokens: int | None = None) -> None:
        self.name, self.tokens = name, tokens
        self.tensors: dict[str, Tensor] = {}
        self.nodes: list[Node] = []
        self.dimensions = Dimensions()
        self._outputs: list[str] = []
        self._primitives: list[Primitive] = []  # the last one stands for the caller
        self._float32: set[str] = set()  # the operators that the model keeps in float32

    @property
    def tokens(self) -> int | None:
        """How many a step processes, if that is known."""
        return self._tokens

    @tokens.setter
    def tokens(self, count: int | None) -> None:
        self._tokens: int | None = without_numpy(count)

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, {len(self.nodes):,} operators, {len(self.tensors):,} tensors)"

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs."""
        if self._outputs:
            return list(dict.fromkeys(self._outputs))
        read = {name for node in self.nodes for name in node.inputs}
        return [name for node in self.nodes for name in node.results if name not in read]
