"""`.pt2` files. Only the archive's JSON is read: nothing is unpickled, and torch isn't needed."""

import json
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.files import MAX_FILE_BYTES
from shardplan.graph.graph import Graph
from shardplan.importers.torch.nodes import Name, Node
from shardplan.importers.torch.program import Body, Symbols, run
from shardplan.importers.tracing.assembly import assemble
from shardplan.importers.tracing.values import Spec, Value, constant, model_input, parameter
from shardplan.sizes import GivenSizes

# ScalarType, in torch/_export/serde/schema.py. A complex type is given as that of its parts.
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32"}
_DTYPES |= {8: "float64", 10: "float32", 11: "float64", 12: "bool", 13: "bfloat16"}
_DTYPES |= {28: "uint16", 34: "uint32", 35: "uint64"}
_COMPLEX = (10, 11)


def from_archive(path: Path, dimensions: GivenSizes) -> Graph:
    """Return the graph of what `torch.export.save` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            program = _member(archive, "/models/model.json")
            weights = _member(archive, "/model_weights_config.json")["config"]
        return _Reader(program, dimensions).graph(path.stem, weights)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError) as error:
        raise ShardplanError(
            f"cut short or damaged ({type(error).__name__}: {error}); save it again with"
            " torch.export.save"
        ) from None


def _member(archive: zipfile.ZipFile, ending: str) -> Any:
    entry = next((each for each in archive.infolist() if each.filename.endswith(ending)), None)
    if entry is None:
        raise ShardplanError(
            f"cut short or damaged, or too old: it holds no {ending[1:]}; save it again with"
            " torch.export.save"
        )
    if entry.file_size > MAX_FILE_BYTES:
        raise ShardplanError(f"its graph is past the limit of {MAX_FILE_BYTES:,} bytes")
    return json.loads(archive.read(entry))


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    ((kind, content),) = union.items()
    return kind, content


def _size(size: dict[str, Any]) -> int | str:
    return int(size["as_int"]) if "as_int" in size else str(size["as_expr"]["expr_str"])


def _tensor_names(arguments: list[dict[str, Any]]) -> list[Name]:
    listed = (each.get("as_tensors") or [each.get("as_tensor")] for each in arguments)
    return [Name(tensor["name"]) for tensors in listed for tensor in tensors if tensor]


class _Reader:
    def __init__(self, program: dict[str, Any], dimensions: GivenSizes) -> None:
        self._module = program["graph_module"]
        graph = self._module["graph"]
        tensors = {name: graph["tensor_values"][name] for name in _tensor_names(graph["inputs"])}
        self._symbols = Symbols(
            {name: list(map(_size, tensor["sizes"])) for name, tensor in tensors.items()},
            {s: (r["min_val"] or 1, r["max_val"]) for s, r in program["range_constraints"].items()},
            dimensions,
        )

    def _specs(self, graph: dict[str, Any], names: list[Name]) -> list[Spec]:
        specs = []
        for name in names:
            tensor = graph["tensor_values"][name]
            if tensor["dtype"] not in _DTYPES:
                raise ShardplanError(f"{name} is float8 or complex32; use a type such as bfloat16")
            shape = tuple([self._symbols.size(_size(size)) for size in tensor["sizes"]])
            shape += (2,) if tensor["dtype"] in _COMPLEX else ()
            specs.append(Spec(shape, _DTYPES[tensor["dtype"]]))
        return specs

    def graph(self, name: str, weights: dict[str, Any]) -> Graph:
        graph, signature = self._module["graph"], self._module["signature"]
        sources = {}
        for kind, port in map(_only, signature["input_specs"]):
            tensor = port.get("arg", {}).get("as_tensor", port.get("arg", {})).get("name")
            if tensor in graph["tensor_values"]:
                (spec,) = self._specs(graph, [tensor])
                if kind == "parameter":
                    trained = weights[port["parameter_name"]]["tensor_meta"]["requires_grad"]
                    sources[tensor] = parameter(port["parameter_name"], spec, trained)
                elif kind == "user_input":
                    trained = graph["tensor_values"][tensor]["requires_grad"]
                    sources[tensor] = model_input(tensor, spec, trained)
                else:
                    sources[tensor] = constant(spec, None, port.get("buffer_name", tensor))
        _tie(sources, weights, Counter(n for node in graph["nodes"] for n in _read_by(node)))
        outputs = map(_only, signature["output_specs"])
        returned = [output["arg"] for kind, output in outputs if kind == "user_output"]
        body = Body(list(sources), self._nodes(graph), _tensor_names(returned))
        return assemble(name, list(sources.values()), run(body, list(sources.values())))

    def _nodes(self, graph: dict[str, Any]) -> Iterator[Node]:
        for node in graph["nodes"]:
            arguments = [(each, self._argument(each["arg"], graph)) for each in node["inputs"]]
            results = _tensor_names(node["outputs"])
            names = results + _tensor_names([each["arg"] for each in node["inputs"]])
            modules = node["metadata"].get("nn_module_stack", ",").split(";")
            yield Node(
                node.get("name") or "".join(results[:1]),
                ".".join(node["target"].removeprefix("torch.ops.").split(".")[:2]),
                [value for each, value in arguments if each.get("kind") != 2],
                {each["name"]: value for each, value in arguments if each.get("kind") == 2},
                results,
                partial(self._specs, graph, results),
                "".join(modules[-1].split(",")[1:2]),
                _written(node, results),
                method=node["metadata"].get("torch_fn", "").rpartition(".")[2],
                complex=[n for n in names if graph["tensor_values"][n]["dtype"] in _COMPLEX],
            )

    def _argument(self, union: dict[str, Any], graph: dict[str, Any]) -> Any:
        match _only(union):
            case "as_none", _:
                return None
            case "as_tensor", tensor:
                return Name(tensor["name"])
            case "as_tensors", tensors:
                return [Name(each["name"]) for each in tensors]
            case "as_scalar_type", number if number in _DTYPES:
                return f"torch.{_DTYPES[number]}"
            case "as_float", number:
                return float(number)
            case "as_name", name if name in graph["sym_int_values"]:
                return partial(self._symbols.size, _size(graph["sym_int_values"][name]))
            case "as_name", _:
                return 1.0  # read from data
            case "as_graph", {"graph": inner}:
                inputs = [each.get("as_tensor", {}).get("name", "") for each in inner["inputs"]]
                return Body(inputs, self._nodes(inner), _tensor_names(inner["outputs"]))
            case kind, content if kind.startswith(("as_sym", "as_optional")):
                if isinstance(content, list):
                    return [self._argument(item, graph) for item in content]
                return self._argument(content, graph)
        return _only(union)[1]


def _read_by(node: dict[str, Any]) -> list[Name]:
    return _tensor_names([each["arg"] for each in node["inputs"]])


def _written(node: dict[str, Any], results: list[Name]) -> list[Name]:
    """With no schemas, a custom operator with no result is taken to fill its last tensor."""
    namespace, word = (node["target"].removeprefix("torch.ops.").split(".") * 2)[:2]
    if namespace != "aten":
        return _read_by(node)[-1:] if not results and node["target"].startswith("torch.ops") else []
    if word.endswith("_") and (word.startswith("__i") or not word.endswith("__")):
        return _read_by(node)[:1]
    return _tensor_names([each["arg"] for each in node["inputs"] if each["name"] == "out"])


def _tie(sources: dict[str, Value], weights: dict[str, Any], reads: Counter[Name]) -> None:
    """The graph reads tied weights under one of their names, and they share a stored tensor.

    Weights on the meta device all share one, so there a tie counts only where a single weight of
    that shape is read, and more than once. They take their first name, as in `named_parameters`.
    """
    groups = defaultdict(list)
    for name, value in sources.items():
        if value.parameter and value.name:
            stored = weights[value.name]
            meta = stored["tensor_meta"]["device"]["type"] == "meta"
            groups[meta, stored["path_name"], str(stored["tensor_meta"])].append(name)
    for (meta, *_), names in groups.items():
        counts = [reads[Name(name)] for name in names if name in reads]
        if not meta or (len(counts) == 1 and counts[0] > 1):
            sources.update(dict.fromkeys(names, sources[names[0]]))
