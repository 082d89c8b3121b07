"""`shardplan plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardplan.cli import arguments
from shardplan.cli.progress import progress_bar
from shardplan.importers.load import load_with_default, model_file
from shardplan.planner import entry
from shardplan.planner.precision import DEFAULT_OPTIMIZER, OPTIMIZERS, PRECISIONS
from shardplan.planner.targets.find import TARGETS

_MODEL = (
    "A built-in name, like llama3-8b; a Hugging Face id, config.json or its folder; a graph file;"
    " or an .onnx, .pt2 or .mindir file."
)
_DIM = "A traced file's dynamic dimension: batch=64, or 'batch=[MIN,MAX,MULTIPLE]'. Repeatable."
_TIME_LIMIT = "Then return the best plan so far, or else the first that fits."
_PARAMETERS = "The inputs of an ONNX file that are weights. Repeatable."
_BATCH = "Sequences in a step, over all devices. Default: one per device."
_SEQ = "Tokens in a sequence. Default: 2048, or the model's longest if that is less."
_MESH = "Like 32x8 or dp=32,tp=8, slowest links first. Default: searched."
_MEMORY = "Limit per device, like 70GiB. Default: the device's, less its reserve."
_PIN = (
    "Fix an operator's splits, 'up=[[2,1],[4,1]]', or a tensor's, 'w=[2,1]'. An axis name may"
    " stand for a count, and NAME may be a glob. Repeatable. Or MindSpore's operator strategy"
    " file, FILE.json."
)
_OPTIMIZER = (
    f"{', '.join(OPTIMIZERS)}. For some parameters only: 'table*=lazy_adam'. Repeatable."
    f" Default: {DEFAULT_OPTIMIZER}."
)
_TARGET = f"{', '.join(TARGETS)}: search only what that engine can run, at its prices."
_PRECISION = f"{', '.join(PRECISIONS)}. Default: the model's own types; for a config, bf16-mixed."


def _option(metavar: str, explanation: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=explanation)


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    cluster: arguments.ClusterOption,
    per_node: arguments.PerNodeOption = None,
    network: arguments.NetworkOption = None,
    batch: Annotated[int | None, _option("N", _BATCH)] = None,
    seq: Annotated[int | None, _option("N", _SEQ)] = None,
    dim: Annotated[list[str] | None, _option("NAME=SIZE", _DIM)] = None,
    parameters: Annotated[list[str] | None, _option("GLOB", _PARAMETERS)] = None,
    mesh: Annotated[str | None, _option("SIZES", _MESH)] = None,
    memory: Annotated[str | None, _option("SIZE", _MEMORY)] = None,
    pin: Annotated[list[str] | None, _option("NAME=SPLITS", _PIN)] = None,
    zero: Annotated[int | None, _option("STAGE", "Hold parameters to ZeRO 0, 1, 2 or 3.")] = None,
    target: Annotated[str | None, _option("ENGINE", _TARGET)] = None,
    allow_uneven: arguments.UnevenOption = False,
    gap: Annotated[str, _option("SHARE", "Stop once proven this close to the best.")] = "1%",
    time_limit: Annotated[float | None, _option("SECONDS", _TIME_LIMIT)] = None,
    inference: Annotated[
        bool, _option("", "One forward pass; no KV cache.", "--inference")
    ] = False,
    optimizer: Annotated[list[str] | None, _option("[GLOB=]NAME", _OPTIMIZER)] = None,
    precision: Annotated[str | None, _option("NAME", _PRECISION)] = None,
    weights: Annotated[str | None, _option("TYPE", "Override the weights' type.")] = None,
    compute: Annotated[str | None, _option("TYPE", "Override the activations' type.")] = None,
    gradients: Annotated[str | None, _option("TYPE", "Override the gradients' type.")] = None,
    optimizer_state: Annotated[str | None, _option("TYPE", "Override the state's type.")] = None,
    freeze: Annotated[list[str] | None, _option("GLOB", "Don't train these. Repeatable.")] = None,
    output: Annotated[Path | None, _option("FILE", "Save the plan.")] = None,
    json: Annotated[
        bool, _option("", "Print the plan as JSON, and nothing else.", "--json")
    ] = False,
) -> None:
    """Find the quickest layout of a model that fits in memory."""
    hardware = arguments.parse_cluster(cluster, per_node, network)
    pins = arguments.parse_pins(pin)
    dims = arguments.parse_assignments(dim, "--dim", "batch=64 or 'batch=[8,64,8]'")
    if output is not None:
        pin_files = [Path(pins)] if isinstance(pins, str) else []
        arguments.check_output(output, [model_file(model), Path(cluster), *pin_files])
    with progress_bar("Meshes") as progress:
        found = entry.plan(
            load_with_default(model, batch, seq, dims, parameters or (), hardware.devices),
            hardware,
            mesh=mesh,
            memory=memory,
            pins=pins,
            gap=gap,
            time_limit=time_limit,
            inference=inference,
            optimizer=arguments.parse_optimizers(optimizer),
            precision=precision,
            weights=weights,
            compute=compute,
            gradients=gradients,
            optimizer_state=optimizer_state,
            freeze=freeze or (),
            zero=zero,
            target=target,
            allow_uneven=allow_uneven,
            progress=progress,
        )
    if output is not None:
        found.save(output)
    typer.echo(found.to_json().encode() if json else f"{found}\n", nl=False)
