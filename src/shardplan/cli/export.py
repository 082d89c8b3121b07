"""`shardplan export`."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from shardplan import files
from shardplan.api.plan import Plan
from shardplan.cli import arguments
from shardplan.errors import unknown

# Each module's `written` gives the text of a plan. None needs its framework.
_WRITERS = {
    "torch": "engines.torch.source",
    "jax": "engines.jax.source",
    "mindspore": "engines.mindspore.strategy_file",
    "html": "report.page",
    "iopddl": "analysis.iopddl",
}
# Each module's `FRAMEWORK` has the rules and the form of its launch settings.
_LAUNCHED = ("megatron", "torchtitan", "vllm", "sglang")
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
    if (name := to.strip().lower().removeprefix("py")) not in (known := [*_WRITERS, *_LAUNCHED]):
        raise unknown("format", to, known)
    if output is not None:
        arguments.check_output(output, [plan])
    opened, verdict = Plan.load(plan), ""
    if name in _LAUNCHED:
        framework = _exporter(f"engines.launch.{name}").FRAMEWORK
        content, verdict = _exporter("engines.launch.entry").written(framework, opened)
    else:
        with files.naming(plan):
            content = _exporter(_WRITERS[name]).written(opened)
    if output is None:
        typer.echo(content.encode(), nl=False)
        return
    files.write(output, content.encode())
    if verdict:
        typer.echo(verdict, err=True)


def _exporter(module: str) -> ModuleType:
    return importlib.import_module(f"shardplan.{module}")
