"""The `shardplan` command's subcommands, and how their errors and warnings are shown."""

import gc
import importlib
import os
import sys
import time
import warnings
from typing import Annotated

import typer

import shardplan
from shardplan.errors import NoPlanFitsError, ShardplanError

BAD_INPUT, NO_PLAN_FITS = 2, 3
# Planning makes millions of tuples that live to the end; at Python's 700, scanning them takes a
# quarter of the time.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000

# Each command's module. Only that of the command that runs is loaded.
_MODULES = {"plan": "planning", "estimate": "planning"}
_MODULES |= dict.fromkeys(["explain", "diff", "sweep"], "explore")
_MODULES |= {name: name for name in ("strategies", "export", "measure", "calibrate", "solve")}


def application(words: list[str]) -> typer.Typer:
    """With every command, unless the first word is one."""
    app = typer.Typer(
        help="Decide how to split a neural network over many accelerators.",
        epilog="Exit status: 0 done, 2 bad input, 3 no plan fits, 1 solve has no answer in time.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_options)
    for name, module in _MODULES.items():
        if words[:1] == [name] or _MODULES.keys().isdisjoint(words[:1]):
            app.command(name)(getattr(importlib.import_module(f"shardplan.cli.{module}"), name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"shardplan {shardplan.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def run(app: typer.Typer, arguments: list[str] | None) -> None:
    """Run one command, and exit. None stands for the process's own arguments."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    started = time.monotonic() - (time.process_time() if arguments is None else 0)  # the process's
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            app(arguments, prog_name="shardplan", obj=started)
        except ShardplanError as error:
            typer.echo(f"error: {error}", err=True)
            sys.exit(NO_PLAN_FITS if isinstance(error, NoPlanFitsError) else BAD_INPUT)
        except OSError as error:  # files are read and saved with their own messages
            typer.echo(f"error: can't write the output: {error.strerror}", err=True)
            os._exit(1)  # an ordinary exit would flush it, and fail again
