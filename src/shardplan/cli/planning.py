"""`shardplan plan` and `shardplan estimate`. Most of their flags come from the options' record."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from shardplan.api import planning
from shardplan.api.plan import Plan
from shardplan.cli import arguments
from shardplan.cli.arguments import count_option, option
from shardplan.cli.progress import progress_bar
from shardplan.engines.registry import NAMES
from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.hardware.cluster import Cluster
from shardplan.importers.load import load_with_default, model_file
from shardplan.request.options import EstimateOptions, PlanOptions
from shardplan.request.recipe import spelled

_MODEL = (
    "A built-in name, like llama3-8b; a Hugging Face id, config.json or its folder; a graph file;"
    " or an .onnx, .pt2 or .mindir file. With --settings, the default is axolotl's base_model."
)
_IMAGES = "Of each sequence's tokens, those that come from an image."
_DIM = "A traced file's dynamic dimension: batch=64, or 'batch=[MIN,MAX,MULTIPLE]'. Repeatable."
_PARAMETERS = "The inputs of an ONNX file that are weights. Repeatable."
_BATCH = "Sequences in a step, over all devices. Default: one per device."
_SEQ = "Tokens in a sequence, like 8192 or 8k. Default: 2048, or the model's longest if less."
_JSON = "Print the plan as JSON, and nothing else."
# The options whose words the library doesn't read itself.
_PARSERS = {"optimizer": arguments.parse_optimizers, "pins": arguments.parse_pins}


def _flags(record: type) -> list[inspect.Parameter]:
    """A parameter for each field of a record of options, annotated as typer reads it."""
    parameters = []
    for keyword, hint in get_type_hints(record, include_extras=True).items():
        metavar, explanation, typed_as, name = hint.__metadata__[0]
        explanation = explanation.replace("{targets}", ", ".join(NAMES))
        flag = Annotated[typed_as | None, option(metavar, explanation, name or spelled(keyword))]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(
                keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag
            )
        )
    return parameters


def _command(call: Callable[..., Plan], record: type, explanation: str) -> Callable[..., None]:
    """One that loads a model, calls the library with the record's options, and prints the plan."""

    def command(
        *,
        model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL)] = None,
        cluster: arguments.ClusterOption,
        per_node: arguments.PerNodeOption = None,
        network: arguments.NetworkOption = None,
        batch: Annotated[int | None, count_option("--batch", _BATCH)] = None,
        seq: Annotated[int | None, count_option("--seq", _SEQ)] = None,
        image_tokens: Annotated[int | None, count_option("--image-tokens", _IMAGES)] = None,
        dim: Annotated[list[str] | None, option("NAME=SIZE", _DIM)] = None,
        parameters: Annotated[list[str] | None, option("GLOB", _PARAMETERS)] = None,
        output: Annotated[Path | None, option("FILE", "Save the plan.")] = None,
        json: Annotated[bool, option("", _JSON, "--json")] = False,
        **typed: Any,
    ) -> None:
        hardware = arguments.parse_cluster(cluster, per_node, network)
        options = {keyword: value for keyword, value in typed.items() if value is not None}
        options |= {key: parse(options[key]) for key, parse in _PARSERS.items() if key in options}
        inputs = [cluster, *([pins] if isinstance(pins := options.get("pins"), str) else [])]
        if paths := options.get("settings"):
            from shardplan.cli.settings import Sizes, from_files

            options["settings"], (model, batch, seq) = from_files(
                paths, Sizes(model, batch, seq), options.get("micro_batch"), hardware.devices
            )
            inputs += options["settings"].kinds
        if model is None:
            raise ShardplanError("MODEL is missing; give one, such as llama3-8b")
        if output is not None:
            arguments.check_output(output, [model_file(model), *map(Path, inputs)])
        if options.get("decode") and seq is not None:
            raise ShardplanError(
                "--decode takes one token of each sequence; give --context, not --seq"
            )
        dims = arguments.parse_dims(dim)
        sizes = batch, seq, image_tokens, dims
        graph = load_with_default(model, *sizes, parameters or (), hardware.devices)
        result = call(graph, hardware, **options)
        if output is not None:
            result.save(output)
        typer.echo(result.to_json().encode() if json else f"{result}\n", nl=False)

    first, *named, _ = inspect.signature(command).parameters.values()
    if "settings" not in record.__annotations__:  # only a settings file can name the model
        first = first.replace(default=first.empty)
    vars(command)["__signature__"] = inspect.Signature([first, *named, *_flags(record)])
    command.__doc__ = explanation
    return command


def _plan_with_progress(graph: Graph, cluster: Cluster, **options: Any) -> Plan:
    with progress_bar("Candidates") as bar:
        return planning.plan(
            graph, cluster, progress=bar.counted, best_so_far=bar.improved, **options
        )


plan = _command(
    _plan_with_progress, PlanOptions, "Find the quickest layout of a model that fits in memory."
)
estimate = _command(
    planning.estimate,
    EstimateOptions,
    "Price one recipe: its step time, its memory, and where both go.",
)
