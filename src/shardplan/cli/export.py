"""`shardplan export`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from shardplan import files
from shardplan.api.exporting import LAUNCHERS, checked_format, exported
from shardplan.api.plan import Plan
from shardplan.cli import arguments

_TO = (
    "html: a report in one file, which works offline. "
    "torch or jax: a Python module of placements or partition specs. mindspore: its operator"
    " strategy file. megatron or torchtitan for training, vllm or sglang for decoding: the settings"
    " of the best recipe that it can express. iopddl: the solver's problem, for shardplan solve."
)


def export(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan saved with --output.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_TO)],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a plan as a report, or in a form that an engine reads."""
    name = checked_format(to)
    if output is not None:
        arguments.check_output(output, [plan])
    opened = Plan.load(plan)
    with nullcontext() if name in LAUNCHERS else files.naming(plan):
        text, verdict = exported(opened, name)
    if output is None:
        typer.echo(text.encode(), nl=False)
        return
    files.write(output, text.encode())
    if verdict:
        typer.echo(verdict, err=True)
