"""`shardplan export`."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan import files
from shardplan.api.exporting import checked_format, exported, save
from shardplan.api.plan import Plan
from shardplan.cli import arguments
from shardplan.engines.registry import NAMES

_TO = (
    f"{', '.join(NAMES)}: the plan's layouts as that engine states them or, if it is launched with"
    " a recipe, the settings of the best one that it can express. accelerate, deepspeed, axolotl:"
    " that tool's file, for transformers' Trainer. html: a report in one file, which works"
    " offline. iopddl: the solver's problem, for shardplan solve."
)
_OVERWRITE = "Replace the file if it exists. The Trainer's settings never do without this."


def export(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan saved with --output.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_TO)],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: standard output.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE)] = False,
) -> None:
    """Write a plan as a report, or in a form that an engine reads."""
    name = checked_format(to)
    if output is not None:
        arguments.check_output(output, [plan])
    text, verdict = exported(Plan.load(plan), name, files.naming(plan))
    if output is None:
        typer.echo(text.encode(), nl=False)
    else:
        save(output, text, name, overwrite)
    if verdict and (output or name == "deepspeed"):  # JSON can't have it as comments
        typer.echo(verdict, err=True)
