"""A graph of tensors and operators, and the builder that checks it as it grows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from shardplan.errors import ShardplanError, suggest
from shardplan.files import PathLike, naming, outlined, write
from shardplan.graph.display import graph_html
from shardplan.graph.parts import GraphParts, Node, Tensor
from shardplan.graph.writing import to_document
from shardplan.hardware.dtypes import canonical_dtype, is_float
from shardplan.operators.families.unknown import stand_in
from shardplan.operators.info import FAMILIES, OperatorInfo
from shardplan.operators.registry import build, checked_shape, find_type, size_attributes
from shardplan.sizes import ranges, without_numpy

MAX_OPERATORS = 500_000

# A number, a dynamic dimension's declaration, or an expression in the names of declared ones.
Size = int | Mapping[str, Any] | str


def check_operator_count(count: int) -> None:
    """Refuse a graph that is too large to plan."""
    if count > MAX_OPERATORS:
        raise ShardplanError(
            f"{count:,} operators is past the limit of {MAX_OPERATORS:,}; plan a part of the model"
        )


def check_tokens(tokens: object) -> None:
    """Refuse a count that would make nonsense of tokens per second."""
    if tokens is not None and not (isinstance(tokens, Integral) and int(tokens) > 0):
        raise ShardplanError(f"tokens is {tokens!r}; use a positive whole number, or leave it out")


def _check_operands(info: OperatorInfo, operands: list[Tensor], attributes: dict[str, Any]) -> None:
    """In the operator's shapes, a size of -1 stands for any."""
    if attributes:
        raise ShardplanError(
            f"an OperatorInfo has its own attributes; give {min(attributes)} to operator_info"
        )
    if len(operands) != len(info.inputs):
        raise ShardplanError(
            f"{info!r} has {len(info.inputs)} inputs, not {len(operands)}; give a tensor for each"
        )
    for position, (shape, tensor) in enumerate(zip(info.inputs, operands, strict=True)):
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(own not in (-1, size) for own, size in sizes):
            raise ShardplanError(
                f"input {position} of {info!r} has shape {shape}, but {tensor.name} has"
                f" {tensor.shape}; build the operator with the tensors' shapes"
            )


class Graph(GraphParts):
    """A model's forward pass over the global batch. Operators run in the order they are added.

    `tokens` is how many a step processes, for the tokens per second in a plan. A dynamic size is
    written `{"name": "batch", "min": 8, "max": 64, "multiple_of": 8}`, and after that `"batch"`.
    """

    def __init__(self, name: str = "graph", tokens: int | None = None) -> None:
        super().__init__(name, tokens)
        self._config: dict[str, Any] | None = None  # with one, no caller's loop is written yet
        self._source: Graph | None = None  # what it was made from, for adapters or for decoding

    def _repr_html_(self) -> str:
        return graph_html(self)

    def input(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: str = "bfloat16",
        *,
        requires_grad: bool = False,
    ) -> Tensor:
        """Add a tensor that the caller supplies at each step."""
        return self._add_source(name, shape, dtype, False, requires_grad)

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str = "bfloat16",
        *,
        requires_grad: bool = True,
    ) -> Tensor:
        """Add a weight. To tie two weights, pass one parameter to both operators."""
        return self._add_source(name, shape, dtype, True, requires_grad)

    def constant(self, name: str, shape: Sequence[Size], dtype: str = "bfloat16") -> Tensor:
        """Add a mask or a table that each reader makes for itself, so it is never sent or kept."""
        self.tensors[name] = replace(self.input(name, shape, dtype), constant=True)
        return self.tensors[name]

    def op(
        self,
        type: str | OperatorInfo,
        /,
        *inputs: Tensor | str,
        name: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Add an operator. Returns its result `Tensor`, or a tuple of them if it has several.

        An `OperatorInfo` gives the type and the attributes, and must have the inputs' shapes.
        An unknown type runs unsplit. State its result's `shape` and `dtype`, or its `outputs`.
        """
        if isinstance(type, OperatorInfo):
            with naming(name or type.type):
                _check_operands(type, list(map(self._find, inputs)), attributes)
            return self.op(type.type, *inputs, name=name, **type.attributes)
        name = f"{type}_{len(self.nodes)}".lower() if name is None else name
        check_operator_count(len(self.nodes) + 1)
        self._check_new(name)
        with naming(name):
            operands = list(map(self._find, inputs))
            shapes = tuple([operand.shape for operand in operands])
            dtypes = tuple([operand.dtype for operand in operands])
            attributes = {key: without_numpy(value) for key, value in attributes.items()}
            known = find_type(type)
            if known is None or (known == "Unknown" and "label" not in attributes):
                known, attributes = "Unknown", stand_in(str(type), shapes, dtypes, attributes)
            for key in attributes:
                if key.lower() in size_attributes(FAMILIES[known]):
                    attributes[key] = self._sizes(key, attributes[key])
            info = build(known, shapes, dtypes, attributes)
        names = (name, *(f"{name}:{index}" for index in range(1, len(info.outputs))))
        for later in names[1:]:
            self._check_new(later)
        results = tuple(map(Tensor, names, info.outputs, info.output_dtypes))
        self.tensors.update(zip(names, results, strict=True))
        self.nodes.append(Node(name, info, tuple([operand.name for operand in operands]), names))
        return results[0] if len(results) == 1 else results

    def output(self, *tensors: Tensor | str) -> None:
        """Mark outputs. If none is marked, the outputs are the results that nothing reads."""
        with naming("outputs"):
            self._outputs += [self._find(tensor).name for tensor in tensors]

    def save(self, path: PathLike) -> None:
        """Write a graph file, so that a traced model can be planned again without its framework."""
        write(path, outlined(to_document(self), {"tensors": {}, "nodes": {}}).encode())

    def _sizes(self, attribute: str, value: Any) -> Any:
        try:
            return self.dimensions.read(value)
        except ShardplanError as error:
            raise ShardplanError(f"{attribute} is {value!r}: {error}") from None

    def _add_source(
        self, name: str, shape: Sequence[Size], dtype: str, parameter: bool, requires_grad: bool
    ) -> Tensor:
        self._check_new(name)
        with naming(name):
            dtype = canonical_dtype(dtype)
            trained = bool(requires_grad) and is_float(dtype)
            sizes = checked_shape(self._sizes("shape", shape))
            if parameter and (declared := ranges(sizes)):
                raise ShardplanError(
                    f"a parameter has one shape, but {declared[0].name} is dynamic; give a number"
                )
            self.tensors[name] = Tensor(name, sizes, dtype, parameter, trained)
        return self.tensors[name]

    def _check_new(self, name: str) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ShardplanError(f"{name!r} can't be a name; use printable text")
        if name in self.tensors:
            raise ShardplanError(
                f"duplicate name {name!r}; tensors and operators share one set of names, so"
                " rename one of the two"
            )

    def _find(self, tensor: Tensor | str) -> Tensor:
        name = tensor.name if isinstance(tensor, Tensor) else str(tensor)
        found = self.tensors.get(name) or self.tensors.get(name.removesuffix(":0"))
        if found is None:
            raise ShardplanError(f"no tensor is named {name!r}; {suggest(name, self.tensors)}")
        if isinstance(tensor, Tensor) and tensor != found:
            raise ShardplanError(f"{name!r} is another graph's tensor; pass this graph's own")
        return found
