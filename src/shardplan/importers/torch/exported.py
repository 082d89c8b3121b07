"""`shardplan.from_torch`: a module, through torch.export."""

import io
import logging
import operator
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.files import naming
from shardplan.graph.graph import Graph
from shardplan.hardware.dtypes import canonical_dtype
from shardplan.importers.torch.nodes import Name, Node
from shardplan.importers.torch.program import Body, Original, Symbols, final_memory
from shardplan.importers.tracing.assembly import assemble
from shardplan.importers.tracing.values import (
    MAX_CONSTANT_BUFFER,
    Spec,
    Value,
    constant,
    model_input,
    parameter,
)
from shardplan.sizes import GivenSizes


class Traced(NamedTuple):
    """One run of a module, as values."""

    sources: list[Value]  # parameters, buffers and inputs
    outputs: list[Value]
    inputs: list[Value]  # the caller's tensors, in order
    written: dict[Value, Value]  # the sources that it changes in place, and what they become
    returned: Callable[[Iterable[Any]], Any]  # puts outputs in the structure that it returns
    complex: list[str]  # the parameters, inputs and outputs that are


def from_torch(
    module: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: GivenSizes | None = None,
) -> Graph:
    """The graph of a `torch.nn.Module`, or of an `ExportedProgram`. Both may be on the meta device.

    The examples have the global batch's shape. They and `dynamic_shapes` go to `torch.export`.
    `dims` gives the sizes of dynamic dimensions that have no maximum there.
    """
    torch = require("torch", "torch", "from_torch")
    if isinstance(module, torch.export.ExportedProgram):
        return assemble("model", *_Reader(torch, module, dims or {}).values()[:2])
    if not isinstance(module, torch.nn.Module):
        raise ShardplanError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if isinstance(example_args, Mapping) and not example_kwargs:
        example_args, example_kwargs = (), example_args
    examples = tuple(example_args) if isinstance(example_args, list | tuple) else (example_args,)
    traced = trace(module, examples, example_kwargs or {}, dynamic_shapes, dims or {})
    return assemble(type(module).__name__, traced.sources, traced.outputs)


def trace(
    module: Any,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    dynamic_shapes: Any,
    dimensions: GivenSizes,
) -> Traced:
    """Export a module with these arguments, and run the program as traced values."""
    torch = require("torch", "torch", "from_torch")
    return _Reader(torch, export(module, arguments, keywords, dynamic_shapes), dimensions).values()


def export(
    module: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any], dynamic_shapes: Any
) -> Any:
    """Call `torch.export`, whose failures get a message that names the module's own line."""
    torch = require("torch", "torch", "from_torch")
    # One tensor given twice, as ids are for labels, would be traced as one input.
    arguments, named = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda x: x.detach().requires_grad_(x.requires_grad),
        (arguments, dict(keywords)),
    )
    from shardplan.importers.torch.kernels.swapping import kernels_swapped

    try:
        with _quietly(), kernels_swapped(module, has_fixed_sizes=not dynamic_shapes):
            return torch.export.export(module, arguments, named, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        name = type(module).__name__
        raise ShardplanError(f"torch.export can't trace {name}{_why(error, torch)}") from error


def at_shapes_of(program: Any, tensors: Sequence[Any]) -> Traced | None:
    """Run a program at the sizes of these inputs. None if its trace doesn't hold for them."""
    torch = require("torch", "torch", "from_torch")
    names = program.graph_signature.user_inputs
    examples = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    examples = list(filter(torch.is_tensor, examples))
    sizes = examples[0].fake_mode.shape_env
    if not sizes.evaluate_guards_for_args(examples, tensors, ignore_static=False):
        return None
    known = {str(symbol): size for symbol, size in sizes.bind_symbols(examples, tensors).items()}
    return _Reader(torch, program, {}, known).values()


@contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints all that it had traced, and logs a traceback."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _why(error: Exception, torch: Any) -> str:
    library = str(Path(torch.__file__).parent) + os.sep
    frames = traceback.extract_tb(error.__traceback__)[1:]
    theirs = [each for each in frames if each.line and not each.filename.startswith(library)]
    place = f" at {theirs[-1].filename}:{theirs[-1].lineno}, `{theirs[-1].line}`" if theirs else ""
    if "DataDependent" in type(error).__name__:
        return (
            f"{place}: its control flow depends on data; trace the branch that runs, or choose"
            " between results with torch.where"
        )
    first = (str(error).strip().splitlines() or [repr(error)])[0]
    return f"{place}: {first}; check that it runs on the examples, and returns only tensors"


def _written(node: Any) -> list[Any]:
    schema = getattr(node.target, "_schema", None)
    declared = schema.arguments if schema else []
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


def _returned(leaves: Sequence[Any], structure: Any, outputs: Iterable[Any]) -> Any:
    tensors = iter(outputs)
    return structure.unflatten([next(tensors) if isinstance(x, Name) else x for x in leaves])


class _Reader:
    def __init__(
        self, torch: Any, program: Any, dimensions: GivenSizes, known: Mapping[str, int] = {}
    ) -> None:
        self._torch, self._program = torch, program
        self._text = require("sympy", "torch", "from_torch").srepr
        self._placeholders = {n.name: n for n in program.graph.nodes if n.op == "placeholder"}
        examples = {name: node.meta.get("val") for name, node in self._placeholders.items()}
        shapes = {
            n: list(map(self._size, x.shape)) for n, x in examples.items() if torch.is_tensor(x)
        }
        limits = {
            str(s): (int(max(1, ends.lower)), int(ends.upper) if ends.upper.is_Integer else None)
            for s, ends in program.range_constraints.items()
        }
        self._symbols = Symbols(shapes, limits, dimensions, known)

    def _size(self, size: Any) -> int | str:
        return size if isinstance(size, int) else str(self._text(size.node.expr))

    def _spec(self, tensor: Any) -> Spec:
        shape = tuple([self._symbols.size(self._size(size)) for size in tensor.shape])
        return Spec(
            (*shape, 2) if tensor.is_complex() else shape,
            canonical_dtype(tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype),
        )

    def values(self) -> Traced:
        signature, body = self._program.graph_signature, self._body(self._program.graph_module)
        tied: dict[int, Value] = {}
        sources = []
        for spec in signature.input_specs:
            with naming(spec.target or spec.arg.name):
                sources.append(self._source(spec, tied))
        others = {x.arg.name for x in signature.output_specs if x.kind.name != "USER_OUTPUT"}
        wanted = [name for name in body.outputs if name not in others]
        memory = final_memory(body, sources)
        given = {n: x for n, x in zip(body.inputs, sources, strict=True) if isinstance(x, Value)}
        written = {x: memory.read(n) for n, x in given.items() if memory.read(n) is not x}
        returned = self._argument(self._program.graph.output_node().args[0], None)
        returned = [x for x in returned if not (isinstance(x, Name) and x in others)]
        inputs = [x.arg.name for x in signature.input_specs if x.kind.name == "USER_INPUT"]
        ends = [
            self._placeholders[n] for n in (*inputs, *signature.inputs_to_parameters) if n in given
        ]
        return Traced(
            list(given.values()),
            list(map(memory.read, wanted)),
            [given[name] for name in inputs if name in given],
            written,
            partial(_returned, returned, self._program.call_spec.out_spec),
            [*self._complex([*ends, *self._program.graph.output_node().all_input_nodes])],
        )

    def _source(self, described: Any, tied: dict[int, Value]) -> Any:
        example = self._placeholders[described.arg.name].meta.get("val")
        if not self._torch.is_tensor(example):
            return example
        spec, kind = self._spec(example), described.kind.name
        if kind == "USER_INPUT":
            return model_input(described.arg.name, spec, example.requires_grad)
        held = self._program.state_dict.get(described.target)
        held = self._program.constants[described.target] if held is None else held
        if kind == "PARAMETER":
            return tied.setdefault(id(held), parameter(described.target, spec, held.requires_grad))
        held = self._torch.view_as_real(held.resolve_conj()) if held.is_complex() else held
        known = not held.is_meta and held.numel() <= MAX_CONSTANT_BUFFER
        known = known and type(held) is self._torch.Tensor  # a subclass may hold no elements
        known = known and (kind != "BUFFER" or held.numel() > 1)  # a counter or a scale may change
        wide = held.detach().cpu().double() if known and held.is_floating_point() else held
        value = constant(spec, wide.cpu().numpy() if known else None, described.target)
        value.maker = Original(lambda: held)
        return value

    def _body(self, module: Any) -> Body:
        *nodes, output = module.graph.nodes
        outputs = self._argument(output.args[0], module)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return Body(
            [node.name for node in nodes if node.op == "placeholder"],
            list(self._nodes(nodes, module)),
            [each for each in outputs if isinstance(each, Name)],
        )

    def _nodes(self, nodes: Sequence[Any], module: Any) -> Iterator[Node]:
        for node in nodes:
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            example = node.meta.get("val")
            several = isinstance(example, list | tuple)
            examples = {f"{node.name}:{i}": x for i, x in enumerate(example)} if several else {}
            examples = examples if several else {node.name: example}
            tensors = {name: x for name, x in examples.items() if self._torch.is_tensor(x)}
            modules = list(node.meta.get("nn_module_stack", {}).values())
            word = node.target.__name__.partition(".")[0]
            yield Node(
                node.name,
                f"{getattr(node.target, 'namespace', 'python')}.{word}",
                self._argument(node.args, module),
                {key: self._argument(each, module) for key, each in node.kwargs.items()},
                list(tensors),
                partial(lambda made: list(map(self._spec, made)), tensors.values()),
                modules[-1][0] if modules else "",
                [n for n in self._argument(_written(node), module) if isinstance(n, Name)],
                node.target,
                node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2],
                [name for name, x in tensors.items() if x.is_complex()]
                + self._complex(node.all_input_nodes),
            )

    def _complex(self, nodes: Iterable[Any]) -> list[Name]:
        held = ((node, node.meta.get("val")) for node in nodes)
        return [
            self._argument(n, None) for n, x in held if self._torch.is_tensor(x) and x.is_complex()
        ]

    def _argument(self, argument: Any, module: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._argument(each, module) for each in argument]
        if not isinstance(argument, self._torch.fx.Node):
            return argument
        if argument.op == "get_attr":
            return self._body(getattr(module, argument.target))
        example = argument.meta.get("val")
        if isinstance(example, self._torch.SymInt):
            return partial(self._symbols.size, self._size(example))
        if not self._torch.is_tensor(example):
            return example if isinstance(example, int | float | None) else 1.0  # read from data
        if argument.target is operator.getitem:
            return Name("{}:{}".format(*argument.args))
        return Name(argument.name)
