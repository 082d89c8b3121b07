"""`shardplan export`."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from shardplan import files
from shardplan.cli import arguments
from shardplan.errors import unknown
from shardplan.planner.plan import Plan

# Each module's `written` gives the text of a plan. None needs its framework.
_WRITERS = {"torch": "torch.source", "jax": "jax.source", "mindspore": "mindspore.strategy_file"}
_TO = (
    "torch or jax: a Python module of placements or partition specs. mindspore: its operator"
    " strategy file."
)


def export(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan saved with --output.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_TO)],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a plan in a form that an engine reads."""
    if (writer := _WRITERS.get(to.strip().lower().removeprefix("py"))) is None:
        raise unknown("format", to, _WRITERS)
    if output is not None:
        arguments.check_output(output, [plan])
    opened = Plan.load(plan)
    with files.naming(plan):
        content = importlib.import_module(f"shardplan.exporters.{writer}").written(opened).encode()
    if output is None:
        typer.echo(content, nl=False)
    else:
        files.write(output, content)
