"""`shardplan.load`: a graph from whatever names a model."""

import os
from pathlib import Path

from shardplan import files
from shardplan.errors import ShardplanError, suggest
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.importers.builtin import BUILT_IN, built_in_name
from shardplan.importers.config import from_config


def load(model: files.PathLike, *, batch: int | None = None, seq: int | None = None) -> Graph:
    """A built-in name, a Hugging Face `config.json` or its folder, or a graph file.

    For a config, `batch` is the sequences in a step over all devices, and `seq` their length: by
    default one sequence of 2,048 tokens, or of the model's longest if that is less.
    """
    return load_with_default(model, batch, seq, default_batch=1)


def model_file(model: files.PathLike) -> Path:
    """The file that holds a model, if it is not a built-in one."""
    if not isinstance(model, str | os.PathLike):
        raise ShardplanError(f"a model is a name or a path, not a {type(model).__name__}")
    with files.naming(model):
        return Path(model) / "config.json" if Path(model).is_dir() else Path(model)


def load_with_default(
    model: files.PathLike, batch: int | None, seq: int | None, default_batch: int
) -> Graph:
    """`load`, for a caller that knows a better batch than 1."""
    sequences = default_batch if batch is None else batch
    path = model_file(model)
    with files.naming(model):
        exists = path.exists()
    if not exists and (name := built_in_name(str(model))):
        return from_config(BUILT_IN[name], name, sequences, seq)
    if not exists and path == Path(model) and path.suffix.lower() != ".json":
        raise ShardplanError(
            f"unknown model {str(model)!r}: neither a file nor a built-in name;"
            f" {suggest(str(model), BUILT_IN)}"
        )
    if path.suffix.lower() in (".onnx", ".pt2", ".mindir", ".safetensors", ".bin"):
        raise ShardplanError(
            f"{path}: {path.suffix} files are not read; give a config.json or a graph file"
        )
    content = files.read_json_object(path)
    name = path.resolve().parent.name if path.name.lower() == "config.json" else path.stem
    with files.naming(path):
        if "model_type" in content:
            return from_config(content, name, sequences, seq)
        if not {"tensors", "nodes"} & {key.lower() for key in content} or "format" in content:
            raise ShardplanError(
                "neither a config, with model_type, nor a graph, with tensors and nodes"
            )
        if batch is not None or seq is not None:
            raise ShardplanError("a graph file states its own shapes; leave out batch and seq")
        return from_document(content, name)
