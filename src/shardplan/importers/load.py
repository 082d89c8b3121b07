"""`shardplan.load`: a graph from whatever names a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardplan import files
from shardplan.errors import ShardplanError, suggest
from shardplan.graph.document import from_document
from shardplan.graph.graph import Graph
from shardplan.importers.huggingface import hub
from shardplan.importers.huggingface.builtin import BUILT_IN, built_in_name, published_config
from shardplan.importers.huggingface.checkpoint import MODELOPT_FILE, with_modelopt_file
from shardplan.importers.huggingface.config import from_config, is_config
from shardplan.sizes import GivenSizes

# The options that each kind of file takes.
_TRACED = {".pt2": ("dims",), ".onnx": ("dims", "parameters"), ".mindir": ("dims",)}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")


def load(
    model: files.PathLike,
    *,
    batch: int | None = None,
    seq: int | None = None,
    image_tokens: int | None = None,
    dims: GivenSizes | None = None,
    parameters: str | Sequence[str] = (),
) -> Graph:
    """A built-in name, a Hugging Face id, `config.json` or its folder, a graph file, or an
    `.onnx`, `.pt2` or `.mindir` file.

    For a config, `batch` is the sequences in a step over all devices, and `seq` their length: by
    default one sequence of 2,048 tokens, or of the model's longest if that is less. `image_tokens`
    is how many of each sequence's tokens come from an image, and adds to that default. `dims` gives
    each dynamic dimension of a traced file a size, or a min, a max and a multiple. `parameters` are
    globs for the inputs of an ONNX file that are weights.
    """
    return load_with_default(
        model, batch, seq, image_tokens, dims or {}, parameters, default_batch=1
    )


def model_file(model: files.PathLike) -> Path:
    """Return the file that holds a model, if it is not a built-in one."""
    with files.naming(files.checked_path(model)):
        return Path(model) / "config.json" if Path(model).is_dir() else Path(model)


def load_with_default(
    model: files.PathLike,
    batch: int | None,
    seq: int | None,
    image_tokens: int | None,
    dims: GivenSizes,
    parameters: str | Sequence[str],
    default_batch: int,
) -> Graph:
    """Do as `load` does, for a caller that knows a better batch than 1."""
    path, globs = model_file(model), [parameters] if isinstance(parameters, str) else parameters
    sizes = {"batch": batch, "seq": seq, "image_tokens": image_tokens}
    options = {**sizes, "dims": dims or None, "parameters": globs or None}
    given = {key for key, value in options.items() if value is not None}
    if (suffix := path.suffix.lower()) in _TRACED:
        with files.naming(path):
            reason = f"a {suffix} file states its own shapes, and --dim sets its dynamic sizes"
            _refuse(given - set(_TRACED[suffix]), reason)
            return _traced(path, suffix, dims, globs)
    content, name = _content(model, path)
    with files.naming(path):
        if is_config(content):
            _refuse(given - set(sizes), "a config takes batch and seq")
            batch = default_batch if batch is None else batch
            return from_config(content, name, batch, seq, image_tokens)
        if not {"tensors", "nodes"} & {key.lower() for key in content} or "format" in content:
            raise ShardplanError(
                "neither a config, with model_type, nor a graph, with tensors and nodes"
            )
        _refuse(given, "a graph file states its own shapes")
        return from_document(content, name)


def _refuse(options: set[str], reason: str) -> None:
    if options:
        raise ShardplanError(f"{reason}; leave out {' and '.join(sorted(options))}")


def _traced(path: Path, suffix: str, dims: GivenSizes, parameters: Sequence[str]) -> Graph:
    if suffix == ".pt2":
        from shardplan.importers.torch.archive import from_archive

        return from_archive(path, dims)
    if suffix == ".onnx":
        from shardplan.importers.onnx.model import from_onnx

        return from_onnx(path, dims, parameters)
    from shardplan.importers.mindir.model import from_mindir

    return from_mindir(path, dims)


def _content(model: files.PathLike, path: Path) -> tuple[dict[str, Any], str]:
    """Return a config or a graph file, and the model's name."""
    with files.naming(model):
        exists = path.exists()
    if not exists and (name := built_in_name(str(model))):
        return BUILT_IN[name], name
    if not exists and isinstance(model, str) and (config := published_config(model)):
        return config, model
    if path.suffix.lower() in _WEIGHTS:
        raise ShardplanError(f"{path} holds weights, not a model; give its config.json or a trace")
    if not exists and path == Path(model) and path.suffix.lower() != ".json":
        if isinstance(model, str) and hub.is_model_id(model):
            return hub.fetch_config(model), model
        raise ShardplanError(
            f"unknown model {str(model)!r}: not a file, a built-in name or an id like owner/name;"
            f" {suggest(str(model), BUILT_IN)}"
        )
    content = files.read_json_object(path)
    if path.name.lower() != "config.json":
        return content, path.stem
    # In huggingface_hub's cache the config is a link, and its neighbours are beside the link.
    if is_config(content) and (beside := path.with_name(MODELOPT_FILE)).exists():
        content = with_modelopt_file(content, beside)
    return content, path.parent.resolve().name
