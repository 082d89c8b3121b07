"""`shardplan measure`."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from shardplan import files
from shardplan.api.plan import Plan
from shardplan.cli import arguments
from shardplan.engines.registry import find_engine
from shardplan.engines.support import check_features
from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.render import text
from shardplan.units import show_bytes, show_seconds

_OUTPUT = "A CSV to add the step's time to, for calibrate --steps."


def measure(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan saved with --output.")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUTPUT)] = None,
) -> None:
    """Run a plan on PyTorch with random weights: one rank alone, or all under torchrun."""
    from shardplan.calibration import measured_plans  # other commands don't pay for it

    loaded, is_first = Plan.load(plan), os.environ.get("RANK", "0") == "0"
    with files.naming(plan):
        _check_measurable(loaded)
    if output is not None and is_first:
        arguments.check_output(output, [plan])
        measured_plans.earlier_rows(output)
    require("torch", "transformers", "measure")
    from shardplan.engines.torch import measuring

    with measuring.in_job(loaded) as stage:
        seconds, peak, device = measuring.measure(loaded)
    if not is_first:
        return
    priced_seconds, priced_peak = measured_plans.predicted(loaded, stage)
    rows = [
        [
            "Step time",
            show_seconds(seconds),
            show_seconds(priced_seconds),
            _off(seconds, priced_seconds),
        ],
        ["Peak memory", show_bytes(peak), show_bytes(priced_peak), _off(peak, priced_peak)],
    ]
    headers = ["", "Measured", "Predicted", "Against prediction"]
    typer.echo(f"{_what_ran(loaded, stage, device)}\n\n{text.table(headers, rows, headers[1:])}")
    if device == "CPU" and loaded.host_memory_bytes:
        typer.echo("\nA CPU's peak includes what is offloaded, which the prediction leaves out.")
    if output is not None:
        time = measured_plans.PlanTime(loaded, stage, np.array([seconds]))
        measured_plans.add_row(output, plan, time, device)


def _check_measurable(plan: Plan) -> None:
    request, engine = plan._context.request, find_engine("torch")
    if not plan._context.config:
        raise ShardplanError(
            "measure builds its model from a config, and this plan is of a graph; time"
            " sp.forward_backward on your own module"
        )
    if plan.target not in (None, engine.name) or request.framework:
        raise ShardplanError(
            "measure runs PyTorch, and this plan has another engine's prices; plan without"
            " --framework, and with --target torch or none"
        )
    check_features(plan, engine)


def _off(measured: float, predicted: float) -> str:
    return f"{measured / predicted - 1:+,.1%}"


def _what_ran(plan: Plan, stage: int | None, device: str) -> str:
    cluster = plan._context.cluster
    priced = f"The prediction is for {cluster.device.name}"
    if stage is None:
        return f"All {cluster.devices:,} ranks ran, on {device}. {priced}."
    where = f" of stage {stage}" if plan.stages > 1 else ""
    return f"One rank{where} ran alone, on {device}.\n{priced}, without communication or waiting."
